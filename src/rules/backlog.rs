//! Telling a job that is lost from one that is deep in its queue.
//!
//! A queue is first in, first out. So once it is empty, or a job that was published later has
//! started, an earlier job is no longer in its backlog.

use super::{Errand, Rules, Timer};
use crate::{
    protocol::{Key, Span, Time},
    rows::{Name, Shelf, Work},
};

const CHECK_EVERY: Span = Span::seconds(3);
const FORGET_AFTER: Span = Span::seconds(60);

/// What is known of a queue that has overdue jobs. Each field is a time of publishing.
#[derive(Default)]
pub(super) struct Backlog {
    /// The latest of any job that has started.
    head: Time,
    /// When it was last measured.
    asked: Time,
    /// By the last measure, jobs from before this have left.
    passed: Time,
    /// By the last two, which gives a worker time to start a job that it has just been handed.
    cleared: Time,
}

impl Rules {
    /// For a job that nobody has started within `--queued-for`.
    pub(super) fn check_backlog(&mut self, key: Key, work: Work, queue: &Name) {
        let backlog = self.backlogs.entry(queue.clone()).or_default();
        if work.since < backlog.cleared {
            return self.abandon(key, work, "it left its queue without being started");
        }
        if self.now >= backlog.asked + CHECK_EVERY || self.now < backlog.asked {
            backlog.asked = self.now;
            self.output.errands.push(Errand::Measure(queue.clone()));
            self.timers.set(Timer::Backlog(queue.clone()), self.now + FORGET_AFTER);
        }
        self.timers.hasten(Timer::Shelf(Shelf::of(&key)), self.now + CHECK_EVERY);
    }

    pub(super) fn on_measured(&mut self, queue: &Name, ready: u32) {
        if let Some(backlog) = self.backlogs.get_mut(queue) {
            let passed = if ready == 0 { backlog.asked } else { backlog.head };
            backlog.cleared = passed.min(std::mem::replace(&mut backlog.passed, passed));
        }
    }

    pub(super) fn note_head(&mut self, queue: &Name, started: &Work) {
        // What started may be a spare copy, from anywhere in the queue.
        if let Some(backlog) = self.backlogs.get_mut(queue).filter(|_| !started.past().spare) {
            backlog.head = backlog.head.max(started.since);
        }
    }
}
