//! Picking jobs for takers, and deciding which jobs come back from their queue for them.

use super::{
    Scheduler, Timer,
    dispatch::{NextJob, Turn},
};
use crate::{
    coordinator::{
        rules::{
            context::Context,
            io::{Effect, ReadBack},
            limits::Policy,
        },
        store::{KeptJob, Name, Route, Work},
    },
    protocol::Time,
};

/// Where a job that has been read back can wait.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Room {
    InStore,
    /// It can neither start nor be kept, so it goes to the queue's tail.
    InQueue,
    /// Nobody needs it yet.
    None,
}

impl Scheduler {
    /// A caller that may take this queue's jobs has `slots` free.
    pub fn note_takers(&mut self, cx: &mut Context, name: &Name, slots: u32) {
        let queue = self.queue(cx, name);
        (queue.demand.has_takers, queue.reports.start) = (true, true);
        if queue.demand.note_takers(slots, cx.now) {
            self.measure_now(cx, name);
        }
        self.wake_queue(name);
    }

    /// No `take` waits on this queue any more.
    pub fn note_no_takers(&mut self, name: &Name) {
        self.queues.get_mut(name).into_iter().for_each(|queue| queue.demand.has_takers = false);
        self.wake_queue(name);
    }

    /// A queue whose takers may have a job.
    pub fn pop_for_takers(&mut self) -> Option<Name> {
        self.for_takers.pop_first()
    }

    pub fn has_jobs_for_takers(&self) -> bool {
        !self.for_takers.is_empty()
    }

    /// Until when a queue's takes must wait for the jobs that were published before they came.
    pub fn reading_back_until(&self, name: &Name, now: Time) -> Option<Time> {
        let queue = self.queues.get(name).filter(|queue| queue.jobs.dispatched.jobs > 0)?;
        queue.demand.reading_back_until(now)
    }

    /// The job whose turn it is, of those that may start now. Nothing is charged for it yet.
    pub fn next_for_takers(&mut self, cx: &mut Context, name: &Name) -> Option<Box<NextJob>> {
        // Or the first lane to be woken would fill every `take` that waits.
        self.wake_next_lane(cx);
        loop {
            let route = self.queues.get(name)?.rotation.first_ready(name)?;
            match self.try_route(cx, route, true) {
                Turn::Job(next) if self.try_quotas(cx, &next.job, true) => return Some(next),
                Turn::Job(_) | Turn::Passed => {}
                Turn::QueueWaits => return None,
            }
        }
    }

    pub fn allows_early(&self, cx: &Context, next: &NextJob) -> bool {
        let queue = self.queues.get(&next.job.route.queue);
        next.policy.is_unlimited() && queue.is_some_and(|it| it.demand.allows_early(cx.now))
    }

    /// Gives the job's lane its turn, and charges the lane's rate.
    pub fn note_taken(&mut self, cx: &mut Context, next: &NextJob) {
        let route = &next.job.route;
        self.take_turn(cx, next);
        self.note_report(route, cx.now, |reports| reports.start = true);
        if next.policy.is_unlimited() {
            return;
        }
        self.queue(cx, &route.queue).demand.note_limited_start(cx.now);
        self.note_served(cx.now, route, &next.policy);
        self.limiter.charge_start(cx, &route.lane, &next.policy, next.job.cost);
        self.charge_shared_limits(cx, &next.job);
    }

    /// Where a job that was read back from its queue should wait. A backlog that has overflowed
    /// comes back only as fast as it is taken.
    pub fn admit_read_back(&mut self, cx: &mut Context, work: &Work, job: &KeptJob) -> Room {
        let Route { lane, queue: name, .. } = &job.route;
        if work.job().is_some() {
            self.refund_publish(cx, work, &job.route);
            return Room::InStore;
        }
        let is_within_share = self.is_within_storage_share(cx, lane);
        let policy = Policy::of_job(cx, job);
        let is_first = || {
            let lane_queue =
                self.lanes.get(lane).and_then(|backlog| backlog.lane_queue(&job.route));
            policy.paused_until.is_none()
                && lane_queue.is_none_or(|lane_queue| lane_queue.waiting.jobs == 0)
        };
        let may_be_kept = policy.is_unlimited() || is_within_share || is_first();
        let queue = self.queue(cx, name);
        if is_within_share && !queue.should_overflow(cx, job) {
            return Room::InStore;
        }
        let has_room = cx.has_room_to_read_back(
            work.has_run(),
            queue.jobs.running == 0 && !queue.rotation.has_ready(),
        );
        // The retries that crowd the store may be behind this job.
        let makes_way = cx.is_crowded() && !work.has_run() && queue.jobs.published_retries > 0;
        if queue.demand.wanted == 0 || !has_room && !makes_way {
            return Room::None;
        } else if has_room && may_be_kept {
            // A job that its lane holds back fills no slot.
            queue.demand.wanted -= u32::from(policy.is_unlimited() || !is_within_share);
            return Room::InStore;
        } else if queue.is_cycling() {
            return Room::None;
        }
        queue.requeued += 1;
        self.timers.set_by(Timer::Queue(name.clone()), self.queues[name].next_measure());
        Room::InQueue
    }

    /// Lets this many more jobs come back from a queue, whether or not anybody takes them.
    pub fn want_from_queue(&mut self, cx: &Context, name: &Name, jobs: u32) {
        let demand = &mut self.queue(cx, name).demand;
        demand.wanted = demand.wanted.max(jobs);
    }

    /// Call this after a measure. Starts or stops the leader's own consumer of the queue.
    pub(super) fn adjust_reader(&mut self, cx: &mut Context, name: &Name) {
        let Some(queue) = self.queues.get_mut(name) else { return };
        let wanted = queue
            .demand
            .wanted_reader(queue.are_consumers_behind(cx.now), cx.settings.is_fair(name));
        // A drain fetches the queue's jobs itself.
        let wanted = wanted.filter(|_| !cx.is_draining());
        if std::mem::replace(&mut queue.demand.reader, wanted) != wanted {
            let order = wanted.map_or(ReadBack::Stop, |prefetch| ReadBack::Start { prefetch });
            cx.emit(Effect::ReadBack(name.clone(), order));
        }
    }

    /// Whether the leader has a consumer of this queue.
    pub fn is_read_back(&self, name: &Name) -> bool {
        self.queues.get(name).is_some_and(|queue| queue.demand.reader.is_some())
    }
}
