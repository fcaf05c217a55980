//! The jobs that gates have made of messages: which are due to be forwarded, and how they end.

use std::collections::{BTreeMap, BTreeSet};

use super::{Ending, Fate, Works};
use crate::{
    coordinator::rules::context::Context,
    coordinator::store::{JobResult, Name, Stage, Work},
    protocol::{Key, Namespace, Span, Token},
};

/// By gate. A job that waits for its delay or its lane is only counted.
#[derive(Debug, PartialEq)]
pub(crate) struct Gated {
    namespace: Namespace,
    gates: BTreeMap<Name, Jobs>,
}

#[derive(Debug, Default, PartialEq)]
struct Jobs {
    count: u64,
    /// Those in [`Stage::Publishing`], in order of acceptance.
    due: BTreeSet<(Token, Key)>,
}

static NO_JOBS: Jobs = Jobs { count: 0, due: BTreeSet::new() };

impl Gated {
    pub fn new(namespace: Namespace) -> Gated {
        Gated { namespace, gates: BTreeMap::new() }
    }

    pub fn on_change(&mut self, key: Key, old: Option<&Work>, new: Option<&Work>) {
        if let Some((gate, old)) = self.with_gate(old)
            && let Some(jobs) = self.gates.get_mut(gate)
        {
            jobs.due.remove(&(old.accepted(), key));
            jobs.count -= 1;
            if jobs.count == 0 {
                self.gates.remove(gate);
            }
        }
        if let Some((gate, new)) = self.with_gate(new) {
            let jobs = self.gates.entry(gate.into()).or_default();
            jobs.count += 1;
            if let Stage::Publishing(_) = new.stage {
                jobs.due.insert((new.accepted(), key));
            }
        }
    }

    pub fn count(&self, gate: &str) -> u64 {
        self.gates.get(gate).unwrap_or(&NO_JOBS).count
    }

    pub fn due(&self, gate: &str) -> impl ExactSizeIterator<Item = (Token, Key)> + use<'_> {
        self.gates.get(gate).unwrap_or(&NO_JOBS).due.iter().copied()
    }

    fn with_gate<'a>(&self, work: Option<&'a Work>) -> Option<(&'a str, &'a Work)> {
        Some((self.namespace.gate_of(&work?.job()?.route.queue)?, work?))
    }

    #[cfg(test)]
    pub fn check(&self, store: &crate::coordinator::store::Store) -> bool {
        let mut derived = Gated::new(self.namespace.clone());
        store.works_after(None).for_each(|(key, work)| derived.on_change(key, None, Some(&work)));
        *self == derived
    }
}

impl Works {
    /// A message has passed, or is refused, unless it was cancelled meanwhile. No consumer has a
    /// ticket for it, so its row is kept only while it is fresh.
    pub fn end_gated(&mut self, cx: &mut Context, key: Key, accepted: Token, has_passed: bool) {
        let work = self.get(cx, key);
        if work.job().is_none() || work.accepted() != accepted {
            return;
        }
        let ended = Work { fresh_for: work.fresh_for, ..Work::default() };
        if !has_passed {
            return self.abandon(cx, key, ended, "its gate refused it");
        }
        cx.totals.done += 1;
        let (result, fresh_until) = (JobResult::None, cx.now + work.fresh_for);
        self.endings.push_back(Ending { key, fate: Fate::Done { result, fresh_until } });
        let is_remembered = work.fresh_for > Span::ZERO;
        let stage = if is_remembered { Stage::Done(JobResult::None) } else { Stage::Gone };
        self.enter(cx, key, ended, stage);
    }
}
