//! Cleans up after workers that die, and tells of jobs that were given up on.
//!
//! To see it act, run `warrener work -- sleep 60`, then `warrener submit x`, and kill -9 the first.

use std::{env, fs};

use warrener::{Client, Event};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = Client::from_env().await?;
    let mut events = client.events().await?;
    println!("listening");
    while let Some(event) = events.next().await {
        match event {
            Event::CallerDied { held, .. } => {
                for claim in held {
                    // Workers that name their scratch folders by token never share one with the
                    // run that takes over, so it is safe to remove while that goes on.
                    let scratch = env::temp_dir().join(format!("warrener-run-{}", claim.token));
                    let removed = fs::remove_dir_all(scratch).is_ok();
                    println!("a worker died holding {:?}; scratch removed: {removed}", claim.url);
                }
            }
            Event::JobDead { url, error, .. } => println!("gave up on {url:?}: {error:?}"),
            _ => {}
        }
    }
    Ok(())
}
