use serde_json::{Value, json};
use wildmatch::WildMatch;

use super::{Script, job};
use crate::{
    coordinator::rules::{Envelope, Input, Rules, Settings},
    protocol::{Span, Time},
};

#[test]
fn backoff_doubles_within_a_quarter_up_to_an_hour_and_then_the_job_is_dead() {
    let mut script = Script::new();
    script.submit(json!({"url": "a", "attempts": 5, "backoff": "10m"}));
    for (attempt, minutes) in (1..).zip([10.0, 20.0, 40.0, 60.0]) {
        let run = script.begin("worker").unwrap();
        assert_eq!(run.answer["attempt"], attempt);
        let answer = script.report(&run, json!({"op": "fail", "error": "no"}));
        let backoff = answer["until"].as_str().unwrap().parse::<Time>().unwrap() - script.now;
        assert!((0.75..=1.25).contains(&(backoff.0 as f64 / 60e3 / minutes)), "{backoff}");
        script.wait(&backoff.to_string());
    }
    let run = script.begin("worker").unwrap();
    assert_eq!(script.report(&run, json!({"op": "fail", "error": "no"}))["state"], "dead");
    script.wait("14d 1s");
    assert_eq!(script.state("a"), "absent");
}

#[test]
fn a_job_whose_workers_keep_dying_spends_no_attempt_and_is_dead_at_the_fifth() {
    let mut script = Script::new();
    script.submit(job("poison"));
    for crashes in 0..5 {
        let worker = format!("worker{crashes}");
        let run = script.begin(&worker).unwrap();
        assert_eq!([&run.answer["attempt"], &run.answer["crashes"]], [1, crashes]);
        script.kill(&worker);
        script.wait("5s");
    }
    assert_eq!(script.state("poison"), "dead");
    assert_eq!(script.events.iter().filter(|event| event["event"] == "caller.died").count(), 5);
}

#[test]
fn an_overrun_is_revoked_and_the_next_run_waits_for_it_to_stop() {
    let mut script = Script::new();
    script.submit(json!({"url": "a", "run_for": 2, "backoff": 0}));
    let hung = script.begin("hung").unwrap();
    script.wait("6.9s");
    assert_eq!(script.notices[0]["reason"], "run_for");
    assert!(script.begin("worker").is_none());

    script.wait("0.1s");
    let next = script.begin("worker").unwrap();
    assert_eq!(next.answer["attempt"], 2);
    assert_eq!(script.report(&hung, json!({"op": "done"}))["status"], "stale");
    assert_eq!(script.report(&next, json!({"op": "done"}))["status"], "ok");
}

#[test]
fn a_cancelled_ticket_stays_retired_when_its_work_is_accepted_again() {
    let mut script = Script::new();
    script.submit(json!({"url": "a", "payload": "old"}));
    script.call("ok", json!({"op": "cancel", "job": job("a")}));
    script.wait("23h");
    script.submit(json!({"url": "a", "payload": "new"}));
    assert_eq!(script.begin("worker").unwrap().job["payload"], "new");
}

#[test]
fn a_queued_job_outlasts_queued_for_only_while_its_queue_may_hold_it() {
    let mut script = Script::new();
    script.submit(job("a"));
    script.wait("24h 1m");
    assert_eq!(script.state("a"), "queued");
    script.queue.clear();
    script.wait("10s");
    assert_eq!(script.state("a"), "absent");
}

#[test]
fn submits_during_a_run_cause_one_more_run_with_the_newest_payload() {
    let mut script = Script::new();
    let version = |version: u32| json!({"url": "a", "run_again": true, "payload": version});
    script.submit(version(1));
    script.call("duplicate", json!({"op": "submit", "job": version(2)}));
    let run = script.begin("worker").unwrap();
    script.submit(version(3));
    script.submit(version(4));
    script.fail_over();

    script.report(&run, json!({"op": "done"}));
    let runs = script.work_off();
    assert_eq!(runs.iter().map(|job| &job["payload"]).collect::<Vec<_>>(), [4]);
    assert_eq!(script.state("a"), "done");
}

#[test]
fn a_refused_duplicate_writes_no_row() {
    let mut script = Script::new();
    script.submit(job("a"));
    script.changes.clear();
    script.call("duplicate", json!({"op": "submit", "job": job("a")}));
    assert_eq!(script.changes, []);
}

#[test]
fn timers_ring_in_a_turn_that_calls_have_filled() {
    let mut script = Script::new();
    script.submit(json!({"url": "delayed", "delay": 1}));
    script.now = script.now + Span::seconds(1);
    let submit = |url: u32| json!({"op": "submit", "job": {"url": url.to_string(), "payload": "x".repeat(250_000)}});
    let body = json!((0..10).map(submit).collect::<Vec<_>>()).to_string();
    script.rules.apply(Input::Calls(Envelope::default(), Some(body.as_bytes())), script.now);
    assert!(script.rules.is_transaction_full());
    assert_eq!(script.rules.end_transaction(script.now).effects.len(), 11);
}

#[test]
fn an_overdue_job_is_lost_once_a_later_one_starts_but_not_when_that_may_be_an_old_copy() {
    let mut script = Script::new();
    ["released", "overdue", "filler"].into_iter().for_each(|url| script.submit(job(url)));
    script.wait("24h 1m");
    let run = script.begin("worker").unwrap();
    script.report(&run, json!({"op": "release"}));
    script.queue.rotate_right(1);
    assert_eq!(script.begin("worker").unwrap().job["url"], "released");
    script.wait("1m");
    assert_eq!(script.state("overdue"), "queued");

    script.submit(job("later"));
    script.queue.rotate_right(1);
    script.begin("worker").unwrap();
    script.wait("10s");
    assert_eq!(script.state("overdue"), "absent");
}

#[test]
fn a_cancelled_job_never_runs_however_late_its_worker_comes() {
    let mut script = Script::new();
    script.submit(job("a"));
    script.call("ok", json!({"op": "cancel", "job": job("a")}));
    script.wait("25h");
    assert!(script.begin("worker").is_none());
    script.wait("1m");
    assert_eq!(script.journal.bytes(), 0);
}

#[test]
fn a_jobs_own_retry_for_ends_its_wait_unless_its_lane_is_paused_until_resume() {
    for (own, pause, state) in [(true, "1h", "dead"), (true, "", "held"), (false, "48h", "held")] {
        let mut script = Script::new();
        script.submit(json!({"url": "a", "lane": "l", "retry_for": own.then_some(20)}));
        let run = script.begin("worker").unwrap();
        script.report(&run, json!({"op": "fail", "error": "no"}));
        script.call(
            "ok",
            json!({"op": "pause", "lane": "l", "for": Some(pause).filter(|it| !it.is_empty())}),
        );
        script.wait("19s");
        assert_eq!(script.state("a"), "held");
        script.wait(if own { "2s" } else { "30h" });
        assert_eq!(script.state("a"), state);
        script.call("ok", json!({"op": "resume", "lane": "l"}));
        assert_eq!(script.work_off().len(), usize::from(state == "held"));
    }
}

#[test]
fn a_done_that_waited_in_the_inbox_through_a_takeover_counts() {
    let mut script = Script::new();
    script.submit(json!({"url": "a", "run_for": 2}));
    let run = script.begin("worker").unwrap();
    let settings = Settings::default();
    script.rules = Rules::take_over(settings, script.journal.clone(), 2, script.now);
    script.now = script.now + Span::seconds(30);
    assert!(script.rules.end_transaction(script.now).changes.is_empty());
    assert_eq!(script.report(&run, json!({"op": "done"}))["status"], "ok");
}

#[test]
fn replace_debounces_within_max_delay_and_keeps_the_older_jobs_place() {
    let mut script = Script::new();
    for version in 0..6 {
        assert!(script.queue.is_empty());
        script.submit(
            json!({"url": "a", "replace": true, "delay": 2, "max_delay": 6, "payload": version}),
        );
        script.wait("1s");
    }
    assert_eq!(script.work_off().iter().map(|job| &job["payload"]).collect::<Vec<_>>(), [5]);

    script.fill("l", 100);
    for url in ["l:0", "l:70"] {
        script.submit(json!({"url": url, "lane": "l", "replace": true, "payload": "new"}));
    }
    let ran = script.work_off();
    let new = (0..).zip(&ran).filter(|(_, job)| job["payload"] == "new").map(|(at, _)| at);
    assert_eq!((ran.len(), new.collect::<Vec<_>>()), (100, vec![63, 70]));
}

#[test]
fn a_self_published_job_that_is_back_in_its_queue_runs_before_the_one_that_replaces_it() {
    let settings = Settings { allowed_queues: vec![WildMatch::new("own")], ..Settings::default() };
    let mut script = Script::with(settings, "2030-01-01T00:00:00Z");
    let old = json!({"url": "a", "queue": "own", "payload": "old"});
    let granted = script.call("granted", json!({"op": "request", "job": old}));
    script.call("ok", json!({"op": "queued", "job": old, "token": granted["token"]}));
    script.queue.push_back(old);
    let run = script.begin("worker").unwrap();
    script.report(&run, json!({"op": "release"}));
    script.wait("5s");
    script.submit(json!({"url": "a", "replace": true, "payload": "new"}));
    let ran = script.work_off();
    assert_eq!(Vec::from_iter(ran.iter().map(|job| &job["payload"])), ["old", "new"]);
}

#[test]
fn a_copy_that_has_expired_does_not_end_the_other_job_that_is_only_in_its_queue() {
    let allowed_queues = vec![WildMatch::new("own")];
    let settings = Settings { allowed_queues, fairness: false, ..Settings::default() };
    let mut script = Script::with(settings, "2030-01-01T00:00:00Z");
    script.consumers = 1;
    script.submit(json!({"url": "a"}));
    script.wait("1s");
    let late = json!({"url": "a", "queue": "own", "expires_at": "2020-01-01T00:00:00Z"});
    assert_eq!(script.call("skip", json!({"op": "start", "job": late}))["state"], "queued");
    assert_eq!(script.work_off().len(), 1);
}

#[test]
fn inspect_tells_a_copy_of_a_job_that_was_replaced_or_has_ended() {
    let mut script = Script::unfair();
    let is_stale = |script: &mut Script, copy: &Value| {
        script.call("ok", json!({"op": "inspect", "job": copy}))["stale"] == true
    };
    script.submit(json!({"url": "a"}));
    let old = script.queue.pop_front().unwrap();
    assert!(!is_stale(&mut script, &old));
    script.submit(json!({"url": "a", "replace": true}));
    let new = script.queue[0].clone();
    assert!(is_stale(&mut script, &old) && !is_stale(&mut script, &new));
    script.work_off();
    assert!(is_stale(&mut script, &new) && !is_stale(&mut script, &json!({"url": "a"})));
}

#[test]
fn a_copy_that_has_expired_does_not_end_the_other_job_that_its_work_keeps() {
    let late = json!({"url": "a", "lane": "l", "queue": "own"});
    let mut expires_later = late.clone();
    expires_later["expires_in"] = 3_600.into();
    for late in [late, expires_later] {
        let settings =
            Settings { allowed_queues: vec![WildMatch::new("own")], ..Settings::default() };
        let mut script = Script::with(settings, "2030-01-01T00:00:00Z");
        script.limit("l", json!({"concurrency": 1}));
        script.submit(json!({"url": "first", "lane": "l"}));
        let first = script.begin("worker").unwrap();
        script.submit(json!({"url": "a", "expires_in": 1}));
        let expiring = script.queue.pop_front().unwrap();
        script.call("held", json!({"op": "start", "job": late}));
        script.wait("2s");
        script.report(&first, json!({"op": "done"}));
        script.call("skip", json!({"op": "start", "job": expiring}));
        assert_eq!(script.state("a"), "queued");
        assert_eq!(script.work_off(), [late]);
    }
}

#[test]
fn backoff_stops_doubling_at_max_backoff_and_the_last_twenty_attempts_are_kept() {
    let mut script = Script::new();
    script.submit(json!({"url": "a", "attempts": 99, "max_backoff": 4}));
    for attempt in 0..25 {
        let run = script.begin("worker").unwrap();
        script.wait("1s");
        script.report(&run, json!({"op": "fail", "error": attempt.to_string()}));
        script.wait("5s");
    }
    script.work_off();
    let attempts = script.call("ok", json!({"op": "inspect", "job": job("a")}))["attempts"].take();
    assert_eq!(attempts.as_array().unwrap().len(), 20);
    assert_eq!([&attempts[0]["error"], &attempts[0]["caller"]], ["6", "warrener.reply.worker"]);
    assert!(
        attempts[0]["took"].as_f64() == Some(1.0) && attempts[19]["error"].is_null(),
        "{attempts}"
    );
}

#[test]
fn a_result_outlasts_its_freshness_by_a_minute_unless_the_work_begins_again() {
    let mut script = Script::new();
    let [a, b] = ["a", "b"].map(|url| json!({"url": url, "fresh_for": 0}));
    for job in [&a, &b] {
        script.call("ok", json!({"op": "done", "job": job, "result": 42}));
    }
    script.wait("59s");
    script.fail_over();
    assert_eq!(script.state("a"), "absent");
    assert_eq!(script.call("done", json!({"op": "result", "job": a}))["result"], 42);
    script.call("ok", json!({"op": "forget", "job": b}));
    script.call("absent", json!({"op": "result", "job": b}));
    script.wait("4s");
    assert_eq!(script.journal.bytes(), 0);
}

#[test]
fn a_dropped_result_is_marked_for_every_reader() {
    for report in [
        json!({"op": "done", "result": "x".repeat(70_000)}),
        json!({"op": "done", "result_dropped": true}),
    ] {
        let mut script = Script::new();
        script.call("accepted", json!({"op": "chain", "id": "c", "jobs": [job("a"), job("b")]}));
        let run = script.begin("worker").unwrap();
        assert_eq!(script.report(&run, report)["result_dropped"], true);
        assert_eq!(
            script.call("done", json!({"op": "result", "job": job("a")}))["result_dropped"],
            true
        );
        assert_eq!(
            script.call("ok", json!({"op": "members", "id": "c"}))["items"][0]["result_dropped"],
            true
        );
        let next = script.begin("worker").unwrap().job;
        assert!(next["previous_dropped"] == true && next.get("previous").is_none(), "{next}");
    }
}

#[test]
fn a_job_without_a_ticket_has_one_acceptance_for_its_retries_and_another_when_done_afresh() {
    let mut script = Script::new();
    let own = json!({"url": "a", "queue": "warrener.work.default", "fresh_for": 0, "backoff": 0});
    let acceptances = ["fail", "done", "done"].map(|op| {
        script.queue = [own.clone()].into();
        let run = script.begin("worker").unwrap();
        let report = if op == "fail" { json!({"op": op, "error": ""}) } else { json!({"op": op}) };
        script.report(&run, report);
        run.answer["acceptance"].as_u64().unwrap()
    });
    assert!(acceptances[0] == acceptances[1] && acceptances[1] < acceptances[2]);
}
