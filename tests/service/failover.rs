//! Coordinators that stop, die and freeze.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
};

use serde_json::{Value, json};

use crate::{
    LONG_CLAIMS, batch, column,
    support::{Caller, Process, Proxy, Warren, eventually, job, shared_node, with},
    token, wait_in_line,
};

fn named(warren: &Warren, name: &str, flags: &[&str]) -> Process {
    warren.serve(&[LONG_CLAIMS, &["--name", name], flags].concat())
}

fn await_standby(caller: &Caller, name: &str) {
    eventually(&format!("{name} stands by"), || {
        column(&caller.overview()["standbys"], "name").contains(&name)
    });
}

#[test]
fn a_restarted_coordinator_remembers_every_state_and_setting() {
    let warren = Warren::new();
    let first = warren.serve(LONG_CLAIMS);
    let caller = warren.caller().work_as("crawler", 2);
    caller.ask("submit", &job("dead"), "accepted");
    caller.report(&caller.begin(), "fail", json!({"error": "gone", "permanent": true}));
    caller.ask("submit", &job("running"), "accepted");
    let run = caller.begin();
    caller.expect("ok", json!({"op": "done", "job": job("done"), "result": 7}));
    caller.ask("submit", &with(job("held"), json!({"delay": "1h"})), "accepted");
    caller.ask("request", &job("queued"), "granted");
    caller.ask("queued", &job("queued"), "ok");
    let grant = caller.ask("request", &job("requested"), "granted");
    caller.expect("ok", json!({"op": "limit", "lane": "api", "rate": 2.5}));
    caller.expect("ok", json!({"op": "schedule", "name": "s", "every": "1h", "job": job("tick")}));
    caller.expect("accepted", json!({"op": "group", "id": "g", "jobs": [job("running")]}));

    let states = ["dead", "running", "done", "held", "queued", "requested"];
    let everything = || {
        let lists = ["list_lanes", "list_flows", "list_dead", "list_schedules"];
        let lists = lists.map(|op| caller.admin(json!({"op": op}))["items"].take());
        (caller.call(batch("inspect", &states.map(job))), lists)
    };
    let before = everything();
    assert_eq!(column(&before.0, "state"), states);

    first.kill();
    warren.serve(LONG_CLAIMS);
    assert_eq!(everything(), before);
    assert_eq!(caller.ask("result", &job("done"), "done")["result"], 7);
    assert!(token(&caller.ask("request", &job("new"), "granted")) > token(&grant));
    caller.report(&run, "done", json!({}));
}

#[test]
fn a_standby_takes_over_from_a_killed_leader_with_its_line_and_its_timers() {
    let warren = Warren::new();
    let leader = named(&warren, "first", &[]);
    named(&warren, "second", &[]);
    let (holder, rival) = (warren.caller(), warren.caller());
    let watcher = warren.caller().subscribe("leader.elected");
    let epoch = holder.ping()["epoch"].as_u64();
    holder.ask("request", &job("claimed"), "granted");
    let waiting = wait_in_line(&rival, &job("claimed"));
    holder.ask("submit", &with(job("delayed"), json!({"delay": 2})), "accepted");

    leader.kill();
    let elected = watcher.notice();
    assert_eq!(elected["leader"], "second");
    assert!(elected["epoch"].as_u64() > epoch);
    holder.ask("queued", &job("claimed"), "ok");
    assert_eq!(rival.answer(&waiting)["status"], "duplicate");
    assert_eq!(warren.caller().work_as("crawler", 1).begin().job["url"], "delayed");
}

#[test]
fn a_caller_that_died_while_nobody_led_is_found_dead_on_takeover() {
    let warren = Warren::new();
    let first = warren.serve(LONG_CLAIMS);
    let (dead, alive) = (warren.caller(), warren.caller());
    dead.ask("request", &job("orphaned"), "granted");
    alive.ask("request", &job("kept"), "granted");

    first.kill();
    drop(dead);
    warren.serve(LONG_CLAIMS);
    alive.await_state(&job("orphaned"), "absent");
    alive.ask("queued", &job("kept"), "ok");
}

#[test]
fn calls_that_are_sent_while_nobody_leads_are_answered_by_the_next_leader() {
    let warren = Warren::new();
    warren.serve(&[]).kill();
    let caller = warren.caller();
    let id = caller.send(&json!({"op": "submit", "job": job("a")}));
    warren.serve(&[]);
    assert_eq!(caller.answer(&id)["status"], "accepted");
}

#[test]
fn a_frozen_leader_is_replaced_grants_nothing_when_it_thaws_and_stands_by() {
    let warren = Warren::new();
    let frozen = named(&warren, "frozen", &["--heartbeat", "2"]);
    let heir = named(&warren, "heir", &[]);
    let (first, second) = (warren.caller(), warren.caller());

    // Both reach the frozen leader's socket, so it finds them there when it thaws.
    frozen.freeze();
    let request = json!({"op": "request", "job": job("a"), "wait": 0});
    let (won, lost) = (first.send(&request), second.send(&request));
    let grant = first.answer(&won);
    assert_eq!(second.answer(&lost)["status"], "timeout");

    frozen.thaw();
    eventually("the old leader stands by", || {
        frozen.log().rsplit_once("leading").is_some_and(|(_, since)| since.contains("standing by"))
    });
    await_standby(&first, "frozen");
    assert_eq!(first.overview()["leader"], "heir");
    assert_eq!(first.answer_within(&won, Default::default()), None);

    heir.kill();
    first.expect("ok", json!({"op": "queued", "job": job("a"), "token": token(&grant)}));
    assert_eq!(first.overview()["leader"], "frozen");
}

#[test]
fn a_leader_that_is_cut_off_comes_back_with_what_its_heir_decided() {
    let warren = Warren::new();
    let line = Proxy::to(shared_node().port());
    named(&warren, "cut", &["--amqp-url", &line.url()]);
    let (heir, caller) = (named(&warren, "heir", &[]), warren.caller());
    caller.ask("done", &job("before"), "ok");

    line.refuse();
    caller.ask("forget", &job("before"), "ok");
    caller.ask("done", &job("during"), "ok");
    heir.kill();
    line.restore();
    assert_eq!([caller.state(&job("before")), caller.state(&job("during"))], ["absent", "done"]);
}

/// Submits one job after another, with no resending, until `fault` has returned. `fault` is given
/// a way to wait for some progress. Returns each job with its answer.
fn under_load(warren: &Warren, fault: impl FnOnce(&dyn Fn())) -> Vec<(Value, Value)> {
    let (stop, count) = (AtomicBool::new(false), AtomicUsize::new(0));
    let produce = || {
        let (caller, mut answers) = (warren.caller(), Vec::new());
        while !stop.load(SeqCst) && answers.len() < 5_000 {
            let page = job(&format!("page:{}", count.fetch_add(1, SeqCst)));
            let answer = caller.answer(&caller.send(&json!({"op": "submit", "job": page})));
            answers.push((page, answer));
        }
        answers
    };
    thread::scope(|scope| {
        let producers = [(); 4].map(|()| scope.spawn(produce));
        fault(&|| {
            let goal = count.load(SeqCst) + 40;
            eventually("calls are answered", || count.load(SeqCst) > goal);
        });
        stop.store(true, SeqCst);
        producers.into_iter().flat_map(|producer| producer.join().unwrap()).collect()
    })
}

#[test]
fn sigterm_hands_over_with_no_failed_or_resent_call() {
    let warren = Warren::new();
    let coordinators = ["first", "second", "third"].map(|name| named(&warren, name, &[]));
    let answers = under_load(&warren, |progress| {
        for coordinator in &coordinators[..2] {
            progress();
            coordinator.terminate();
            coordinator.wait().success();
        }
        progress();
    });
    for (page, answer) in answers {
        assert_eq!(answer["status"], "accepted", "{page}");
    }
}

#[test]
fn every_job_that_a_killed_leader_accepted_reaches_its_queue() {
    let warren = Warren::new();
    let coordinators = ["first", "second", "third"].map(|name| named(&warren, name, &[]));
    let answers = under_load(&warren, |progress| {
        for coordinator in &coordinators[..2] {
            progress();
            coordinator.kill();
        }
        progress();
    });

    // An answer that was lost with its leader is `duplicate` the second time.
    let mut missing: Vec<_> = answers.into_iter().map(|(mut page, _)| page["url"].take()).collect();
    let worker = warren.caller().work_as("crawler", 1_000);
    while !missing.is_empty() {
        let delivery = worker.take();
        let arrived = delivery.json()["url"].take();
        missing.retain(|url| *url != arrived);
        worker.ack(delivery.tag);
    }
}
