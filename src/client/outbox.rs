//! Calls that are not in a batch yet, and when to make one of them.

use std::{collections::VecDeque, iter, sync::Mutex, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::{
    parcel::{Parcel, Route},
    switchboard::lock,
};

/// Tasks that were answered together mostly call again together. Without a moment's wait, the
/// first of them would each take a place in the window, and the rest would sit out a round trip.
const GATHER_FOR: Duration = Duration::from_millis(1);
/// Fewer tasks than this gain less than a vain wait costs.
const CROWD: usize = 8;

/// Bounded by its senders, who each wait for their replies.
#[derive(Default)]
pub(super) struct Outbox {
    parcels: Mutex<VecDeque<Parcel>>,
    /// How many calls are worth waiting for, and until when.
    expected: Mutex<Option<(usize, Instant)>>,
    posted: Notify,
}

impl Outbox {
    pub fn post(&self, parcels: Vec<Parcel>) {
        lock(&self.parcels).extend(parcels);
        self.posted.notify_one();
    }

    /// This many tasks have just been answered.
    pub fn expect(&self, tasks: usize) {
        if tasks >= CROWD {
            *lock(&self.expected) = Some((tasks, Instant::now() + GATHER_FOR));
        }
    }

    /// As many parcels as one message takes, once there are some. Safe to cancel.
    pub async fn take(&self) -> Vec<Parcel> {
        loop {
            let expected = lock(&self.expected).filter(|(_, until)| Instant::now() < *until);
            if let Some(parcels) = self.take_at_least(expected.map_or(1, |(count, _)| count)) {
                *lock(&self.expected) = None;
                return parcels;
            }
            match expected {
                Some((_, until)) => drop(timeout_at(until, self.posted.notified()).await),
                None => self.posted.notified().await,
            }
        }
    }

    /// Fewer calls will do if no more would fit.
    fn take_at_least(&self, least: usize) -> Option<Vec<Parcel>> {
        let mut parcels = lock(&self.parcels);
        let mut loads = parcels.iter().map(Parcel::load);
        let totals = iter::successors(loads.next(), |&total| {
            loads.next().filter(|&more| total.admits(more)).map(|more| total.plus(more))
        });
        let (total, count) = totals.zip(1..).last()?;
        let is_enough =
            total.calls >= least || total.route != Route::Batched || count < parcels.len();
        is_enough.then(|| parcels.drain(..count).collect())
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.parcels).is_empty()
    }

    pub fn remove(&self, picks: impl Fn(&Parcel) -> bool) -> VecDeque<Parcel> {
        let mut parcels = lock(&self.parcels);
        let (removed, kept) = parcels.drain(..).partition(picks);
        *parcels = kept;
        removed
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::{client::Patience, protocol::Call};

    fn post(outbox: &Outbox, tasks: usize) {
        for _ in 0..tasks {
            outbox.post(Parcel::pack(iter::once(Call::Ping {}), 0, None, Patience::Usual));
        }
    }

    fn taken_at_once(outbox: &Outbox) -> Option<usize> {
        outbox.take().now_or_never().map(|parcels| parcels.len())
    }

    #[tokio::test(start_paused = true)]
    async fn calls_wait_only_for_a_crowd_that_was_just_answered_and_not_for_long() {
        let outbox = Outbox::default();
        outbox.expect(CROWD - 1);
        post(&outbox, 1);
        assert_eq!(taken_at_once(&outbox), Some(1));

        outbox.expect(CROWD);
        post(&outbox, CROWD - 1);
        assert_eq!(taken_at_once(&outbox), None);
        post(&outbox, 1);
        assert_eq!(taken_at_once(&outbox), Some(CROWD));

        for calls in [vec![Call::Ping {}; CROWD], vec![Call::Status {}]] {
            outbox.expect(CROWD);
            outbox.post(Parcel::pack(calls.into_iter(), 0, None, Patience::Usual));
            assert_eq!(taken_at_once(&outbox), Some(1));
        }

        let began = Instant::now();
        outbox.expect(CROWD);
        post(&outbox, 1);
        assert_eq!((outbox.take().await.len(), began.elapsed()), (1, GATHER_FOR));
    }
}
