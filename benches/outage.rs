//! 1,000 lanes of one job at a time, of which 50 are down and 50 are ten times slower.
//!
//! The slow lanes do real work, so the slots that they fill are not free. The healthy lanes are
//! then run alone with the slots that were left. Time spent on lanes that are down counts as lost.

#[path = "../tests/support/mod.rs"]
mod support;
mod targets;

use std::{
    process::ExitCode,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use support::Warren;
use targets::Targets;
use tokio::time::sleep;
use warrener::{Client, Failure, Job, Limit, Outcome, Run, State, Stop, Worker};

const LANES: usize = 1_000;
const JOBS_PER_LANE: usize = 10;
const HEALTHY_JOBS: usize = 900 * JOBS_PER_LANE;
const SLOTS: usize = 48;
/// A lane that is down takes as long to fail.
const JOB_TAKES: Duration = Duration::from_millis(100);
const GIVE_UP_AFTER: Duration = Duration::from_secs(150);

#[derive(Clone, Copy, PartialEq)]
enum Health {
    Good,
    Slow,
    Down,
}

/// What the destinations have seen. All recover once the healthy lanes have finished.
#[derive(Default)]
struct World {
    healthy_done: usize,
    recovered: Option<Instant>,
    slow_runs: Vec<Instant>,
    failures: usize,
    delivered: Vec<String>,
    last_delivery: Option<Instant>,
}

#[tokio::main]
async fn main() -> ExitCode {
    let (began, mut world) = deliver(SLOTS, |_| true).await;
    let recovered = world.recovered.expect("the healthy lanes finish");
    let seconds = (recovered - began).as_secs_f64();
    let slowly = world.slow_runs.iter().map(|&start| (recovered - start).min(10 * JOB_TAKES));
    let free = SLOTS as f64 - slowly.sum::<Duration>().as_secs_f64() / seconds;

    let (began, alone) = deliver(free.ceil() as usize, |health| health == Health::Good).await;
    let alone = (alone.recovered.expect("the healthy lanes finish") - began).as_secs_f64();
    let rate = HEALTHY_JOBS as f64 / seconds;
    let rate_alone = HEALTHY_JOBS as f64 / alone * free / free.ceil();

    let mut targets = Targets::default();
    let (kept, failures) = (100.0 * rate / rate_alone, world.failures);
    println!("{:<7}{free:.1} of {SLOTS} slots were free; {failures} runs met an outage", "");
    let figure = format!("healthy lanes: {rate:.0} jobs/s, {kept:.1} % of {rate_alone:.0} alone");
    targets.check(kept >= 90.0, figure, "90 %");

    let deliveries = world.delivered.len();
    world.delivered.sort_unstable();
    world.delivered.dedup();
    let (distinct, after) = (world.delivered.len(), world.last_delivery.unwrap() - recovered);
    let figure = format!(
        "{distinct} jobs delivered, {} twice, the last {after:.1?} after the outage",
        deliveries - distinct
    );
    let all = LANES * JOBS_PER_LANE;
    targets.check(distinct == all && deliveries == all, figure, &format!("{all}, once each"));
    targets.exit_code()
}

fn health(lane: usize) -> Health {
    match lane % 20 {
        0 => Health::Down,
        10 => Health::Slow,
        _ => Health::Good,
    }
}

/// Runs the jobs of the lanes that `includes`, and returns when they began and what was seen.
async fn deliver(slots: usize, includes: fn(Health) -> bool) -> (Instant, World) {
    let warren = Warren::serving();
    let client = Client::builder(&warren.url).namespace(&warren.namespace).connect().await.unwrap();
    client.limit("*", Limit::new().concurrency(1)).await.unwrap();
    client.pause("*", None).await.unwrap();
    let numbers = (0..LANES * JOBS_PER_LANE).filter(|number| includes(health(number % LANES)));
    let job = |number: usize| Job::new(number.to_string()).lane((number % LANES).to_string());
    let total = client.submit_all(numbers.map(job)).await.unwrap().len() as u64;

    let (world, stop) = (Arc::<Mutex<World>>::default(), Stop::new());
    let (worker, seen) = (Worker::new(&client, "default").concurrency(slots), world.clone());
    let working = tokio::spawn(worker.stopped_by(&stop).run(move |job| send(seen.clone(), job)));
    let began = Instant::now();
    client.resume("*").await.unwrap();
    while began.elapsed() < GIVE_UP_AFTER {
        sleep(Duration::from_millis(500)).await;
        let states = client.stats().await.unwrap();
        if states[&State::Done] + states[&State::Dead] == total {
            break;
        }
    }
    stop.halt();
    working.await.unwrap().unwrap();
    (began, std::mem::take(&mut world.lock().unwrap()))
}

async fn send(world: Arc<Mutex<World>>, job: Run) -> Result<Outcome, Failure> {
    let usual = health(job.url().parse::<usize>()? % LANES);
    let now = if world.lock().unwrap().recovered.is_some() { Health::Good } else { usual };
    if now == Health::Slow {
        world.lock().unwrap().slow_runs.push(Instant::now());
    }
    sleep(if now == Health::Slow { 10 * JOB_TAKES } else { JOB_TAKES }).await;

    let mut world = world.lock().unwrap();
    if now == Health::Down {
        world.failures += 1;
        return Err("the destination is down".into());
    }
    world.delivered.push(job.url().to_owned());
    world.last_delivery = Some(Instant::now());
    world.healthy_done += usize::from(usual == Health::Good);
    if world.healthy_done == HEALTHY_JOBS {
        world.recovered.get_or_insert_with(Instant::now);
    }
    Ok(Outcome::done())
}
