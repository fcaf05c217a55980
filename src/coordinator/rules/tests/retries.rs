//! When a job that has failed is tried again, and what its death keeps out.

use serde_json::json;

use super::{Script, job};
use crate::protocol::Span;

#[test]
fn a_retry_does_not_wait_for_its_lanes_backlog() {
    let mut script = Script::new();
    script.limit("l", json!({"concurrency": 1}));
    script.submit(json!({"url": "flaky", "lane": "l", "backoff": 1}));
    script.fill("l", 100);
    let first = script.take("w", 1).remove(0);
    script.report(&first, json!({"op": "fail", "error": "no"}));
    script.wait("2s");
    let next = [(); 2].map(|()| {
        let run = script.take("w", 1).remove(0);
        script.report(&run, json!({"op": "done"}));
        run.job["url"].clone()
    });
    assert!(next.contains(&json!("flaky")), "{next:?}");
}

#[test]
fn retries_leave_every_other_turn_to_new_jobs() {
    let mut script = Script::new();
    script.limit("l", json!({"concurrency": 100}));
    script.fill("l", 8);
    for run in script.take("w", 4) {
        script.report(&run, json!({"op": "fail", "error": "no"}));
    }
    script.wait("2s");
    let attempts =
        Vec::from_iter(script.take("w", 8).iter().map(|run| run.answer["attempt"].as_u64()));
    assert!(
        attempts.len() == 8 && attempts.windows(2).all(|pair| pair[0] != pair[1]),
        "{attempts:?}"
    );
}

#[test]
fn a_retry_that_is_due_runs_though_it_waits_past_its_retry_for() {
    let mut script = Script::new();
    script.limit("l", json!({"concurrency": 1}));
    script.submit(json!({"url": "flaky", "lane": "l", "backoff": 1, "retry_for": 5}));
    script.fill("l", 1);
    let first = script.take("w", 1).remove(0);
    script.report(&first, json!({"op": "fail", "error": "no"}));
    let slow = script.take("w", 1).remove(0);
    script.wait("1m");
    script.report(&slow, json!({"op": "done"}));
    let retry = script.take("w", 1).remove(0);
    assert_eq!(script.report(&retry, json!({"op": "fail", "error": "no"}))["state"], "dead");
}

#[test]
fn retry_for_counts_from_the_first_failure_and_not_from_a_release() {
    let mut script = Script::new();
    script.submit(json!({"url": "a", "retry_for": 5}));
    let given_back = script.take("w", 1).remove(0);
    script.report(&given_back, json!({"op": "release"}));
    script.wait("20s");
    let first = script.take("w", 1).remove(0);
    assert_eq!(script.report(&first, json!({"op": "fail", "error": "no"}))["state"], "held");
}

#[test]
fn a_dead_job_keeps_out_its_twins_only_for_its_fresh_for() {
    let mut script = Script::new();
    script.submit(json!({"url": "a", "fresh_for": 10}));
    let run = script.take("w", 1).remove(0);
    script.report(&run, json!({"op": "fail", "error": "no", "permanent": true}));
    assert_eq!(script.call("duplicate", json!({"op": "submit", "job": job("a")}))["state"], "dead");
    script.wait("11s");
    assert_eq!(script.state("a"), "dead");
    script.submit(job("a"));
    assert_eq!(script.take("w", 1)[0].answer["attempt"], 1);
}

#[test]
fn a_worker_gives_the_attempts_of_a_job_that_gives_none() {
    for (job, state) in [(job("a"), "dead"), (json!({"url": "a", "attempts": 2}), "held")] {
        let mut script = Script::new();
        script.submit(job);
        let run = script.take("w", 1).remove(0);
        let fail = json!({"op": "fail", "error": "no", "default_attempts": 1});
        assert_eq!(script.report(&run, fail)["state"], state);
    }
}

#[test]
fn a_worker_can_pause_its_own_kind_in_a_lane_until_a_resume() {
    let mut script = Script::new();
    script.submit(json!({"url": "hook", "lane": "l"}));
    let run = script.take("w", 1).remove(0);
    script.report(&run, json!({"op": "throttled", "pause": "410 Gone", "kind_only": true}));
    script.fail_over();
    script.submit(json!({"url": "page", "lane": "l", "worker": "crawler"}));
    assert_eq!(script.work_off()[0]["url"], "page");
    assert!(script.take("w", 1).is_empty());
    script.call("ok", json!({"op": "resume", "lane": "l"}));
    assert_eq!(script.take("w", 1)[0].answer["attempt"], 1);
}

#[test]
fn a_resume_says_when_it_has_freed_nothing() {
    let mut script = Script::new();
    script.fill("l", 1);
    script.call("ok", json!({"op": "pause", "lane": "*"}));
    let answer = script.call("ok", json!({"op": "resume", "lane": "l"}));
    assert!(answer["message"].as_str().unwrap().contains('*'), "{answer}");
    assert!(script.call("ok", json!({"op": "resume", "lane": "*"}))["message"].is_null());
}

#[test]
fn an_ordered_lane_says_which_job_holds_it_up() {
    let mut script = Script::new();
    script.limit("l", json!({"ordered": true}));
    script.submit(json!({"url": "first", "lane": "l", "backoff": "1h"}));
    script.submit(json!({"url": "second", "lane": "l"}));
    let run = script.take("w", 2).remove(0);
    script.report(&run, json!({"op": "fail", "error": "no"}));
    let second = script.call("ok", json!({"op": "inspect", "job": job("second")}));
    assert_eq!(second["behind"]["url"], "first", "{second}");
}

#[test]
fn a_long_pause_uses_up_no_retry_for() {
    let mut script = Script::new();
    script.fill("l", 1);
    let first = script.take("w", 1).remove(0);
    script.call("ok", json!({"op": "pause", "lane": "l"}));
    script.report(&first, json!({"op": "fail", "error": "no"}));
    script.now = script.now + Span::seconds(2);
    script.commit();
    script.now = script.now + Span::hours(48);
    script.call("ok", json!({"op": "resume", "lane": "l"}));
    let second = script.take("w", 1).remove(0);
    assert_eq!(script.report(&second, json!({"op": "fail", "error": "no"}))["state"], "held");
}

#[test]
fn resuming_a_kind_ends_its_own_pauses_and_resuming_a_lane_names_a_paused_kind() {
    let mut script = Script::new();
    script.fill("l", 1);
    let run = script.take("w", 1).remove(0);
    script.call("ok", json!({"op": "pause", "worker": "default"}));
    script.report(&run, json!({"op": "release"}));
    let answer = script.call("ok", json!({"op": "resume", "lane": "l"}));
    assert!(answer["message"].as_str().unwrap().contains("`default`"), "{answer}");

    for _ in 0..2 {
        script.call("ok", json!({"op": "resume", "worker": "default"}));
        let run = script.take("w", 1).remove(0);
        script.report(&run, json!({"op": "throttled", "pause": "410 Gone", "kind_only": true}));
    }
}
