//! Pauses of one kind of worker: in every lane, or in one.

use super::{Scheduler, Timer, policy::Policy, settings::resumed};
use crate::{
    coordinator::{
        rules::{context::Context, kinds::kind_of_job},
        store::{BreakerId, Change, KeptJob, Name, Route},
    },
    protocol::{Answer, Event, Refusal, Time, check_worker},
};

impl Scheduler {
    /// Only `resume` shortens a pause.
    pub fn pause_kind(
        &mut self,
        cx: &mut Context,
        kind: &str,
        until: Time,
    ) -> Result<Answer, Refusal> {
        check_worker(kind).and(cx.check_reserve())?;
        let until = until.max(kind_paused_until(cx, kind).unwrap_or_default());
        self.put_kind_pause(cx, kind.into(), Some(until));
        Ok(Answer { until: Some(until).filter(|it| *it != Time::NEVER), ..Answer::default() })
    }

    pub fn resume_kind(&mut self, cx: &mut Context, kind: &str) -> Result<Answer, Refusal> {
        check_worker(kind)?;
        self.put_kind_pause(cx, kind.into(), None);
        Ok(resumed(cx))
    }

    /// Pauses a lane's jobs in one queue, until the lane is resumed.
    pub fn pause_queue(&mut self, cx: &mut Context, Route { lane, queue }: &Route, reason: &str) {
        let id = (lane.clone(), queue.clone());
        if !cx.store.queue_pauses.contains_key(&id) {
            cx.write(Change::QueuePause(id, Some(Box::new(reason.into()))));
            self.wake_lane(cx, lane);
            let (lane, queue) = (lane.to_string(), Some(queue.to_string()));
            cx.announce(Event::LanePaused { lane, until: None, reason: reason.into(), queue });
        }
    }

    pub(super) fn resume_queues(&mut self, cx: &mut Context, lane: &Name) {
        let ids = Vec::from_iter(queue_pauses_of(cx, lane).map(|(id, _)| id.clone()));
        if !ids.is_empty() {
            ids.into_iter().for_each(|id| cx.write(Change::QueuePause(id, None)));
            self.wake_lane(cx, lane);
            cx.announce(Event::LaneReopened { lane: lane.to_string() });
        }
    }

    pub(super) fn put_kind_pause(&mut self, cx: &mut Context, kind: Name, until: Option<Time>) {
        cx.write(Change::KindPause(kind.clone(), until.map(Box::new)));
        self.timers.set(Timer::Kind(kind), until.unwrap_or(Time::NEVER));
        self.wake_every_lane();
    }
}

impl Policy {
    /// As [`Policy::of`], which cannot know the kind of a job for a queue of the user's own.
    pub fn of_job(cx: &Context, job: &KeptJob) -> Policy {
        let mut policy = Policy::of(cx, &job.route);
        policy.paused_until = policy.paused_until.max(job_paused_until(cx, job));
        policy
    }
}

/// Each with its reason.
pub(super) fn queue_pauses_of<'a>(
    cx: &'a Context,
    lane: &'a Name,
) -> impl Iterator<Item = (&'a BreakerId, &'a Name)> {
    let onward = cx.store.queue_pauses.range((lane.clone(), Name::default())..);
    onward.take_while(move |(id, _)| id.0 == *lane)
}

/// The end of the pause of a job's kind.
pub(crate) fn job_paused_until(cx: &Context, job: &KeptJob) -> Option<Time> {
    cx.store.kind_pauses.first_key_value()?;
    kind_paused_until(cx, &kind_of_job(&cx.settings.namespace, job))
}

pub(crate) fn kind_paused_until(cx: &Context, kind: &str) -> Option<Time> {
    cx.store.kind_pauses.get(kind).copied().filter(|until| *until > cx.now)
}
