//! Claiming jobs before there are slots for them, so that no slot waits for a round trip.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// The jobs that are claimed early would keep the slots busy for about this long.
const AHEAD_BY: Duration = Duration::from_millis(20);
const MAX_JOBS: usize = 512;
/// One that has not begun by then goes back, since another worker may be idle.
const BEGIN_WITHIN: Duration = Duration::from_millis(200);
/// How long none is claimed early, after one could not be or had to go back.
const REST_FOR: Duration = Duration::from_secs(1);

pub(super) struct Ahead<Job> {
    /// Early `start`s that await their answers.
    pub starting: usize,
    claimed: VecDeque<(Instant, Job)>,
    resting_until: Instant,
}

impl<Job> Ahead<Job> {
    pub fn new() -> Ahead<Job> {
        Ahead { starting: 0, claimed: VecDeque::new(), resting_until: Instant::now() }
    }

    /// How many jobs to claim beyond the slots. It is none unless they are shorter than a round trip.
    pub fn wanted(&self, slots: usize, mean_run: Duration) -> usize {
        let per_slot = AHEAD_BY.as_micros() / mean_run.as_micros().max(1);
        let is_resting = Instant::now() < self.resting_until;
        if is_resting { 0 } else { MAX_JOBS.min(slots * per_slot as usize) }
    }

    pub fn len(&self) -> usize {
        self.starting + self.claimed.len()
    }

    pub fn rest(&mut self) {
        self.resting_until = Instant::now() + REST_FOR;
    }

    pub fn push(&mut self, job: Job) {
        self.claimed.push_back((Instant::now(), job));
    }

    pub fn pop(&mut self) -> Option<Job> {
        self.claimed.pop_front().map(|(_, job)| job)
    }

    /// Whether the oldest has waited too long.
    pub fn is_stuck(&self) -> bool {
        self.claimed.front().is_some_and(|(since, _)| since.elapsed() > BEGIN_WITHIN)
    }
}
