//! Who wants a work queue's jobs: takers, the queue's own consumers, or both.
//!
//! A kind's queue is fed only while it has consumers, or while nobody takes from the kind. What is
//! in it all the same, the leader reads back for the takers.

use crate::{
    coordinator::rules::io::Depth,
    protocol::{Span, Time},
};

/// After this long with no `take` and no taken run, the queue is fed again, for one that polls it.
const REMEMBER_FOR: Span = Span::seconds(60);
/// A kind's first takes wait this long for the jobs that are in its queue, so that all are in order.
const READ_BACK_WITHIN: Span = Span::seconds(2);
/// Jobs that a worker has claimed early keep its slots from a limited job. So after one of those,
/// none is claimed early for this long.
const NOT_EARLY_FOR: Span = Span::seconds(1);
/// How often to look for consumers that have come or gone.
const BUSY_INTERVAL: Span = Span(250);
const IDLE_INTERVAL: Span = Span::seconds(10);
const MAX_PREFETCH: u16 = 256;

#[derive(Default)]
pub(super) struct Demand {
    /// A `take` waits.
    pub has_takers: bool,
    /// When takers were last known of. `None` once they are forgotten.
    last_seen: Option<Time>,
    /// Until then takes wait for dispatched jobs to be read back.
    reading_back_until: Time,
    early_from: Time,
    /// By the last measure, apart from the leader.
    has_consumers: bool,
    /// The prefetch of the leader's own consumer, if it has one.
    pub reader: Option<u16>,
    /// How many more jobs may be read back although they should stay in the queue.
    pub wanted: u32,
    /// The most slots that a `take` has had.
    most_slots: u32,
}

impl Demand {
    pub fn is_taken(&self) -> bool {
        self.last_seen.is_some()
    }

    /// Whether the scheduler publishes to the queue.
    pub fn is_fed(&self) -> bool {
        !self.is_taken() || self.has_consumers && self.reader.is_none()
    }

    /// Returns whether these are the first takers.
    pub fn note_takers(&mut self, slots: u32, now: Time) -> bool {
        let is_first = self.last_seen.replace(now).is_none();
        if is_first {
            self.reading_back_until = now + READ_BACK_WITHIN;
        }
        (self.wanted, self.most_slots) = (self.wanted.max(slots), self.most_slots.max(slots));
        is_first
    }

    /// Until when takes must wait, while the queue has dispatched jobs.
    pub fn reading_back_until(&self, now: Time) -> Option<Time> {
        let until = self.reading_back_until;
        (!self.has_consumers && (now..=now + READ_BACK_WITHIN).contains(&until) && until != now)
            .then_some(until)
    }

    pub fn note_limited_start(&mut self, now: Time) {
        self.early_from = now + NOT_EARLY_FOR;
    }

    pub fn allows_early(&self, now: Time) -> bool {
        self.early_from <= now || self.early_from > now + NOT_EARLY_FOR
    }

    pub fn on_measured(&mut self, depth: Option<Depth>, has_taken_runs: bool, now: Time) {
        self.has_consumers = depth.map_or(self.has_consumers, |depth| depth.consumers > 0);
        if self.has_takers || has_taken_runs {
            self.last_seen = Some(now);
        }
        self.last_seen.take_if(|seen| now - *seen >= REMEMBER_FOR);
    }

    /// The prefetch that the leader's own consumer should have, if it should have one. It competes
    /// with other consumers only while they `are_behind`. Where a queue's depth is to show the
    /// backlog, it holds no more than a worker would.
    pub fn wanted_reader(&self, are_behind: bool, is_fair: bool) -> Option<u16> {
        let slots = self.most_slots.min(MAX_PREFETCH.into()).next_power_of_two() as u16;
        let prefetch = if is_fair { MAX_PREFETCH } else { slots };
        (self.is_taken() && (!self.has_consumers || are_behind)).then_some(prefetch)
    }

    pub fn measure_interval(&self, has_jobs: bool) -> Option<Span> {
        let interval = if has_jobs || self.has_consumers { BUSY_INTERVAL } else { IDLE_INTERVAL };
        self.is_taken().then_some(interval)
    }
}
