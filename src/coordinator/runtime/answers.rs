//! All that is sent with no confirm: answers, notices, events and notes, and then the calls' acks.
//!
//! Any of it may be lost. Callers resend, markers are sent again, and events are best effort.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, warn};

use super::{Config, inbox::CONTROL, queues::Queues};
use crate::{
    amqp::{self, Channel, Link, Message},
    coordinator::{
        replica::Control,
        rules::{Reply, ReplyBody},
    },
    protocol::{Answer, ErrorCode, Event, Namespace, Recipient, Refusal, limits},
};

/// Batches that may wait. Past this, the leader does too.
const BATCHES: usize = 16;
/// An ack is a synced write to the inbox, which the next call would wait behind. Calls that a crash
/// leaves unacked are only repeated.
const ACK_AFTER: Duration = Duration::from_millis(25);
const DECLARING_AT_ONCE: usize = 1_000;
const DECLARE_WITHIN: Duration = Duration::from_secs(10);

pub(super) enum Outgoing {
    Reply(Reply),
    Event(Event),
    /// With its queue.
    Control(String, Control),
    Ack(Channel, u64),
    Reject(Channel, u64),
}

pub(super) struct Answers {
    batches: mpsc::Sender<Vec<Outgoing>>,
    sender: AbortOnDropHandle<()>,
}

impl Answers {
    pub fn new(config: &Config, link: &Arc<Link>, queues: Arc<Queues>) -> Answers {
        let (batches, inbound) = mpsc::channel(BATCHES);
        let sender = Sender {
            namespace: config.settings.namespace.clone(),
            replies: Sink::new(link),
            events: Sink::new(link),
            direct: Sink::new(&config.link("direct answers")),
            queues,
            declaring: JoinSet::new(),
            owed: None,
        };
        Answers { batches, sender: AbortOnDropHandle::new(tokio::spawn(sender.run(inbound))) }
    }

    pub async fn send(&self, batch: Vec<Outgoing>) {
        // The sender lives as long as this does.
        let _ = self.batches.send(batch).await;
    }

    /// Waits until all that was sent has reached the broker. Nothing can be sent afterwards.
    pub async fn finish(&mut self) {
        self.batches = mpsc::channel(1).0;
        let _ = (&mut self.sender).await;
    }
}

struct Sender {
    namespace: Namespace,
    replies: Sink,
    /// A deleted exchange closes its publisher's channel.
    events: Sink,
    /// A malformed direct reply-to address can close its publisher's whole connection.
    direct: Sink,
    queues: Arc<Queues>,
    /// Replies that wait for a work queue, and hold up no other.
    declaring: JoinSet<Option<Reply>>,
    /// The newest ack, and when it is due.
    owed: Option<(Channel, u64, Instant)>,
}

impl Sender {
    async fn run(mut self, mut batches: mpsc::Receiver<Vec<Outgoing>>) {
        self.replies.open().await;
        loop {
            let due = self.owed.as_ref().map(|(.., due)| *due);
            tokio::select! {
                () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => self.ack().await,
                Some(batch) = batches.recv() => self.send(batch).await,
                Some(declared) = self.declaring.join_next() => {
                    self.send(declared.ok().flatten().map(Outgoing::Reply).into_iter().collect()).await;
                }
                else => break,
            }
        }
        for sink in [self.replies, self.events, self.direct] {
            sink.close().await;
        }
    }

    async fn send(&mut self, batch: Vec<Outgoing>) {
        let may_switch = batch.iter().any(names_fast_inbox);
        for outgoing in batch {
            match outgoing {
                Outgoing::Reply(reply) if reply.declares.is_empty() => self.reply(reply).await,
                Outgoing::Reply(reply) => self.declare_first(reply),
                Outgoing::Event(event) => {
                    let (exchange, body) = (self.namespace.events(), json(&event));
                    self.events.push(Message::to_exchange(exchange, event.topic(), body)).await;
                }
                Outgoing::Control(queue, note) => {
                    // A marker must follow every earlier call. RabbitMQ 4.3 delivers a message
                    // with no priority before those with 0, which some clients set by default.
                    let priority = matches!(note, Control::Marker { .. }).then_some(0);
                    let message = Message { priority, ..Message::to_queue(queue, json(&note)) };
                    self.replies.push(Message { kind: Some(CONTROL), ..message }).await;
                }
                Outgoing::Ack(channel, tag) => {
                    let due = self.owed.take().map_or(Instant::now() + ACK_AFTER, |(.., due)| due);
                    self.owed = Some((channel, tag, due));
                }
                Outgoing::Reject(channel, tag) => drop(channel.reject(tag).await),
            }
        }
        // Ack before a caller learns of the fast inbox. Otherwise a new leader could be given its
        // earlier calls again, after its later ones.
        if may_switch {
            self.ack().await;
        }
        for sink in [&mut self.replies, &mut self.direct, &mut self.events] {
            sink.flush().await;
        }
    }

    /// An ack or a reject that fails has lost its channel, which the inbox notices.
    async fn ack(&mut self) {
        if let Some((channel, tag, _)) = self.owed.take() {
            let _ = channel.ack_through(tag).await;
        }
    }

    async fn reply(&mut self, reply: Reply) {
        let sink = match self.namespace.recipient(&reply.to) {
            Some(Recipient::ReplyQueue) => &mut self.replies,
            Some(Recipient::Direct) => &mut self.direct,
            None => return,
        };
        let correlation_id = reply.correlation_id.as_deref().map(str::to_owned);
        let message = Message::to_queue(&*reply.to, reply.body.into_bytes());
        sink.push(Message { correlation_id, ..message }).await;
    }

    fn declare_first(&mut self, mut reply: Reply) {
        if self.declaring.len() >= DECLARING_AT_ONCE {
            return;
        }
        let (queues, workers) = (self.queues.clone(), std::mem::take(&mut reply.declares));
        self.declaring.spawn(async move {
            let declaring = async {
                for worker in workers {
                    let failed =
                        |error: &_| warn!("cannot declare the queue of `{worker}`: {error}");
                    queues.declare(&worker).await.inspect_err(failed)?;
                }
                Ok(())
            };
            match (timeout(DECLARE_WITHIN, declaring).await, &mut reply.body) {
                // A lone `declare` is resent, but a batch may hold grants, which must get through.
                (Ok(Ok(())), _) | (_, ReplyBody::Batch(_)) => {}
                (Ok(Err(limit @ amqp::Error::Limit(_))), ReplyBody::Answer(answer)) => {
                    let refusal = Refusal::new(ErrorCode::Full, limit.to_string());
                    **answer = Answer { call_id: answer.call_id.take(), ..refusal.into() };
                }
                _ => return None,
            }
            Some(reply)
        });
    }
}

fn names_fast_inbox(outgoing: &Outgoing) -> bool {
    matches!(outgoing, Outgoing::Reply(Reply { body: ReplyBody::Answer(it), .. }) if it.fast_inbox.is_some())
}

fn json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

/// A channel that is opened when needed, and the messages that will share a write to it.
struct Sink {
    link: Arc<Link>,
    channel: Option<Channel>,
    pending: Vec<Message>,
    pending_bytes: usize,
}

impl Sink {
    fn new(link: &Arc<Link>) -> Sink {
        Sink { link: link.clone(), channel: None, pending: Vec::new(), pending_bytes: 0 }
    }

    async fn open(&mut self) -> Option<&Channel> {
        if !self.channel.as_ref().is_some_and(Channel::is_open) {
            let opened = self.link.channel().await;
            self.channel = opened.inspect_err(|error| debug!("cannot answer: {error}")).ok();
        }
        self.channel.as_ref()
    }

    async fn push(&mut self, message: Message) {
        self.pending_bytes += message.body.len();
        self.pending.push(message.json());
        if self.pending_bytes >= limits::BODY_BYTES {
            self.flush().await;
        }
    }

    async fn flush(&mut self) {
        let messages = std::mem::take(&mut self.pending);
        self.pending_bytes = 0;
        if !messages.is_empty()
            && let Some(channel) = self.open().await
            && let Err(error) = channel.publish(&messages).await
        {
            debug!("cannot answer: {error}");
        }
    }

    async fn close(self) {
        if let Some(channel) = self.channel {
            channel.close().await;
        }
    }
}
