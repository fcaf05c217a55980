//! One gate: its queues and its target in the broker, and a coordinator's connections to them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Planted, World, workload::GATE};
use crate::{
    coordinator::{
        rules::{Forwarded, GateEffect, GateInput, Input, Observation, Reading, Verdict},
        store::{Gate, OverflowNo},
    },
    protocol::{Job, Json, Span, Time, Token, gate::Overflowed},
};

const OFFERED_AT_ONCE: usize = 3;
const OBSERVE_EVERY: Span = Span::seconds(5);

#[derive(Default)]
pub(super) struct GateQueues {
    /// Each message as its job, until it is acked.
    pub waiting: VecDeque<Json>,
    overflow: BTreeMap<OverflowNo, VecDeque<Overflowed>>,
    /// The single active consumer of `waiting`, and that of the overflow queues.
    consumer: Option<u64>,
    reader: Option<u64>,
    /// Each identity once, with the lane in which it must keep its place. One with a delay has none.
    pub published: Vec<(String, Option<&'static str>)>,
    /// What has reached the target.
    pub passed: Vec<String>,
    pub read_back: usize,
}

/// A coordinator's side.
#[derive(Default)]
pub(super) struct GateLink {
    consumer: Option<u64>,
    /// When it may offer messages. Never, while an offer has no answer or has to wait for room.
    offer_at: Time,
    offered: usize,
    /// The overflow queue that it is to read, through which number, and whether it has made an offer.
    reading: Option<(OverflowNo, Option<Token>, bool)>,
    row: Option<Gate>,
    observe_at: Time,
}

impl GateLink {
    pub fn offer(&mut self, world: &mut World) -> Option<Input<'static>> {
        let (gate, consumer) = (world.broker.gate.as_mut()?, self.consumer?);
        let input = self.read_back(gate, consumer).or_else(|| self.read(gate, consumer, world.now));
        let input = input.or_else(|| self.observe(gate, world.now));
        Some(Input::Gate(GATE.into(), input?))
    }

    fn read(&mut self, gate: &mut GateQueues, consumer: u64, now: Time) -> Option<GateInput> {
        let is_active = *gate.consumer.get_or_insert(consumer) == consumer;
        if !is_active || self.offer_at > now || gate.waiting.is_empty() {
            return None;
        }
        (self.offer_at, self.offered) = (Time::NEVER, gate.waiting.len().min(OFFERED_AT_ONCE));
        let offers = gate.waiting.iter().take(self.offered).cloned().map(Ok).collect();
        if Planted::AckGatedEarly.is_in() {
            gate.waiting.drain(..self.offered);
        }
        Some(GateInput::Offered(offers))
    }

    /// Only a count shows a message that a leader has read back, and has not lived to ack.
    fn observe(&mut self, gate: &GateQueues, now: Time) -> Option<GateInput> {
        if self.observe_at > now {
            return None;
        }
        self.observe_at = now + OBSERVE_EVERY;
        let queues = 0..gate.overflow.keys().last().map_or(0, |last| last + 1);
        let count = |no| gate.overflow.get(&no).map_or(0, |queue| queue.len() as u64);
        let observation = Observation {
            is_in_place: true,
            backlog: gate.waiting.len().saturating_sub(self.offered) as u64,
            overflow: queues.map(count).collect(),
            is_consumed: gate.consumer.is_some(),
            is_empty: gate.waiting.is_empty() && self.offered == 0,
            ..Observation::default()
        };
        Some(GateInput::Observed(self.row.clone()?, observation))
    }

    fn read_back(&mut self, gate: &mut GateQueues, consumer: u64) -> Option<GateInput> {
        let (no, through, has_offered @ false) = self.reading.as_mut()? else { return None };
        let queue = gate.overflow.entry(*no).or_default();
        match through {
            _ if !queue.is_empty() => {}
            Some(last) if gate.consumer == Some(consumer) => {
                queue.push_back(Overflowed::End(*last))
            }
            Some(_) => {}
            None => {
                self.reading = None;
                return Some(GateInput::ReadEnded { has_failed: false });
            }
        }
        *has_offered = !queue.is_empty() && *gate.reader.get_or_insert(consumer) == consumer;
        has_offered
            .then(|| GateInput::ReadBack(queue.iter().take(OFFERED_AT_ONCE).cloned().collect()))
    }

    pub fn carry_out(
        &mut self,
        effect: GateEffect,
        fails: bool,
        world: &mut World,
    ) -> Option<Input<'static>> {
        let (id, again_at, has_arrived) =
            (world.broker.new_id(), world.within(200), !fails || world.rng.bool());
        let gate = world.broker.gate.get_or_insert_default();
        let report = |input| Some(Input::Gate(GATE.into(), input));
        match effect {
            GateEffect::Open(row) => {
                self.consumer.get_or_insert(id);
                self.row = Some(row);
            }
            GateEffect::Taken(Verdict { count, moved, .. }) => {
                let unacked = Vec::from_iter(moved.iter().filter(|_| fails).map(|(at, ..)| *at));
                for (_, no, message) in moved.into_iter().filter(|_| has_arrived) {
                    gate.overflow.entry(no).or_default().push_back(message);
                }
                let acked = (0..count).rev().filter(|at| !unacked.contains(at));
                for at in acked.filter(|_| !Planted::AckGatedEarly.is_in()) {
                    gate.waiting.remove(at);
                }
                if count == self.offered || fails {
                    self.offer_at = again_at;
                }
                self.offered = 0;
            }
            GateEffect::Resume if self.offered == 0 => self.offer_at = again_at,
            GateEffect::Resume => {}
            GateEffect::Read(no, Reading::Back { through }) => {
                self.reading = Some((no, through, false));
            }
            GateEffect::Read(..) => world.oracle.breach("nobody exports".into()),
            GateEffect::TakenBack(Verdict { count, .. }) => {
                let (no, ..) = self.reading.take().unwrap();
                gate.overflow.get_mut(&no).unwrap().drain(..count);
                (gate.reader, gate.read_back) = (None, gate.read_back + count);
                return report(GateInput::ReadEnded { has_failed: false });
            }
            GateEffect::Forward { jobs, .. } => {
                let arrived = jobs.iter().filter(|_| has_arrived);
                gate.passed.extend(arrived.map(identity));
                let outcome =
                    if fails { Forwarded::Failed("nacked".into()) } else { Forwarded::Passed };
                return report(GateInput::Forwarded(vec![outcome; jobs.len()]));
            }
            GateEffect::Delete => world.oracle.breach("a gate that is in use was deleted".into()),
        }
        None
    }

    /// Whether carrying this out takes a publish, which can fail.
    pub fn publishes(effect: &GateEffect) -> bool {
        match effect {
            GateEffect::Taken(verdict) => !verdict.moved.is_empty(),
            effect => matches!(effect, GateEffect::Forward { .. }),
        }
    }

    pub fn close(&mut self, world: &mut World) {
        let own = std::mem::take(self).consumer;
        let consumers =
            world.broker.gate.iter_mut().flat_map(|it| [&mut it.consumer, &mut it.reader]);
        consumers.for_each(|consumer| _ = consumer.take_if(|it| Some(*it) == own));
    }
}

impl GateQueues {
    /// The identities in its queues.
    pub fn queued(&self) -> impl Iterator<Item = String> {
        let overflowed = self.overflow.values().flatten().filter_map(|message| match message {
            Overflowed::Message { job, .. } => Some(job),
            _ => None,
        });
        self.waiting.iter().chain(overflowed).map(identity)
    }

    pub fn is_empty(&self) -> bool {
        self.queued().next().is_none()
    }

    /// At rest. Every message that has left the queues has passed, each lane's in order, and only a
    /// fault can repeat one.
    pub fn check(&self, has_had_faults: bool) -> Result<(), String> {
        let mut seen = BTreeSet::new();
        let firsts = Vec::from_iter(self.passed.iter().filter(|it| seen.insert(*it)));
        let queued = BTreeSet::from_iter(self.queued());
        let is_lost = |(it, _): &&(String, _)| !seen.contains(it) && !queued.contains(it);
        if let Some((lost, _)) = self.published.iter().find(is_lost) {
            return Err(format!("{lost} never passed its gate"));
        }
        for lane in BTreeSet::from_iter(self.published.iter().filter_map(|it| it.1)) {
            let sent = Vec::from_iter(
                self.published.iter().filter(|it| it.1 == Some(lane)).map(|it| &it.0),
            );
            let passed = Vec::from_iter(firsts.iter().copied().filter(|it| sent.contains(it)));
            if !sent.starts_with(&passed) {
                return Err(format!("a gate changed the order of its messages: {passed:?}"));
            }
        }
        match has_had_faults || firsts.len() == self.passed.len() {
            true => Ok(()),
            false => {
                Err(format!("a message passed its gate twice with no fault: {:?}", self.passed))
            }
        }
    }
}

fn identity(job: &Json) -> String {
    Job::parse(job).unwrap().url
}
