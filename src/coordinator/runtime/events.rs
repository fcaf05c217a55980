//! The broker's events, which say which caller to probe now.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use tokio::sync::{mpsc, watch};
use tracing::{debug, info};

use super::Config;
use crate::{
    amqp::{self, Connection, Consume, Consumer, Delivery, ReadLimits, Retry},
    coordinator::{rules::Input, store::Name},
    protocol::Recipient,
};

const EXCHANGE: &str = "amq.rabbitmq.event";
const EVENTS: [&str; 3] = ["queue.created", "queue.deleted", "connection.closed"];
const WAITING_EVENTS: usize = 10_000;
const REMEMBERED_OWNERS: usize = 100_000;
const PREFETCH: u16 = 1_000;
const QUEUE_BYTES: u32 = 16 << 20;
/// Each try leaves an error in the broker's log.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(60);

pub(super) struct Events {
    callers: mpsc::Receiver<Name>,
    hearing: watch::Receiver<bool>,
}

impl Events {
    /// Safe to cancel.
    pub async fn next(&mut self) -> Input<'static> {
        tokio::select! {
            Some(caller) = self.callers.recv() => Input::CallerGone(caller),
            Ok(()) = self.hearing.changed() => self.hearing(),
            else => std::future::pending().await,
        }
    }

    pub fn hearing(&self) -> Input<'static> {
        Input::HearsEvents(*self.hearing.borrow())
    }
}

/// Events come while the future runs. Standbys listen too, to learn who owns which queue.
pub(super) fn listen<Never>(config: &Config) -> (Events, impl Future<Output = Never>) {
    let (events, callers) = mpsc::channel(WAITING_EVENTS);
    let (is_hearing, hearing) = watch::channel(false);
    let mut listener = Listener { config: config.clone(), events, owners: HashMap::new() };
    let listening = async move {
        let (mut retry, mut has_advised) = (Retry::default(), false);
        loop {
            match listener.subscribe().await {
                Ok(subscription) => {
                    retry = Retry::default();
                    is_hearing.send_replace(true);
                    let Err(error) = listener.relay(subscription).await;
                    is_hearing.send_replace(false);
                    debug!("lost the broker's events: {error}");
                }
                // The coordinator's other connections are refused too, and say so.
                Err(amqp::Error::Refused(why)) if why.contains("Login was refused") => {}
                Err(error @ (amqp::Error::NotFound(_) | amqp::Error::Refused(_))) => {
                    if !std::mem::replace(&mut has_advised, true) {
                        advise(&error);
                    }
                    tokio::time::sleep(LOOK_AGAIN_AFTER).await;
                }
                Err(error) => debug!("cannot listen for the broker's events: {error}"),
            }
            retry.pause().await;
        }
    };
    (Events { callers, hearing }, listening)
}

fn advise(error: &amqp::Error) {
    let cure = match error {
        amqp::Error::NotFound(_) => "run `rabbitmq-plugins enable rabbitmq_event_exchange`",
        _ => {
            "let this user read amq.rabbitmq.event (rabbitmq_event_exchange) in its vhost, or in /"
        }
    };
    info!("deaths are found by probes alone, within about a second; to find them at once, {cure}");
}

struct Listener {
    config: Config,
    events: mpsc::Sender<Name>,
    /// Each connection's newest reply queue. A closing is reported before its queue's deletion.
    owners: HashMap<String, Name>,
}

struct Subscription {
    _connection: Connection,
    channel: amqp::Channel,
    consumer: Consumer,
}

impl Listener {
    /// The exchange is in `/`, unless the operator has moved it.
    async fn subscribe(&self) -> amqp::Result<Subscription> {
        let vhost = self.config.broker.vhost();
        match self.subscribe_in(vhost).await {
            Err(amqp::Error::NotFound(_) | amqp::Error::Refused(_)) if vhost != "/" => {
                self.subscribe_in("/").await
            }
            subscribed => subscribed,
        }
    }

    async fn subscribe_in(&self, vhost: &str) -> amqp::Result<Subscription> {
        let Config { broker, settings, .. } = &self.config;
        let name = self.config.connection_name("broker events");
        let connection =
            broker.clone().in_vhost(vhost).connect(&name, ReadLimits::BY_PREFETCH).await?;
        let channel = connection.channel().await?;
        let queue = &settings.namespace.reply_queue(&format!("events-{:016x}", fastrand::u64(..)));
        channel.declare_exclusive(queue, QUEUE_BYTES).await?;
        for event in EVENTS {
            channel.bind(queue, EXCHANGE, event).await?;
        }
        let how = Consume { queue, tag: &settings.name, prefetch: Some(PREFETCH), from: None };
        let consumer = channel.consume(how).await?;
        Ok(Subscription { _connection: connection, channel, consumer })
    }

    async fn relay(&mut self, mut subscription: Subscription) -> amqp::Result<Infallible> {
        loop {
            let event = subscription.consumer.next().await?;
            if let Some(caller) = self.suspect(&event) {
                // One that is dropped leaves its caller to the next round of probes.
                let _ = self.events.try_send(caller);
            }
            subscription.channel.ack(event.tag).await?;
        }
    }

    fn suspect(&mut self, event: &Delivery) -> Option<Name> {
        // Anyone can publish to a reply queue, under any routing key.
        if event.exchange() != EXCHANGE {
            return None;
        }
        if event.routing_key() == "connection.closed" {
            return self.owners.remove(field(event, "pid")?);
        }
        let queue = field(event, "name").filter(|queue| {
            field(event, "vhost") == Some(self.config.broker.vhost())
                && self.config.settings.namespace.recipient(queue) == Some(Recipient::ReplyQueue)
        })?;
        if event.routing_key() == "queue.deleted" {
            return Some(queue.into());
        }
        if self.owners.len() == REMEMBERED_OWNERS {
            self.owners.clear();
        }
        self.owners.insert(field(event, "owner_pid")?.into(), queue.into());
        None
    }
}

/// With `event_exchange.protocol = amqp_1_0`, `owner_pid` is `x-opt-owner-pid`, and so on.
fn field<'a>(event: &'a Delivery, name: &str) -> Option<&'a str> {
    event
        .text_header(name)
        .or_else(|| event.text_header(&format!("x-opt-{}", name.replace('_', "-"))))
}
