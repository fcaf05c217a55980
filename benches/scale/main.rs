//! One coordinator at size: memory, turns, cold start, a huge group, and an idle fleet.
//!
//! Name parts to run only those: `cargo bench --bench scale -- waiting 1 10 hosts cpu shapes full
//! worked keys backlog group fleet`. The numbers are the millions at which `waiting` measures.
//! It reads `/proc`, so it needs Linux.

mod bench;
mod costs;
mod store;
#[path = "../../tests/support/mod.rs"]
mod support;
#[path = "../targets/mod.rs"]
mod targets;
mod waiting;

use std::{
    env,
    process::ExitCode,
    time::{Duration, Instant},
};

use bench::{Bench, connect, cpu_seconds};
use futures_util::{StreamExt, stream};
use serde_json::json;
use support::shared_node;
use targets::Targets;
use tokio::time::sleep;
use warrener::{Client, Job, State};

const MILLION: usize = 1_000_000;
const CALLERS: usize = 2_000;

#[tokio::main]
async fn main() -> ExitCode {
    let named: Vec<String> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let is_wanted = |part: &str| named.is_empty() || named.iter().any(|name| name == part);
    let mut targets = Targets::default();
    if is_wanted("waiting") {
        let millions: Vec<usize> = named.iter().filter_map(|word| word.parse().ok()).collect();
        waiting::urls(if millions.is_empty() { &[1, 10] } else { &millions }, &mut targets).await;
    }
    if is_wanted("hosts") {
        waiting::hosts(&mut targets).await;
    }
    if is_wanted("cpu") {
        costs::costs(&mut targets).await;
    }
    if is_wanted("shapes") {
        store::shapes(&mut targets).await;
    }
    if is_wanted("full") {
        store::work_off(&mut targets).await;
    }
    if is_wanted("worked") {
        store::fill_with_done_jobs(&mut targets).await;
    }
    if is_wanted("keys") {
        keys(&mut targets).await;
    }
    if is_wanted("group") {
        group(&mut targets).await;
    }
    if is_wanted("fleet") {
        fleet(&mut targets).await;
    }
    if is_wanted("backlog") {
        backlog(&mut targets).await;
    }
    targets.exit_code()
}

async fn keys(targets: &mut Targets) {
    let mut bench = Bench::start(&[]).await;
    let (mut seconds, empty) = (Vec::new(), bench.resident_bytes());
    for million in 1..=10 {
        seconds.push(bench.finish((million - 1) * MILLION..million * MILLION, page).await);
        if [1, 10].contains(&million) {
            let bytes = (bench.resident_bytes() - empty) / (million * MILLION) as f64;
            targets.check(
                bytes <= 64.0,
                format!("{bytes:.1} bytes a key at {million} million"),
                "64",
            );
        }
    }
    let (share, rate) = (seconds[0] / seconds[9], 1e6 / seconds[9]);
    let figure =
        format!("the tenth million at {share:.2} of the first's rate ({rate:.0} a second)");
    targets.check(share >= 0.8, figure, "0.80");
    bench.check_turns("growth", targets);

    bench.coordinator.kill();
    let began = Instant::now();
    bench.coordinator = bench.spawn();
    bench.client.ping().await.unwrap();
    let (replay, writing) = (began.elapsed().as_secs_f64(), seconds.iter().sum::<f64>());
    let figure =
        format!("cold start in {replay:.1} s, {:.1} times as fast as writing", writing / replay);
    targets.check(writing / replay >= 3.0, figure, "3");

    // A sweep begins once twice the stored bytes have been written.
    bench.finish(0..10 * MILLION, page).await;
    bench.finish(0..10 * MILLION, |number| page(number).fresh_for(Duration::from_secs(30))).await;
    while bench.count(State::Done).await > 0 {
        sleep(Duration::from_secs(1)).await;
    }
    bench.check_turns("a sweep and expiry", targets);
}

/// Without fairness, every job goes straight to its queue.
async fn backlog(targets: &mut Targets) {
    let bench = Bench::start(&["--no-fairness"]).await;
    let (empty, payload) = (bench.resident_bytes(), "x".repeat(1_024));
    for first in (0..MILLION).step_by(10_000) {
        let jobs = (first..first + 10_000).map(|number| page(number).payload(&payload).unwrap());
        bench.client.submit_all(jobs).await.unwrap();
    }
    let (caller, queue) = (bench.warren.caller(), bench.warren.name("work.default"));
    while caller.depth(&queue) < Some(MILLION as u32) {
        sleep(Duration::from_secs(1)).await;
    }
    let bytes = (bench.resident_bytes() - empty) / MILLION as f64;
    targets.check(bytes <= 150.0, format!("{bytes:.0} bytes for each queued 1 KiB job"), "150");
}

/// Every member has a lane of its own, and is held there, so that the broker is not the bound.
async fn group(targets: &mut Targets) {
    let bench = Bench::start(&[]).await;
    let (caller, url) = (bench.warren.caller(), |number| format!("https://{number}.example/"));
    caller.expect("ok", json!({"op": "pause", "lane": "*"}));
    let mut seconds = [0.0; 10];
    for first in (0..MILLION).step_by(2_000) {
        let jobs: Vec<_> =
            (first..first + 2_000).map(|number| json!({"url": url(number)})).collect();
        let began = Instant::now();
        caller.expect("accepted", json!({"op": "group", "id": "g", "open": true, "jobs": jobs}));
        seconds[first * 10 / MILLION] += began.elapsed().as_secs_f64();
    }
    caller.expect("accepted", json!({"op": "group", "id": "g", "jobs": []}));
    bench.finish(0..MILLION, |number| Job::new(url(number))).await;
    let flow = caller.expect("ok", json!({"op": "flow", "id": "g"}));
    assert_eq!((&flow["state"], &flow["counts"]["done"]), (&json!("finished"), &json!(MILLION)));
    let growth = seconds[9] / seconds[0];
    let figure = format!("a group of a million: its last tenth costs {growth:.2} times its first");
    targets.check(growth <= 1.5, figure, "1.5");
}

/// What the coordinator spends, and what the broker spends beyond the same fleet with no claims.
async fn fleet(targets: &mut Targets) {
    let bench = Bench::start(&[]).await;
    let clients = stream::iter(0..CALLERS).map(|_| connect(&bench.warren)).buffered(8);
    let clients: Vec<Client> = clients.collect().await;
    let broker = shared_node().ctl(&["eval", "list_to_integer(os:getpid())."]).unwrap();
    let pids = [bench.coordinator.pid(), broker.trim().parse().unwrap()];
    for client in &clients {
        client.ping().await.unwrap();
    }
    let [_, idle_broker] = percent_of_a_core(pids).await;
    let claims =
        stream::iter(clients.iter().zip(0..)).then(|(it, number)| it.request(page(number)));
    let claims: Vec<_> = claims.collect().await;
    let [coordinator, broker] = percent_of_a_core(pids).await;
    assert_eq!(bench.count(State::Requested).await, claims.len() as u64);
    let probes = (broker - idle_broker).max(0.0);
    let figure = format!(
        "{CALLERS} idle holders: {coordinator:.1} % of a core, and {probes:.1} % more in the broker \
         ({idle_broker:.1} % with no claims)"
    );
    targets.check(coordinator + probes < 5.0, figure, "5 % together");
}

async fn percent_of_a_core(pids: [u32; 2]) -> [f64; 2] {
    sleep(Duration::from_secs(10)).await;
    let before = pids.map(cpu_seconds);
    sleep(Duration::from_secs(30)).await;
    [0, 1].map(|at| (cpu_seconds(pids[at]) - before[at]) / 0.3)
}

fn page(number: usize) -> Job {
    Job::new(format!("https://example.org/page/{number}"))
}
