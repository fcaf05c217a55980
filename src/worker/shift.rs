//! A worker's loop. A job is delivered, asks to start, runs, reports, and is acked.

use std::{
    collections::HashMap,
    mem,
    time::{Duration, Instant},
};

use tokio::{
    runtime::Handle,
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
    task::{self, AbortHandle, JoinError, JoinSet},
    time::{MissedTickBehavior, interval, timeout},
};
use tracing::{Instrument, Span, debug, info, info_span, warn};

use super::{
    Next, Run, Stop, Worker,
    feed::{Demand, Feed, Slip},
    handler::Ended,
    run::Delivered,
};
use crate::{
    amqp,
    client::{Client, Error, Hold, Outcome, Receipt, Reply, Sink},
    protocol::{Answer, Call, ErrorCode, Status},
};

const TICK: Duration = Duration::from_millis(250);
/// Until then a crash gets the job redelivered at once. Later the broker's ack timeout nears.
const ACK_AFTER: Duration = Duration::from_secs(30);
/// The coordinator holds a revoked job's next run back for 5 s.
const REVOKED_FOR: Duration = Duration::from_millis(3_750);
const HALT_FOR: Duration = Duration::from_secs(5);
/// A job that has outlived this many workers may be what killed them.
const SUSPECT_AT_CRASHES: u32 = 2;
const COMPLAIN_AFTER: Duration = Duration::from_secs(3);

pub(super) struct Shift {
    worker: Worker,
    handler: Next,
    stop: Stop,
    /// Where handlers run.
    runtime: Handle,
    feed: Feed,
    /// Whether the feed may be tended: its queue is declared, and it has not just failed.
    is_fed: bool,
    /// When the queue's `declare` was sent, until it is answered.
    declaring: Option<Instant>,
    calls: Calls,
    replies: UnboundedReceiver<Vec<Reply>>,
    /// Jobs that were told `full`. They keep their slots, and ask again.
    put_off: Vec<(Slip, Delivered)>,
    starting: usize,
    reporting: usize,
    running: HashMap<task::Id, Running>,
    tasks: JoinSet<Ended>,
    alone: Alone,
}

/// Calls, by number, from when they are made until they are answered.
struct Calls {
    asked: HashMap<usize, Asked>,
    unposted: Vec<Call>,
    posted: usize,
    sink: Sink,
}

enum Asked {
    Declare,
    Start(Slip, Delivered),
    Report(Slip, Span),
}

/// A job that may run.
struct Claimed {
    slip: Slip,
    hold: Hold,
    run: Run,
    span: Span,
}

struct Running {
    job: Claimed,
    task: AbortHandle,
    since: Instant,
    revoked: Option<Instant>,
}

/// A suspect runs while this worker holds no other claim, so that no other job shares the blame.
enum Alone {
    Nobody,
    /// It was given back, since waiting would spend its `run_for`, and starts again once it can run.
    Later(Slip, Delivered),
    Starting,
    Next(Claimed),
    Now,
}

impl Shift {
    pub fn new(worker: Worker, handler: Next, stop: Stop) -> Shift {
        let Worker { client, kind, queue, .. } = &worker;
        let queue = queue.clone().unwrap_or_else(|| client.namespace().work_queue(kind));
        let (sink, replies) = unbounded_channel();
        Shift {
            feed: Feed::new(queue, client.connection()),
            is_fed: false,
            declaring: None,
            worker,
            handler,
            stop,
            runtime: Handle::current(),
            calls: Calls { asked: HashMap::new(), unposted: Vec::new(), posted: 0, sink },
            replies,
            put_off: Vec::new(),
            starting: 0,
            reporting: 0,
            running: HashMap::new(),
            tasks: JoinSet::new(),
            alone: Alone::Nobody,
        }
    }

    pub async fn work(mut self) -> Result<(), Error> {
        let (stop, close_for) = (self.stop.clone(), self.worker.close_for);
        if self.worker.queue.is_none() {
            self.declare();
        }
        let mut worked = stop.closing.run_until_cancelled(self.turns()).await;
        if worked.is_none() && !stop.halting.is_cancelled() {
            info!(running = self.running.len(), "closing");
            let closing = stop.halting.run_until_cancelled(timeout(close_for, self.turns()));
            worked = closing.await.and_then(Result::ok);
        }
        if !matches!(worked, Some(Ok(()))) {
            info!(running = self.running.len(), "halting");
            stop.halt();
            self.tasks.abort_all();
            // An abort does not reach what a handler has handed to another thread.
            self.running.values().for_each(|running| running.job.hold.revocation.signal.cancel());
            if timeout(HALT_FOR, self.turns()).await.is_err() {
                let jobs = self.running.len() + self.reporting;
                warn!(jobs, "stopping with jobs unreported, which may run again");
            }
        }
        self.feed.close().await;
        worked.unwrap_or(Ok(()))
    }

    /// Returns once the worker is closing and has nothing in hand. Safe to cancel.
    async fn turns(&mut self) -> Result<(), Error> {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let began = Instant::now();
        loop {
            let is_closing = self.stop.closing.is_cancelled();
            self.fill_slots(is_closing);
            self.calls.post(&self.worker.client);
            self.tend_feed(is_closing).await?;
            // A start that stays unanswered gave no claim, as far as this worker will ever know.
            let is_starting = self.starting > 0 && began.elapsed() < COMPLAIN_AFTER;
            if is_closing && !is_starting && self.running.len() + self.reporting == 0 {
                return Ok(());
            }
            tokio::select! {
                () = self.feed.arrival() => {}
                Some(replies) = self.replies.recv() => {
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
        let busy = self.starting + self.put_off.len() + self.running.len();
        match self.alone {
            Alone::Nobody => self.worker.concurrency.saturating_sub(busy),
            _ => 0,
        }
    }

    fn is_clear(&self) -> bool {
        self.starting + self.running.len() + self.reporting == 0
    }

    fn fill_slots(&mut self, is_closing: bool) {
        let is_clear = self.is_clear();
        self.alone = match mem::replace(&mut self.alone, Alone::Nobody) {
            Alone::Later(slip, job) if is_clear && !is_closing => {
                self.start(slip, job);
                Alone::Starting
            }
            Alone::Starting if is_clear => Alone::Nobody,
            Alone::Next(job) if is_closing || job.run.is_revoked() => {
                self.report(job, Ok(Outcome::released()));
                Alone::Nobody
            }
            Alone::Next(job) if is_clear => {
                self.launch(job);
                Alone::Now
            }
            Alone::Now if self.running.is_empty() => Alone::Nobody,
            unchanged => unchanged,
        };
        while !is_closing
            && self.free_slots() > 0
            && let Some((slip, job)) = self.feed.take()
        {
            self.start(slip, job);
        }
    }

    async fn tend_feed(&mut self, is_closing: bool) -> Result<(), Error> {
        let demand = Demand {
            slots: self.worker.concurrency,
            free: self.free_slots(),
            starting: self.starting + self.put_off.len(),
            reporting: self.reporting,
            is_closing,
        };
        if !self.is_fed {
            return Ok(());
        }
        let Err(error) = self.feed.tend(demand).await else { return Ok(()) };
        self.is_fed = false;
        match error {
            amqp::Error::NotFound(_) if self.worker.queue.is_none() => self.declare(),
            amqp::Error::Lost(_) | amqp::Error::Differs(_) => debug!("{error}; trying again"),
            _ => return Err(error.into()),
        }
        Ok(())
    }

    fn declare(&mut self) {
        self.declaring = Some(Instant::now());
        self.calls.make(Call::Declare { worker: self.worker.kind.clone() }, Asked::Declare);
    }

    fn start(&mut self, slip: Slip, job: Delivered) {
        self.starting += 1;
        self.calls.make(Call::Start { job: job.json.clone() }, Asked::Start(slip, job));
    }

    fn take_reply(&mut self, Reply { number, answer, hold }: Reply) -> Result<(), Error> {
        let answer = answer.map(Answer::from);
        match self.calls.asked.remove(&number) {
            Some(Asked::Declare) => {
                Receipt::read(answer?)?;
                (self.declaring, self.is_fed) = (None, true);
                info!(worker = self.worker.kind, concurrency = self.worker.concurrency, "working");
            }
            Some(Asked::Start(slip, job)) => {
                self.starting -= 1;
                self.admit(slip, job, answer?, hold);
            }
            Some(Asked::Report(slip, span)) => {
                self.reporting -= 1;
                self.conclude(slip, answer?, &span);
            }
            None => {}
        }
        Ok(())
    }

    fn admit(&mut self, slip: Slip, job: Delivered, answer: Answer, hold: Option<Hold>) {
        match (answer.status, hold) {
            (Status::Run, Some(hold)) => {
                let run = Run::new(job, &hold, &answer, &self.worker.client);
                let span = info_span!("job", key = %hold.key, attempt = run.attempt());
                self.seat(Claimed { slip, hold, run, span });
            }
            (Status::Skip | Status::Held, _) => self.feed.ack(slip),
            _ if answer.code == Some(ErrorCode::Full) => self.put_off.push((slip, job)),
            _ => {
                let cause = Error::unexpected(answer).to_string();
                warn!(?cause, "a job cannot start, and is rejected");
                self.feed.reject(slip);
            }
        }
    }

    fn seat(&mut self, job: Claimed) {
        let is_suspect = job.run.crashes() >= SUSPECT_AT_CRASHES;
        let is_taken = !matches!(self.alone, Alone::Nobody | Alone::Starting);
        if self.stop.closing.is_cancelled() || (is_suspect && is_taken) {
            self.report(job, Ok(Outcome::released()));
        } else if is_suspect && job.run.run_for().is_some() && !self.is_clear() {
            self.alone = Alone::Later(job.slip, job.run.delivered().clone());
            self.report(job, Ok(Outcome::released()));
        } else if is_suspect {
            warn!(parent: &job.span, crashes = job.run.crashes(), "this job will run alone");
            self.alone = Alone::Next(job);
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
        self.feed.note_run(since.elapsed());
        match &ended {
            Ok(outcome) => debug!(parent: &job.span, done = outcome.is_done(), "ended"),
            Err(failure) => {
                warn!(parent: &job.span, url = ?job.run.label(), error = ?failure.to_string(), "failed");
            }
        }
        self.report(job, ended);
    }

    fn report(&mut self, Claimed { slip, hold, span, .. }: Claimed, ended: Ended) {
        self.reporting += 1;
        self.calls.make(hold.report(ended), Asked::Report(slip, span));
        hold.settle();
    }

    fn conclude(&mut self, slip: Slip, answer: Answer, span: &Span) {
        match Receipt::read(answer) {
            Ok(Receipt::Recorded) => {}
            Ok(Receipt::ResultDropped) => {
                warn!(parent: span, "the result is too large to keep; store it elsewhere");
            }
            Ok(Receipt::Stale) => {
                warn!(parent: span, "the report is stale: the claim had passed on")
            }
            Err(error) => {
                warn!(parent: span, cause = ?error.to_string(), "the report is refused");
                return self.feed.reject(slip);
            }
        }
        self.feed.ack(slip);
    }

    fn tick(&mut self) -> Result<(), Error> {
        if self.worker.client.is_closed() {
            return Err(Error::Closed);
        }
        self.is_fed = self.declaring.is_none();
        if let Some(since) = self.declaring.as_mut().filter(|at| at.elapsed() > COMPLAIN_AFTER) {
            warn!(
                "waiting for a coordinator in the namespace `{}`",
                self.worker.client.namespace()
            );
            *since += Duration::from_secs(60);
        }
        if matches!(self.alone, Alone::Nobody) && !self.stop.closing.is_cancelled() {
            for (slip, job) in mem::take(&mut self.put_off) {
                self.start(slip, job);
            }
        }
        for Running { job, task, since, revoked } in self.running.values_mut() {
            if since.elapsed() > ACK_AFTER {
                self.feed.ack(job.slip);
            }
            // After a lost connection no revocation comes.
            if job.run.run_for().is_some_and(|limit| since.elapsed() > limit + REVOKED_FOR) {
                task.abort();
            }
            match (job.hold.revocation.reason(), *revoked) {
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

impl Calls {
    fn make(&mut self, call: Call, asked: Asked) {
        self.asked.insert(self.posted + self.unposted.len(), asked);
        self.unposted.push(call);
    }

    /// A turn's reports leave together with the starts that fill their slots.
    fn post(&mut self, client: &Client) {
        let (first, count) = (self.posted, self.unposted.len());
        if count > 0 {
            self.posted += count;
            client.post(self.unposted.drain(..), first, &self.sink);
        }
    }
}
