//! The header by which the leader knows a message that it has already applied.

use std::{fmt, str::FromStr};

use super::Refusal;

const CLIENT_BYTES: usize = 64;

/// A message's place among those of its client.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Sequence {
    /// Random, and the same on each of the client's connections.
    pub client: String,
    /// A resend keeps it.
    pub number: u64,
    /// The client needs no first answer to any message with a lower number.
    pub floor: u64,
}

impl Sequence {
    pub const HEADER: &str = "warrener-sequence";
}

impl fmt::Display for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.client, self.number, self.floor)
    }
}

impl FromStr for Sequence {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Sequence, Refusal> {
        let mut words = text.split(' ');
        let mut read = || {
            let client = words.next().filter(|id| (1..=CLIENT_BYTES).contains(&id.len()))?.into();
            let (number, floor) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
            words.next().is_none().then_some(Sequence { client, number, floor })
        };
        read().ok_or_else(|| {
            Refusal::bad(
                "the header `warrener-sequence` cannot be read; give the text `CLIENT NUMBER FLOOR`, \
                 with a client id of up to 64 bytes",
            )
        })
    }
}
