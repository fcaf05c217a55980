//! A gate's rate with every message keyed, as a ratio to that of a bare quorum queue.
//!
//! The same publisher and consumer run on both sides, with confirms and acks. A rate is counted from
//! the first publish to the last delivery. `cargo bench --bench gate -- COUNT` sets the messages.
//!
//! A relay, which only moves messages from one quorum queue to another, shows what the second queue
//! costs by itself on this machine.

#[path = "../tests/support/mod.rs"]
mod support;
mod targets;

use std::{collections::VecDeque, process::ExitCode, time::Instant};

use futures_util::{StreamExt, TryStreamExt, future::try_join_all};
use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties,
    options::*,
    types::{AMQPValue, FieldTable},
};
use support::Warren;
use targets::Targets;

const ROUNDS: usize = 5;
const BODY: [u8; 200] = [b'x'; 200];
const BATCH: usize = 1_000;
const BATCHES_AT_ONCE: usize = 3;
const PREFETCH: u16 = 2_000;
const ACK_EVERY: usize = 100;
/// The kinds of queue behind the gate. A message passes through the gate's own quorum queue first.
const KINDS: [&str; 2] = ["quorum", "classic"];

#[tokio::main]
async fn main() -> lapin::Result<ExitCode> {
    let count = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(100_000);
    let warren = Warren::new();
    warren.serve(&["--allow-queue", "*"]);
    let (publisher, consumer) = (connect(&warren).await?, connect(&warren).await?);
    for kind in KINDS {
        warren.caller().declare(kind, of_kind(kind));
        warren.run(&["gate", "add", kind, "--to-queue", kind]).success();
    }

    warren.caller().declare("relayed", of_kind("quorum"));
    tokio::spawn(relay(connect(&warren).await?, connect(&warren).await?, "relayed", "quorum"));

    let (mut relayed, mut ratios) = (Vec::new(), KINDS.map(|_| Vec::new()));
    for round in 0..ROUNDS {
        let rate = async |exchange: &str, key: &str, queue: &str| {
            let began = Instant::now();
            let publishing = publish(&publisher, exchange, key, round * count..(round + 1) * count);
            tokio::try_join!(publishing, consume(&consumer, queue, count))?;
            lapin::Result::Ok(count as f64 / began.elapsed().as_secs_f64())
        };
        let bare = rate("", "quorum", "quorum").await?;
        relayed.push(rate("", "relayed", "quorum").await? / bare);
        for (kind, ratios) in KINDS.iter().zip(&mut ratios) {
            let gated = rate(&warren.name(&format!("gate.{kind}")), kind, kind).await?;
            eprintln!("to a {kind} queue: {gated:.0} a second; a bare quorum queue: {bare:.0}");
            ratios.push((gated / bare, gated));
        }
    }

    relayed.sort_by(f64::total_cmp);
    println!("{:<7}a relay: {:.2} times a bare quorum queue", "", relayed[ROUNDS / 2]);
    let mut targets = Targets::default();
    for (kind, mut ratios) in KINDS.into_iter().zip(ratios) {
        ratios.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (ratio, rate) = ratios[ROUNDS / 2];
        let figure = format!(
            "a gate to a {kind} queue: {rate:.0} a second, {ratio:.2} times a bare quorum queue"
        );
        targets.check(ratio >= 0.5, figure, "0.50");
    }
    Ok(targets.exit_code())
}

fn of_kind(kind: &str) -> FieldTable {
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.into()));
    arguments
}

async fn connect(warren: &Warren) -> lapin::Result<Connection> {
    Connection::connect(&warren.url, ConnectionProperties::default()).await
}

async fn publish(
    connection: &Connection,
    exchange: &str,
    key: &str,
    numbers: std::ops::Range<usize>,
) -> lapin::Result<()> {
    let channel = connection.create_channel().await?;
    channel.confirm_select(ConfirmSelectOptions::default()).await?;
    let mut unconfirmed = VecDeque::new();
    for first in numbers.clone().step_by(BATCH) {
        let batch = (first..numbers.end.min(first + BATCH)).map(|number| {
            let mut headers = FieldTable::default();
            let identity = AMQPValue::LongString(format!("order-{number}").into());
            headers.insert("x-deduplication-header".into(), identity);
            let properties = BasicProperties::default().with_delivery_mode(2).with_headers(headers);
            channel.basic_publish(
                exchange.into(),
                key.into(),
                Default::default(),
                &BODY,
                properties,
            )
        });
        unconfirmed.push_back(try_join_all(batch).await?);
        let is_last = first + BATCH >= numbers.end;
        while unconfirmed.len() >= if is_last { 1 } else { BATCHES_AT_ONCE } {
            for confirm in unconfirmed.pop_front().unwrap() {
                assert!(confirm.await?.is_ack());
            }
        }
    }
    close(channel).await
}

async fn consume(connection: &Connection, queue: &str, count: usize) -> lapin::Result<()> {
    let channel = connection.create_channel().await?;
    channel.basic_qos(PREFETCH, BasicQosOptions::default()).await?;
    let (options, arguments) = Default::default();
    let mut deliveries = channel.basic_consume(queue.into(), "".into(), options, arguments).await?;
    for taken in 1..=count {
        let tag = deliveries.next().await.expect("a delivery")?.delivery_tag;
        if taken % ACK_EVERY == 0 || taken == count {
            channel.basic_ack(tag, BasicAckOptions { multiple: true }).await?;
        }
    }
    close(channel).await
}

/// Acks each batch once it is confirmed, and meanwhile publishes the next.
async fn relay(taking: Connection, giving: Connection, from: &str, to: &str) -> lapin::Result<()> {
    let (intake, outlet) = (taking.create_channel().await?, giving.create_channel().await?);
    intake.basic_qos(2 * PREFETCH, BasicQosOptions::default()).await?;
    outlet.confirm_select(ConfirmSelectOptions::default()).await?;
    let (options, arguments) = Default::default();
    let deliveries = intake.basic_consume(from.into(), "".into(), options, arguments).await?;
    let (sender, mut unconfirmed) = tokio::sync::mpsc::unbounded_channel();
    let publishing = async {
        let mut batches = deliveries.try_ready_chunks(PREFETCH.into());
        while let Some(batch) = batches.try_next().await.map_err(|error| error.1)? {
            let confirms = try_join_all(batch.iter().map(|it| {
                let (options, properties) = (Default::default(), it.properties.clone());
                outlet.basic_publish("".into(), to.into(), options, &it.data, properties)
            }));
            sender.send((confirms.await?, batch[batch.len() - 1].delivery_tag)).unwrap();
        }
        Ok(())
    };
    let acking = async {
        while let Some((confirms, last)) = unconfirmed.recv().await {
            for confirm in confirms {
                assert!(confirm.await?.is_ack());
            }
            intake.basic_ack(last, BasicAckOptions { multiple: true }).await?;
        }
        Ok(())
    };
    tokio::try_join!(publishing, acking).map(drop)
}

async fn close(channel: Channel) -> lapin::Result<()> {
    channel.close(200, "goodbye".into()).await
}
