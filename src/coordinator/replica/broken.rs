//! What a leader does when one of its invariants fails.
//!
//! The rules and the store assert their cheap invariants, and a failure is a panic. Their memory can
//! then no longer be trusted, so the leader drops it before it writes anything more, and replays
//! the journal. A failure while rows are replayed or undone ends the process.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Action, Leader, Mode, Replica};
use crate::{
    coordinator::rules::{Effect, Envelope, Reply, ReplyBody},
    protocol::Refusal,
};

impl Replica {
    /// Has a leader act. Returns what broke, if anything did.
    pub(super) fn as_leader(
        &mut self,
        act: impl FnOnce(&mut Leader, &mut Vec<Action>),
    ) -> Option<String> {
        let Mode::Leading(leader) = &mut self.mode else { return None };
        let panic = catch_unwind(AssertUnwindSafe(|| act(leader, &mut self.actions))).err()?;
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let what = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default().to_owned();
        self.mode = Mode::empty(&self.settings);
        self.actions.push(Action::Broken(what.clone()));
        Some(what)
    }

    /// A message that has broken an invariant would break each later leader too. So it leaves the
    /// inbox, and its caller gets an answer, which ends its resends.
    pub(super) fn set_aside(
        &mut self,
        tag: Option<u64>,
        envelope: Envelope,
        body: &[u8],
        what: &str,
    ) {
        let reason = format!(
            "this message broke the leader ({what}), so this copy of it was not applied; it is in {}, \
             and is worth a bug report",
            self.settings.namespace.rejected()
        );
        let answer = ReplyBody::Answer(Box::new(Refusal::bad(reason.clone()).into()));
        let reply = envelope.reply_to.map(|to| Reply::new(to, envelope.correlation_id, answer));
        let kept = || Action::Effect(Effect::Reject { call: body.into(), reason });
        self.actions.push(tag.map_or_else(kept, Action::Reject));
        self.actions.extend(reply.map(|reply| Action::Effect(Effect::Reply(reply))));
    }
}
