//! A polite crawl: 10,000 limited hosts and one unlimited flood, run by a real `warrener work`.
//!
//! The worker fetches from a site in this process, which notes when each job's request comes.

#[path = "../tests/support/mod.rs"]
mod support;
mod targets;

use std::{
    collections::HashMap,
    process::ExitCode,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{Router, extract::Path, routing::get};
use support::Warren;
use targets::Targets;
use tokio::{net::TcpListener, time::sleep};
use warrener::{Client, Job, Limit};

/// How many hosts have each rate, per second.
const HOSTS: [(usize, f64); 4] = [(9_969, 1.0 / 20.0), (20, 1.0), (10, 5.0), (1, 50.0)];
const FLOOD_JOBS: usize = 400_000;
const SLOTS: &str = "200";
const FETCH_TAKES: Duration = Duration::from_millis(100);
/// The hosts join over this long, as a crawl finds them. With `--at-once` they join together.
const WARM_UP: Duration = Duration::from_secs(20);
const JOINING_STEPS: u32 = 500;
const MEASURE_FOR: Duration = Duration::from_secs(65);
const NEWCOMER_EVERY: Duration = Duration::from_secs(5);

type Fetches = Arc<Mutex<HashMap<String, Vec<Instant>>>>;

#[tokio::main]
async fn main() -> ExitCode {
    let (fetches, warren) = (Fetches::default(), Warren::serving());
    let site = serve_site(fetches.clone()).await;
    let page =
        |lane: &str, number: usize| Job::new(format!("http://{site}/{lane}/{number}")).lane(lane);
    let client = Client::builder(&warren.url).namespace(&warren.namespace).connect().await.unwrap();

    let limit =
        async |(lane, rate): (String, f64)| client.limit(&lane, Limit::new().rate(rate)).await;
    futures_util::future::try_join_all(hosts().map(limit)).await.unwrap();
    let flood = (0..FLOOD_JOBS).map(|number| page("flood", number));
    client.submit_all(flood).await.unwrap();

    warren.spawn(&["work", "--http", "--allow-host", "127.0.0.1", "--concurrency", SLOTS]);
    let enough = |rate: f64| (rate * (WARM_UP + MEASURE_FOR).as_secs_f64()) as usize + 2;
    let (hosts, started): (Vec<_>, _) = (hosts().collect(), Instant::now());
    let is_at_once = std::env::args().any(|argument| argument == "--at-once");
    let steps = if is_at_once { 1 } else { JOINING_STEPS };
    for (step, joining) in (1..).zip(hosts.chunks(hosts.len() / steps as usize)) {
        let pages =
            joining.iter().flat_map(|(lane, rate)| (0..enough(*rate)).map(|n| page(lane, n)));
        client.submit_all(pages).await.unwrap();
        sleep((WARM_UP * step / steps).saturating_sub(started.elapsed())).await;
    }
    let (began, mut newcomers) = (Instant::now(), Vec::new());
    while began.elapsed() < MEASURE_FOR {
        if began.elapsed() >= NEWCOMER_EVERY * newcomers.len() as u32 {
            let lane = format!("new{}", newcomers.len());
            newcomers.push((lane.clone(), Instant::now()));
            client.submit(page(&lane, 0)).await.unwrap();
        }
        sleep(Duration::from_millis(50)).await;
    }
    report(&fetches.lock().unwrap(), began, &newcomers)
}

fn hosts() -> impl Iterator<Item = (String, f64)> {
    let rates = HOSTS.into_iter().flat_map(|(count, rate)| std::iter::repeat_n(rate, count));
    rates.enumerate().map(|(number, rate)| (format!("host{number}"), rate))
}

async fn serve_site(fetches: Fetches) -> String {
    let fetch = async move |Path((lane, _)): Path<(String, usize)>| {
        fetches.lock().unwrap().entry(lane).or_default().push(Instant::now());
        sleep(FETCH_TAKES).await;
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(
        axum::serve(listener, Router::new().route("/{lane}/{page}", get(fetch))).into_future(),
    );
    address
}

fn report(
    fetches: &HashMap<String, Vec<Instant>>,
    began: Instant,
    newcomers: &[(String, Instant)],
) -> ExitCode {
    let measured = |lane: &str| {
        let times = fetches.get(lane).map_or(&[][..], Vec::as_slice);
        &times[times.partition_point(|at| *at < began)..]
    };
    let mut targets = Targets::default();
    for (count, rate) in HOSTS {
        let share = |(lane, _): (String, f64)| match measured(&lane) {
            [first, .., last] => {
                (measured(&lane).len() - 1) as f64 / (*last - *first).as_secs_f64() / rate * 100.0
            }
            _ => 0.0,
        };
        let mut shares: Vec<_> = hosts().filter(|host| host.1 == rate).map(share).collect();
        shares.sort_by(f64::total_cmp);
        let (least, median, most) = (shares[0], shares[count / 2], shares[count - 1]);
        let figure = format!(
            "{count} hosts at {rate}/s got {least:.1} to {most:.1} % of it, {median:.1} in the median"
        );
        targets.check(least >= 95.0 && most <= 100.0, figure, "95 to 100 %");
    }
    let waits = newcomers
        .iter()
        .map(|(lane, at)| measured(lane).first().map_or(Duration::MAX, |it| *it - *at));
    let longest = waits.max().unwrap();
    targets.check(longest.as_secs() < 2, format!("a newcomer waited up to {longest:.0?}"), "2 s");
    let per_second = |count: usize| count as f64 / MEASURE_FOR.as_secs_f64();
    let all = per_second(fetches.keys().map(|lane| measured(lane).len()).sum());
    let flood = per_second(measured("flood").len());
    println!("{:7}{all:.0} pages a second, {flood:.0} of them the flood's", "");
    targets.exit_code()
}
