//! Power cuts, which take from a stream whatever it has not written to disk.

use serde_json::{Value, json};

use crate::{
    support::{Caller, Node, Warren, eventually, job, with},
    table, text,
};

fn delayed(round: usize) -> Vec<Value> {
    (0..200).map(|n| with(job(&format!("{round}:{n}")), json!({"delay": "1h"}))).collect()
}

fn count(caller: &Caller, op: &str, jobs: &[Value], field: &str, value: &str) -> usize {
    let answers = caller.call(jobs.iter().map(|job| json!({"op": op, "job": job})).collect());
    answers.as_array().unwrap().iter().filter(|answer| answer[field] == value).count()
}

#[test]
fn whatever_was_answered_outlives_a_power_cut_whether_or_not_the_coordinator_does() {
    let node = Node::options().start().unwrap();
    let warren = Warren::on(&node);
    let (first, second) = (warren.serve(&[]), warren.serve(&[]));
    warren.caller().expect("ok", json!({"op": "declare", "worker": "crawler"}));

    // The stream loses a whole change of leader, and a job that its worker had acked.
    node.mark_streams_synced().unwrap();
    let worker = warren.caller().work_as("crawler", 1);
    assert_eq!(count(&worker, "submit", &delayed(0), "status", "accepted"), 200);
    first.kill();
    worker.ask("submit", &job("running"), "accepted");
    worker.ack(worker.begin().tag);
    assert_eq!(count(&worker, "submit", &delayed(1), "status", "accepted"), 200);
    let epoch = worker.ping()["epoch"].as_u64();
    node.cut_power().unwrap();
    node.boot().unwrap();
    second.await_log("restored");
    let worker = warren.caller().work_as("crawler", 1);
    assert!(worker.ping()["epoch"].as_u64() > epoch);
    let run = worker.begin();
    assert_eq!(run.job["url"], "running");

    node.mark_streams_synced().unwrap();
    worker.report(&run, "done", json!({"result": 7}));
    assert_eq!(count(&worker, "submit", &delayed(2), "status", "accepted"), 200);
    second.kill();
    node.cut_power().unwrap();
    node.boot().unwrap();
    warren.serve(&[]);
    let caller = warren.caller();
    assert_eq!(count(&caller, "inspect", &[0, 1, 2].map(delayed).concat(), "state", "held"), 600);
    assert_eq!(caller.ask("result", &job("running"), "done")["result"], 7);
}

#[test]
fn a_tail_of_many_turns_is_read_whole_and_a_repair_keeps_it() {
    let warren = Warren::new();
    let (coordinator, caller) = (warren.serve(&[]), warren.caller());
    let jobs: Vec<_> = (0..600).map(|number| job(&number.to_string())).collect();
    jobs.iter().for_each(|job| drop(caller.ask("done", job, "ok")));
    coordinator.terminate();
    coordinator.wait().success();

    let journal = warren.name("journal");
    caller.delete(&journal);
    caller.declare(&journal, table([("x-queue-type", text("stream"))]));
    caller.publish("", &journal, b"WRN, and no checksum", Default::default());
    assert_eq!(warren.run(&["repair", "--json"]).success().json()[0]["works"], 600);
    warren.serve(&[]);
    assert_eq!(count(&caller, "inspect", &jobs, "state", "done"), 600);
}

#[test]
fn an_answer_that_changes_nothing_is_not_synced_and_a_deleted_tail_is_declared_again() {
    let warren = Warren::serving();
    let (caller, tail) = (warren.caller(), warren.name("tail.a"));
    let done = |url| caller.expect_once("ok", json!({"op": "done", "job": job(url)}));
    done("a");
    caller.delete(&tail);
    caller.ask("submit", &job("a"), "duplicate");
    assert!(!caller.exists(&tail));
    done("b");
    eventually("the tail holds that turn", || caller.depth(&tail) == Some(1));
}
