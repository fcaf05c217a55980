//! Picking the job whose turn it is, and saying whether it enters its queue.

use super::{Scheduler, Timer, job_paused_until};
use crate::{
    coordinator::{
        rules::{
            context::Context,
            limits::{LaneUse, Policy, opens_for_publish, opens_for_start, window::IDLE_WINDOW},
        },
        store::{KeptJob, Route, Stage, Work},
    },
    protocol::{Key, Time},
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
    Publish(Box<NextJob>, PublishMode),
    Cancel(Key),
}

/// A held job that its lane lets go.
pub(crate) struct NextJob {
    pub key: Key,
    /// Without its stage.
    pub work: Work,
    pub job: KeptJob,
    pub(super) policy: Policy,
    is_retry: bool,
}

/// Why a lane queue cannot go now.
enum Obstacle {
    /// Its lane has no room for any lane queue, or for none but another. Look again then.
    Lane(Time),
    /// It is paused or busy by itself, and a change to that will wake it.
    Own,
}

impl Scheduler {
    /// How a job that is ready to run enters its queue at once. `None` means that it must wait.
    pub fn publish_mode(&mut self, cx: &Context, job: &KeptJob) -> Option<PublishMode> {
        let Route { lane, queue: name } = &job.route;
        if self.cancelling.contains(lane) || !Policy::of_job(cx, job).is_unlimited() {
            return None;
        }
        let lane_queue = self.lanes.get(lane).and_then(|backlog| backlog.lane_queue(name));
        let is_behind = lane_queue.is_some_and(|lane_queue| lane_queue.waiting.jobs > 0);
        let queue = self.queue(cx, name);
        let mode = if !queue.demand.is_fed() || queue.demand.has_takers {
            // The newest overflow, since the leader reads the oldest back.
            queue.should_overflow(cx, job).then_some(PublishMode::Straight)?
        } else if is_behind {
            return None;
        } else if !cx.settings.is_fair(name) {
            PublishMode::Straight
        } else if queue.rotation.first_ready().is_some() || !queue.has_room(true, false) {
            return None;
        } else if is_too_large(cx, job) {
            PublishMode::Straight
        } else {
            PublishMode::Dispatched
        };
        queue.requeued = 0;
        Some(mode)
    }

    /// Takes one step of each kind that is due. Call it again until the deadline is in the future.
    pub fn next_task(&mut self, cx: &mut Context) -> Option<Task> {
        self.limiter.step(cx, |lane| LaneUse {
            has_jobs: self.lanes.contains_key(lane),
            may_have_old_jobs: self.broker_only > 0 || self.cancelling.contains(lane),
        });
        self.wake_changed_lanes(cx);
        match self.timers.pop_due(cx.now) {
            Some(Timer::Rate(lane)) => self.wake_for_room(cx, &lane),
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
        if queue.demand.has_takers || !queue.demand.is_fed() {
            return None;
        }
        let is_fair = cx.settings.is_fair(&name);
        // Unlimited jobs then bypass the window, so they go before lanes that wait for room in it.
        let goes_straight = !is_fair || queue.is_overflowing(cx.free_bytes());
        let lane = queue
            .rotation
            .first_unlimited()
            .filter(|_| goes_straight)
            .or(queue.rotation.first_ready())?;
        let route = Route { lane: lane.clone(), queue: name.clone() };
        let Some(next) = self.try_route(cx, route, false) else {
            self.wake_queue(&name);
            return None;
        };
        if self.is_cancelled(cx, &next.job.route.lane, next.work.accepted()) {
            return Some(Task::Cancel(next.key));
        }

        let (queue, is_limited) = (self.queues.get_mut(&name)?, !next.policy.is_unlimited());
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
        // Where consumers say `start`, that is what uses the lane's room.
        if is_limited && !queue.reports.all_say_start() {
            self.note_served(cx.now, &next.job.route, &next.policy);
        }
        self.take_turn(cx, &next);
        Some(Task::Publish(Box::new(next), mode))
    }

    /// The lane queue's next job, if its lane lets that go now. Otherwise the lane queue is no longer ready.
    /// With `starts_now` the job is for a taker, and no `start` will follow.
    pub(super) fn try_route(
        &mut self,
        cx: &Context,
        route: Route,
        starts_now: bool,
    ) -> Option<NextJob> {
        let next = self.next_job(cx, &route, starts_now).and_then(|next| {
            let is_shared = !next.policy.is_unlimited() && !next.policy.is_ordered();
            let until = is_shared.then(|| self.must_yield(cx, &route, &next.policy)).flatten();
            until.map_or(Ok(next), |until| Err(Obstacle::Lane(until)))
        });
        let obstacle = match next {
            Ok(next) => return Some(next),
            Err(obstacle) => obstacle,
        };
        let lane_queue = self.lanes.get_mut(&route.lane)?.lane_queue_mut(&route.queue)?;
        self.queues.get_mut(&route.queue)?.rotation.set_ready(&route.lane, lane_queue, false);
        match obstacle {
            Obstacle::Lane(until) => {
                self.note_blocked(&route);
                self.timers.set_by(Timer::Rate(route.lane), until);
            }
            Obstacle::Own if Policy::of_lane(cx, &route.lane).is_ordered() => {}
            Obstacle::Own => self.note_passed(cx, &route),
        }
        None
    }

    /// Moves the job's lane queue to the back of its queue's turns, and charges the lane for a publish.
    pub(super) fn take_turn(&mut self, cx: &mut Context, next: &NextJob) {
        let (Route { lane, queue }, policy) = (&next.job.route, &next.policy);
        let is_within_share = self.is_within_storage_share(cx, lane);
        let lane_queue = self.lanes.get_mut(lane).and_then(|backlog| backlog.lane_queue_mut(queue));
        let Some((lane_queue, queue)) = lane_queue.zip(self.queues.get_mut(queue)) else { return };
        queue.rotation.set_ready(lane, lane_queue, false);
        lane_queue.virtual_time =
            queue.rotation.take_turn(lane_queue.virtual_time, policy.limits.weight.unwrap_or(1));
        lane_queue.last_was_retry = next.is_retry;
        if is_within_share {
            queue.requeued = 0;
        }
        if !policy.is_unlimited() {
            self.limiter.charge_publish(cx, lane, policy, next.job.cost);
        }
    }

    fn next_job(&self, cx: &Context, route: &Route, starts_now: bool) -> Result<NextJob, Obstacle> {
        let policy = Policy::of(cx, route);
        let backlog = self.lanes.get(&route.lane).filter(|_| policy.paused_until.is_none());
        let backlog = backlog.ok_or(Obstacle::Own)?;
        let dispatched = backlog.lane_queue(&route.queue).ok_or(Obstacle::Own)?.dispatched;
        // A gate's jobs have no `start` to pace them, and would all pass at once when a missing
        // target returns. So only a second's worth may be dispatched.
        let is_ahead = |rate| f64::from(dispatched) >= rate && cx.is_gate(&route.queue);
        if !backlog.has_slot(&policy, &route.queue, dispatched.into()) {
            let lane_has_slot =
                backlog.has_slot(&Policy { queue_trial: None, ..policy }, &route.queue, 0);
            return Err(if lane_has_slot { Obstacle::Own } else { Obstacle::Lane(Time::NEVER) });
        } else if policy.limits.rate.is_some_and(is_ahead) {
            return Err(Obstacle::Own);
        }
        let key = match policy.is_ordered() {
            true => backlog.oldest_job(&cx.store.frontier, &route.lane).map(|(_, key)| key),
            false => backlog.first_waiting(&cx.store.frontier, route),
        };
        let (key, work) =
            key.and_then(|key| Some((key, cx.store.work(&key)?))).ok_or(Obstacle::Own)?;
        let (is_retry, mut work) = (!work.is_new(), work.into_owned());
        let job = match std::mem::take(&mut work.stage) {
            Stage::Held(held) if held.until.is_none() && held.job.route == *route => held.job,
            _ => return Err(Obstacle::Own),
        };
        if job_paused_until(cx, &job).is_some() {
            return Err(Obstacle::Own);
        }
        let mut opens_at = opens_for_publish(cx, &route.lane, &policy, job.cost);
        if starts_now {
            opens_at = opens_at.max(opens_for_start(cx, &route.lane, &policy, job.cost));
        }
        match opens_at > cx.now {
            true => Err(Obstacle::Lane(opens_at)),
            false => Ok(NextJob { key, work, job, policy, is_retry }),
        }
    }
}

/// A window full of such jobs would fill the store.
pub(super) fn is_too_large(cx: &Context, job: &KeptJob) -> bool {
    job.text.len() as u64 > cx.free_bytes() / IDLE_WINDOW
}
