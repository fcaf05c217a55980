//! How far a drain has come, by the notes that it leaves in the store. Each phase has a note of its
//! own, so that the rules can ask after it cheaply.

use super::context::Context;
use crate::protocol::{
    ErrorCode, Refusal,
    transfer::{Drain, Phase},
};

pub(super) const DRAINING: &str = "drain";
pub(super) const SEALED: &str = "drain.sealed";
pub(super) const MOVING: &str = "drain.moving";
pub(super) const FINISHED: &str = "drain.finished";

impl Context {
    /// Every job is held, as if by a pause.
    pub fn is_draining(&self) -> bool {
        self.store.notes.contains_key(DRAINING)
    }

    /// Flows and schedules stand still, because they go on at a drain's target.
    pub fn is_sealed(&self) -> bool {
        self.store.notes.contains_key(SEALED)
    }
}

pub(super) fn current(cx: &Context) -> Option<Drain> {
    let phases = [(FINISHED, Phase::Finished), (MOVING, Phase::Moving), (SEALED, Phase::Sealed)];
    let reached = phases.into_iter().find(|(note, _)| cx.store.notes.contains_key(*note));
    Some(Drain { to: target(cx)?.0, phase: reached.map_or(Phase::Settling, |it| it.1) })
}

pub(super) fn check_unsealed(cx: &Context) -> Result<(), Refusal> {
    current(cx).filter(|_| cx.is_sealed()).map_or(Ok(()), |drain| Err(closed(cx, &drain)))
}

pub(super) fn check_undrained(cx: &Context) -> Result<(), Refusal> {
    if cx.store.notes.contains_key(FINISHED) { check_unsealed(cx) } else { Ok(()) }
}

/// The code is `full`, because on that code no caller gives up a job.
pub(super) fn closed(cx: &Context, Drain { to, phase }: &Drain) -> Refusal {
    let is = if *phase == Phase::Finished { "has been" } else { "is being" };
    let message = format!("`{}` {is} drained; connect to {to}", cx.settings.namespace);
    Refusal::new(ErrorCode::Full, message)
}

/// The drain's target in words, and that namespace's id.
pub(super) fn target(cx: &Context) -> Option<(String, String)> {
    cx.store.notes.get(DRAINING)?.decode().ok()
}
