//! Which records count. Every reader comes to the same answer, the writer included, and that is
//! all the fencing there is.

use super::record::{Anchor, Head, Stamp, TransactionEnd, TransactionStart};

#[derive(Clone, Debug, Default)]
pub(crate) struct Ledger {
    /// The last record that counted.
    pub(super) last: Stamp,
    /// Of the last whole transaction.
    pub(super) ending: TransactionEnd,
    /// The newest sweep that is whole.
    pub(super) anchor: Option<Anchor>,
    pub(super) sweep_under_way: Option<Anchor>,
    /// The stream has only a part of the state, and a leader is writing the rest from its memory.
    pub(super) is_rewriting: bool,
    /// A sweep begins only if the transaction that begins it ends.
    sweep_in_open_transaction: Option<Anchor>,
}

impl Ledger {
    pub fn last(&self) -> Stamp {
        self.last
    }

    pub fn is_rewriting(&self) -> bool {
        self.is_rewriting
    }

    /// Whether the newest sweep began with this part.
    pub(super) fn began_sweep_at(&self, stamp: Stamp) -> bool {
        self.sweep_under_way.or(self.anchor).is_some_and(|sweep| sweep.stamp == stamp)
    }

    /// Whether a stream that begins at this offset has lost records that a new reader needs.
    pub fn needs_before(&self, first: u64) -> bool {
        self.anchor.map_or(0, |anchor| anchor.offset) < first
    }

    /// A bid for the next epoch. The first to reach the stream wins.
    /// It passes over `lost_epoch`, the last that a power cut took from the stream, or 0.
    pub fn takeover(&self, leader: u64, lost_epoch: u64) -> Head {
        let lost = Stamp { epoch: lost_epoch, ..Stamp::default() };
        let after = if lost_epoch > self.last.epoch { lost } else { self.last };
        Head::Takeover { leader, after, anchor: self.anchor }
    }

    /// Takes in a record, and says whether it counts.
    pub fn count(&mut self, offset: u64, head: &Head) -> bool {
        let Some(stamp) = head.stamp().filter(|stamp| self.is_next(head, *stamp)) else {
            return false;
        };
        self.last = stamp;
        let Head::Part(part) = head else {
            return true;
        };
        if let Some(beginning) = part.begins {
            let begins_sweep = beginning != TransactionStart::Transaction;
            self.is_rewriting |= beginning == TransactionStart::Rewrite;
            self.sweep_in_open_transaction = begins_sweep.then_some(Anchor { offset, stamp });
        }
        if let Some(ending) = &part.ends {
            self.sweep_under_way = self.sweep_in_open_transaction.take().or(self.sweep_under_way);
            if ending.swept_through.is_none() {
                self.is_rewriting = false;
                self.anchor = self.sweep_under_way.take().or(self.anchor);
            }
            self.ending = ending.clone();
        }
        true
    }

    fn is_next(&self, head: &Head, stamp: Stamp) -> bool {
        #[cfg(test)]
        if crate::coordinator::simulator::Planted::NoEpochCheck.is_in() {
            return true;
        }
        match head {
            Head::Part(_) => {
                stamp.is_same_term(self.last) && self.last.seq.checked_add(1) == Some(stamp.seq)
            }
            _ => stamp.epoch > self.last.epoch,
        }
    }

    /// Whether its writer had read records that this reader never saw.
    pub(super) fn has_missed(&self, head: &Head) -> bool {
        match head {
            Head::Mark { .. } | Head::Synced(_) => false,
            // An epoch that a power cut took is named with no leader, and nobody has read it here.
            Head::Takeover { after, .. } => after.leader != 0 && after.is_past(self.last),
            Head::Part(part) => {
                part.stamp.epoch > self.last.epoch
                    || part.stamp.is_same_term(self.last) && part.read_back > self.last.seq
            }
        }
    }

    /// Takes it on trust that the part with this stamp is the next to count.
    pub(super) fn skip_to(&mut self, stamp: Stamp) {
        self.last = Stamp { seq: stamp.seq.saturating_sub(1), ..stamp };
    }
}
