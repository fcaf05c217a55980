//! Picking the job whose turn it is, and saying whether it enters its queue.

use super::{Scheduler, Timer};
use crate::{
    coordinator::{
        rules::{
            context::Context,
            limits::{LaneUse, Policy, opens_for_publish, opens_for_start, window::IDLE_WINDOW},
        },
        store::{KeptJob, Name, Route, Stage, UNPAGED_BYTES, Work},
    },
    protocol::{Key, Span, Time},
};

/// How many of the jobs that have waited here may be on their way straight to one queue.
const MAX_STRAIGHT: u64 = 10_000;

/// How soon to look again at a job that waits for what no change of its own lane or queue will bring.
pub(super) const LOOK_AGAIN: Span = Span(250);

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
    Expire(Key),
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
    /// The limit of this kind holds its next job back until then.
    Kind(Name, Time),
}

/// What comes of giving a lane queue its turn.
pub(super) enum Turn {
    Job(Box<NextJob>),
    /// It is no longer ready, and the next may go.
    Passed,
    /// No job of its queue may go.
    QueueWaits,
}

impl Scheduler {
    /// How a job that is ready to run enters its queue at once. `None` means that it must wait.
    pub fn publish_mode(
        &mut self,
        cx: &Context,
        job: &KeptJob,
        has_run: bool,
    ) -> Option<PublishMode> {
        let Route { lane, queue: name, .. } = &job.route;
        if self.cancelling.contains(lane) || !Policy::of_job(cx, job).is_unlimited() {
            return None;
        }
        let lane_queue = self.lanes.get(lane).and_then(|backlog| backlog.lane_queue(&job.route));
        let is_behind = lane_queue.is_some_and(|lane_queue| lane_queue.waiting.jobs > 0);
        let queue = self.queue(cx, name);
        let mode = if !queue.demand.is_fed() || queue.demand.has_takers {
            // The newest overflow, since the leader reads the oldest back.
            (!has_run && queue.should_overflow(cx, job)).then_some(PublishMode::Straight)?
        } else if is_behind || has_run && stays_kept(cx, job) {
            return None;
        } else if !cx.settings.is_fair(name) {
            PublishMode::Straight
        } else if queue.rotation.has_ready() || !queue.has_room(true, false) {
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
        let has_jobs_elsewhere = self.broker_only > 0 || !cx.store.overflows.is_empty();
        self.limiter.step(cx, |lane| LaneUse {
            has_jobs: self.lanes.contains_key(lane),
            may_have_old_jobs: has_jobs_elsewhere || self.cancelling.contains(lane),
        });
        self.wake_changed_lanes(cx);
        match self.timers.pop_due(cx.now) {
            Some(Timer::Rate(lane)) => self.wake_for_room(cx, &lane),
            Some(Timer::Queue(queue)) => self.measure_or_forget(cx, &queue),
            Some(Timer::Kind(queue)) => {
                self.queues.get_mut(&queue).into_iter().for_each(|it| it.is_kind_limited = false);
                self.wake_queue(&queue);
            }
            Some(Timer::KindWaiters(kind)) => self.offer_kind(cx, &kind),
            Some(Timer::Quota(name)) => self.offer_quota(cx, &name),
            Some(Timer::AskAgain(_)) | None => {}
        }
        self.wake_next_lane(cx);
        // Cancelling a great many jobs must not stop the other lanes.
        self.cancels_next = !self.cancels_next;
        let cancel = self.cancels_next.then(|| self.next_cancelled(cx)).flatten();
        cancel.map(Task::Cancel).or_else(|| self.serve_next_queue(cx))
    }

    /// For a job that would go straight to its queue.
    pub fn has_room_to_keep(&self, cx: &Context, job: &KeptJob) -> bool {
        let queue = self.queues.get(&job.route.queue);
        !is_too_large(cx, job) && queue.is_none_or(|queue| !queue.is_overflowing(cx.free_bytes()))
    }

    /// The oldest job that should leave the store for this queue. One large batch could fill the
    /// store before [`next_task`](Scheduler::next_task) has a turn.
    pub fn next_overflow(&mut self, cx: &mut Context, name: &Name) -> Option<Task> {
        let queue = self.queues.get(name).filter(|queue| queue.is_overflowing(cx.free_bytes()))?;
        queue.rotation.first_unlimited(name)?;
        self.serve_queue(cx, name.clone())
    }

    fn serve_next_queue(&mut self, cx: &mut Context) -> Option<Task> {
        let name = self.to_serve.pop_front()?;
        self.queues.get_mut(&name)?.is_listed = false;
        self.serve_queue(cx, name)
    }

    /// Gives one lane its turn.
    fn serve_queue(&mut self, cx: &mut Context, name: Name) -> Option<Task> {
        let queue =
            self.queues.get(&name).filter(|it| !it.demand.has_takers && it.demand.is_fed())?;
        let is_fair = cx.settings.is_fair(&name);
        // Unlimited jobs then bypass the window, so they go before lanes that wait for room in it.
        let goes_straight = !is_fair || queue.is_overflowing(cx.free_bytes());
        let unlimited = goes_straight.then(|| queue.rotation.first_unlimited(&name)).flatten();
        let route = unlimited.or_else(|| queue.rotation.first_ready(&name))?;
        let next = match self.try_route(cx, route, false) {
            Turn::Job(next) => next,
            Turn::Passed => {
                self.wake_queue(&name);
                return None;
            }
            Turn::QueueWaits => return None,
        };
        if let Some(ending) = self.ending_of(cx, &next) {
            return Some(ending);
        }

        let (queue, is_limited) = (self.queues.get_mut(&name)?, !next.policy.is_unlimited());
        let mode = if goes_straight && !is_limited && !(next.is_retry && stays_kept(cx, &next.job))
        {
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
        if mode == PublishMode::Dispatched && !cx.has_room_to_dispatch(queue.jobs.dispatched.bytes)
        {
            return None;
        }
        let all_say_start = queue.reports.all_say_start();
        if !self.try_quotas(cx, &next.job, false) {
            self.wake_queue(&name);
            return None;
        }
        // Where consumers say `start`, that is what uses the lane's room.
        if is_limited && !all_say_start {
            self.note_served(cx.now, &next.job.route, &next.policy);
        }
        self.take_turn(cx, &next);
        Some(Task::Publish(next, mode))
    }

    /// What ends a job whose turn has come, before anything is charged for it.
    pub fn ending_of(
        &self,
        cx: &Context,
        NextJob { key, work, job, .. }: &NextJob,
    ) -> Option<Task> {
        let is_cancelled = self.is_cancelled(cx, &job.route.lane, work.accepted());
        is_cancelled
            .then_some(Task::Cancel(*key))
            .or(job.has_expired(cx.now).then_some(Task::Expire(*key)))
    }

    /// Looks for a job that its lane and its kind let go now. With `starts_now` it is for a taker, and no
    /// `start` will follow.
    pub(super) fn try_route(&mut self, cx: &Context, route: Route, starts_now: bool) -> Turn {
        let next = self.next_job(cx, &route, starts_now).and_then(|next| {
            let is_shared = !next.policy.is_unlimited() && !next.policy.is_ordered();
            let until = is_shared.then(|| self.must_yield(cx, &route, &next.policy)).flatten();
            until.map_or(Ok(next), |until| Err(Obstacle::Lane(until)))
        });
        let Some(queue) = self.queues.get_mut(&route.queue) else { return Turn::QueueWaits };
        // A queue of the user's own can have jobs of any kinds.
        let is_one_kind = cx.settings.namespace.kind_of(&route.queue).is_some();
        queue.is_kind_limited = is_one_kind && matches!(next, Err(Obstacle::Kind(..)));
        let obstacle = match next {
            Ok(next) => return Turn::Job(next),
            Err(Obstacle::Kind(_, until)) if is_one_kind => {
                self.timers.set_by(Timer::Kind(route.queue.clone()), until);
                self.note_passed(cx, &route);
                return Turn::QueueWaits;
            }
            Err(obstacle) => obstacle,
        };
        if let Some(lane_queue) =
            self.lanes.get_mut(&route.lane).and_then(|it| it.lane_queue_mut(&route))
        {
            queue.rotation.set_ready(&route.lane, lane_queue, false);
            if let Obstacle::Lane(_) = obstacle {
                queue.rotation.change_group(&route.quotas, |group| {
                    group.note_limited(&route.lane, lane_queue)
                });
            }
        }
        self.stop_waiting_if_idle(cx, &route);
        match obstacle {
            Obstacle::Kind(kind, until) => {
                self.note_passed(cx, &route);
                self.wait_for_kind(route, kind, until);
            }
            Obstacle::Lane(until) => {
                self.note_quota_turn(cx, &route);
                self.note_blocked(&route);
                self.timers.set_by(Timer::Rate(route.lane), until);
            }
            Obstacle::Own if Policy::of_lane(cx, &route.lane).is_ordered() => {}
            Obstacle::Own => self.note_passed(cx, &route),
        }
        Turn::Passed
    }

    /// Moves the job's lane queue to the back of its queue's turns, and charges the lane for a publish.
    pub(super) fn take_turn(&mut self, cx: &mut Context, next: &NextJob) {
        let (route @ Route { lane, queue, .. }, policy) = (&next.job.route, &next.policy);
        let is_within_share = self.is_within_storage_share(cx, lane);
        let lane_queue = self.lanes.get_mut(lane).and_then(|backlog| backlog.lane_queue_mut(route));
        let Some((lane_queue, queue)) = lane_queue.zip(self.queues.get_mut(queue)) else { return };
        queue.rotation.set_ready(lane, lane_queue, false);
        lane_queue.virtual_time =
            queue.rotation.take_turn(lane_queue.virtual_time, policy.weight());
        lane_queue.last_was_retry = next.is_retry;
        if next.is_retry {
            lane_queue.rare_mut().next_retry = next.work.accepted() + 1;
        }
        if is_within_share || next.is_retry {
            queue.requeued = 0;
        }
        if !policy.is_unlimited() {
            self.limiter.charge_publish(cx, lane, policy, next.job.cost);
            // A gate's message has no `start`, and a refund would forget its publish.
            if cx.is_gate(&route.queue) {
                self.limiter.charge_start(cx, lane, policy, next.job.cost);
            }
        }
        if policy.has_shared_limit {
            self.limiter.charge_kind(
                cx,
                &next.job.kind(&cx.settings.namespace),
                next.job.cost,
                false,
            );
            self.take_quota_turn(cx, &next.job, policy.weight());
        }
    }

    fn next_job(
        &self,
        cx: &Context,
        route: &Route,
        starts_now: bool,
    ) -> Result<Box<NextJob>, Obstacle> {
        let policy = Policy::of(cx, route);
        let backlog = self.lanes.get(&route.lane).filter(|_| policy.paused_until.is_none());
        let backlog = backlog.ok_or(Obstacle::Own)?;
        let dispatched = backlog.lane_queue(route).ok_or(Obstacle::Own)?.dispatched;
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
        let is_crowded = cx.is_crowded();
        let nothing =
            || if is_crowded { Obstacle::Lane(cx.now + LOOK_AGAIN) } else { Obstacle::Own };
        let key = match policy.is_ordered() {
            true => backlog.oldest_job(&cx.store.frontier, &route.lane).map(|(_, key)| key),
            false => backlog.first_waiting(&cx.store.frontier, route, is_crowded),
        };
        let (key, work) =
            key.and_then(|key| Some((key, cx.store.work(&key)?))).ok_or_else(nothing)?;
        let (is_retry, mut work) = (!work.is_new(), work.into_owned());
        let job = match std::mem::take(&mut work.stage) {
            Stage::Held(held) if held.until.is_none() && held.job.route == *route => held.job,
            _ => return Err(Obstacle::Own),
        };
        let policy = policy.with_kind_of(cx, &job);
        if policy.paused_until.is_some() {
            return Err(Obstacle::Own);
        } else if is_crowded && !is_retry {
            return Err(nothing());
        }
        let mut opens_at = opens_for_publish(cx, &route.lane, &policy, job.cost);
        if starts_now {
            opens_at = opens_at.max(opens_for_start(cx, &route.lane, &policy, job.cost));
        }
        if opens_at > cx.now {
            return Err(Obstacle::Lane(opens_at));
        }
        match policy.has_shared_limit.then(|| self.kind_opens_at(cx, &job, starts_now)) {
            Some(at) if at > cx.now => {
                let until = if at == Time::NEVER { cx.now + LOOK_AGAIN } else { at };
                Err(Obstacle::Kind((*job.kind(&cx.settings.namespace)).into(), until))
            }
            _ => Ok(Box::new(NextJob { key, work, job, policy, is_retry })),
        }
    }
}

/// A window full of such jobs would fill the store.
pub(super) fn is_too_large(cx: &Context, job: &KeptJob) -> bool {
    super::bytes(job, false) > cx.free_bytes() / IDLE_WINDOW
}

/// For a job that has run. With its history, its key alone weighs more than a small job in a page.
pub(super) fn stays_kept(cx: &Context, job: &KeptJob) -> bool {
    cx.free_bytes() == 0 && (job.text.len() as u64) < UNPAGED_BYTES
}
