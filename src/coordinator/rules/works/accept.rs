//! Accepting a job, or changing one that waits.

use super::{Works, checkpoints, recording::End, tickets::retire_unfinished};
use crate::{
    coordinator::{
        rules::{
            context::Context,
            parsed_job::{ParsedJob, parse_stored, with_ticket},
        },
        store::{Copies, KeptJob, Stage, Work},
    },
    protocol::{Answer, ErrorCode, Job, Json, Key, Refusal, State, Status, Time},
};

impl Works {
    pub fn submit(&mut self, cx: &mut Context, parsed: &ParsedJob) -> Result<Answer, Refusal> {
        let (key, job, mut work) = (parsed.key, &parsed.job, self.get_after_cancels(cx, parsed));
        let (accepted, state) = (Answer::about(Status::Accepted, key), self.shown_state(cx, &work));
        let has_begun = state == State::Running || work.history().again.is_some();
        match state {
            State::Requested => Ok(Answer::new(Status::Waiting)),
            _ if self.is_open(cx, &work) => {
                cx.check_room()?;
                self.scheduler.check_storage_share(cx, parsed)?;
                self.change_limits(cx, |limiter, cx| limiter.spend_budget(cx, &parsed.lane))?;
                self.accept(cx, parsed, parsed.as_submitted(), work);
                self.overflow(cx, parsed);
                Ok(accepted)
            }
            _ if has_begun && job.run_again == Some(true) => {
                cx.check_room()?;
                work.history_mut().again = Some(parsed.as_submitted());
                self.put(cx, key, work);
                Ok(accepted.in_state(state))
            }
            _ if job.replace == Some(true) && is_replaceable(&work, job) => {
                cx.check_room()?;
                if work.job().is_some_and(|old| old.route.lane != parsed.lane) {
                    self.scheduler.check_storage_share(cx, parsed)?;
                    self.change_limits(cx, |limiter, cx| limiter.spend_budget(cx, &parsed.lane))?;
                }
                self.replace(cx, parsed, work);
                Ok(accepted.in_state(state))
            }
            _ => Ok(self.duplicate(cx, key, &work)),
        }
    }

    fn replace(&mut self, cx: &mut Context, parsed: &ParsedJob, mut work: Work) {
        // Each new copy joins the queue's tail, so past `max_delay` the one that is there runs first.
        let is_overdue = self.delay_limit(cx, &work, &parsed.job) <= cx.now;
        if work.state() == State::Queued && is_overdue || may_be_self_published(cx, &work) {
            work.history_mut().again = Some(parsed.as_submitted());
            return self.put(cx, parsed.key, work);
        }
        let is_same_lane = work.job().is_none_or(|old| old.route.lane == parsed.lane);
        let position = is_same_lane.then(|| work.accepted());
        self.record(cx, parsed.key, &work, None, End::Replaced);
        retire_unfinished(cx, &mut work);
        checkpoints::clear(cx, parsed.key);
        work.history_mut().again = None;
        let mut work = self.renew(cx, work, &parsed.job);
        work.history_mut().accepted = position;
        self.enqueue(cx, parsed, parsed.as_submitted(), work);
    }

    /// When `max_delay` runs out. An acceptance is numbered by its time in microseconds.
    fn delay_limit(&self, cx: &Context, work: &Work, job: &Job) -> Time {
        let first_accepted = Time(work.accepted() / 1_000).min(cx.now);
        job.max_delay.map_or(Time::NEVER, |span| first_accepted + span)
    }

    pub fn replay(&mut self, cx: &mut Context, key: Key) -> Result<Answer, Refusal> {
        let work = self.get(cx, key);
        let Stage::Dead(dead) = &work.stage else {
            let state = self.shown_state(cx, &work);
            let message = format!("the work is {state}, and only a dead one can be replayed");
            return Err(Refusal::new(ErrorCode::NotFound, message));
        };
        let parsed = ParsedJob::stored(dead.job.clone()).to_run_again(cx);
        self.accept(cx, &parsed, parsed.text.clone(), work);
        Ok(Answer::about(Status::Ok, key))
    }

    /// Submits the job that came during a work's last run, once that has ended.
    pub fn run_again(&mut self, cx: &mut Context, key: Key) {
        let mut work = self.get(cx, key);
        if !work.state().is_under_way()
            && let Some(job) = work.history_mut().again.take()
        {
            self.accept(cx, &ParsedJob::stored(job.clone()), job, work);
        }
    }

    /// Accepts `text`, which has no ticket yet, for a work that is not under way.
    pub fn accept(&mut self, cx: &mut Context, parsed: &ParsedJob, text: Json, work: Work) {
        let work = self.renew(cx, work, &parsed.job);
        self.enqueue(cx, parsed, text, work);
    }

    /// A work that begins afresh: a new token, new counters, and what it must remember.
    pub(super) fn renew(&mut self, cx: &mut Context, work: Work, job: &Job) -> Work {
        let history = work.history.map(|mut history| {
            history.retired.take_if(|it| it.until <= cx.now && it.copy_in.is_none());
            Box::new(history.take_lasting())
        });
        let fresh_for = job.fresh_for.unwrap_or(cx.settings.fresh_for);
        Work { token: cx.next_token(), fresh_for, history, ..work }
    }

    fn enqueue(&mut self, cx: &mut Context, parsed: &ParsedJob, text: Json, work: Work) {
        let job = parsed.keep(cx, with_ticket(&text, work.token), work.token);
        cx.totals.accepted += 1;
        #[cfg(test)]
        crate::coordinator::simulator::break_if_poison(&parsed.job.url);
        let (Job { at, delay, .. }, latest) =
            (&parsed.job, self.delay_limit(cx, &work, &parsed.job));
        match at.or(delay.map(|delay| cx.now + delay)).map(|until| until.min(latest)) {
            Some(until) if until > cx.now => self.hold(cx, parsed.key, work, job, Some(until)),
            _ => self.publish_or_hold(cx, parsed.key, work, job),
        }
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

/// A consumer of a queue of its own has sent the job back there, perhaps with no ticket to stop it by.
pub(super) fn may_be_self_published(cx: &Context, work: &Work) -> bool {
    let Stage::InQueueOnly(queue) = &work.stage else { return false };
    work.history().copies != Copies::None && cx.settings.namespace.worker_of(queue).is_none()
}
