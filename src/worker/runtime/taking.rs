//! Taking jobs from the leader, with one `take` open at a time.
//!
//! While jobs are shorter than a round trip, it also claims some before it has slots for them.

use std::{
    future::pending,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::{Purpose, check_known, slots::Slots};
use crate::{
    client::{Client, Error},
    protocol::{Answer, Call, ErrorCode, Status, limits},
    worker::{Worker, calls::Calls},
};

/// The jobs that are claimed early would keep the slots busy for about this long.
const EARLY_BY: Duration = Duration::from_millis(20);
const MAX_EARLY: usize = 512;
/// How long none is claimed early, after some had to go back.
const REST_FOR: Duration = Duration::from_secs(1);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(250);
const WARN_AFTER: Duration = Duration::from_secs(3);
const WARN_EVERY: Duration = Duration::from_secs(60);

pub(super) struct Taking {
    state: State,
    mean_run: Duration,
    resting_until: Instant,
    /// The last `take` got nothing, so none is made only for early jobs until a run has ended.
    is_dry: bool,
    has_been_bound: bool,
}

enum State {
    Unbound,
    /// It binds, or pauses after a refusal. It gives whether it has bound.
    Waiting(BoxFuture<'static, Result<bool, Error>>),
    Ready,
    Open,
    Withdrawn,
}

impl Taking {
    pub fn new() -> Taking {
        Taking {
            state: State::Unbound,
            mean_run: REST_FOR,
            resting_until: Instant::now(),
            is_dry: false,
            has_been_bound: false,
        }
    }

    /// Whether a `take` has yet to be answered.
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open | State::Withdrawn)
    }

    pub fn ask(&mut self, worker: &Worker, slots: Slots, calls: &mut Calls<Purpose>) {
        let take = |count: usize, early: usize| {
            let (count, early) = (Some(count as u32), Some(early as u32).filter(|it| *it > 0));
            Call::Take { worker: worker.kind.clone(), count, early, wait: None }
        };
        match self.state {
            State::Open if slots.is_closing => {
                calls.make(take(0, 0), Purpose::Withdraw);
                self.state = State::Withdrawn;
            }
            State::Unbound if !slots.is_closing => {
                let (client, kind) = (worker.client.with_no_timeout(), worker.kind.clone());
                self.state = State::Waiting(bind(client, kind).boxed());
            }
            State::Ready => {
                let free = slots.free().min(limits::TAKEN_RUNS as usize);
                let early = self.wanted_early(slots).min(limits::TAKEN_RUNS as usize - free);
                if free + early > 0 {
                    calls.make(take(free + early, early), Purpose::Take);
                    self.state = State::Open;
                }
            }
            _ => {}
        }
    }

    /// Completes when it may ask again. Safe to cancel.
    pub async fn binding(&mut self, worker: &Worker) -> Result<(), Error> {
        let State::Waiting(waiting) = &mut self.state else { return pending().await };
        let bound = waiting.await;
        self.state = State::Ready;
        if bound? && !std::mem::replace(&mut self.has_been_bound, true) {
            info!(worker = worker.kind, concurrency = worker.concurrency, "working");
        }
        Ok(())
    }

    pub fn on_answer(&mut self, answer: Answer) -> Result<(), Error> {
        (self.state, self.is_dry) = (State::Ready, answer.status != Status::Ok);
        check_known(&answer)?;
        match answer.code {
            None => {}
            Some(ErrorCode::NotBound) => self.state = State::Unbound,
            Some(ErrorCode::Full) => self.state = State::Waiting(pause().boxed()),
            Some(_) => return Err(Error::unexpected(answer)),
        }
        Ok(())
    }

    pub fn note_run(&mut self, took: Duration) {
        (self.mean_run, self.is_dry) = ((self.mean_run * 7 + took) / 8, false);
    }

    pub fn rest(&mut self) {
        self.resting_until = Instant::now() + REST_FOR;
    }

    pub fn is_resting(&self) -> bool {
        Instant::now() < self.resting_until
    }

    /// With no free slot, a `take` is worth its message only once half the early jobs have begun.
    fn wanted_early(&self, slots: Slots) -> usize {
        let per_slot = EARLY_BY.as_micros() / self.mean_run.as_micros().max(1);
        let most = MAX_EARLY.min(slots.all * per_slot as usize);
        let missing = most.saturating_sub(slots.jobs.saturating_sub(slots.all));
        let is_worth_it = slots.free() > 0 || !self.is_dry && 2 * missing >= most;
        let may_claim = !slots.is_closing && !slots.is_isolating && !self.is_resting();
        if is_worth_it && may_claim { missing } else { 0 }
    }
}

/// Returns whether it is bound. If not, the next `take` says why, as for an older coordinator.
async fn bind(client: Client, kind: String) -> Result<bool, Error> {
    let (mut binding, mut patience) = (client.bind(&kind).boxed(), WARN_AFTER);
    loop {
        match timeout(patience, &mut binding).await {
            Ok(Err(Error::Broker(cause))) => {
                debug!("{cause}; trying again");
                return pause().await;
            }
            Ok(bound) => return bound.map(|()| true),
            Err(_) => warn!("waiting for a coordinator in the namespace `{}`", client.namespace()),
        }
        patience = WARN_EVERY;
    }
}

async fn pause() -> Result<bool, Error> {
    sleep(ASK_AGAIN_AFTER).await;
    Ok(false)
}
