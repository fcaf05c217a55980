//! A job's run: `start`, `release`, revocation, and the death of its worker.

use std::cmp::Reverse;

use super::{Works, claim, is_resend, retries::jitter};
use crate::{
    coordinator::{
        rules::{
            given::{Given, parse_stored},
            scheduler::{Admission, PublishMode, Start},
        },
        store::{Asker, Publishing, Run, RunMode, Stage, Stopping, Work},
    },
    protocol::{Answer, Holding, Key, Refusal, Span, State, Status, Time, Token},
};

/// How long a revoked run may take to stop before the work moves on without it.
const STOP_WITHIN: Span = Span::seconds(5);
/// How long the broker gets to redeliver a dead worker's job.
const REPUBLISH_AFTER_CRASH: Span = Span::seconds(1);
/// Spreads a dead worker's jobs out, so that one which crashes workers takes no other down again.
const CRASH_JITTER: Span = Span::seconds(5);
/// A new leader repeats the grants of its predecessor's last 10 s, and only the newest of those.
const REPEATED_MICROS: Token = 10_000_000;
const REPEATED_GRANTS: usize = 1_000;
const MAX_CRASHES: u32 = 5;
const DIED: &str = "its worker died";

/// When a `start` is tried.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Timing {
    /// Its worker has no free slot yet.
    Early,
    Ready,
    /// The call has waited, and must now be answered.
    AfterWait,
}

impl Works {
    /// Only one copy of a job gets past this, which makes spare copies harmless.
    ///
    /// The answer `waiting` has an `until` if the call is to be tried again then. Without one, it
    /// waits for a probe to say whether the work's runner is alive.
    pub fn start(
        &mut self,
        given: &Given,
        asker: &Asker,
        timing: Timing,
    ) -> Result<Answer, Refusal> {
        let (is_kept, has_waited) = (given.can_be_published(), timing == Timing::AfterWait);
        let (key, ticket, mut work) = (given.key, given.ticket(&self.cx)?, self.get(given.key));
        if self.cancel_with_lane(given, &work) {
            return Ok(Answer::about(Status::Skip, key).in_state(State::Absent));
        }
        let (state, skip) = (self.state(&work), self.answer(Status::Skip, key, &work));
        match (&work.stage, state) {
            _ if is_retired(ticket, &work) => return Ok(skip),
            (_, State::Done | State::Dead | State::Held) => return Ok(skip),
            (Stage::Held(_), _) if !is_kept => return Ok(skip),
            // A job that was given up as lost must not take the place of one accepted since.
            (Stage::Held(_), _) if ticket.is_some_and(|it| it < work.accepted()) => {
                return Ok(skip);
            }
            (Stage::Running(run), _) if is_resend(&run.claim, asker) => {
                return Ok(running(given, &work));
            }
            (Stage::Running(run), _) if Some(&run.claim.caller) == asker.reply_to.as_ref() => {
                self.note_skipped(key);
                return Ok(skip);
            }
            (Stage::Running(_), _) => return Ok(Answer::new(Status::Waiting)),
            (_, State::Absent) => {
                self.cx.check_room()?;
                work = self.renew(work, &given.job);
            }
            _ => self.cx.check_reserve()?,
        }

        let job = given.keep(&self.cx, given.text.clone());
        let admission = match work.history().stopping {
            Some(_) if is_kept => Admission::Hold,
            Some(_) => Admission::AskAgain(self.scheduler.ask_again_at(&self.cx, &job)),
            None => {
                let start = Start { work: &work, job: &job, has_waited, is_kept };
                self.scheduler.admit(&mut self.cx, &start)
            }
        };
        if !matches!(admission, Admission::Requeue) {
            work.history_mut().accepted = Some(work.accepted());
        }
        match admission {
            Admission::Wait(at) => {
                return Ok(Answer { until: Some(at), ..Answer::new(Status::Waiting) });
            }
            Admission::AskAgain(at) => {
                let state =
                    matches!(state, State::Requested | State::Queued).then_some(state.into());
                return Ok(Answer { until: Some(at), state, ..Answer::about(Status::Held, key) });
            }
            Admission::Hold => self.hold(key, work, job, None),
            Admission::Requeue => self.publish(key, work, job, PublishMode::Straight),
            Admission::Run => {
                work.token = self.cx.next_token();
                work.fresh_for = given.job.fresh_for.unwrap_or(work.fresh_for);
                work.history_mut().first_start.get_or_insert(self.cx.now);
                let until = given.job.run_for.map_or(Time::NEVER, |span| self.cx.now + span);
                let answer = running(given, &work);
                let mode = match timing {
                    _ if !is_kept => RunMode::NotKept,
                    Timing::Early => RunMode::Early,
                    Timing::Ready | Timing::AfterWait => RunMode::Usual,
                };
                let run = Run { claim: claim(asker, until), job, skipped: false, mode };
                let (caller, has_crashed) = (run.claim.caller.clone(), work.history().crashes > 0);
                self.enter(key, work, Stage::Running(Box::new(run)));
                if has_crashed {
                    self.callers.doubt(&mut self.cx, &caller);
                }
                self.cx.totals.started += 1;
                return Ok(answer);
            }
        }
        Ok(Answer::about(Status::Held, key))
    }

    /// A copy was skipped during the run, and acked.
    pub fn note_skipped(&mut self, key: Key) {
        let mut work = self.get(key);
        if let Stage::Running(run) = &mut work.stage
            && !std::mem::replace(&mut run.skipped, true)
        {
            self.put(key, work);
        }
    }

    pub fn release(&mut self, key: Key, token: Token) -> Answer {
        let work = self.get_reported(key, token);
        match work.stage.clone() {
            Stage::Requested(_) if work.token == token => self.enter(key, work, Stage::Gone),
            Stage::Running(_) if work.token == token && work.is_only_claimed() => {
                self.free(key, work)
            }
            Stage::Running(run) if work.token == token => self.publish_or_hold(key, work, run.job),
            _ => return self.answer(Status::Stale, key, &work),
        }
        Answer::about(Status::Ok, key)
    }

    /// Ends a run whose consumer retries by itself.
    pub(super) fn free(&mut self, key: Key, work: Work) {
        self.abandon(key, work, "its run ended before it was done");
    }

    /// The work that a report is about. Any report shows that a revoked run has stopped, and that
    /// its worker did not die.
    pub fn get_reported(&mut self, key: Key, token: Token) -> Work {
        let mut work = self.get(key);
        if work.history().stopping.as_ref().is_some_and(|stopping| stopping.token == token) {
            work.history_mut().stopping = None;
            self.put(key, work.clone());
        }
        if work.history().crashed_run == Some(token) {
            let history = work.history_mut();
            (history.crashed_run, history.crashes) = (None, history.crashes.saturating_sub(1));
            let mut errors = history.attempts.iter_mut().filter_map(|it| it.error.as_mut());
            if let Some(error) = errors.rfind(|error| *error == DIED) {
                *error = "its worker lost its connection".into();
            }
            self.put(key, work.clone());
        }
        work
    }

    /// Tells a runner to stop. Until it has, it still counts as running in its lane.
    pub fn revoke_run(&mut self, key: Key, work: &mut Work, reason: &str) {
        let Stage::Running(run) = &work.stage else { return };
        self.cx.notify_revoked(&run.claim.caller, key, work.token, reason);
        let stopping = Stopping {
            caller: run.claim.caller.clone(),
            token: work.token,
            lane: run.job.route.lane.clone(),
            until: self.cx.now + STOP_WITHIN,
        };
        let history = work.history_mut();
        // A hung worker still has its delivery, which the broker may one day hand to another.
        (history.stopping, history.spare) = (Some(stopping), true);
    }

    /// Ends the claim of a caller that has died, and says what it was.
    pub fn reap(&mut self, key: Key, token: Token) -> Option<Holding> {
        let work = self.get_reported(key, token);
        let state = work.state();
        let job = match work.stage.clone() {
            Stage::Requested(request) if work.token == token => {
                self.enter(key, work, Stage::Gone);
                parse_stored(&request.job)
            }
            Stage::Running(run) if work.token == token => {
                let job = parse_stored(&run.job.text);
                self.on_crash(key, work, *run);
                job
            }
            _ => return None,
        };
        Some(Holding {
            key,
            worker: job.worker,
            processor: job.processor,
            url: job.url,
            state,
            token,
        })
    }

    /// After a first crash the broker normally redelivers the job, and the publish here is only a
    /// fallback for a worker that had acked it. After later ones the job is held for a while.
    fn on_crash(&mut self, key: Key, mut work: Work, run: Run) {
        if run.mode == RunMode::NotKept {
            return self.free(key, work);
        }
        // A death is not counted if the job may never have begun.
        let is_counted = run.mode != RunMode::Early && !self.callers.is_doubted(&run.claim.caller);
        let crashes = work.history().crashes + u32::from(is_counted);
        work.history_mut().crashes = crashes;
        work.history_mut().crashed_run = Some(work.token);
        if is_counted {
            self.log_attempt(&mut work, Some(DIED));
        }
        if crashes <= 1 {
            let due =
                Some(self.cx.now + if run.skipped { Span::ZERO } else { REPUBLISH_AFTER_CRASH });
            let is_dispatched = !run.job.route.lane.is_empty();
            let publishing = Publishing { job: run.job, is_dispatched, serial: 0, due };
            return self.enter(key, work, Stage::Publishing(Box::new(publishing)));
        }
        work.history_mut().spare = true;
        if crashes >= MAX_CRASHES {
            let error = format!("its worker died {crashes} times while running it");
            return self.die(key, work, &run.job, &error);
        }
        let until = self.cx.now + Span(jitter(key, work.token, CRASH_JITTER.0));
        self.hold(key, work, run.job, Some(until));
    }

    /// For a new leader. A call that came twice can be refused and then granted, and its caller does
    /// not resend it. If that grant was lost with its leader, the job would stay running for good.
    pub fn repeat_last_grants(&mut self) {
        let oldest = self.cx.term.inherited.saturating_sub(REPEATED_MICROS);
        let mut recent = Vec::from_iter(self.callers.claims().filter(|(_, it)| *it >= oldest));
        recent.sort_unstable_by_key(|(_, token)| Reverse(*token));
        for (key, token) in recent.into_iter().take(REPEATED_GRANTS) {
            let work = self.get(key);
            if let Stage::Running(run) = &work.stage
                && let Some(call) = run.claim.call.as_ref().filter(|_| work.token == token)
            {
                let answer = running(&Given::stored(run.job.text.clone()), &work);
                self.cx.send(&call.asker(&run.claim.caller), answer);
            }
        }
    }
}

pub(crate) fn is_retired(ticket: Option<Token>, work: &Work) -> bool {
    ticket.zip(work.history().retired.as_ref()).is_some_and(|(ticket, it)| ticket <= it.through)
}

fn running(given: &Given, work: &Work) -> Answer {
    Answer {
        token: Some(work.token),
        attempt: Some(work.history().failures.saturating_add(1)),
        crashes: Some(work.history().crashes),
        acceptance: given.job.ticket.is_none().then(|| work.accepted()),
        ..Answer::about(Status::Run, given.key)
    }
}
