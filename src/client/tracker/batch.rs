//! One message's calls, from when it is first sent until all have ended.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::OwnedSemaphorePermit;

use super::{
    chunk::{Chunk, PendingCall, Reply, Route, Timeout},
    claims::Claims,
};
use crate::{
    client::Error,
    protocol::{Answer, Status},
};

/// The coordinator knows a call by its correlation id and index. So in a resend, this takes the
/// place of each call that has ended.
const FILLER: &[u8] = br#"{"op":"ping"}"#;

pub(super) struct Batch {
    chunks: Vec<Chunk>,
    open: usize,
    /// Its place among the messages in flight, until the coordinator first answers it.
    window: Option<OwnedSemaphorePermit>,
    sent: Option<Instant>,
}

impl Batch {
    pub fn new(chunks: Vec<Chunk>, window: OwnedSemaphorePermit) -> Batch {
        let open = chunks.iter().map(|chunk| chunk.calls.len()).sum();
        Batch { chunks, open, window: Some(window), sent: None }
    }

    pub fn route(&self) -> Route {
        self.chunks.first().map_or(Route::Batched, |chunk| chunk.route)
    }

    /// How many tasks each await a single call of it. A worker's calls, which never time out, are
    /// not counted, because a worker batches them itself.
    pub fn waiting_tasks(&self) -> usize {
        let is_single = |chunk: &&Chunk| {
            chunk.timeout != Timeout::Never && matches!(&*chunk.calls, [one] if one.is_open)
        };
        self.chunks.iter().filter(is_single).count()
    }

    pub fn is_open(&self) -> bool {
        self.open > 0
    }

    /// Whether a resend of it needs the coordinator to remember its first answers.
    pub fn needs_receipt(&self) -> bool {
        self.calls().any(|(_, pending)| pending.is_open && !pending.is_safe_to_repeat)
    }

    pub fn is_due(&self, now: Instant, after: Duration) -> bool {
        self.is_open() && self.sent.is_none_or(|sent| now.saturating_duration_since(sent) >= after)
    }

    /// The message's body, which counts as sent from now.
    pub fn send(&mut self, now: Instant) -> Vec<u8> {
        self.sent = Some(now);
        let bytes: usize = self.chunks.iter().map(|chunk| chunk.text.len()).sum();
        let mut body = Vec::with_capacity(bytes + self.open + 1);
        let (is_array, mut left) = (self.route() == Route::Batched, self.open);
        body.extend(is_array.then_some(b'['));
        for (chunk, pending) in self.calls() {
            let call = chunk.text.get(pending.text.clone()).filter(|_| pending.is_open);
            body.extend_from_slice(call.unwrap_or(FILLER));
            left -= usize::from(pending.is_open);
            if left == 0 {
                break;
            }
            body.push(b',');
        }
        body.extend(is_array.then_some(b']'));
        body
    }

    /// Takes the answers to the calls from index `first` on.
    pub fn answer(
        &mut self,
        first: usize,
        mut answers: impl Iterator<Item = Answer>,
        claims: &Arc<Claims>,
    ) {
        self.window = None;
        let mut skip = first;
        for chunk in &mut self.chunks {
            let calls = chunk.calls.get_mut(skip..).unwrap_or_default();
            let mut replies = Vec::with_capacity(calls.len().min(answers.size_hint().0));
            for (pending, mut answer) in calls.iter_mut().zip(&mut answers) {
                if !pending.is_open {
                    claims.decline(&answer);
                } else if answer.status != Status::Waiting {
                    pending.is_open = false;
                    let guard =
                        pending.claimed_job.take().and_then(|job| claims.accept(job, &answer));
                    let runs = claims.accept_runs(answer.runs.take().unwrap_or_default());
                    replies.push(Reply { guard, runs, ..Reply::new(pending.number, Ok(answer)) });
                }
            }
            skip = skip.saturating_sub(chunk.calls.len());
            self.open -= replies.len();
            chunk.deliver(replies);
        }
    }

    /// Ends the open calls of each chunk that `picks` chooses. `picks` is also told whether the
    /// coordinator has answered the batch, so that its open calls are waiting there.
    pub fn fail(&mut self, error: &Error, picks: impl Fn(&Chunk, bool) -> bool) {
        let is_waiting = self.window.is_none();
        for chunk in self.chunks.iter_mut().filter(|chunk| picks(chunk, is_waiting)) {
            self.open -= chunk.fail(error);
        }
        if !self.is_open() {
            self.window = None;
        }
    }

    fn calls(&self) -> impl Iterator<Item = (&Chunk, &PendingCall)> {
        self.chunks.iter().flat_map(|chunk| chunk.calls.iter().map(move |pending| (chunk, pending)))
    }
}
