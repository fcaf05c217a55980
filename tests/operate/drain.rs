use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use serde_json::{Value, json};

use crate::{
    Shell, assert_has, column,
    export::{answers, populate, run_until_report},
    guarded,
    support::{Caller, PATIENCE, Warren, eventually, job, with},
    words,
};

fn to(target: &Warren) -> String {
    format!("drain --yes --to-namespace {}", target.namespace)
}

fn count(caller: &Caller, state: &str) -> u64 {
    caller.call(json!({"op": "stats"}))["states"][state].as_u64().unwrap()
}

#[test]
fn a_drain_to_another_broker_moves_everything_and_happens_once() {
    let (source, node) = (Warren::serving(), guarded::node());
    let target = Warren::at(&node.url(), &source.namespace);
    target.serve(&[]);
    populate(&source);
    let before = answers(&source);
    let drain = format!("drain --to-amqp-url {}", target.url);
    assert_has(&source.fails(2, &drain), "pass --yes");
    assert_eq!(answers(&source), before);

    let drained = source.json(&format!("{drain} --yes"));
    assert_eq!(drained, [json!({"moved": 6, "known": 0, "copied": 19, "left": 0})]);
    assert_eq!(answers(&target), before);
    assert_eq!(run_until_report(&target.caller().work_as("crawler", 1)).len(), 5);

    assert_has(&source.fails(1, &format!("{drain} --yes")), "has been drained already");
    assert_has(&source.fails(1, "submit a:1"), &format!("127.0.0.1:{}", node.port()));
    assert_has(&source.says("status"), "has been drained to");
    assert_has(&source.sh("doctor").stdout, "has been drained to");

    source.says("drain --reopen");
    assert_eq!(source.says("submit -w crawler queued:1 done:1"), "1 accepted, 1 duplicate\n");
    assert_eq!((source.json("schedule list"), source.json("flow list")), (vec![], vec![]));
}

#[test]
fn a_drain_killed_half_way_under_load_loses_nothing() {
    const BACKLOG: usize = 3_000;
    let (source, target) = (Warren::new(), Warren::serving());
    let leader = source.serve(&[]);
    source.serve(&[]);
    let mut accepted: BTreeSet<_> = (0..BACKLOG).map(|number| format!("old:{number}")).collect();
    let list: String = accepted.iter().map(|url| format!("{url}\n")).collect();
    source.piped("flow add all -w crawler --then report:1 --file -", list).success();

    let (stop, watcher) = (AtomicBool::new(false), target.caller());
    let (late, ran) = thread::scope(|scope| {
        let producer = scope.spawn(|| produce(&source.caller()));
        let worker = scope.spawn(|| work(&source.caller().work_as("crawler", 20), &stop));
        let stopping = Stop(&stop);
        let caller = source.caller();
        eventually("the source is busy", || count(&caller, "done") > 5);

        // While it holds a job, the first drain cannot finish before it is killed.
        let stalled = source.caller().work_as("crawler", 1);
        stalled.take();
        let first = source.spawn(&words(&to(&target)));
        eventually("some jobs have moved", || count(&watcher, "queued") > 0);
        first.kill();
        drop(stalled);
        leader.kill();
        assert_has(&source.says(&to(&target)), "Moved ");
        drop(stopping);
        (producer.join().unwrap(), worker.join().unwrap())
    });
    accepted.extend(late);

    let (worker, mut arrived) = (target.caller().work_as("crawler", 10_000), Vec::new());
    while arrived.len() + ran.len() < accepted.len() {
        arrived.push(worker.take().json());
    }
    let all = column(&arrived, "/url").into_iter().map(String::from).chain(ran.iter().cloned());
    assert!(all.collect::<BTreeSet<_>>() == accepted, "a job was lost or doubled");
    assert_eq!(count(&watcher, "done"), ran.len() as u64);

    assert_eq!(watcher.state(&job("report:1")), "absent");
    watcher.call(arrived.iter().map(|job| json!({"op": "done", "job": job})).collect());
    let counts = json!({"id": "all", "total": BACKLOG, "done": BACKLOG, "dead": 0});
    assert_eq!(worker.take().json()["flow"], counts);
}

/// Ends the worker even if the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Submits until it is turned away, and returns what was accepted.
fn produce(caller: &Caller) -> Vec<String> {
    let began = std::time::Instant::now();
    let is_accepted = |url: &String| {
        let answer = caller.call(json!({"op": "submit", "job": job(url)}));
        answer["code"] != "full" && began.elapsed() < PATIENCE
    };
    (0..1_000).map(|number| format!("new:{number}")).take_while(is_accepted).collect()
}

/// Returns what it finished.
fn work(worker: &Caller, stop: &AtomicBool) -> Vec<String> {
    let mut ran = Vec::new();
    while !stop.load(Relaxed) {
        let Some(delivery) = worker.take_within(std::time::Duration::from_millis(50)) else {
            continue;
        };
        let job = delivery.json();
        if let token @ Value::Number(_) = &worker.call(json!({"op": "start", "job": job}))["token"]
        {
            worker.expect("ok", json!({"op": "done", "job": job, "token": token}));
            ran.push(job["url"].as_str().unwrap().into());
        }
        worker.ack(delivery.tag);
    }
    ran
}

#[test]
fn running_jobs_may_finish_and_a_rival_drain_is_refused() {
    let (source, target, other) = (Warren::serving(), Warren::serving(), Warren::serving());
    source.says("submit -w crawler parent:1");
    let worker = source.caller().work_as("crawler", 1);
    let run = worker.begin();
    assert_has(&source.fails(1, &to(&source)), "this same namespace");

    let drain = source.spawn(&words(&format!("{} --wait 5m", to(&target))));
    eventually("the drain has begun", || source.json("status")[0]["drain"]["phase"] == "settling");
    assert_has(&source.fails(1, &to(&target)), "another drain");
    drain.kill();
    assert_has(&source.fails(1, &to(&other)), "is being drained to");
    assert_has(&other.fails(1, &to(&source)), "the target cannot take it");

    let drain = source.spawn(&words(&format!("{} --wait 5m", to(&target))));
    worker.ask("submit", &job("child:1"), "accepted");
    worker.report(&run, "done", json!({}));
    drain.wait().success();
    let caller = target.caller();
    assert_eq!([caller.state(&job("parent:1")), caller.state(&job("child:1"))], ["done", "queued"]);
}

#[test]
fn a_run_that_outlasts_the_wait_is_revoked_and_moved() {
    let (source, target) = (Warren::serving(), Warren::serving());
    source.says("submit -w crawler slow:1");
    let worker = source.caller().work_as("crawler", 1);
    let run = worker.begin();
    let waiter = source.caller();
    let waiting = waiter.send(&json!({"op": "result", "job": job("slow:1")}));
    let drain = source.spawn(&words(&format!("{} --wait 0", to(&target))));
    assert_eq!(worker.notice()["reason"], "drained");
    assert_eq!(waiter.answer(&waiting)["code"], "full");
    worker.expect("stale", json!({"op": "done", "job": run.job, "token": run.answer["token"]}));
    drain.wait().success();
    worker.ask("start", &run.job, "skip");
    assert_eq!(target.caller().work_as("crawler", 1).begin().answer["attempt"], 1);
}

#[test]
fn a_drain_fails_while_any_job_is_unconfirmed() {
    let (source, target) = (Warren::new(), Warren::new());
    source.serve(&["--allow-queue", "legacy-*"]);
    let strict = target.serve(&[]);
    let caller = source.caller();
    let delayed = with(job("a:1"), json!({"queue": "legacy-1", "delay": "1h"}));
    caller.ask("submit", &delayed, "accepted");
    caller.ask("submit", &with(job("a:2"), json!({"raw": {"body": "aGk="}})), "accepted");
    caller.ask("submit", &job("a:3"), "accepted");
    let queue = source.name("work.crawler");
    eventually("both are in the queue", || caller.depth(&queue) == Some(2));

    let drain = format!("{} --wait 0", to(&target));
    assert_has(&source.fails(1, &drain), "with `--allow-queue`");
    assert_eq!(caller.state(&delayed), "held");
    strict.kill();
    target.serve(&["--allow-queue", "legacy-*"]);
    assert_has(&source.fails(1, &drain), "1 queued job could not be fetched");
    assert_eq!(source.json(&format!("{drain} --leave-queued"))[0]["left"], 1);
    eventually("the raw job is back", || caller.depth(&queue) == Some(1));
    let there = target.caller();
    assert_eq!(
        ["a:1", "a:2", "a:3"].map(|url| there.state(&job(url))),
        ["held", "absent", "queued"]
    );
}

#[test]
fn a_namespace_that_is_reopened_goes_on() {
    let source = Warren::serving();
    let caller = source.caller();
    let step =
        |step| assert_eq!(caller.admin(json!({"op": "transfer", "step": step}))["status"], "ok");
    step(json!({"begin": {"to": "nowhere", "id": "1"}}));
    source.says("submit -w crawler a:1");
    source.says("schedule add often --every 100ms -w crawler tick:1");
    step(json!({"seal": {}}));
    assert_eq!(caller.state(&job("a:1")), "held");
    source.says("drain --reopen --yes");
    let worker = source.caller().work_as("crawler", 1);
    let mut urls = Vec::new();
    while urls.len() < 3 {
        let run = worker.begin();
        worker.report(&run, "done", json!({}));
        urls.push(run.job["url"].as_str().unwrap().to_owned());
    }
    urls.sort();
    assert_eq!(urls, ["a:1", "tick:1", "tick:1"]);
}

#[test]
fn a_job_runs_at_a_target_that_has_an_older_ending_of_its_work() {
    let (source, target) = (Warren::serving(), Warren::serving());
    crate::kill(&source.caller(), &job("a:1"), "no");
    target.piped("import --file -", source.says("export")).success();
    source.says("dead replay a:1");
    assert_eq!(source.json(&to(&target))[0]["moved"], 1);
    assert_eq!(target.caller().work_as("crawler", 1).begin().job["url"], "a:1");
}

#[test]
fn taken_jobs_and_a_kinds_pause_in_a_lane_move_by_export_and_by_drain() {
    let (source, copy, target) = (Warren::serving(), Warren::serving(), Warren::serving());
    let take = |taker: &Caller| {
        taker.expect("ok", json!({"op": "take", "worker": "crawler"}))["runs"][0].take()
    };
    source.says("submit -w crawler --lane shop gone:1");
    let taker = source.caller().bound_to("crawler");
    let gone = take(&taker);
    let pause = json!({"op": "throttled", "pause": "410 Gone", "kind_only": true});
    taker.expect("ok", with(pause, json!({"key": gone["key"], "token": gone["token"]})));
    source.says("submit -w crawler running:1 waiting:1");
    take(&taker);

    copy.piped("import --file -", source.says("export")).success();
    assert_eq!(source.json(&format!("{} --wait 0", to(&target)))[0]["moved"], 3);
    assert_eq!(taker.notice()["reason"], "drained");
    for warren in [copy, target] {
        let paused = format!("410 Gone; only in {}", warren.name("work.crawler"));
        assert_has(&warren.says("lanes"), &paused);
        let taker = warren.caller().bound_to("crawler");
        let free = [take(&taker), take(&taker)];
        let free = BTreeSet::from_iter(column(&free, "/job/url"));
        assert_eq!(free, ["running:1", "waiting:1"].into());
        assert_eq!(taker.state(&job("gone:1")), "held");
        warren.says("resume shop");
        assert_eq!(take(&taker)["job"]["url"], "gone:1");
    }
}
