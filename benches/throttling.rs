//! A crawl of four hosts, one of which answers 429 above 20 requests a second.
//!
//! The worker is `warrener work --http`, and every figure is what the hosts themselves saw.

#[path = "../tests/support/mod.rs"]
mod support;
mod targets;

use std::{
    collections::{BTreeMap, VecDeque},
    process::ExitCode,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, Uri},
    response::{IntoResponse, Response},
};
use support::Warren;
use targets::Targets;
use tokio::{net::TcpListener, time::sleep};
use warrener::{Client, Limit};

const HOSTS: usize = 4;
const PAGES: usize = 500;
const PAGE_TAKES: Duration = Duration::from_millis(100);
const TOLERATED_PER_SECOND: usize = 20;
const GIVE_UP_AFTER: Duration = Duration::from_secs(120);

/// What one host has seen.
#[derive(Default)]
struct Host {
    is_strict: bool,
    /// The requests that it has accepted within the last second.
    recent: VecDeque<Instant>,
    fetches: BTreeMap<String, usize>,
    refusals: usize,
    last_page: Option<Instant>,
}

struct Crawl {
    refusals: usize,
    lost: usize,
    twice: usize,
    strict_seconds: f64,
    healthy_seconds: f64,
}

#[tokio::main]
async fn main() -> ExitCode {
    let calm = crawl(false, None).await;
    println!("{:<7}with no 429s the healthy hosts take {:.1} s", "", calm.healthy_seconds);
    let least = (PAGES / TOLERATED_PER_SECOND) as f64;
    let mut targets = Targets::default();

    let Crawl { refusals, lost, twice, strict_seconds, healthy_seconds } = crawl(true, None).await;
    targets.check(refusals <= 30, format!("with nothing configured: {refusals} 429s"), "30");
    targets.check(lost + twice == 0, format!("{lost} pages lost, {twice} fetched twice"), "0");
    let ratio = strict_seconds / least;
    let figure = format!("the strict host: {strict_seconds:.1} s, {ratio:.2} times its {least} s");
    targets.check(ratio <= 1.8, figure, "1.8");
    let ratio = healthy_seconds / calm.healthy_seconds;
    let figure = format!("the healthy hosts: {healthy_seconds:.1} s, {ratio:.2} times their time");
    targets.check(ratio <= 1.1, figure, "1.1");

    let Crawl { refusals, lost, twice, strict_seconds, .. } = crawl(true, Some(18.0)).await;
    let figure = format!("limited to 18 a second: {refusals} 429s in {strict_seconds:.1} s");
    targets.check(refusals == 0, figure, "0");
    targets.check(lost + twice == 0, format!("{lost} pages lost, {twice} fetched twice"), "0");
    targets.exit_code()
}

/// The first host may be strict, and may have a configured rate.
async fn crawl(is_strict: bool, rate: Option<f64>) -> Crawl {
    let (mut hosts, mut lanes) = (Vec::new(), Vec::new());
    for index in 0..HOSTS {
        let host = Host { is_strict: is_strict && index == 0, ..Host::default() };
        let host = Arc::new(Mutex::new(host));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        lanes.push(listener.local_addr().unwrap().to_string());
        let site = Router::new().fallback(serve).with_state(host.clone());
        tokio::spawn(axum::serve(listener, site).into_future());
        hosts.push(host);
    }
    let warren = Warren::serving();
    let worker = warren.spawn(&["work", "--http", "--allow-host=127.0.0.1", "--concurrency=16"]);
    worker.await_log("working");
    let client = Client::builder(&warren.url).namespace(&warren.namespace).connect().await.unwrap();
    client.limit(&lanes[0], Limit::new().rate(rate)).await.unwrap();

    let began = Instant::now();
    let urls = (0..HOSTS * PAGES).map(|n| format!("http://{}/{}", lanes[n % HOSTS], n / HOSTS));
    client.submit_all(urls).await.unwrap();
    while client.stats().await.unwrap()[&warrener::State::Done] < (HOSTS * PAGES) as u64
        && began.elapsed() < GIVE_UP_AFTER
    {
        sleep(Duration::from_millis(500)).await;
    }

    let hosts: Vec<_> = hosts.iter().map(|host| host.lock().unwrap()).collect();
    let fetches = || hosts.iter().flat_map(|host| host.fetches.values());
    let seconds = |host: &Host| host.last_page.map_or(f64::MAX, |at| (at - began).as_secs_f64());
    Crawl {
        refusals: hosts[0].refusals,
        lost: HOSTS * PAGES - fetches().count(),
        twice: fetches().filter(|&&count| count > 1).count(),
        strict_seconds: seconds(&hosts[0]),
        healthy_seconds: hosts[1..].iter().map(|host| seconds(host)).fold(0.0, f64::max),
    }
}

async fn serve(State(host): State<Arc<Mutex<Host>>>, page: Uri) -> Response {
    if !host.lock().unwrap().accepts(page.path()) {
        return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "2")]).into_response();
    }
    sleep(PAGE_TAKES).await;
    host.lock().unwrap().last_page = Some(Instant::now());
    "a page".into_response()
}

impl Host {
    fn accepts(&mut self, page: &str) -> bool {
        self.recent.retain(|at| at.elapsed() < Duration::from_secs(1));
        if self.is_strict && self.recent.len() >= TOLERATED_PER_SECOND {
            self.refusals += 1;
            return false;
        }
        self.recent.push_back(Instant::now());
        *self.fetches.entry(page.to_owned()).or_default() += 1;
        true
    }
}
