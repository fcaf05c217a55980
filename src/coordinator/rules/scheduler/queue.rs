//! One queue: whose turn it is to enter it, and whether it has room.
//!
//! Turns follow start-time fair queueing. Each lane has a virtual time that moves on with every
//! job, more slowly the greater its weight, and the lane that is furthest behind goes next.

use std::collections::BTreeSet;

use super::{
    backlog::{Line, Tally, include},
    demand::Demand,
    dispatch::is_too_large,
    progress::Progress,
    window::{IDLE_WINDOW, PERIOD, SOON, Window},
};
use crate::{
    coordinator::{
        rules::{context::Context, io::Depth},
        store::{KeptJob, Name, Shard},
    },
    protocol::{Key, Span, Time},
};

/// The virtual time that one job takes in a lane of weight 1.
const ROUND: u64 = 1 << 16;
/// A dispatched job that nobody has reported on for this long is looked at.
pub(super) const REPORT_WITHIN: Span = Span::seconds(10);
/// Consumers that say `start`, and have run nothing for this long, have no job in hand.
pub(super) const IDLE_AFTER: Span = Span::seconds(30);
/// The leader has read a job back by then, if it was in the queue.
const READ_WITHIN: Span = Span::seconds(3);
/// A limited lane may overdraw the window twice over.
const OVERFULL_TIMES: u64 = 4;
const REVIEW_EVERY: Span = Span::seconds(1);
/// A measure that has had no answer by now never will.
const MEASURE_WITHIN: Span = Span::seconds(20);
/// How long an empty queue's window, and what its consumers say, are remembered.
const REMEMBER_FOR: Span = Span::hours(1);

pub(super) struct Queue {
    /// The lanes that may have a job to go, by virtual time.
    ready_lanes: BTreeSet<(u64, Name)>,
    /// Those of them that are unlimited.
    ready_unlimited: BTreeSet<(u64, Name)>,
    /// The virtual time of the last job to go.
    clock: u64,
    /// It is in the scheduler's list of queues to serve.
    pub is_listed: bool,
    pub jobs: Jobs,
    /// Dispatched jobs that have since started or ended.
    departed: u64,
    /// Dispatched jobs that the last measure did not find: consumers have them, or they are lost.
    not_in_queue: u64,
    /// Copies of jobs that were cancelled or replaced, which may still be in the queue.
    retired: u64,
    /// Its dispatched jobs take room that the store needs.
    is_crowding: bool,
    reported_at: Time,
    /// The measure that is under way: when it was asked for, and how many jobs were confirmed.
    measuring: Option<(Time, u64)>,
    measured_at: Time,
    reviewed_at: Time,
    /// By the last measure, unless that failed.
    depth: Option<Depth>,
    cannot_be_measured: bool,
    /// A measure has counted a consumer. Until then, a job that leaves may have been purged.
    pub has_had_consumer: bool,
    pub demand: Demand,
    pub window: Window,
    pub progress: Progress,
    pub reports: Reports,
    /// Jobs sent back to its tail since any other job moved.
    pub requeued: u64,
}

/// Derived from the rows.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Jobs {
    pub waiting: u64,
    /// Those of the waiting whose lanes are unlimited.
    pub unlimited: Tally,
    /// Those that go straight to the queue, and are not confirmed yet.
    pub straight: u64,
    /// Those of which the coordinator keeps only the key.
    pub in_queue_only: u64,
    pub running: u64,
    /// Those of the running that came from `take`.
    pub taken: u64,
    /// Dispatched jobs, whether their publishes are confirmed or not.
    pub dispatched: Tally,
    /// The confirmed ones, oldest first.
    pub confirmed: BTreeSet<(Time, Key)>,
}

pub(super) enum Departure {
    /// A consumer has said `start` or `done`.
    Reported,
    /// It is left to the broker.
    Unreported,
    /// It was cancelled or replaced.
    Retired,
}

/// What its consumers have been heard to say.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Reports {
    pub start: bool,
    pub done_without_start: bool,
}

impl Reports {
    pub fn all_say_start(self) -> bool {
        self.start && !self.done_without_start
    }
}

impl Queue {
    pub fn new(now: Time) -> Queue {
        Queue {
            ready_lanes: BTreeSet::new(),
            ready_unlimited: BTreeSet::new(),
            clock: 0,
            is_listed: false,
            jobs: Jobs::default(),
            departed: 0,
            not_in_queue: 0,
            retired: 0,
            is_crowding: false,
            reported_at: now,
            measuring: None,
            measured_at: now,
            reviewed_at: now,
            depth: None,
            cannot_be_measured: false,
            has_had_consumer: false,
            demand: Demand::default(),
            window: Window::new(now),
            progress: Progress::default(),
            reports: Reports::default(),
            requeued: 0,
        }
    }

    /// Keeps only what follows from the rows. Returns the shards that waited on a measure.
    pub fn restart(&mut self, now: Time) -> Vec<Shard> {
        let old = std::mem::replace(self, Queue::new(now));
        (self.ready_lanes, self.ready_unlimited) = (old.ready_lanes, old.ready_unlimited);
        (self.clock, self.is_listed, self.jobs) = (old.clock, old.is_listed, old.jobs);
        if self.jobs.taken > 0 {
            self.demand.note_takers(0, now);
        }
        old.progress.into_overdue().collect()
    }

    /// For a lane that is new here, or has just had its turn: after those that are waiting.
    pub fn next_virtual_time(&self, weight: u32) -> u64 {
        self.clock + ROUND / u64::from(weight)
    }

    /// Returns the lane's next virtual time. One that has rested goes first, but saves up no turns.
    pub fn take_turn(&mut self, virtual_time: u64, weight: u32) -> u64 {
        self.clock = self.clock.max(virtual_time);
        self.next_virtual_time(weight)
    }

    /// Call this with `false` before the line's virtual time changes, or whether it is unlimited.
    pub fn set_ready(&mut self, lane: &Name, line: &mut Line, is_ready: bool) {
        if std::mem::replace(&mut line.is_ready, is_ready) != is_ready {
            include(&mut self.ready_lanes, (line.virtual_time, lane.clone()), is_ready);
            if line.is_unlimited {
                include(&mut self.ready_unlimited, (line.virtual_time, lane.clone()), is_ready);
            }
        }
    }

    pub fn first_ready(&self) -> Option<&Name> {
        self.ready_lanes.first().map(|(_, lane)| lane)
    }

    pub fn has_ready_lane_beside(&self, lane: &Name) -> bool {
        self.ready_lanes.iter().any(|(_, other)| other != lane)
    }

    pub fn first_unlimited(&self) -> Option<&Name> {
        self.ready_unlimited.first().map(|(_, lane)| lane)
    }

    /// The window keeps a queue short so that lanes can take turns. Where they do not, it only
    /// keeps limited jobs from piling up while nobody consumes.
    pub fn has_room(&self, is_fair: bool, is_limited: bool) -> bool {
        !is_fair && self.may_be_consumed() || self.estimate() < self.window.size(is_limited)
    }

    /// Whether the store needs the bytes that this queue's jobs take more than fairness does.
    pub fn is_overflowing(&self, free_bytes: u64) -> bool {
        self.jobs.unlimited.bytes + self.jobs.dispatched.bytes > free_bytes
    }

    /// For a kind that has takers: whether an unlimited job should wait in the queue, and not here.
    pub fn should_overflow(&self, cx: &Context, job: &KeptJob) -> bool {
        !cx.settings.is_fair(&job.route.queue)
            || self.is_overflowing(cx.free_bytes())
            || is_too_large(cx, job)
    }

    /// Whether a job of a ready line would go now.
    pub fn has_demand(&self) -> bool {
        self.demand.has_takers || self.demand.is_fed() && self.has_room(true, true)
    }

    /// Whether it holds far more than its consumers need, as after a change from quick jobs to slow.
    pub fn is_overfull(&self) -> bool {
        self.estimate() > OVERFULL_TIMES * self.window.size(false)
    }

    /// Whether jobs stand in it while takers have none, or have stood there for long. The broker
    /// counts a lost node's consumers until that node returns.
    pub fn are_consumers_behind(&self, now: Time) -> bool {
        let are_takers_idle = self.demand.has_takers && self.first_ready().is_none();
        let is_stale = self.jobs.confirmed.first().is_some_and(|it| now - it.0 >= REPORT_WITHIN);
        self.depth.is_some_and(|depth| depth.ready > 0) && (are_takers_idle || is_stale)
    }

    /// Call this after a measure. Whether a job that was published then is known to be lost, since
    /// only the leader consumes the queue, and finds it empty.
    pub fn has_lost(&self, published: Time, now: Time) -> bool {
        let is_empty = self.depth.is_some_and(|depth| depth.ready == 0 && depth.consumers == 0);
        let is_read = self.demand.reader.is_some() && self.progress.borrowed_until() <= now;
        is_empty && is_read && self.reports.all_say_start() && now - published >= READ_WITHIN
    }

    /// Whether every job in it has been sent back to its tail since any other moved.
    pub fn is_cycling(&self) -> bool {
        self.depth.is_some_and(|depth| self.requeued > depth.ready.into())
    }

    /// A job is no longer dispatched.
    pub fn note_departure(&mut self, departure: Departure) {
        match departure {
            Departure::Reported => self.departed += 1,
            Departure::Unreported if self.not_in_queue > 0 => {
                (self.departed, self.not_in_queue) = (self.departed + 1, self.not_in_queue - 1);
            }
            Departure::Unreported => {}
            Departure::Retired => self.retired += 1,
        }
        self.not_in_queue = self.not_in_queue.min(self.confirmed());
    }

    pub fn note_report(&mut self, now: Time) {
        self.reported_at = now;
        self.window.note_report();
    }

    pub fn note_free_bytes(&mut self, free_bytes: u64) {
        self.is_crowding |= self.jobs.dispatched.bytes > free_bytes;
    }

    pub fn on_clock_set_back(&mut self, now: Time) {
        (self.measured_at, self.reviewed_at) =
            (self.measured_at.min(now), self.reviewed_at.min(now));
        self.measuring.iter_mut().for_each(|(asked, _)| *asked = now.min(*asked));
    }

    pub fn next_measure(&self) -> Time {
        if let Some((asked, _)) = self.measuring {
            return asked + MEASURE_WITHIN;
        }
        let is_filling = self.jobs.waiting > 0 && 2 * self.estimate() >= self.window.size(false);
        let for_window = (self.window.was_full() || is_filling || self.requeued > 0)
            .then(|| self.measured_at + self.window.measure_interval());
        let review_every = if self.window.has_consumers() { REVIEW_EVERY } else { REPORT_WITHIN };
        let for_reports = (self.jobs.confirmed.first())
            .map(|(oldest, _)| (*oldest + REPORT_WITHIN).max(self.reviewed_at + review_every));
        let for_progress =
            self.progress.next_measure().max(self.measured_at + self.window.measure_interval());
        let for_store = self.is_crowding.then(|| self.measured_at + SOON);
        // A large window must not outlast the consumers that it was for.
        let for_size = (self.window.size(false) > IDLE_WINDOW).then(|| self.measured_at + PERIOD);
        let for_loss = (self.jobs.in_queue_only > 0 && self.reports.all_say_start())
            .then(|| self.measured_at + REPORT_WITHIN);
        // `status` names a queue that has jobs and no consumer.
        let has_any = self.jobs.waiting + self.jobs.in_queue_only + self.jobs.dispatched.jobs > 0;
        let is_measured = self.depth.is_some() || self.cannot_be_measured;
        let for_status = (has_any && !self.window.has_consumers())
            .then(|| self.measured_at + if is_measured { REPORT_WITHIN } else { SOON });
        let has_jobs = self.jobs.waiting + self.jobs.dispatched.jobs > 0;
        let for_takers = self.demand.measure_interval(has_jobs).map(|span| self.measured_at + span);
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

    pub fn is_unserved(&self) -> bool {
        let Jobs { waiting, in_queue_only, running, dispatched, .. } = &self.jobs;
        let is_served = *running > 0 || self.demand.has_takers || self.window.has_consumers();
        waiting + in_queue_only + dispatched.jobs > 0 && !is_served && self.depth.is_some()
    }

    pub fn is_measuring(&self) -> bool {
        self.measuring.is_some()
    }

    pub fn consumers(&self, since: Time) -> Option<u32> {
        self.depth.filter(|_| self.measured_at >= since).map(|depth| depth.consumers)
    }

    pub fn begin_measure(&mut self, now: Time) {
        self.measuring = Some((now, self.confirmed()));
    }

    /// Returns the shards whose overdue jobs may have left.
    pub fn end_measure(&mut self, depth: Option<Depth>, now: Time) -> Vec<Shard> {
        let Some((asked, confirmed)) = self.measuring.take() else { return Vec::new() };
        (self.depth, self.measured_at) = (depth, now);
        (self.cannot_be_measured, self.is_crowding) = (depth.is_none(), false);
        self.demand.on_measured(depth, self.jobs.taken > 0, now);
        let Some(depth) = depth else {
            self.window.note_unmeasured();
            return Vec::new();
        };
        self.has_had_consumer |= depth.consumers > 0;
        let gone = (confirmed + self.retired).saturating_sub(depth.ready.into());
        let retired_gone = gone.min(self.retired);
        (self.retired, self.departed) = (self.retired - retired_gone, self.departed + retired_gone);
        self.not_in_queue = (gone - retired_gone).min(self.confirmed());
        self.window.adjust(depth, self.departed + self.not_in_queue, now);
        if depth.consumers == 0 {
            self.requeued = 0;
        }
        self.progress.on_measured(depth.ready, asked)
    }

    /// Whether it is time to look at the jobs that nobody has reported on.
    pub fn begin_review(&mut self, now: Time) -> bool {
        let is_due = !(self.reviewed_at..self.reviewed_at + REVIEW_EVERY).contains(&now);
        if is_due {
            self.reviewed_at = now;
        }
        is_due
    }

    /// How many of the oldest confirmed jobs are no longer in the queue. One that also gets other
    /// messages cannot say, so if its consumers never report, all are taken to have left.
    pub fn known_to_have_left(&self, is_fair: bool) -> u64 {
        let is_blind = !is_fair && self.may_be_consumed() && self.reports == Reports::default();
        if is_blind { self.confirmed() } else { self.not_in_queue }
    }

    /// Call this after a measure. Whether it is empty while its consumers have long been idle, so
    /// that any job which should be in it has been purged, or has expired.
    pub fn is_emptied(&self, now: Time) -> bool {
        let is_consumed = |depth: Depth| depth.consumers > 0 || self.demand.reader.is_some();
        let is_empty = self.depth.is_some_and(|depth| depth.ready == 0 && is_consumed(depth));
        let is_idle = self.jobs.running == 0 && now - self.reported_at >= IDLE_AFTER;
        is_empty && is_idle && self.reports.all_say_start() && self.progress.borrowed_until() <= now
    }

    /// When nothing about it needs to be kept any more.
    pub fn forget_at(&self) -> Time {
        if self.jobs != Jobs::default() || self.next_measure() != Time::NEVER {
            return Time::NEVER;
        }
        (self.measured_at.max(self.reported_at) + REMEMBER_FOR).max(self.progress.borrowed_until())
    }

    /// How many dispatched jobs are in the queue, or on their way there.
    fn estimate(&self) -> u64 {
        self.jobs.dispatched.jobs + self.retired - self.not_in_queue.min(self.confirmed())
    }

    fn confirmed(&self) -> u64 {
        self.jobs.confirmed.len() as u64
    }

    fn may_be_consumed(&self) -> bool {
        self.window.has_consumers() || self.cannot_be_measured
    }
}

#[test]
fn lanes_get_turns_by_weight_and_one_that_has_rested_saves_none_up() {
    let (mut queue, mut served) = (Queue::new(Time(0)), String::new());
    let weight = |lane: &str| if lane == "b" { 2 } else { 1 };
    let rested = queue.next_virtual_time(1);
    for lane in ["a", "b"] {
        queue.ready_lanes.insert((queue.next_virtual_time(weight(lane)), lane.into()));
    }
    for step in 0..14 {
        if step == 9 {
            queue.ready_lanes.insert((rested, "r".into()));
        }
        let (turn, lane) = queue.ready_lanes.pop_first().unwrap();
        let next = queue.take_turn(turn, weight(&lane));
        queue.ready_lanes.insert((next, lane.clone()));
        served += &lane;
    }
    assert_eq!(served, "babbabbabrbabr");
}
