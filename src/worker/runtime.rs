//! A worker's loop. A job is delivered, asks to start, runs, reports, and is acked.

use std::{
    collections::HashMap,
    mem,
    time::{Duration, Instant},
};

use tokio::{
    runtime::Handle,
    task::{self, AbortHandle, JoinError, JoinSet},
    time::{MissedTickBehavior, interval, timeout},
};
use tracing::{Instrument, Span, debug, info, info_span, warn};

use super::{
    Next, Run, Stop, Worker,
    ahead::Ahead,
    calls::Calls,
    deliveries::{Deliveries, DeliveryId, Demand},
    handler::Ended,
    redact,
    run::DeliveredJob,
};
use crate::{
    amqp,
    client::{ClaimGuard, Error, Outcome, Receipt, Reply},
    protocol::{Answer, Call, ErrorCode, Status},
};

const TICK: Duration = Duration::from_millis(250);
/// A running job is left unacked for this long, so that a crash redelivers it at once. Then it is
/// acked, to stay clear of the broker's ack timeout.
const ACK_AFTER: Duration = Duration::from_secs(30);
/// How long a revoked handler may go on. The coordinator delays the job's next run by 5 s.
const REVOKED_FOR: Duration = Duration::from_millis(3_750);
const HALT_FOR: Duration = Duration::from_secs(5);
/// A job is a suspect once this many workers have died while running it.
const SUSPECT_AT_CRASHES: u32 = 2;
const WARN_AFTER: Duration = Duration::from_secs(3);
const HELLO_EVERY: Duration = Duration::from_secs(10);
const OLD_COORDINATOR: &str =
    "the coordinator is older than this worker; upgrade the coordinators first";

pub(super) struct Runtime {
    worker: Worker,
    handler: Next,
    stop: Stop,
    /// Where handlers run.
    runtime: Handle,
    deliveries: Deliveries,
    /// Whether the queue is declared, and consuming it has not just failed.
    may_consume: bool,
    /// When the queue's `declare` was sent, until it is answered.
    declaring: Option<Instant>,
    /// When to say `hello` next. `None` until the last one is answered.
    hello_at: Option<Instant>,
    calls: Calls<Purpose>,
    ahead: Ahead<Claimed>,
    /// Early starts with a lower number were made before a run here paused its lane.
    paused_at: usize,
    /// Jobs that were told `full`. They keep their slots, and ask again.
    deferred: Vec<(DeliveryId, DeliveredJob)>,
    starting: usize,
    reporting: usize,
    running: HashMap<task::Id, Running>,
    tasks: JoinSet<Ended>,
    isolation: Isolation,
    /// Why the worker is closing by itself: the coordinator refused to start a sound job.
    refusal: Option<Error>,
}

enum Purpose {
    Declare,
    Hello,
    Start(DeliveryId, DeliveredJob),
    StartEarly(DeliveryId, DeliveredJob),
    Report(DeliveryId, ClaimGuard, Span),
}

/// A job that may run.
struct Claimed {
    delivery: DeliveryId,
    guard: ClaimGuard,
    run: Run,
    span: Span,
}

struct Running {
    job: Claimed,
    task: AbortHandle,
    since: Instant,
    revoked: Option<Instant>,
}

/// A suspect runs while this worker holds no other claim, so that a crash counts against it alone.
enum Isolation {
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
    pub fn new(worker: Worker, handler: Next, stop: Stop) -> Runtime {
        let Worker { client, kind, queue, .. } = &worker;
        let queue = queue.clone().unwrap_or_else(|| client.namespace().work_queue(kind));
        Runtime {
            deliveries: Deliveries::new(queue, client.connection()),
            may_consume: false,
            declaring: None,
            hello_at: Some(Instant::now()),
            worker,
            handler,
            stop,
            runtime: Handle::current(),
            calls: Calls::new(),
            ahead: Ahead::new(),
            paused_at: 0,
            deferred: Vec::new(),
            starting: 0,
            reporting: 0,
            running: HashMap::new(),
            tasks: JoinSet::new(),
            isolation: Isolation::Off,
            refusal: None,
        }
    }

    pub async fn work(mut self) -> Result<(), Error> {
        let (stop, close_for) = (self.stop.clone(), self.worker.close_for);
        if self.worker.queue.is_none() {
            self.declare();
        }
        let mut worked = stop.closing.run_until_cancelled(self.run_loop()).await;
        if worked.is_none() && !stop.halting.is_cancelled() {
            info!(running = self.running.len(), "closing");
            let closing = stop.halting.run_until_cancelled(timeout(close_for, self.run_loop()));
            worked = closing.await.and_then(Result::ok);
        }
        if !matches!(worked, Some(Ok(()))) {
            info!(running = self.running.len(), "halting");
            stop.halt();
            self.tasks.abort_all();
            // An abort does not reach what a handler has handed to another thread.
            self.running.values().for_each(|running| running.job.guard.revocation.signal.cancel());
            if timeout(HALT_FOR, self.run_loop()).await.is_err() {
                let jobs = self.running.len() + self.reporting;
                warn!(jobs, "stopping with jobs unreported, which may run again");
            }
        }
        self.deliveries.close().await;
        self.refusal.map_or(worked.unwrap_or(Ok(())), Err)
    }

    /// Returns once the worker is closing and has no job left. Safe to cancel.
    async fn run_loop(&mut self) -> Result<(), Error> {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let began = Instant::now();
        loop {
            let is_closing = self.stop.closing.is_cancelled();
            self.fill_slots(is_closing);
            self.calls.post(&self.worker.client);
            self.sync_deliveries(is_closing).await?;
            // Closing does not wait long for a `start`. If it is granted later, the client releases
            // it.
            let is_starting =
                self.starting + self.ahead.starting > 0 && began.elapsed() < WARN_AFTER;
            if is_closing && !is_starting && self.running.len() + self.reporting == 0 {
                return Ok(());
            }
            tokio::select! {
                () = self.deliveries.arrival() => {}
                Some(replies) = self.calls.replies.recv() => {
                    replies.into_iter().try_for_each(|reply| self.take_reply(reply))?;
                }
                Some(joined) = self.tasks.join_next_with_id() => self.end(joined),
                _ = ticks.tick() => self.tick()?,
            }
            while let Some(joined) = self.tasks.try_join_next_with_id() {
                self.end(joined);
            }
        }
    }

    fn free_slots(&self) -> usize {
        let busy = self.starting + self.deferred.len() + self.running.len();
        match self.isolation {
            Isolation::Off => self.worker.concurrency.saturating_sub(busy),
            _ => 0,
        }
    }

    fn wanted_ahead(&self) -> usize {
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

    fn fill_slots(&mut self, is_closing: bool) {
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

    fn release_early_claims(&mut self) {
        self.ahead.rest();
        while let Some(job) = self.ahead.pop() {
            self.report(job, Ok(Outcome::released()));
        }
    }

    async fn sync_deliveries(&mut self, is_closing: bool) -> Result<(), Error> {
        let demand = Demand {
            slots: self.worker.concurrency,
            free: self.free_slots(),
            ahead: self.wanted_ahead(),
            starting: self.starting + self.ahead.starting + self.deferred.len(),
            reporting: self.reporting,
            is_closing,
        };
        if !self.may_consume {
            return Ok(());
        }
        let Err(error) = self.deliveries.sync(demand).await else { return Ok(()) };
        self.may_consume = false;
        match error {
            amqp::Error::NotFound(_) if self.worker.queue.is_none() => self.declare(),
            amqp::Error::Lost(_) | amqp::Error::Differs(_) => debug!("{error}; trying again"),
            _ => return Err(error.into()),
        }
        Ok(())
    }

    fn declare(&mut self) {
        self.declaring = Some(Instant::now());
        self.calls.make(Call::Declare { worker: self.worker.kind.clone() }, Purpose::Declare);
    }

    fn start(&mut self, delivery: DeliveryId, job: DeliveredJob) {
        self.starting += 1;
        let start = Call::Start { job: job.json.clone(), keep: None, early: None };
        self.calls.make(start, Purpose::Start(delivery, job));
    }

    fn take_reply(&mut self, Reply { number, answer, guard }: Reply) -> Result<(), Error> {
        let answer = answer.map(Answer::from);
        match self.calls.take_purpose(number) {
            Some(Purpose::Declare) => {
                Receipt::read(answer?)?;
                (self.declaring, self.may_consume) = (None, true);
                info!(worker = self.worker.kind, concurrency = self.worker.concurrency, "working");
            }
            Some(Purpose::Hello) => {
                if answer?.message.is_some_and(|it| it.starts_with("unknown op")) {
                    return Err(Error::Invalid(OLD_COORDINATOR.into()));
                }
                self.hello_at = Some(Instant::now() + HELLO_EVERY);
            }
            Some(Purpose::StartEarly(delivery, job)) => {
                self.ahead.starting -= 1;
                match (answer?, guard) {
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
            Some(Purpose::Start(delivery, job)) => {
                self.starting -= 1;
                self.admit(delivery, job, answer?, guard);
            }
            Some(Purpose::Report(delivery, guard, span)) => {
                guard.settle();
                self.reporting -= 1;
                self.finish_report(delivery, answer?, &span);
            }
            None => {}
        }
        Ok(())
    }

    fn admit(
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

    fn launch(&mut self, job: Claimed) {
        let handling = self.handler.clone().run(job.run.clone()).instrument(job.span.clone());
        let task = self.tasks.spawn_on(handling, &self.runtime);
        self.running.insert(task.id(), Running { job, task, since: Instant::now(), revoked: None });
    }

    fn end(&mut self, joined: Result<(task::Id, Ended), JoinError>) {
        // Panics are caught inside the task, so only an abort ends it like this.
        let (id, ended) = joined.unwrap_or_else(|error| (error.id(), Ok(Outcome::released())));
        let Some(Running { job, since, .. }) = self.running.remove(&id) else { return };
        self.deliveries.note_run(since.elapsed());
        match &ended {
            Ok(outcome) => debug!(parent: &job.span, done = outcome.is_done(), "ended"),
            Err(failure) => {
                let origin = redact::origin(job.run.url());
                let error = redact::urls_in(&failure.to_string(), job.run.url());
                warn!(parent: &job.span, ?origin, took = ?since.elapsed(), ?error, "failed");
            }
        }
        let pauses_lane = ended.as_ref().is_ok_and(Outcome::pauses_lane);
        self.report(job, ended);
        // The coordinator's recall would come a round trip later.
        if pauses_lane {
            self.paused_at = self.calls.next_number();
            self.release_early_claims();
        }
    }

    fn report(&mut self, Claimed { delivery, guard, span, .. }: Claimed, ended: Ended) {
        self.reporting += 1;
        self.calls.make(guard.report(ended), Purpose::Report(delivery, guard, span));
    }

    fn finish_report(&mut self, delivery: DeliveryId, answer: Answer, span: &Span) {
        match Receipt::read(answer) {
            Ok(Receipt::Recorded) => {}
            Ok(Receipt::ResultDropped) => {
                warn!(parent: span, "the result is too large to keep, or is not text; store it elsewhere");
            }
            Ok(Receipt::Stale) => {
                warn!(parent: span, "the report is stale: the claim had passed on")
            }
            Err(error) => {
                warn!(parent: span, cause = ?error.to_string(), "the report is refused");
                return self.deliveries.reject(delivery);
            }
        }
        self.deliveries.ack(delivery);
    }

    fn tick(&mut self) -> Result<(), Error> {
        if self.worker.client.is_closed() {
            return Err(Error::Closed);
        }
        self.may_consume = self.declaring.is_none();
        if self.hello_at.take_if(|at| *at <= Instant::now()).is_some() {
            let (worker, process) = (self.worker.kind.clone(), amqp::process_name());
            let concurrency = self.worker.concurrency.try_into().ok();
            self.calls.make(Call::Hello { worker, process, concurrency }, Purpose::Hello);
        }
        if let Some(since) = self.declaring.as_mut().filter(|at| at.elapsed() > WARN_AFTER) {
            warn!(
                "waiting for a coordinator in the namespace `{}`",
                self.worker.client.namespace()
            );
            *since += Duration::from_secs(60);
        }
        if matches!(self.isolation, Isolation::Off) && !self.stop.closing.is_cancelled() {
            for (delivery, job) in mem::take(&mut self.deferred) {
                self.start(delivery, job);
            }
        }
        for Running { job, task, since, revoked } in self.running.values_mut() {
            if since.elapsed() > ACK_AFTER {
                self.deliveries.ack(job.delivery);
            }
            // After a lost connection no revocation comes.
            if job.run.run_for().is_some_and(|limit| since.elapsed() > limit + REVOKED_FOR) {
                task.abort();
            }
            match (job.guard.revocation.reason(), *revoked) {
                (Some(reason), None) => {
                    warn!(parent: &job.span, ?reason, "the claim is revoked");
                    *revoked = Some(Instant::now());
                }
                (_, Some(at)) if at.elapsed() >= REVOKED_FOR => task.abort(),
                _ => {}
            }
        }
        Ok(())
    }
}
