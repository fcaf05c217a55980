//! The last minutes of throughput, kept here so that a page opens with its charts drawn.

use std::collections::VecDeque;

use serde::Serialize;

use crate::protocol::{
    Time,
    listing::{Overview, Totals},
};

const KEPT_BEATS: usize = 300;

#[derive(Default)]
pub(super) struct Pulse {
    pub beats: VecDeque<Beat>,
    last: Option<(Time, u64, Totals)>,
}

/// Rates per second, since the beat before.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(super) struct Beat {
    at: Time,
    admitted: f64,
    duplicates: f64,
    done: f64,
    failed: f64,
}

impl Pulse {
    pub fn record(&mut self, at: Time, overview: &Overview) {
        let now = overview.totals;
        // A new leader counts from zero.
        let before = self.last.replace((at, overview.epoch, now));
        let Some((then, _, before)) = before.filter(|&(_, epoch, _)| epoch == overview.epoch)
        else {
            return;
        };
        let seconds = (at - then).0.max(1) as f64 / 1e3;
        let rate = |count: fn(&Totals) -> u64| {
            (count(&now).saturating_sub(count(&before)) as f64 / seconds * 10.0).round() / 10.0
        };
        if self.beats.len() == KEPT_BEATS {
            self.beats.pop_front();
        }
        self.beats.push_back(Beat {
            at,
            admitted: rate(|totals| totals.accepted + totals.granted),
            duplicates: rate(|totals| totals.duplicates),
            done: rate(|totals| totals.done),
            failed: rate(|totals| totals.failed),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_per_second_and_skip_a_change_of_leader() {
        let mut pulse = Pulse::default();
        for (at, epoch, done) in [(0, 1, 100), (2_000, 1, 110), (3_000, 2, 500), (4_000, 2, 507)] {
            let totals = Totals { done, ..Totals::default() };
            pulse.record(Time(at), &Overview { epoch, totals, ..Overview::default() });
        }
        assert_eq!(pulse.beats.iter().map(|beat| beat.done).collect::<Vec<_>>(), [5.0, 7.0]);
    }
}
