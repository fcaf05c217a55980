//! Taking jobs from work queues. Whatever is not acked goes back when the connection closes.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;
use tokio::time::timeout;

use crate::{
    amqp::{self, Broker, Channel, Connection, Consume, Consumer, ReadLimits, process_name},
    protocol::{Job, Json, Namespace, limits},
};

/// How long to wait for a job that was in the queue. A worker may have taken it since.
const DELIVER_WITHIN: Duration = Duration::from_secs(2);
const BUFFERED_BYTES: u64 = 32 << 20;

/// A consumer on a connection of its own, which stalls whenever its reader does.
pub(super) struct QueueReader {
    /// How many of the messages that were ready at first are yet to be taken.
    pub expected: usize,
    pub queue: String,
    name: String,
    channel: Channel,
    /// Each earlier consumer has used up its prefetch.
    consumers: Vec<Consumer>,
    /// For counting the queue. It has its own connection, so replies do not wait behind deliveries.
    control: Channel,
    connections: [Connection; 2],
}

/// A delivery's tag, and its job unless it is something else.
pub(super) type Taken = (u64, Option<Json>);

impl QueueReader {
    /// `None` if the queue is empty, or gone.
    pub async fn open(
        broker: &Broker,
        namespace: &Namespace,
        command: &str,
        queue: String,
    ) -> Result<Option<QueueReader>> {
        let name = format!("{namespace} {command} {}", process_name());
        let asking = broker.connect(&name, ReadLimits::BY_PREFETCH).await?;
        let control = asking.channel().await?;
        let (ready, _) = match control.count(&queue).await {
            Ok((0, _)) | Err(amqp::Error::NotFound(_)) => {
                asking.close().await;
                return Ok(None);
            }
            measured => measured?,
        };
        let intake = ReadLimits { max_buffered_bytes: BUFFERED_BYTES, ..ReadLimits::BY_PREFETCH };
        let taking = broker.connect(&name, intake).await?;
        let (channel, consumers) = (taking.channel().await?, Vec::new());
        let (expected, connections) = (ready as usize, [taking, asking]);
        Ok(Some(QueueReader { expected, queue, name, channel, consumers, control, connections }))
    }

    pub async fn ready(&self) -> Result<u32> {
        Ok(self.control.count(&self.queue).await?.0)
    }

    /// Lets this many more deliveries be unacked. Take all earlier deliveries first.
    pub async fn add_prefetch(&mut self, prefetch: u16) -> Result<()> {
        let how = Consume { queue: &self.queue, tag: "", prefetch: Some(prefetch), from: None };
        let tag = format!("{} #{}", self.name, self.consumers.len() + 1);
        let consumer = self.channel.consume(Consume { tag: &tag, ..how }).await?;
        self.consumers.push(consumer);
        Ok(())
    }

    /// What has arrived, up to a page. It is empty after a silence, or once nothing is expected.
    pub async fn take(&mut self) -> Result<Vec<Taken>> {
        let (mut taken, mut bytes) = (Vec::new(), 0);
        let Some(consumer) = self.consumers.last_mut() else {
            return Ok(taken);
        };
        let mut next = match self.expected {
            0 => consumer.try_next(),
            _ => timeout(DELIVER_WITHIN, consumer.next()).await.ok(),
        };
        while let Some(delivery) = next.take().transpose()? {
            bytes += delivery.body.len();
            taken.push((delivery.tag, job(delivery.body)));
            if taken.len() < limits::PAGE_ITEMS && bytes < limits::PAGE_BYTES {
                next = consumer.try_next();
            }
        }
        self.expected = self.expected.saturating_sub(taken.len());
        Ok(taken)
    }

    /// If `are_all` says that no other delivery is unacked, one cumulative ack is sent.
    pub async fn ack(&self, tags: &[u64], are_all: bool) -> Result<()> {
        if let Some(&last) = tags.last().filter(|_| are_all) {
            return Ok(self.channel.ack_through(last).await?);
        }
        try_join_all(tags.iter().map(|&tag| self.channel.ack(tag))).await?;
        Ok(())
    }

    pub async fn close(mut self) {
        match self.consumers.last_mut() {
            Some(consumer) => self.channel.close_after_acks(consumer).await,
            None => self.channel.close().await,
        }
        for connection in &self.connections {
            connection.close().await;
        }
    }
}

/// Without a ticket it may be a `raw` body that only looks like a job.
fn job(body: Vec<u8>) -> Option<Json> {
    let text = Json::from_text(String::from_utf8(body).ok()?).ok()?;
    Job::parse(&text).ok()?.ticket.map(|_| text)
}
