//! What really happened, whatever the coordinators believe.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{caller::calls, state::Snapshot};
use crate::{
    coordinator::store::{Name, Work},
    protocol::{Amounts, Job, Json, Key, Span, State, Time, Token},
};

#[derive(Default)]
pub(super) struct Facts {
    pub dead_callers: BTreeSet<Name>,
    /// Claims that their holders have reported on.
    pub reported: BTreeSet<Token>,
    /// What those reports say was spent.
    pub spent: BTreeMap<Token, Amounts>,
    /// Claims whose answers the broker has returned.
    pub returned: BTreeSet<Token>,
    /// When each submit was first sent, by its payload.
    pub submitted: BTreeMap<u64, Time>,
    /// The payloads of submits that came more than once, with no number and no mark.
    pub resent_unnumbered: BTreeSet<u64>,
    /// When the first such report reached an inbox.
    pub arrivals: BTreeMap<Token, Arrival>,
    /// Works that someone has cancelled, replayed, or called done without a claim.
    pub disturbed: BTreeSet<Key>,
    pub cancelled_lanes: BTreeSet<Name>,
    /// When each job was published that no worker has been handed yet.
    pub undelivered: BTreeMap<Key, Time>,
    /// The ids in the history's stream, without the repeats.
    pub history: Vec<Token>,
    pub repeated_endings: usize,
    pub queued_for: Span,
    pub last_fault: Time,
    pub has_clock_jumped: bool,
    pub power_cuts: usize,
    /// How often a leader has found more in the synced tail than a crash would leave.
    pub restorations: usize,
    pub fast_messages: usize,
    pub recalls: usize,
    pub read_back: usize,
    pub reconnects: usize,
    pub refused_as_full: usize,
    pub broken_leaders: usize,
    pub calls_set_aside: usize,
    /// Past its reserve, a store keeps no receipts.
    pub may_lose_receipts: bool,
}

#[derive(Clone)]
pub(super) struct Arrival {
    pub at: Time,
    /// The fast inbox that it came to, if any. What is there is lost with its coordinator.
    pub fast_inbox: Option<Name>,
}

impl Facts {
    pub fn note_call(&mut self, call: &Value, now: Time) {
        if let Some(token) = call["token"].as_u64() {
            self.reported.insert(token);
            if let Ok(spent) = serde_json::from_value(call["spent"].clone()) {
                self.spent.insert(token, spent);
            }
        } else if matches!(call["op"].as_str(), Some("cancel" | "forget" | "done" | "replay")) {
            self.disturbed.insert(Job::parse(&Json::of(&call["job"])).unwrap().locate().0);
        } else if let Some(payload) = call["job"]["payload"].as_u64() {
            self.submitted.entry(payload).or_insert(now);
        } else if call["op"] == "cancel_lane" {
            self.cancelled_lanes.extend(call["lane"].as_str().map(Name::from));
        }
    }

    pub fn note_unnumbered_repeat(&mut self, body: &[u8]) {
        let submits = calls(body).into_iter().filter_map(|it| it["job"]["payload"].as_u64());
        self.resent_unnumbered.extend(submits);
    }

    /// Whether anyone has asked to end this work. Only a job that is kept says what its lane is.
    pub fn may_be_cancelled(&self, state: &Snapshot, key: Key, work: &Work) -> bool {
        let is_queued = work.state() == State::Queued;
        let is_its = |lane: &Name| work.job().map_or(is_queued, |job| job.route.lane == *lane);
        self.disturbed.contains(&key)
            || self.cancelled_lanes.iter().any(is_its)
            || state.is_in_a_cancelled_flow(key)
    }

    pub fn note_arrival(&mut self, calls: &[Value], arrival: Arrival) {
        for token in calls.iter().filter_map(|call| call["token"].as_u64()) {
            self.arrivals.entry(token).or_insert_with(|| arrival.clone());
        }
    }
}
