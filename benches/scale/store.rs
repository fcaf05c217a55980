//! A store that is full: its memory for each shape of content, and working all of it off.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::time::sleep;
use warrener::{Failure, Job, Outcome, State, Worker};

use crate::{bench::Bench, support::Caller, targets::Targets, waiting::url};

const MIB: f64 = 1_048_576.0;
const LIMIT_MIB: f64 = 128.0;
const BATCH: usize = 1_000;
const JOBS_AT_ONCE: usize = 10 * BATCH;

type Shape = (&'static str, fn(usize) -> Value);

/// Each gives the calls that store one thing.
const SHAPES: [Shape; 9] = [
    ("waiting URLs", |n| submit(json!({"url": url(n, 10_000)}))),
    ("a lane for each job", |n| submit(json!({"url": format!("https://h{n}.example/")}))),
    ("jobs of 3 KB", |n| submit(json!({"url": url(n, 9), "payload": format!("{n:03000}")}))),
    ("done keys", |n| json!({"op": "done", "job": {"url": n.to_string()}})),
    ("results", |n| json!({"op": "done", "job": {"url": n.to_string()}, "result": n})),
    ("lanes with limits", |n| json!({"op": "limit", "lane": n.to_string(), "rate": 1})),
    ("quotas", |n| json!({"op": "quota", "name": n.to_string(), "concurrency": 1})),
    ("flows", |n| json!({"op": "group", "id": n.to_string(), "jobs": [{"url": n.to_string()}]})),
    (
        "schedules",
        |n| json!({"op": "schedule", "name": n.to_string(), "every": "1d", "job": {"url": "a"}}),
    ),
];

fn submit(job: Value) -> Value {
    json!({"op": "submit", "job": job})
}

/// Makes calls until a whole batch is refused, or results are dropped. Returns how many were stored.
fn fill(caller: &Caller, call: impl Fn(usize) -> Value) -> usize {
    let stored = |batch: usize| {
        let answers = caller.call((batch * BATCH..(batch + 1) * BATCH).map(&call).collect());
        answers.as_array().unwrap().iter().filter(|it| it["code"] != "full").count()
    };
    let has_room =
        |stored: &usize| *stored > 0 && caller.overview()["totals"]["results_dropped"] == 0;
    (0..).map(stored).take_while(has_room).sum()
}

pub async fn shapes(targets: &mut Targets) {
    for (name, call) in SHAPES {
        let bench = Bench::start(&["--max-stored", &format!("{LIMIT_MIB}MiB")]).await;
        let (caller, empty) = (bench.warren.caller(), bench.resident_bytes());
        caller.expect("ok", json!({"op": "pause", "lane": "*"}));
        let count = fill(&caller, call);
        let times = (bench.peak_resident_bytes() - empty) / MIB / LIMIT_MIB;
        targets.check(times <= 2.0, format!("{count} {name}: {times:.2} times the limit"), "2");
    }
}

/// At the default size. A tenth of the jobs fail for good, and another tenth fail once.
pub async fn work_off(targets: &mut Targets) {
    let bench = Bench::start(&[]).await;
    let (caller, empty) = (bench.warren.caller(), bench.resident_bytes());
    caller.expect("ok", json!({"op": "pause", "lane": "*"}));
    let worker = Worker::new(&bench.client, "default").concurrency(1_000);
    let working = tokio::spawn(worker.run(|run| async move {
        match (run.url().bytes().map(usize::from).sum::<usize>() % 10, run.attempt()) {
            (0, _) => Err(Failure::permanent("HTTP 404 Not Found")),
            (1, 1) => Err("HTTP 503 Service Unavailable".into()),
            _ => Ok(Outcome::done()),
        }
    }));
    for first in (0..).step_by(JOBS_AT_ONCE) {
        if bench.client.submit_all(jobs(first)).await.is_err() {
            break;
        }
    }
    let (accepted, began) = (bench.count(State::Held).await, Instant::now());
    caller.expect("ok", json!({"op": "resume", "lane": "*"}));
    let (mut ended, mut moved) = (0, Instant::now());
    while ended < accepted && moved.elapsed() < Duration::from_secs(60) {
        sleep(Duration::from_secs(1)).await;
        let now = bench.count(State::Done).await + bench.count(State::Dead).await;
        (ended, moved) = if now > ended { (now, Instant::now()) } else { (ended, moved) };
    }
    working.abort();
    let (dead, seconds) = (bench.count(State::Dead).await, began.elapsed().as_secs_f64());
    let figure =
        format!("{ended} of {accepted} waiting URLs end in {seconds:.0} s, {dead} of them dead");
    targets.check(ended == accepted, figure, "all");
    let times = (bench.peak_resident_bytes() - empty) / MIB / 1_024.0;
    targets.check(times <= 2.0, format!("memory peaks at {times:.2} times the limit"), "2");
    println!("{:<7}{}", "", caller.overview()["totals"]);
}

/// At the default size. Jobs run as they come, so the store fills with what they leave.
pub async fn fill_with_done_jobs(targets: &mut Targets) {
    let bench = Bench::start(&[]).await;
    let empty = bench.resident_bytes();
    let worker = Worker::new(&bench.client, "default").concurrency(1_000);
    let working = tokio::spawn(worker.run(|_| async { Ok(Outcome::done()) }));
    let mut submitted = 0;
    while bench.client.submit_all(jobs(submitted)).await.is_ok() {
        while bench.count(State::Done).await < submitted as u64 {
            sleep(Duration::from_millis(20)).await;
        }
        submitted += JOBS_AT_ONCE;
    }
    working.abort();
    let done = bench.count(State::Done).await;
    let times = (bench.peak_resident_bytes() - empty) / MIB / 1_024.0;
    let figure = format!("full with {done} done jobs, at {times:.2} times the limit");
    targets.check(times <= 2.0, figure, "2");
}

fn jobs(first: usize) -> impl Iterator<Item = Job> {
    (first..first + JOBS_AT_ONCE).map(|n| Job::new(url(n, 10_000)))
}
