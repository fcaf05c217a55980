//! Telling a job that has left its queue from one that is deep in it.
//!
//! A queue is first in, first out. So once it is empty, or a job that was published later has
//! started, an earlier job is no longer in it.

use std::collections::BTreeMap;

use crate::{
    coordinator::store::Shard,
    protocol::{Span, Time},
};

/// How long a worker gets to start a job that it has just been handed.
const START_WITHIN: Span = Span::seconds(3);
/// The broker's usual ack timeout, which takes the jobs back however slow their export is.
const BORROWED_FOR: Span = Span::seconds(30 * 60);

/// Each time here is a time of publishing, unless it says otherwise.
#[derive(Default)]
pub(super) struct Progress {
    /// The oldest overdue job of each shard, which is left alone until that one may have gone.
    overdue: BTreeMap<Shard, Time>,
    /// The latest of any job that has started.
    head: Time,
    /// The last measure says that jobs published before this have left the queue.
    passed: Time,
    /// Two measures in a row agree that jobs published before this have left the queue.
    left_before: Time,
    /// When the last measure was asked for.
    measured_at: Time,
    /// Until this moment an export may hold the head of the queue, so its order says nothing.
    borrowed_until: Time,
}

impl Progress {
    /// Whether a job that was published then is known to have left, and if so since when. If not,
    /// [`on_measured`](Progress::on_measured) gives its shard once that may have changed.
    pub fn has_left(&mut self, shard: Shard, published: Time) -> Option<Time> {
        if published < self.left_before {
            return Some(self.measured_at);
        }
        let oldest = self.overdue.entry(shard).or_insert(published);
        *oldest = published.min(*oldest);
        None
    }

    pub fn into_overdue(self) -> impl Iterator<Item = Shard> {
        self.overdue.into_keys()
    }

    pub fn next_measure(&self) -> Time {
        if self.overdue.is_empty() {
            return Time::NEVER;
        }
        (self.measured_at + START_WITHIN).max(self.borrowed_until)
    }

    pub fn borrowed_until(&self) -> Time {
        self.borrowed_until
    }

    /// Returns the shards whose overdue jobs may have left.
    pub fn on_measured(&mut self, ready: u32, asked: Time) -> Vec<Shard> {
        if asked < self.next_measure() {
            return Vec::new();
        }
        let passed = if ready == 0 { asked } else { self.head };
        self.left_before = passed.min(std::mem::replace(&mut self.passed, passed));
        self.measured_at = asked;
        let cleared = self.overdue.extract_if(.., |_, oldest| *oldest < self.left_before);
        cleared.map(|(shard, _)| shard).collect()
    }

    pub fn note_borrowed(&mut self, now: Time) {
        let overdue = std::mem::take(&mut self.overdue);
        *self = Progress { overdue, borrowed_until: now + BORROWED_FOR, ..Progress::default() };
    }

    /// A job has started that was published then, and has had no other copy.
    pub fn note_head(&mut self, published: Time, now: Time) {
        if self.borrowed_until <= now {
            self.head = self.head.max(published);
        }
    }
}
