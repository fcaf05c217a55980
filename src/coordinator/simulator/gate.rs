//! One gate: its queue and its target in the broker, and a coordinator's connections to them.

use std::collections::{BTreeSet, VecDeque};

use super::{Planted, World, workload::GATE};
use crate::{
    coordinator::rules::{Forwarded, GateEffect, GateInput, Input},
    protocol::{Job, Json, Time},
};

const OFFERED_AT_ONCE: usize = 3;

#[derive(Default)]
pub(super) struct GateQueues {
    /// Each message as its job, until it is acked.
    pub waiting: VecDeque<Json>,
    /// The single active consumer.
    consumer: Option<u64>,
    /// Each identity once, and whether it must keep its place: it has no lane and no delay.
    pub published: Vec<(String, bool)>,
    /// What has reached the target.
    pub passed: Vec<String>,
}

/// A coordinator's side.
#[derive(Default)]
pub(super) struct GateLink {
    consumer: Option<u64>,
    /// When it may offer messages. Never, while an offer has no answer.
    offer_at: Time,
}

impl GateLink {
    pub fn offer(&mut self, world: &mut World) -> Option<Input<'static>> {
        let (gate, consumer) = (world.broker.gate.as_mut()?, self.consumer?);
        let is_active = *gate.consumer.get_or_insert(consumer) == consumer;
        if !is_active || self.offer_at > world.now || gate.waiting.is_empty() {
            return None;
        }
        self.offer_at = Time::NEVER;
        let offers = gate.waiting.iter().take(OFFERED_AT_ONCE).cloned().map(Ok).collect();
        if Planted::AckGatedEarly.is_in() {
            gate.waiting.drain(..gate.waiting.len().min(OFFERED_AT_ONCE));
        }
        Some(Input::Gate(GATE.into(), GateInput::Offered(offers)))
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
        match effect {
            GateEffect::Open(_) => _ = self.consumer.get_or_insert(id),
            GateEffect::Taken { count, .. } => {
                gate.waiting.drain(..if Planted::AckGatedEarly.is_in() { 0 } else { count });
                self.offer_at = again_at;
            }
            GateEffect::Forward { jobs, .. } => {
                let arrived = jobs.iter().filter(|_| has_arrived);
                gate.passed.extend(arrived.map(|job| Job::parse(job).unwrap().url));
                let outcome =
                    if fails { Forwarded::Failed("nacked".into()) } else { Forwarded::Passed };
                return Some(Input::Gate(
                    GATE.into(),
                    GateInput::Forwarded(vec![outcome; jobs.len()]),
                ));
            }
            GateEffect::Delete => world.oracle.breach("a gate that is in use was deleted".into()),
        }
        None
    }

    pub fn close(&mut self, world: &mut World) {
        let own = std::mem::take(self).consumer;
        world
            .broker
            .gate
            .iter_mut()
            .for_each(|gate| _ = gate.consumer.take_if(|it| Some(*it) == own));
    }
}

impl GateQueues {
    /// At rest. Every message that has left the queue has passed, in order, and only a fault can repeat one.
    pub fn check(&self, has_had_faults: bool) -> Result<(), String> {
        let mut seen = BTreeSet::new();
        let firsts = Vec::from_iter(self.passed.iter().filter(|it| seen.insert(*it)));
        let waiting = Vec::from_iter(self.waiting.iter().map(|job| Job::parse(job).unwrap().url));
        let left = Vec::from_iter(
            self.published.iter().filter(|it| seen.contains(&it.0) || !waiting.contains(&it.0)),
        );
        if let Some((lost, _)) = left.iter().find(|(it, _)| !seen.contains(it)) {
            return Err(format!("{lost} never passed its gate"));
        }
        let in_order = Vec::from_iter(left.iter().filter(|it| it.1).map(|it| &it.0));
        if !firsts.iter().filter(|it| in_order.contains(it)).eq(&in_order) {
            return Err(format!("a gate changed the order of its messages: {firsts:?}"));
        }
        match has_had_faults || firsts.len() == self.passed.len() {
            true => Ok(()),
            false => {
                Err(format!("a message passed its gate twice with no fault: {:?}", self.passed))
            }
        }
    }
}
