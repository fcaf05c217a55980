//! Other programs' messages, which are read and published again with every property as it was.

use amq_protocol::{
    frame::WriteContext,
    protocol::basic::{gen_properties, parse_properties},
    types::{AMQPValue, FieldTable},
};
use lapin::{BasicProperties, options::BasicPublishOptions};

use super::{Channel, Confirmation, Delivery, Error, Result, channel::write_all, message::short};

#[derive(Clone, Debug, Default)]
pub(crate) struct Foreign {
    pub routing_key: String,
    pub body: Vec<u8>,
    properties: BasicProperties,
}

/// A header's value, whichever AMQP type it has.
#[derive(Debug, PartialEq)]
pub(crate) enum Header<'a> {
    Bytes(&'a [u8]),
    Integer(i128),
    Fraction(f64),
    /// A flag, a table or an array.
    Other,
}

/// The properties that the broker acts on when a message is published.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Property {
    Expiration,
    UserId,
}

impl From<Delivery> for Foreign {
    fn from(delivery: Delivery) -> Foreign {
        let routing_key = delivery.routing_key().to_owned();
        let mut message =
            Foreign { routing_key, body: delivery.body, properties: delivery.properties };
        // The quorum queue that it came through has added these.
        ["x-delivery-count", "x-acquired-count"].iter().for_each(|it| message.remove_header(it));
        message
    }
}

impl Foreign {
    /// `properties` are from [`encoded_properties`](Foreign::encoded_properties).
    pub fn decode(routing_key: String, properties: &[u8], body: Vec<u8>) -> Option<Foreign> {
        short(&routing_key).ok()?;
        Some(Foreign { routing_key, body, properties: parse_properties(properties).ok()?.1 })
    }

    pub fn with_body(body: Vec<u8>) -> Foreign {
        Foreign { body, ..Foreign::default() }
    }

    pub fn encoded_properties(&self) -> Option<Vec<u8>> {
        encode(&self.properties)
    }

    pub fn message_id(&self) -> Option<&str> {
        self.properties.message_id().as_ref().map(|id| id.as_str())
    }

    pub fn user_id(&self) -> Option<&str> {
        self.properties.user_id().as_ref().map(|id| id.as_str())
    }

    /// `None` if it is missing or null.
    pub fn header(&self, name: &str) -> Option<Header<'_>> {
        Some(match *self.properties.headers().as_ref()?.inner().get(name)? {
            AMQPValue::Void => return None,
            AMQPValue::LongString(ref text) => Header::Bytes(text.as_bytes()),
            AMQPValue::ByteArray(ref bytes) => Header::Bytes(bytes.as_slice()),
            AMQPValue::ShortShortInt(number) => Header::Integer(number.into()),
            AMQPValue::ShortShortUInt(number) => Header::Integer(number.into()),
            AMQPValue::ShortInt(number) => Header::Integer(number.into()),
            AMQPValue::ShortUInt(number) => Header::Integer(number.into()),
            AMQPValue::LongInt(number) => Header::Integer(number.into()),
            AMQPValue::LongUInt(number) => Header::Integer(number.into()),
            AMQPValue::LongLongInt(number) => Header::Integer(number.into()),
            AMQPValue::Timestamp(number) => Header::Integer(number.into()),
            AMQPValue::Float(number) => Header::Fraction(number.into()),
            AMQPValue::Double(number) => Header::Fraction(number),
            AMQPValue::DecimalValue(decimal) => {
                // Clients write it with a sign, though the standard has none.
                let digits = f64::from(decimal.value.cast_signed());
                Header::Fraction(digits / 10_f64.powi(decimal.scale.into()))
            }
            _ => Header::Other,
        })
    }

    pub fn set_header(&mut self, name: &'static str, text: &str) {
        self.put_header(name, AMQPValue::LongString(text.into()));
    }

    pub fn set_number(&mut self, name: &'static str, number: i64) {
        self.put_header(name, AMQPValue::LongLongInt(number));
    }

    fn put_header(&mut self, name: &'static str, value: AMQPValue) {
        let mut headers = self.properties.headers().clone().unwrap_or_default();
        headers.insert(name.into(), value);
        self.properties = std::mem::take(&mut self.properties).with_headers(headers);
    }

    fn remove_header(&mut self, name: &str) {
        if let Some(headers) = self.properties.headers().as_ref().filter(|it| it.contains_key(name))
        {
            let mut headers = headers.inner().clone();
            headers.remove(name);
            let headers = FieldTable::from(headers);
            self.properties = std::mem::take(&mut self.properties).with_headers(headers);
        }
    }

    /// Moves a property, if it is set, into a header.
    pub fn demote(&mut self, property: Property, header: &'static str) {
        let value = match property {
            Property::Expiration => self.properties.expiration().clone(),
            Property::UserId => self.properties.user_id().clone(),
        };
        let Some(value) = value else { return };
        // lapin can set a property, but not unset one.
        let old = std::mem::take(&mut self.properties);
        macro_rules! copy {
            ($($get:ident $set:ident),*) => {{$(
                if let Some(value) = old.$get().to_owned() {
                    self.properties = std::mem::take(&mut self.properties).$set(value);
                }
            )*}};
        }
        copy!(
            content_type with_content_type, content_encoding with_content_encoding,
            headers with_headers, delivery_mode with_delivery_mode, priority with_priority,
            correlation_id with_correlation_id, reply_to with_reply_to, message_id with_message_id,
            timestamp with_timestamp, kind with_type, app_id with_app_id, cluster_id with_cluster_id
        );
        match property {
            Property::Expiration => copy!(user_id with_user_id),
            Property::UserId => copy!(expiration with_expiration),
        }
        self.set_header(header, value.as_str());
    }
}

fn encode(properties: &BasicProperties) -> Option<Vec<u8>> {
    Some(gen_properties(properties)(WriteContext::from(Vec::new())).ok()?.write)
}

impl Channel {
    /// As [`publish_confirmed`](Channel::publish_confirmed).
    pub async fn publish_foreign(
        &self,
        exchange: &str,
        messages: &[Foreign],
    ) -> Result<Vec<Confirmation>> {
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let publishes = messages.iter().map(|Foreign { routing_key, body, properties }| {
            let (exchange, key) = (short(exchange)?, short(routing_key)?);
            Ok(self.inner.basic_publish(exchange, key, options, body, properties.clone()))
        });
        let (mut outcomes, mut returns) = (Vec::new(), Vec::<Foreign>::new());
        for confirm in write_all(publishes.collect::<Result<_>>()?).await? {
            let confirmation = confirm.await?;
            outcomes.push(Confirmation::of(&confirmation));
            returns
                .extend(confirmation.take_message().map(|it| Delivery::from(it.delivery).into()));
        }
        for returned in &returns {
            mark_returned(messages, returned, &mut outcomes)?;
        }
        Ok(outcomes)
    }
}

/// lapin can attach a return to another message's confirm, and these messages cannot be given an
/// id, so it is known by its content. If the broker has changed its properties, every message that
/// it may be counts as returned.
fn mark_returned(
    sent: &[Foreign],
    returned: &Foreign,
    outcomes: &mut [Confirmation],
) -> Result<()> {
    let is_alike =
        |it: &Foreign| it.routing_key == returned.routing_key && it.body == returned.body;
    let (properties, mut alike) = (returned.encoded_properties(), Vec::new());
    for (at, message) in sent.iter().enumerate() {
        if outcomes[at] == Confirmation::Returned || !is_alike(message) {
            continue;
        } else if message.encoded_properties() == properties {
            outcomes[at] = Confirmation::Returned;
            return Ok(());
        }
        alike.push(at);
    }
    if alike.is_empty() && !sent.iter().any(is_alike) {
        return Err(Error::Lost("it returned a message that was not sent".into()));
    }
    alike.into_iter().for_each(|at| outcomes[at] = Confirmation::Returned);
    Ok(())
}

#[test]
fn a_return_is_told_from_a_message_that_differs_only_in_a_header() {
    use Confirmation::{Returned, Routed};
    let message = |body: &str, region: &str| {
        let mut message = Foreign::with_body(body.into());
        message.set_header("region", region);
        message
    };
    let sent = [message("a", "north"), message("a", "south"), message("b", "south")];
    for (region, expected) in [("south", [Routed, Returned]), ("changed", [Returned, Returned])] {
        let mut outcomes = [Routed; 3];
        mark_returned(&sent, &message("a", region), &mut outcomes).unwrap();
        assert_eq!((&outcomes[..2], outcomes[2]), (&expected[..], Routed));
    }
    assert!(mark_returned(&sent, &message("c", "south"), &mut [Routed; 3]).is_err());
}
