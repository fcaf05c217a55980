//! A worker with a typed payload, a retry, a result and a hook.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use warrener::{Client, Failure, Job, Outcome, Run, Stop, Worker};

#[derive(Serialize, Deserialize)]
struct Invoice {
    cents: Vec<u64>,
}

async fn total(job: Run) -> Result<Outcome, Failure> {
    let invoice: Invoice = job.payload()?;
    if job.attempt() == 1 {
        return Err("the ledger is locked".into());
    }
    Outcome::done_with(invoice.cents.iter().sum::<u64>())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = Client::from_env().await?;
    // Without a `Stop`, a worker runs until SIGTERM or Ctrl-C.
    let stop = Stop::new();
    let worker = Worker::new(&client, "billing").concurrency(8).stopped_by(&stop);
    let worker = worker.around(|job, next| async move {
        let (attempt, began) = (job.attempt(), Instant::now());
        let ended = next.run(job).await;
        println!("attempt {attempt} took {:?}; ok: {}", began.elapsed(), ended.is_ok());
        ended
    });
    let working = tokio::spawn(worker.run(total));

    let job = Job::new("invoice:42").worker("billing").backoff(Duration::from_millis(200));
    let job = job.payload(Invoice { cents: vec![1_200, 350] })?;
    println!("{:?}", client.submit(&job).await?);
    println!("{:?}", client.result(&job).await?);

    stop.close();
    Ok(working.await??)
}
