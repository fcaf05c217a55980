//! The invariants that hold between the journal and the world outside it.

mod takeover;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde_json::Value;

use super::{
    broker::Broker,
    caller::PREFETCH,
    facts::Facts,
    model::Model,
    profile::Profile,
    reader::{Reader, Transaction},
};
use crate::{
    coordinator::{
        journal::{Head, Record, Stamp, TransactionStart},
        rules::{Effect, ReplyBody},
        store::{Change, Name, Stage, Store},
    },
    protocol::{Answer, FlowState, Key, Notice, Span, Status, Time, Token},
};

/// Longer than a lane waits for a lost job, or a worker can hang.
const STARVED_AFTER: Span = Span::seconds(25);
/// An alarm, a caller on a dead node, and a clock set back can follow one another.
const FAULTS_PASS_WITHIN: Span = Span::seconds(70);

/// The most that one call of the workload can add to the store, once it is let in: a waiter for a
/// chain's job, which carries the result before it.
const LARGEST_CALL_BYTES: u64 = 2_300;

#[derive(Default)]
pub(super) struct Oracle {
    pub facts: Facts,
    /// The latest time that any coordinator has seen.
    pub latest_clock: Time,
    profile: Profile,
    reader: Reader,
    model: Model,
    /// The transactions that made the model, and how many of those have had their effects.
    transactions: Vec<Transaction>,
    committed: usize,
    /// Transactions that a new leader may bring back, by epoch, sequence number and leader.
    restorable: BTreeMap<(u64, u64, u64), Transaction>,
    /// The power has been cut, and no leader has begun since.
    is_cut: bool,
    /// When the latest runs began.
    starts: VecDeque<Time>,
    messages_read: usize,
    /// By ticket: until when no other run of it may begin.
    runs: BTreeMap<String, Time>,
    breach: Option<String>,
}

impl Oracle {
    pub fn new(profile: Profile) -> Oracle {
        let facts = Facts {
            queued_for: profile.queued_for(),
            may_lose_receipts: profile.has_small_store,
            ..Facts::default()
        };
        Oracle { facts, profile, ..Oracle::default() }
    }

    pub fn breach(&mut self, breach: String) {
        self.breach.get_or_insert(breach);
    }

    pub fn verdict(&self) -> Result<(), String> {
        self.breach.clone().map_or(Ok(()), Err)
    }

    pub fn read(&mut self, broker: &Broker) {
        if self.messages_read == broker.stream.len() {
            return;
        }
        let waiting = broker.copies.iter().rev().filter(|copy| !copy.was_delivered);
        self.facts.undelivered = waiting.map(|copy| (copy.key, copy.published)).collect();
        for (offset, bytes) in &broker.stream[self.messages_read..] {
            match self.reader.read(*offset, bytes) {
                Some((transaction, true)) => self.on_first_transaction(transaction, broker),
                Some((transaction, false)) => self.on_transaction(transaction),
                None => {}
            }
        }
        self.messages_read = broker.stream.len();
    }

    fn on_transaction(&mut self, transaction: Transaction) {
        let checked = self.model.apply(&transaction.changes, &self.facts, self.latest_clock);
        checked.err().into_iter().for_each(|breach| self.breach(breach));
        self.transactions.push(transaction);
        if self.profile.has_small_store {
            let bytes: u64 = self.reader.rows.values().filter(is_limited).map(Change::bytes).sum();
            if bytes > 2 * self.profile.max_stored_bytes() + LARGEST_CALL_BYTES {
                let last = Vec::from_iter(
                    self.transactions
                        .last()
                        .into_iter()
                        .flat_map(|it| &it.changes)
                        .map(|it| (it.id(), it.bytes())),
                );
                self.breach(format!("the store has grown to {bytes} bytes:\n{last:?}"));
            }
        }
    }

    /// The stream is read again. The model stands still until a leader has begun.
    pub fn on_power_cut(&mut self, broker: &Broker) {
        (self.reader, self.messages_read, self.is_cut) =
            (Reader::default(), broker.stream.len(), true);
        broker.stream.iter().for_each(|(offset, bytes)| _ = self.reader.read(*offset, bytes));
        self.facts.power_cuts += 1;
    }

    pub fn epoch(&self) -> u64 {
        self.reader.last.epoch
    }

    pub fn is_under_way(&self, key: Key) -> bool {
        self.model.state.work(key).is_some_and(|work| work.state().is_under_way())
    }

    /// The offset before which retention may trim.
    pub fn needed_from(&self) -> u64 {
        self.reader.needed_from
    }

    /// A reader that begins at a sweep takes the transactions before it to be synced.
    pub fn check_append(&mut self, record: &[u8], committed: Option<Stamp>) {
        if let Head::Part(part) = Record::decode(0, record).unwrap().unwrap().head
            && part.begins == Some(TransactionStart::TransactionAndSweep)
            && (part.stamp.seq == 1 || committed.is_some_and(|it| it.seq + 1 < part.stamp.seq))
        {
            self.breach("a sweep began before the transactions ahead of it were committed".into());
        }
    }

    /// What a coordinator says is already in the journal, and stays there.
    pub fn check_effect(&mut self, effect: &Effect, committed: Option<Stamp>) {
        let is_committed = |transaction: &Transaction| {
            committed.is_some_and(|it| {
                it.is_same_term(transaction.stamp) && !transaction.stamp.is_past(it)
            })
        };
        self.committed = self
            .committed
            .max(self.transactions.iter().rposition(is_committed).map_or(0, |at| at + 1));
        let Effect::Reply(reply) = effect else {
            return;
        };
        if let ReplyBody::Notice(notice) = &reply.body {
            self.facts.recalls += usize::from(matches!(notice, Notice::Recalled { .. }));
            return;
        }
        for answer in answers(&reply.body.clone().into_bytes()) {
            let holds =
                |key, token| self.model.claims.get(&token) == Some(&(key, reply.to.clone()));
            let is_true = match (answer.key, answer.token) {
                _ if let Some(runs) = &answer.runs => {
                    reply.exchange.is_some() && runs.iter().all(|run| holds(run.key, run.token))
                }
                (Some(key), Some(token)) => holds(key, token),
                (Some(key), None)
                    if answer.status == Status::Accepted && answer.state.is_none() =>
                {
                    self.model.tickets.range((key, 0)..(key, Token::MAX)).next().is_some()
                }
                _ => true,
            };
            if !is_true {
                self.breach(format!("an answer is not in the journal: {answer:?}"));
            }
        }
    }

    /// An ending reaches the history's stream. Its readers skip one whose id is not the highest yet.
    pub fn check_history(&mut self, id: Token) {
        let history = &mut self.facts.history;
        if history.binary_search(&id).is_ok() {
            self.facts.repeated_endings += 1;
        } else if self.model.endings.ids.get(history.len()) == Some(&id) {
            history.push(id);
        } else {
            self.breach(format!("the history lacks an ending before {id}, or that is false"));
        }
    }

    /// A submit is never told that it is its own duplicate.
    pub fn check_refusal(&mut self, call: u64) {
        // A refusal stores no receipt, so the next leader may accept a copy while that is on its way.
        let is_excused = self.model.calls_with_a_twin.contains(&call) && self.epoch() > 1
            || self.facts.resent_unnumbered.contains(&call)
            || self.facts.may_lose_receipts;
        if self.model.accepted_calls.contains(&call) && !is_excused {
            self.breach(format!(
                "a call was applied twice: {call} was accepted, and answered `duplicate`"
            ));
        }
    }

    /// With no fault, a job runs again only after a run that did not finish it.
    pub fn check_run(&mut self, job: &Value, begins: Time, ends: Time, finishes: bool) {
        self.starts.push_back(begins);
        let Some(ticket) = job["ticket"].as_str().filter(|_| self.profile.fault_odds.is_none())
        else {
            return;
        };
        let may_overrun = job["run_for"].is_number();
        let blocks_until = match (may_overrun, finishes) {
            (true, _) => begins,
            (false, true) => Time::NEVER,
            (false, false) => ends,
        };
        if self.runs.insert(ticket.into(), blocks_until) > Some(begins) {
            self.breach(format!("a job ran twice with no fault: {job}"));
        }
    }

    pub fn check_moment(&mut self, broker: &Broker, now: Time) {
        let breach = self.model.state.works().find_map(|(key, work)| match &work.stage {
            Stage::Dispatched(_) | Stage::InQueueOnly(_) | Stage::QueuedByProducer => {
                let has_a_job = broker.copies.iter().any(|copy| copy.key == key);
                (!has_a_job).then(|| format!("a queued work has no job: {work:#?}"))
            }
            Stage::Held(held) if held.until.is_none() => {
                let is_starved = self.is_starved(&held.job.route.lane, work.since, now);
                is_starved.then(|| {
                    format!("a lane starves:\n{}", self.model.state.describe(&held.job.route.lane))
                })
            }
            _ => None,
        });
        breach.into_iter().for_each(|breach| self.breach(breach));
        self.check_depth(broker, now);
    }

    /// A queue is as deep as it may be with no consumer, or holds a second's worth of jobs.
    fn check_depth(&mut self, broker: &Broker, now: Time) {
        while self.starts.pop_front_if(|start| now - *start > Span::seconds(1)).is_some() {}
        if broker.copies.len() <= 64 {
            return;
        }
        let is_dispatched = |key| {
            matches!(self.model.state.work(key).map(|it| &it.stage), Some(Stage::Dispatched(_)))
        };
        let ready =
            broker.copies.iter().filter(|copy| !copy.was_delivered && is_dispatched(copy.key));
        // Each new leader publishes again what the last did not see confirmed.
        let keys = Vec::from_iter(ready.map(|copy| copy.key));
        let for_each_leader = keys.len() / self.epoch().max(1) as usize;
        let depth = BTreeSet::from_iter(keys).len().max(for_each_leader);
        let worth = self.starts.len();
        // A fault can stop a fleet that was busy.
        let most =
            if self.profile.fault_odds.is_none() { 64.max(worth) + 3 * PREFETCH } else { 256 };
        if depth > most {
            self.breach(format!(
                "{depth} jobs are queued, for workers that start {worth} a second"
            ));
        }
    }

    fn is_starved(&self, lane: &Name, held_since: Time, now: Time) -> bool {
        let calm_since = held_since.max(self.facts.last_fault + FAULTS_PASS_WITHIN);
        if now < calm_since + STARVED_AFTER {
            return false;
        }
        let activity = [lane, "*"].map(|lane| self.model.lane_activity.get(lane).copied());
        let since =
            activity.into_iter().flatten().fold(self.model.state.paused_until(lane), Time::max);
        let since = since.max(self.model.state.blocked_until(lane));
        let learned = self.model.state.lane(lane).and_then(|row| row.throttling.as_ref()?.learned);
        let gap = Span(learned.map_or(0, |learned| (1e3 / learned.rate) as u64));
        now > since + gap + STARVED_AFTER && self.model.state.running(lane) == 0
    }

    pub fn check_store(&mut self, store: &Store) {
        let swept: u64 =
            store.rows_after(None).filter(|row| is_limited(&row)).map(|row| row.bytes()).sum();
        if !store.rows().iter().eq(self.reader.rows.values()) || store.bytes() < swept {
            self.breach("a coordinator's rows are not the journal's".into());
        }
    }

    pub fn is_cut(&self) -> bool {
        self.is_cut
    }

    /// The rows that keep the simulation from ending.
    pub fn unfinished(&self) -> Vec<Change> {
        let is_unfinished = |row: &&Change| match row {
            Change::Work(_, Some(work)) => {
                work.state().is_under_way()
                    || work.history().stopping.is_some()
                    || work.history().again.is_some()
            }
            Change::Lane(_, Some(lane)) => {
                lane.pause.as_ref().is_some_and(|it| it.until == Time::NEVER)
            }
            Change::Flow(_, Some(flow)) => flow.state == FlowState::Running,
            Change::Waiter(..) | Change::Schedule(..) | Change::Endings(..) => true,
            _ => false,
        };
        self.model.state.rows.values().filter(is_unfinished).cloned().collect()
    }

    /// What a run has been through.
    pub fn tally(&self, broker: &Broker) -> [(&'static str, usize); 28] {
        let model = &self.model;
        [
            ("claims", model.claims.len()),
            ("accepted jobs", model.tickets.len()),
            ("taken runs", model.taken_runs),
            ("jobs read back", self.facts.read_back),
            ("returned runs", self.facts.returned.len()),
            ("reconnects", self.facts.reconnects),
            ("gated messages", broker.gate.as_ref().map_or(0, |gate| gate.passed.len())),
            ("messages that overflowed", broker.gate.as_ref().map_or(0, |gate| gate.read_back)),
            ("callbacks", model.callbacks.len()),
            ("ticks", model.ticks.len()),
            ("takeovers", self.reader.last.epoch as usize),
            ("late records", self.reader.late_records),
            ("dead callers", self.facts.dead_callers.len()),
            ("runs with a sweep", usize::from(self.reader.needed_from > 0)),
            ("power cuts", self.facts.power_cuts),
            ("restorations from the tail", self.facts.restorations),
            ("starts in ordered lanes", model.lanes.ordered_starts),
            ("messages through a fast inbox", self.facts.fast_messages),
            ("deaths with an early claim", model.free_deaths),
            ("recalls of early claims", self.facts.recalls),
            ("contested turns", model.lanes.contested_turns),
            ("starts that use up an allowance", model.quotas.last_of_allowance),
            ("starts in a quota's last slot", model.quotas.last_slots),
            ("reports of what was spent", model.quotas.settled_runs),
            ("expired jobs", model.endings.expired),
            ("endings in the history", self.facts.history.len()),
            ("endings that came again", self.facts.repeated_endings),
            ("calls refused as full", self.facts.refused_as_full),
        ]
    }

    pub fn check_ending(&mut self, broker: &Broker) {
        let has_had_faults = self.profile.fault_odds.is_some();
        if let Some(Err(breach)) = broker.gate.as_ref().map(|gate| gate.check(has_had_faults)) {
            self.breach(breach);
        }
        if self.facts.history != self.model.endings.ids {
            self.breach("the history lacks an ending at rest".into());
        }
        let finished =
            self.model.state.flows().filter(|(_, flow)| flow.state == FlowState::Finished);
        let finished: BTreeSet<String> = finished.map(|(_, flow)| flow.id.to_string()).collect();
        if finished != self.model.callbacks {
            self.breach(format!(
                "{finished:?} finished, but {:?} called back",
                self.model.callbacks
            ));
        }
    }
}

fn answers(body: &[u8]) -> Vec<Answer> {
    serde_json::from_slice(body).unwrap_or_else(|_| vec![serde_json::from_slice(body).unwrap()])
}

/// Endings on their way to the history have a bound of their own.
fn is_limited(row: &&Change) -> bool {
    !matches!(row, Change::Endings(..))
}
