//! Calls that were made together, encoded and ready to join a batch.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use tokio::sync::mpsc::UnboundedSender;

use super::{Error, Hold, Result};
use crate::protocol::{Answer, Brief, Call, Json, Named, Refusal, Token, depth, limits};

/// Larger batches save the broker little, and leave the coordinator idle while they travel.
const FULL_CALLS: usize = 1_000;
const FULL_BYTES: usize = 1 << 20;
const USUAL_TIMEOUT: Duration = Duration::from_secs(30);
const USUAL_WAIT: Duration = Duration::from_secs(60);

/// Where replies go, as many at a time as arrived together. It holds at most one per call made.
pub(crate) type Sink = UnboundedSender<Vec<Reply>>;

/// The end of one call.
pub(crate) struct Reply {
    /// Which of its sender's calls.
    pub number: usize,
    pub answer: Result<Brief>,
    /// The claim that the answer gives. If nobody takes the reply, this releases it.
    pub hold: Option<Hold>,
}

/// How long a call may go unanswered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    /// The default, which ends early when it is plain that no coordinator is there.
    Usual,
    For(Duration),
    Endless,
}

/// How calls may travel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    Batched,
    Lone,
    Admin,
}

pub(super) struct Parcel {
    pub route: Route,
    pub slots: Vec<Slot>,
    /// Every call's JSON, end to end.
    pub text: Vec<u8>,
    /// `None` if the calls are made only for their effect.
    pub sink: Option<Sink>,
    pub patience: Patience,
    since: Instant,
    /// The longest that any of the calls may wait in line.
    wait: Duration,
}

/// One call of a parcel.
pub(super) struct Slot {
    pub number: usize,
    pub text: Range<usize>,
    /// Whether it still needs its final answer.
    pub is_open: bool,
    /// The job, if the answer may give a claim on it.
    pub claims: Option<Json>,
    /// The claim that it was given last, by which a repeated answer is told from a new grant.
    pub token: Option<Token>,
}

impl Parcel {
    /// Packs calls in order. Those that would spoil a batch are answered here.
    pub fn pack(
        calls: impl Iterator<Item = Call>,
        first: usize,
        sink: Option<&Sink>,
        patience: Patience,
    ) -> Vec<Parcel> {
        let (mut parcels, mut text) = (Vec::<Parcel>::new(), Vec::with_capacity(256));
        for (call, number) in calls.zip(first..) {
            if let Err(refusal) = encode(&call, &mut text) {
                let reply = Reply { number, answer: Ok(Answer::from(refusal).into()), hold: None };
                sink.map(|sink| sink.send(vec![reply]));
                continue;
            }
            let route = Route::of(&call);
            if !parcels.last().is_some_and(|last| last.load().admits(Load::one(route, &text))) {
                parcels.push(Parcel::new(route, sink.cloned(), patience));
            }
            if let Some(parcel) = parcels.last_mut() {
                parcel.push(call, number, &text);
            }
        }
        parcels
    }

    fn new(route: Route, sink: Option<Sink>, patience: Patience) -> Parcel {
        let (since, wait) = (Instant::now(), Duration::ZERO);
        Parcel { route, slots: Vec::new(), text: Vec::new(), sink, patience, since, wait }
    }

    fn push(&mut self, call: Call, number: usize, text: &[u8]) {
        if let Call::Request { wait, .. } | Call::Submit { wait, .. } | Call::Result { wait, .. } =
            &call
        {
            self.wait = self.wait.max(wait.map_or(USUAL_WAIT, Duration::from));
        }
        let claims = match call {
            Call::Request { job, .. } | Call::Start { job } => Some(job),
            _ => None,
        };
        let start = self.text.len();
        self.text.extend_from_slice(text);
        let text = start..self.text.len();
        self.slots.push(Slot { number, text, is_open: true, claims, token: None });
    }

    pub fn load(&self) -> Load {
        Load { route: self.route, calls: self.slots.len(), bytes: self.text.len() }
    }

    /// Whether its time is up, or its sender has stopped listening.
    pub fn is_given_up(&self, now: Instant, is_in_line: bool) -> bool {
        let wait = if is_in_line { self.wait } else { Duration::ZERO };
        let age = now.saturating_duration_since(self.since);
        let is_late = match self.patience {
            Patience::Usual => age >= USUAL_TIMEOUT + wait,
            Patience::For(timeout) => age >= timeout + wait,
            Patience::Endless => false,
        };
        is_late || self.sink.as_ref().is_some_and(Sink::is_closed)
    }

    /// Ends the calls that are still open, and returns how many they were.
    pub fn fail(&mut self, error: &Error) -> usize {
        let open = self.slots.iter_mut().filter(|slot| slot.is_open);
        let replies: Vec<_> = open
            .map(|slot| {
                slot.is_open = false;
                Reply { number: slot.number, answer: Err(error.clone()), hold: None }
            })
            .collect();
        let count = replies.len();
        self.deliver(replies);
        count
    }

    pub fn deliver(&self, replies: Vec<Reply>) {
        if let Some(sink) = self.sink.as_ref().filter(|_| !replies.is_empty()) {
            // A sender that has gone leaves the replies to be dropped, which releases their claims.
            let _ = sink.send(replies);
        }
    }
}

fn encode(call: &Call, text: &mut Vec<u8>) -> Result<(), Refusal> {
    text.clear();
    serde_json::to_writer(&mut *text, &Named { call, call_id: None })
        .map_err(|error| Refusal::bad(format!("the call cannot be written as JSON: {error}")))?;
    if text.len() + "[]".len() > limits::BODY_BYTES {
        let bytes = text.len();
        return Err(Refusal::too_large(format!("the call has {bytes} bytes; shorten it to 4 MiB")));
    }
    let brackets = || text.iter().filter(|byte| matches!(byte, b'[' | b'{')).count();
    if text.len() > 2 * limits::DEPTH
        && brackets() > limits::DEPTH
        && depth(&String::from_utf8_lossy(text)) > limits::DEPTH
    {
        return Err(Refusal::too_large("a call nests at most 64 levels deep; flatten it"));
    }
    Ok(())
}

impl Route {
    fn of(call: &Call) -> Route {
        match (call.is_lone(), call.is_admin()) {
            (false, _) => Route::Batched,
            (true, false) => Route::Lone,
            (true, true) => Route::Admin,
        }
    }
}

/// How much of a message some calls take.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub route: Route,
    pub calls: usize,
    bytes: usize,
}

impl Load {
    fn one(route: Route, text: &[u8]) -> Load {
        Load { route, calls: 1, bytes: text.len() }
    }

    pub fn admits(self, more: Load) -> bool {
        let both = self.plus(more);
        (self.route, more.route) == (Route::Batched, Route::Batched)
            && both.calls <= FULL_CALLS
            && both.bytes <= FULL_BYTES
    }

    pub fn plus(self, more: Load) -> Load {
        Load { calls: self.calls + more.calls, bytes: self.bytes + more.bytes, ..self }
    }
}
