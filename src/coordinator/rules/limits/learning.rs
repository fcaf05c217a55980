//! What a lane makes of being throttled.
//!
//! It pauses, and then goes on trial: it runs one job at a time until one succeeds. Its rate then
//! grows quickly until the next throttle. From there on it is cut sharply at each throttle, and
//! raised gently by each success.

use super::{Changed, Limiter, policy::Policy};
use crate::{
    coordinator::{
        rules::context::Context,
        store::{Lane, Learned, Name, Throttling, Trial},
    },
    protocol::{Span, Time, Token},
};

pub(super) const FIRST_PAUSE: Span = Span::seconds(1);
/// The longest that a lane pauses for a throttle that names no time.
const MAX_PAUSE: Span = Span::seconds(300);
/// Throttles and failures are forgotten once they have held nothing back for this long.
pub(super) const REMEMBER_FOR: Span = Span::seconds(60);

const FIRST_RATE: f64 = 4.0;
const MIN_RATE: f64 = 1.0 / 60.0;
/// Added by each success, which at any rate doubles it in about a second.
const QUICK_RAISE: f64 = 0.7;
/// Likewise, about 2 % a second.
const GENTLE_RAISE: f64 = 0.02;
/// This far past the rate that was last throttled, the host has evidently changed.
const RECOVERED: f64 = 1.5;
const CUT: f64 = 0.75;
/// A rate that was growing quickly has overshot by more.
const DEEP_CUT: f64 = 0.6;

impl Learned {
    fn is_exploring(&self) -> bool {
        self.rate > self.ceiling * RECOVERED
    }

    fn cut(self, on_trial: bool) -> Learned {
        let factor = if on_trial || self.is_exploring() { DEEP_CUT } else { CUT };
        Learned { rate: (self.rate * factor).max(MIN_RATE), ceiling: self.rate, binding: false }
    }

    fn raise(&mut self, configured: Option<f64>) {
        let step = if self.is_exploring() { QUICK_RAISE } else { GENTLE_RAISE };
        self.rate = (self.rate + step * self.rate.min(1.0)).min(configured.unwrap_or(f64::MAX));
    }
}

impl Limiter {
    /// The run with this token was throttled. Returns when the lane reopens by itself.
    pub fn on_throttled(
        &mut self,
        cx: &mut Context,
        lane: &Name,
        token: Token,
        asked: Option<Span>,
    ) -> Time {
        let old = cx.store.lanes.get(lane).and_then(|row| row.throttling.clone());
        let mut throttling = old.unwrap_or_default();
        let Trial { since, pauses } = throttling.trial;
        // Jobs that were running together are throttled together, which counts once.
        if token > since {
            if cx.settings.learning {
                let configured = Policy::of_lane(cx, lane).limits.rate;
                let rate = FIRST_RATE.min(configured.unwrap_or(f64::MAX));
                let first = Learned { rate, ceiling: 0.0, binding: false };
                throttling.learned =
                    Some(throttling.learned.map_or(first, |it| it.cut(pauses > 0)));
            }
            throttling.trial = Trial { since: cx.next_token(), pauses: pauses.saturating_add(1) };
        }
        let earlier = throttling.trial.pauses.saturating_sub(1);
        let until = cx.now + throttle_pause(cx, asked, earlier);
        let end = self.extend_pause(cx, lane, until, "throttled");
        let end = end.filter(|end| *end != Time::NEVER).unwrap_or(until).max(until);
        remember(&mut throttling, end);
        self.change_lane(cx, lane, |row| row.throttling = Some(throttling));
        self.changed.push(Changed::Lane(lane.clone()));
        end
    }

    /// The run with this token was not throttled, which ends a trial.
    pub(super) fn end_lane_trial(
        &mut self,
        cx: &mut Context,
        lane: &Name,
        token: Token,
        succeeded: bool,
    ) {
        let throttling = cx.store.lanes.get(lane).and_then(|row| row.throttling.as_deref());
        let Some(Throttling { trial, mut learned, forget_at }) =
            throttling.filter(|it| token > it.trial.since).cloned()
        else {
            return;
        };
        if let Some(learned) = learned.as_mut().filter(|learned| succeeded && learned.binding) {
            learned.raise(Policy::of_lane(cx, lane).limits.rate);
        }
        // A rate that has only been raised is seen as the next job goes.
        self.changed.extend((trial.pauses > 0).then(|| Changed::Lane(lane.clone())));
        let trial = Trial { pauses: 0, ..trial };
        let throttling = learned.map(|_| Box::new(Throttling { trial, learned, forget_at }));
        self.change_lane(cx, lane, |row| row.throttling = throttling);
    }
}

/// How long a throttle pauses for, after `earlier` others in a row.
pub(crate) fn throttle_pause(cx: &Context, asked: Option<Span>, earlier: u32) -> Span {
    asked.unwrap_or(FIRST_PAUSE.doubled(earlier, MAX_PAUSE)).min(cx.settings.max_pause)
}

/// Notes whether a start came as soon as the lane's rate allowed.
pub(super) fn note_start(row: &mut Lane, is_binding: bool, now: Time) {
    if let Some(throttling) = &mut row.throttling
        && let Some(learned) = &mut throttling.learned
    {
        learned.binding = is_binding;
        if is_binding {
            remember(throttling, now);
        }
    }
}

fn remember(throttling: &mut Throttling, from: Time) {
    let five_starts = throttling.learned.map_or(0, |learned| (5e3 / learned.rate) as u64);
    throttling.forget_at = throttling.forget_at.max(from + REMEMBER_FOR.max(Span(five_starts)));
}
