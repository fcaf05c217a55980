//! Deliveries from a work queue, and their acks.
//!
//! Fetching ahead keeps a worker busy when jobs are quick, and keeps jobs from idle workers when
//! they are slow. So a feed asks for one delivery per free slot until jobs prove quick, and gives
//! back whatever it has kept waiting.

use std::{
    collections::{BTreeSet, VecDeque},
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use tokio::sync::watch;
use tracing::warn;

use super::run::Delivered;
use crate::amqp::{self, Channel, Connection, Consume, Consumer, Delivery};

/// Below this mean, the round trips that fetch the next job cost more than keeping it waiting.
const QUICK: Duration = Duration::from_millis(250);
/// Per slot, when jobs are quick: one that is reporting, one that runs, and one that is next.
const AHEAD: usize = 3;
const KEEP_WAITING_FOR: Duration = Duration::from_secs(1);

/// Names a delivery. It is void once its channel is gone, so it never acks another by mistake.
#[derive(Clone, Copy)]
pub(super) struct Slip {
    line: u64,
    tag: u64,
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

pub(super) struct Feed {
    queue: String,
    connection: watch::Receiver<Option<Arc<Connection>>>,
    line: Option<Line>,
    /// Numbers lines and taps.
    serial: u64,
    mean_run: Duration,
    is_quick: bool,
}

/// A channel, and what it has delivered.
struct Line {
    serial: u64,
    channel: Channel,
    tap: Option<Tap>,
    ready: VecDeque<(u64, Instant, Delivered)>,
    in_hand: BTreeSet<u64>,
    to_ack: Vec<u64>,
    last_tag: u64,
}

/// A consumer. Its prefetch is fixed, so asking for another number takes another consumer.
struct Tap {
    consumer: Consumer,
    prefetch: usize,
    /// Later tags are its own, and count against its prefetch.
    after_tag: u64,
    in_hand: usize,
}

impl Feed {
    pub fn new(queue: String, connection: watch::Receiver<Option<Arc<Connection>>>) -> Feed {
        let mean_run = KEEP_WAITING_FOR;
        Feed { queue, connection, line: None, serial: 0, mean_run, is_quick: false }
    }

    /// Waits until there is something new to take or to tend. Safe to cancel.
    pub async fn arrival(&mut self) {
        let Some(Line { tap: Some(tap), .. }) = &mut self.line else { return pending().await };
        let mut next = Some(tap.consumer.next().await);
        while let (Some(delivery), Some(line)) = (next, &mut self.line) {
            match delivery {
                Ok(delivery) => line.receive(delivery, &self.queue),
                Err(error) => return self.lose(&error),
            }
            next = line.tap.as_mut().and_then(|tap| tap.consumer.try_next());
        }
    }

    pub fn take(&mut self) -> Option<(Slip, Delivered)> {
        let line = self.line.as_mut()?;
        let (tag, _, job) = line.ready.pop_front()?;
        Some((Slip { line: line.serial, tag }, job))
    }

    /// Acks at the next [`tend`](Feed::tend). A second time does nothing.
    pub fn ack(&mut self, slip: Slip) {
        if let Some(line) = self.release(slip) {
            line.to_ack.push(slip.tag);
        }
    }

    /// Sends the delivery to the queue of rejected messages.
    pub fn reject(&mut self, slip: Slip) {
        if let Some(line) = self.release(slip) {
            send(line.channel.reject(slip.tag));
        }
    }

    fn release(&mut self, slip: Slip) -> Option<&mut Line> {
        let line = self.line.as_mut().filter(|line| line.serial == slip.line)?;
        if !line.in_hand.remove(&slip.tag) {
            return None;
        }
        if let Some(tap) = line.tap.as_mut().filter(|tap| slip.tag > tap.after_tag) {
            tap.in_hand -= 1;
        }
        Some(line)
    }

    pub fn note_run(&mut self, took: Duration) {
        self.mean_run = (self.mean_run * 7 + took) / 8;
        self.is_quick |= self.mean_run < QUICK;
    }

    /// Sends the acks, and fits what the broker delivers to the demand.
    pub async fn tend(&mut self, demand: Demand) -> amqp::Result<()> {
        let fitted = self.fit(demand).await;
        if fitted.is_err() {
            self.line = None;
        }
        fitted
    }

    async fn fit(&mut self, demand: Demand) -> amqp::Result<()> {
        self.line.take_if(|line| !line.channel.is_open());
        if let Some(line) = &mut self.line {
            line.send_acks();
            if demand.is_closing {
                line.shut_tap(&self.queue).await?;
            }
            let patience = if demand.is_closing { Duration::ZERO } else { KEEP_WAITING_FOR };
            let is_hoarding = line.ready.front().is_some_and(|(_, at, _)| at.elapsed() >= patience);
            if is_hoarding && demand.starting == 0 {
                self.give_back().await;
            }
        }
        if demand.is_closing || !self.is_short(demand) {
            return Ok(());
        }
        self.serial += 1;
        let line = match &mut self.line {
            Some(line) => line,
            None => {
                let Some(connection) = self.connection.borrow().clone() else { return Ok(()) };
                self.line.insert(Line::new(self.serial, connection.channel().await?))
            }
        };
        line.shut_tap(&self.queue).await?;
        let exact = demand.free.saturating_sub(line.ready.len());
        let prefetch = if self.is_quick { AHEAD * demand.slots } else { exact };
        line.open_tap(&self.queue, prefetch, self.serial).await
    }

    /// Whether the consumer, if there is one, would leave slots idle.
    fn is_short(&self, demand: Demand) -> bool {
        match self.line.as_ref().and_then(|line| line.tap.as_ref()) {
            None => demand.free > 0,
            Some(tap) if self.is_quick => tap.prefetch < AHEAD * demand.slots,
            Some(tap) => demand.free > tap.prefetch.saturating_sub(tap.in_hand) + demand.reporting,
        }
    }

    /// Closing the channel requeues all that it holds, so what has started is acked first. The
    /// coordinator keeps those.
    async fn give_back(&mut self) {
        if let Some(line) = &mut self.line {
            for (tag, ..) in &line.ready {
                line.in_hand.remove(tag);
            }
            line.in_hand.iter().for_each(|&tag| send(line.channel.ack(tag)));
        }
        (self.is_quick, self.mean_run) = (false, KEEP_WAITING_FOR);
        self.close().await;
    }

    pub async fn close(&mut self) {
        if let Some(mut line) = self.line.take() {
            line.send_acks();
            // A blocked broker would not answer.
            let _ = tokio::time::timeout(KEEP_WAITING_FOR, line.channel.close()).await;
        }
    }

    /// The broker requeues what the channel held. Running jobs go on: their claims are the
    /// connection's, and `start` skips the copies.
    fn lose(&mut self, error: &amqp::Error) {
        if self.connection.borrow().as_ref().is_some_and(|connection| connection.is_open()) {
            warn!("{error}; consuming {} again", self.queue);
        }
        self.line = None;
    }
}

impl Line {
    fn new(serial: u64, channel: Channel) -> Line {
        let (ready, in_hand, to_ack) = Default::default();
        Line { serial, channel, tap: None, ready, in_hand, to_ack, last_tag: 0 }
    }

    fn receive(&mut self, Delivery { tag, body, .. }: Delivery, queue: &str) {
        self.last_tag = tag;
        match Delivered::read(body, queue) {
            Ok(job) => {
                self.ready.push_back((tag, Instant::now(), job));
                self.in_hand.insert(tag);
                self.tap.iter_mut().for_each(|tap| tap.in_hand += 1);
            }
            Err(why) => {
                warn!("a message in {queue} is rejected, because {why}");
                send(self.channel.reject(tag));
            }
        }
    }

    /// One ack covers all that are older than the oldest delivery still in hand.
    fn send_acks(&mut self) {
        let oldest = self.in_hand.first().copied();
        let oldest = oldest.into_iter().chain(self.ready.front().map(|(tag, ..)| *tag)).min();
        let is_covered = |tag: &u64| oldest.is_none_or(|oldest| *tag < oldest);
        if let Some(through) = self.to_ack.iter().copied().filter(is_covered).max() {
            send(self.channel.ack_through(through));
        }
        for tag in self.to_ack.drain(..).filter(|tag| !is_covered(tag)) {
            send(self.channel.ack(tag));
        }
    }

    async fn open_tap(&mut self, queue: &str, prefetch: usize, serial: u64) -> amqp::Result<()> {
        if prefetch > 0 {
            // A quorum queue would take a tag that it has seen for the old consumer's return.
            let tag = format!("worker {} #{serial}", amqp::process_name());
            let count = Some(u16::try_from(prefetch).unwrap_or(u16::MAX));
            let how = Consume { queue, tag: &tag, prefetch: count, from: None };
            let consumer = self.channel.consume(how).await?;
            self.tap = Some(Tap { consumer, prefetch, after_tag: self.last_tag, in_hand: 0 });
        }
        Ok(())
    }

    async fn shut_tap(&mut self, queue: &str) -> amqp::Result<()> {
        if let Some(mut tap) = self.tap.take() {
            self.channel.cancel(&tap.consumer).await?;
            while let Ok(delivery) = tap.consumer.next().await {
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
