//! Rates, kept with a leaky bucket.

use crate::{
    coordinator::store::Bucket,
    protocol::{Span, Time},
};

/// A job that is this late does not delay the next. Each gap is stretched to match, so that
/// catching up never puts more than the rate in one second.
const TOLERANCE_MILLIS: f64 = 30.0;
/// Publishes are a little further apart than starts, so that jobs which bunched up in their queue
/// spread out again.
const PUBLISH_MARGIN: f64 = 0.004;
const MAX_PUBLISH_MARGIN_MILLIS: f64 = 1_000.0;

/// A lane's rate, for one job.
#[derive(Clone, Copy)]
pub(crate) struct Rate {
    /// How long the bucket takes to lose one unit.
    unit_millis: f64,
    cost: f64,
    burst: f64,
}

impl Rate {
    pub fn new(per_second: f64, cost: f64, burst: f64) -> Rate {
        let tolerance = TOLERANCE_MILLIS / per_second.max(1.0);
        let unit_millis = (1e3 / per_second + tolerance).min(Span::MAX.0 as f64);
        Rate { unit_millis, cost, burst }
    }

    pub fn for_publishes(self) -> Rate {
        let margin = (self.unit_millis * PUBLISH_MARGIN).min(MAX_PUBLISH_MARGIN_MILLIS);
        Rate { unit_millis: self.unit_millis + margin, ..self }
    }

    /// When the job may go. One that costs more than the burst needs an empty bucket.
    pub fn opens_at(self, bucket: Option<Bucket>) -> Time {
        bucket.map_or(Time(0), |bucket| self.falls_to(bucket, (self.burst - self.cost).max(0.0)))
    }

    /// When the bucket says nothing any more.
    pub fn empties_at(self, bucket: Bucket) -> Time {
        self.falls_to(bucket, 0.0)
    }

    pub fn charge(self, bucket: Option<Bucket>, now: Time) -> Bucket {
        let lowest = -TOLERANCE_MILLIS / self.unit_millis;
        let level = bucket.map_or(lowest, |bucket| {
            (bucket.level - (now - bucket.at).0 as f64 / self.unit_millis).max(lowest)
        });
        Bucket { level: level + self.cost, at: now }
    }

    /// The time that the job uses up.
    pub fn gap(self) -> Span {
        Span((self.cost * self.unit_millis).ceil() as u64)
    }

    fn falls_to(self, bucket: Bucket, level: f64) -> Time {
        // The cast saturates at both ends.
        bucket.at + Span(((bucket.level - level) * self.unit_millis).ceil() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When jobs go, if each goes as soon as it may, or up to `late` ms after.
    fn times(rate: Rate, count: usize, late: u64) -> Vec<u64> {
        let (mut bucket, mut now, mut rng) = (None, Time(0), fastrand::Rng::with_seed(1));
        let next = |_| {
            now = now.max(rate.opens_at(bucket)) + Span(rng.u64(..=late));
            bucket = Some(rate.charge(bucket, now));
            now.0
        };
        (0..count).map(next).collect()
    }

    #[test]
    fn no_second_has_more_than_the_rate_and_small_delays_cost_none_of_it() {
        for (per_second, late) in [(1, 15), (5, 15), (100, 5), (20_000, 0)] {
            let rate = Rate::new(per_second as f64, 1.0, 1.0).for_publishes();
            let times = times(rate, per_second * 20 + 1, late);
            assert!(times.windows(per_second + 1).all(|run| run[per_second] - run[0] >= 1_000));
            assert!(times[per_second * 20] < 20_000 * 100 / 95, "at {per_second} a second");
        }
    }

    #[test]
    fn a_burst_goes_at_once_and_a_job_that_costs_more_goes_alone() {
        assert_eq!(times(Rate::new(100.0, 100.0, 300.0), 5, 0), [0, 0, 0, 1_001, 2_031]);
        assert_eq!(times(Rate::new(100.0, 500.0, 300.0), 2, 0), [0, 5_120]);
    }
}
