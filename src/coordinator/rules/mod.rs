//! The rules: what each call and each deadline does.
//!
//! They are pure. They take an [`Input`] and the time, and give back an [`Output`]. Nothing that
//! they give depends on hash order, and jitter comes from hashing a key with a token.
//!
//! All that must outlive a leader is in the [`Store`]. Each part keeps indexes and timers of its
//! own, which follow from the rows. [`Rules`] only routes an input to its part,
//! and passes each change of a work on to the parts that wait on it.
//!
//! | Part | Job |
//! |---|---|
//! | [`works`] | A work's life: accepting, claiming, running, retrying, ending |
//! | [`scheduler`] | Lanes: whose job enters a queue next, limits, pauses |
//! | [`callers`] | Which workers and producers are alive |
//! | [`waiters`] | Calls that wait on a work |
//! | [`takers`] | `take`, and reading work queues back for it |
//! | [`receipts`] | Which messages have been applied |
//! | [`flows`] | Chains and groups |
//! | [`schedules`] | Cron and intervals |
//! | [`gates`] | Ordinary messages, which pass as jobs do |
//! | [`kinds`] | Counts, rates and processes for each kind of worker |
//! | [`standbys`] | The other coordinators, and how they differ |
//! | [`queries`] | Calls that only read |
//! | [`transfer`] | Export, import and drain |

mod batch;
mod callers;
mod calls;
mod context;
mod flows;
mod gates;
mod given;
mod io;
mod kinds;
mod queries;
mod receipts;
mod scheduler;
mod schedules;
mod settings;
mod standbys;
mod takers;
#[cfg(test)]
pub(crate) mod tests;
mod timers;
mod transfer;
mod urls;
mod waiters;
mod works;

use callers::{Holdings, REAP_STEP, Wait};
use context::Context;
use flows::Flows;
use gates::Gates;
pub(crate) use gates::{Forwarded, GateEffect, GateInput, Observation, Offer};
pub(crate) use io::{
    Depth, Effect, Envelope, InboxDelivery, Input, Inquiry, Liveness, Output, Publish,
    QueuedMessage, ReadBack, Reply, ReplyBody,
};
pub(crate) use kinds::{Histogram, KindFigures};
use kinds::{Listings, Processes};
use receipts::Receipts;
use schedules::Schedules;
pub(crate) use settings::Settings;
pub(crate) use standbys::Peer;
use standbys::Standbys;
use takers::Takers;
use waiters::Waiters;
use works::{Update, Works};

use crate::{
    coordinator::store::{Change, Name, Store},
    protocol::{Event, Span, Time, Token},
};

/// A turn stops acting on deadlines after about this many rows.
const TURN_STEPS: usize = 20_000;
/// Changing a row costs about as much as looking at this many.
const ROUND_STEPS: usize = 5;
const STANDBY_ROWS: usize = 500_000;

pub(crate) struct Rules {
    works: Works,
    waiters: Waiters,
    takers: Takers,
    receipts: Receipts,
    flows: Flows,
    schedules: Schedules,
    gates: Gates,
    processes: Processes,
    listings: Listings,
    standbys: Standbys,
}

impl Rules {
    /// With no rows. Until they [`lead`](Rules::lead), they only [`follow`](Rules::follow).
    pub fn new(settings: Settings) -> Rules {
        let (waiters, flows, schedules, gates, processes, listings, standbys) = Default::default();
        let (takers, receipts) = Default::default();
        let works = Works::new(Context::new(settings));
        Rules {
            works,
            waiters,
            takers,
            receipts,
            flows,
            schedules,
            gates,
            processes,
            listings,
            standbys,
        }
    }

    /// Takes a change that a leader has made, and returns the one that undoes it. The large indexes
    /// are kept in step, so that a takeover has nothing to derive in proportion to the store.
    pub fn follow(&mut self, change: &Change) -> Option<Change> {
        let Rules { works, flows, .. } = self;
        match change {
            Change::Work(key, work) => Some(Change::Work(*key, works.follow(*key, work.as_ref()))),
            Change::Page(page) => {
                page.changes()?.iter().for_each(|change| drop(self.follow(change)));
                None
            }
            _ => {
                let undo = works.cx.store.apply(change)?;
                works.scheduler.follow(&works.cx, change);
                flows.follow(&works.cx, &undo);
                Some(undo)
            }
        }
    }

    pub fn note_token(&mut self, token: Token) {
        self.works.cx.store.last_token = self.store().last_token.max(token);
    }

    /// Call this on a standby about once a second.
    pub fn stand_by(&mut self, now: Time) {
        self.works.cx.now = now;
        let mut rows = 0;
        while rows < STANDBY_ROWS
            && let Some(more) = self.works.step_as_standby()
        {
            rows += more;
        }
    }

    pub fn lead(&mut self, epoch: u64, now: Time) {
        let works = &mut self.works;
        works.cx.now = now;
        works.cx.begin_term(epoch);
        works.restart();
        self.flows.restart();
        (self.waiters, self.schedules) = (Waiters::take_over(works), Schedules::new(&works.cx));
        (self.takers, self.receipts) = (Takers::take_over(works), Receipts::take_over(&works.cx));
        (self.processes, self.listings, self.standbys) = Default::default();
        works.callers.probe_everyone(&mut works.cx);
        works.repeat_last_grants();
        works.cx.announce(Event::LeaderElected { leader: works.cx.settings.name.clone(), epoch });
        self.gates = Gates::take_over(&mut works.cx);
        let last_written = Time(works.cx.store.last_token / 1_000);
        if works.cx.is_from_wrong_clock(last_written) {
            self.recover_from_wrong_clock(last_written);
        }
    }

    /// Undoes all that the current turn has changed, and then these changes, from last to first.
    pub fn step_down(&mut self, mut undo: Vec<Change>) {
        undo.append(&mut self.works.cx.take_output().undo);
        for change in undo.iter().rev() {
            self.follow(change);
            if let Change::Work(_, Some(work)) = change {
                self.works.scheduler.on_restored(&self.works.cx, work);
            }
        }
    }

    /// Leads, with these rows.
    #[cfg(any(test, fuzzing))]
    pub fn take_over(settings: Settings, store: Store, epoch: u64, now: Time) -> Rules {
        let mut rules = Rules::new(settings);
        store.rows_after(None).for_each(|row| drop(rules.follow(&row)));
        rules.note_token(store.last_token);
        rules.lead(epoch, now);
        rules
    }

    pub fn settings(&self) -> &Settings {
        &self.works.cx.settings
    }

    pub fn apply(&mut self, input: Input<'_>, now: Time) {
        self.set_clock(now);
        let works = &mut self.works;
        match input {
            Input::Calls(envelope, body) => self.on_calls(&envelope, body),
            Input::CallerGone(caller) => {
                self.processes.on_caller_gone(&caller);
                works.callers.probe(&mut works.cx, &caller);
            }
            Input::HearsEvents(hears) => works.callers.set_hears_events(&mut works.cx, hears),
            Input::Probed(caller, liveness) => self.on_probed(&caller, liveness),
            Input::Marker(number) => works.on_marker(number),
            Input::FastInbox(routing_key) => {
                works.cx.term.fast_inbox = (routing_key, now);
                self.receipts.on_inbox_reopened();
            }
            Input::Alarm => works.callers.on_alarm(now),
            Input::Published { key, serial, outcome } => works.on_published(key, serial, outcome),
            Input::Measured { queue, depth } => {
                works.on_measured(&queue, depth);
                self.takers.on_measured(works, &queue);
            }
            Input::Bound { caller, queue, is_bound } => {
                self.takers.on_bound(works, &caller, &queue, is_bound);
            }
            Input::Returned { caller, queue, runs } => {
                self.takers.on_returned(works, &caller, &queue, &runs);
            }
            Input::Read { queue, consumer, messages } => {
                self.takers.on_read(works, queue, consumer, messages);
            }
            Input::Gate(name, input) => self.gates.apply(works, name, input),
            Input::Warning(topic, text) => works.cx.warn(topic, text),
            Input::Standby { lag, peer } => self.standbys.on_tick(&works.cx, peer, lag),
        }
        self.pass_on_updates();
    }

    /// Does what is due, up to a bound, and gives back all that has come of this turn.
    pub fn end_turn(&mut self, now: Time) -> Output {
        self.set_clock(now);
        // Deadlines have a budget of their own, or a flood of calls would leave them none.
        self.works.cx.renew_budget();
        let mut steps = 0;
        while steps < TURN_STEPS && !self.is_turn_full() && self.next_deadline() <= now {
            // Every part takes a step in each round, so that none can starve another.
            steps += ROUND_STEPS + self.reap_caller() + self.works.step();
            self.pass_on_updates();
            steps += ROUND_STEPS * self.takers.step(&mut self.works);
            self.pass_on_updates();
            self.waiters.step(&mut self.works);
            self.pass_on_updates();
            steps += self.flows.step(&mut self.works);
            self.pass_on_updates();
            self.schedules.step(&mut self.works);
            self.pass_on_updates();
        }
        self.listings.step(&mut self.works, &self.processes, &self.takers);
        self.gates.forward(&mut self.works);
        self.works.recall_early_claims();
        let Works { cx, callers, .. } = &mut self.works;
        self.receipts.end_turn(cx, |until| callers.has_heard(until));
        self.works.cx.take_output()
    }

    pub fn is_turn_full(&self) -> bool {
        self.works.cx.is_turn_full()
    }

    /// When [`end_turn`](Rules::end_turn) next has something to do.
    pub fn deadline(&self) -> Option<Time> {
        let others = self.gates.deadline(&self.works).min(self.listings.deadline(&self.works));
        let next = self.next_deadline().min(others).min(self.receipts.deadline());
        let deadline = if self.works.cx.has_output() { Time(0) } else { next };
        Some(deadline).filter(|deadline| *deadline != Time::NEVER)
    }

    pub fn store(&self) -> &Store {
        &self.works.cx.store
    }

    /// The fast inbox's routing key.
    pub fn fast_inbox(&self) -> Option<&Name> {
        self.works.cx.term.fast_inbox.0.as_ref()
    }

    pub fn kind_figures(&self) -> Vec<KindFigures> {
        kinds::figures(&self.works)
    }

    fn next_deadline(&self) -> Time {
        let Rules { works, waiters, flows, schedules, .. } = self;
        let others =
            [works.callers.deadline(), waiters.deadline(), flows.deadline(), schedules.deadline()];
        others.into_iter().fold(works.deadline().min(self.takers.deadline(works)), Time::min)
    }

    /// Tells the parts that wait on works what has become of them.
    fn pass_on_updates(&mut self) {
        let Rules { works, waiters, flows, .. } = self;
        while let Some(update) = works.next_update() {
            match update {
                Update::Ended(ending) => {
                    waiters.on_ending(works, &ending);
                    flows.on_ending(works, &ending);
                }
                Update::Changed(key) => {
                    waiters.on_change(works, key);
                    flows.on_change(works, key);
                }
                Update::RunsAgain(key) => works.run_again(key),
            }
        }
        for (position, answer) in waiters.take_late_answers() {
            self.receipts.note_late_answer(works.cx.now, position, &answer);
        }
    }

    fn on_probed(&mut self, caller: &Name, liveness: Liveness) {
        let Rules { works, waiters, .. } = self;
        for rival in works.callers.on_probed(&mut works.cx, caller, liveness) {
            if works.get(rival.0).claim().is_some_and(|claim| claim.caller == *caller) {
                waiters.skip(works, rival);
            }
        }
    }

    /// Ends some of a dead caller's waits and claims. Returns roughly how many.
    fn reap_caller(&mut self) -> usize {
        let Rules { works, waiters, takers, .. } = self;
        let Some(Holdings { caller, waits, claims, may_hear }) =
            works.callers.next_to_reap(&mut works.cx)
        else {
            return 0;
        };
        for wait in waits {
            match wait {
                Wait::OnWork(id) => waiters.remove(works, id),
                Wait::ForJobs(position) => drop(takers.remove(works, position)),
            }
        }
        let mut held = Vec::new();
        for (key, token) in claims {
            held.extend(works.reap(key, token));
            if may_hear {
                works.cx.notify_revoked(&caller, key, token, "unreachable");
            }
        }
        if !held.is_empty() {
            works.cx.announce(Event::CallerDied { caller: caller.to_string(), held });
        }
        self.pass_on_updates();
        REAP_STEP
    }

    fn set_clock(&mut self, now: Time) {
        let before = std::mem::replace(&mut self.works.cx.now, now);
        if now < before {
            self.works.callers.on_clock_set_back(now);
            self.works.scheduler.on_clock_set_back(now);
            self.receipts.on_clock_set_back(now);
        }
        if self.works.cx.is_from_wrong_clock(before) {
            self.works.scheduler.wake_every_lane();
            self.recover_from_wrong_clock(before);
        }
    }

    fn recover_from_wrong_clock(&mut self, was: Time) {
        let cx = &mut self.works.cx;
        let text = format!(
            "a leader's clock was {} ahead of this one's, so retries, delays and pauses that it set \
             may end late; check the clocks of all coordinators",
            Span::seconds((was - cx.now).0 / 1_000)
        );
        cx.warn("clock", text);
        self.schedules.bring_forward(cx);
    }

    /// Names the first part whose indexes are not those that the rows give.
    #[cfg(test)]
    pub fn check(&self) -> Result<(), &'static str> {
        let cx = &self.works.cx;
        let parts = [
            ("works", self.works.check()),
            ("scheduler", self.works.scheduler.check(cx)),
            ("callers", self.works.callers.check(cx)),
            ("waiters", self.waiters.check(cx)),
            ("takers", self.takers.check(cx)),
            ("flows", self.flows.check(cx)),
            ("schedules", self.schedules.check(cx)),
            ("gates", self.gates.check(cx)),
        ];
        parts.into_iter().find(|(_, is_sound)| !is_sound).map_or(Ok(()), |(part, _)| Err(part))
    }
}
