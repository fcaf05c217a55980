//! Which inbox calls go to.
//!
//! The leader's fast inbox spares each message a sync of the disk, and goes when that leader does.
//! Calls keep their order, because a client changes over only when nothing can be overtaken:
//!
//! - to the fast inbox, when the `ping` that names it was the last message sent;
//! - back, when a return or another `ping` shows that it has gone. Every open call is then resent.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::RESEND_AFTER;

/// A program that makes few calls is spared the `ping`.
const ANSWERS_BEFORE_PING: u32 = 8;
/// How long calls wait for a `ping` to name the fast inbox.
const HOLD_FOR: Duration = Duration::from_millis(500);
/// After this long with no answer, a `ping` checks that the fast inbox is still the leader's.
const SILENCE: Duration = Duration::from_millis(200);
/// An overloaded leader is silent too. A new one allows 2 s for what was lost to be resent.
const PING_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Routing {
    /// The routing key of the fast inbox, while that is in use.
    fast: Option<Arc<str>>,
    /// Since it was last in use, or last asked for.
    answers: u32,
    ping: Option<Ping>,
    last_ping: Option<Instant>,
}

struct Ping {
    id: u64,
    sent: Instant,
    /// The fast inbox that it checks on. Otherwise it asks for one.
    checks: Option<Arc<str>>,
}

impl Routing {
    /// When a `ping` is next due. `unanswered` is when the oldest unanswered message was sent.
    pub fn ping_at(&self, unanswered: Option<Instant>, now: Instant) -> Option<Instant> {
        let wanted = match self.fast {
            Some(_) => unanswered? + SILENCE,
            None => (self.answers >= ANSWERS_BEFORE_PING).then_some(now)?,
        };
        let pause = if self.ping.is_some() { RESEND_AFTER } else { PING_EVERY };
        Some(self.last_ping.map_or(wanted, |last| wanted.max(last + pause)))
    }

    pub fn note_ping(&mut self, id: u64, now: Instant) {
        self.ping = Some(Ping { id, sent: now, checks: self.fast.clone() });
        (self.answers, self.last_ping) = (0, Some(now));
    }

    /// Until when no other message may be sent.
    pub fn held_until(&self, now: Instant) -> Option<Instant> {
        let ping = self.ping.as_ref().filter(|ping| ping.checks.is_none())?;
        Some(ping.sent + HOLD_FOR).filter(|until| now < *until)
    }

    /// The routing key of the fast inbox, if the next message is to go there.
    pub fn send(&mut self) -> Option<Arc<str>> {
        self.ping.take_if(|ping| ping.checks.is_none());
        self.fast.clone()
    }

    pub fn note_answer(&mut self) {
        self.answers = self.answers.saturating_add(1);
    }

    pub fn is_ping(&self, id: u64) -> bool {
        self.ping.as_ref().is_some_and(|ping| ping.id == id)
    }

    /// Takes the answer to the `ping`. Returns whether open calls must be resent.
    pub fn on_ping(&mut self, named: Option<&str>) -> bool {
        match self.ping.take().map(|ping| ping.checks) {
            Some(Some(old)) => named != Some(&old) && self.on_gone(&old),
            Some(None) => {
                // Once it is in use, a check on it need not wait for its turn.
                self.last_ping = self.last_ping.filter(|_| named.is_none());
                self.fast = named.map(Arc::from);
                false
            }
            None => false,
        }
    }

    /// The inbox with this routing key has gone. Returns whether open calls must be resent.
    pub fn on_gone(&mut self, routing_key: &str) -> bool {
        let was_in_use = self.fast.as_deref() == Some(routing_key);
        if was_in_use {
            *self = Routing::default();
        }
        was_in_use
    }
}
