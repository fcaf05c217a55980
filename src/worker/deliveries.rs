//! Deliveries from a queue of the user's own, and their acks.
//!
//! Fetching ahead keeps a worker busy when jobs are quick, and keeps jobs from idle workers when
//! they are slow. So the prefetch is one delivery per free slot until jobs prove quick, and a
//! delivery that has waited too long goes back to the queue.

use std::{
    collections::{BTreeSet, VecDeque},
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use tokio::sync::watch;
use tracing::warn;

use super::run::DeliveredJob;
use crate::amqp::{self, Channel, Connection, Consume, Consumer, Delivery};

/// Jobs are quick while their mean run is shorter than this. Fetching ahead then pays.
const QUICK: Duration = Duration::from_millis(250);
/// Per slot, when jobs are quick: one that is reporting, one that runs, and one that is next.
const PREFETCH_PER_SLOT: usize = 3;
const KEEP_WAITING_FOR: Duration = Duration::from_secs(1);

/// Names a delivery. It is void once its channel is gone, so it never acks another by mistake.
#[derive(Clone, Copy)]
pub(super) struct DeliveryId {
    inbound: u64,
    tag: u64,
    arrived: Instant,
}

/// What the worker's slots are doing.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    pub slots: usize,
    pub free: usize,
    pub starting: usize,
    pub reporting: usize,
    pub is_closing: bool,
}

pub(super) struct Deliveries {
    pub queue: String,
    connection: watch::Receiver<Option<Arc<Connection>>>,
    inbound: Option<Inbound>,
    /// Numbers the channels and the consumers.
    serial: u64,
    mean_run: Duration,
    is_quick: bool,
}

/// A channel, and what it has delivered.
struct Inbound {
    serial: u64,
    channel: Channel,
    subscription: Option<Subscription>,
    ready: VecDeque<(u64, Instant, DeliveredJob)>,
    unacked: BTreeSet<u64>,
    to_ack: Vec<u64>,
    last_tag: u64,
}

/// A consumer. Its prefetch is fixed, so asking for another number takes another consumer.
struct Subscription {
    consumer: Consumer,
    prefetch: usize,
    /// Deliveries with a later tag came through it, and count against its prefetch.
    after_tag: u64,
    unacked: usize,
}

impl Deliveries {
    pub fn new(queue: String, connection: watch::Receiver<Option<Arc<Connection>>>) -> Deliveries {
        let mean_run = KEEP_WAITING_FOR;
        Deliveries { queue, connection, inbound: None, serial: 0, mean_run, is_quick: false }
    }

    /// Waits until there is a new delivery, or the channel has failed. Safe to cancel.
    pub async fn arrival(&mut self) {
        let Some(Inbound { subscription: Some(subscription), .. }) = &mut self.inbound else {
            return pending().await;
        };
        let mut next = Some(subscription.consumer.next().await);
        while let (Some(delivery), Some(inbound)) = (next, &mut self.inbound) {
            match delivery {
                Ok(delivery) => inbound.receive(delivery, &self.queue),
                Err(error) => return self.lose(&error),
            }
            next = inbound
                .subscription
                .as_mut()
                .and_then(|subscription| subscription.consumer.try_next());
        }
    }

    pub fn take(&mut self) -> Option<(DeliveryId, DeliveredJob)> {
        let inbound = self.inbound.as_mut()?;
        let (tag, arrived, job) = inbound.ready.pop_front()?;
        Some((DeliveryId { inbound: inbound.serial, tag, arrived }, job))
    }

    /// Undoes [`take`](Deliveries::take), so that closing gives it back to the queue.
    pub fn put_back(&mut self, delivery: DeliveryId, job: DeliveredJob) {
        let is_unacked = |inbound: &&mut Inbound| {
            inbound.serial == delivery.inbound && inbound.unacked.contains(&delivery.tag)
        };
        if let Some(inbound) = self.inbound.as_mut().filter(is_unacked) {
            let at = inbound.ready.partition_point(|(tag, ..)| *tag < delivery.tag);
            inbound.ready.insert(at, (delivery.tag, delivery.arrived, job));
        }
    }

    /// Acks at the next [`sync`](Deliveries::sync). A second time does nothing.
    pub fn ack(&mut self, delivery: DeliveryId) {
        if let Some(inbound) = self.release(delivery) {
            inbound.to_ack.push(delivery.tag);
        }
    }

    /// Sends the delivery to the queue of rejected messages.
    pub fn reject(&mut self, delivery: DeliveryId) {
        if let Some(inbound) = self.release(delivery) {
            send(inbound.channel.reject(delivery.tag));
        }
    }

    fn release(&mut self, delivery: DeliveryId) -> Option<&mut Inbound> {
        let inbound = self.inbound.as_mut().filter(|inbound| inbound.serial == delivery.inbound)?;
        if !inbound.unacked.remove(&delivery.tag) {
            return None;
        }
        if let Some(subscription) = inbound
            .subscription
            .as_mut()
            .filter(|subscription| delivery.tag > subscription.after_tag)
        {
            subscription.unacked -= 1;
        }
        Some(inbound)
    }

    pub fn note_run(&mut self, took: Duration) {
        self.mean_run = (self.mean_run * 7 + took) / 8;
        self.is_quick |= self.mean_run < QUICK;
    }

    /// Sends the acks, and adjusts the prefetch to the demand.
    pub async fn sync(&mut self, demand: Demand) -> amqp::Result<()> {
        let adjusted = self.adjust(demand).await;
        if adjusted.is_err() {
            self.inbound = None;
        }
        adjusted
    }

    async fn adjust(&mut self, demand: Demand) -> amqp::Result<()> {
        self.inbound.take_if(|inbound| !inbound.channel.is_open());
        if let Some(inbound) = &mut self.inbound {
            inbound.send_acks();
            if demand.is_closing {
                inbound.unsubscribe(&self.queue).await?;
            }
            let longest = if demand.is_closing { Duration::ZERO } else { KEEP_WAITING_FOR };
            let has_waited =
                inbound.ready.front().is_some_and(|(_, at, _)| at.elapsed() >= longest);
            if has_waited && demand.starting == 0 {
                self.give_back().await;
            }
        }
        if demand.is_closing || !self.needs_more(demand) {
            return Ok(());
        }
        self.serial += 1;
        let inbound = match &mut self.inbound {
            Some(inbound) => inbound,
            None => {
                let Some(connection) = self.connection.borrow().clone() else { return Ok(()) };
                self.inbound.insert(Inbound::new(self.serial, connection.channel().await?))
            }
        };
        inbound.unsubscribe(&self.queue).await?;
        let exact = demand.free.saturating_sub(inbound.ready.len());
        let prefetch = if self.is_quick { PREFETCH_PER_SLOT * demand.slots } else { exact };
        inbound.subscribe(&self.queue, prefetch, self.serial).await
    }

    /// Whether the consumer, if there is one, would leave slots idle.
    fn needs_more(&self, demand: Demand) -> bool {
        match self.inbound.as_ref().and_then(|inbound| inbound.subscription.as_ref()) {
            None => demand.free > 0,
            Some(subscription) if self.is_quick => {
                subscription.prefetch < PREFETCH_PER_SLOT * demand.slots
            }
            Some(subscription) => {
                demand.free
                    > subscription.prefetch.saturating_sub(subscription.unacked) + demand.reporting
            }
        }
    }

    /// Closing the channel requeues all that it holds, so what has started is acked first. The
    /// coordinator has a copy of those.
    async fn give_back(&mut self) {
        if let Some(inbound) = &mut self.inbound {
            for (tag, ..) in &inbound.ready {
                inbound.unacked.remove(tag);
            }
            inbound.unacked.iter().for_each(|&tag| send(inbound.channel.ack(tag)));
        }
        (self.is_quick, self.mean_run) = (false, KEEP_WAITING_FOR);
        self.close().await;
    }

    pub async fn close(&mut self) {
        if let Some(mut inbound) = self.inbound.take() {
            inbound.send_acks();
            // A blocked broker would not answer.
            let _ = tokio::time::timeout(KEEP_WAITING_FOR, inbound.channel.close()).await;
        }
    }

    /// The broker requeues what the channel held. Running jobs go on: their claims are the
    /// connection's, and `start` skips the copies.
    fn lose(&mut self, error: &amqp::Error) {
        if self.connection.borrow().as_ref().is_some_and(|connection| connection.is_open()) {
            warn!("{error}; consuming {} again", self.queue);
        }
        self.inbound = None;
    }
}

impl Inbound {
    fn new(serial: u64, channel: Channel) -> Inbound {
        let (ready, unacked, to_ack) = Default::default();
        Inbound { serial, channel, subscription: None, ready, unacked, to_ack, last_tag: 0 }
    }

    fn receive(&mut self, Delivery { tag, body, .. }: Delivery, queue: &str) {
        self.last_tag = tag;
        match DeliveredJob::read(body, queue) {
            Ok(job) => {
                self.ready.push_back((tag, Instant::now(), job));
                self.unacked.insert(tag);
                self.subscription.iter_mut().for_each(|subscription| subscription.unacked += 1);
            }
            Err(why) => {
                warn!("a message in {queue} is rejected, because {why}");
                send(self.channel.reject(tag));
            }
        }
    }

    /// One ack covers all that are older than the oldest delivery that must stay unacked.
    fn send_acks(&mut self) {
        let oldest = self.unacked.first().copied();
        let oldest = oldest.into_iter().chain(self.ready.front().map(|(tag, ..)| *tag)).min();
        let is_covered = |tag: &u64| oldest.is_none_or(|oldest| *tag < oldest);
        if let Some(through) = self.to_ack.iter().copied().filter(is_covered).max() {
            send(self.channel.ack_through(through));
        }
        for tag in self.to_ack.drain(..).filter(|tag| !is_covered(tag)) {
            send(self.channel.ack(tag));
        }
    }

    async fn subscribe(&mut self, queue: &str, prefetch: usize, serial: u64) -> amqp::Result<()> {
        if prefetch > 0 {
            // A quorum queue treats a tag that it has seen before as the old consumer.
            let tag = format!("worker {} #{serial}", amqp::process_name());
            let count = Some(u16::try_from(prefetch).unwrap_or(u16::MAX));
            let how = Consume { queue, tag: &tag, prefetch: count, from: None };
            let consumer = self.channel.consume(how).await?;
            self.subscription =
                Some(Subscription { consumer, prefetch, after_tag: self.last_tag, unacked: 0 });
        }
        Ok(())
    }

    async fn unsubscribe(&mut self, queue: &str) -> amqp::Result<()> {
        if let Some(mut subscription) = self.subscription.take() {
            self.channel.cancel(&subscription.consumer).await?;
            while let Ok(delivery) = subscription.consumer.next().await {
                self.receive(delivery, queue);
            }
        }
        Ok(())
    }
}

/// Queues an ack or a reject without waiting for the socket, so that many share a write. One that
/// fails has lost its channel, and the broker delivers its job again.
fn send(frame: impl Future<Output = amqp::Result<()>>) {
    frame.now_or_never();
}
