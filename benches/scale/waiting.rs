//! URLs that wait behind their hosts' limits, beside the same on the command that `BASELINE` names.

use std::{
    env,
    ops::Range,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use rustix::process::Signal;
use serde_json::json;
use tokio::time::sleep;
use warrener::Job;

use crate::{
    MILLION,
    bench::{Bench, THIS_BUILD, connect},
    support::shared_node,
    targets::Targets,
};

const HOSTS: usize = 10_000;

struct Figures {
    resident: f64,
    stored: f64,
    /// Over the last million.
    rate: f64,
    /// These three are seconds.
    cold_start: f64,
    takeover: f64,
    reconnect: f64,
}

pub async fn urls(millions: &[usize], targets: &mut Targets) {
    let ours = measure(THIS_BUILD, millions, Some(targets)).await;
    let baseline = match env::var("BASELINE") {
        Ok(program) => measure(&program, millions, None).await,
        Err(_) => Vec::new(),
    };
    for (at, (million, it)) in millions.iter().zip(&ours).enumerate() {
        let beside = |figure: fn(&Figures) -> f64| {
            let ratio = |old| format!(", {:.3} times the baseline's", figure(it) / figure(old));
            baseline.get(at).map(ratio).unwrap_or_default()
        };
        let mut check = |is_met, figure: String, of: fn(&Figures) -> f64, target| {
            targets.check(is_met, format!("{million} million: {figure}{}", beside(of)), target);
        };
        let Figures { resident, stored, rate, cold_start, takeover, reconnect } = *it;
        check(resident <= 128.0, format!("{resident:.0} B resident"), |it| it.resident, "128");
        check(stored <= 100.0, format!("{stored:.0} B stored"), |it| it.stored, "100");
        check(rate >= 1e5, format!("{rate:.0} submits a second"), |it| it.rate, "100,000");
        check(takeover <= 0.3, format!("takeover in {takeover:.3} s"), |it| it.takeover, "0.3");
        let ratio = beside(|it| it.reconnect);
        println!(
            "{:<7}{million} million: leads {reconnect:.2} s after a lost connection{ratio}",
            ""
        );
        let ratio = beside(|it| it.cold_start);
        println!("{:<7}{million} million: cold start in {cold_start:.1} s{ratio}", "");
    }
}

/// What five URLs take on a host of their own, beyond what they take among many on another.
pub async fn hosts(targets: &mut Targets) {
    let mut resident = Vec::new();
    for hosts in [HOSTS, MILLION] {
        let bench = limited(THIS_BUILD).await;
        let caller = bench.warren.caller();
        let empty = bench.resident_bytes();
        caller.expect("ok", json!({"op": "pause", "lane": "*"}));
        submit(&bench, 0..5 * MILLION, hosts).await;
        resident.push(bench.resident_bytes() - empty);
        caller.expect("ok", json!({"op": "resume", "lane": "*"}));
        sleep(Duration::from_secs(10)).await;
        bench.check_turns(&format!("the growth and resumption of {hosts} lanes"), targets);
    }
    let lane = (resident[1] - resident[0]) / (MILLION - HOSTS) as f64;
    targets.check(lane < 400.0, format!("{lane:.0} B for each of a million lanes"), "400");
}

async fn measure(
    program: &str,
    millions: &[usize],
    mut turns: Option<&mut Targets>,
) -> Vec<Figures> {
    let mut bench = limited(program).await;
    let (empty, mut figures, mut held) = (bench.resident_bytes(), Vec::new(), 0);
    for &million in millions {
        let count = million * MILLION;
        submit(&bench, held..count - MILLION, HOSTS).await;
        let rate = 1e6 / submit(&bench, count - MILLION..count, HOSTS).await;
        held = count;
        // Metrics are renewed once a second.
        sleep(Duration::from_secs(2)).await;
        let resident = (bench.resident_bytes() - empty) / count as f64;
        let stored = bench.metric("warrener_stored_bytes") / count as f64;
        if let Some(targets) = &mut turns {
            bench.check_turns(&format!("growth to {million} million"), targets);
        }

        let (began, standby) = (Instant::now(), bench.spawn());
        while !standby.log().contains("standing by") {
            assert!(standby.is_running(), "{}", standby.log());
            sleep(Duration::from_millis(20)).await;
        }
        let cold_start = began.elapsed().as_secs_f64();
        sleep(Duration::from_secs(5)).await;
        let (leader, began) = (std::mem::replace(&mut bench.coordinator, standby), Instant::now());
        // `kill` would poll for its end, and hide that part of the takeover.
        leader.signal(Signal::KILL);
        bench.client.ping().await.unwrap();
        let takeover = began.elapsed().as_secs_f64();

        shared_node().ctl(&["close_all_connections", "a benchmark"]).unwrap();
        let began = Instant::now();
        bench.client = connect(&bench.warren).await;
        bench.client.ping().await.unwrap();
        let reconnect = began.elapsed().as_secs_f64();
        figures.push(Figures { resident, stored, rate, cold_start, takeover, reconnect });
    }
    figures
}

async fn limited(program: &str) -> Bench {
    let bench = Bench::of(program, &["--max-stored", "12GiB"]).await;
    bench.warren.run(&["limit", "*", "--rate", "1"]).success();
    bench
}

/// Returns the seconds that it took.
async fn submit(bench: &Bench, numbers: Range<usize>, hosts: usize) -> f64 {
    let began = Instant::now();
    let job = |number| Job::new(url(number, hosts));
    let batch = |first| bench.client.submit_all((first..first + 1_000).map(job));
    let batches = stream::iter(numbers.step_by(1_000)).map(batch).buffer_unordered(4);
    batches.for_each(async |answers| drop(answers.unwrap())).await;
    began.elapsed().as_secs_f64()
}

/// Of 70 bytes. Hosts come in scattered order, and each path has 28 random letters.
pub fn url(number: usize, hosts: usize) -> String {
    let mut random = fastrand::Rng::with_seed(number as u64);
    let path: String = (0..28).map(|_| random.lowercase()).collect();
    format!("https://www.site-{:06}.example/products/{path}/", number * 7_919 % hosts)
}
