//! Taking jobs from work queues. Whatever is not acked goes back when the connection closes.

use std::time::Duration;

use anyhow::Result;
use futures_util::TryStreamExt;
use tokio::time::timeout;

use crate::{
    amqp::{self, Broker, Channel, Connection, Consume, Consumer, Intake, process_name},
    cli::operate::Coordinator,
    protocol::{Job, Json, Namespace, limits, transfer::Step},
};

/// How long a queue may be silent before it is asked whether it is empty.
const QUIET_FOR: Duration = Duration::from_millis(200);
const BUFFERED_BYTES: u64 = 32 << 20;

/// A consumer on a connection of its own, which stalls whenever its reader does.
pub(super) struct Tap {
    queue: String,
    name: String,
    channel: Channel,
    /// Only the last has room for more.
    consumers: Vec<Consumer>,
    /// For questions, whose replies must not wait behind deliveries.
    aside: Channel,
    connections: [Connection; 2],
}

/// A delivery's tag, and its job unless it is something else.
pub(super) type Taken = (u64, Option<Json>);

impl Coordinator {
    /// The work queues that should hold jobs.
    pub(super) async fn queues(&self) -> Result<Vec<String>> {
        let mut queues: Vec<String> =
            self.steps(|after| Step::Queues { after }).try_concat().await?;
        queues.sort();
        queues.dedup();
        Ok(queues)
    }
}

impl Tap {
    /// `None` if the queue is empty, or gone.
    pub async fn open(
        broker: &Broker,
        namespace: &Namespace,
        command: &str,
        queue: String,
    ) -> Result<Option<Tap>> {
        let name = format!("{namespace} {command} {}", process_name());
        let asking = broker.connect(&name, Intake::BY_PREFETCH).await?;
        let aside = asking.channel().await?;
        match aside.measure(&queue).await {
            Ok((0, _)) | Err(amqp::Error::NotFound(_)) => {
                asking.close().await;
                return Ok(None);
            }
            measured => measured?,
        };
        let intake = Intake { max_buffered_bytes: BUFFERED_BYTES, ..Intake::BY_PREFETCH };
        let taking = broker.connect(&name, intake).await?;
        let (channel, consumers) = (taking.channel().await?, Vec::new());
        Ok(Some(Tap { queue, name, channel, consumers, aside, connections: [taking, asking] }))
    }

    pub async fn ready(&self) -> Result<u32> {
        Ok(self.aside.measure(&self.queue).await?.0)
    }

    /// Lets this many more deliveries be unacked. Any that were let in before must have been taken.
    pub async fn widen(&mut self, prefetch: u16) -> Result<()> {
        let how = Consume { queue: &self.queue, tag: "", prefetch: Some(prefetch), from: None };
        let tag = format!("{} #{}", self.name, self.consumers.len() + 1);
        let consumer = self.channel.consume(Consume { tag: &tag, ..how }).await?;
        self.consumers.push(consumer);
        Ok(())
    }

    /// What has arrived, up to a page. It is empty after a silence.
    pub async fn take(&mut self) -> Result<Vec<Taken>> {
        let (mut taken, mut bytes) = (Vec::new(), 0);
        let Some(consumer) = self.consumers.last_mut() else {
            return Ok(taken);
        };
        let mut next = timeout(QUIET_FOR, consumer.next()).await.ok();
        while let Some(delivery) = next.take().transpose()? {
            bytes += delivery.body.len();
            taken.push((delivery.tag, job(delivery.body)));
            if taken.len() < limits::PAGE_ITEMS && bytes < limits::PAGE_BYTES {
                next = consumer.try_next();
            }
        }
        Ok(taken)
    }

    pub async fn ack(&self, tags: &[u64], are_all: bool) -> Result<()> {
        match tags.last() {
            Some(&last) if are_all => self.channel.ack_through(last).await?,
            _ => drop(
                futures_util::future::try_join_all(tags.iter().map(|&tag| self.channel.ack(tag)))
                    .await?,
            ),
        }
        Ok(())
    }

    pub async fn close(self) {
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
