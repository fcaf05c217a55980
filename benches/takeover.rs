//! From `kill -9` of a worker to its job's next start at a worker that was idle.
//!
//! The floor is the broker's own redelivery to a plain consumer, measured in the same way.
//! Each worker is this program again, and prints a line when it begins a job.

#[path = "../tests/support/mod.rs"]
mod support;
mod targets;

use std::{
    env,
    io::{BufRead, BufReader},
    process::{Child, ExitCode, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use lapin::{options::QueueDeclareOptions, types::FieldTable};
use serde_json::json;
use support::{Caller, PATIENCE, Warren, block_on, eventually};
use targets::Targets;
use warrener::{Client, Outcome, Stop, Worker};

const KILLS: usize = 100;

fn main() -> ExitCode {
    match env::args().nth(1).as_deref() {
        Some("worker") => as_child(work),
        Some("consumer") => as_child(consume),
        _ => compare(),
    }
}

fn compare() -> ExitCode {
    let warren = Warren::serving();
    let caller = warren.caller();
    let bare = measure(&warren, "consumer", |queue, number| {
        caller.publish("", queue, number.to_string().as_bytes(), Default::default());
    });
    let ours = measure(&warren, "worker", |_, number| {
        let job = json!({"worker": "worker", "url": number.to_string()});
        caller.ask("submit", &job, "accepted");
    });

    let rank = |millis: &[f64], percent: usize| millis[(KILLS * percent).div_ceil(100) - 1];
    let mut targets = Targets::default();
    for (name, percent, limit) in [("median", 50, 50.0), ("p99", 99, 250.0)] {
        let (ours, bare) = (rank(&ours, percent), rank(&bare, percent));
        let figure = format!(
            "{name} of {KILLS} kills: {ours:.1} ms, {:.1} times the broker's {bare:.1} ms",
            ours / bare
        );
        targets.check(ours < limit, figure, &format!("under {limit} ms"));
    }
    targets.exit_code()
}

/// Each takeover's milliseconds, in rising order.
fn measure(warren: &Warren, role: &str, submit: impl Fn(&str, usize)) -> Vec<f64> {
    let (caller, queue) = (warren.caller(), warren.name(&format!("work.{role}")));
    caller.expect("ok", json!({"op": "declare", "worker": role}));
    let (lines, beginnings) = mpsc::channel();
    let mut pair = [spawn(warren, role, &lines), spawn(warren, role, &lines)];
    let mut millis = Vec::new();
    for number in 0..KILLS {
        eventually("both are idle", || match role {
            "worker" => idle_takers(warren) == Some(2),
            _ => consumers(&caller, &queue) == 2,
        });
        submit(&queue, number);
        let next = || beginnings.recv_timeout(PATIENCE).expect("a worker begins the job");
        let (pid, line, _) = next();
        assert_eq!(line, number.to_string());

        let victim = pair.iter_mut().find(|child| child.id() == pid).unwrap();
        let killed = Instant::now();
        victim.kill().unwrap();
        let (_, line, again) = next();
        assert_eq!(line, number.to_string());
        millis.push((again - killed).as_secs_f64() * 1e3);
        victim.wait().unwrap();
        *victim = spawn(warren, role, &lines);
    }
    millis.sort_by(f64::total_cmp);
    millis
}

fn spawn(warren: &Warren, role: &str, lines: &mpsc::Sender<(u32, String, Instant)>) -> Child {
    let mut command = warren.program(env::current_exe().unwrap());
    let mut child = command.arg(role).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (pid, output, lines) = (child.id(), child.stdout.take().unwrap(), lines.clone());
    thread::spawn(move || {
        let mut printed = BufReader::new(output).lines().map_while(Result::ok);
        printed.try_for_each(|line| lines.send((pid, line, Instant::now())))
    });
    child
}

/// With no job running, every caller is a worker whose `take` waits.
fn idle_takers(warren: &Warren) -> Option<u64> {
    let status = warren.run(&["status", "--json"]).success().json().remove(0);
    status["callers"].as_u64().filter(|_| status["states"]["running"] == 0)
}

fn consumers(caller: &Caller, queue: &str) -> u32 {
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    let declare = caller.channel.queue_declare(queue.into(), passive, FieldTable::default());
    block_on(declare).unwrap().consumer_count()
}

/// Plays a role until the parent's end of standard input closes.
fn as_child(role: fn()) -> ExitCode {
    thread::spawn(role);
    std::io::stdin().lines().for_each(drop);
    ExitCode::SUCCESS
}

/// Holds a new job until it is killed, and finishes one that it has taken over.
#[tokio::main(flavor = "current_thread")]
async fn work() {
    let client = Client::from_env().await.unwrap();
    let worker = Worker::new(&client, "worker").stopped_by(&Stop::new());
    let working = worker.run(|job| async move {
        println!("{}", job.url());
        if job.crashes() == 0 {
            tokio::time::sleep(Duration::MAX).await;
        }
        Ok(Outcome::done())
    });
    working.await.unwrap();
}

/// The same with no coordinator. The broker counts deliveries in a header.
fn consume() {
    let [url, namespace] = ["AMQP_URL", "NAMESPACE"].map(|it| env::var(format!("WARRENER_{it}")));
    let namespace = namespace.unwrap();
    let caller = Caller::connect(&url.unwrap(), &namespace);
    caller.consume(&format!("{namespace}.work.consumer"), 1, FieldTable::default());
    loop {
        let delivery = caller.take();
        println!("{}", delivery.json());
        let headers = delivery.properties.headers().clone().unwrap_or_default();
        let count = headers.inner().get("x-delivery-count");
        if count.and_then(|count| count.as_long_long_int()) > Some(0) {
            caller.ack(delivery.tag);
        }
    }
}
