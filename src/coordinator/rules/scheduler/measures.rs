//! When to ask the broker how deep a queue is, and what its answer changes.

use super::{
    Scheduler, Timer,
    losses::REVIEW_EVERY,
    queue::{Jobs, Queue, REPORT_WITHIN},
};
use crate::{
    coordinator::{
        rules::{
            context::Context,
            io::{Depth, Inquiry},
            limits::window::{IDLE_WINDOW, PERIOD, SOON},
        },
        store::{Name, Shard},
    },
    protocol::{Span, Time},
};

/// A measure that has had no answer by now never will.
const MEASURE_WITHIN: Span = Span::seconds(20);
/// How long an empty queue's window, and what its consumers say, are remembered.
const REMEMBER_FOR: Span = Span::hours(1);

impl Scheduler {
    /// Returns the shards whose overdue jobs may have left the queue.
    pub fn on_measured(
        &mut self,
        cx: &mut Context,
        name: &Name,
        depth: Option<Depth>,
    ) -> Vec<Shard> {
        let shards = self.queues.get_mut(name).map(|queue| queue.end_measure(depth, cx.now));
        self.adjust_reader(cx, name);
        self.wake_queue(name);
        shards.unwrap_or_default()
    }

    /// A queue's consumers, if they have been counted since then.
    pub fn consumers(&self, name: &Name, since: Time) -> Option<u32> {
        let gauge = &self.queues.get(name)?.gauge;
        gauge.depth().filter(|_| gauge.measured_at() >= since).map(|depth| depth.consumers)
    }

    pub fn measure_now(&mut self, cx: &mut Context, name: &Name) {
        let queue = self.queue(cx, name);
        if queue.gauge.asked_at().is_none() {
            queue.gauge.begin_measure(queue.confirmed(), cx.now);
            cx.inquire(Inquiry::Measure(name.clone()));
        }
        self.wake_queue(name);
    }

    /// Measures would otherwise wait for the clock to catch up.
    pub fn on_clock_set_back(&mut self, now: Time) {
        for (name, queue) in &mut self.queues {
            queue.gauge.on_clock_set_back(now);
            queue.review.at = queue.review.at.min(now);
            self.timers.set_by(Timer::Queue(name.clone()), now);
        }
    }

    pub(super) fn measure_or_forget(&mut self, cx: &mut Context, name: &Name) {
        let Some(queue) = self.queues.get_mut(name) else { return };
        if queue.forget_at() <= cx.now {
            return drop(self.queues.remove(name));
        }
        if queue.next_measure() <= cx.now {
            queue.gauge.begin_measure(queue.confirmed(), cx.now);
            if cx.is_gate(name) {
                // Its dispatched jobs wait in the coordinator, so the broker has nothing to add.
                let ready = queue.jobs.dispatched.jobs.try_into().unwrap_or(u32::MAX);
                return drop(self.on_measured(cx, name, Some(Depth { ready, consumers: 0 })));
            }
            cx.inquire(Inquiry::Measure(name.clone()));
        }
        self.timers.set(Timer::Queue(name.clone()), queue.next_measure().min(queue.forget_at()));
    }

    pub(super) fn queue(&mut self, cx: &Context, name: &Name) -> &mut Queue {
        self.queues.entry(name.clone()).or_insert_with(|| Queue::new(cx.now))
    }
}

impl Queue {
    /// Returns the shards whose overdue jobs may have left.
    fn end_measure(&mut self, depth: Option<Depth>, now: Time) -> Vec<Shard> {
        let Some(asked) = self.gauge.end_measure(depth, self.confirmed(), now) else {
            return Vec::new();
        };
        self.review.is_urgent = false;
        self.demand.on_measured(depth, self.jobs.taken > 0, now);
        let Some(depth) = depth else {
            self.window.note_unmeasured();
            return Vec::new();
        };
        self.window.adjust(depth, self.gauge.consumed(), now);
        if depth.consumers == 0 {
            self.requeued = 0;
        }
        self.progress.on_measured(depth.ready, asked)
    }

    pub fn next_measure(&self) -> Time {
        if let Some(asked) = self.gauge.asked_at() {
            return asked + MEASURE_WITHIN;
        }
        let measured_at = self.gauge.measured_at();
        let is_filling = self.jobs.waiting > 0 && 2 * self.estimate() >= self.window.size(false);
        let for_window = (self.window.was_full() || is_filling || self.requeued > 0)
            .then(|| measured_at + self.window.measure_interval());
        let review_every = if self.window.has_consumers() { REVIEW_EVERY } else { REPORT_WITHIN };
        let for_reports = (self.jobs.confirmed.first())
            .map(|(oldest, _)| (*oldest + REPORT_WITHIN).max(self.review.at + review_every));
        let for_progress =
            self.progress.next_measure().max(measured_at + self.window.measure_interval());
        let for_store = self.review.is_urgent.then(|| measured_at + SOON);
        // A large window must not outlast the consumers that it was for.
        let for_size = (self.window.size(false) > IDLE_WINDOW).then(|| measured_at + PERIOD);
        let for_loss = (self.jobs.in_queue_only > 0 && self.reports.all_say_start())
            .then(|| measured_at + REPORT_WITHIN);
        // `status` names a queue that has jobs and no consumer.
        let has_any = self.jobs.waiting + self.jobs.in_queue_only + self.jobs.dispatched.jobs > 0;
        let is_measured = self.gauge.depth().is_some() || self.gauge.has_failed();
        let for_status = (has_any && !self.window.has_consumers())
            .then(|| measured_at + if is_measured { REPORT_WITHIN } else { SOON });
        let has_jobs = self.jobs.waiting + self.jobs.dispatched.jobs > 0;
        let for_takers = self.demand.measure_interval(has_jobs).map(|span| measured_at + span);
        [
            for_window.filter(|_| self.demand.is_fed()),
            for_reports,
            for_store,
            for_size,
            for_loss,
            for_status,
            for_takers,
        ]
        .into_iter()
        .flatten()
        .fold(for_progress, Time::min)
    }

    /// When nothing about it needs to be kept any more.
    pub fn forget_at(&self) -> Time {
        if self.jobs != Jobs::default() || self.next_measure() != Time::NEVER {
            return Time::NEVER;
        }
        (self.gauge.measured_at().max(self.reports.last_at) + REMEMBER_FOR)
            .max(self.progress.borrowed_until())
    }
}
