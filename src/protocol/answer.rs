//! What the coordinator says back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    Counts, Each, ErrorCode, FlowState, Json, Key, Refusal, State, Time, Token,
    listing::{Attempt, FirstJob, Setback, WaitsFor},
    state::AnyState,
};

pub(super) const BUSY: &str = "another caller is still enqueueing this work; submit it again";

/// An answer. Which fields it has depends on the call and the status.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct Answer {
    pub status: Status,
    pub key: Option<Key>,
    pub state: Option<AnyState>,
    pub token: Option<Token>,
    pub attempt: Option<u32>,
    pub crashes: Option<u32>,
    /// What stands for the job's ticket, if it has none or is a replay: the same on every retry.
    pub acceptance: Option<Token>,
    /// The `state` that an earlier run has saved.
    pub checkpoint: Option<Json>,
    pub progress: Option<Json>,
    /// What `take` has claimed.
    pub runs: Option<Vec<TakenRun>>,
    pub since: Option<Time>,
    pub until: Option<Time>,
    pub fresh_until: Option<Time>,
    pub holder: Option<String>,
    pub waiters: Option<u64>,
    pub lane: Option<String>,
    pub queue: Option<String>,
    /// Why a work is held.
    pub reason: Option<String>,
    pub limit: Option<Box<WaitsFor>>,
    pub expires_at: Option<Time>,
    /// The job that `inspect` was given has a ticket, and has ended or been replaced.
    pub stale: Option<bool>,
    /// The job is `sensitive`, so its result is not to be shown.
    pub sensitive: Option<bool>,
    /// In an ordered lane, the job that this one waits behind.
    pub behind: Option<Box<FirstJob>>,
    pub setbacks: Option<Vec<Setback>>,
    pub attempts: Option<Vec<Attempt>>,
    pub result: Option<Json>,
    pub result_dropped: Option<bool>,
    pub error: Option<String>,
    pub code: Option<ErrorCode>,
    pub message: Option<String>,
    pub version: Option<String>,
    pub epoch: Option<u64>,
    /// The routing key of the leader's fast inbox.
    pub fast_inbox: Option<String>,
    pub states: Option<BTreeMap<State, u64>>,
    pub counts: Option<Counts>,
    /// How many jobs the call was about.
    pub count: Option<u64>,
    /// How many members a group has left out.
    pub over_budget: Option<u64>,
    pub open: Option<bool>,
    pub next: Option<Time>,
    /// A page of one of the [`listing`](super::listing) types.
    pub items: Option<Json>,
    /// Jobs that `list_jobs` cannot look at, since only their queue has them.
    pub unlisted: Option<u64>,
    /// What `show_job` has found.
    pub job: Option<Json>,
    /// The `after` of the next page, if there is one.
    pub cursor: Option<String>,
    /// A [`listing::Overview`](super::listing::Overview).
    pub overview: Option<Json>,
    /// What became of each of a list of URLs.
    pub each: Option<Box<Each>>,
    pub call_id: Option<String>,
    pub index: Option<u32>,
}

/// A job with the claim to run it.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct TakenRun {
    pub key: Key,
    pub token: Token,
    pub attempt: u32,
    pub crashes: u32,
    /// What stands for the job's ticket, if it has none or is a replay: the same on every retry.
    pub acceptance: Option<Token>,
    /// The `state` that an earlier run has saved.
    pub checkpoint: Option<Json>,
    /// It was claimed before the worker had a slot for it.
    pub early: Option<bool>,
    pub job: Json,
}

// The journal stores these by position, so a new one goes last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub(crate) enum Status {
    #[default]
    Ok,
    Granted,
    Accepted,
    Duplicate,
    Waiting,
    Timeout,
    Stale,
    Run,
    Skip,
    Held,
    Later,
    Done,
    Dead,
    Absent,
    Error,
}

impl Answer {
    pub fn new(status: Status) -> Answer {
        Answer { status, ..Answer::default() }
    }

    pub fn about(status: Status, key: Key) -> Answer {
        Answer { status, key: Some(key), ..Answer::default() }
    }

    pub fn in_state(self, state: impl Into<AnyState>) -> Answer {
        Answer { state: Some(state.into()), ..self }
    }

    /// Why the call, or any part of it, has had no effect.
    pub fn refusal(&self) -> Option<String> {
        match (self.status, &self.each) {
            (Status::Error, _) => self.message.clone(),
            (Status::Timeout, _) if self.state == Some(AnyState::Requested) => Some(BUSY.into()),
            (_, each) => each.as_ref()?.refusal(),
        }
    }

    /// The run that a `start` for this job was granted.
    pub fn run_of(&self, job: Json) -> Option<TakenRun> {
        let (key, token, attempt, crashes) = (self.key?, self.token?, self.attempt?, self.crashes?);
        Some(TakenRun {
            key,
            token,
            attempt,
            crashes,
            acceptance: self.acceptance,
            checkpoint: self.checkpoint.clone(),
            early: None,
            job,
        })
    }

    pub fn work_state(&self) -> Option<State> {
        State::ALL.into_iter().find(|&state| self.state == Some(state.into()))
    }

    pub fn flow_state(&self) -> Option<FlowState> {
        let all = [FlowState::Running, FlowState::Finished, FlowState::Cancelled];
        all.into_iter().find(|&state| self.state == Some(state.into()))
    }
}

impl From<Refusal> for Answer {
    fn from(Refusal { code, message }: Refusal) -> Answer {
        Answer { code: Some(code), message: Some(message), ..Answer::new(Status::Error) }
    }
}

/// As `start` answers it, whose caller has the job already.
impl From<TakenRun> for Answer {
    fn from(run: TakenRun) -> Answer {
        let TakenRun { key, token, attempt, crashes, acceptance, checkpoint, .. } = run;
        let (token, attempt, crashes) = (Some(token), Some(attempt), Some(crashes));
        Answer {
            token,
            attempt,
            crashes,
            acceptance,
            checkpoint,
            ..Answer::about(Status::Run, key)
        }
    }
}
