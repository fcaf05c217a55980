//! Putting back the jobs that a policy or a worker has moved to `NS.rejected`.
//!
//! It says `start` for each, as a worker would. The coordinator then has the job again, and
//! publishes it when the claim is released.

use anyhow::Result;
use serde::Serialize;

use super::queue_reader::QueueReader;
use crate::{
    admin::AdminClient,
    amqp::Broker,
    protocol::{Call, Namespace, Status},
};

const PREFETCH: u16 = 1_000;

#[derive(Default, Serialize)]
pub(crate) struct Requeued {
    pub requeued: u64,
    /// Copies of jobs that are finished, running or kept by the coordinator.
    pub not_needed: u64,
    /// Messages that are no jobs, or that were refused.
    pub left: u64,
    /// Why the first of those jobs was refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
}

pub(crate) async fn requeue(
    coordinator: &AdminClient,
    broker: &Broker,
    namespace: &Namespace,
) -> Result<Requeued> {
    let mut tally = Requeued::default();
    let Some(mut reader) =
        QueueReader::open(broker, namespace, "requeue", namespace.rejected()).await?
    else {
        return Ok(tally);
    };
    // Nothing is acked until the end, since what is left must stay unacked all the while.
    let (mut prefetch, mut seen, mut handed) = (0, 0, Vec::new());
    while reader.expected > 0 {
        if seen >= prefetch {
            reader.add_prefetch(PREFETCH).await?;
            prefetch += usize::from(PREFETCH);
        }
        let taken = reader.take().await?;
        if taken.is_empty() {
            break;
        }
        seen += taken.len();
        let start = |(tag, job): (u64, Option<_>)| {
            Some((tag, Call::Start { job: job?, keep: None, early: None }))
        };
        let (tags, starts): (Vec<_>, Vec<_>) = taken.into_iter().filter_map(start).unzip();
        for (tag, answer) in tags.into_iter().zip(coordinator.ask_all(starts).await?) {
            match answer.status {
                Status::Run | Status::Held => tally.requeued += 1,
                Status::Skip => tally.not_needed += 1,
                _ => {
                    tally.refusal = tally.refusal.or(answer.message);
                    continue;
                }
            }
            handed.push(tag);
        }
    }
    tally.left = (seen - handed.len()) as u64;
    // The claims were dropped with their answers, and their releases leave ahead of this.
    coordinator.ask(Call::Ping {}).await?;
    reader.ack(&handed, false).await?;
    reader.close().await;
    Ok(tally)
}
