//! The stream of a namespace's events.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use tracing::warn;

use super::{Client, Error, Result, session::fresh_queue, switchboard::Switchboard};
use crate::{
    amqp::{self, Channel, Connection, Consume, Consumer, Intake, Retry},
    protocol::Event,
};

/// A reader that falls this far behind loses the oldest events.
const BACKLOG_BYTES: u32 = 16 << 20;
const PREFETCH: u16 = 64;

/// A namespace's events as they happen, from [`Client::events`].
///
/// It outlasts a lost connection, but misses what happened meanwhile. It ends when the client is
/// closed.
pub struct Events(BoxStream<'static, Event>);

/// On a connection of its own, so that its queue goes when it is dropped.
struct Subscription {
    _connection: Connection,
    channel: Channel,
    consumer: Consumer,
}

impl Client {
    /// Listens to what happens from now on: deaths, dead jobs, pauses, new leaders.
    ///
    /// ```no_run
    /// # async fn example(client: warrener::Client) -> Result<(), warrener::Error> {
    /// let mut events = client.events().await?;
    /// while let Some(event) = events.next().await {
    ///     if let warrener::Event::JobDead { url, error, .. } = event {
    ///         eprintln!("gave up on {url:?}: {error:?}");
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn events(&self) -> Result<Events> {
        let first = Subscription::open(&self.board).await.map_err(|error| match error {
            amqp::Error::NotFound(_) => {
                Error::NoCoordinator { namespace: self.namespace().to_string() }
            }
            other => other.into(),
        })?;
        let events = stream::unfold((first, self.clone()), async |(mut subscription, client)| {
            let event = subscription.next(&client.board).await;
            Some((event, (subscription, client)))
        });
        Ok(Events(events.take_until(self.board.closing.clone().cancelled_owned()).boxed()))
    }
}

impl Subscription {
    async fn open(board: &Switchboard) -> amqp::Result<Subscription> {
        let name = format!("{} events", board.name);
        let connection = board.broker.connect(&name, Intake::BY_PREFETCH).await?;
        let (channel, queue) = (connection.channel().await?, fresh_queue(&board.namespace));
        channel.declare_exclusive(&queue, BACKLOG_BYTES).await?;
        channel.bind(&queue, &board.namespace.events(), "#").await?;
        let how = Consume { queue: &queue, tag: &name, prefetch: Some(PREFETCH), from: None };
        let consumer = channel.consume(how).await?;
        Ok(Subscription { _connection: connection, channel, consumer })
    }

    async fn next(&mut self, board: &Switchboard) -> Event {
        loop {
            let error = match self.read().await {
                Ok(Some(event)) => return event,
                Ok(None) => continue,
                Err(error) => error,
            };
            warn!("{error}; events are missed until it is back");
            let mut retry = Retry::default();
            *self = loop {
                retry.pause().await;
                if let Ok(subscription) = Subscription::open(board).await {
                    break subscription;
                }
            };
        }
    }

    /// `None` for a kind of event that this version does not know.
    async fn read(&mut self) -> amqp::Result<Option<Event>> {
        let delivery = self.consumer.next().await?;
        // If this fails, so does the next read.
        let _ = self.channel.ack(delivery.tag).await;
        Ok(serde_json::from_slice(&delivery.body).ok())
    }
}

impl Events {
    /// The next event. Safe to cancel.
    pub async fn next(&mut self) -> Option<Event> {
        self.0.next().await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
