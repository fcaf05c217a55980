//! Tries what a role must be allowed, with queues that end with this connection.

use anyhow::{Result, bail};

use super::{Finding, Patient};
use crate::{
    amqp::{self, Connection, Consume, Error, Message},
    cli::operate::output::shell_word,
    protocol::Namespace,
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Role {
    Worker,
    Operator,
    Coordinator,
}

enum Deed {
    /// Declare a queue of such a name, and consume it.
    Own(String),
    Publish(String),
    Subscribe(String),
}

pub(super) async fn check(patient: &Patient, role: Role) -> Result<Vec<Finding>> {
    let namespace = &patient.namespace;
    let mut deeds = vec![
        Deed::Own(namespace.reply_queue("")),
        Deed::Publish(namespace.exchange().into()),
        Deed::Subscribe(namespace.events()),
    ];
    deeds.extend((role != Role::Worker).then(|| Deed::Publish(namespace.admin())));
    if role == Role::Coordinator {
        deeds.extend([Deed::Own(format!("{namespace}.")), Deed::Publish(String::new())]);
    }
    let connection = patient.connect().await?;
    let mut refused = Vec::new();
    for deed in &deeds {
        match deed.attempt(&connection, namespace).await {
            // The broker asks for the permission first. What is missing is the topology's matter.
            Ok(()) | Err(Error::NotFound(_)) => {}
            Err(Error::Refused(_)) => refused.push(deed.words()),
            Err(error) => bail!(error),
        }
    }
    let user = patient.broker.login().unwrap_or_default().0;
    if refused.is_empty() {
        return Finding::ok(format!("{user} may act as {}", role.words())).alone();
    }
    let words = [patient.broker.vhost().to_owned(), user.to_owned()];
    let words = words.into_iter().chain(role.patterns(namespace)).map(|word| shell_word(&word));
    Finding::problem(
        format!("{user} may not {}, as {} must", refused.join(", or "), role.words()),
        format!("rabbitmqctl set_permissions -p {}", words.collect::<Vec<_>>().join(" ")),
    )
    .alone()
}

impl Deed {
    async fn attempt(&self, connection: &Connection, namespace: &Namespace) -> amqp::Result<()> {
        let channel = connection.channel().await?;
        let unique = format!("doctor-{:016x}", fastrand::u64(..));
        match self {
            Deed::Own(prefix) => {
                let queue = &format!("{prefix}{unique}");
                channel.declare_exclusive(queue, 1).await?;
                channel.consume(Consume { queue, tag: "doctor", ..Consume::default() }).await?;
            }
            Deed::Publish(exchange) => {
                let unroutable = Message::to_exchange(exchange, unique, Vec::new());
                channel.confirming().await?.publish_confirmed(&[unroutable]).await?;
            }
            Deed::Subscribe(exchange) => {
                let queue = namespace.reply_queue(&unique);
                channel.declare_exclusive(&queue, 1).await?;
                channel.bind(&queue, exchange, &unique).await?;
            }
        }
        Ok(())
    }

    fn words(&self) -> String {
        match self {
            Deed::Own(prefix) => format!("declare and consume {prefix}*"),
            Deed::Publish(exchange) if exchange.is_empty() => "publish to amq.default".into(),
            Deed::Publish(exchange) => format!("publish to {exchange}"),
            Deed::Subscribe(exchange) => format!("bind to {exchange}"),
        }
    }
}

impl Role {
    fn words(self) -> &'static str {
        match self {
            Role::Worker => "a worker",
            Role::Operator => "an operator",
            Role::Coordinator => "a coordinator",
        }
    }

    /// Configure, write and read, as in `rabbitmq-definitions.json`.
    fn patterns(self, namespace: &Namespace) -> [String; 3] {
        let patterns = match self {
            Role::Worker => {
                [r"^NS\.reply\..+$", r"^NS(\.reply\..+)?$", r"^NS\.(reply\..+|work\..+|events)$"]
            }
            Role::Operator => [
                r"^NS\.reply\..+$",
                r"^NS(\.reply\..+|\.admin)?$",
                r"^NS\.(reply\..+|work\..+|events|rejected)$",
            ],
            Role::Coordinator => [
                r"^NS(\..*)?$",
                r"^(NS(\..*)?|amq\.default)$",
                r"^(NS(\..*)?|amq\.rabbitmq\.event)$",
            ],
        };
        patterns.map(|pattern| pattern.replace("NS", namespace.exchange()))
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;
    use serde_json::Value;

    use super::*;

    #[test]
    fn the_cure_grants_what_the_definitions_do() {
        let definitions = include_str!("../../../../rabbitmq-definitions.json");
        let definitions: Value = serde_json::from_str(definitions).unwrap();
        for role in Role::value_variants() {
            let user = format!("warrener-{}", role.to_possible_value().unwrap().get_name());
            let mut grants = definitions["permissions"].as_array().unwrap().iter();
            let grant = grants.find(|grant| grant["user"] == *user).unwrap();
            let granted =
                ["configure", "write", "read"].map(|right| grant[right].as_str().unwrap());
            assert_eq!(role.patterns(&Namespace::default()), granted, "{user}");
        }
    }
}
