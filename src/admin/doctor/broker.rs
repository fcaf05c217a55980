//! The checks of RabbitMQ itself: its nodes, version, alarms and event plugin.

use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{sleep, timeout};

use super::{Finding, Target};
use crate::{
    amqp::{self, Broker, Error, Message, is_about_tls},
    protocol::listing::Overview,
};

const OLDEST_VERSION: (u32, u32) = (3, 10);
const EVENT_EXCHANGE: &str = "amq.rabbitmq.event";
const PUBLISH_FOR: Duration = Duration::from_secs(10);

/// A node that answers, and a finding for each node.
pub(super) async fn connections(target: &Target) -> (Option<Broker>, Vec<Finding>) {
    let (mut reached, mut findings) = (None, Vec::new());
    for node in target.broker.each_node() {
        let user = node.login().unwrap_or_default().0;
        findings.push(match target.connect_to(&node).await {
            Ok(connection) => {
                connection.close().await;
                reached = Some(node.clone());
                Finding::ok(format!("{node}, vhost {}, as {user}", node.vhost()))
            }
            Err(Error::Refused(cause)) => Finding::problem(
                format!("{node} refuses {user}: {cause}"),
                "check the password, and that the vhost exists and the user has permissions in it",
            ),
            Err(Error::Limit(cause)) => Finding::problem(
                format!("{node} refuses {user}: {cause}"),
                "raise that limit, or close connections that are not needed",
            ),
            Err(Error::Unreachable { cause, .. })
                if is_about_tls(&cause) || node.uses_tls() && is_a_hang_up(&cause) =>
            {
                Finding::problem(
                    format!("TLS with {node} fails: {cause}"),
                    "give its authority with --tls-ca, use the host name on its certificate, \
                 and check --tls-cert",
                )
            }
            Err(Error::Unreachable { cause, .. }) => Finding::problem(
                format!("{node} cannot be reached: {cause}"),
                "start RabbitMQ, or set --amqp-url",
            ),
            Err(error) => Finding::problem(format!("{node}: {error}"), "check --amqp-url"),
        });
    }
    (reached, findings)
}

/// A broker that refuses a client's certificate can hang up before its reason is read.
fn is_a_hang_up(cause: &str) -> bool {
    let cause = cause.to_lowercase();
    ["reset", "broken pipe", "abort", "closed", "eof", "end of file", "not connected"]
        .iter()
        .any(|word| cause.contains(word))
}

pub(super) async fn version(node: &Broker) -> Result<Vec<Finding>> {
    if node.is_amazon_mq() {
        return Finding::problem(amqp::admin::AMAZON_MQ, "use a RabbitMQ that has them").alone();
    }
    let [product, version] = node.product().await?;
    judge_version(&product, &version).alone()
}

fn judge_version(product: &str, version: &str) -> Finding {
    if !product.contains("RabbitMQ") {
        let finding =
            format!("the broker is {product} {version}, which lacks RabbitMQ's quorum queues");
        return Finding::problem(finding, "use RabbitMQ 3.10 or later");
    }
    match series(version) {
        Some(found) if found >= OLDEST_VERSION => Finding::ok(format!("RabbitMQ {version}")),
        Some(_) => Finding::problem(format!("RabbitMQ {version} is too old"), "use 3.10 or later"),
        None => Finding::unchecked(format!("`{version}` is no version number"), None),
    }
}

/// The first two numbers of a version.
pub(super) fn series(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split(['.', '-', '+']).map_while(|number| number.parse().ok());
    numbers.next().zip(numbers.next())
}

/// An alarm shows only to a connection that publishes. No queue takes these messages.
pub(super) async fn is_blocked(target: &Target) -> amqp::Result<bool> {
    let connection = target.connect().await?;
    let blocked = async {
        while !connection.is_blocked() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    // Two, because the first can pass before the block begins. A refusal is ignored.
    let published = async {
        let message = [Message::to_exchange(target.namespace.exchange(), "", b"{}".into())];
        for _ in 0..2 {
            let _ =
                connection.channel().await?.confirming().await?.publish_confirmed(&message).await;
        }
        Ok(())
    };
    let late = |_| Error::Lost(format!("a publish was not confirmed within {PUBLISH_FOR:?}"));
    tokio::select! {
        () = blocked => Ok(true),
        ended = timeout(PUBLISH_FOR, published) => ended.map_err(late)?.map(|()| connection.is_blocked()),
    }
}

pub(super) fn alarms(is_blocked: bool) -> Vec<Finding> {
    vec![match is_blocked {
        false => Finding::ok("publishing is not blocked"),
        true => Finding::problem(
            "a memory or disk alarm blocks every publish, so no call is answered",
            "`rabbitmq-diagnostics alarms` says which; free memory or disk on that node",
        ),
    }]
}

pub(super) async fn events(target: &Target, leader: Option<&Overview>) -> Result<Vec<Finding>> {
    const WITHOUT_EVENTS: &str = "a dead worker is noticed by probes alone, in about a second";
    if leader.is_some_and(|leader| leader.hears_events) {
        return Finding::ok("the leader hears of closed connections at once").alone();
    }
    let own = target.broker.vhost();
    for vhost in [own, "/"] {
        let found = async {
            let connection = target.connect_to(&target.broker.clone().in_vhost(vhost)).await?;
            connection.channel().await?.find_exchange(EVENT_EXCHANGE).await
        };
        return match (found.await, leader) {
            (Err(Error::NotFound(_)), _) => continue,
            (Ok(()), None) => Finding::ok(format!("the event plugin is on, in the vhost {vhost}")),
            (Ok(()), Some(_)) => Finding::warning(
                format!("the event plugin is on, but the leader does not hear it: {WITHOUT_EVENTS}"),
                format!(
                    "let the coordinator's user read {EVENT_EXCHANGE} in the vhost {vhost}; if it \
                     may, wait a minute, which is how often a coordinator looks for the plugin"
                ),
            ),
            (Err(Error::Refused(_)), _) if vhost != own => Finding::warning(
                format!(
                    "events are not in the vhost {own}, and this user is kept out of /: {WITHOUT_EVENTS}"
                ),
                format!(
                    "enable rabbitmq_event_exchange, and either set event_exchange.vhost = {own} \
                     or let the coordinator's user into /"
                ),
            ),
            (Err(Error::Refused(_)), _) => {
                Finding::unchecked("this user may not look for the event exchange", None)
            }
            (Err(error), _) => bail!(error),
        }
        .alone();
    }
    Finding::warning(
        format!("the event plugin is off, or in another vhost: {WITHOUT_EVENTS}"),
        format!(
            "run `rabbitmq-plugins enable rabbitmq_event_exchange`; \
             if event_exchange.vhost is set, make it {own}"
        ),
    )
    .alone()
}

#[cfg(test)]
mod tests {
    use super::{super::Verdict, *};

    #[test]
    fn versions_are_compared_as_numbers() {
        let verdicts = ["3.9.29", "3.10.0", "4.0.0-rc.1", "next"]
            .map(|it| judge_version("RabbitMQ", it).verdict);
        assert_eq!(verdicts, [Verdict::Problem, Verdict::Ok, Verdict::Ok, Verdict::Unchecked]);
        assert_eq!(judge_version("LavinMQ", "4.0.0").verdict, Verdict::Problem);
    }
}
