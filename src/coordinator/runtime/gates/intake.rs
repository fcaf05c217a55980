//! Consuming a gate's queue. A message is acked once it is in the journal, known to be a duplicate,
//! or in the queue for refused messages.
//!
//! Each gate has its own connection, because one that takes no messages stops reading its socket.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tokio::{sync::mpsc::Receiver, time::Instant};
use tracing::{debug, warn};

use super::{OpenGate, Taken, job::Reader, outlet};
use crate::{
    amqp::{self, Channel, Consume, Consumer, Delivery, Foreign, ReadLimits, Retry},
    coordinator::rules::{GateInput, Offer},
};

const PREFETCH: u16 = 4_000;
const BATCH_MESSAGES: usize = 2_000;
const BATCH_BYTES: usize = 1 << 20;
/// While the store is full, unacked messages are given back this often. Otherwise the broker's
/// consumer timeout would take them back unnoticed, and they would pass twice: RabbitMQ 4.3 leaves
/// the channel open, and a connection whose buffer is full reads no notice at all.
const GIVE_BACK_EVERY: Duration = Duration::from_secs(10);
/// A larger message is not read, and so is refused without a reason of ours.
const READ_LIMITS: ReadLimits =
    ReadLimits { max_body_bytes: 16 << 20, max_buffered_bytes: 8 << 20 };

/// A delivery. One that could not be read has no message.
struct Arrived {
    tag: u64,
    message: Option<Foreign>,
    offer: Offer,
}

/// How offering a batch has ended.
enum Offered {
    Taken,
    /// The store is full, and the rest is to be given back.
    HeldTooLong,
    Stopping,
}

struct Intake<'a> {
    gate: &'a OpenGate,
    verdicts: Receiver<Taken>,
}

/// Returns once no more verdicts can come.
pub(super) async fn run(gate: &OpenGate, verdicts: Receiver<Taken>) {
    let (mut intake, mut retry) = (Intake { gate, verdicts }, Retry::default());
    loop {
        gate.declared.notified().await;
        match intake.consume(&mut retry).await {
            Ok(Offered::Stopping) => return,
            Ok(_) => {}
            Err(error) if retry.is_to_be_logged() => {
                warn!(gate = %gate.name, "{error}; trying again")
            }
            Err(error) => debug!(gate = %gate.name, "{error}"),
        }
        retry.pause().await;
    }
}

impl Intake<'_> {
    async fn consume(&mut self, retry: &mut Retry) -> amqp::Result<Offered> {
        let OpenGate { name, common, activity, .. } = self.gate;
        let purpose = common.config.connection_name(&format!("gate {name}"));
        let connection = common.config.broker.connect(&purpose, READ_LIMITS).await?;
        let channel = connection.channel().await?;
        let (queue, tag) = (&self.gate.namespace().gate(name), &common.config.settings.name);
        let how = Consume { queue, tag, prefetch: Some(PREFETCH), from: None };
        let mut consumer = channel.consume(how).await?;
        *retry = Retry::default();
        let give_back_at = Instant::now() + GIVE_BACK_EVERY;
        let ended = loop {
            let first = tokio::select! {
                delivery = consumer.next() => delivery?,
                None = self.verdicts.recv() => break Offered::Stopping,
            };
            let batch = self.read(first, &mut consumer)?;
            activity.fetch_add(1, SeqCst);
            let offered = self.offer(&channel, batch, give_back_at).await;
            activity.fetch_add(1, SeqCst);
            match offered? {
                Offered::Taken => {}
                ended => break ended,
            }
        };
        // Closing only the connection could drop acks that the channel has yet to pass on.
        channel.close_after_acks(&mut consumer).await;
        connection.close().await;
        Ok(ended)
    }

    /// This delivery, and those that have already come behind it.
    fn read(&self, first: Delivery, consumer: &mut Consumer) -> amqp::Result<Vec<Arrived>> {
        let (name, rows) = (&self.gate.name, self.gate.common.rows.borrow().clone());
        let row = rows.get(name).ok_or_else(|| amqp::Error::Invalid("it is removed".into()))?;
        let reader = Reader { namespace: self.gate.namespace(), name, row, rows: &rows };
        let (mut batch, mut bytes, mut next) = (Vec::new(), 0, Some(first));
        while let Some(delivery) = next {
            let (tag, exchange) = (delivery.tag, delivery.exchange().to_owned());
            let mut message = delivery.flaw().is_none().then(|| Foreign::from(delivery));
            let offer = match &mut message {
                Some(message) => reader.job(&exchange, message),
                None => Err("it cannot be read".into()),
            };
            bytes += match &offer {
                Ok(job) => job.len(),
                Err(_) => message.as_ref().map_or(0, |message| {
                    message.body.len() + message.encoded_properties().map_or(0, |it| it.len())
                }),
            };
            batch.push(Arrived { tag, message, offer });
            let has_room = batch.len() < BATCH_MESSAGES && bytes < BATCH_BYTES;
            next = has_room.then(|| consumer.try_next()).flatten().transpose()?;
        }
        Ok(batch)
    }

    async fn offer(
        &mut self,
        channel: &Channel,
        mut batch: Vec<Arrived>,
        give_back_at: Instant,
    ) -> amqp::Result<Offered> {
        let mut retry = Retry::default();
        while !batch.is_empty() {
            // The broker has put them back, and will deliver them again.
            if !channel.is_open() {
                return Err(amqp::Error::Lost("the gate's channel has closed".into()));
            }
            let offers: Arc<[Offer]> = batch.iter().map(|it| it.offer.clone()).collect();
            self.gate.report(GateInput::Offered(offers)).await;
            match self.verdicts.recv().await {
                None => return Ok(Offered::Stopping),
                Some((0, _)) if Instant::now() > give_back_at => return Ok(Offered::HeldTooLong),
                Some((0, _)) => retry.pause().await,
                Some((count, refused)) => {
                    self.settle(channel, batch.drain(..count).collect(), refused).await?;
                    retry = Retry::default();
                }
            }
        }
        Ok(Offered::Taken)
    }

    /// A refused message that cannot be published with its reason is rejected, and the broker then
    /// moves it to the same queue.
    async fn settle(
        &self,
        channel: &Channel,
        mut taken: Vec<Arrived>,
        refused: Vec<(usize, String)>,
    ) -> amqp::Result<()> {
        let (places, messages): (Vec<_>, Vec<_>) = (refused.into_iter())
            .filter_map(|(at, reason)| Some((at, (taken[at].message.clone()?, reason))))
            .unzip();
        for (at, outcome) in places.into_iter().zip(outlet::refuse(self.gate, messages).await) {
            taken[at].message.take_if(|_| outcome.is_err());
        }
        for unsettled in taken.iter().filter(|it| it.message.is_none()) {
            channel.reject(unsettled.tag).await?;
        }
        match taken.iter().rfind(|it| it.message.is_some()) {
            Some(last) => channel.ack_through(last.tag).await,
            None => Ok(()),
        }
    }
}
