//! Changes, encoded as the journal has them.
//!
//! A transaction's rows are encoded as they are made. Kept as values until the transaction ends,
//! their many small allocations took a quarter of the leader's time.

use super::Change;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Changes(Vec<u8>);

impl Changes {
    pub fn push(&mut self, change: &Change) {
        // Only a sequence of unknown length can fail, and no row has one.
        let _ = postcard::to_io(change, &mut self.0);
    }

    pub fn append(&mut self, mut later: Changes) {
        if self.is_empty() { *self = later } else { self.0.append(&mut later.0) }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn iter(&self) -> impl Iterator<Item = Change> {
        let mut rest = self.bytes();
        std::iter::from_fn(move || {
            let change;
            (change, rest) = postcard::take_from_bytes(rest).ok()?;
            Some(change)
        })
    }
}

impl From<&[Change]> for Changes {
    fn from(changes: &[Change]) -> Changes {
        let mut encoded = Changes::default();
        changes.iter().for_each(|change| encoded.push(change));
        encoded
    }
}
