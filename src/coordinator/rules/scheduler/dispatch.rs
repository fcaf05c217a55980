//! Fairness: picking the next job to publish.

use super::{
    Scheduler, Timer, job_paused_until,
    policy::{Policy, bucket},
    window::IDLE_WINDOW,
};
use crate::{
    coordinator::{
        rules::context::Context,
        store::{KeptJob, Name, Route, Stage},
    },
    protocol::{Key, Time, Token},
};

/// How many of the jobs that have waited here may be on their way straight to one queue.
const MAX_STRAIGHT: u64 = 10_000;

/// How a job enters its queue.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PublishMode {
    /// It counts against its lane and the queue's window until it starts.
    Dispatched,
    /// The coordinator keeps only its key.
    Straight,
}

/// What the scheduler wants done to a work.
pub(crate) enum Task {
    Publish(Key, PublishMode),
    Cancel(Key),
}

struct NextJob {
    key: Key,
    accepted: Token,
    cost: Option<f64>,
}

impl Scheduler {
    /// How a job that is ready to run enters its queue at once. `None` means that it must wait.
    pub fn publish_mode(&mut self, cx: &Context, job: &KeptJob) -> Option<PublishMode> {
        let Route { lane, queue: name } = &job.route;
        let line = self.lanes.get(lane).and_then(|backlog| backlog.line(name));
        let is_behind = line.is_some_and(|line| line.waiting.jobs > 0);
        if is_behind || self.cancelling.contains(lane) || !Policy::of_job(cx, job).is_unlimited() {
            return None;
        }
        let queue = self.queues.get_mut(name);
        let has_lanes = !lane.is_empty() || queue.as_ref().is_some_and(|it| it.jobs.with_lane > 0);
        let is_too_large = job.text.len() as u64 > cx.free_bytes() / IDLE_WINDOW;
        let mode = match queue.as_deref() {
            _ if !has_lanes || !cx.settings.is_fair(name) => PublishMode::Straight,
            Some(queue) if queue.first_ready().is_some() || !queue.has_room(true, false) => {
                return None;
            }
            _ if is_too_large => PublishMode::Straight,
            _ => PublishMode::Dispatched,
        };
        queue.into_iter().for_each(|queue| queue.requeued = 0);
        Some(mode)
    }

    /// Takes one step of each kind that is due. Call it again until the deadline is in the future.
    pub fn next_task(&mut self, cx: &mut Context) -> Option<Task> {
        match self.timers.pop_due(cx.now) {
            Some(Timer::Lane(lane)) => self.expire_lane(cx, &lane),
            Some(Timer::Breaker(id)) => self.expire_breaker(cx, &id),
            Some(Timer::Kind(kind)) => self.put_kind_pause(cx, kind, None),
            Some(Timer::Rate(lane)) => self.wake_lane(cx, &lane),
            Some(Timer::Queue(queue)) => self.measure_or_forget(cx, &queue),
            Some(Timer::AskAgain(_)) | None => {}
        }
        self.wake_next_lane(cx);
        // Cancelling a great many jobs must not stop the other lanes.
        self.cancels_next = !self.cancels_next;
        let cancel = self.cancels_next.then(|| self.next_cancelled(cx)).flatten();
        cancel.map(Task::Cancel).or_else(|| self.serve_next_queue(cx))
    }

    /// Gives one lane its turn in the next queue.
    fn serve_next_queue(&mut self, cx: &mut Context) -> Option<Task> {
        let name = self.to_serve.pop_front()?;
        let queue = self.queues.get_mut(&name)?;
        queue.is_listed = false;
        let is_fair = cx.settings.is_fair(&name);
        // Unlimited jobs then bypass the window, so they go before lanes that wait for room in it.
        let goes_straight = !is_fair || queue.is_overflowing(cx.free_bytes());
        let lane = queue.first_unlimited().filter(|_| goes_straight).or(queue.first_ready())?;
        let route = Route { lane: lane.clone(), queue: name.clone() };
        let policy = Policy::of(cx, &route);
        let next = self.next_job(cx, &route, &policy);
        if let Ok(next) = &next
            && self.is_cancelled(cx, &route.lane, next.accepted)
        {
            return Some(Task::Cancel(next.key));
        }
        let queue = self.queues.get_mut(&name)?;
        let line = self.lanes.get_mut(&route.lane)?.line_mut(&name)?;
        let NextJob { key, cost, .. } = match next {
            Ok(job) => job,
            Err(opens_at) => {
                queue.set_ready(&route.lane, line, false);
                self.timers.set_by(Timer::Rate(route.lane), opens_at);
                self.wake_queue(&name);
                return None;
            }
        };

        let is_limited = !policy.is_unlimited();
        let mode = if goes_straight && !is_limited {
            PublishMode::Straight
        } else {
            PublishMode::Dispatched
        };
        // Until it is confirmed, a job takes several times the room that it had in its page.
        let most = if cx.free_bytes() > 0 { MAX_STRAIGHT } else { IDLE_WINDOW };
        if mode == PublishMode::Straight && queue.jobs.straight >= most {
            return None;
        }
        if mode == PublishMode::Dispatched && !queue.has_room(is_fair, is_limited) {
            queue.window.note_full();
            self.timers.set_by(Timer::Queue(name), queue.next_measure());
            return None;
        }
        queue.set_ready(&route.lane, line, false);
        line.virtual_time = queue.take_turn(line.virtual_time, policy.limits.weight.unwrap_or(1));
        line.served_at = cx.now;
        if self.is_within_storage_share(cx, &route.lane) {
            self.queues.get_mut(&name)?.requeued = 0;
        }
        if is_limited {
            self.charge_publish(cx, &route.lane, &policy, cost);
        }
        Some(Task::Publish(key, mode))
    }

    /// The line's next job, if its lane lets it go now. Otherwise when to look again, which is
    /// never if a change to the lane or its jobs will wake it.
    fn next_job(&self, cx: &Context, route: &Route, policy: &Policy) -> Result<NextJob, Time> {
        let waiting_job = || {
            let backlog = self.lanes.get(&route.lane).filter(|_| policy.paused_until.is_none())?;
            let line = backlog.line(&route.queue)?;
            // A gate's jobs have no `start` to pace them, and would all pass at once when a missing
            // target returns. So only a second's worth may be dispatched.
            let is_ahead = |rate| f64::from(line.dispatched) >= rate && cx.is_gate(&route.queue);
            let has_slot = backlog.has_slot(policy, &route.queue, line.dispatched.into());
            (has_slot && !policy.limits.rate.is_some_and(is_ahead)).then_some(())?;
            let key = match policy.is_ordered() {
                true => backlog.oldest_job(&cx.store.frontier, &route.lane)?.1,
                false => backlog.first_waiting(&cx.store.frontier, route)?,
            };
            let work = cx.store.work(&key)?;
            let Stage::Held(held) = &work.stage else { return None };
            let next = NextJob { key, accepted: work.accepted(), cost: held.job.cost };
            let is_free = held.until.is_none() && job_paused_until(cx, &held.job).is_none();
            (is_free && held.job.route == *route).then_some(next)
        };
        let next = waiting_job().ok_or(Time::NEVER)?;
        let bucket = bucket(cx, &route.lane, |row| row.publishes);
        match policy.rate(next.cost).map(|rate| rate.for_publishes().opens_at(bucket)) {
            Some(opens_at) if opens_at > cx.now => Err(opens_at),
            _ => Ok(next),
        }
    }

    fn charge_publish(
        &mut self,
        cx: &mut Context,
        lane: &Name,
        policy: &Policy,
        cost: Option<f64>,
    ) {
        let (rate, now, bucket) =
            (policy.rate(cost), cx.now, bucket(cx, lane, |row| row.publishes));
        self.change_lane(cx, lane, |row| {
            row.publishes = rate.map(|rate| rate.for_publishes().charge(bucket, now));
            row.advisory.iter_mut().for_each(|advisory| super::settings::renew(advisory, now));
        });
    }
}
