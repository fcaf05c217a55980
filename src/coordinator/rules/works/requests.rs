//! The right to enqueue a work: `request` and `queued`.

use super::{Works, claim, is_resend};
use crate::{
    coordinator::{
        rules::{context::Context, parsed_job::ParsedJob},
        store::{Asker, Request, Stage, Work},
    },
    protocol::{Answer, ErrorCode, Key, Refusal, State, Status, Token},
};

impl Works {
    pub fn request(
        &mut self,
        cx: &mut Context,
        parsed: &ParsedJob,
        asker: &Asker,
    ) -> Result<Answer, Refusal> {
        let (key, work) = (parsed.key, self.get_after_cancels(cx, parsed));
        let granted = |token, until| Answer {
            token: Some(token),
            until: Some(until),
            ..Answer::about(Status::Granted, key)
        };
        match &work.stage {
            _ if self.is_open(cx, &work) => {
                cx.check_room()?;
                let claim = claim(asker, cx.now + cx.settings.claim_for);
                let work = self.renew(cx, work, &parsed.job);
                let answer = granted(work.token, claim.until);
                let request = Request { claim, job: parsed.without_payload() };
                self.enter(cx, key, work, Stage::Requested(Box::new(request)));
                cx.totals.granted += 1;
                Ok(answer)
            }
            Stage::Requested(request) if is_resend(&request.claim, asker) => {
                Ok(granted(work.token, request.claim.until))
            }
            Stage::Requested(_) => Ok(Answer::new(Status::Waiting)),
            _ => Ok(self.duplicate(cx, key, &work)),
        }
    }

    pub fn queued(
        &mut self,
        cx: &mut Context,
        key: Key,
        token: Option<Token>,
        asker: &Asker,
    ) -> Answer {
        let work = self.get(cx, key);
        let state = self.shown_state(cx, &work);
        let holder = work.claim().filter(|_| state == State::Requested).map(|claim| &claim.caller);
        // A repeat of a call about an earlier job must not queue this one, which is not published yet.
        let finished_at = work.history().retired.as_ref().map(|retired| retired.through);
        let is_old = token.is_some() && token <= finished_at;
        if holder.is_some() && holder == asker.reply_to.as_ref() && !is_old {
            self.enter(cx, key, work, Stage::QueuedByProducer);
            return Answer::about(Status::Ok, key).in_state(State::Queued);
        }
        // A fast consumer can start or finish the job before its producer gets to say this.
        let moved_on_at = match state {
            State::Absent | State::Requested => finished_at,
            _ => Some(work.token),
        };
        if token.is_some() && token <= moved_on_at {
            return Answer::about(Status::Ok, key).in_state(state);
        }
        let message = format!(
            "this caller holds no request for the work, which is {state}; request it first, \
             and say `queued` within the coordinator's --claim-for"
        );
        Answer { key: Some(key), ..Refusal::new(ErrorCode::NotHolder, message).into() }
            .in_state(state)
    }

    /// Ends a request that its holder has not given up.
    pub(super) fn revoke_request(&mut self, cx: &mut Context, key: Key, work: Work, reason: &str) {
        if let Some(claim) = work.claim() {
            cx.notify_revoked(&claim.caller, key, work.token, reason);
        }
        self.enter(cx, key, work, Stage::Gone);
    }
}
