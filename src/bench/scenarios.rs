//! What each scenario does, with Warrener and without.

use std::{ops::Range, time::Duration};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::Serialize;

use super::{
    bare::{BareCalls, BareQueue},
    load::{Figures, Shape, Timing, WORKER, url},
    testbed::Testbed,
};
use crate::{Client, Job, Outcome, State, Stop, Worker};

const JOBS_AT_ONCE: usize = 100;
const LANES: usize = 10_000;
const POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Scenario {
    /// `done` for new works, in batches of 1,000
    Done,
    /// `submit` for works that are all done, in batches of 1,000
    Duplicates,
    /// `submit` for a burst of new works, in batches of 1,000, until all are accepted
    Submit,
    /// The same with no fairness, until all are in their queue: the rate once a backlog overflows
    Queued,
    /// `submit` for new works, one at a time from each of 64 tasks
    Calls,
    /// `done`, one call at a time
    Latency,
    /// Jobs that do nothing, from `submit` to `done`, 100 at once
    Jobs,
    /// The same, over 10,000 lanes
    Lanes,
}

impl Scenario {
    pub fn usual_count(self) -> usize {
        match self {
            Scenario::Done | Scenario::Duplicates => 500_000,
            Scenario::Submit | Scenario::Queued | Scenario::Jobs | Scenario::Lanes => 50_000,
            Scenario::Calls => 30_000,
            Scenario::Latency => 2_000,
        }
    }

    /// Warrener's figures, and the bare broker's.
    pub async fn measure(
        self,
        testbed: &mut Testbed,
        count: usize,
        fairness: bool,
    ) -> Result<(Figures, Figures)> {
        let bare = self.measure_bare(testbed, count).await?;
        let client = testbed.start_coordinator(fairness && self != Scenario::Queued).await?;
        client.declare(WORKER).await?;
        let ours = self.measure_ours(&client, testbed, count).await?;
        client.close().await;
        Ok((ours, bare))
    }

    async fn measure_ours(
        self,
        client: &Client,
        testbed: &Testbed,
        count: usize,
    ) -> Result<Figures> {
        let url = |number| match self {
            Scenario::Lanes => format!("https://h{}.example.org/page/{number}", number % LANES),
            _ => url(number),
        };
        let jobs =
            |numbers: Range<usize>| numbers.map(move |number| Job::new(url(number)).worker(WORKER));
        let done = async |numbers| Ok(client.done_all(jobs(numbers)).await?);
        let submit = async |numbers| {
            let is_new = self != Scenario::Duplicates;
            let answers = client.submit_all(jobs(numbers)).await?;
            ensure!(answers.iter().all(|it| it.is_accepted() == is_new), "an answer was wrong");
            Ok(())
        };
        let timing = match self {
            Scenario::Done => Shape::BATCHES.drive(count, done).await?,
            Scenario::Latency => Shape::ONE_BY_ONE.drive(count, done).await?,
            Scenario::Duplicates => {
                Shape::BATCHES.drive(count, done).await?;
                Shape::BATCHES.drive(count, submit).await?
            }
            Scenario::Submit => Shape::BATCHES.drive(count, submit).await?,
            Scenario::Calls => Shape::TASKS.drive(count, submit).await?,
            Scenario::Queued => {
                let timing = Shape::BATCHES.drive(count, submit).await?;
                while testbed.queued().await? < count {
                    tokio::time::sleep(POLL).await;
                }
                timing
            }
            Scenario::Jobs | Scenario::Lanes => {
                return run_jobs(client, count, Shape::BATCHES.drive(count, submit)).await;
            }
        };
        Ok(timing.stop())
    }

    async fn measure_bare(self, testbed: &Testbed, count: usize) -> Result<Figures> {
        if matches!(self, Scenario::Submit | Scenario::Queued | Scenario::Jobs | Scenario::Lanes) {
            let queue = BareQueue::open(testbed).await?;
            let publishing = Shape::BATCHES.drive(count, |numbers| queue.publish(numbers));
            let consuming = queue.consume(if matches!(self, Scenario::Jobs | Scenario::Lanes) {
                count
            } else {
                0
            });
            return Ok(tokio::try_join!(publishing, consuming)?.0.stop());
        }
        let calls = BareCalls::open(testbed).await?;
        let shape = match self {
            Scenario::Calls => Shape::TASKS,
            Scenario::Latency => Shape::ONE_BY_ONE,
            _ => Shape::BATCHES,
        };
        let mut timing = shape.drive(count, |numbers| calls.call(numbers)).await?;
        if self == Scenario::Duplicates {
            timing = shape.drive(count, |numbers| calls.call(numbers)).await?;
        }
        Ok(timing.stop())
    }
}

/// Until the coordinator itself counts them all done.
async fn run_jobs(
    client: &Client,
    count: usize,
    submitting: impl Future<Output = Result<Timing>>,
) -> Result<Figures> {
    let stop = Stop::new();
    let worker = Worker::new(client, WORKER).concurrency(JOBS_AT_ONCE).stopped_by(&stop);
    let working = async { Ok(worker.run(async |_| Ok(Outcome::done())).await?) };
    let watching = async {
        let timing = submitting.await?;
        while client.stats().await?.get(&State::Done) < Some(&(count as u64)) {
            tokio::time::sleep(5 * POLL).await;
        }
        stop.close();
        anyhow::Ok(timing.stop())
    };
    Ok(tokio::try_join!(watching, working)?.0)
}
