//! What really happened, whatever the coordinators believe.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::{
    coordinator::store::Name,
    protocol::{Job, Json, Key, Span, Time, Token},
};

#[derive(Default)]
pub(super) struct Facts {
    pub dead_callers: BTreeSet<Name>,
    /// Claims that their holders have reported on.
    pub reported: BTreeSet<Token>,
    /// Claims whose answers the broker has returned.
    pub returned: BTreeSet<Token>,
    /// The payloads of submits that were sent more than once, with no number.
    pub resent_unnumbered: BTreeSet<u64>,
    /// When the first such report reached an inbox.
    pub arrivals: BTreeMap<Token, Arrival>,
    /// Works that someone has cancelled, replayed, or called done without a claim.
    pub disturbed: BTreeSet<Key>,
    pub cancelled_lanes: BTreeSet<Name>,
    /// When each job was published that no worker has been handed yet.
    pub undelivered: BTreeMap<Key, Time>,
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
    pub fn note_call(&mut self, call: &Value) {
        if let Some(token) = call["token"].as_u64() {
            self.reported.insert(token);
        } else if matches!(call["op"].as_str(), Some("cancel" | "forget" | "done" | "replay")) {
            self.disturbed.insert(Job::parse(&Json::of(&call["job"])).unwrap().locate().0);
        } else if call["op"] == "cancel_lane" {
            self.cancelled_lanes.extend(call["lane"].as_str().map(Name::from));
        }
    }

    pub fn note_arrival(&mut self, calls: &[Value], arrival: Arrival) {
        for token in calls.iter().filter_map(|call| call["token"].as_u64()) {
            self.arrivals.entry(token).or_insert_with(|| arrival.clone());
        }
    }
}
