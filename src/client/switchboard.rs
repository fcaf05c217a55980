//! What a client's clones and its connection share: calls to send, calls sent, and claims held.

use std::{
    iter,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use dashmap::DashMap;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use super::{
    Error, Hold, Patience, Revocation, Sink,
    batch::Batch,
    outbox::Outbox,
    parcel::{Parcel, Route},
};
use crate::{
    amqp::{Broker, Connection},
    protocol::{Answer, Brief, Call, Namespace, Notice, Token},
};

/// How many messages may await their first answer. A call finds a free place at once unless the
/// client is busy, and then the calls that gather meanwhile share a message.
const WINDOW: usize = 3;

pub(super) struct Switchboard {
    pub broker: Broker,
    pub namespace: Namespace,
    pub name: String,
    pub connection: watch::Sender<Option<Arc<Connection>>>,
    /// Why there is no connection.
    pub outage: Mutex<Option<Error>>,
    pub was_answered: AtomicBool,
    pub closing: CancellationToken,
    pub closed: CancellationToken,
    pub holds: DashMap<Token, Arc<Revocation>>,
    outbox: Outbox,
    window: Arc<Semaphore>,
    /// By correlation id.
    pending: DashMap<u64, Batch>,
    next_id: AtomicU64,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Switchboard {
    pub fn new(broker: Broker, namespace: Namespace, name: String) -> Switchboard {
        Switchboard {
            broker,
            namespace,
            name,
            connection: watch::Sender::new(None),
            outage: Mutex::default(),
            was_answered: AtomicBool::new(false),
            closing: CancellationToken::new(),
            closed: CancellationToken::new(),
            holds: DashMap::with_shard_amount(4),
            outbox: Outbox::default(),
            window: Arc::new(Semaphore::new(WINDOW)),
            pending: DashMap::with_shard_amount(4),
            next_id: AtomicU64::new(0),
        }
    }

    pub fn post(
        &self,
        calls: impl Iterator<Item = Call>,
        first: usize,
        sink: Option<&Sink>,
        patience: Patience,
    ) {
        self.outbox.post(Parcel::pack(calls, first, sink, patience));
        if self.closed.is_cancelled() {
            self.fail(&Error::Closed, |_, _| true);
        }
    }

    /// Makes a batch of what has been posted, once there is some and it may go. Safe to cancel.
    pub async fn next_batch(&self) -> u64 {
        let window = self.window.clone().acquire_owned().await.ok();
        let parcels = self.outbox.take().await;
        let id = self.next_id.fetch_add(1, Relaxed);
        self.pending.insert(id, Batch::new(parcels, window));
        id
    }

    /// The batches that have gone unanswered for `after`, oldest first.
    pub fn due(&self, after: Duration) -> Vec<u64> {
        let now = Instant::now();
        let due = self.pending.iter().filter(|batch| batch.is_due(now, after));
        let mut ids: Vec<_> = due.map(|batch| *batch.key()).collect();
        ids.sort_unstable();
        ids
    }

    /// `None` once the batch needs no sending.
    pub fn route(&self, id: u64) -> Option<Route> {
        self.pending.get(&id).filter(|batch| batch.is_open()).map(|batch| batch.route())
    }

    pub fn send(&self, id: u64) -> Option<Vec<u8>> {
        Some(self.pending.get_mut(&id).filter(|batch| batch.is_open())?.send(Instant::now()))
    }

    pub fn is_idle(&self) -> bool {
        self.outbox.is_empty() && !self.pending.iter().any(|batch| batch.is_open())
    }

    /// Takes an array of answers, one late answer with its index, or one for the whole message.
    pub fn answer(self: &Arc<Self>, id: u64, body: &[u8]) {
        self.was_answered.store(true, Relaxed);
        let hold = |job, key, token| Hold::new(self.clone(), job, key, token);
        self.with_batch(id, |batch| {
            let tasks = batch.waiting_tasks();
            let text =
                str::from_utf8(body).map_or_else(|_| String::from_utf8_lossy(body), Into::into);
            let read = if text.trim_start().starts_with('[') {
                Brief::read_all(&text).map(|answers| batch.answer(0, answers.into_iter(), hold))
            } else {
                serde_json::from_str::<Answer>(&text).map(|answer| match answer.index {
                    Some(index) => batch.answer(index as usize, iter::once(answer.into()), hold),
                    None => batch.answer(0, iter::repeat(answer.into()), hold),
                })
            };
            match read {
                Ok(()) => self.outbox.expect(tasks - batch.waiting_tasks()),
                Err(cause) => batch.fail(&Error::unreadable(cause), |_, _| true),
            }
        });
    }

    /// Takes a message that answers no call. Probes, and events of the future, mean nothing here.
    pub fn notice(&self, body: &[u8]) {
        if let Ok(Notice::Revoked { token, reason, .. }) = serde_json::from_slice(body)
            && let Some(revocation) = self.holds.get(&token)
        {
            revocation.order(reason);
        }
    }

    pub fn fail_batch(&self, id: u64, error: &Error) {
        self.with_batch(id, |batch| batch.fail(error, |_, _| true));
    }

    fn with_batch(&self, id: u64, change: impl FnOnce(&mut Batch)) {
        self.pending.remove_if_mut(&id, |_, batch| {
            change(batch);
            batch.is_spent(Instant::now())
        });
    }

    /// Ends the calls of every parcel that `picks`, which is also told if they are in line.
    pub fn fail(&self, error: &Error, picks: impl Fn(&Parcel, bool) -> bool) {
        let now = Instant::now();
        self.pending.retain(|_, batch| {
            batch.fail(error, &picks);
            !batch.is_spent(now)
        });
        // Failing can drop a claim, which posts its release, so the outbox must not be locked.
        for mut parcel in self.outbox.remove(|parcel| picks(parcel, false)) {
            parcel.fail(error);
        }
    }

    /// Why calls go unanswered, as far as can be seen from here.
    pub fn silence(&self) -> Error {
        match &*self.connection.borrow() {
            Some(connection) if connection.is_blocked() => Error::Broker(
                "RabbitMQ takes no messages while its memory or disk alarm lasts; free some".into(),
            ),
            Some(_) => Error::NoCoordinator { namespace: self.namespace.to_string() },
            None => lock(&self.outage).clone().unwrap_or(Error::Closed),
        }
    }
}
