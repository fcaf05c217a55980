//! Accepting a job, and getting it into its queue.

use super::Works;
use crate::{
    coordinator::{
        rules::{
            given::{Given, not_allowed, parse_stored, with_ticket, without_ticket},
            io::{Effect, Publish},
            scheduler::PublishMode,
        },
        store::{Held, History, KeptJob, Publishing, RetiredBy, Stage, Work},
    },
    protocol::{Answer, ErrorCode, Job, Json, Key, Refusal, Span, State, Status, Time, Token},
};

const REPUBLISH_AFTER: Span = Span(250);
const MAX_REPUBLISH_AFTER: Span = Span::seconds(10);

impl Works {
    pub fn submit(&mut self, given: &Given) -> Result<Answer, Refusal> {
        let (key, job, mut work) = (given.key, &given.job, self.get_for(given));
        let (accepted, state) = (Answer::about(Status::Accepted, key), self.state(&work));
        let has_begun = state == State::Running || work.history().again.is_some();
        match state {
            State::Requested => Ok(Answer::new(Status::Waiting)),
            _ if self.is_open(&work) => {
                self.cx.check_room()?;
                self.scheduler.check_storage_share(&self.cx, given)?;
                self.scheduler.spend_budget(&mut self.cx, &given.lane)?;
                self.accept(given, given.as_submitted(), work);
                Ok(accepted)
            }
            _ if has_begun && job.run_again == Some(true) => {
                self.cx.check_room()?;
                work.history_mut().again = Some(given.as_submitted());
                self.put(key, work);
                Ok(accepted.in_state(state))
            }
            _ if job.replace == Some(true) && is_replaceable(&work, job) => {
                self.cx.check_room()?;
                self.replace(given, work);
                Ok(accepted.in_state(state))
            }
            _ => Ok(self.duplicate(key, &work)),
        }
    }

    fn replace(&mut self, given: &Given, mut work: Work) {
        // Each new copy joins the queue's tail, so past `max_delay` the one that is there runs first.
        if work.state() == State::Queued && self.delay_limit(&work, &given.job) <= self.cx.now {
            work.history_mut().again = Some(given.as_submitted());
            return self.put(given.key, work);
        }
        let is_same_lane = work.job().is_none_or(|old| old.route.lane == given.lane);
        let position = is_same_lane.then(|| work.accepted());
        self.retire_unfinished(&mut work);
        work.history_mut().again = None;
        let mut work = self.renew(work, &given.job);
        work.history_mut().accepted = position;
        self.enqueue(given, given.as_submitted(), work);
    }

    /// When `max_delay` runs out. An acceptance is numbered by its time in microseconds.
    fn delay_limit(&self, work: &Work, job: &Job) -> Time {
        let first_accepted = Time(work.accepted() / 1_000).min(self.cx.now);
        job.max_delay.map_or(Time::NEVER, |span| first_accepted + span)
    }

    pub fn replay(&mut self, key: Key) -> Result<Answer, Refusal> {
        let work = self.get(key);
        let Stage::Dead(dead) = &work.stage else {
            let state = self.state(&work);
            let message = format!("the work is {state}, and only a dead one can be replayed");
            return Err(Refusal::new(ErrorCode::NotFound, message));
        };
        self.cx.check_reserve()?;
        let mut given = Given::stored(without_ticket(&dead.job));
        (given.job.delay, given.job.at) = (None, None);
        self.accept(&given, given.text.clone(), work);
        Ok(Answer::about(Status::Ok, key))
    }

    /// Submits the job that came during a work's last run, once that has ended.
    pub fn run_again(&mut self, key: Key) {
        let mut work = self.get(key);
        if !work.state().is_under_way()
            && let Some(job) = work.history_mut().again.take()
        {
            self.accept(&Given::stored(job.clone()), job, work);
        }
    }

    /// Accepts `text`, which has no ticket yet, for a work that is not under way.
    pub fn accept(&mut self, given: &Given, text: Json, work: Work) {
        let work = self.renew(work, &given.job);
        self.enqueue(given, text, work);
    }

    /// A work that begins afresh: a new token, new counters, and what it must remember.
    pub fn renew(&mut self, work: Work, job: &Job) -> Work {
        let history = work.history.map(|history| {
            let History { retired, stopping, again, .. } = *history;
            let retired = retired.filter(|it| it.until > self.cx.now || it.copy_in.is_some());
            Box::new(History { retired, stopping, again, ..History::default() })
        });
        let fresh_for = job.fresh_for.unwrap_or(self.cx.settings.fresh_for);
        Work { token: self.cx.next_token(), fresh_for, history, ..work }
    }

    fn enqueue(&mut self, given: &Given, text: Json, work: Work) {
        let job = given.keep(&self.cx, with_ticket(&text, work.token));
        self.cx.totals.accepted += 1;
        let (Job { at, delay, .. }, latest) = (&given.job, self.delay_limit(&work, &given.job));
        match at.or(delay.map(|delay| self.cx.now + delay)).map(|until| until.min(latest)) {
            Some(until) if until > self.cx.now => self.hold(given.key, work, job, Some(until)),
            _ => self.publish_or_hold(given.key, work, job),
        }
    }

    /// Publishes a job that is ready to run, or else has it wait for the scheduler.
    pub fn publish_or_hold(&mut self, key: Key, work: Work, job: KeptJob) {
        let is_free = work.history().stopping.is_none();
        match is_free.then(|| self.scheduler.publish_mode(&self.cx, &job)).flatten() {
            Some(mode) => self.publish(key, work, job, mode),
            None => self.hold(key, work, job, None),
        }
    }

    /// Keeps a job until a time, or else until the scheduler picks it.
    pub fn hold(&mut self, key: Key, work: Work, job: KeptJob, until: Option<Time>) {
        // The scheduler gets it only once the revoked run has stopped.
        let until = until.or(work.history().stopping.as_ref().map(|_| self.cx.now));
        self.enter(key, work, Stage::Held(Box::new(Held { job, until })));
    }

    pub(super) fn publish_kept(&mut self, key: Key, work: Work, mode: PublishMode) {
        if let Some(job) = work.job().cloned() {
            self.publish(key, work, job, mode);
        }
    }

    pub(super) fn publish(&mut self, key: Key, work: Work, job: KeptJob, mode: PublishMode) {
        let serial = self.cx.next_token();
        let (queue, text, is_raw) = (job.route.queue.clone(), job.text.clone(), job.is_raw);
        let publishing =
            Publishing { job, is_dispatched: mode == PublishMode::Dispatched, serial, due: None };
        self.enter(key, work, Stage::Publishing(Box::new(publishing)));
        if self.cx.settings.allows_queue(&queue) {
            self.cx.emit(Effect::Publish(Publish { key, serial, queue, job: text, is_raw }));
        } else if !self.cx.is_gate(&queue) {
            // It was allowed when it was accepted, but perhaps by a leader with other settings.
            self.on_published(key, serial, Err(not_allowed(&queue)));
        }
    }

    pub fn on_published(&mut self, key: Key, serial: Token, outcome: Result<(), String>) {
        let mut work = self.get(key);
        let mut publishing = match std::mem::take(&mut work.stage) {
            Stage::Publishing(it) if it.serial == serial && it.due.is_none() => it,
            _ => return,
        };
        if let Err(cause) = outcome {
            let failures = work.history().failed_publishes;
            publishing.due =
                Some(self.cx.now + REPUBLISH_AFTER.doubled(failures, MAX_REPUBLISH_AFTER));
            let history = work.history_mut();
            history.failed_publishes = failures.saturating_add(1);
            // One entry stands for them all, so that they do not push the runs out of the log.
            history.attempts.pop_if(|_| failures > 0);
            self.log_attempt(&mut work, Some(&format!("cannot publish it: {cause}")));
            return self.put(key, Work { stage: Stage::Publishing(publishing), ..work });
        }
        work.history.iter_mut().for_each(|history| history.failed_publishes = 0);
        let stage = match publishing.is_dispatched {
            true => Stage::Dispatched(Box::new(publishing.job)),
            false => Stage::InQueueOnly(publishing.job.route.queue),
        };
        self.enter(key, work, stage);
    }

    /// Retires the tickets of a work that is cancelled, replaced or moved away.
    pub fn retire_unfinished(&self, work: &mut Work) {
        let is_gated = work.queue().is_some_and(|queue| self.cx.is_gate(queue));
        let may_be_queued = !is_gated && (work.state() == State::Queued || work.history().spare);
        let copy_in = work.queue().filter(|_| may_be_queued).cloned();
        self.retire(work, RetiredBy::Other, may_be_queued, copy_in);
    }
}

/// A copy that is in a queue can be stopped only by its ticket, which a `raw` message lacks.
fn is_replaceable(work: &Work, new: &Job) -> bool {
    match &work.stage {
        Stage::Held(_) => true,
        Stage::Publishing(_) | Stage::Dispatched(_) | Stage::InQueueOnly(_) => {
            let has_ticket =
                |old: &KeptJob| !old.is_raw && parse_stored(&old.text).ticket.is_some();
            work.job().map_or(new.raw.is_none(), has_ticket)
        }
        _ => false,
    }
}
