//! `warrener tail`.

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};

use super::{
    Global, Output,
    output::{note, now},
};
use crate::amqp::{self, Broker, Connection, Consume, Consumer, Intake, Retry, process_name};

/// Past this, the broker drops the oldest events that a slow reader has not taken.
const BACKLOG_BYTES: u32 = 16 << 20;
const PREFETCH: u16 = 100;

/// Follow events: deaths, dead jobs, pauses, finished flows and new leaders
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  warrener tail
  warrener tail job.dead 'lane.*' --json")]
pub(crate) struct Args {
    /// Only these: caller.died, job.dead, lane.paused, lane.reopened, flow.finished,
    /// leader.elected. * stands for one word
    #[arg(default_value = "#", hide_default_value = true, value_name = "EVENT", value_parser = topic)]
    topics: Vec<String>,
}

/// A misspelt event would be waited for in silence.
fn topic(text: &str) -> Result<String, String> {
    let events = [
        "caller.died",
        "job.dead",
        "lane.paused",
        "lane.reopened",
        "flow.finished",
        "leader.elected",
    ];
    let pattern = wildmatch::WildMatch::new(&text.replace('#', "*"));
    if events.iter().any(|event| pattern.matches(event)) {
        Ok(text.into())
    } else {
        Err(format!("it matches no event; use one of {}", events.join(", ")))
    }
}

struct Subscription {
    _connection: Connection,
    channel: amqp::Channel,
    events: Consumer,
}

impl Args {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let broker = global.broker()?;
        let mut subscription = match self.subscribe(&broker, global).await {
            Err(amqp::Error::NotFound(_)) => {
                bail!("no coordinator has served `{}`; start `warrener serve`", global.namespace)
            }
            subscribed => subscribed?,
        };
        loop {
            note("Following events. Ctrl-C stops.");
            while let Ok(event) = subscription.events.next().await {
                show(Output::new(global), &event.body)?;
                let _ = subscription.channel.ack(event.tag).await;
            }
            note("The connection was lost. Events are missed until it is back.");
            let mut retry = Retry::default();
            subscription = loop {
                match self.subscribe(&broker, global).await {
                    Ok(subscription) => break subscription,
                    Err(refusal @ amqp::Error::Refused(_)) => bail!(refusal),
                    Err(_) => retry.pause().await,
                }
            };
        }
    }

    async fn subscribe(&self, broker: &Broker, global: &Global) -> amqp::Result<Subscription> {
        let name = format!("{} tail {}", global.namespace, process_name());
        let connection = broker.connect(&name, Intake::BY_PREFETCH).await?;
        let channel = connection.channel().await?;
        let queue = global.namespace.reply_queue(&format!("tail-{:032x}", fastrand::u128(..)));
        channel.declare_exclusive(&queue, BACKLOG_BYTES).await?;
        for topic in &self.topics {
            channel.bind(&queue, &global.namespace.events(), topic).await?;
        }
        let how = Consume { queue: &queue, tag: &name, prefetch: Some(PREFETCH), from: None };
        Ok(Subscription { events: channel.consume(how).await?, channel, _connection: connection })
    }
}

/// Read loosely, so that the events of a newer coordinator are shown too.
fn show(output: Output, body: &[u8]) -> Result<()> {
    let Ok(mut event) = serde_json::from_slice::<Map<String, Value>>(body) else {
        return Ok(());
    };
    let at = now();
    let topic = event.get("event").and_then(Value::as_str).unwrap_or_default();
    let mut words = format!("{at}  {topic:14}");
    for (name, value) in event.iter().filter(|(name, _)| !matches!(&***name, "event" | "key")) {
        match value {
            Value::Array(items) => words += &format!("  {name}={}", items.len()),
            Value::String(text) if text.is_empty() => {}
            other => words += &format!("  {name}={other}"),
        }
    }
    event.entry("at").or_insert(serde_json::to_value(at).context("the clock is out of range")?);
    output.say(&event, words)
}
