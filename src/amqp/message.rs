//! Messages going out and coming in, in plain types.

use std::time::Duration;

use amq_protocol::types::{AMQPValue, FieldTable, ShortString};
use lapin::BasicProperties;

use super::{Error, Result};

/// A message to publish.
#[derive(Clone, Debug, Default)]
pub(crate) struct Message {
    pub exchange: String,
    pub routing_key: String,
    pub body: Vec<u8>,
    pub reply_to: Option<String>,
    pub correlation_id: Option<String>,
    pub content_type: Option<String>,
    /// AMQP's `type`.
    pub kind: Option<&'static str>,
    pub headers: Vec<(String, String)>,
    pub persistent: bool,
    pub priority: Option<u8>,
    /// The broker returns it if no queue takes it. A confirmed publish always asks for that.
    pub mandatory: bool,
    pub expiration: Option<Duration>,
}

/// A message from a consumer. Ack it by its tag, on the channel that it came from.
#[derive(Debug)]
pub(crate) struct Delivery {
    pub tag: u64,
    pub body: Vec<u8>,
    pub is_redelivered: bool,
    exchange: ShortString,
    routing_key: ShortString,
    pub(super) properties: BasicProperties,
}

/// Why a delivery came without its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// Its properties cannot be parsed, and are gone too.
    Unreadable,
    TooLarge,
}

impl Flaw {
    pub(super) const HEADER: &str = "x-warrener-screened";
}

impl Message {
    pub fn to_exchange(
        exchange: impl Into<String>,
        routing_key: impl Into<String>,
        body: Vec<u8>,
    ) -> Message {
        Message {
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            body,
            ..Message::default()
        }
    }

    pub fn to_queue(queue: impl Into<String>, body: Vec<u8>) -> Message {
        Message::to_exchange("", queue, body)
    }

    pub fn json(self) -> Message {
        Message { content_type: Some("application/json".into()), ..self }
    }

    pub(super) fn properties(&self) -> Result<BasicProperties> {
        let mut properties = BasicProperties::default();
        if let Some(reply_to) = &self.reply_to {
            properties = properties.with_reply_to(short(reply_to)?);
        }
        if let Some(id) = &self.correlation_id {
            properties = properties.with_correlation_id(short(id)?);
        }
        if let Some(content_type) = &self.content_type {
            properties = properties.with_content_type(short(content_type)?);
        }
        if let Some(kind) = self.kind {
            properties = properties.with_type(short(kind)?);
        }
        if let Some(expiration) = self.expiration {
            properties = properties.with_expiration(short(&expiration.as_millis().to_string())?);
        }
        if let Some(priority) = self.priority {
            properties = properties.with_priority(priority);
        }
        if self.persistent {
            properties = properties.with_delivery_mode(2);
        }
        if !self.headers.is_empty() {
            let mut headers = FieldTable::default();
            for (name, value) in &self.headers {
                headers.insert(short(name)?, AMQPValue::LongString(value.as_str().into()));
            }
            properties = properties.with_headers(headers);
        }
        Ok(properties)
    }
}

/// `ShortString::from` panics past 255 bytes.
pub(super) fn short(text: &str) -> Result<ShortString> {
    let too_long =
        |_| Error::Invalid("AMQP names have at most 255 bytes; use a shorter one".into());
    ShortString::try_new(text).map_err(too_long)
}

impl Delivery {
    pub fn exchange(&self) -> &str {
        self.exchange.as_str()
    }

    pub fn routing_key(&self) -> &str {
        self.routing_key.as_str()
    }

    pub fn reply_to(&self) -> Option<&str> {
        text(self.properties.reply_to())
    }

    pub fn correlation_id(&self) -> Option<&str> {
        text(self.properties.correlation_id())
    }

    pub fn kind(&self) -> Option<&str> {
        text(self.properties.kind())
    }

    pub fn flaw(&self) -> Option<Flaw> {
        let too_large = self.header(Flaw::HEADER).filter(|_| self.body.is_empty())?.as_bool()?;
        Some(if too_large { Flaw::TooLarge } else { Flaw::Unreadable })
    }

    /// Its place in a stream.
    pub fn offset(&self) -> Option<u64> {
        self.header("x-stream-offset")?.as_long_long_int()?.try_into().ok()
    }

    pub fn has_header(&self, name: &str) -> bool {
        self.header(name).is_some()
    }

    pub fn text_header(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.header(name)?.as_long_string()?.as_bytes()).ok()
    }

    fn header(&self, name: &str) -> Option<&AMQPValue> {
        self.properties.headers().as_ref()?.inner().get(name)
    }
}

/// Some clients send an empty property for a missing one.
fn text(property: &Option<ShortString>) -> Option<&str> {
    property.as_ref().map(ShortString::as_str).filter(|text| !text.is_empty())
}

impl From<lapin::message::Delivery> for Delivery {
    fn from(delivery: lapin::message::Delivery) -> Delivery {
        Delivery {
            tag: delivery.delivery_tag,
            body: delivery.data,
            is_redelivered: delivery.redelivered,
            exchange: delivery.exchange,
            routing_key: delivery.routing_key,
            properties: delivery.properties,
        }
    }
}
