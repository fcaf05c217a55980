//! What the calls that list things return, an item per type.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Counts, FlowState, Json, Key, Span, State, Time};

/// The answer to `status`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overview {
    pub leader: String,
    pub version: String,
    pub epoch: u64,
    pub since: Time,
    pub standbys: Vec<Standby>,
    pub states: BTreeMap<State, u64>,
    pub stored_bytes: u64,
    pub max_stored_bytes: u64,
    /// Those that hold a claim or wait for one.
    pub callers: u64,
    pub waiters: u64,
    /// Those with jobs held or running, or with settings.
    pub lanes: u64,
    pub flows: u64,
    pub schedules: u64,
    /// Whether the broker's events reach the leader. Without them it relies on probes alone.
    pub hears_events: bool,
    pub totals: Totals,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standby {
    pub name: String,
    /// How many journal records it had yet to read when it last spoke.
    pub lag: u64,
    pub seen: Time,
}

/// What has happened since this leader took over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub calls: u64,
    pub errors: u64,
    pub granted: u64,
    pub accepted: u64,
    pub duplicates: u64,
    pub started: u64,
    pub done: u64,
    pub failed: u64,
    pub throttled: u64,
    pub dead: u64,
    pub deaths: u64,
}

/// A run that did not end in `done`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Setback {
    pub at: Time,
    pub error: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lane {
    pub lane: String,
    /// Jobs that wait only for the lane.
    pub held: u64,
    pub running: u64,
    /// The limits in force, its own or the defaults.
    pub rate: Option<f64>,
    pub concurrency: Option<u32>,
    pub learned_rate: Option<f64>,
    pub paused: bool,
    pub until: Option<Time>,
    /// It runs one job at a time until one succeeds.
    pub on_trial: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Caller {
    pub caller: String,
    pub claims: u64,
    pub waiting: u64,
    pub reachable: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dead {
    pub key: Key,
    pub since: Time,
    pub error: String,
    pub job: Json,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    pub id: String,
    /// `chain` or `group`.
    pub kind: String,
    pub state: FlowState,
    pub open: bool,
    pub counts: Counts,
    pub since: Time,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub key: Key,
    pub url: String,
    /// `done` or `dead`, once it has ended.
    pub outcome: Option<State>,
    pub result: Option<Json>,
    pub error: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    pub name: String,
    pub cron: Option<String>,
    pub zone: Option<String>,
    pub every: Option<Span>,
    pub job: Json,
    /// Its next few ticks.
    pub next: Vec<Time>,
    pub last_run: Option<Time>,
    /// Why its last tick made no run.
    pub error: Option<String>,
}
