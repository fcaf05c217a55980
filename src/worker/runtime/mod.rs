//! A worker's loop. A job is claimed, gets a slot, runs, and is reported.
//!
//! | File | Job |
//! |---|---|
//! | [`taking`] | Claims jobs with `take` |
//! | [`consuming`] | Claims jobs with `start`, from a queue of the user's own |
//! | [`slots`] | Decides when a claimed job begins |
//! | [`runs`] | Runs the handler, and reports |

mod consuming;
mod runs;
mod slots;
mod taking;

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use consuming::Consuming;
use runs::Running;
use slots::Claimed;
use taking::Taking;
use tokio::{
    runtime::Handle,
    task::{self, JoinSet},
    time::{MissedTickBehavior, interval, timeout},
};
use tracing::{Span, info, warn};

use super::{
    Next, Stop, Worker, calls::Calls, deliveries::DeliveryId, handler::Ended, run::DeliveredJob,
};
use crate::{
    amqp,
    client::{ClaimGuard, Error, Reply},
    protocol::{Answer, Call},
};

const TICK: Duration = Duration::from_millis(250);
const HALT_FOR: Duration = Duration::from_secs(5);
/// Closing does not wait long for a claim. If it is granted later, the client releases it.
const AWAIT_CLAIMS_FOR: Duration = Duration::from_secs(3);
const HELLO_EVERY: Duration = Duration::from_secs(10);
const OLD_COORDINATOR: &str =
    "the coordinator is older than this worker; upgrade the coordinators first";

pub(super) struct Runtime {
    worker: Worker,
    handler: Next,
    stop: Stop,
    /// Where handlers run.
    runtime: Handle,
    source: Source,
    /// When to say `hello` next. `None` until the last one is answered.
    hello_at: Option<Instant>,
    calls: Calls<Purpose>,
    /// Jobs that have not begun, in order.
    claimed: VecDeque<Claimed>,
    /// A job that must run alone, until the others have ended.
    suspect: Option<Claimed>,
    runs_alone: bool,
    running: HashMap<task::Id, Running>,
    tasks: JoinSet<Ended>,
    reporting: usize,
    /// Why the worker is closing by itself: the coordinator refused to start a sound job.
    refusal: Option<Error>,
}

/// Where jobs come from.
enum Source {
    Leader(Taking),
    Queue(Box<Consuming>),
}

enum Purpose {
    Hello,
    Take,
    Withdraw,
    Start(DeliveryId, DeliveredJob),
    Report(Option<DeliveryId>, ClaimGuard, Span),
}

impl Runtime {
    pub fn new(worker: Worker, handler: Next, stop: Stop) -> Runtime {
        let source = match worker.queue.clone() {
            Some(queue) => Source::Queue(Box::new(Consuming::new(queue, &worker.client))),
            None => Source::Leader(Taking::new()),
        };
        Runtime {
            source,
            hello_at: Some(Instant::now()),
            worker,
            handler,
            stop,
            runtime: Handle::current(),
            calls: Calls::new(),
            claimed: VecDeque::new(),
            suspect: None,
            runs_alone: false,
            running: HashMap::new(),
            tasks: JoinSet::new(),
            reporting: 0,
            refusal: None,
        }
    }

    pub async fn work(mut self) -> Result<(), Error> {
        let (stop, close_for) = (self.stop.clone(), self.worker.close_for);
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
        if let Source::Queue(consuming) = &mut self.source {
            consuming.deliveries.close().await;
        }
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
            let is_claiming = self.claim(is_closing).await?;
            let awaits_claims = is_claiming && began.elapsed() < AWAIT_CLAIMS_FOR;
            if is_closing && !awaits_claims && self.running.len() + self.reporting == 0 {
                return Ok(());
            }
            tokio::select! {
                news = self.source.next(&self.worker) => news?,
                Some(replies) = self.calls.replies.recv() => {
                    replies.into_iter().try_for_each(|reply| self.on_reply(reply))?;
                }
                Some(joined) = self.tasks.join_next_with_id() => self.end(joined),
                _ = ticks.tick() => self.tick()?,
            }
            while let Some(joined) = self.tasks.try_join_next_with_id() {
                self.end(joined);
            }
        }
    }

    /// Asks for jobs, and posts that with the reports. Returns whether any claim is still to come.
    async fn claim(&mut self, is_closing: bool) -> Result<bool, Error> {
        let slots = self.slots(is_closing);
        match &mut self.source {
            Source::Leader(taking) => {
                taking.ask(&self.worker, slots, &mut self.calls);
                self.calls.post(&self.worker.client);
                Ok(taking.is_open())
            }
            Source::Queue(consuming) => {
                consuming.ask(slots, &mut self.calls);
                self.calls.post(&self.worker.client);
                consuming.sync(slots).await
            }
        }
    }

    fn on_reply(&mut self, Reply { number, answer, guard, runs }: Reply) -> Result<(), Error> {
        match (self.calls.take_purpose(number), &mut self.source) {
            (Some(Purpose::Hello), _) => {
                check_known(&answer?)?;
                self.hello_at = Some(Instant::now() + HELLO_EVERY);
            }
            (Some(Purpose::Take), Source::Leader(taking)) => {
                taking.on_answer(answer?)?;
                for (taken, guard) in runs {
                    self.place(DeliveredJob::parse(taken.job.clone()), &taken, guard, None);
                }
            }
            (Some(Purpose::Start(delivery, job)), Source::Queue(consuming)) => {
                match consuming.on_answer(delivery, job, answer?) {
                    Ok(granted) => {
                        if let Some(((job, taken), guard)) = granted.zip(guard) {
                            self.place(Ok(job), &taken, guard, Some(delivery));
                        }
                    }
                    Err(refusal) => {
                        self.refusal.get_or_insert(refusal);
                        self.stop.close();
                    }
                }
            }
            (Some(Purpose::Report(delivery, guard, span)), _) => {
                guard.settle();
                self.reporting -= 1;
                self.finish_report(delivery, answer?, &span);
            }
            _ => {}
        }
        Ok(())
    }

    fn tick(&mut self) -> Result<(), Error> {
        if self.worker.client.is_closed() {
            return Err(Error::Closed);
        }
        if self.hello_at.take_if(|at| *at <= Instant::now()).is_some() {
            let (worker, process) = (self.worker.kind.clone(), amqp::process_name());
            let concurrency = self.worker.concurrency.try_into().ok();
            self.calls.make(Call::Hello { worker, process, concurrency }, Purpose::Hello);
        }
        if let Source::Queue(consuming) = &mut self.source {
            consuming.tick();
        }
        self.watch_runs();
        Ok(())
    }
}

impl Source {
    /// Waits until it may have something to ask for. Safe to cancel.
    async fn next(&mut self, worker: &Worker) -> Result<(), Error> {
        match self {
            Source::Leader(taking) => taking.binding(worker).await,
            Source::Queue(consuming) => {
                consuming.deliveries.arrival().await;
                Ok(())
            }
        }
    }
}

fn check_known(answer: &Answer) -> Result<(), Error> {
    match answer.message.as_ref().is_some_and(|message| message.starts_with("unknown op")) {
        true => Err(Error::Invalid(OLD_COORDINATOR.into())),
        false => Ok(()),
    }
}
