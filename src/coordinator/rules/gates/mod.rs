//! Gates. Each message is submitted as a job whose queue is its gate, so duplicates, delays and
//! lanes are those of any job. A job that is let go is forwarded, and is done once that is confirmed.
//!
//! One batch of a gate is forwarded at a time, oldest first, which keeps the order through a failed
//! publish and through a failover.

mod definition;

use std::{collections::BTreeMap, sync::Arc};

pub(super) use definition::describe;

use super::{
    context::{Context, owns},
    drain_state::{check_undrained, check_unsealed},
    io::{Effect, Forwarded, GateEffect, GateInput, Observation, Offer},
    parsed_job::ParsedJob,
    works::Works,
};
use crate::{
    coordinator::store::{Gate, Name, Work, table},
    protocol::{
        Answer, ErrorCode, Json, Key, Refusal, Span, Status, Time, Token, clip,
        gate::Definition,
        limits,
        listing::{self, GateState, GateTotals},
    },
};

owns!(Gate);

const BATCH_JOBS: usize = 2_000;
const BATCH_BYTES: usize = 4 << 20;
/// With this many due to be forwarded, a gate takes no more, so its backlog grows in the broker.
const OUTBOX_JOBS: usize = 3 * BATCH_JOBS;
const RETRY_AFTER: Span = Span(250);
const MAX_RETRY_AFTER: Span = Span::seconds(5);

/// Has an entry for each gate's row.
#[derive(Default)]
pub(super) struct Gates(BTreeMap<Name, Progress>);

struct Progress {
    /// The acceptances of the batch that is being forwarded.
    in_flight: Vec<(Token, Key)>,
    /// It starts again at 1 after a failure, so that a retry repeats little.
    batch_jobs: usize,
    failures: u32,
    retry_at: Time,
    forward_error: Option<String>,
    intake_error: Option<String>,
    /// How many of the messages that were last offered have had to stay in the queue.
    untaken: usize,
    observed: Option<Observation>,
    totals: GateTotals,
}

impl Default for Progress {
    fn default() -> Progress {
        Progress {
            in_flight: Vec::new(),
            batch_jobs: BATCH_JOBS,
            failures: 0,
            retry_at: Time(0),
            forward_error: None,
            intake_error: None,
            untaken: 0,
            observed: None,
            totals: GateTotals::default(),
        }
    }
}

impl Gates {
    pub fn take_over(cx: &mut Context) -> Gates {
        let mut gates = Gates(BTreeMap::new());
        for (name, row) in cx.store.gates.clone() {
            gates.open(cx, name, row);
        }
        gates
    }

    pub fn add(&mut self, cx: &mut Context, definition: &Definition) -> Result<Answer, Refusal> {
        let row = definition::parse(&cx.settings, definition)?;
        check_unsealed(cx)?;
        if !self.0.contains_key(&*definition.name) {
            cx.check_reserve()?;
            if self.0.len() >= limits::GATES {
                return Err(Refusal::too_large("a namespace has at most 100 gates; remove one"));
            }
        }
        self.put(cx, definition.name.as_str().into(), row);
        Ok(Answer::default())
    }

    pub fn remove(&mut self, cx: &mut Context, name: &str) -> Answer {
        if let Some(row) = cx.store.gates.get(name).cloned() {
            self.put(cx, name.into(), Gate { is_removed: true, ..row });
        }
        Answer::default()
    }

    fn put(&mut self, cx: &mut Context, name: Name, row: Gate) {
        if cx.store.gates.get(&name) != Some(&row) {
            cx.write::<table::Gate>(OWNER, name.clone(), Some(row.clone()));
            self.open(cx, name, row);
        }
    }

    fn open(&mut self, cx: &mut Context, name: Name, row: Gate) {
        let progress = self.0.entry(name.clone()).or_default();
        // It was allowed when it was added, but perhaps by a leader with other settings.
        progress.forward_error = definition::check_target(&cx.settings, &row.target).err();
        progress.retry_at = if progress.forward_error.is_some() { Time::NEVER } else { Time(0) };
        (progress.failures, progress.observed) = (0, None);
        cx.emit(Effect::Gate(name, GateEffect::Open(row)));
    }

    pub fn apply(&mut self, cx: &mut Context, works: &mut Works, name: Name, input: GateInput) {
        let Some(progress) = self.0.get_mut(&name) else { return };
        match input {
            GateInput::Offered(offers) => {
                let taken = progress.take(cx, works, &name, &offers);
                cx.emit(Effect::Gate(name, taken));
            }
            GateInput::Forwarded(outcomes) => progress.on_forwarded(cx, works, outcomes),
            GateInput::Observed(row, _) if cx.store.gates.get(&name) != Some(&row) => {}
            GateInput::Observed(row, observed) => {
                let is_unused = works.gated().count(&name) == 0 && progress.in_flight.is_empty();
                if row.is_removed && observed.is_empty && is_unused {
                    self.0.remove(&name);
                    cx.write::<table::Gate>(OWNER, name.clone(), None);
                    cx.emit(Effect::Gate(name, GateEffect::Delete));
                } else {
                    progress.observed = Some(observed);
                }
            }
        }
    }

    /// When [`forward`](Gates::forward) next has something to do.
    pub fn deadline(&self, cx: &Context, works: &Works) -> Time {
        let due = self.0.iter().map(|(name, progress)| progress.due(cx, works, name));
        due.min().unwrap_or(Time::NEVER)
    }

    /// Sends the next batch of each gate that is due. Call it last in a transaction.
    pub fn forward(&mut self, cx: &mut Context, works: &mut Works) {
        for (name, progress) in &mut self.0 {
            if progress.due(cx, works, name) <= cx.now
                && let Some(row) = cx.store.gates.get(name)
            {
                let (target, jobs) = (row.target.clone(), progress.next_batch(cx, works, name));
                cx.emit(Effect::Gate(name.clone(), GateEffect::Forward { target, jobs }));
            }
        }
    }

    pub fn is_forwarding(&self) -> bool {
        self.0.values().any(|progress| !progress.in_flight.is_empty())
    }

    pub fn list(&self, cx: &Context, works: &Works) -> impl Iterator<Item = listing::Gate> {
        self.0.iter().filter_map(move |(name, progress)| {
            let row = cx.store.gates.get(name)?;
            let Observation { is_in_place, backlog, refused, error, .. } =
                progress.observed.clone().unwrap_or_default();
            let state = match (is_in_place, row.is_removed) {
                (false, _) => GateState::Changing,
                (true, false) => GateState::Open,
                (true, true) => GateState::Removed,
            };
            let (held, backlog) = (works.gated().count(name), backlog + progress.untaken as u64);
            // A failure says nothing any more once its messages have been cancelled.
            let is_stuck = held > 0 || progress.retry_at == Time::NEVER;
            let forward_error = progress.forward_error.clone().filter(|_| is_stuck);
            let listed = listing::Gate {
                definition: describe(name, row),
                exchange: cx.settings.namespace.gate(name),
                state,
                backlog,
                held,
                refused,
                totals: progress.totals,
                error: error.or(forward_error).or(progress.intake_error.clone()),
            };
            (state != GateState::Removed || held + backlog > 0).then_some(listed)
        })
    }

    #[cfg(test)]
    pub fn check(&self, cx: &Context) -> bool {
        self.0.keys().eq(cx.store.gates.keys())
    }
}

impl Progress {
    /// Stops at the first message that has to stay in the queue, so that none overtakes it.
    fn take(
        &mut self,
        cx: &mut Context,
        works: &mut Works,
        name: &str,
        offers: &[Offer],
    ) -> GateEffect {
        let (mut count, mut refused) = (0, Vec::new());
        let room = OUTBOX_JOBS.saturating_sub(works.gated().due(name).len());
        // A drain moves what is taken while it lasts.
        self.intake_error = check_undrained(cx).err().map(|refusal| refusal.message);
        for offer in offers.iter().take(room) {
            if self.intake_error.is_some() || cx.is_transaction_full() {
                break;
            }
            let submitted = (offer.clone().map_err(Refusal::bad))
                .and_then(|job| works.submit(cx, &ParsedJob::stored(job)));
            match submitted {
                Ok(answer) if answer.status == Status::Waiting => break,
                Ok(answer) => {
                    cx.count_answer(&answer);
                    self.totals.duplicates += u64::from(answer.status == Status::Duplicate);
                }
                Err(Refusal { code: ErrorCode::Full, message }) => {
                    self.intake_error = Some(message);
                    break;
                }
                Err(refusal) => refused.push((count, refusal.message)),
            }
            count += 1;
        }
        self.totals.refused += refused.len() as u64;
        self.untaken = offers.len() - count;
        GateEffect::Taken { count, refused }
    }

    fn due(&self, cx: &Context, works: &Works, name: &str) -> Time {
        if !self.in_flight.is_empty() || works.gated().due(name).len() == 0 || cx.is_draining() {
            return Time::NEVER;
        }
        let was_clock_set_back =
            self.retry_at != Time::NEVER && self.retry_at > cx.now + MAX_RETRY_AFTER;
        if was_clock_set_back { cx.now } else { self.retry_at }
    }

    fn next_batch(&mut self, cx: &Context, works: &Works, name: &str) -> Vec<Json> {
        let (mut jobs, mut bytes) = (Vec::new(), 0);
        for (accepted, key) in works.gated().due(name).take(self.batch_jobs) {
            if bytes >= BATCH_BYTES {
                break;
            } else if let Some(job) = cx.store.work(&key).as_deref().and_then(Work::job) {
                bytes += job.text.len();
                jobs.push(job.text.clone());
                self.in_flight.push((accepted, key));
            }
        }
        jobs
    }

    fn on_forwarded(&mut self, cx: &mut Context, works: &mut Works, outcomes: Vec<Forwarded>) {
        let mut failure: Option<Arc<str>> = None;
        for ((accepted, key), outcome) in self.in_flight.drain(..).zip(outcomes) {
            match outcome {
                Forwarded::Passed => {
                    self.totals.passed += 1;
                    works.end_gated(cx, key, accepted, true);
                }
                Forwarded::Refused => {
                    self.totals.refused += 1;
                    works.end_gated(cx, key, accepted, false);
                }
                Forwarded::Failed(cause) => failure = failure.or(Some(cause)),
            }
        }
        self.forward_error = failure.map(|cause| clip(&cause, limits::ERROR_BYTES).into());
        if self.forward_error.is_some() {
            self.retry_at = cx.now + RETRY_AFTER.doubled(self.failures, MAX_RETRY_AFTER);
            (self.failures, self.batch_jobs) = (self.failures.saturating_add(1), 1);
        } else {
            (self.failures, self.batch_jobs) = (0, BATCH_JOBS.min(2 * self.batch_jobs));
        }
    }
}
