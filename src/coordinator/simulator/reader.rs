//! The stream, read from its first record. It shares no code with the real ledger, so that a fault
//! in that one shows.

use std::collections::BTreeMap;

use crate::coordinator::{
    journal::{Follows, Head, Record, Stamp},
    store::{Change, RowId},
};

pub(super) type Rows = BTreeMap<RowId, Change>;

#[derive(Default)]
pub(super) struct Reader {
    pub rows: Rows,
    /// The sweep that the last record points to.
    pub needed_from: u64,
    pub last: Stamp,
    pub late_records: usize,
    open_turn: Vec<u8>,
    /// The present leader has yet to end a turn.
    awaits_first_turn: bool,
}

#[derive(Clone)]
pub(super) struct Turn {
    pub stamp: Stamp,
    pub changes: Vec<Change>,
}

impl Reader {
    /// Returns the turn that the message ends, and whether that is its leader's first.
    pub fn read(&mut self, offset: u64, bytes: &[u8]) -> Option<(Turn, bool)> {
        let Record { head, rows, .. } = Record::decode(offset, bytes).unwrap().unwrap();
        let part = match head {
            Head::Takeover { leader, after, .. } if after.epoch >= self.last.epoch => {
                self.last = Stamp { epoch: after.epoch + 1, leader, seq: 0 };
                (self.open_turn, self.awaits_first_turn) = (Vec::new(), true);
                return None;
            }
            Head::Part(part) if part.stamp == (Stamp { seq: self.last.seq + 1, ..self.last }) => {
                part
            }
            other => {
                self.late_records += usize::from(matches!(other, Head::Part(_)));
                return None;
            }
        };
        self.last = part.stamp;
        self.needed_from = part.anchor.map_or(0, |anchor| anchor.offset);
        self.open_turn.extend(rows);
        part.ends?;
        let changes = decode(&std::mem::take(&mut self.open_turn));
        changes.iter().for_each(|change| apply(&mut self.rows, change));
        Some((Turn { stamp: part.stamp, changes }, std::mem::take(&mut self.awaits_first_turn)))
    }
}

/// The turns in the synced tail's messages, each of whose pieces come together. A leader's first
/// is left out, since it only repeats others.
pub(super) fn synced_turns(messages: &[Vec<u8>]) -> Vec<Turn> {
    let (mut turns, mut open) = (Vec::new(), Vec::new());
    for message in messages {
        let Record { head, rows, .. } = Record::decode(0, message).unwrap().unwrap();
        let Head::Synced(synced) = head else { panic!("the tail holds {head:?}") };
        open.extend(rows);
        if synced.piece + 1 == synced.pieces {
            let turn = Turn { stamp: synced.stamp, changes: decode(&std::mem::take(&mut open)) };
            turns.extend(matches!(synced.follows, Follows::Turn(_)).then_some(turn));
        }
    }
    turns
}

pub(super) fn apply(rows: &mut Rows, change: &Change) {
    // A deletion is its row's id, and one byte for the `None`.
    if change.bytes() == postcard::to_stdvec(&change.id()).unwrap().len() as u64 + 1 {
        rows.remove(&change.id());
    } else {
        rows.insert(change.id(), change.clone());
    }
}

fn decode(mut rows: &[u8]) -> Vec<Change> {
    let next = || {
        let change;
        (change, rows) = (!rows.is_empty()).then(|| postcard::take_from_bytes(rows).unwrap())?;
        Some(change)
    };
    let expand = |change| match change {
        Change::Page(page) => page.changes().unwrap(),
        change => vec![change],
    };
    std::iter::from_fn(next).flat_map(expand).collect()
}
