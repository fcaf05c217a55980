//! The scheduler decides which job goes next, to a taker or into a queue, and whether it may start.
//!
//! A lane is a host, a customer, or whatever else a job names. Jobs wait here by lane, so whichever
//! is fairest or most urgent can go next. A queue is kept only as deep as its consumers need. A job
//! is *dispatched* from when it is picked for a queue until it starts.
//!
//! A lane's rate is charged twice: when a job is published, which holds for any consumer, and at
//! `start`, which is exact for consumers that call it.
//!
//! | File | Job |
//! |---|---|
//! | this one | Keeps the indexes in step with the works |
//! | [`dispatch`] | Picks the next job, and publishes it |
//! | [`taking`], [`demand`] | Picks it for a taker instead, and reads a queue back for takers |
//! | [`sharing`] | Shares a limited lane among kinds |
//! | [`admission`] | Takes or refuses a new job, and a `start` |
//! | [`measures`] | Acts on the broker's counts of a queue |
//! | [`settings`] | `limit`, `pause`, `resume` and `cancel_lane` |
//! | [`kind_pauses`] | `pause` and `resume` for a kind of worker |
//! | [`learning`], [`breaker`] | What throttles and failures do to a lane |

mod admission;
mod backlog;
mod breaker;
mod demand;
mod dispatch;
mod kind_pauses;
mod learning;
mod listing;
mod measures;
mod policy;
mod progress;
mod queue;
mod rate;
mod settings;
mod sharing;
mod taking;
mod window;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Bound,
};

pub(super) use admission::{Admission, Start};
use backlog::{Backlog, Tally, count, include};
pub(super) use dispatch::{PublishMode, Task};
pub(super) use kind_pauses::{job_paused_until, kind_paused_until};
pub(super) use measures::{Unreported, emptied};
pub(super) use policy::{EVERY_LANE, Policy};
use queue::{Departure, Queue};
use sharing::Sharing;
pub(super) use taking::Room;

use super::{context::Context, timers::Timers};
use crate::{
    coordinator::store::{BreakerId, Change, KeptJob, Name, NameMap, Route, Shard, Stage, Work},
    protocol::{Key, Time, Token},
};

/// Roughly what a work's row takes beside its job's text and route, unless it is in a page.
const ROW_BYTES: usize = 64;

#[derive(Default)]
pub(super) struct Scheduler {
    /// Only lanes that have jobs. Jobs without a lane share the one with the empty name.
    lanes: NameMap<Backlog>,
    queues: BTreeMap<Name, Queue>,
    /// The queues that may be able to take a job.
    to_serve: VecDeque<Name>,
    /// The queues that may have a job for a waiting `take`.
    for_takers: BTreeSet<Name>,
    /// The last [`Line::served`](backlog::Line::served).
    served: u64,
    /// After a change to every lane, those from here on are still to be woken.
    waking: Option<Bound<Name>>,
    /// The lanes that may still have jobs from before a `cancel_lane`.
    cancelling: BTreeSet<Name>,
    /// Cancelling and publishing take steps in turn.
    cancels_next: bool,
    /// How many jobs only their queues keep. Their lanes are not known here.
    broker_only: u64,
    timers: Timers<Timer>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    /// Something in the lane's row runs out.
    Lane(Name),
    Breaker(BreakerId),
    /// The pause of this kind ends.
    Kind(Name),
    /// The lane's rate allows another job.
    Rate(Name),
    /// The last time at which a consumer was told to ask again about the lane.
    AskAgain(Name),
    /// The queue is to be measured, or forgotten.
    Queue(Name),
}

impl Scheduler {
    /// A standby has read a change to a row that is no work's.
    pub fn follow(&mut self, cx: &Context, change: &Change) {
        match change {
            Change::Lane(lane, row) => {
                self.set_lane_timer(cx, lane);
                let is_cancelled = row.as_ref().is_some_and(|row| row.cancellation.is_some());
                include(&mut self.cancelling, lane.clone(), is_cancelled);
                self.wake(cx, lane);
            }
            Change::Breaker(id, _) => {
                self.set_breaker_timer(cx, id);
                self.wake_lane(cx, &id.0);
            }
            Change::QueuePause((lane, _), _) => self.wake_lane(cx, lane),
            Change::KindPause(kind, until) => {
                self.timers.set(
                    Timer::Kind(kind.clone()),
                    until.as_deref().copied().unwrap_or(Time::NEVER),
                );
                self.wake_every_lane();
            }
            Change::Note(..) => self.wake_every_lane(),
            _ => {}
        }
    }

    /// Forgets all that it has learned of queues. Returns the shards that waited on a measure.
    pub fn restart(&mut self, cx: &Context) -> Vec<Shard> {
        self.for_takers.clear();
        let overdue = self.queues.values_mut().flat_map(|queue| queue.restart(cx.now)).collect();
        Vec::from_iter(self.queues.keys().cloned()).iter().for_each(|name| self.wake_queue(name));
        overdue
    }

    pub fn on_change(&mut self, cx: &Context, key: Key, old: Option<&Work>, new: Option<&Work>) {
        old.inspect(|old| self.index(cx, key, old, false));
        new.inspect(|new| self.index(cx, key, new, true));
        let routes = [old, new].map(|work| Some(&work?.job()?.route));
        let departure = departure(old, new);
        // A job that replaces a dispatched one may be dispatched itself, beside the retired copy.
        let has_departed = old.is_some_and(Work::is_dispatched)
            && (!new.is_some_and(Work::is_dispatched) || matches!(departure, Departure::Retired));
        if let Some(queue) =
            routes[0].filter(|_| has_departed).and_then(|it| self.queues.get_mut(&it.queue))
        {
            queue.note_departure(departure);
        }
        let distinct = if routes[0] == routes[1] { &routes[..1] } else { &routes };
        for route in distinct.iter().flatten() {
            self.refresh_line(cx, route);
            // A new job makes no room for others.
            if routes[0] == Some(route) {
                self.pass_on_room(cx, route);
            }
            self.prune(&route.lane);
            self.queues
                .get_mut(&route.queue)
                .into_iter()
                .for_each(|queue| queue.note_free_bytes(cx.free_bytes()));
            self.wake_queue(&route.queue);
        }
        if let Some(stopping) = old.and_then(|old| old.history().stopping.as_ref()) {
            self.wake_lane(cx, &stopping.lane);
        }
    }

    /// When [`next_task`](Scheduler::next_task) next has something to do.
    pub fn deadline(&self) -> Time {
        let is_idle =
            self.to_serve.is_empty() && self.waking.is_none() && self.cancelling.is_empty();
        if is_idle { self.timers.next() } else { Time(0) }
    }

    /// The jobs that are kept, lane by lane, and each lane's in order of acceptance.
    pub fn jobs_after<'a>(
        &'a self,
        cx: &'a Context,
        after: Option<(Name, Token, Key)>,
    ) -> impl Iterator<Item = (Name, Token, Key)> {
        let (first, accepted, key) = after.unwrap_or((Name::default(), 0, Key::MIN));
        self.lanes.iter_from(Bound::Included(&first)).flat_map(move |(lane, backlog)| {
            let from = (*lane == first).then_some((accepted, key));
            let jobs = backlog.jobs_after(&cx.store.frontier, lane, from);
            jobs.map(|(accepted, key)| (lane.clone(), accepted, key))
        })
    }

    /// Something has changed for every lane. There may be millions, so they are woken in steps.
    pub fn wake_every_lane(&mut self) {
        self.waking = Some(Bound::Unbounded);
    }

    /// Wakes the next of those. Returns whether there was one.
    pub fn wake_next_lane(&mut self, cx: &Context) -> bool {
        let next = self
            .waking
            .take()
            .and_then(|from| self.lanes.iter_from(from.as_ref().map(Name::as_str)).next());
        let Some(lane) = next.map(|(lane, _)| lane.clone()) else { return false };
        self.wake_lane(cx, &lane);
        self.waking = Some(Bound::Excluded(lane));
        true
    }

    fn index(&mut self, cx: &Context, key: Key, work: &Work, is_added: bool) {
        count(&mut self.broker_only, matches!(work.stage, Stage::InQueueOnly(_)).into(), is_added);
        match &work.stage {
            Stage::InQueueOnly(queue) => {
                count(&mut self.queue(cx, queue).jobs.in_queue_only, 1, is_added);
            }
            Stage::Running(run) => {
                let jobs = &mut self.queue(cx, &run.job.route.queue).jobs;
                count(&mut jobs.running, 1, is_added);
                count(&mut jobs.taken, run.mode.is_taken().into(), is_added);
            }
            _ => {}
        }
        if let Some(stopping) = &work.history().stopping {
            let backlog = self.lanes.get_or_default(&stopping.lane);
            set_running(backlog, stopping.token, None, is_added);
        }
        let Some(job) = work.job() else { return };
        let (Route { lane, queue }, is_paged) = (&job.route, work.paged().is_some());
        let tally = Tally { jobs: 1, bytes: bytes(job, is_paged) };
        let backlog = self.lanes.get_or_default(lane);
        backlog.tally.count(tally, is_added);
        if !is_paged {
            include(&mut backlog.activity_mut().unpaged, (work.accepted(), key), is_added);
        }
        let is_waiting = match &work.stage {
            Stage::Running(_) => {
                return set_running(backlog, work.token, Some(queue.clone()), is_added);
            }
            Stage::Held(held) if held.until.is_some() => return,
            stage => matches!(stage, Stage::Held(_)),
        };
        let state = self.queues.entry(queue.clone());
        // A million lines share this one copy of the name.
        let (queue, state) = (&state.key().clone(), state.or_insert_with(|| Queue::new(cx.now)));
        if !is_waiting && !work.is_dispatched() {
            return count(&mut state.jobs.straight, 1, is_added);
        }
        if is_waiting && !(is_paged && work.is_new()) {
            // A retry goes behind other retries, so that one which always fails blocks none.
            let since = if work.is_new() { work.accepted() } else { work.token };
            let position = (queue.clone(), !work.is_new(), (Reverse(job.priority), since, key));
            include(&mut backlog.activity_mut().waiting, position, is_added);
        }

        let line = backlog.line_or_insert(queue, self.served, || {
            state.next_virtual_time(Policy::of_lane(cx, lane).limits.weight.unwrap_or(1))
        });
        if is_waiting {
            line.waiting.count(tally, is_added);
            count(&mut state.jobs.waiting, 1, is_added);
            if line.is_unlimited {
                state.jobs.unlimited.count(tally, is_added);
            }
        } else {
            line.dispatched = if is_added { line.dispatched + 1 } else { line.dispatched - 1 };
            state.jobs.dispatched.count(tally, is_added);
            if let Stage::Dispatched(_) = work.stage {
                include(&mut state.jobs.confirmed, (work.since, key), is_added);
            }
        }
    }

    fn wake_line(&mut self, cx: &Context, lane: &Name, queue: Name) {
        self.refresh_line(cx, &Route { queue: queue.clone(), lane: lane.clone() });
        self.wake_queue(&queue);
    }

    /// A job of this line has moved on, which may leave room for the lane's other lines.
    fn pass_on_room(&mut self, cx: &Context, route: &Route) {
        let lines = self.lanes.get(&route.lane).map_or(&[][..], |backlog| &backlog.lines);
        if lines.iter().any(|line| line.queue != route.queue) {
            self.wake_for_room(cx, &route.lane);
        }
    }

    /// The lane's rate allows another job, or room that it kept for one line is free again.
    fn wake_for_room(&mut self, cx: &Context, lane: &Name) {
        match self.lanes.get(lane).map_or(0, |backlog| backlog.lines.len()) {
            0 | 1 => self.wake_lane(cx, lane),
            _ => self.offer_room(cx, lane),
        }
    }

    /// Has each of the lane's lines looked at again, the one that has waited longest first.
    fn wake_lane(&mut self, cx: &Context, lane: &Name) {
        let lines = self.lanes.get(lane).into_iter().flat_map(|backlog| &backlog.lines);
        let mut lines: Vec<_> = lines.map(|line| (line.served, line.queue.clone())).collect();
        lines.sort_unstable();
        lines.into_iter().for_each(|(_, queue)| self.wake_line(cx, lane, queue));
        self.prune(lane);
    }

    /// Whether a line may really go is found out when its turn comes.
    fn refresh_line(&mut self, cx: &Context, route: &Route) {
        let Some(backlog) = self.lanes.get_mut(&route.lane) else { return };
        let (Some(line), Some(queue)) =
            (backlog.line_mut(&route.queue), self.queues.get_mut(&route.queue))
        else {
            return;
        };
        if line.waiting.jobs == 0 {
            queue.set_ready(&route.lane, line, false);
            if line.dispatched == 0 {
                backlog.remove_line(&route.queue);
                // The one line that is left has no other to wait for.
                if let [last] = &backlog.lines[..] {
                    let queue = last.queue.clone();
                    backlog.activity_mut().sharing = Sharing::NONE;
                    self.wake_line(cx, &route.lane, queue);
                }
            }
            return;
        }
        let is_unlimited = Policy::of(cx, route).is_unlimited();
        if line.is_unlimited != is_unlimited {
            queue.set_ready(&route.lane, line, false);
            line.is_unlimited = is_unlimited;
            queue.jobs.unlimited.count(line.waiting, is_unlimited);
        }
        queue.set_ready(&route.lane, line, true);
    }

    fn wake_queue(&mut self, name: &Name) {
        let Some(queue) = self.queues.get_mut(name) else { return };
        match queue.first_ready().map(drop) {
            Some(()) if queue.demand.has_takers => _ = self.for_takers.insert(name.clone()),
            Some(()) if queue.demand.is_fed() && !std::mem::replace(&mut queue.is_listed, true) => {
                self.to_serve.push_back(name.clone());
            }
            _ => {}
        }
        self.timers.set_by(Timer::Queue(name.clone()), queue.next_measure().min(queue.forget_at()));
    }

    fn prune(&mut self, lane: &Name) {
        if self.lanes.get_mut(lane).is_some_and(Backlog::prune) {
            self.lanes.remove(lane);
        }
    }

    /// Whether the indexes, kept in step change by change, are those that the rows give.
    #[cfg(test)]
    pub fn check(&self, cx: &Context) -> bool {
        use backlog::Activity;
        let mut derived = Scheduler::default();
        for (key, work) in cx.store.works_after(None) {
            derived.on_change(cx, key, None, Some(&work));
        }
        let [kept, derived] = [self, &derived].map(|scheduler| {
            let lanes = scheduler.lanes.iter_from(Bound::Unbounded).map(|(name, it)| {
                let lines = it.lines.iter().map(|it| (&it.queue, it.waiting, it.dispatched));
                let Activity { unpaged, waiting, running, .. } = it.activity();
                (name, it.tally, unpaged, waiting, running, lines.collect::<Vec<_>>())
            });
            let queues = scheduler.queues.iter().filter(|(_, it)| it.jobs != Default::default());
            let queues = queues.map(|(name, Queue { jobs, .. })| {
                (name, jobs.waiting, jobs.taken, jobs.straight, jobs.dispatched, &jobs.confirmed)
            });
            (lanes.collect::<Vec<_>>(), queues.collect::<Vec<_>>(), scheduler.broker_only)
        });
        let lines = self.lanes.iter_from(Bound::Unbounded).flat_map(|(_, backlog)| &backlog.lines);
        let unlimited = lines.filter(|line| line.is_unlimited).map(|line| line.waiting.jobs);
        kept == derived && unlimited.sum::<u64>() == self.waiting_for_turn()
    }
}

fn departure(old: Option<&Work>, new: Option<&Work>) -> Departure {
    let [was, is] = [old, new].map(|work| Some(work?.history().retired.as_ref()?.through));
    match new.map(|new| &new.stage) {
        Some(Stage::InQueueOnly(_)) => Departure::Unreported,
        Some(Stage::Done(_) | Stage::NoLongerFresh(_)) => Departure::Reported,
        _ if is > was => Departure::Retired,
        _ => Departure::Reported,
    }
}

fn set_running(backlog: &mut Backlog, token: Token, queue: Option<Name>, is_added: bool) {
    if is_added {
        backlog.activity_mut().running.insert(token, queue);
    } else {
        backlog.activity_mut().running.remove(&token);
    }
}

fn bytes(job: &KeptJob, is_paged: bool) -> u64 {
    let beside =
        if is_paged { 0 } else { ROW_BYTES + job.route.queue.len() + job.route.lane.len() };
    (job.text.len() + beside) as u64
}
