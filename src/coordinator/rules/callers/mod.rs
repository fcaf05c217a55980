//! Finding out whether callers, which are workers and producers, are alive. A broker event or
//! another caller's call for the same work prompts a probe, and only a probe proves a death.

mod markers;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

pub(super) use markers::Barrier;
use markers::Markers;

use super::{
    context::Context,
    io::{Inquiry, Liveness},
    timers::Timers,
};
use crate::{
    coordinator::store::{Asker, Name, Waiter, WaiterId, WaitingOp, Work},
    protocol::{ErrorCode, Key, Recipient, Refusal, Span, Time, Token, listing},
};

const ROUND_EVERY: Span = Span::seconds(1);
/// With events, a round of probes is only a fallback, so a large fleet takes turns.
const ROUND_CALLERS_WITH_EVENTS: usize = 50;
const UNREACHABLE_FOR: Span = Span::seconds(10);
/// A probe that has had no answer by now never will.
const PROBE_WITHIN: Span = Span::seconds(15);
/// How many of a dead caller's claims end in one step, and so are listed in one event.
pub(super) const REAP_STEP: usize = 100;

#[derive(Default)]
pub(super) struct Callers {
    /// Those that hold a claim, or have a call waiting.
    callers: BTreeMap<Name, Caller>,
    hears_events: bool,
    /// Where the last round of probes stopped.
    round_cursor: Option<Name>,
    /// Those found dead, each with the marker that will follow its last calls.
    dying: BTreeMap<Name, u64>,
    /// Those whose last calls have been heard, and whose claims are still to be ended.
    dead: BTreeSet<Name>,
    markers: Markers,
    /// `None` is the next round.
    probes: Timers<Option<Name>>,
}

#[derive(Default)]
struct Caller {
    claims: BTreeSet<(Key, Token)>,
    waits: BTreeSet<Wait>,
    unreachable_since: Option<Time>,
    found_dead: bool,
    /// No probe has found it alive since [`Callers::doubt`].
    is_doubted: bool,
    probe: Option<Probe>,
    /// Something has come up since the probe in flight was sent.
    probe_again: bool,
    /// Other callers' `start`s for its jobs. Only a probe that is sent after them can refuse them.
    rivals: BTreeSet<WaiterId>,
}

/// A call that waits, and ends with its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wait {
    OnWork(WaiterId),
    /// A `take`, by its position.
    ForJobs(Token),
}

struct Probe {
    sent: Time,
    rivals: BTreeSet<WaiterId>,
}

/// Some of what a dead caller had.
pub(super) struct Holdings {
    pub caller: Name,
    pub waits: Vec<Wait>,
    pub claims: Vec<(Key, Token)>,
    /// It was only unreachable, so it may yet hear that its claims have ended.
    pub may_hear: bool,
}

impl Caller {
    fn is_reachable(&self) -> bool {
        !self.found_dead && self.unreachable_since.is_none()
    }
}

impl Callers {
    pub fn on_change(&mut self, now: Time, key: Key, old: Option<&Work>, new: Option<&Work>) {
        let (was, is) = (holders(old), holders(new));
        for (caller, token) in is.into_iter().flatten().filter(|new| !was.contains(&Some(*new))) {
            self.watch(caller, now).claims.insert((key, token));
        }
        for (caller, token) in was.into_iter().flatten().filter(|old| !is.contains(&Some(*old))) {
            self.unwatch(caller, |caller| caller.claims.remove(&(key, token)));
        }
    }

    /// Keeps only the claims, which follow from the works.
    pub fn restart(&mut self, now: Time) {
        for (name, Caller { claims, .. }) in std::mem::take(self).callers {
            if !claims.is_empty() {
                self.watch(&name, now).claims = claims;
            }
        }
    }

    pub fn claims(&self) -> impl Iterator<Item = (Key, Token)> {
        self.callers.values().flat_map(|caller| &caller.claims).copied()
    }

    pub fn claims_of(&self, name: &Name) -> impl Iterator<Item = (Key, Token)> + use<'_> {
        self.callers.get(name).into_iter().flat_map(|caller| &caller.claims).copied()
    }

    pub fn is_watched(&self, name: &Name) -> bool {
        self.callers.contains_key(name)
    }

    /// False once a probe has failed to reach it.
    pub fn is_reachable(&self, name: &Name) -> bool {
        self.callers.get(name).is_none_or(Caller::is_reachable)
    }

    pub fn add_wait(&mut self, caller: &Name, id: Wait, now: Time) {
        self.watch(caller, now).waits.insert(id);
    }

    pub fn remove_wait(&mut self, caller: &Name, id: Wait) {
        self.unwatch(caller, |caller| caller.waits.remove(&id));
    }

    /// Another caller wants a work that `holder` has claimed.
    pub fn challenge(&mut self, cx: &mut Context, holder: &Name, start: Option<WaiterId>) {
        self.watch(holder, cx.now).rivals.extend(start);
        self.probe(cx, holder);
    }

    pub fn probe(&mut self, cx: &mut Context, name: &Name) {
        let Some(caller) = self.callers.get_mut(name).filter(|caller| !caller.found_dead) else {
            return;
        };
        let in_flight = |probe: &Probe| (probe.sent..probe.sent + PROBE_WITHIN).contains(&cx.now);
        caller.probe_again = caller.probe.as_ref().is_some_and(in_flight);
        if !caller.probe_again {
            let mut rivals = std::mem::take(&mut caller.rivals);
            rivals.extend(caller.probe.take().into_iter().flat_map(|lost| lost.rivals));
            caller.probe = Some(Probe { sent: cx.now, rivals });
            cx.inquire(Inquiry::Probe(name.clone()));
        }
    }

    /// In a split cluster a healthy worker can look dead. So from now on this caller's death counts
    /// against a job only if a probe has reached the caller first.
    pub fn doubt(&mut self, cx: &mut Context, name: &Name) {
        self.callers.get_mut(name).into_iter().for_each(|caller| caller.is_doubted = true);
        self.probe(cx, name);
    }

    pub fn is_doubted(&self, name: &Name) -> bool {
        self.callers.get(name).is_some_and(|caller| caller.is_doubted)
    }

    pub fn probe_everyone(&mut self, cx: &mut Context) {
        let callers: Vec<Name> = self.callers.keys().cloned().collect();
        callers.iter().for_each(|caller| self.probe(cx, caller));
    }

    pub fn set_hears_events(&mut self, cx: &mut Context, hears: bool) {
        // A death just before events began to arrive made none.
        if !std::mem::replace(&mut self.hears_events, hears) && hears {
            self.probe_everyone(cx);
        }
    }

    /// Returns the rival `start`s that must be refused, since the caller is alive.
    pub fn on_probed(
        &mut self,
        cx: &mut Context,
        name: &Name,
        liveness: Liveness,
    ) -> Vec<WaiterId> {
        let Some(caller) = self.callers.get_mut(name).filter(|caller| !caller.found_dead) else {
            return Vec::new();
        };
        let rivals = caller.probe.take().map(|probe| probe.rivals).unwrap_or_default();
        let since = caller.unreachable_since.take().unwrap_or(cx.now).min(cx.now);
        caller.unreachable_since = (liveness == Liveness::Unreachable).then_some(since);
        let pause = match liveness {
            Liveness::Alive => {
                caller.is_doubted = false;
                if caller.probe_again {
                    self.probe(cx, name);
                }
                return rivals.into_iter().collect();
            }
            Liveness::Unknown => ROUND_EVERY,
            // A queue that is being deleted is unreachable for a moment, so look again soon.
            Liveness::Unreachable if cx.now - since < UNREACHABLE_FOR => {
                (cx.now - since).clamp(Span(2), ROUND_EVERY)
            }
            // Its `done` may still be in the inbox, so nothing happens until a marker has followed.
            Liveness::Dead | Liveness::Unreachable => {
                caller.found_dead = true;
                self.dying.insert(name.clone(), self.markers.request());
                return Vec::new();
            }
        };
        caller.rivals.extend(rivals);
        self.probes.set(Some(name.clone()), cx.now + pause);
        Vec::new()
    }

    pub fn on_marker(&mut self, cx: &mut Context, number: u64) {
        self.markers.on_marker(number);
        for (caller, _) in self.dying.extract_if(.., |_, marker| *marker <= number) {
            cx.totals.deaths += 1;
            self.dead.insert(caller);
        }
    }

    pub fn await_inbox_barrier(&mut self, until: Time) -> Barrier {
        self.markers.await_barrier(until)
    }

    pub fn on_alarm(&mut self, now: Time) {
        self.markers.on_alarm(now);
    }

    /// Other deadlines simply come later, but deaths cannot wait.
    pub fn on_clock_set_back(&mut self, now: Time) {
        self.probes.set_by(None, now);
        self.markers.on_clock_set_back();
    }

    pub fn deadline(&self) -> Time {
        if self.dead.is_empty() { self.probes.next().min(self.markers.deadline()) } else { Time(0) }
    }

    /// Sends what is due, and returns the next things to take from a dead caller.
    pub fn next_to_reap(&mut self, cx: &mut Context) -> Option<Holdings> {
        self.markers.send_if_due(cx);
        match self.probes.pop_due(cx.now) {
            Some(Some(caller)) => self.probe(cx, &caller),
            Some(None) => self.probe_round(cx),
            None => {}
        }
        let name = self.dead.first()?;
        let Some(caller) = self.callers.get(name).filter(|caller| caller.found_dead) else {
            self.dead.pop_first();
            return None;
        };
        // Its waits go first, or one of its own claims could pass to it.
        let waits: Vec<_> = caller.waits.iter().take(REAP_STEP).copied().collect();
        let claims = caller.claims.iter().take(REAP_STEP - waits.len()).copied().collect();
        let may_hear = caller.unreachable_since.is_some();
        Some(Holdings { caller: name.clone(), waits, claims, may_hear })
    }

    pub fn count(&self) -> usize {
        self.callers.len()
    }

    pub fn claim_count(&self, name: &Name) -> u64 {
        self.callers.get(name).map_or(0, |caller| caller.claims.len() as u64)
    }

    pub fn hears_events(&self) -> bool {
        self.hears_events
    }

    /// The works that are claimed, or whose revoked runs have yet to stop.
    pub fn claimed(&self) -> impl Iterator<Item = Key> {
        self.callers.values().flat_map(|caller| &caller.claims).map(|&(key, _)| key)
    }

    /// By name.
    pub fn list_after(&self, after: &str) -> impl Iterator<Item = listing::Caller> + use<'_> {
        let callers = self.callers.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        callers.map(|(name, caller)| listing::Caller {
            caller: name.to_string(),
            process: None,
            claims: caller.claims.len() as u64,
            waiting: caller.waits.len() as u64,
            reachable: caller.is_reachable(),
        })
    }

    fn probe_round(&mut self, cx: &mut Context) {
        if self.callers.is_empty() {
            return;
        }
        self.probes.set(None, cx.now + ROUND_EVERY);
        if !self.hears_events || self.callers.len() <= ROUND_CALLERS_WITH_EVENTS {
            return self.probe_everyone(cx);
        }
        let from = self.round_cursor.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
        let onward = self.callers.range::<Name, _>((from, Bound::Unbounded)).chain(&self.callers);
        let round: Vec<Name> =
            onward.take(ROUND_CALLERS_WITH_EVENTS).map(|(name, _)| name.clone()).collect();
        round.iter().for_each(|caller| self.probe(cx, caller));
        self.round_cursor = round.last().cloned();
    }

    fn watch(&mut self, name: &Name, now: Time) -> &mut Caller {
        if self.callers.is_empty() {
            self.probes.set_by(None, now + ROUND_EVERY);
        }
        self.callers.entry(name.clone()).or_default()
    }

    /// Removes a claim or a wait, and with the last of them the caller.
    fn unwatch(&mut self, name: &Name, remove: impl FnOnce(&mut Caller) -> bool) {
        if let Some(caller) = self.callers.get_mut(name)
            && remove(caller)
            && caller.claims.is_empty()
            && caller.waits.is_empty()
        {
            self.callers.remove(name);
        }
    }

    /// Whether it watches just the claims and waits that the rows hold.
    #[cfg(test)]
    pub fn check(&self, cx: &Context) -> bool {
        let mut derived = Callers::default();
        for (key, work) in cx.store.works_after(None) {
            derived.on_change(cx.now, key, None, Some(&work));
        }
        for (id, waiter) in &cx.store.waiters {
            let wait = Wait::OnWork(*id);
            watched_caller(cx, waiter).inspect(|caller| derived.add_wait(caller, wait, cx.now));
        }
        for (position, take) in &cx.store.takes {
            let wait = Wait::ForJobs(*position);
            caller(cx, &take.asker).inspect(|caller| derived.add_wait(caller, wait, cx.now));
        }
        let [kept, derived] = [self, &derived]
            .map(|it| it.callers.iter().map(|(name, it)| (name, &it.claims, &it.waits)));
        kept.eq(derived)
    }
}

/// The asker as a caller: only a reply queue can be probed.
pub(super) fn caller<'a>(cx: &Context, asker: &'a Asker) -> Option<&'a Name> {
    let is_queue = |to: &&Name| cx.settings.namespace.recipient(to) == Some(Recipient::ReplyQueue);
    asker.reply_to.as_ref().filter(is_queue)
}

/// The same, for a call that gives a claim.
pub(super) fn check_caller<'a>(cx: &Context, asker: &'a Asker) -> Result<&'a Name, Refusal> {
    caller(cx, asker).ok_or_else(|| {
        let message = format!(
            "a claim ends with its caller, so declare an exclusive queue named `{}` and give that \
             as reply_to",
            cx.settings.namespace.reply_queue("<random>")
        );
        Refusal::new(ErrorCode::NeedsReplyQueue, message)
    })
}

/// The caller whose death ends this wait. A `submit` needs nothing more from its caller, so it
/// outlives it.
pub(super) fn watched_caller<'a>(cx: &Context, waiter: &'a Waiter) -> Option<&'a Name> {
    caller(cx, &waiter.asker).filter(|_| waiter.op != WaitingOp::Submit)
}

/// The callers to watch for a work: its holder, and a revoked runner that may not have stopped.
fn holders(work: Option<&Work>) -> [Option<(&Name, Token)>; 2] {
    let Some(work) = work else { return [None, None] };
    [
        work.claim().map(|claim| (&claim.caller, work.token)),
        work.history().stopping.as_ref().map(|stopping| (&stopping.caller, stopping.token)),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::coordinator::rules::settings::Settings;

    fn watching() -> (Callers, Context, Name) {
        let mut cx = Context::new(Settings::default());
        cx.now = Time(1_000);
        let (mut callers, name) = (Callers::default(), Name::from("warrener.reply.a"));
        callers.add_wait(&name, Wait::ForJobs(1), cx.now);
        (callers, cx, name)
    }

    #[test]
    fn a_dead_caller_keeps_what_it_has_until_a_later_marker_has_come() {
        let (mut callers, mut cx, name) = watching();
        assert_eq!(callers.await_inbox_barrier(cx.now), Barrier::Pending);
        assert!(callers.next_to_reap(&mut cx).is_none());
        callers.on_probed(&mut cx, &name, Liveness::Dead);
        callers.on_marker(&mut cx, 1);
        assert_eq!(callers.await_inbox_barrier(cx.now), Barrier::Passed);
        assert!(callers.next_to_reap(&mut cx).is_none());
        callers.on_marker(&mut cx, 2);
        assert_eq!(callers.next_to_reap(&mut cx).unwrap().waits, [Wait::ForJobs(1)]);
    }

    #[test]
    fn a_rival_is_refused_only_by_a_probe_that_was_sent_after_it_came() {
        let (mut callers, mut cx, name) = watching();
        callers.probe(&mut cx, &name);
        callers.challenge(&mut cx, &name, Some((Key::MIN, 2)));
        assert_eq!(callers.on_probed(&mut cx, &name, Liveness::Alive), []);
        assert_eq!(callers.on_probed(&mut cx, &name, Liveness::Alive), [(Key::MIN, 2)]);
    }
}
