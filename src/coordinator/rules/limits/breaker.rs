//! The circuit breaker: when a lane's jobs in one queue keep failing, those jobs pause, and then
//! run one at a time until one succeeds. The fault may be that kind of worker's own, so the lane's
//! other queues go on.

use super::{
    Changed, Limiter, OWNER, Timer,
    learning::{FIRST_PAUSE, REMEMBER_FOR},
};
use crate::{
    coordinator::{
        rules::context::Context,
        store::{Breaker, BreakerId, Name, Route, Trial, table},
    },
    protocol::{Event, Key, Span, Time, Token},
};

const FAILURES_TO_OPEN: u32 = 5;
/// Short, because it is also how long a lane can take to notice that an outage is over.
const MAX_PAUSE: Span = Span::seconds(30);

impl Limiter {
    /// The run with this token ended in `done` or a permanent failure, so its destination is up.
    pub fn on_answered(&mut self, cx: &mut Context, route: &Route, token: Token) {
        self.end_lane_trial(cx, &route.lane, token, true);
        let id = (route.lane.clone(), route.queue.clone());
        if cx.store.breakers.get(&id).is_some_and(|breaker| token > breaker.trial.since) {
            self.put_breaker(cx, &id, None);
        }
    }

    pub fn on_failed(&mut self, cx: &mut Context, route: &Route, token: Token, key: Key) {
        self.end_lane_trial(cx, &route.lane, token, false);
        let id = (route.lane.clone(), route.queue.clone());
        let old = cx.store.breakers.get(&id).cloned();
        let Some(mut breaker) = old.or_else(|| cx.has_room_for(0).then(Breaker::default)) else {
            return;
        };
        if route.lane.is_empty() || !cx.settings.breaker || token < breaker.trial.since {
            return;
        }
        if breaker.last_failed.replace(key) != Some(key) {
            breaker.failures = breaker.failures.saturating_add(1);
        }
        if breaker.failures >= FAILURES_TO_OPEN {
            let until = cx.now + FIRST_PAUSE.doubled(breaker.trial.pauses, MAX_PAUSE);
            let pauses = breaker.trial.pauses.saturating_add(1);
            breaker.trial = Trial { since: cx.next_token(), pauses };
            breaker.paused_until = Some(until);
            cx.announce(Event::LanePaused {
                lane: route.lane.to_string(),
                until: Some(until.into()),
                reason: "failing".into(),
                queue: Some(route.queue.to_string()),
            });
        }
        breaker.forget_at = breaker.paused_until.unwrap_or(cx.now) + REMEMBER_FOR;
        self.put_breaker(cx, &id, Some(breaker));
    }

    /// Ends the pauses of all of a lane's breakers. Their trials go on.
    pub(super) fn end_breaker_pauses(&mut self, cx: &mut Context, lane: &Name) {
        let ids: Vec<_> = breakers_of(cx, lane).map(|(id, _)| id.clone()).collect();
        ids.iter().for_each(|id| self.end_breaker_pause(cx, id));
    }

    pub(super) fn expire_breaker(&mut self, cx: &mut Context, id: &BreakerId) {
        match cx.store.breakers.get(id) {
            Some(Breaker { paused_until: Some(_), .. }) => self.end_breaker_pause(cx, id),
            _ => self.put_breaker(cx, id, None),
        }
    }

    pub(super) fn set_breaker_timer(&mut self, cx: &Context, id: &BreakerId) {
        let deadline = cx.store.breakers.get(id).map(|it| it.paused_until.unwrap_or(it.forget_at));
        self.timers.set(Timer::Breaker(id.clone()), deadline.unwrap_or(Time::NEVER));
    }

    fn end_breaker_pause(&mut self, cx: &mut Context, id: &BreakerId) {
        if let Some(breaker) = cx.store.breakers.get(id).filter(|it| it.paused_until.is_some()) {
            self.put_breaker(cx, id, Some(Breaker { paused_until: None, ..breaker.clone() }));
            cx.announce(Event::LaneReopened { lane: id.0.to_string() });
        }
    }

    fn put_breaker(&mut self, cx: &mut Context, id: &BreakerId, breaker: Option<Breaker>) {
        cx.write::<table::Breaker>(OWNER, id.clone(), breaker);
        self.set_breaker_timer(cx, id);
        self.changed.push(Changed::LaneQueue(id.clone()));
    }
}

pub(crate) fn breakers_of<'a>(
    cx: &'a Context,
    lane: &'a Name,
) -> impl Iterator<Item = (&'a BreakerId, &'a Breaker)> {
    let onward = cx.store.breakers.range((lane.clone(), Name::default())..);
    onward.take_while(move |(id, _)| id.0 == *lane)
}
