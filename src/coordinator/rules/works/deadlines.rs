//! What happens to a work by itself, and when.

use super::Works;
use crate::{
    coordinator::{
        rules::{
            context::Context,
            io::Depth,
            scheduler::{Policy, PublishMode, Task, Unreported, emptied},
        },
        store::{Held, JobResult, Name, Retired, Shard, Stage, Work},
    },
    protocol::{Key, Span, Time},
};

/// `result` gives a work's ending for this long, however short its `fresh_for`.
const RESULT_FOR: Span = Span::seconds(60);
/// How long callers get to send again what was lost with a fast inbox.
const RESENT_WITHIN: Span = Span::seconds(2);
const LEADER_ACTS_WITHIN: Span = Span::seconds(2);

pub(super) fn remembered_until(cx: &Context, work: &Work) -> Option<Time> {
    match work.stage {
        Stage::Done(_) => Some(work.since + work.fresh_for),
        Stage::Dead(_) => Some(work.since + cx.settings.dead_for),
        _ => None,
    }
}

/// What `stage`, which is the work's, has become with time. Rows are rewritten a little later.
pub(super) fn current_stage(cx: &Context, stage: Stage, work: &Work) -> Stage {
    let has_passed = |span| work.since + span <= cx.now;
    match stage {
        Stage::Done(_) if !has_passed(work.fresh_for) => stage,
        Stage::Done(_) | Stage::NoLongerFresh(_) if has_passed(RESULT_FOR) => Stage::Gone,
        Stage::Done(result) => Stage::NoLongerFresh(result),
        Stage::Dead(_) if has_passed(cx.settings.dead_for) => Stage::Gone,
        _ => stage,
    }
}

/// When something next happens to a work.
pub(super) fn next(cx: &Context, work: &Work) -> Time {
    let history = work.history();
    let tickets_known_until = || match (work.token, &history.retired) {
        (0, _) => Time(0),
        (_, retired) => {
            (work.since + Retired::KNOWN_FOR).max(retired.as_ref().map_or(Time(0), |it| it.until))
        }
    };
    let own = match &work.stage {
        Stage::Gone => tickets_known_until(),
        // With no result to free, it takes no more room than it would as `Gone`.
        Stage::NoLongerFresh(JobResult::None) => {
            rounded(work, RESULT_FOR).max(tickets_known_until())
        }
        Stage::NoLongerFresh(_) => rounded(work, RESULT_FOR),
        Stage::Requested(request) => request.claim.until,
        Stage::Running(run) => run.claim.until,
        Stage::InQueueOnly(queue) if cx.emptied.get(queue).is_some_and(|at| work.since < *at) => {
            work.since
        }
        Stage::QueuedByProducer | Stage::Dispatched(_) | Stage::InQueueOnly(_) => {
            work.since + cx.settings.queued_for
        }
        Stage::Publishing(publishing) if cx.is_gate(&publishing.job.route.queue) => Time::NEVER,
        // An earlier leader's publish will never be confirmed to this one.
        Stage::Publishing(publishing) => match publishing.due {
            None if publishing.serial <= cx.term.inherited => cx.term.since,
            due => due.unwrap_or(Time::NEVER),
        },
        Stage::Held(_) => return work.held_until(),
        Stage::Done(_) => rounded(work, work.fresh_for),
        Stage::Dead(_) => rounded(work, cx.settings.dead_for),
    };
    match (&history.stopping, &work.stage) {
        (None, _) => own,
        (Some(stopping), Stage::Gone) => stopping.until,
        (Some(stopping), _) => own.min(stopping.until),
    }
}

/// The end of a finished work's time, rounded up so that a shard's rows are cleared together.
fn rounded(work: &Work, kept_for: Span) -> Time {
    let step = match kept_for.0 / 1_000 {
        0..10 => 250,
        10..600 => 2_000,
        _ => 10_000,
    };
    Time((work.since + kept_for).0.checked_next_multiple_of(step).unwrap_or(u64::MAX))
}

impl Works {
    pub fn deadline(&self) -> Time {
        self.index.deadline().min(self.scheduler.deadline()).min(self.cx.store.frontier.deadline())
    }

    /// Takes one step of what is due. Returns roughly how many rows it looked at.
    pub fn step(&mut self) -> usize {
        match self.scheduler.next_task(&mut self.cx) {
            Some(Task::Publish(key, mode)) => self.publish_kept(key, self.get(key), mode),
            Some(Task::Cancel(key)) => drop(self.cancel(key)),
            None => {}
        }
        if let Some(key) = self.cx.store.frontier.first_due(self.cx.now) {
            self.on_deadline(key);
        }
        let Some(shard) = self.index.pop_due(self.cx.now) else { return 0 };
        let (due, count) = self.visit(shard);
        due.into_iter().for_each(|key| self.on_deadline(key));
        count
    }

    /// A standby drops the deadlines that the leader has dealt with, or it would have to look at
    /// every shard when it takes over. Returns how many rows it looked at, if it has found work.
    pub fn step_as_standby(&mut self) -> Option<usize> {
        if self.scheduler.wake_next_lane(&self.cx) {
            return Some(10);
        }
        let shard = self.index.pop_due(Time(self.cx.now.0.saturating_sub(LEADER_ACTS_WITHIN.0)))?;
        let (due, count) = self.visit(shard);
        if !due.is_empty() {
            self.index.visit_by(shard, self.cx.now);
        }
        Some(1 + count)
    }

    pub fn on_marker(&mut self, number: u64) {
        self.callers.on_marker(&mut self.cx, number);
        for shard in std::mem::take(&mut self.unheard) {
            self.index.visit_by(shard, self.cx.now);
        }
    }

    pub fn on_measured(&mut self, queue: &Name, depth: Option<Depth>) {
        for shard in self.scheduler.on_measured(&mut self.cx, queue, depth) {
            self.index.visit_by(shard, self.cx.now);
        }
        if self.scheduler.note_if_emptied(&mut self.cx, queue) {
            Shard::all().for_each(|shard| self.index.visit_by(shard, self.cx.now));
        }
        for (key, action) in self.scheduler.review_unreported(&mut self.cx, queue) {
            let mut work = self.get(key);
            match (action, work.job().cloned()) {
                (Unreported::Repeat, Some(job)) => {
                    work.history_mut().spare = true;
                    self.publish(key, work, job, PublishMode::Dispatched);
                }
                (Unreported::Hold, Some(job)) => self.hold(key, work, job, None),
                _ => self.put(key, Work { stage: Stage::InQueueOnly(queue.clone()), ..work }),
            }
        }
    }

    /// Returns the works of a shard whose deadlines have passed, and how many works it holds.
    fn visit(&mut self, shard: Shard) -> (Vec<Key>, usize) {
        let (mut due, mut earliest, mut count) = (Vec::new(), Time::NEVER, 0);
        for (key, work) in self.cx.store.works_in(shard) {
            count += 1;
            match next(&self.cx, &work) {
                deadline if deadline <= self.cx.now => due.push(key),
                deadline => earliest = earliest.min(deadline),
            }
        }
        self.index.visit_by(shard, earliest);
        (due, count)
    }

    fn on_deadline(&mut self, key: Key) {
        let mut work = self.get(key);
        if work.history().stopping.as_ref().is_some_and(|it| it.until <= self.cx.now) {
            work.history_mut().stopping = None;
            return self.put(key, work);
        }
        match work.stage.clone() {
            Stage::Gone | Stage::NoLongerFresh(_) | Stage::Done(_) | Stage::Dead(_) => {
                self.clear(key, work)
            }
            Stage::Requested(request) if self.has_heard(key, request.claim.until) => {
                self.revoke_request(key, work, "claim_for");
            }
            Stage::Running(run) if self.has_heard(key, run.claim.until) => {
                self.overrun(key, work, *run)
            }
            Stage::QueuedByProducer
                if self.has_heard(key, work.since + self.cx.settings.queued_for) =>
            {
                self.abandon(key, work, "nobody started it within --queued-for");
            }
            Stage::Dispatched(_) | Stage::InQueueOnly(_)
                if self.has_left(key, work.queue(), work.since) =>
            {
                let queue = work.queue().cloned().unwrap_or_default();
                self.cx.warn("emptied", emptied(&queue, "their works must be submitted again"));
                self.abandon(key, work, "it left its queue without being started");
            }
            Stage::Publishing(publishing) => {
                work.history_mut().spare = true;
                let mode = if publishing.is_dispatched {
                    PublishMode::Dispatched
                } else {
                    PublishMode::Straight
                };
                self.publish(key, work, publishing.job, mode);
            }
            Stage::Held(held) => self.end_hold(key, work, *held),
            _ => {}
        }
    }

    /// Rewrites or deletes the row of a work that has become absent.
    fn clear(&mut self, key: Key, mut work: Work) {
        let copy_in = work.history().retired.as_ref().and_then(|retired| retired.copy_in.clone());
        let is_stored_as_gone =
            self.cx.store.work(&key).is_some_and(|row| row.stage == Stage::Gone);
        if copy_in.is_some() && is_stored_as_gone {
            if !self.has_left(key, copy_in.as_ref(), work.since) {
                return;
            }
            work.history_mut().retired = None;
        }
        self.put(key, work);
    }

    fn end_hold(&mut self, key: Key, mut work: Work, Held { job, until }: Held) {
        if work.history().retry_until.is_none_or(|until| until > self.cx.now) {
            return self.publish_or_hold(key, work, job);
        }
        // A job that waits only for its turn or a limit is owed its retry. Whoever has paused its
        // lane until `resume` means to keep it too.
        let paused_until = Policy::of_job(&self.cx, &job).paused_until;
        let is_owed = paused_until.is_none() && until <= work.history().retry_until;
        if is_owed || paused_until == Some(Time::NEVER) {
            work.history_mut().retry_until = None;
            return self
                .put(key, Work { stage: Stage::Held(Box::new(Held { job, until })), ..work });
        }
        let last = work.history().attempts.last().and_then(|attempt| attempt.error.as_deref());
        let error = format!("its `retry_for` ran out, after: {}", last.unwrap_or_default());
        self.die(key, work, &job, &error);
    }

    /// A report that was sent in time counts, however long it has waited in the inbox.
    fn has_heard(&mut self, key: Key, until: Time) -> bool {
        let (changed, now) = (self.cx.term.fast_inbox.1, self.cx.now);
        let resent_by = changed + RESENT_WITHIN;
        let may_be_lost = changed <= now && self.get(key).since < changed;
        if may_be_lost && now < resent_by {
            self.index.visit_by(Shard::of(&key), resent_by);
            return false;
        }
        let until = if may_be_lost { until.max(resent_by) } else { until };
        let has_heard = self.callers.has_heard(until);
        self.unheard.extend((!has_heard).then(|| Shard::of(&key)));
        has_heard
    }

    /// Whether a copy that was published by then has left its queue with no `start`.
    fn has_left(&mut self, key: Key, queue: Option<&Name>, published: Time) -> bool {
        let since =
            queue.and_then(|queue| self.scheduler.has_left(&self.cx, queue, key, published));
        since.is_some_and(|since| self.has_heard(key, since))
    }
}
