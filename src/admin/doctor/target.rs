//! What the checks look at.

use crate::{
    amqp::{self, Broker, Connection, Link, ReadLimits, process_name},
    protocol::Namespace,
};

pub(crate) struct Target {
    pub broker: Broker,
    pub namespace: Namespace,
}

impl Target {
    pub(super) async fn connect(&self) -> amqp::Result<Connection> {
        self.connect_to(&self.broker).await
    }

    pub(super) async fn connect_to(&self, broker: &Broker) -> amqp::Result<Connection> {
        broker.connect(&self.connection_name(), ReadLimits::BY_PREFETCH).await
    }

    pub(super) fn link(&self) -> Link {
        Link::new(self.broker.clone(), self.connection_name())
    }

    fn connection_name(&self) -> String {
        format!("{} doctor {}", self.namespace, process_name())
    }
}
