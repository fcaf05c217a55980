//! Whether the namespace's exchanges and queues exist, and are what they should be.

use anyhow::Result;
use bytesize::ByteSize;

use super::{Finding, Patient};
use crate::{
    amqp::{self, Connection, Error, topology::Queue},
    cli::operate::output::counted,
    protocol::{Namespace, listing::Overview},
};

/// With any of these changed, calls or stored state can be lost.
const VITAL_ARGUMENTS: [&str; 6] = [
    "'durable'",
    "'x-queue-type'",
    "'x-single-active",
    "'x-max-age'",
    "'x-expires'",
    "'x-message-ttl'",
];

pub(super) async fn check(patient: &Patient, leader: Option<&Overview>) -> Result<Vec<Finding>> {
    let (namespace, connection) = (&patient.namespace, patient.connect().await?);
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
    for queue in
        [Queue::inbox(namespace), Queue::journal(namespace, 1 << 30), Queue::rejected(namespace)]
    {
        let measured = connection.channel().await?.measure(&queue.name).await;
        // Declaring is the only way to compare arguments, and must not bring a queue into being.
        if !exists(&queue.name, measured.clone().map(drop))? {
            continue;
        }
        if let (Ok((count @ 1.., _)), true) = (measured, queue.name == namespace.rejected()) {
            findings.push(Finding::warning(
                format!("{} holds {}", queue.name, counted(count.into(), "unreadable message")),
                "look at them in the management UI, mend their sender, and purge the queue",
            ));
        }
        let compared = compare(&connection, namespace, &queue, leader).await;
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

async fn compare(
    connection: &Connection,
    namespace: &Namespace,
    queue: &Queue,
    leader: Option<&Overview>,
) -> amqp::Result<Option<Finding>> {
    let mut declared = connection.channel().await?.declare(queue).await;
    // The journal's size is the operator's choice, and only a refusal tells what it is.
    let mut retention = 1 << 30;
    if queue.name == namespace.journal() {
        if let Err(Error::Differs(text)) = &declared
            && let Some(bytes) = current_size(text)
        {
            retention = bytes;
            declared = connection.channel().await?.declare(&Queue::journal(namespace, bytes)).await;
        }
        if declared.is_ok() {
            let cure = "lower --max-stored, or `warrener drain` to a namespace with a larger \
                        --journal-size";
            return Ok(too_small(retention, leader).map(|finding| Finding::problem(finding, cure)));
        }
    }
    let Err(Error::Differs(text)) = declared else {
        return declared.map(|()| None);
    };
    let difference = text.trim_start_matches("PRECONDITION_FAILED - ");
    Ok(Some(if VITAL_ARGUMENTS.iter().any(|argument| text.contains(argument)) {
        let cure = match queue.name == namespace.journal() {
            true => "`warrener drain` to a new namespace, whose journal a coordinator declares",
            false => "delete the queue; a coordinator declares it again, and callers resend",
        };
        Finding::problem(difference, cure)
    } else {
        Finding::warning(difference, "if that is not on purpose, delete the queue once it is empty")
    }))
}

/// From "inequivalent arg 'x-max-length-bytes' for queue …: received '1' but current is '2'".
fn current_size(refusal: &str) -> Option<u64> {
    let (_, current) =
        refusal.split_once("arg 'x-max-length-bytes'")?.1.rsplit_once("current is")?;
    current.split('\'').nth(1)?.parse().ok()
}

/// The journal must keep the last complete sweep while the next is written, and all between.
pub(super) fn too_small(retention: u64, leader: Option<&Overview>) -> Option<String> {
    let stored = leader?.max_stored_bytes;
    (retention / 4 < stored).then(|| {
        let (retention, stored) = (ByteSize(retention), ByteSize(stored));
        format!("the journal keeps {retention}, less than 4 times --max-stored ({stored})")
    })
}
