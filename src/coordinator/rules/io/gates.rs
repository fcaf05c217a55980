//! What a gate's rules and its connections tell each other.

use std::sync::Arc;

use crate::{
    coordinator::store::{Gate, Target},
    protocol::Json,
};

/// A message from a gate's queue: its job, or why it cannot be used.
pub(crate) type Offer = Result<Json, String>;

#[derive(Clone, Debug)]
pub(crate) enum GateEffect {
    /// Keep the gate's exchange and queues as this row says, and offer what arrives.
    Open(Gate),
    /// Answers an offer. Its first `count` messages are to be acked, once those of them that are
    /// `refused` are in the queue for that. The rest are to be offered again.
    Taken { count: usize, refused: Vec<(usize, String)> },
    /// Publish these jobs' messages, in order.
    Forward { target: Target, jobs: Vec<Json> },
    /// It is removed and empty, so delete its queues.
    Delete,
}

#[derive(Clone, Debug)]
pub(crate) enum GateInput {
    /// The next messages in its queue. No more come until these are answered.
    Offered(Arc<[Offer]>),
    /// Answers [`GateEffect::Forward`], job by job.
    Forwarded(Vec<Forwarded>),
    /// What the broker showed, after its topology was made to match this row.
    Observed(Gate, Observation),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Forwarded {
    Passed,
    /// It is in the queue for refused messages.
    Refused,
    /// It is to be sent again.
    Failed(Arc<str>),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Observation {
    /// Its exchange exists, or for a removed gate, does not.
    pub is_in_place: bool,
    /// Messages that are ready in its queue, and in its queue for refused ones.
    pub backlog: u64,
    pub refused: u64,
    /// No message is in its queue, or between there and the journal.
    pub is_empty: bool,
    pub error: Option<String>,
}
