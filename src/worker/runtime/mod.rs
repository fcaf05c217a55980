//! A worker's loop. A job is delivered, asks to start, runs, reports, and is acked.

mod claims;
mod runs;

use std::{
    collections::HashMap,
    mem,
    time::{Duration, Instant},
};

use claims::Isolation;
use runs::Running;
use tokio::{
    runtime::Handle,
    task::{self, JoinSet},
    time::{MissedTickBehavior, interval, timeout},
};
use tracing::{Span, debug, info, warn};

use super::{
    Next, Run, Stop, Worker,
    ahead::Ahead,
    calls::Calls,
    deliveries::{Deliveries, DeliveryId, Demand},
    handler::Ended,
    run::DeliveredJob,
};
use crate::{
    amqp,
    client::{ClaimGuard, Error, Receipt, Reply},
    protocol::{Answer, Call},
};

const TICK: Duration = Duration::from_millis(250);
const HALT_FOR: Duration = Duration::from_secs(5);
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
                self.admit_early(number, delivery, job, answer?, guard);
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
        self.watch_runs();
        Ok(())
    }
}
