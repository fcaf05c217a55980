//! What only an operator's commands ask of the broker.

use std::{
    io::{self, Read, Write},
    time::Duration,
};

use amq_protocol::{
    frame::{AMQPFrame, parse_frame},
    protocol::{AMQPClass, connection::AMQPMethod},
    tcp::AMQPUriTcpExt,
    types::FieldTable,
    uri::{AMQPScheme, AMQPUri},
};
use lapin::{ExchangeKind, options::*};
use tokio::{task::spawn_blocking, time::timeout};

use super::{Broker, Channel, Error, Result, Tls, channel::reply, message::short};

pub(crate) const AMAZON_MQ: &str =
    "Amazon MQ does not support streams, and can lose data if one is declared";

const GREET_FOR: Duration = Duration::from_secs(5);
const GREETING_BYTES: u32 = 64 << 10;

impl Broker {
    /// The user and its password, which the management API takes too.
    pub fn login(&self) -> Option<(&str, &str)> {
        let login = &self.nodes.first()?.authority.userinfo;
        Some((&login.username, &login.password))
    }

    pub fn with_login(mut self, user: &str, password: &str) -> Broker {
        self.nodes.iter_mut().for_each(|node| node.authority.userinfo.username = user.to_owned());
        Broker { password_file: None, ..self.password(password) }
    }

    pub fn uses_tls(&self) -> bool {
        self.nodes.iter().any(|node| node.scheme == AMQPScheme::AMQPS)
    }

    pub fn authority(&self) -> Option<&str> {
        self.tls.authority.as_deref()
    }

    /// The cluster's nodes, each as a broker of its own.
    pub fn each_node(&self) -> impl Iterator<Item = Broker> {
        self.nodes.iter().map(|node| Broker { nodes: vec![node.clone()], ..self.clone() })
    }

    /// Amazon MQ greets as any RabbitMQ does, so it is known by its address.
    pub fn is_amazon_mq(&self) -> bool {
        self.nodes.iter().map(|node| node.authority.host.to_ascii_lowercase()).any(|host| {
            host.contains(".mq.")
                && [".amazonaws.com", ".on.aws"].iter().any(|it| host.ends_with(it))
        })
    }

    /// The first node's product and version. They are in the greeting, which lapin does not keep.
    pub async fn product(&self) -> Result<[String; 2]> {
        let unknown = || Error::Lost("its greeting names no version".into());
        let (node, tls) = (self.nodes.first().ok_or_else(unknown)?.clone(), self.tls.clone());
        let greeted = timeout(GREET_FOR, spawn_blocking(move || greeting(&node, &tls))).await;
        let frame = greeted.ok().and_then(|joined| joined.ok()).ok_or_else(unknown)?;
        let frame = frame.map_err(|error| Error::Lost(error.to_string()))?;
        let Ok((_, AMQPFrame::Method(_, AMQPClass::Connection(AMQPMethod::Start(start))))) =
            parse_frame(frame.as_slice())
        else {
            return Err(unknown());
        };
        let text =
            |name| Some(start.server_properties.inner().get(name)?.as_long_string()?.to_string());
        Ok([text("product").unwrap_or_default(), text("version").ok_or_else(unknown)?])
    }
}

/// The first frame that a node sends.
fn greeting(node: &AMQPUri, tls: &Tls) -> io::Result<Vec<u8>> {
    let connected = node.connect_with_config(tls.config().as_ref());
    let mut socket = connected.map_err(|error| io::Error::other(error.to_string()))?;
    socket.set_nonblocking(false)?;
    socket.write_all(b"AMQP\x00\x00\x09\x01")?;
    socket.flush()?;
    let mut preamble = [0; 7];
    socket.read_exact(&mut preamble)?;
    let [_, _, _, size @ ..] = preamble;
    let (mut frame, rest) = (preamble.to_vec(), u32::from_be_bytes(size).min(GREETING_BYTES) + 1);
    socket.take(rest.into()).read_to_end(&mut frame)?;
    Ok(frame)
}

impl Channel {
    /// With all its messages. One that does not exist is no error.
    pub async fn delete_queue(&self, name: &str) -> Result<()> {
        reply(self.inner.queue_delete(short(name)?, QueueDeleteOptions::default())).await.map(drop)
    }

    pub async fn delete_exchange(&self, name: &str) -> Result<()> {
        reply(self.inner.exchange_delete(short(name)?, ExchangeDeleteOptions::default())).await
    }

    /// [`Error::NotFound`], which closes the channel, unless the exchange exists.
    pub async fn find_exchange(&self, name: &str) -> Result<()> {
        let options = ExchangeDeclareOptions { passive: true, ..Default::default() };
        let (name, kind) = (short(name)?, ExchangeKind::Direct);
        reply(self.inner.exchange_declare(name, kind, options, FieldTable::default())).await
    }
}

#[test]
fn amazon_mq_is_told_from_other_machines_at_amazon() {
    let is_it = |host| Broker::parse(&format!("amqps://{host}")).unwrap().is_amazon_mq();
    assert!(is_it("b-1a2b.mq.eu-west-1.amazonaws.com") && is_it("b-1a2b.mq.us-east-1.on.aws"));
    assert!(!is_it("ec2-1-2-3-4.compute.amazonaws.com") && !is_it("rabbit.mq.example.org"));
}
