//! A lane's row, and the calls that set it: `limit`, `pause`, `resume` and `cancel_lane`.

use super::{
    Scheduler, Timer,
    policy::{EVERY_LANE, Policy},
};
use crate::{
    coordinator::{
        rules::context::Context,
        store::{Advisory, Cancellation, Change, Lane, Limits, Name, Pause, Retired, Work},
    },
    protocol::{
        Answer, Event, Key, LimitChange, Refusal, Setting, Span, Time, Token, check_name,
        host_lane, limits,
    },
};

const ADVISORY_FOR: Span = Span::hours(24);
/// A busy lane's advisory limits are renewed this often, and not with every job.
const RENEW_EVERY: Span = Span::hours(1);
/// An empty bucket is kept for this long, to tell whether the next start came on time.
const KEEP_BUCKET_FOR: Span = Span::seconds(1);

impl Scheduler {
    pub fn limit(
        &mut self,
        cx: &mut Context,
        lane: &str,
        change: LimitChange,
        is_advisory: bool,
    ) -> Result<Answer, Refusal> {
        check_limits(&change, lane, is_advisory)?;
        let (mut set, now) = (Limits::default(), cx.now);
        apply(change, &mut set);
        for lane in spellings(cx, lane, set != Limits::default())? {
            self.change_lane(cx, &lane, |row| match is_advisory {
                true => row.advisory = advise(row.advisory, change, now),
                false => apply(change, &mut row.limits),
            });
            self.wake(cx, &lane);
        }
        Ok(Answer::default())
    }

    pub fn pause(
        &mut self,
        cx: &mut Context,
        lane: &str,
        until: Time,
        reason: &str,
    ) -> Result<Answer, Refusal> {
        let lanes = spellings(cx, lane, true)?;
        let until = lanes.iter().map(|lane| self.extend_pause(cx, lane, until, reason)).max();
        Ok(Answer { until: until.flatten().filter(|it| *it != Time::NEVER), ..Answer::default() })
    }

    pub fn resume(&mut self, cx: &mut Context, lane: &str) -> Result<Answer, Refusal> {
        for lane in spellings(cx, lane, false)? {
            self.end_pause(cx, &lane);
            self.close_breakers(cx, &lane);
            self.resume_queues(cx, &lane);
        }
        Ok(resumed(cx))
    }

    /// Answers at once. The jobs are cancelled in the turns that follow, and none starts meanwhile.
    pub fn cancel_lane(&mut self, cx: &mut Context, lane: &str) -> Result<Answer, Refusal> {
        if lane == EVERY_LANE {
            return Err(Refusal::bad("`cancel_lane` takes one lane, and not \"*\"; name one"));
        }
        let mut count = 0;
        for lane in spellings(cx, lane, false)? {
            let jobs = self.lanes.get(&lane).map_or(0, |backlog| backlog.tally.jobs);
            // This is how a full store is emptied, so a lane that has jobs is never refused.
            if jobs == 0 {
                cx.check_reserve()?;
            }
            count += jobs;
            let (through, until) = (cx.next_token(), cx.now + Retired::KNOWN_FOR);
            self.change_lane(cx, &lane, |row| {
                row.cancellation = Some(Cancellation { through, until })
            });
            self.cancelling.insert(lane);
        }
        Ok(Answer { count: Some(count), ..Answer::default() })
    }

    /// Whether the lane has been cancelled since a job was accepted with this number.
    pub fn is_cancelled(&self, cx: &Context, lane: &str, accepted: Token) -> bool {
        let cancellation = cx.store.lanes.get(lane).and_then(|row| row.cancellation);
        cancellation.is_some_and(|cancellation| accepted <= cancellation.through)
    }

    /// A leader that steps down may have finished a lane's cancellation in a turn that is undone.
    pub fn on_restored(&mut self, cx: &Context, work: &Work) {
        let lane = work.job().map(|job| &job.route.lane);
        let lane = lane.filter(|lane| self.is_cancelled(cx, lane, work.accepted()));
        self.cancelling.extend(lane.cloned());
    }

    pub(super) fn next_cancelled(&mut self, cx: &Context) -> Option<Key> {
        let lane = self.cancelling.first()?;
        let oldest = self.lanes.get(lane).and_then(|it| it.oldest_job(&cx.store.frontier, lane));
        let key =
            oldest.filter(|(accepted, _)| self.is_cancelled(cx, lane, *accepted)).map(|it| it.1);
        if key.is_none() {
            self.cancelling.pop_first();
        }
        key
    }

    /// Only `resume` shortens a pause. Returns the end of the lane's own pause.
    pub fn extend_pause(
        &mut self,
        cx: &mut Context,
        lane: &Name,
        until: Time,
        reason: &str,
    ) -> Option<Time> {
        let current = cx.store.lanes.get(lane).and_then(|row| Some(row.pause.as_ref()?.until));
        if until <= current.unwrap_or_default().max(cx.now) {
            return current;
        }
        self.change_lane(cx, lane, |row| row.pause = Some(Pause { until, reason: reason.into() }));
        self.wake(cx, lane);
        cx.announce(Event::LanePaused {
            lane: lane.to_string(),
            until: (until != Time::NEVER).then(|| until.into()),
            reason: reason.into(),
            queue: None,
        });
        Some(until)
    }

    fn end_pause(&mut self, cx: &mut Context, lane: &Name) {
        if self.change_lane(cx, lane, |row| row.pause.take()).is_some() {
            cx.announce(Event::LaneReopened { lane: lane.to_string() });
            self.wake(cx, lane);
        }
    }

    /// Drops from a lane's row whatever has run out.
    pub(super) fn expire_lane(&mut self, cx: &mut Context, lane: &Name) {
        let Some(row) = cx.store.lanes.get(lane) else { return };
        let (now, buckets_expire) = (cx.now, buckets_expire(cx, lane, row));
        if row.pause.as_ref().is_some_and(|pause| pause.until <= now) {
            self.end_pause(cx, lane);
        }
        let has_jobs = self.lanes.contains_key(lane);
        let may_have_old_jobs = self.broker_only > 0 || self.cancelling.contains(lane);
        self.change_lane(cx, lane, |row| {
            if buckets_expire <= now {
                (row.publishes, row.starts) = (None, None);
            }
            row.throttling.take_if(|throttling| throttling.forget_at <= now);
            row.spending.take_if(|spending| spending.until <= now);
            row.advisory.iter_mut().filter(|_| has_jobs).for_each(|advisory| renew(advisory, now));
            row.advisory.take_if(|advisory| advisory.lapses <= now);
            if let Some(old) =
                row.cancellation.take_if(|it| it.until <= now).filter(|_| may_have_old_jobs)
            {
                row.cancellation = Some(Cancellation { until: now + Retired::KNOWN_FOR, ..old });
            }
        });
        self.set_lane_timer(cx, lane);
        self.wake_lane(cx, lane);
    }

    /// The one way to write a lane's row. A lane with nothing to remember has none.
    pub(super) fn change_lane<T>(
        &mut self,
        cx: &mut Context,
        lane: &Name,
        change: impl FnOnce(&mut Lane) -> T,
    ) -> T {
        let mut row = cx.store.lanes.get(lane).cloned().unwrap_or_default();
        let changed = change(&mut row);
        let row = Some(row).filter(|row| *row != Lane::default());
        if cx.store.lanes.get(lane) != row.as_ref() {
            cx.write(Change::Lane(lane.clone(), row.map(Box::new)));
            self.set_lane_timer(cx, lane);
        }
        changed
    }

    pub(super) fn set_lane_timer(&mut self, cx: &Context, lane: &Name) {
        let deadline = cx.store.lanes.get(lane).map_or(Time::NEVER, |row| {
            let ends = [
                row.pause.as_ref().map(|pause| pause.until),
                row.throttling.as_ref().map(|throttling| throttling.forget_at),
                row.spending.map(|spending| spending.until),
                row.advisory.map(|advisory| advisory.lapses),
                row.cancellation.map(|cancellation| cancellation.until),
            ];
            ends.into_iter().flatten().fold(buckets_expire(cx, lane, row), Time::min)
        });
        self.timers.set(Timer::Lane(lane.clone()), deadline);
    }

    pub(super) fn wake(&mut self, cx: &Context, lane: &Name) {
        if &**lane == EVERY_LANE { self.wake_every_lane() } else { self.wake_lane(cx, lane) }
    }
}

/// The answer to `resume`, which names any pause that still holds every job.
pub(super) fn resumed(cx: &Context) -> Answer {
    let message = Policy::of_lane(cx, EVERY_LANE).paused_until.map(|_| match cx.is_draining() {
        true => "a drain still holds every job; finish it, or run `warrener drain --reopen`",
        false => "the pause of `*` still holds every job; resume `*` too",
    });
    Answer { message: message.map(String::from), ..Answer::default() }
}

/// The lanes that a name stands for: itself, and the lane of the host that it spells.
fn spellings(cx: &Context, name: &str, adds_row: bool) -> Result<Vec<Name>, Refusal> {
    check_name("lane", name)?;
    let host = host_lane(name).filter(|host| host != name && host.len() <= limits::NAME_BYTES);
    let lanes: Vec<Name> = [name].into_iter().chain(host.as_deref()).map(Name::from).collect();
    if adds_row && lanes.iter().any(|lane| !cx.store.lanes.contains_key(lane)) {
        // A lane that fills the store is one that an operator needs to stop.
        cx.check_reserve()?;
    }
    Ok(lanes)
}

fn check_limits(change: &LimitChange, lane: &str, is_advisory: bool) -> Result<(), Refusal> {
    let LimitChange { rate, concurrency, weight, burst, budget, budget_for, .. } = *change;
    let is_amount = |amount: f64| amount > 0.0 && amount <= limits::COST;
    let fault = if rate.value().is_some_and(|rate| rate <= 0.0) || concurrency == Setting::Set(0) {
        "a limit is above 0; use null to remove one, or `pause`"
    } else if weight.value().is_some_and(|weight| !(1..=limits::WEIGHT).contains(&weight)) {
        "`weight` is out of range; use 1 to 100"
    } else if burst.value().is_some_and(|burst| !is_amount(burst)) {
        "`burst` is out of range; use a number above 0, up to a trillion"
    } else if budget == Setting::Set(0) || budget_for == Setting::Set(Span::ZERO) {
        "a budget and its time are above 0; use null to remove one"
    } else if is_advisory
        && *change != (LimitChange { rate, concurrency, ..LimitChange::default() })
    {
        "only `rate` and `concurrency` can be `advisory`; set the others in a call of their own"
    } else if is_advisory && lane == EVERY_LANE {
        "an `advisory` limit is for one lane, and not for \"*\"; name one"
    } else {
        return Ok(());
    };
    Err(Refusal::bad(fault))
}

fn apply(change: LimitChange, limits: &mut Limits) {
    change.rate.apply(&mut limits.rate);
    change.concurrency.apply(&mut limits.concurrency);
    change.weight.apply(&mut limits.weight);
    change.burst.apply(&mut limits.burst);
    change.ordered.apply(&mut limits.ordered);
    change.budget.apply(&mut limits.budget);
    change.budget_for.apply(&mut limits.budget_for);
}

/// Advice only tightens, unless it removes a limit.
fn advise(old: Option<Advisory>, change: LimitChange, now: Time) -> Option<Advisory> {
    let (old, mut new) = (old.unwrap_or_default(), old.unwrap_or_default());
    change.rate.apply(&mut new.rate);
    change.concurrency.apply(&mut new.concurrency);
    new.rate = new.rate.map(|rate| rate.min(old.rate.unwrap_or(rate)));
    new.concurrency = new.concurrency.map(|most| most.min(old.concurrency.unwrap_or(most)));
    renew(&mut new, now);
    Some(new).filter(|new| new.rate.is_some() || new.concurrency.is_some())
}

pub(super) fn renew(advisory: &mut Advisory, now: Time) {
    if advisory.lapses < now + ADVISORY_FOR {
        advisory.lapses = now + ADVISORY_FOR + RENEW_EVERY;
    }
}

fn buckets_expire(cx: &Context, lane: &str, row: &Lane) -> Time {
    let rate = Policy::of_lane(cx, lane).rate(None).map(|rate| rate.for_publishes());
    let expires =
        |bucket| rate.map_or(cx.now, |rate| rate.empties_at(bucket) + rate.gap() + KEEP_BUCKET_FOR);
    row.publishes.into_iter().chain(row.starts).map(expires).max().unwrap_or(Time::NEVER)
}
