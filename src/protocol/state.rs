//! Where a work or a flow stands.

use serde::{Deserialize, Serialize};

/// Where a work stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Unknown, or no longer remembered: anyone may do it.
    Absent,
    /// A producer holds the right to enqueue it.
    Requested,
    /// In a queue, or waiting only for its turn to enter one.
    Queued,
    /// Kept by the coordinator: delayed, backing off, or behind a lane's limit.
    Held,
    /// A worker holds the right to run it.
    Running,
    /// Done, and still fresh.
    Done,
    /// Given up on.
    Dead,
}

/// Where a chain or a group stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FlowState {
    /// Open, or some member has not ended.
    Running,
    /// Closed, and every member has ended.
    Finished,
    /// Cancelled before it finished.
    Cancelled,
}

/// The field `state`, which speaks of a work or of a flow.
// The journal stores these by position, so a new one goes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub(crate) enum AnyState {
    Absent,
    Requested,
    Queued,
    Held,
    Running,
    Done,
    Dead,
    Finished,
    Cancelled,
}

/// A flow's members, by how they ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Counts {
    /// All members so far, ended or not.
    pub total: u64,
    /// Those that are done.
    pub done: u64,
    /// Those that are dead, or became absent unfinished.
    pub dead: u64,
}

impl State {
    pub(crate) const ALL: [State; 7] = [
        State::Absent,
        State::Requested,
        State::Queued,
        State::Held,
        State::Running,
        State::Done,
        State::Dead,
    ];

    /// Whether the work is neither absent nor finished.
    pub(crate) fn is_under_way(self) -> bool {
        !matches!(self, State::Absent | State::Done | State::Dead)
    }
}

impl From<State> for AnyState {
    fn from(state: State) -> AnyState {
        match state {
            State::Absent => AnyState::Absent,
            State::Requested => AnyState::Requested,
            State::Queued => AnyState::Queued,
            State::Held => AnyState::Held,
            State::Running => AnyState::Running,
            State::Done => AnyState::Done,
            State::Dead => AnyState::Dead,
        }
    }
}

impl From<FlowState> for AnyState {
    fn from(state: FlowState) -> AnyState {
        match state {
            FlowState::Running => AnyState::Running,
            FlowState::Finished => AnyState::Finished,
            FlowState::Cancelled => AnyState::Cancelled,
        }
    }
}
