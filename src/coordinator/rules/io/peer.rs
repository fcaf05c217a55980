//! What a standby's tick says of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{coordinator::rules::settings::Settings, protocol::Time};

/// What a coordinator says of itself. Before format 2, that was only its name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Peer {
    pub name: String,
    pub version: Option<String>,
    /// The newest format of the journal that it reads.
    pub format: Option<u8>,
    /// By flag.
    pub settings: BTreeMap<String, String>,
    pub clock: Option<Time>,
}

impl Peer {
    pub fn new(settings: &Settings, format: u8, now: Time) -> Peer {
        Peer {
            name: settings.name.clone(),
            version: Some(env!("CARGO_PKG_VERSION").into()),
            format: Some(format),
            settings: settings
                .flags()
                .into_iter()
                .map(|(flag, value)| (flag.into(), value))
                .collect(),
            clock: Some(now),
        }
    }
}
