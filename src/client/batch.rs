//! One message's calls, from when it is first sent until nothing more can come of it.

use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;

use super::{
    Error, Hold, Patience, Reply,
    parcel::{Parcel, Route, Slot},
};
use crate::protocol::{Brief, Json, Key, Status, Token};

pub(super) const RESEND_AFTER: Duration = Duration::from_secs(5);
/// How long an ended batch is kept if it may still be granted a claim, so as to release that.
const LINGER_FOR: Duration = Duration::from_secs(600);
/// A call is known by its correlation id and index, so a resend fills the places of ended calls.
const FILLER: &[u8] = br#"{"op":"ping"}"#;

pub(super) struct Batch {
    parcels: Vec<Parcel>,
    open: usize,
    /// Its place among the messages in flight, until the coordinator first answers it.
    window: Option<OwnedSemaphorePermit>,
    sent: Option<Instant>,
    /// Whether answers may come after every call has ended.
    may_echo: bool,
}

impl Batch {
    pub fn new(parcels: Vec<Parcel>, window: Option<OwnedSemaphorePermit>) -> Batch {
        let open = parcels.iter().map(|parcel| parcel.slots.len()).sum();
        Batch { parcels, open, window, sent: None, may_echo: false }
    }

    pub fn route(&self) -> Route {
        self.parcels.first().map_or(Route::Batched, |parcel| parcel.route)
    }

    /// How many tasks each await one call of it. A worker's calls have endless patience, and are
    /// not counted: it gathers them itself.
    pub fn waiting_tasks(&self) -> usize {
        let is_waiting = |parcel: &&Parcel| {
            parcel.patience != Patience::Endless && matches!(&*parcel.slots, [one] if one.is_open)
        };
        self.parcels.iter().filter(is_waiting).count()
    }

    pub fn is_open(&self) -> bool {
        self.open > 0
    }

    pub fn is_due(&self, now: Instant, after: Duration) -> bool {
        self.is_open() && self.sent.is_none_or(|sent| now.saturating_duration_since(sent) >= after)
    }

    pub fn is_spent(&self, now: Instant) -> bool {
        let is_recent = |sent| now.saturating_duration_since(sent) < LINGER_FOR;
        let claims = || self.slots().any(|(_, slot)| slot.claims.is_some());
        let lingers = || self.may_echo && self.sent.is_some_and(is_recent) && claims();
        !self.is_open() && !lingers()
    }

    /// The message's body, which counts as sent from now.
    pub fn send(&mut self, now: Instant) -> Vec<u8> {
        self.may_echo |= self.sent.replace(now).is_some();
        let bytes: usize = self.parcels.iter().map(|parcel| parcel.text.len()).sum();
        let mut body = Vec::with_capacity(bytes + self.open + 1);
        let (is_array, mut left) = (self.route() == Route::Batched, self.open);
        body.extend(is_array.then_some(b'['));
        for (parcel, slot) in self.slots() {
            let call = parcel.text.get(slot.text.clone()).filter(|_| slot.is_open);
            body.extend_from_slice(call.unwrap_or(FILLER));
            left -= usize::from(slot.is_open);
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
        mut answers: impl Iterator<Item = Brief>,
        hold: impl Fn(Json, Key, Token) -> Hold,
    ) {
        self.window = None;
        let mut skip = first;
        for parcel in &mut self.parcels {
            let slots = parcel.slots.get_mut(skip..).unwrap_or_default();
            let mut replies = Vec::with_capacity(slots.len().min(answers.size_hint().0));
            for (slot, answer) in slots.iter_mut().zip(&mut answers) {
                // A claim that no open call takes is dropped here, and so released.
                let hold = slot.new_claim(&answer).map(|(job, key, token)| hold(job, key, token));
                if slot.is_open && answer.status != Status::Waiting {
                    slot.is_open = false;
                    replies.push(Reply { number: slot.number, answer: Ok(answer), hold });
                }
            }
            skip = skip.saturating_sub(parcel.slots.len());
            self.open -= replies.len();
            parcel.deliver(replies);
        }
    }

    /// Ends the open calls of the parcels that `picks`, which is also told if they are in line.
    pub fn fail(&mut self, error: &Error, picks: impl Fn(&Parcel, bool) -> bool) {
        let is_in_line = self.window.is_none();
        for parcel in self.parcels.iter_mut().filter(|parcel| picks(parcel, is_in_line)) {
            let failed = parcel.fail(error);
            self.open -= failed;
            self.may_echo |= failed > 0;
        }
        if !self.is_open() {
            self.window = None;
        }
    }

    fn slots(&self) -> impl Iterator<Item = (&Parcel, &Slot)> {
        self.parcels.iter().flat_map(|parcel| parcel.slots.iter().map(move |slot| (parcel, slot)))
    }
}

impl Slot {
    fn new_claim(&mut self, answer: &Brief) -> Option<(Json, Key, Token)> {
        let is_grant = matches!(answer.status, Status::Granted | Status::Run);
        let job = self.claims.as_ref().filter(|_| is_grant && answer.token > self.token)?;
        self.token = answer.token;
        Some((job.clone(), answer.key?, answer.token?))
    }
}
