//! Copies of a job that come out of a queue: at a consumer that says `start`, or at the leader,
//! which reads them back for takers. Only one copy gets past either, so spare ones are harmless.

use super::{Works, accept::may_be_self_published, is_resend, is_retired, runs::MAX_CRASHES};
use crate::{
    coordinator::{
        rules::{
            context::Context,
            parsed_job::ParsedJob,
            scheduler::{Admission, PublishMode, Room, Start},
        },
        store::{Asker, RunMode, Stage, Work},
    },
    protocol::{Answer, Key, Refusal, State, Status, Token},
};

/// When a `start` is tried.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Timing {
    /// Its worker has no free slot yet.
    Early,
    Ready,
    /// The call has waited, and must now be answered.
    AfterWait,
}

/// What became of a copy that the leader has read back.
#[derive(PartialEq)]
pub(crate) enum ReadBackVerdict {
    /// The journal has it, or it is not needed. Ack it.
    Settled,
    /// Offer it again later.
    NoRoom,
}

impl Works {
    /// The answer `waiting` has an `until` if the call is to be tried again then. Without one, it
    /// waits for a probe to say whether the work's runner is alive.
    pub fn start(
        &mut self,
        cx: &mut Context,
        parsed: &ParsedJob,
        asker: &Asker,
        timing: Timing,
    ) -> Result<Answer, Refusal> {
        let (key, ticket, work) = (parsed.key, parsed.ticket(cx)?, self.get(cx, parsed.key));
        if self.cancel_with_lane(cx, parsed, &work) {
            return Ok(Answer::about(Status::Skip, key).in_state(State::Absent));
        } else if !self.is_needed(cx, parsed, ticket, &work) {
            return Ok(self.answer(cx, Status::Skip, key, &work));
        }
        match &work.stage {
            Stage::Running(run) if is_resend(&run.claim, asker) => Ok(running(cx, key, &work)),
            Stage::Running(run) if Some(&run.claim.caller) == asker.reply_to.as_ref() => {
                self.note_skipped(cx, key);
                Ok(self.answer(cx, Status::Skip, key, &work))
            }
            Stage::Running(_) => Ok(Answer::new(Status::Waiting)),
            _ if self.is_open(cx, &work) => {
                cx.check_room()?;
                let work = self.renew(cx, work, &parsed.job);
                Ok(self.admit(cx, parsed, work, asker, timing))
            }
            _ => {
                // In a drain nothing runs, and every job that comes is kept.
                let grows = work.job().is_none() && cx.is_draining();
                if grows { cx.check_reserve() } else { cx.check_start() }?;
                Ok(self.admit(cx, parsed, work, asker, timing))
            }
        }
    }

    /// Keeps a copy for the takers of its queue.
    pub fn read_back(
        &mut self,
        cx: &mut Context,
        parsed: &ParsedJob,
    ) -> Result<ReadBackVerdict, Refusal> {
        let (key, ticket, mut work) = (parsed.key, parsed.ticket(cx)?, self.get(cx, parsed.key));
        let is_spare =
            !self.is_needed(cx, parsed, ticket, &work) || matches!(work.stage, Stage::Held(_));
        if self.cancel_with_lane(cx, parsed, &work) || is_spare {
            return Ok(ReadBackVerdict::Settled);
        }
        if let Stage::Running(run) = &work.stage {
            // The broker redelivers what a dead consumer had, perhaps before any event says so.
            self.callers.probe(cx, &run.claim.caller);
            self.note_skipped(cx, key);
            return Ok(ReadBackVerdict::Settled);
        }
        let job = work.job().cloned().unwrap_or_else(|| parsed.keep_delivered(cx, Token::MAX));
        let room = self.scheduler.admit_read_back(cx, &work, &job);
        if room == Room::None {
            return Ok(ReadBackVerdict::NoRoom);
        } else if self.is_open(cx, &work) {
            work = self.renew(cx, work, &parsed.job);
        }
        work.fresh_for = parsed.job.fresh_for.unwrap_or(work.fresh_for);
        if room == Room::InQueue && !job.has_expired(cx.now) {
            self.publish(cx, key, work, job, PublishMode::Straight);
        } else {
            work.note_delivered();
            self.hold(cx, key, work, job, None);
        }
        Ok(ReadBackVerdict::Settled)
    }

    /// A copy was skipped during the run, and acked.
    pub fn note_skipped(&mut self, cx: &mut Context, key: Key) {
        let mut work = self.get(cx, key);
        if let Stage::Running(run) = &mut work.stage
            && !std::mem::replace(&mut run.skipped, true)
        {
            self.put(cx, key, work);
        }
    }

    /// False for a copy of a job that is finished, cancelled, or kept here for a later time.
    fn is_needed(
        &self,
        cx: &Context,
        parsed: &ParsedJob,
        ticket: Option<Token>,
        work: &Work,
    ) -> bool {
        match (&work.stage, self.shown_state(cx, work)) {
            _ if is_retired(ticket, work) => false,
            // The broker redelivers the very copy that has killed its last worker.
            (_, State::Dead) => self.is_open(cx, work) && work.history().crashes < MAX_CRASHES,
            (_, State::Done | State::Held) => false,
            // A job that was given up as lost must not take the place of one accepted since.
            (Stage::Held(_), _) => {
                parsed.can_be_published() && ticket.is_none_or(|ticket| ticket >= work.accepted())
            }
            _ => true,
        }
    }

    /// Runs the job if its lane allows that, and otherwise says what becomes of it.
    fn admit(
        &mut self,
        cx: &mut Context,
        parsed: &ParsedJob,
        mut work: Work,
        asker: &Asker,
        timing: Timing,
    ) -> Answer {
        let (key, job) = (parsed.key, parsed.keep_delivered(cx, work.accepted()));
        if job.has_expired(cx.now) {
            if may_have_another_job(cx, parsed, &work) {
                return self.answer(cx, Status::Skip, key, &work);
            }
            self.expire(cx, key, work, Some(&job.text));
            return Answer::about(Status::Skip, key).in_state(State::Absent);
        }
        let (is_kept, has_waited) = (parsed.can_be_published(), timing == Timing::AfterWait);
        let admission = match work.history().stopping {
            Some(_) if is_kept => Admission::Hold,
            Some(_) => Admission::AskAgain(self.scheduler.ask_again_at(cx, &job)),
            None => {
                let start = Start { work: &work, job: &job, has_waited, is_kept };
                self.scheduler.admit(cx, &start)
            }
        };
        let held = Answer::about(Status::Held, key);
        match admission {
            Admission::Run => {
                let mode = match timing {
                    _ if !is_kept => RunMode::ConsumerRetries,
                    Timing::Early => RunMode::Early,
                    Timing::Ready | Timing::AfterWait => RunMode::Usual,
                };
                work.fresh_for = parsed.job.fresh_for.unwrap_or(work.fresh_for);
                self.begin_run(cx, key, work, job, asker, mode).into()
            }
            Admission::Wait(at) => Answer { until: Some(at), ..Answer::new(Status::Waiting) },
            Admission::AskAgain(at) => {
                let state = self.shown_state(cx, &work);
                let state =
                    matches!(state, State::Requested | State::Queued).then_some(state.into());
                Answer { until: Some(at), state, ..held }
            }
            Admission::Hold => {
                work.note_delivered();
                self.hold(cx, key, work, job, None);
                held
            }
            Admission::Requeue => {
                // This tells `replace` that it may have no ticket. Other rows stay packed.
                if parsed.job.ticket.is_none() {
                    work.note_delivered();
                }
                self.publish(cx, key, work, job, PublishMode::Straight);
                held
            }
        }
    }
}

/// Whether a work may stand for a job that can still run, though this copy has expired. A producer
/// can publish a copy of its own at any time.
fn may_have_another_job(cx: &Context, expired: &ParsedJob, work: &Work) -> bool {
    if let Stage::InQueueOnly(_) = work.stage {
        return match expired.ticket(cx) {
            Ok(Some(ticket)) => ticket < work.accepted(),
            _ => !may_be_self_published(cx, work),
        };
    }
    work.job().is_some_and(|kept| !kept.has_expired(cx.now))
}

fn running(cx: &Context, key: Key, work: &Work) -> Answer {
    super::runs::describe(cx, key, work).map_or_else(Answer::default, Answer::from)
}
