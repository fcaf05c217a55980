//! A group, and a callback that reads how each member ended.

use futures_util::TryStreamExt;
use warrener::{Client, Ending, Failure, Group, Job, Outcome, Run, Stop, Worker};

async fn measure(job: Run) -> Result<Outcome, Failure> {
    match job.url() {
        "photo:3" => Err(Failure::permanent("not an image")),
        _ => Outcome::done_with(1_024),
    }
}

async fn sum_up(job: Run) -> Result<Outcome, Failure> {
    let flow = job.flow().ok_or("this job is only ever a callback")?;
    let (mut members, mut bytes) = (job.client().members(&flow.id), 0);
    while let Some(member) = members.try_next().await? {
        match member.ending {
            Ending::Done(output) => bytes += output.parse::<u64>()?,
            other => println!("left out {}: {other:?}", member.url),
        }
    }
    println!("{} of {} photos, {bytes} bytes", flow.counts.done, flow.counts.total);
    Ok(Outcome::done())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = Client::from_env().await?;
    let photos = (1..=5).map(|n| Job::new(format!("photo:{n}")).worker("photos"));
    client.group(Group::new("album:7", photos).then(Job::new("album:7").worker("albums"))).await?;

    let stop = Stop::new();
    let photos = Worker::new(&client, "photos").concurrency(4).stopped_by(&stop);
    let albums = Worker::new(&client, "albums").stopped_by(&stop).around(move |job, next| {
        stop.close(); // This example ends with its one callback.
        next.run(job)
    });
    tokio::try_join!(photos.run(measure), albums.run(sum_up))?;
    // An id stays taken for two weeks otherwise, which keeps a retried request from running twice.
    Ok(client.forget_flow("album:7").await?)
}
