//! How a work ends: done, dead, cancelled, lost or forgotten.

use super::{Works, deadlines, is_retired};
use crate::{
    coordinator::{
        rules::given::{Given, parse_stored},
        store::{
            Asker, Dead, History, JobResult, KeptJob, Name, Retired, RetiredBy, Route, Stage, Work,
        },
    },
    protocol::{
        Answer, Event, Key, Refusal, Span, State, Status, Time, Token, clip, depth, limits,
    },
};

/// Told to those who wait on a work, even if it is absent again at once.
pub(crate) struct Ending {
    pub key: Key,
    pub outcome: Outcome,
}

pub(crate) enum Outcome {
    Done {
        result: JobResult,
        fresh_until: Time,
    },
    Dead(String),
    /// It became absent unfinished, for this reason.
    Abandoned(&'static str),
}

impl Ending {
    /// The answer to `result`.
    pub fn result(&self) -> Answer {
        match &self.outcome {
            Outcome::Done { result, .. } => done_with(self.key, result),
            Outcome::Dead(error) => dead_with(self.key, error),
            Outcome::Abandoned(_) => Answer::about(Status::Absent, self.key),
        }
    }
}

impl Works {
    /// A report that names its work by key has no job, and must have a token.
    pub fn done(
        &mut self,
        key: Key,
        given: Option<&Given>,
        token: Option<Token>,
        result: JobResult,
        asker: &Asker,
    ) -> Result<Answer, Refusal> {
        let known = token.filter(|&token| token <= self.cx.token_horizon());
        // An unreadable ticket must not cost a finished job its report. Whatever retires a job's
        // ticket during its run retires that run's token too.
        let ticket = given.map_or(known, |given| given.ticket(&self.cx).ok().flatten());
        let mut work = match token {
            Some(token) => self.get_reported(key, token),
            None => self.get(key),
        };
        let is_too_large = result.json().is_some_and(|json| {
            json.len() > limits::RESULT_BYTES || depth(json.text()) > limits::RESULT_DEPTH
        });
        let result = if is_too_large { JobResult::Dropped } else { self.copy_result(&result) };
        let result_dropped = result.is_dropped().then_some(true);
        let ok = Answer { result_dropped, ..Answer::about(Status::Ok, key) };

        let by =
            if token.is_some() { RetiredBy::DoneWithToken } else { RetiredBy::DoneWithoutToken };
        let last_ending = work.history().retired.as_ref().filter(|it| it.through == work.token);
        let is_resend = last_ending.is_some_and(|retired| retired.by == by);
        if token.is_some_and(|token| token < work.token) || is_retired(ticket, &work) && !is_resend
        {
            return Ok(self.answer(Status::Stale, key, &work));
        } else if is_resend && token == Some(work.token) {
            return Ok(ok);
        }

        match &work.stage {
            Stage::Gone | Stage::NoLongerFresh(_) => {
                self.cx.check_reserve()?;
                work.fresh_for = self.cx.settings.fresh_for;
            }
            Stage::Running(run) => {
                let is_runner = match token {
                    Some(token) => token == work.token,
                    None => Some(&run.claim.caller) == asker.reply_to.as_ref(),
                };
                if !is_runner {
                    self.revoke_run(key, &mut work, "done");
                } else {
                    self.scheduler.on_answered(&mut self.cx, &run.job.route, work.token);
                    if !work.history().attempts.is_empty() {
                        self.log_attempt(&mut work, None);
                    }
                }
            }
            Stage::Publishing(_) | Stage::Dispatched(_) | Stage::InQueueOnly(_)
                if let Some(given) = given.filter(|_| token.is_none()) =>
            {
                let (named, queue) =
                    (given.route(&self.cx), work.queue().cloned().unwrap_or_default());
                let route = work.job().map_or(Route { queue, ..named }, |job| job.route.clone());
                self.scheduler.note_done_without_start(&route, self.cx.now);
            }
            _ => {}
        }
        work.fresh_for = given.and_then(|given| given.job.fresh_for).unwrap_or(work.fresh_for);
        // Its row may have expired, and with it the memory of this very claim.
        work.token = work.token.max(known.max(ticket).unwrap_or(0));
        self.cx.store.last_token = self.cx.store.last_token.max(work.token);
        self.cx.totals.done += 1;
        self.retire_finished(&mut work, by);
        work.history = work.history.map(|history| {
            let History { retired, stopping, again, attempts, .. } = *history;
            Box::new(History { retired, stopping, again, attempts, ..History::default() })
        });
        let fresh_until = self.cx.now + work.fresh_for;
        self.endings.push_back(Ending {
            key,
            outcome: Outcome::Done { result: result.clone(), fresh_until },
        });
        work.since = self.cx.now;
        work.stage = deadlines::current_stage(&self.cx, Stage::Done(result), &work);
        self.put(key, work);
        Ok(ok)
    }

    pub fn result(&self, key: Key) -> Answer {
        match &self.get(key).stage {
            Stage::Gone => Answer::about(Status::Absent, key),
            Stage::Done(result) | Stage::NoLongerFresh(result) => done_with(key, result),
            Stage::Dead(dead) => dead_with(key, &dead.error),
            _ => Answer::new(Status::Waiting),
        }
    }

    /// The result, if the store has room for it once more.
    pub fn copy_result(&self, result: &JobResult) -> JobResult {
        let fits = result.json().is_none_or(|json| self.cx.has_room_for(json.len()));
        #[cfg(test)]
        let fits = fits || crate::coordinator::simulator::Planted::CopyWithoutRoom.is_in();
        if fits { result.clone() } else { JobResult::Dropped }
    }

    pub(super) fn die(&mut self, key: Key, mut work: Work, job: &KeptJob, error: &str) {
        let (named, whole) = (parse_stored(&job.text), clip(error, limits::ERROR_BYTES).to_owned());
        let (worker, processor, url) = (named.worker, named.processor, named.url);
        self.cx.announce(Event::JobDead { key, worker, processor, url, error: whole.clone() });
        self.cx.totals.dead += 1;
        self.retire_finished(&mut work, RetiredBy::Other);
        let dead = Dead { job: job.text.clone(), error: self.cx.clip_error(error) };
        self.endings.push_back(Ending { key, outcome: Outcome::Dead(whole) });
        self.enter(key, work, Stage::Dead(Box::new(dead)));
    }

    pub fn cancel(&mut self, key: Key) -> Answer {
        let mut work = self.get(key);
        let state = self.state(&work);
        if state == State::Requested {
            self.revoke_request(key, work, "cancelled");
        } else if state.is_under_way() {
            self.revoke_run(key, &mut work, "cancelled");
            self.retire_unfinished(&mut work);
            work.history_mut().again = None;
            self.abandon(key, work, "it was cancelled");
        }
        Answer::about(Status::Ok, key).in_state(state)
    }

    /// The work that a job names. If a `cancel_lane` has yet to reach it, it is cancelled first.
    pub fn get_for(&mut self, given: &Given) -> Work {
        let work = self.get(given.key);
        if self.cancel_with_lane(given, &work) { self.get(given.key) } else { work }
    }

    /// Cancels the work if its lane has been cancelled since it was accepted.
    pub(super) fn cancel_with_lane(&mut self, given: &Given, work: &Work) -> bool {
        let lane = work.job().map_or(&*given.lane, |job| &job.route.lane);
        let is_cancelled = matches!(work.state(), State::Queued | State::Held | State::Running)
            && self.scheduler.is_cancelled(&self.cx, lane, work.accepted());
        if is_cancelled {
            self.cancel(given.key);
        }
        is_cancelled
    }

    pub fn forget(&mut self, key: Key) -> Answer {
        let work = self.get(key);
        let state = work.state();
        if !matches!(work.stage, Stage::Done(_) | Stage::NoLongerFresh(_) | Stage::Dead(_)) {
            return self.cancel(key);
        }
        self.put(key, Work { stage: Stage::Gone, ..work });
        Answer::about(Status::Ok, key).in_state(state)
    }

    /// A work becomes absent unfinished, which its flows count as dead.
    pub(super) fn abandon(&mut self, key: Key, work: Work, why: &'static str) {
        self.endings.push_back(Ending { key, outcome: Outcome::Abandoned(why) });
        self.enter(key, work, Stage::Gone);
    }

    fn retire_finished(&self, work: &mut Work, by: RetiredBy) {
        let is_in_a_queue = work.state() == State::Queued && work.stage != Stage::QueuedByProducer;
        self.retire(work, by, is_in_a_queue || work.history().spare, None);
    }

    /// Retires every ticket so far, for as long as a copy may yet turn up.
    pub(super) fn retire(
        &self,
        work: &mut Work,
        by: RetiredBy,
        may_be_queued: bool,
        copy_in: Option<Name>,
    ) {
        if work.token == 0 {
            return;
        }
        let queued_for = if may_be_queued { self.cx.settings.queued_for } else { Span::ZERO };
        let until = self.cx.now + Retired::KNOWN_FOR.max(queued_for);
        let mut retired = Retired { through: work.token, until, by, copy_in };
        if let Some(earlier) = work.history_mut().retired.take() {
            retired.until = retired.until.max(earlier.until);
            retired.copy_in = retired.copy_in.or(earlier.copy_in);
        }
        work.history_mut().retired = Some(retired);
    }
}

fn done_with(key: Key, result: &JobResult) -> Answer {
    let result_dropped = result.is_dropped().then_some(true);
    Answer { result: result.json().cloned(), result_dropped, ..Answer::about(Status::Done, key) }
}

fn dead_with(key: Key, error: &str) -> Answer {
    Answer { error: Some(error.into()), ..Answer::about(Status::Dead, key) }
}
