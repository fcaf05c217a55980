//! Jobs that the coordinator publishes: retries, lanes, flows, schedules, and their events.

use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value, json};

use crate::{
    support::{Caller, Warren, eventually_some, job, with},
    table, text,
};

#[test]
fn a_submitted_job_arrives_persistent_runs_once_and_leaves_its_result() {
    let warren = Warren::serving();
    let (producer, worker) = (warren.caller(), warren.caller().work_as("crawler", 1));
    let submit = br#"{"op":"submit","job":{"worker":"crawler","url":"a","payload":123456789012345678901234567890}}"#;
    assert_eq!(producer.answer(&producer.send_raw(submit))["status"], "accepted");
    let awaited = producer.send(&json!({"op": "result", "job": job("a")}));

    let delivery = worker.take();
    assert_eq!(delivery.properties.delivery_mode(), &Some(2));
    assert!(String::from_utf8_lossy(&delivery.body).contains("123456789012345678901234567890"));
    let sent = delivery.json();
    let run = worker.ask("start", &sent, "run");
    assert_eq!(warren.caller().ask("start", &sent, "skip")["state"], "running");
    worker.expect("ok", json!({"op": "done", "job": sent, "token": run["token"], "result": [1]}));

    assert_eq!(producer.answer(&awaited)["result"], json!([1]));
    assert_eq!(worker.ask("start", &sent, "skip")["state"], "done");
}

#[test]
fn a_job_that_keeps_failing_ends_dead_with_an_event_and_can_be_replayed() {
    let warren = Warren::serving();
    let (worker, janitor) =
        (warren.caller().work_as("crawler", 1), warren.caller().subscribe("job.dead"));
    worker.ask("submit", &with(job("a"), json!({"attempts": 2, "backoff": 0.05})), "accepted");

    for (attempt, state) in [(1, "held"), (2, "dead")] {
        let run = worker.begin();
        assert_eq!(run.answer["attempt"], attempt);
        assert_eq!(worker.report(&run, "fail", json!({"error": "no route"}))["state"], state);
    }
    let event = janitor.notice();
    assert_eq!([&event["event"], &event["url"], &event["error"]], ["job.dead", "a", "no route"]);
    assert_eq!(worker.ask("result", &job("a"), "dead")["error"], "no route");

    worker.ask("replay", &job("a"), "ok");
    assert_eq!(worker.begin().answer["attempt"], 1);
}

#[test]
fn cancelling_revokes_the_runner_and_retires_the_ticket() {
    let warren = Warren::serving();
    let worker = warren.caller().work_as("crawler", 1);
    worker.ask("submit", &job("a"), "accepted");
    let run = worker.begin();

    assert_eq!(warren.caller().ask("cancel", &job("a"), "ok")["state"], "running");
    assert_eq!(worker.notice()["token"], run.answer["token"]);
    worker.expect("stale", json!({"op": "done", "job": run.job, "token": run.answer["token"]}));
    worker.ask("start", &run.job, "skip");
}

#[test]
fn a_hung_job_is_revoked_after_run_for_and_spends_an_attempt() {
    let warren = Warren::serving();
    let worker = warren.caller().work_as("crawler", 2);
    worker.ask("submit", &with(job("a"), json!({"run_for": 0.3, "backoff": 0.05})), "accepted");
    let hung = worker.begin();

    assert_eq!(worker.notice()["event"], "revoked");
    worker
        .expect("stale", json!({"op": "release", "job": hung.job, "token": hung.answer["token"]}));
    assert_eq!(worker.begin().answer["attempt"], 2);
}

#[test]
fn a_raw_job_reaches_a_queue_of_ones_own_only_if_that_is_allowed() {
    let warren = Warren::new();
    let legacy = format!("legacy-{}", warren.namespace);
    warren.serve(&["--allow-queue", "legacy-*"]);
    let caller = warren.caller();
    caller.declare(&legacy, FieldTable::default());
    caller.consume(&legacy, 1, FieldTable::default());
    let raw = json!({"body": "AP8=", "content_type": "x/y", "headers": {"kind": "page"}});
    let to = |queue: &str| with(job("a"), json!({"queue": queue, "raw": raw}));

    for queue in ["other".into(), warren.name("journal"), warren.name("rpc")] {
        assert_eq!(caller.ask("submit", &to(&queue), "error")["code"], "queue_not_allowed");
    }
    caller.ask("submit", &to(&legacy), "accepted");
    let delivery = caller.take();
    assert_eq!(delivery.body, [0, 255]);
    assert_eq!(delivery.properties.headers().as_ref().unwrap().inner()["kind"], text("page"));
}

/// Submits a job to `queue`, which does not take it, and checks that a later job overtakes it.
/// Returns what `inspect` says is wrong.
fn overtake(warren: &Warren, caller: &Caller, queue: &str) -> String {
    let stuck = with(job("stuck"), json!({"queue": queue}));
    caller.ask("submit", &stuck, "accepted");
    caller.ask("submit", &job("free"), "accepted");
    assert_eq!(warren.caller().work_as("crawler", 1).begin().job["url"], "free");
    eventually_some("inspect says why", || {
        caller.ask("inspect", &stuck, "ok")["error"].as_str().map(String::from)
    })
}

#[test]
fn a_job_for_a_missing_queue_holds_up_no_other_and_arrives_once_it_exists() {
    let warren = Warren::new();
    warren.serve(&["--allow-queue", "missing-*"]);
    let (caller, queue) = (warren.caller(), format!("missing-{}", warren.namespace));

    let why = overtake(&warren, &caller, &queue);
    assert!(why.contains(&queue), "{why}");
    caller.declare(&queue, FieldTable::default());
    caller.consume(&queue, 1, FieldTable::default());
    assert_eq!(caller.take().json()["url"], "stuck");
}

#[test]
fn a_job_for_a_full_queue_holds_up_no_other_and_arrives_once_there_is_room() {
    let warren = Warren::new();
    warren.serve(&["--allow-queue", "full-*"]);
    let (caller, queue) = (warren.caller(), format!("full-{}", warren.namespace));
    let limit = [("x-max-length", AMQPValue::LongInt(1)), ("x-overflow", text("reject-publish"))];
    caller.declare(&queue, table(limit));
    caller.publish("", &queue, b"filler", Default::default());

    let why = overtake(&warren, &caller, &queue);
    assert!(why.contains(&queue), "{why}");
    caller.consume(&queue, 2, FieldTable::default());
    assert_eq!(caller.take().body, b"filler");
    assert_eq!(caller.take().json()["url"], "stuck");
}

#[test]
fn one_429_pauses_its_host_for_every_worker_and_no_other_host() {
    let warren = Warren::serving();
    let (first, watcher) =
        (warren.caller().work_as("crawler", 1), warren.caller().subscribe("lane.*"));
    first.ask("submit", &job("https://busy.example/1"), "accepted");
    first.report(&first.begin(), "throttled", json!({"retry_after": "600"}));
    drop(first);
    let paused = watcher.notice();
    assert_eq!([&paused["event"], &paused["lane"]], ["lane.paused", "busy.example"]);

    let second = warren.caller().work_as("crawler", 1);
    second.ask("submit", &job("https://busy.example/2"), "accepted");
    second.ask("submit", &job("https://calm.example/1"), "accepted");
    let run = second.begin();
    assert_eq!(run.job["url"], "https://calm.example/1");
    second.report(&run, "done", json!({}));

    second.expect("ok", json!({"op": "resume", "lane": "busy.example"}));
    assert_eq!(watcher.notice()["event"], "lane.reopened");
    for _ in 0..2 {
        let run = second.begin();
        assert_eq!(run.answer["attempt"], 1);
        second.report(&run, "done", json!({}));
    }
}

#[test]
fn a_limited_lane_runs_one_job_at_a_time_by_priority() {
    let warren = Warren::serving();
    let worker = warren.caller().work_as("crawler", 10);
    worker.expect("ok", json!({"op": "limit", "lane": "api", "concurrency": 1}));
    worker.expect("ok", json!({"op": "pause", "lane": "api"}));
    for (url, priority) in [("low", -1), ("high", 5), ("middle", 0)] {
        worker.ask(
            "submit",
            &with(job(url), json!({"lane": "api", "priority": priority})),
            "accepted",
        );
    }
    worker.expect("ok", json!({"op": "resume", "lane": "api"}));

    let run = worker.begin();
    assert_eq!(run.job["url"], "high");
    let direct = json!({"lane": "api", "queue": warren.name("work.crawler")});
    worker.ask("start", &with(job("uninvited"), direct), "held");
    worker.report(&run, "done", json!({}));
    assert_eq!(worker.begin().job["url"], "middle");
}

#[test]
fn a_chain_hands_each_result_to_its_next_step() {
    let warren = Warren::serving();
    let worker = warren.caller().work_as("crawler", 1);
    worker.expect(
        "accepted",
        json!({"op": "chain", "id": "c", "jobs": [job("fetch"), job("parse")]}),
    );

    worker.report(&worker.begin(), "done", json!({"result": {"bytes": 7}}));
    let second = worker.begin().job;
    assert_eq!((&second["url"], &second["previous"]), (&json!("parse"), &json!({"bytes": 7})));
}

#[test]
fn a_group_calls_back_when_all_its_members_have_ended() {
    let warren = Warren::serving();
    let (worker, watcher) =
        (warren.caller().work_as("crawler", 1), warren.caller().subscribe("flow.*"));
    let group = json!({"op": "group", "id": "g", "jobs": [job("a"), job("b")], "then": job("sum")});
    worker.expect("accepted", group.clone());
    worker.expect("duplicate", group);

    worker.report(&worker.begin(), "done", json!({}));
    assert_eq!(worker.expect("ok", json!({"op": "flow", "id": "g"}))["state"], "running");
    worker.report(&worker.begin(), "fail", json!({"error": "gone", "permanent": true}));

    assert_eq!(worker.begin().job["flow"], json!({"id": "g", "total": 2, "done": 1, "dead": 1}));
    assert_eq!(watcher.notice()["id"], "g");
}

#[test]
fn a_schedule_runs_its_job_at_each_tick_until_it_is_removed() {
    let warren = Warren::serving();
    let worker = warren.caller().work_as("crawler", 1);
    worker.expect("ok", json!({"op": "schedule", "name": "s", "every": 1, "job": job("a")}));
    for _ in 0..2 {
        worker.report(&worker.begin(), "done", json!({}));
    }

    let schedules = || -> Value { worker.admin(json!({"op": "list_schedules"}))["items"].take() };
    assert_eq!(schedules()[0]["name"], "s");
    worker.expect("ok", json!({"op": "unschedule", "name": "s"}));
    assert_eq!(schedules(), json!([]));
}

#[test]
fn first_jobs_for_many_new_kinds_hold_up_no_other_kind() {
    let node = crate::support::Node::options().start().unwrap();
    let warren = Warren::on(&node);
    warren.serve(&[]);
    let (producer, worker) = (warren.caller(), warren.caller().work_as("crawler", 1));
    let new = (0..500).map(|kind| json!({"worker": format!("new{kind}"), "url": "a"}));
    producer.call(new.chain([job("a")]).map(|job| json!({"op": "submit", "job": job})).collect());
    assert_eq!(worker.take().json()["url"], "a");
    assert!(!producer.exists(&warren.name("work.new400")), "it waited for their queues");
}
