//! A cron schedule. However many processes declare it, each tick makes one run.

use std::sync::atomic::{AtomicU32, Ordering};

use warrener::{Client, Job, Outcome, Schedule, Stop, Worker};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = Client::from_env().await?;
    // With six fields the first is seconds. "30 2 * * *" would be nightly.
    let each_second = Schedule::cron("* * * * * *").zone("Europe/Prague");
    client.schedule("tidy", each_second, Job::new("cache:main").worker("tidier")).await?;

    let (stop, runs) = (Stop::new(), AtomicU32::new(1));
    let worker = Worker::new(&client, "tidier").stopped_by(&stop);
    let working = worker.run(move |job| {
        let run = runs.fetch_add(1, Ordering::Relaxed);
        if run == 2 {
            stop.close();
        }
        async move {
            println!("run {run}: tidying {}", job.url());
            Ok(Outcome::done())
        }
    });
    working.await?;
    Ok(client.unschedule("tidy").await?)
}
