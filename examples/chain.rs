//! A chain: each step gets the result of the one before.

use std::time::Duration;

use tokio::sync::mpsc;
use warrener::{Chain, Client, Job, Outcome, Run, Stop, Worker};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = Client::from_env().await?;
    let step = |name| {
        Job::new("video:7").worker("media").processor(name).fresh_for(Duration::from_secs(10))
    };
    let steps = ["download", "transcode", "upload"].map(step);
    client.chain(Chain::new("publish:7", steps).then(step("announce"))).await?;

    let (announced, mut announcements) = mpsc::channel(1);
    let stop = Stop::new();
    let worker = Worker::new(&client, "media").stopped_by(&stop);
    let working = tokio::spawn(worker.run(move |job: Run| {
        let announced = announced.clone();
        async move {
            if let Some(flow) = job.flow() {
                announced.send(flow.counts).await?;
                return Ok(Outcome::done());
            }
            let before: Option<String> = job.previous()?;
            let result = format!("{}({})", job.processor(), before.as_deref().unwrap_or(job.url()));
            println!("{result}");
            Outcome::done_with(result)
        }
    }));
    println!("{:?}", announcements.recv().await);

    stop.close();
    working.await??;
    // An id stays taken for two weeks otherwise, which keeps a retried request from running twice.
    Ok(client.forget_flow("publish:7").await?)
}
