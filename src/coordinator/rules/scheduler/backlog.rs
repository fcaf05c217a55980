//! One lane's jobs, as far as the coordinator keeps them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Excluded, Unbounded},
};

use smallvec::SmallVec;

use super::sharing::Sharing;
use crate::{
    coordinator::{
        rules::limits::Policy,
        store::{Frontier, Name, Route},
    },
    protocol::{Key, Time, Token},
};

const FEW_KINDS: usize = 8;

/// There is one for each of a million lanes, so it is small. The jobs themselves are in the store's
/// frontier, which knows their order.
#[derive(Default)]
pub(super) struct Backlog {
    pub tally: Tally,
    /// Sorted by queue. They are apart so that a queue without consumers holds up no other.
    pub lane_queues: SmallVec<[LaneQueue; 1]>,
    activity: Option<Box<Activity>>,
}

/// What a lane needs only while it has more than new jobs that wait in the frontier.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Activity {
    /// The jobs that the frontier does not have, in order of acceptance.
    pub unpaged: BTreeSet<(Token, Key)>,
    /// By queue, and by whether they have run: those that wait and are not among the frontier's new ones.
    pub waiting: BTreeSet<(Name, bool, Position)>,
    /// Each run's queue. A revoked run has none, and stays until it has stopped.
    pub running: BTreeMap<Token, Option<Name>>,
    /// Starts that are waiting for the lane's rate have used it up until then.
    pub booked_until: Time,
    /// Its concurrency or order is not kept, because consumers do not report on its jobs.
    pub is_unreported: bool,
    pub sharing: Sharing,
    /// In a lane of many kinds, every job up to `oldest_through`. Finding the oldest job afresh would
    /// cost a look at each kind.
    oldest: BTreeSet<(Token, Key)>,
    oldest_through: Option<(Token, Key)>,
}

static NO_ACTIVITY: Activity = Activity {
    unpaged: BTreeSet::new(),
    waiting: BTreeSet::new(),
    running: BTreeMap::new(),
    booked_until: Time(0),
    is_unreported: false,
    sharing: Sharing::NONE,
    oldest: BTreeSet::new(),
    oldest_through: None,
};

/// The jobs of one lane that wait for one queue.
pub(super) struct LaneQueue {
    pub queue: Name,
    pub waiting: Tally,
    pub dispatched: u32,
    /// Whether its queue counts its waiting jobs as unlimited. It follows the lane's policy.
    pub is_unlimited: bool,
    /// Whether it is among its queue's ready lanes.
    pub is_ready: bool,
    /// When its next job goes, by its queue's virtual clock.
    pub virtual_time: u64,
    /// Whether its last job to go had run before.
    pub last_was_retry: bool,
    /// Orders a lane's lane queues by when each last used some of the lane's room.
    pub served: u64,
}

/// Highest priority first, then whichever has waited longest since it was accepted or last ran.
pub(super) type Position = (Reverse<i8>, Token, Key);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Tally {
    pub jobs: u64,
    pub bytes: u64,
}

impl Backlog {
    pub fn lane_queue(&self, queue: &str) -> Option<&LaneQueue> {
        self.find(queue).ok().map(|at| &self.lane_queues[at])
    }

    pub fn lane_queue_mut(&mut self, queue: &str) -> Option<&mut LaneQueue> {
        self.find(queue).ok().map(|at| &mut self.lane_queues[at])
    }

    /// `served` and `virtual_time` are for a lane queue that is new.
    pub fn lane_queue_or_insert(
        &mut self,
        queue: &Name,
        served: u64,
        virtual_time: impl FnOnce() -> u64,
    ) -> &mut LaneQueue {
        let at = self.find(queue).unwrap_or_else(|at| {
            let (waiting, dispatched, is_unlimited, is_ready, last_was_retry) = Default::default();
            let (queue, virtual_time) = (queue.clone(), virtual_time());
            let lane_queue = LaneQueue {
                queue,
                waiting,
                dispatched,
                is_unlimited,
                is_ready,
                virtual_time,
                last_was_retry,
                served,
            };
            self.lane_queues.insert(at, lane_queue);
            at
        });
        &mut self.lane_queues[at]
    }

    pub fn remove_lane_queue(&mut self, queue: &str) {
        let Ok(at) = self.find(queue) else { return };
        let lane_queue = self.lane_queues.remove(at);
        if let Some(activity) = &mut self.activity {
            activity.sharing.remove(lane_queue.served, &lane_queue.queue);
        }
    }

    pub fn activity(&self) -> &Activity {
        self.activity.as_deref().unwrap_or(&NO_ACTIVITY)
    }

    pub fn activity_mut(&mut self) -> &mut Activity {
        self.activity.get_or_insert_default()
    }

    /// Frees what it no longer needs, and returns whether that is everything.
    pub fn prune(&mut self) -> bool {
        let is_shared = self.lane_queues.len() > 1;
        self.activity.take_if(|it| {
            (!is_shared || it.sharing == Sharing::NONE)
                && it.oldest.is_empty()
                && it.unpaged.is_empty()
                && it.waiting.is_empty()
                && it.running.is_empty()
                && !it.is_unreported
        });
        self.tally.jobs == 0 && self.activity().running.is_empty()
    }

    /// The lane's jobs in order of acceptance, whatever their stage.
    pub fn jobs_after<'a>(
        &'a self,
        frontier: &'a Frontier,
        lane: &Name,
        after: Option<(Token, Key)>,
    ) -> impl Iterator<Item = (Token, Key)> + use<'a> {
        let unpaged = self.activity().unpaged.range((after.map_or(Unbounded, Excluded), Unbounded));
        let (mut unpaged, mut paged) =
            (unpaged.copied().peekable(), frontier.in_lane(lane, after).peekable());
        std::iter::from_fn(move || {
            let next_paged = paged.peek().copied();
            unpaged.next_if(|job| next_paged.is_none_or(|it| *job < it)).or_else(|| paged.next())
        })
    }

    pub fn oldest_job(&self, frontier: &Frontier, lane: &Name) -> Option<(Token, Key)> {
        self.activity()
            .oldest
            .first()
            .copied()
            .or_else(|| self.jobs_after(frontier, lane, None).next())
    }

    pub fn index_age(&mut self, job: (Token, Key), is_added: bool) {
        if let Some(activity) = self.activity.as_mut().filter(|it| Some(job) <= it.oldest_through) {
            include(&mut activity.oldest, job, is_added);
        }
    }

    /// Looks up as many of the oldest jobs as the lane has kinds, once the last such have gone.
    pub fn renew_oldest(&mut self, frontier: &Frontier, lane: &Name) {
        let kinds = self.lane_queues.len();
        if kinds > FEW_KINDS && self.activity().oldest.is_empty() {
            let oldest = BTreeSet::from_iter(self.jobs_after(frontier, lane, None).take(kinds));
            let activity = self.activity_mut();
            (activity.oldest_through, activity.oldest) = (oldest.last().copied(), oldest);
        }
    }

    /// The waiting job that goes next, unless the lane is ordered. Of one priority, retries and new
    /// jobs go in turn, so that neither can starve the other.
    pub fn first_waiting(&self, frontier: &Frontier, route: &Route) -> Option<Key> {
        let first = |has_run| {
            let start = (route.queue.clone(), has_run, (Reverse(i8::MAX), 0, Key::MIN));
            let (queue, found, position) = self.activity().waiting.range(start..).next()?;
            (*queue == route.queue && *found == has_run).then_some(*position)
        };
        let new = first(false).into_iter().chain(frontier.first_new(route)).min();
        let last_was_retry = self.lane_queue(&route.queue)?.last_was_retry;
        #[cfg(test)]
        let last_was_retry =
            last_was_retry || crate::coordinator::simulator::Planted::RetriesLast.is_in();
        let in_turn = if last_was_retry { [new, first(true)] } else { [first(true), new] };
        in_turn.into_iter().flatten().min_by_key(|(priority, ..)| *priority).map(|(.., key)| key)
    }

    /// Whether the lane's concurrency, order and trials let another job of `queue` run, beside
    /// those that do and `expected` more.
    pub fn has_slot(&self, policy: &Policy, queue: &Name, expected: u64) -> bool {
        let most = if policy.is_ordered() { Some(1) } else { policy.limits.concurrency };
        let running = &self.activity().running;
        let is_trying = |since: Token, only: Option<&Name>| {
            let mut newer = running.range(since..).map(|(_, of)| of.as_ref());
            expected > 0 || newer.any(|of| only.is_none() || of == only)
        };
        most.is_none_or(|most| running.len() as u64 + expected < most.into())
            && !policy.lane_trial.is_some_and(|since| is_trying(since, None))
            && !policy.queue_trial.is_some_and(|since| is_trying(since, Some(queue)))
    }

    fn find(&self, queue: &str) -> Result<usize, usize> {
        self.lane_queues.binary_search_by(|lane_queue| (*lane_queue.queue).cmp(queue))
    }
}

impl Tally {
    pub fn count(&mut self, more: Tally, is_added: bool) {
        count(&mut self.jobs, more.jobs, is_added);
        count(&mut self.bytes, more.bytes, is_added);
    }
}

pub(super) fn count(total: &mut u64, more: u64, is_added: bool) {
    let counted = if is_added { total.checked_add(more) } else { total.checked_sub(more) };
    *total = counted.expect("the scheduler has counted a job out that it never counted in");
}

pub(super) fn include<T: Ord>(set: &mut BTreeSet<T>, item: T, is_added: bool) {
    if is_added {
        set.insert(item);
    } else {
        set.remove(&item);
    }
}
