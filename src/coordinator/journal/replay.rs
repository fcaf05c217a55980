//! From the records that count to the rows that they hold.

use super::{Damage, Head, Ledger, Record, Stamp, TransactionStart, Unsynced, record::decode_rows};
use crate::{
    coordinator::store::{Change, Changes, Store},
    protocol::Token,
};

/// What a replay builds: the rows, and whatever is derived from them.
pub(crate) trait State {
    fn follow(&mut self, change: &Change);
    fn note_token(&mut self, token: Token);
    /// Another like it, with no rows.
    fn emptied(&self) -> Self;
}

impl State for Store {
    fn follow(&mut self, change: &Change) {
        self.apply(change);
    }

    fn note_token(&mut self, token: Token) {
        self.last_token = self.last_token.max(token);
    }

    fn emptied(&self) -> Store {
        Store::default()
    }
}

#[derive(Default)]
pub(super) struct Replay<S = Store> {
    pub ledger: Ledger,
    pub state: S,
    pub unsynced: Unsynced,
    /// The first part of a transaction that has not ended, and its rows so far.
    pub open_transaction: (Stamp, Vec<u8>),
}

impl<S: State> Replay<S> {
    pub fn new(state: S) -> Replay<S> {
        let (ledger, unsynced, open_transaction) = Default::default();
        Replay { ledger, state, unsynced, open_transaction }
    }

    /// Returns whether the record counts.
    pub fn read(&mut self, offset: u64, record: &Record<'_>) -> Result<bool, Damage> {
        let (has_read_a_sweep, before) = (self.ledger.anchor.is_some(), self.ledger.last);
        if !self.ledger.count(offset, &record.head) {
            return Ok(false);
        }
        let Head::Part(part) = &record.head else {
            return Ok(true);
        };
        if part.begins == Some(TransactionStart::Rewrite) {
            self.unsynced.note_outside_tail(before);
        }
        if part.begins.is_some() {
            self.open_transaction = (part.stamp, Vec::new());
        }
        self.open_transaction.1.extend_from_slice(record.rows);
        let Some(ending) = &part.ends else { return Ok(true) };

        self.state.note_token(ending.last_token);
        let ((first, rows), unreadable) =
            (std::mem::take(&mut self.open_transaction), Damage::Unreadable { offset });
        let mut changes = Changes::default();
        for change in decode_rows(record.version, &rows) {
            match change.map_err(|_| unreadable)? {
                // Pages only repeat rows.
                Change::Page(_) if has_read_a_sweep => {}
                Change::Page(page) => {
                    page.changes().ok_or(unreadable)?.iter().for_each(|it| self.state.follow(it));
                }
                change => {
                    self.state.follow(&change);
                    changes.push(&change);
                }
            }
        }
        // Format 1 had no tail.
        if record.version == 1 {
            self.unsynced.note_outside_tail(part.stamp);
        }
        self.unsynced.push(first, &self.ledger, changes);
        Ok(true)
    }
}
