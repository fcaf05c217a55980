//! All that is sent with no confirm: answers, notices, events and notes, and then the calls' acks.
//!
//! Any of it may be lost. Callers resend, markers are sent again, and events are best effort.

use std::{future::pending, sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, warn};

use super::{Config, inbox::CONTROL, queues::Queues};
use crate::{
    amqp::{self, Channel, Link, Message},
    coordinator::{
        replica::Control,
        rules::{Input, Reply, ReplyBody},
        store::{Asker, Name},
    },
    protocol::{Answer, ErrorCode, Event, Namespace, Recipient, Refusal, limits},
};

/// Batches that may wait. Past this, the leader does too.
const BATCHES: usize = 16;
/// An ack is a synced write to the inbox, which the next call would wait behind. The next leader
/// knows the calls that a crash leaves unacked by their receipts.
const ACK_AFTER: Duration = Duration::from_millis(25);
const RETURNS: usize = 1_000;
const RETURN_POLL: Duration = Duration::from_millis(1);
const RETURN_READ_WITHIN: Duration = Duration::from_millis(500);
const REASON_HEADER: &str = "x-warrener-refused";
const DECLARING_AT_ONCE: usize = 1_000;
const DECLARE_WITHIN: Duration = Duration::from_secs(10);

pub(super) enum Outgoing {
    Reply(Reply),
    Event(Event),
    /// With its queue.
    Control(String, Control),
    /// For the queue of rejected messages.
    Refused {
        call: Vec<u8>,
        reason: String,
    },
    Ack(Channel, u64),
    Reject(Channel, u64),
}

pub(super) struct Answers {
    batches: mpsc::Sender<Vec<Outgoing>>,
    returned: mpsc::Receiver<Input<'static>>,
    sender: AbortOnDropHandle<()>,
}

impl Answers {
    pub fn new(config: &Config, link: &Arc<Link>, queues: Arc<Queues>) -> Answers {
        let (batches, inbound) = mpsc::channel(BATCHES);
        let (returns, returned) = mpsc::channel(RETURNS);
        let sender = Sender {
            returns,
            look_for_returns_until: None,
            namespace: config.settings.namespace.clone(),
            replies: Sink::new(link),
            events: Sink::new(link),
            direct: Sink::new(&config.link("direct answers")),
            queues,
            declaring: JoinSet::new(),
            owed: None,
        };
        Answers {
            batches,
            returned,
            sender: AbortOnDropHandle::new(tokio::spawn(sender.run(inbound))),
        }
    }

    pub async fn send(&self, batch: Vec<Outgoing>) {
        // The sender lives as long as this does.
        let _ = self.batches.send(batch).await;
    }

    /// An answer with runs that has come back from the broker. Safe to cancel.
    pub async fn next_returned(&mut self) -> Option<Input<'static>> {
        match self.returned.recv().await {
            None => pending().await,
            returned => returned,
        }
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
    returns: mpsc::Sender<Input<'static>>,
    /// The socket tells of a return before lapin has read its body.
    look_for_returns_until: Option<Instant>,
    /// The newest ack, and when it is due.
    owed: Option<(Channel, u64, Instant)>,
}

impl Sender {
    async fn run(mut self, mut batches: mpsc::Receiver<Vec<Outgoing>>) {
        self.replies.open().await;
        let mut is_open = true;
        loop {
            let due = self.owed.as_ref().map(|(.., due)| *due);
            tokio::select! {
                () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => self.ack().await,
                batch = batches.recv(), if is_open => match batch {
                    Some(batch) => self.send(batch).await,
                    None => is_open = false,
                },
                () = self.replies.returned(), if is_open => {
                    self.look_for_returns_until = Some(Instant::now() + RETURN_READ_WITHIN);
                }
                () = sleep(RETURN_POLL), if is_open && self.look_for_returns_until.is_some() => self.pass_on_returns(),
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
                Outgoing::Refused { call, reason } => {
                    let message = Message::to_queue(self.namespace.rejected(), call);
                    let headers = vec![(REASON_HEADER.into(), reason)];
                    self.replies.push(Message { headers, persistent: true, ..message }).await;
                }
                Outgoing::Ack(channel, tag) => {
                    let due = self.owed.take().map_or(Instant::now() + ACK_AFTER, |(.., due)| due);
                    self.owed = Some((channel, tag, due));
                }
                Outgoing::Reject(channel, tag) => drop(channel.reject(tag).await),
            }
        }
        for sink in [&mut self.replies, &mut self.direct, &mut self.events] {
            sink.flush().await;
        }
        self.pass_on_returns();
    }

    /// A return that finds no room is left to its caller's resend, or its death.
    fn pass_on_returns(&mut self) {
        let Some(until) = self.look_for_returns_until else { return };
        self.look_for_returns_until.take_if(|_| until <= Instant::now());
        for message in self.replies.channel.iter().flat_map(Channel::take_returns) {
            let Ok(Answer { runs, call_id, index, .. }) = serde_json::from_slice(&message.body)
            else {
                continue;
            };
            let asker = Asker {
                reply_to: Some(message.routing_key().into()),
                correlation_id: message.correlation_id().map(Name::from),
                call_id: call_id.as_deref().map(Name::from),
                index,
            };
            let runs = runs.into_iter().flatten().map(|run| (run.key, run.token)).collect();
            let _ = self.returns.try_send(Input::Returned {
                asker,
                queue: message.exchange().into(),
                runs,
            });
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
        let (exchange, mandatory) = (reply.exchange.as_deref(), reply.exchange.is_some());
        let message =
            Message::to_exchange(exchange.unwrap_or_default(), &*reply.to, reply.body.into_bytes());
        sink.push(Message { correlation_id, mandatory, ..message }).await;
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

fn json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

/// A channel that is opened when needed, and the messages that will share a write to it.
struct Sink {
    link: Arc<Link>,
    channel: Option<Channel>,
    /// Those of the channel's connection.
    returns: Option<watch::Receiver<String>>,
    pending: Vec<Message>,
    pending_bytes: usize,
}

impl Sink {
    fn new(link: &Arc<Link>) -> Sink {
        Sink {
            link: link.clone(),
            channel: None,
            returns: None,
            pending: Vec::new(),
            pending_bytes: 0,
        }
    }

    async fn open(&mut self) -> Option<&Channel> {
        if !self.channel.as_ref().is_some_and(Channel::is_open) {
            let opening = async {
                let connection = self.link.connection().await?;
                amqp::Result::Ok((connection.channel().await?, connection.returns()))
            };
            let opened = opening.await.inspect_err(|error| debug!("cannot answer: {error}"));
            (self.channel, self.returns) = opened.ok().unzip();
        }
        self.channel.as_ref()
    }

    /// Completes when the broker has begun to return a message. Safe to cancel.
    async fn returned(&mut self) {
        let changed = OptionFuture::from(self.returns.as_mut().map(watch::Receiver::changed));
        if !matches!(changed.await, Some(Ok(()))) {
            pending().await
        }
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
