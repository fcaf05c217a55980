//! Which turns a new leader has kept. After a power cut, the stream no longer says.

use super::Oracle;
use crate::coordinator::simulator::{
    broker::Broker,
    model::Model,
    reader::{Rows, Turn, apply, synced_turns},
};

impl Oracle {
    /// A new leader begins with every committed turn, and perhaps with some that followed them.
    pub(super) fn on_first_turn(&mut self, first: Turn, broker: &Broker) {
        if std::mem::take(&mut self.is_cut) || self.reader.rows != self.model.state.rows {
            let uncommitted = self.turns[self.committed..].iter().cloned();
            let others = uncommitted.chain(synced_turns(&broker.synced));
            let others = others
                .filter(|turn| !turn.changes.is_empty() && turn.stamp.epoch < first.stamp.epoch);
            self.restorable.extend(
                others.map(|turn| ((turn.stamp.epoch, turn.stamp.seq, turn.stamp.leader), turn)),
            );
            let counts = (self.committed..=self.turns.len()).rev();
            let mut best: Option<(Vec<Turn>, Model)> = None;
            // A lost turn gives the same rows if a later one wrote over all of its own. That one
            // then fails a check, since it was made from other rows.
            for turns in counts.flat_map(|count| self.explain(count)) {
                let (model, is_sound) = self.replay(&turns);
                if is_sound || best.is_none() {
                    best = Some((turns, model));
                }
                if is_sound {
                    break;
                }
            }
            match best {
                Some(best) => (self.turns, self.model) = best,
                None => {
                    self.breach("a new leader lacks a committed change, or has a false one".into())
                }
            }
        }
        self.model.lanes.on_takeover();
        self.turns.push(Turn { changes: Vec::new(), ..first });
    }

    /// Each way to give the stream's rows, from the first `count` turns and the latest restorable
    /// ones. The fullest come first, since no check notices a turn that is left out.
    fn explain(&self, count: usize) -> impl Iterator<Item = Vec<Turn>> {
        let extend =
            |rows: &mut Rows, turn: &Turn| turn.changes.iter().for_each(|it| apply(rows, it));
        let (kept, mut rows) = (&self.turns[..count], Rows::new());
        kept.iter().for_each(|turn| extend(&mut rows, turn));
        let is_later = |turn: &&Turn| kept.last().is_none_or(|last| turn.stamp.is_past(last.stamp));
        let mut later: Vec<_> = self.restorable.values().rev().filter(is_later).take(8).collect();
        later.reverse();
        (0..1_u32 << later.len()).rev().filter_map(move |subset| {
            let picked = || {
                (0..).zip(&later).filter(move |(at, _)| subset >> at & 1 == 1).map(|(_, it)| *it)
            };
            let mut rows = rows.clone();
            picked().for_each(|turn| extend(&mut rows, turn));
            (rows == self.reader.rows).then(|| kept.iter().chain(picked()).cloned().collect())
        })
    }

    /// The model after these turns, and whether the uncommitted ones pass its checks. The facts have
    /// moved on since the turns were made, so a failed check is no breach.
    fn replay(&self, turns: &[Turn]) -> (Model, bool) {
        let (mut model, mut is_sound) = (Model::default(), true);
        for (at, turn) in turns.iter().enumerate() {
            for change in &turn.changes {
                let checked = model.apply(change, &self.facts, self.latest_clock);
                is_sound &= checked.is_ok() || at < self.committed;
            }
        }
        (model, is_sound)
    }
}
