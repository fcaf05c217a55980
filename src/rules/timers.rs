//! Deadlines, at most one per thing.

use std::collections::{BTreeSet, HashMap};

use crate::{
    protocol::Time,
    rows::{FlowNo, Name, Shelf, WaiterId},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Timer {
    /// The earliest deadline of any work there. One per work would double the memory of a key.
    Shelf(Shelf),
    Waiter(WaiterId),
    /// A lane's row has a pause or a memory that ends.
    Lane(Name),
    /// A lane may let out another job.
    Line(Name),
    Flow(FlowNo),
    Schedule(Name),
    Round,
    Probe(Name),
    Marker,
    Burial(Name),
    Backlog(Name),
}

#[derive(Default)]
pub(super) struct Timers {
    by_time: BTreeSet<(Time, Timer)>,
    by_timer: HashMap<Timer, Time>,
    /// Every write of a work looks at its shelf's timer, which must not cost a hash.
    by_shelf: Vec<Time>,
}

impl Timers {
    /// [`Time::NEVER`] clears it.
    pub fn set(&mut self, timer: Timer, at: Time) {
        let old = self.replace(&timer, at);
        if old != Time::NEVER {
            self.by_time.remove(&(old, timer.clone()));
        }
        if at != Time::NEVER {
            self.by_time.insert((at, timer));
        }
    }

    /// Sets it, unless it is set for earlier.
    pub fn hasten(&mut self, timer: Timer, at: Time) {
        let current = match &timer {
            Timer::Shelf(shelf) => self.by_shelf.get(shelf.number()),
            _ => self.by_timer.get(&timer),
        };
        if at < current.copied().unwrap_or(Time::NEVER) {
            self.set(timer, at);
        }
    }

    fn replace(&mut self, timer: &Timer, at: Time) -> Time {
        let old = match timer {
            Timer::Shelf(shelf) => {
                self.by_shelf.resize(Shelf::COUNT, Time::NEVER);
                Some(std::mem::replace(&mut self.by_shelf[shelf.number()], at))
            }
            _ if at == Time::NEVER => self.by_timer.remove(timer),
            _ => self.by_timer.insert(timer.clone(), at),
        };
        old.unwrap_or(Time::NEVER)
    }

    pub fn next(&self) -> Option<Time> {
        self.by_time.first().map(|(at, _)| *at)
    }

    pub fn pop_due(&mut self, now: Time) -> Option<Timer> {
        self.next().filter(|at| *at <= now)?;
        let (_, timer) = self.by_time.pop_first()?;
        self.replace(&timer, Time::NEVER);
        Some(timer)
    }
}
