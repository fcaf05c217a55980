//! The row of a `take` that waits for jobs.

use serde::{Deserialize, Serialize};

use super::{Asker, Name};
use crate::protocol::Time;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Take {
    pub asker: Asker,
    pub queue: Name,
    /// The slots that its worker has free.
    pub slots: u32,
    pub until: Time,
}
