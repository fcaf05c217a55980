//! Which deliveries ask to start, and which of the claimed jobs get a slot.

use std::mem;

use tracing::{info_span, warn};

use super::{Claimed, Purpose, Runtime};
use crate::{
    client::{ClaimGuard, Error, Outcome},
    protocol::{Answer, Call, ErrorCode, Status},
    worker::{Run, deliveries::DeliveryId, redact, run::DeliveredJob},
};

/// A job is a suspect once this many workers have died while running it.
const SUSPECT_AT_CRASHES: u32 = 2;

/// A suspect runs while this worker holds no other claim, so that a crash counts against it alone.
pub(super) enum Isolation {
    Off,
    /// The suspect was released, since waiting would spend its `run_for`. It asks to start again
    /// once the worker is idle.
    Released(DeliveryId, DeliveredJob),
    Starting,
    /// The suspect has its claim, and waits for the other jobs to end.
    Waiting(Claimed),
    Running,
}

impl Runtime {
    pub(super) fn free_slots(&self) -> usize {
        let busy = self.starting + self.deferred.len() + self.running.len();
        match self.isolation {
            Isolation::Off => self.worker.concurrency.saturating_sub(busy),
            _ => 0,
        }
    }

    pub(super) fn wanted_ahead(&self) -> usize {
        match self.isolation {
            Isolation::Off => {
                self.ahead.wanted(self.worker.concurrency, self.deliveries.mean_run())
            }
            _ => 0,
        }
    }

    fn is_idle(&self) -> bool {
        self.starting + self.ahead.len() + self.running.len() + self.reporting == 0
    }

    pub(super) fn fill_slots(&mut self, is_closing: bool) {
        let is_idle = self.is_idle();
        self.isolation = match mem::replace(&mut self.isolation, Isolation::Off) {
            Isolation::Released(delivery, job) if is_idle && !is_closing => {
                self.start(delivery, job);
                Isolation::Starting
            }
            Isolation::Starting if is_idle => Isolation::Off,
            Isolation::Waiting(job) if is_closing || job.run.is_revoked() => {
                self.report(job, Ok(Outcome::released()));
                Isolation::Off
            }
            Isolation::Waiting(job) if is_idle => {
                self.launch(job);
                Isolation::Running
            }
            Isolation::Running if self.running.is_empty() => Isolation::Off,
            unchanged => unchanged,
        };
        if is_closing || self.ahead.is_stuck() {
            self.release_early_claims();
        }
        while self.free_slots() > 0
            && let Some(job) = self.ahead.pop()
        {
            if job.guard.revocation.may_begin() {
                self.launch(job);
            } else {
                self.report(job, Ok(Outcome::released()));
            }
        }
        if !is_closing {
            self.claim_more();
        }
    }

    fn claim_more(&mut self) {
        let wanted_ahead = self.wanted_ahead();
        while self.ahead.len() < self.free_slots() + wanted_ahead
            && let Some((delivery, job)) = self.deliveries.take()
        {
            if self.ahead.len() < self.free_slots() {
                self.start(delivery, job);
            } else if job.run_for().is_some() {
                return self.deliveries.put_back(delivery, job);
            } else {
                self.ahead.starting += 1;
                let start = Call::Start { job: job.json.clone(), keep: None, early: Some(true) };
                self.calls.make(start, Purpose::StartEarly(delivery, job));
            }
        }
    }

    pub(super) fn release_early_claims(&mut self) {
        self.ahead.rest();
        while let Some(job) = self.ahead.pop() {
            self.report(job, Ok(Outcome::released()));
        }
    }

    pub(super) fn start(&mut self, delivery: DeliveryId, job: DeliveredJob) {
        self.starting += 1;
        let start = Call::Start { job: job.json.clone(), keep: None, early: None };
        self.calls.make(start, Purpose::Start(delivery, job));
    }

    pub(super) fn admit(
        &mut self,
        delivery: DeliveryId,
        job: DeliveredJob,
        answer: Answer,
        guard: Option<ClaimGuard>,
    ) {
        match (answer.status, guard) {
            (Status::Run, Some(guard)) => self.place(self.claimed(delivery, job, &answer, guard)),
            (Status::Skip | Status::Held, _) => self.deliveries.ack(delivery),
            _ if answer.code == Some(ErrorCode::Full) => self.deferred.push((delivery, job)),
            _ if !self.is_at_fault(&job, answer.code) => {
                self.deliveries.put_back(delivery, job);
                self.refusal.get_or_insert(Error::unexpected(answer));
                self.stop.close();
            }
            _ => {
                let cause = Error::unexpected(answer).to_string();
                warn!(cause = ?redact::urls_in(&cause, ""), "a job cannot start, and is rejected");
                self.deliveries.reject(delivery);
            }
        }
    }

    /// `number` is that of the call.
    pub(super) fn admit_early(
        &mut self,
        number: usize,
        delivery: DeliveryId,
        job: DeliveredJob,
        answer: Answer,
        guard: Option<ClaimGuard>,
    ) {
        match (answer, guard) {
            (answer, Some(guard)) => {
                self.ahead.push(self.claimed(delivery, job, &answer, guard));
                if number < self.paused_at {
                    self.release_early_claims();
                }
            }
            (Answer { status: Status::Skip, .. }, _) => self.deliveries.ack(delivery),
            _ => {
                self.ahead.rest();
                self.deliveries.put_back(delivery, job);
            }
        }
    }

    fn claimed(
        &self,
        delivery: DeliveryId,
        job: DeliveredJob,
        answer: &Answer,
        guard: ClaimGuard,
    ) -> Claimed {
        let run = Run::new(
            job,
            (guard.key, guard.token, guard.revocation.clone()),
            answer,
            &self.worker.client,
        );
        let span = info_span!("job", key = %guard.key, attempt = run.attempt());
        Claimed { delivery, guard, run, span }
    }

    /// Whether a refusal is about this one message. Any other would meet every job of the queue.
    fn is_at_fault(&self, job: &DeliveredJob, code: Option<ErrorCode>) -> bool {
        match code {
            Some(ErrorCode::BadRequest | ErrorCode::TooLarge) => true,
            Some(ErrorCode::QueueNotAllowed) => job.names_another_queue(&self.deliveries.queue),
            _ => false,
        }
    }

    fn place(&mut self, job: Claimed) {
        let is_suspect = job.run.crashes() >= SUSPECT_AT_CRASHES;
        let is_taken = !matches!(self.isolation, Isolation::Off | Isolation::Starting);
        if self.stop.closing.is_cancelled() || (is_suspect && is_taken) {
            self.report(job, Ok(Outcome::released()));
        } else if is_suspect && job.run.run_for().is_some() && !self.is_idle() {
            self.isolation = Isolation::Released(job.delivery, job.run.delivered().clone());
            self.report(job, Ok(Outcome::released()));
        } else if is_suspect {
            warn!(parent: &job.span, crashes = job.run.crashes(), "this job will run alone");
            self.isolation = Isolation::Waiting(job);
        } else {
            self.launch(job);
        }
    }
}
