//! How deep one queue is: the broker's last count, and the dispatched jobs that have left since.

use crate::{coordinator::rules::io::Depth, protocol::Time};

#[derive(Default)]
pub(super) struct Gauge {
    /// The measure that is under way: when it was asked for, and how many jobs were confirmed.
    measuring: Option<(Time, u64)>,
    measured_at: Time,
    /// By the last measure, unless that failed.
    depth: Option<Depth>,
    has_failed: bool,
    /// Until a measure has counted a consumer, a job that leaves may have been purged.
    has_had_consumer: bool,
    /// Dispatched jobs that have since started or ended.
    departed: u64,
    /// Dispatched jobs that the last measure did not find: consumers have them, or they are lost.
    missing: u64,
    /// Copies of jobs that were cancelled or replaced, which may still be in the queue.
    retired: u64,
}

/// Why a job is no longer dispatched.
pub(super) enum Departure {
    /// A consumer has said `start` or `done`.
    Reported,
    /// It is left to the broker.
    Unreported,
    /// It was cancelled or replaced.
    Retired,
}

/// Each `confirmed` is how many dispatched jobs have had their publishes confirmed.
impl Gauge {
    pub fn new(now: Time) -> Gauge {
        Gauge { measured_at: now, ..Gauge::default() }
    }

    pub fn begin_measure(&mut self, confirmed: u64, now: Time) {
        self.measuring = Some((now, confirmed));
    }

    /// Returns when the measure was asked for, if one was under way.
    pub fn end_measure(&mut self, depth: Option<Depth>, confirmed: u64, now: Time) -> Option<Time> {
        let (asked, confirmed_then) = self.measuring.take()?;
        (self.depth, self.measured_at, self.has_failed) = (depth, now, depth.is_none());
        if let Some(Depth { ready, consumers }) = depth {
            self.has_had_consumer |= consumers > 0;
            let gone = (confirmed_then + self.retired).saturating_sub(ready.into());
            let retired_gone = gone.min(self.retired);
            (self.retired, self.departed) =
                (self.retired - retired_gone, self.departed + retired_gone);
            self.missing = (gone - retired_gone).min(confirmed);
        }
        Some(asked)
    }

    pub fn note_departure(&mut self, departure: Departure, confirmed: u64) {
        match departure {
            Departure::Reported => self.departed += 1,
            Departure::Unreported if self.missing > 0 => {
                (self.departed, self.missing) = (self.departed + 1, self.missing - 1);
            }
            Departure::Unreported => {}
            Departure::Retired => self.retired += 1,
        }
        self.missing = self.missing.min(confirmed);
    }

    pub fn on_clock_set_back(&mut self, now: Time) {
        self.measured_at = self.measured_at.min(now);
        self.measuring.iter_mut().for_each(|(asked, _)| *asked = now.min(*asked));
    }

    /// How many dispatched jobs are in the queue, or on their way there.
    pub fn estimate(&self, dispatched: u64, confirmed: u64) -> u64 {
        dispatched + self.retired - self.missing.min(confirmed)
    }

    /// How many dispatched jobs have ever left the queue.
    pub fn consumed(&self) -> u64 {
        self.departed + self.missing
    }

    pub fn missing(&self) -> u64 {
        self.missing
    }

    pub fn depth(&self) -> Option<Depth> {
        self.depth
    }

    /// When the measure that is under way was asked for.
    pub fn asked_at(&self) -> Option<Time> {
        self.measuring.map(|(asked, _)| asked)
    }

    pub fn measured_at(&self) -> Time {
        self.measured_at
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub fn has_had_consumer(&self) -> bool {
        self.has_had_consumer
    }
}
