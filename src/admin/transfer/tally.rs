//! The counts of an import.

use std::fmt;

use indicatif::HumanCount;
use serde::Serialize;

use crate::protocol::transfer::LineResult;

/// What became of the lines that a namespace was given.
#[derive(Default, Serialize)]
pub(crate) struct Tally {
    pub imported: u64,
    pub known: u64,
    pub expired: u64,
    pub jobless: u64,
    pub failed: u64,
}

impl Tally {
    /// Returns the cause of a refusal.
    pub(super) fn count(&mut self, outcome: LineResult) -> Option<String> {
        match outcome {
            LineResult::Imported => self.imported += 1,
            LineResult::Known => self.known += 1,
            LineResult::Expired => self.expired += 1,
            LineResult::Jobless => self.jobless += 1,
            LineResult::Refused(cause) => {
                self.failed += 1;
                return Some(cause);
            }
        }
        None
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} imported, {} known", HumanCount(self.imported), HumanCount(self.known))?;
        let rare =
            [(self.expired, "expired"), (self.jobless, "without a job"), (self.failed, "failed")];
        let mut rare = rare.into_iter().filter(|(count, _)| *count > 0);
        rare.try_for_each(|(count, what)| write!(f, ", {} {what}", HumanCount(count)))
    }
}
