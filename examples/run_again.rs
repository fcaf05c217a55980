//! A page changes three times while it is being indexed. It is indexed once more, at its newest.

use std::time::Duration;

use warrener::{Client, Error, Job, Outcome, Run, Stop, Worker};

async fn changed(client: &Client, version: u32) -> Result<(), Error> {
    let job = Job::new("page:home").worker("search").fresh_for(Duration::ZERO).run_again();
    client.submit(job.payload(version)?).await?;
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = Client::from_env().await?;
    changed(&client, 1).await?;

    let stop = Stop::new();
    let worker = Worker::new(&client, "search").stopped_by(&stop);
    let working = worker.run(move |job: Run| {
        let stop = stop.clone();
        async move {
            let version: u32 = job.payload()?;
            println!("indexing version {version}");
            if version == 1 {
                for newer in 2..=4 {
                    changed(job.client(), newer).await?;
                }
            } else {
                stop.close();
            }
            Ok(Outcome::done())
        }
    });
    Ok(working.await?)
}
