//! Reading past damage, for `warrener repair`. Rows need no history, so whatever is readable is
//! still true of some moment.

use serde::Serialize;

use super::{Damage, Head, Ledger, Record, Stamp, State, Tail, replay::Replay};
use crate::coordinator::store::Store;

const LISTED_OFFSETS: usize = 100;

/// Takes the whole stream, from its first record.
#[derive(Default)]
pub(crate) struct Salvage {
    replay: Replay,
    losses: Losses,
    offset: Option<u64>,
    /// Something was lost since the last record that counted.
    is_past_a_gap: bool,
    /// The broker could not read the stream to its end.
    pub is_cut_short: bool,
}

/// What a repair drops.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(crate) struct Losses {
    /// Messages that are damaged, or are no records.
    pub unreadable: u64,
    /// Where the first of those are.
    pub offsets: Vec<u64>,
    /// Rows that were last written before this offset are gone.
    pub trimmed_before: Option<u64>,
    /// The last changes may be gone: the tail does not go on from what the stream has.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub latest_changes: bool,
}

impl Losses {
    /// Whether nothing is lost but single records.
    pub fn is_whole(&self) -> bool {
        self.trimmed_before.is_none() && !self.latest_changes
    }
}

impl Salvage {
    /// Only a newer format is an error: it is not damage, and a repair would destroy it.
    pub fn read(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Damage> {
        if self.offset >= Some(offset) {
            return Ok(());
        } else if self.offset.replace(offset).is_none() && offset > 0 {
            (self.losses.trimmed_before, self.is_past_a_gap) = (Some(offset), true);
        }
        match Record::decode(offset, bytes) {
            Err(newer @ Damage::Newer { .. }) => return Err(newer),
            Ok(Some(record)) if self.count(offset, &record).is_ok() => {}
            _ => self.lose(offset),
        }
        Ok(())
    }

    /// Of the last message so far.
    pub fn offset(&self) -> Option<u64> {
        self.offset
    }

    /// The last whole transaction so far.
    pub fn last_transaction(&self) -> Stamp {
        self.replay.unsynced.last()
    }

    /// Adds what a power cut has taken from the stream, and works out what is lost all the same.
    pub fn restore(&mut self, tail: Tail) {
        let Salvage { replay: Replay { ledger, state, unsynced, .. }, losses, .. } = self;
        // A whole sweep has written again all that the trim took.
        losses.trimmed_before.take_if(|_| ledger.anchor.is_some());
        losses.trimmed_before = losses.trimmed_before.or(ledger.is_rewriting.then_some(0));
        losses.latest_changes =
            if self.is_cut_short { !tail.meets_stream() } else { tail.has_gap() };
        if !losses.is_whole() && tail.is_whole() {
            (*unsynced, *losses) = Default::default();
        }
        let restored = std::mem::take(unsynced).into_first_transaction(Some(tail), state);
        restored.changes.iter().for_each(|change| state.follow(change));
        state.note_token(restored.last_token);
    }

    pub fn finish(self) -> (Ledger, Store, Losses) {
        (self.replay.ledger, self.replay.state, self.losses)
    }

    fn count(&mut self, offset: u64, record: &Record<'_>) -> Result<(), Damage> {
        if let Head::Part(part) = &record.head
            && self.is_past_a_gap
            && part.begins.is_some()
            && part.stamp.is_past(self.replay.ledger.last)
        {
            self.replay.ledger.skip_to(part.stamp);
        }
        self.is_past_a_gap &= !self.replay.read(offset, record)?;
        Ok(())
    }

    fn lose(&mut self, offset: u64) {
        self.is_past_a_gap = true;
        self.losses.unreadable += 1;
        if self.losses.offsets.len() < LISTED_OFFSETS {
            self.losses.offsets.push(offset);
        }
    }
}
