//! Moving state between namespaces.

mod drain;
mod export;
mod import;
mod pages;
#[cfg(test)]
mod tests;

pub(super) use drain::{check_undrained, check_unsealed};
use pages::{cursor, listed, position};

use super::Rules;
use crate::protocol::{Answer, Json, Key, Refusal, State, Time, transfer::Step};

impl Rules {
    pub(super) fn transfer(&mut self, step: &Json) -> Result<Answer, Refusal> {
        let step = step.decode().map_err(|error| {
            Refusal::bad(format!("`step`: {error:.200}; use the coordinator's version of warrener"))
        })?;
        let works = &mut self.works;
        match step {
            Step::Export { after } => Ok(export::everything(works, position(after)?)),
            Step::Borrowed { queue, jobs, after } => {
                Ok(export::borrowed(works, &queue, jobs, position(after)?))
            }
            Step::Works { keys, after } => {
                self.takers.store_what_is_read(works);
                Ok(export::by_key(works, keys, position(after)?))
            }
            Step::Queues { after } => Ok(export::queues(works, position(after)?)),
            Step::Kept { after } => Ok(export::movable(works, position(after)?)),
            Step::Import { from, lines } => self.import(&from, &lines),
            Step::Adopt { flow, after } => {
                let next = self.flows.adopt(works, &flow, position(after)?.unwrap_or(0));
                Ok(Answer { cursor: next.as_ref().map(cursor), ..Answer::default() })
            }
            Step::Purge { dead } => self.purge(dead),
            Step::Identify { id } => drain::identify(&mut works.cx, &id),
            Step::Progress {} => Ok(listed(drain::current(&works.cx))),
            Step::Begin { to, id } => drain::begin(works, &to, &id),
            Step::Seal {} => self.seal(),
            Step::Copied {} => drain::copied(&mut works.cx),
            Step::Moved { keys } => drain::moved(works, keys),
            Step::Finish { leave_queued } => self.finish_drain(leave_queued),
            Step::Reopen {} => Ok(self.end_drain()),
        }
    }

    /// Unlike `forget`, this spares a work that has been replayed since it was listed.
    fn purge(&mut self, mut dead: Vec<(Key, Time)>) -> Result<Answer, Refusal> {
        drain::check_unsealed(&self.works.cx)?;
        dead.retain(|&(key, since)| {
            let work = self.works.get(key);
            let is_same = work.state() == State::Dead && work.since == since;
            if is_same {
                self.works.forget(key);
            }
            is_same
        });
        Ok(listed(dead.into_iter().map(|(key, _)| key)))
    }
}
