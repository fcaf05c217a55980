//! How many dispatched jobs a queue may hold: just enough to keep its consumers busy.
//!
//! Whatever is in a queue is past the reach of fairness and priority, so the window should be
//! small. It doubles while the queue runs dry, and shrinks while jobs stand in it.

use crate::{
    coordinator::rules::io::Depth,
    protocol::{Span, Time},
};

/// Until a consumer is seen, and whenever there is none.
pub(crate) const IDLE_WINDOW: u64 = 64;
const MIN_WINDOW: u64 = 4;
const MAX_WINDOW: u64 = 50_000;
/// How often it may shrink, and how far back it looks for what consumers take.
pub(crate) const PERIOD: Span = Span::seconds(1);
/// This much of the consumers' time is left standing in the queue.
const RESERVE: Span = Span(50);
/// How long after a measure the next is due: when the queue ran dry, or moved, or stands still.
pub(crate) const SOON: Span = Span(15);
const MOVING: Span = Span(100);
const STALLED: Span = Span(250);
const UNCONSUMED: Span = Span::seconds(1);

pub(crate) struct Window {
    size: u64,
    /// A lane has had to wait for room since the last measure.
    was_full: bool,
    has_consumers: bool,
    measure_interval: Span,
    /// How many jobs consumers had taken by the last measure.
    taken: u64,
    period: Period,
    taken_last_period: u64,
}

struct Period {
    since: Time,
    taken_before: u64,
    least_ready: u64,
    ran_dry: bool,
}

impl Window {
    pub fn new(now: Time) -> Window {
        Window {
            size: IDLE_WINDOW,
            was_full: false,
            has_consumers: false,
            measure_interval: Span::ZERO,
            taken: 0,
            period: Period { since: now, taken_before: 0, least_ready: u64::MAX, ran_dry: false },
            taken_last_period: 0,
        }
    }

    /// A limited lane may overdraw it, since time that it spends waiting is rate that it loses.
    /// Twice the size leaves it room even just after the window has been halved.
    pub fn size(&self, is_limited: bool) -> u64 {
        let most = self.taken_last_period.max(self.size + IDLE_WINDOW);
        if is_limited && self.has_consumers { most.min(2 * self.size) } else { self.size }
    }

    pub fn has_consumers(&self) -> bool {
        self.has_consumers
    }

    pub fn was_full(&self) -> bool {
        self.was_full
    }

    /// How long after the last measure the next is due.
    pub fn measure_interval(&self) -> Span {
        self.measure_interval
    }

    pub fn note_full(&mut self) {
        self.was_full = true;
    }

    /// A consumer has reported on a job.
    pub fn note_report(&mut self) {
        self.measure_interval =
            self.measure_interval.min(if self.has_consumers { MOVING } else { SOON });
        self.has_consumers = true;
    }

    pub fn note_unmeasured(&mut self) {
        (self.was_full, self.measure_interval) = (false, UNCONSUMED);
    }

    /// `taken` counts the jobs that consumers have taken so far.
    pub fn adjust(&mut self, depth: Depth, taken: u64, now: Time) {
        let has_moved = taken > std::mem::replace(&mut self.taken, taken);
        let ready = u64::from(depth.ready);
        // One that polls with `basic.get` is not counted by the broker.
        self.has_consumers = depth.consumers > 0 || has_moved;
        let ran_dry = std::mem::take(&mut self.was_full) && ready <= self.size / 8;
        let taken_this_period = taken.saturating_sub(self.period.taken_before);
        self.period.least_ready = self.period.least_ready.min(ready);
        if ran_dry {
            self.period.ran_dry = true;
            let most = taken_this_period.max(self.taken_last_period).clamp(IDLE_WINDOW, MAX_WINDOW);
            self.size = self.size.max(most.min(2 * self.size));
        }
        if !(self.period.since..self.period.since + PERIOD).contains(&now) {
            self.end_period(taken_this_period, depth.consumers.into(), now);
        }
        self.measure_interval = if ran_dry {
            SOON
        } else if has_moved {
            MOVING
        } else if self.has_consumers {
            STALLED
        } else {
            UNCONSUMED
        };
    }

    fn end_period(&mut self, taken: u64, consumers: u64, now: Time) {
        let per_second = taken * 1_000 / (now - self.period.since).0.max(1);
        let surplus = self.period.least_ready.saturating_sub(per_second * RESERVE.0 / 1_000);
        if consumers == 0 && taken == 0 {
            self.size = IDLE_WINDOW;
        } else if surplus > 0 {
            let least = consumers.clamp(MIN_WINDOW, IDLE_WINDOW);
            self.size = (self.size - surplus.min(self.size) / 2).min(per_second).max(least);
        } else if !self.period.ran_dry {
            self.size = self.size.min(per_second.max(IDLE_WINDOW));
        }
        self.period =
            Period { since: now, taken_before: self.taken, least_ready: u64::MAX, ran_dry: false };
        self.taken_last_period = per_second;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Keeps a queue full for consumers that could take `per_second`, and measures it when due.
    /// Returns what they took in the last second.
    fn consume(window: &mut Window, now: &mut Time, per_second: u64, seconds: u64) -> u64 {
        let (end, mut last_second) = (*now + Span::seconds(seconds), 0);
        while *now < end {
            let measure_interval = window.measure_interval().max(SOON);
            *now = *now + measure_interval;
            let took = window.size(false).min(per_second * measure_interval.0 / 1_000);
            let ready = (window.size(false) - took) as u32;
            last_second += if end - *now < PERIOD { took } else { 0 };
            window.note_full();
            window.adjust(
                Depth { ready, consumers: (per_second > 0).into() },
                window.taken + took,
                *now,
            );
        }
        last_second
    }

    #[test]
    fn it_follows_what_consumers_take_up_and_down() {
        let (mut window, mut now) = (Window::new(Time(0)), Time(0));
        for per_second in [20_000, 100, 5_000, 10] {
            let took = consume(&mut window, &mut now, per_second, 5);
            assert!(took >= per_second * 95 / 100, "{took} of {per_second}");
            assert!(window.size(false) <= per_second, "{} for {per_second}", window.size(false));
        }
        consume(&mut window, &mut now, 0, 3);
        assert_eq!(window.size(true), IDLE_WINDOW);
    }

    #[test]
    fn an_empty_queue_that_nobody_takes_from_does_not_grow_it() {
        let mut window = Window::new(Time(0));
        for millis in 0..5_000 {
            window.note_full();
            window.adjust(Depth { ready: 0, consumers: 1 }, 0, Time(millis));
        }
        assert_eq!(window.size(false), IDLE_WINDOW);
    }
}
