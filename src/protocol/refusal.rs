//! Why a call is refused.

use serde::{Deserialize, Serialize};

/// Why the coordinator refused a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorCode {
    /// The call is malformed.
    BadRequest,
    /// The call, or one of its fields, is past a limit.
    TooLarge,
    /// The caller does not hold the claim that it speaks of.
    NotHolder,
    /// A claim needs a reply queue that can be watched.
    NeedsReplyQueue,
    /// The coordinator may not publish to the job's queue.
    QueueNotAllowed,
    /// There is no such flow or dead job.
    NotFound,
    /// Stored state is at its limit. The only error worth retrying.
    Full,
    /// The job's lane has accepted as many new jobs as its budget allows.
    OverBudget = 8,
    /// `take` from a caller whose reply queue is not bound to the kind's exchange.
    NotBound,
    /// A code from a newer coordinator.
    #[serde(other)]
    #[doc(hidden)]
    // It must come last for serde, and keep its released number for `as`.
    Unknown = 7,
}

/// An error answer, before it is one. The message names the cause and the cure.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Refusal {
    pub code: ErrorCode,
    pub message: String,
}

impl Refusal {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Refusal {
        Refusal { code, message: message.into() }
    }

    pub fn bad(message: impl Into<String>) -> Refusal {
        Refusal::new(ErrorCode::BadRequest, message)
    }

    pub fn too_large(message: impl Into<String>) -> Refusal {
        Refusal::new(ErrorCode::TooLarge, message)
    }
}
