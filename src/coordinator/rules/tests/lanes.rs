use serde_json::{Value, json};

use super::Script;
use crate::{
    coordinator::rules::{Envelope, Input, Settings},
    protocol::Span,
};

#[test]
fn a_flooded_lane_takes_turns_with_a_small_one() {
    let mut script = Script::new();
    script.call("ok", json!({"op": "pause", "lane": "*"}));
    script.fill("flood", 1_000);
    script.fill("small", 3);
    script.call("ok", json!({"op": "resume", "lane": "*"}));
    let first = script.queue.iter().take(6);
    assert_eq!(first.filter(|job| job["lane"] == "small").count(), 3);
    assert_eq!(script.work_off().len(), 1_003);
}

#[test]
fn a_rate_spaces_starts_evenly_across_a_failover() {
    let mut script = Script::new();
    script.call("ok", json!({"op": "limit", "lane": "api", "rate": 10}));
    script.fill("api", 100);
    let mut starts = Vec::new();
    for millis in 0..3_000 {
        starts.extend(script.work_off().iter().map(|_| millis));
        script.wait("1ms");
        if millis == 1_050 {
            script.fail_over();
        }
    }
    assert_eq!(starts.len(), 30);
    assert!(starts.windows(2).all(|pair| (70..=110).contains(&(pair[1] - pair[0]))), "{starts:?}");
}

#[test]
fn lanes_without_jobs_or_settings_cost_nothing() {
    let mut script = Script::new();
    script.call("ok", json!({"op": "limit", "lane": "*", "rate": 5}));
    (0..50).for_each(|lane| drop(script.fill(&lane.to_string(), 1)));
    let run = script.begin("worker").unwrap();
    script.report(&run, json!({"op": "throttled"}));
    script.wait("2s");
    assert_eq!(script.work_off().len(), 50);
    script.wait("5m");
    assert_eq!(script.journal.lanes.keys().map(|lane| &**lane).collect::<Vec<_>>(), ["*"]);
    assert!(script.rules.overview().lanes == 1);
}

/// How many jobs of a lane start at once after `count` of them have got `report`.
fn starts_after(settings: Settings, count: usize, report: &Value) -> usize {
    let mut script = Script::with(settings, "2030-01-01T00:00:00Z");
    script.fill("api", 30);
    for _ in 0..count {
        let run = script.begin("worker").unwrap();
        script.report(&run, report.clone());
    }
    script.wait("2s");
    let trial = script.begin("worker").unwrap();
    let beside_the_trial = std::iter::from_fn(|| script.begin("worker")).count();
    script.report(&trial, json!({"op": "done"}));
    1 + beside_the_trial + if report["op"] == "fail" { 0 } else { script.work_off().len() }
}

#[test]
fn a_lane_whose_jobs_keep_failing_is_tried_with_one_unless_the_breaker_is_off() {
    let fail = json!({"op": "fail", "error": "down"});
    assert_eq!(starts_after(Settings::default(), 5, &fail), 1);
    assert_eq!(starts_after(Settings { breaker: false, ..Settings::default() }, 5, &fail), 30);
}

#[test]
fn a_throttled_lane_reopens_slowly_unless_learning_is_off() {
    let throttled = json!({"op": "throttled"});
    assert_eq!(starts_after(Settings::default(), 1, &throttled), 1);
    assert_eq!(
        starts_after(Settings { learning: false, ..Settings::default() }, 1, &throttled),
        30
    );
}

#[test]
fn a_job_that_was_let_out_and_lost_stalls_its_lane_only_once() {
    let mut script = Script::new();
    script.call("ok", json!({"op": "limit", "lane": "api", "concurrency": 1}));
    script.fill("api", 20);
    script.queue.clear();
    script.wait("10s");
    assert_eq!(script.work_off().len(), 19);
}

#[test]
fn a_host_named_star_cannot_pause_every_lane() {
    let mut script = Script::new();
    script.submit(json!({"url": "http://*/*"}));
    let run = script.begin("worker").unwrap();
    script.report(&run, json!({"op": "throttled", "retry_after": 60}));
    script.fill("api", 1);
    assert_eq!(script.work_off().len(), 1);
}

#[test]
fn a_queue_that_nobody_consumes_stays_short_however_many_lanes_feed_it() {
    let mut script = Script::new();
    script.limit("*", json!({"rate": 1}));
    (0..500).for_each(|lane| drop(script.fill(&lane.to_string(), 3)));
    script.wait("1m");
    script.fail_over();
    script.wait("1h");
    assert_eq!(script.queue.len(), 64);
}

#[test]
fn busy_lanes_share_a_queue_by_weight_and_an_urgent_job_leads_its_lane() {
    let mut script = Script::new();
    script.limit("heavy", json!({"weight": 3}));
    script.fill("first", 64);
    script.fill("light", 500);
    script.fill("heavy", 500);
    script.submit(json!({"url": "urgent", "lane": "light", "priority": 9}));
    let ran = &script.work_off()[64..464];
    assert_eq!(ran.iter().find(|job| job["lane"] == "light").unwrap()["url"], "urgent");
    assert!((299..=301).contains(&ran.iter().filter(|job| job["lane"] == "heavy").count()));
}

#[test]
fn jobs_without_a_lane_take_turns_as_one_lane() {
    let mut script = Script::new();
    script.fill("", 200);
    script.fill("lane", 200);
    assert_eq!(script.queue.len(), 64);
    let ran = &script.work_off()[64..164];
    assert_eq!(ran.iter().filter(|job| job["lane"].is_null()).count(), 50);
}

#[test]
fn a_job_is_queued_while_it_waits_for_its_turn_and_held_while_it_waits_for_its_lane() {
    let mut script = Script::new();
    script.fill("a", 100);
    for (op, lane, state, held) in
        [("pause", "a", "held", 36), ("resume", "a", "queued", 0), ("pause", "*", "held", 36)]
    {
        script.call("ok", json!({"op": op, "lane": lane}));
        assert_eq!(script.state("a:99"), state);
        let states = script.states();
        assert_eq!([&states["held"], &states["queued"]], [held, 100 - held]);
    }
}

#[test]
fn one_kind_that_fails_on_a_host_stops_no_other_but_a_throttle_stops_both() {
    let mut script = Script::new();
    let job =
        |worker: &str, n: u32| json!({"url": format!("https://a.example/{n}"), "worker": worker});
    for number in 0..5 {
        script.submit(job("broken", number));
        let run = script.begin("worker").unwrap();
        script.report(&run, json!({"op": "fail", "error": "no"}));
    }
    script.submit(job("broken", 9));
    script.submit(job("sound", 1));
    let run = script.begin("worker").unwrap();
    assert_eq!(run.job["worker"], "sound");
    script.report(&run, json!({"op": "throttled", "retry_after": 60}));
    script.wait("59s");
    assert!(script.begin("worker").is_none());
}

#[test]
fn a_cancelled_lane_loses_every_job_wherever_it_is_and_takes_new_ones() {
    for fairness in [true, false] {
        let mut script =
            Script::with(Settings { fairness, ..Settings::default() }, "2030-01-01T00:00:00Z");
        script.fill("trap", 300);
        script.submit(json!({"url": "later", "lane": "trap", "delay": 5}));
        script.fill("calm", 1);
        let run = script.begin("worker").unwrap();
        let answer = script.call("ok", json!({"op": "cancel_lane", "lane": "trap"}));
        assert_eq!(answer["count"], if fairness { 301 } else { 2 });
        assert_eq!(script.report(&run, json!({"op": "release"}))["status"], "stale");
        script.submit(json!({"url": "trap:7", "lane": "trap", "payload": "again"}));
        script.fail_over();
        script.wait("30h");
        let mut ran: Vec<_> = script.work_off().iter().map(|job| job["url"].to_string()).collect();
        ran.sort();
        assert_eq!(ran, [r#""calm:0""#, r#""trap:7""#]);
    }
}

#[test]
fn a_cancelled_job_is_not_published_if_it_comes_due_first_or_its_transaction_is_undone() {
    let cancelled = |is_undone: bool| {
        let mut script = Script::new();
        for number in 0..50 {
            let delay = 100 - number;
            script.submit(json!({"url": number.to_string(), "lane": "trap", "delay": delay}));
        }
        let call = json!({"op": "cancel_lane", "lane": "trap"}).to_string();
        let envelope = Envelope { is_admin: true, ..Envelope::default() };
        script.rules.apply(Input::Calls(envelope, Some(call.as_bytes())), script.now);
        script.rules.cx.take_output();
        if is_undone {
            let undo = script.rules.end_transaction(script.now).undo;
            script.rules.step_down(undo);
            script.rules.lead(2, script.now);
        } else {
            script.now = script.now + Span::seconds(200);
        }
        script.wait("1s");
        (script.queue.len(), script.states()["held"].as_u64().unwrap_or(0))
    };
    assert_eq!([cancelled(false), cancelled(true)], [(0, 0); 2]);
}

#[test]
fn neither_replaced_jobs_nor_a_fleet_that_has_gone_make_a_queue_deep() {
    let mut script = Script::new();
    script.consumers = 1;
    script.fill("burst", 3_000);
    while !std::mem::take(&mut script.queue).is_empty() {
        script.wait("20ms");
    }
    script.wait("1m");
    (0..500).for_each(|_| script.submit(json!({"url": "a", "lane": "l", "replace": true})));
    script.fill("flood", 500);
    script.wait("1m");
    assert_eq!(script.queue.len(), 64);
}

#[test]
fn an_ordered_lane_keeps_its_order_over_many_kinds() {
    let mut script = Script::new();
    script.limit("l", json!({"ordered": true}));
    let job = |number: u32| json!({"url": number.to_string(), "lane": "l", "worker": format!("k{}", number * 7 % 40)});
    (0..200).for_each(|number| script.submit(job(number)));
    for number in 0..200 {
        let run = script.begin("worker").unwrap();
        assert_eq!(run.job["url"], number.to_string());
        script.report(&run, json!({"op": "done"}));
        if number % 50 == 9 {
            assert_eq!(script.rules.check(), Ok(()));
            script.fail_over();
        }
    }
}
