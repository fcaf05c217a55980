//! Prevents duplicates on a queue of your own: `request`, publish, `queued`, and later `done`.
//!
//! Four producers find the same URLs at once, and each URL is enqueued once.

use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::mpsc;
use warrener::{Client, Job, Verdict};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = Client::from_env().await?;
    // This stands for any queue. With RabbitMQ, await the publish's confirm before `queued`.
    let (queue, mut consumer) = mpsc::channel(16);

    try_join_all((0..4).map(|_| produce(&client, queue.clone()))).await?;
    drop(queue);

    while let Some(job) = consumer.recv().await {
        println!("processing {}", job.url);
        client.done(job).await?;
    }
    Ok(())
}

async fn produce(client: &Client, queue: mpsc::Sender<Job>) -> anyhow::Result<()> {
    for url in ["https://example.org/a", "https://EXAMPLE.org/a#top", "https://example.org/b"] {
        let job = Job::new(url).worker("indexer").fresh_for(Duration::from_secs(10));
        // If this returned early or crashed, the claim would pass to the next producer in line.
        if let Verdict::Granted(claim) = client.request(&job).await? {
            queue.send(job).await?;
            claim.queued().await?;
        }
    }
    Ok(())
}
