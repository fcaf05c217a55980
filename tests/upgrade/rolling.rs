//! A rolling upgrade, while a release's producers and workers run on.

use std::collections::BTreeSet;

use serde_json::json;

use crate::{
    support::{Warren, eventually},
    version::{Version, Worker},
};

/// From each producer in Python or Node.
const JOBS: usize = 600;

pub fn upgrade(commit: &str) {
    let (old, new, warren) = (Version::released(commit), Version::current(), Warren::new());
    old.install_packages();
    new.install_packages();
    let leader = old.spawn(&warren, &["serve"]);
    leader.await_log("leading");
    let caller = warren.caller();
    for lane in 0..4 {
        caller.expect("ok", json!({"op": "limit", "lane": format!("{lane}.example"), "rate": 10}));
    }
    let standby = warren.spawn(&["serve"]);
    standby.await_log("standing by");
    let forgotten = old.spawn(&warren, &["serve"]);
    forgotten.await_log("standing by");

    let too_early = warren.run(&["work", "--", "true"]);
    assert!(too_early.stderr.contains("upgrade the coordinators first"), "{too_early:?}");

    let kinds = old.kinds();
    let old_workers = old.work(&warren, &kinds, JOBS);
    let mut submitted = JOBS * (kinds.len() - 1);
    // The release's command submits jobs with no lane, until each of these workers has run more.
    let mut keep_busy = |workers: &[Worker]| {
        for worker in workers {
            let goal = worker.runs().len() + 50;
            eventually(&format!("the worker of {} runs jobs", worker.kind), || {
                let urls: String = (submitted..).take(20).map(|n| format!("job:{n}\n")).collect();
                let submit = ["submit", "--worker", worker.kind, "--file", "-"];
                old.spawn(&warren, &submit).feed(urls).wait().success();
                submitted += 20;
                let last = json!({"worker": worker.kind, "url": format!("job:{}", submitted - 1)});
                caller.await_state(&last, "done");
                worker.runs().len() >= goal
            });
        }
    };
    let done = || caller.call(json!({"op": "stats"}))["states"]["done"].as_u64().unwrap() as usize;
    keep_busy(&old_workers);

    leader.terminate();
    standby.await_log("leading");
    let done_before = done();
    let ended = forgotten.wait();
    assert!(ended.code == Some(1) && ended.stderr.contains("upgrade"), "{ended:?}");
    keep_busy(&old_workers);

    let new_workers = new.work(&warren, &kinds, 0);
    keep_busy(&new_workers);
    for worker in &new_workers {
        worker.process.terminate();
        worker.process.wait().success();
    }
    keep_busy(&old_workers);
    eventually("every job is done", || done() == submitted);

    let runs = Vec::from_iter(old_workers.iter().chain(&new_workers).map(Worker::runs));
    let (counts, runs) = (Vec::from_iter(runs.iter().map(Vec::len)), runs.concat());
    assert_eq!((runs.len(), BTreeSet::from_iter(&runs).len()), (submitted, submitted));
    println!("{commit}: {submitted} jobs ran once each, {done_before} of them before the upgrade");
    println!("  runs by the old workers of {kinds:?}, and by the new: {counts:?}");
}
