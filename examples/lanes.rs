//! Lanes: one customer is limited, one is told to slow down, and the third waits for neither.

use std::time::{Duration, Instant};

use warrener::{Client, Job, Limit, Outcome, Run, Stop, Worker};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = Client::from_env().await?;
    client.limit("limited", Limit::new().rate(4.0)).await?;

    let began = Instant::now();
    let stop = Stop::new();
    let worker = Worker::new(&client, "mailer").concurrency(4).stopped_by(&stop);
    let working = tokio::spawn(worker.run(move |job: Run| async move {
        if job.url().starts_with("throttled") && began.elapsed() < Duration::from_secs(1) {
            return Ok(Outcome::throttled_for(Duration::from_secs(1)));
        }
        println!("{:>5} ms  sent {}", began.elapsed().as_millis(), job.url());
        Ok(Outcome::done())
    }));

    let mut jobs = Vec::new();
    for lane in ["limited", "throttled", "free"] {
        jobs.extend((1..=3).map(|n| {
            Job::new(format!("{lane}:{n}")).worker("mailer").lane(lane).fresh_for(Duration::ZERO)
        }));
    }
    client.submit_all(&jobs).await?;
    for job in &jobs {
        client.result(job).await?;
    }

    stop.close();
    Ok(working.await??)
}
