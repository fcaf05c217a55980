//! Whether the namespace's exchanges and queues exist, and are what they should be.

use anyhow::Result;

use super::{Finding, Target};
use crate::{
    admin::text::counted,
    amqp::{
        self, Connection, Error,
        topology::{Argument, DISCONNECTED_TIMEOUT, Queue},
    },
};

/// With any of these changed, calls or stored state can be lost.
const VITAL_ARGUMENTS: [&str; 6] = [
    "durable",
    "x-queue-type",
    "x-single-active-consumer",
    "x-max-age",
    "x-expires",
    "x-message-ttl",
];
/// The journal's sizes are the operator's choice, and a coordinator checks them as it starts.
const JOURNAL_SIZES: [&str; 2] = ["x-max-length-bytes", "x-stream-max-segment-size-bytes"];
const MAX_DIFFERENCES: usize = 12;

pub(super) async fn check(target: &Target) -> Result<Vec<Finding>> {
    let (namespace, connection) = (&target.namespace, target.connect().await?);
    let (mut findings, mut missing, mut forbidden) = (Vec::new(), Vec::new(), false);
    let mut exists = |name: &str, found: amqp::Result<()>| {
        match found {
            Err(Error::NotFound(_)) => missing.push(name.to_owned()),
            Err(Error::Refused(_)) => forbidden = true,
            found => return found.map(|()| true),
        }
        Ok(false)
    };
    for exchange in [namespace.exchange(), &namespace.admin(), &namespace.events()] {
        exists(exchange, connection.channel().await?.find_exchange(exchange).await)?;
    }
    let queues =
        [Queue::inbox(namespace), Queue::journal(namespace, 1 << 30), Queue::rejected(namespace)];
    for queue in queues.into_iter().chain(Queue::tail(namespace)) {
        let measured = connection.channel().await?.measure(&queue.name).await;
        // Declaring is the only way to compare arguments, so it is done only for a queue that
        // exists.
        if !exists(&queue.name, measured.clone().map(drop))? {
            continue;
        }
        if let (Ok((count @ 1.., _)), true) = (measured, queue.name == namespace.rejected()) {
            findings.push(Finding::warning(
                format!("{} holds {}", queue.name, counted(count.into(), "message")),
                "`warrener requeue` puts back the jobs among them, which may be the only copies. \
                 Look at the rest in the management UI, and then purge it",
            ));
        }
        let compared = compare(&connection, queue.clone(), queue.name == namespace.journal()).await;
        exists(&queue.name, compared.map(|differences| findings.extend(differences)))?;
    }
    if !missing.is_empty() {
        let cure = "start `warrener serve`, which declares them";
        findings.push(Finding::problem(format!("missing: {}", missing.join(", ")), cure));
    }
    if forbidden {
        let cure = Some("run this as the coordinator's user");
        findings.push(Finding::unchecked("this user may not compare the queues' arguments", cure));
    }
    if findings.is_empty() {
        findings.push(Finding::ok("every exchange and queue is as a coordinator declares it"));
    }
    Ok(findings)
}

/// A refused declaration names only one difference. So this declares again with the broker's value
/// for that argument, until there is none left.
async fn compare(
    connection: &Connection,
    mut queue: Queue,
    is_journal: bool,
) -> amqp::Result<Option<Finding>> {
    let mut differences = Vec::new();
    for _ in 0..MAX_DIFFERENCES {
        let refusal = match connection.channel().await?.declare(&queue).await {
            Ok(()) => break,
            Err(Error::Differs(refusal)) => refusal,
            Err(error) => return Err(error),
        };
        let Some((name, current)) = difference(&refusal) else {
            return Err(Error::Differs(refusal));
        };
        let words = format!("{name} is {}", current.unwrap_or("not set"));
        if VITAL_ARGUMENTS.contains(&name) {
            let cure = match is_journal {
                true => "`warrener drain` to a new namespace, whose journal a coordinator declares",
                false => "delete the queue; a coordinator declares it again, and callers resend",
            };
            let finding = format!("on {}, {words}, so state or calls can be lost", queue.name);
            return Ok(Some(Finding::problem(finding, cure)));
        }
        // A policy can stand in for that timeout, so the check of policies judges it.
        if name != DISCONNECTED_TIMEOUT && !(is_journal && JOURNAL_SIZES.contains(&name)) {
            differences.push(words);
        }
        let Some(at) = queue.arguments.iter().position(|(ours, _)| *ours == name) else {
            break;
        };
        let (name, _) = queue.arguments.remove(at);
        let value = |text: &str| text.parse().map_or(Argument::Text(text.into()), Argument::Number);
        queue.arguments.extend(current.map(|current| (name, value(current))));
    }
    Ok((!differences.is_empty()).then(|| {
        Finding::warning(
            format!("on {}, {}", queue.name, differences.join(", and ")),
            "if that is not on purpose, delete the queue once it is empty",
        )
    }))
}

/// An argument and its value, from "inequivalent arg 'x' for queue …: … but current is '2'".
fn difference(refusal: &str) -> Option<(&str, Option<&str>)> {
    let (name, rest) = refusal.split_once("inequivalent arg '")?.1.split_once('\'')?;
    Some((name, rest.rsplit_once("current is")?.1.split('\'').nth(1)))
}
