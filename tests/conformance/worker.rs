//! The Rust worker of the conformance suite. The README beside it says what it must do.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde_json::value::RawValue;
use warrener::{Client, Error, Failure, Outcome, Run, Worker};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let concurrency = std::env::args().nth(1).and_then(|it| it.parse().ok()).unwrap_or(1);
    let client = Client::from_env().await?;
    Worker::new(&client, "default")
        .concurrency(concurrency)
        .close_for(Duration::from_secs(3_600))
        .run(handle)
        .await?;
    client.close().await;
    Ok(())
}

async fn handle(job: Run) -> Result<Outcome, Failure> {
    println!("began {} {} {}", job.url(), job.attempt(), job.crashes());
    match job.processor() {
        "echo" => return Outcome::done_with(job.payload::<&RawValue>()?),
        "flaky" if job.attempt() == 1 => return Err("not yet".into()),
        "doomed" => return Err(Failure::permanent("never")),
        "throttled" => return Ok(Outcome::throttled(Some("3600"))),
        "large" => return Outcome::done_with("x".repeat(100_000)),
        "unencodable" => return Outcome::done_with(BTreeMap::from([((1, 2), 3)])),
        "wait" => {
            let file: PathBuf = job.payload()?;
            while !file.exists() {
                if tokio::time::timeout(Duration::from_millis(20), job.revoked()).await.is_ok() {
                    println!("revoked {}", job.url());
                    return Ok(Outcome::released());
                }
            }
        }
        "busy" => std::thread::sleep(Duration::from_secs(10)),
        "exit" => {
            // A second death counts only once a probe has found the worker alive.
            std::thread::sleep(Duration::from_millis(300));
            std::process::exit(1)
        }
        _ => {}
    }
    Ok(Outcome::done())
}
