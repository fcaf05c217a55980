//! The synced tail, which makes the journal outlive a power cut.
//!
//! A stream does not sync to disk, and a quorum queue does. So each turn that changes rows is also
//! published to one, and counts as committed only once that has confirmed it. After a power cut,
//! the next leader finds there what the stream has lost, and writes it again as its first turn.

use std::collections::{BTreeMap, VecDeque};

use super::{
    Damage, Ledger,
    record::{Follows, Head, Record, Stamp, Synced, decode_rows},
};
use crate::{
    coordinator::store::{Change, Changes},
    protocol::Token,
};

/// A leader appends a turn only once all but this many before it are committed. The broker's cost
/// is per message, so more would only make each turn smaller.
pub(crate) const TURNS_IN_FLIGHT: usize = 2;

/// The stream's last turns, which their leader may not have lived to sync.
#[derive(Clone, Default)]
pub(crate) struct Unsynced {
    turns: VecDeque<(Stamp, Changes)>,
    /// Every turn up to this one is synced, or has been written again by one of `turns`.
    synced: Stamp,
}

/// What the tail holds past the stream's end.
pub(crate) struct Tail {
    stream_end: Stamp,
    turns: BTreeMap<Order, Turn>,
}

struct Turn {
    head: Synced,
    version: u8,
    pieces: BTreeMap<u32, Vec<u8>>,
}

/// A leader's first turn: all that it has to make durable before it answers anything.
pub(crate) struct FirstTurn {
    /// The last change of each row.
    pub changes: Vec<Change>,
    pub follows: Follows,
    pub last_token: Token,
    /// How many turns were only in the tail.
    pub restored: usize,
    /// How many more are there, which do not follow from the stream.
    pub unusable: usize,
}

impl Unsynced {
    /// The ledger has just counted a turn, whose first part is `first`.
    pub fn push(&mut self, first: Stamp, ledger: &Ledger, changes: Changes) {
        // A sweep begins only once every earlier turn is synced. So a reader that began there and
        // one that has read more agree on what to write again, and each can rely on the other's.
        if ledger.began_sweep_at(first) {
            self.turns.clear();
            self.synced = Stamp { seq: first.seq.saturating_sub(1), ..first };
        } else if first.seq == 1 {
            self.turns.clear();
        }
        self.turns.push_back((ledger.last, changes));
        if self.turns.len() > TURNS_IN_FLIGHT
            && let Some((oldest, _)) = self.turns.pop_front()
        {
            self.synced = oldest;
        }
    }

    /// The stream's last whole turn.
    pub(super) fn last(&self) -> Stamp {
        self.turns.back().map(|(stamp, _)| *stamp).unwrap_or_default()
    }

    pub fn into_first_turn(self, tail: Option<Tail>) -> FirstTurn {
        let (restored, unusable) = tail.map(|tail| tail.past(self.last())).unwrap_or_default();
        let last_token = restored.iter().map(|(token, _)| *token).max().unwrap_or(0);
        let (follows, count) = (Follows::LastUpTo(self.synced), restored.len());
        let unsynced = self.turns.iter().flat_map(|(_, changes)| changes.iter());
        let all = unsynced.chain(restored.into_iter().flat_map(|(_, changes)| changes));
        let rows: BTreeMap<_, _> = all.map(|change| (change.id(), change)).collect();
        FirstTurn {
            changes: rows.into_values().collect(),
            follows,
            last_token,
            restored: count,
            unusable,
        }
    }
}

impl Tail {
    pub fn new(stream_end: Stamp) -> Tail {
        Tail { stream_end, turns: BTreeMap::new() }
    }

    /// Takes the tail's messages in any order, and any number of times.
    pub fn add(&mut self, message: &[u8]) -> Result<(), Damage> {
        match Record::decode(0, message) {
            Ok(Some(Record { version, head: Head::Synced(head), rows }))
                if head.stamp.is_past(self.stream_end) =>
            {
                let new = || Turn { head, version, pieces: BTreeMap::new() };
                let turn = self.turns.entry(order(head.stamp)).or_insert_with(new);
                turn.pieces.insert(head.piece, rows.into());
                Ok(())
            }
            Err(newer @ Damage::Newer { .. }) => Err(newer),
            // A turn that is missing shows in the one that follows it.
            _ => Ok(()),
        }
    }

    /// The next leader's epoch must be higher, or its turns could be confused with these.
    pub fn last_epoch(&self) -> u64 {
        self.turns.last_key_value().map_or(0, |((epoch, ..), _)| *epoch)
    }

    /// The newest unbroken run of turns from `end` on, each with its last token; and how many
    /// turns are newer still.
    ///
    /// The last of the run may never have been committed. Its leader did make it from those before
    /// it, and nobody has been told otherwise, so keeping it is as right as dropping it.
    fn past(mut self, end: Stamp) -> (Vec<(Token, Vec<Change>)>, usize) {
        self.turns.retain(|_, turn| {
            let stamp = turn.head.stamp;
            let is_rival = stamp.epoch == end.epoch && !stamp.is_same_term(end);
            stamp.is_past(end) && !is_rival && turn.pieces.keys().copied().eq(0..turn.head.pieces)
        });
        // Each turn that follows from the stream, with the one before it if that is here too.
        let mut linked = BTreeMap::new();
        for (&at, turn) in &self.turns {
            if let Some(before) = self.turn_before(turn.head.follows, end)
                && before.is_none_or(|before| linked.contains_key(&before))
            {
                linked.insert(at, before);
            }
        }
        let newest = linked.keys().next_back().copied();
        let unusable = self.turns.keys().filter(|at| Some(**at) > newest).count();
        let run: Vec<_> = std::iter::successors(newest, |at| *linked.get(at)?).collect();
        let decode = |at| {
            let Turn { head, version, pieces } = self.turns.remove(&at)?;
            let rows: Vec<u8> = pieces.into_values().flatten().collect();
            Some((head.last_token, decode_rows(version, &rows).collect::<Result<_, _>>().ok()?))
        };
        (run.into_iter().rev().map_while(decode).collect(), unusable)
    }

    /// `Some(None)` if it follows straight from the stream, and `None` if turns are missing.
    fn turn_before(&self, follows: Follows, end: Stamp) -> Option<Option<Order>> {
        let stamp = match follows {
            Follows::Turn(stamp) => return Some(stamp.is_past(end).then(|| order(stamp))),
            Follows::LastUpTo(stamp) => stamp,
        };
        let term = self.turns.range((stamp.epoch, 0, 0)..=(stamp.epoch, u64::MAX, u64::MAX));
        let mut term = term.filter(|(_, turn)| turn.head.stamp.is_same_term(stamp));
        if stamp.seq == 0 {
            // That term began by writing every row again, after a repair or a deleted stream.
            let first = term.next().filter(|it| matches!(it.1.head.follows, Follows::LastUpTo(_)));
            return Some(first.map(|(at, _)| *at));
        }
        match term.rfind(|(at, _)| **at <= order(stamp)) {
            Some((at, _)) => Some(Some(*at)),
            None => (!stamp.is_past(end) || stamp.is_same_term(end)).then_some(None),
        }
    }
}

/// Epoch, sequence number and leader.
type Order = (u64, u64, u64);

fn order(stamp: Stamp) -> Order {
    (stamp.epoch, stamp.seq, stamp.leader)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{coordinator::journal::record::Anchor, protocol::Json};

    fn stamp(epoch: u64, seq: u64) -> Stamp {
        Stamp { epoch, leader: epoch * 10, seq }
    }

    fn row(stamp: Stamp) -> Change {
        Change::Note(format!("{}.{}", stamp.epoch, stamp.seq).into(), Some(Box::new(Json::of(&0))))
    }

    fn push(unsynced: &mut Unsynced, turn: Stamp, changes: &[Change], sweep: Option<Stamp>) {
        let mut ledger = Ledger::default();
        (ledger.last, ledger.anchor) = (turn, sweep.map(|stamp| Anchor { offset: 0, stamp }));
        unsynced.push(turn, &ledger, changes.into());
    }

    /// The stream ends at turn 1.3. Each turn of the tail comes with the one that it follows.
    fn restored(turns: &[(Stamp, Follows)]) -> (Vec<Change>, usize) {
        let (mut unsynced, mut tail) = (Unsynced::default(), Tail::new(stamp(1, 3)));
        push(&mut unsynced, stamp(1, 3), &[], None);
        for &(stamp, follows) in turns.iter().rev() {
            let head = Head::Synced(Synced { stamp, follows, last_token: 0, piece: 0, pieces: 1 });
            tail.add(&Record::new(head, Changes::from(&[row(stamp)][..]).bytes()).encode())
                .unwrap();
        }
        let first = unsynced.into_first_turn(Some(tail));
        (first.changes, first.unusable)
    }

    #[test]
    fn turns_count_up_to_a_gap() {
        let turns = [(3, 1), (5, 3), (6, 5), (9, 7)];
        let turns = turns.map(|(seq, before)| (stamp(1, seq), Follows::Turn(stamp(1, before))));
        assert_eq!(restored(&turns), (vec![row(stamp(1, 5)), row(stamp(1, 6))], 1));
    }

    #[test]
    fn a_deposed_leaders_turns_count_only_as_far_as_its_successor_says() {
        let turns = [
            (stamp(1, 4), Follows::Turn(stamp(1, 2))),
            (stamp(2, 1), Follows::LastUpTo(stamp(1, 5))),
            (stamp(1, 8), Follows::Turn(stamp(1, 4))),
        ];
        assert_eq!(restored(&turns), (vec![row(stamp(1, 4)), row(stamp(2, 1))], 0));
    }

    #[test]
    fn a_term_that_the_tail_no_longer_holds_is_a_gap() {
        assert_eq!(restored(&[(stamp(3, 1), Follows::LastUpTo(stamp(2, 900)))]), (vec![], 1));
    }

    #[test]
    fn what_follows_a_repair_counts_though_the_repair_is_lost() {
        let turns = [(stamp(3, 1), Follows::LastUpTo(stamp(2, 0)))];
        assert_eq!(restored(&turns), (vec![row(stamp(3, 1))], 0));
    }

    #[test]
    fn a_reader_that_began_at_a_sweep_writes_again_what_any_other_would() {
        let [warm, cold] = [1, 5].map(|from| {
            let mut unsynced = Unsynced::default();
            for turn in (from..=5).map(|seq| stamp(1, seq)) {
                push(&mut unsynced, turn, &[row(turn)], (turn.seq == 5).then_some(turn));
            }
            let FirstTurn { changes, follows, .. } = unsynced.into_first_turn(None);
            (changes, follows)
        });
        assert_eq!(warm, cold);
    }

    #[test]
    fn a_successor_writes_the_last_turns_again() {
        let mut unsynced = Unsynced::default();
        (1..=5).for_each(|seq| push(&mut unsynced, stamp(1, seq), &[row(stamp(1, seq))], None));
        let FirstTurn { changes, follows, .. } = unsynced.into_first_turn(None);
        assert_eq!(
            (changes, follows),
            (vec![row(stamp(1, 4)), row(stamp(1, 5))], Follows::LastUpTo(stamp(1, 3)))
        );
    }
}
