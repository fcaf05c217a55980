//! Workers that ask for jobs.

use serde_json::{Value, json};

use super::{Run, Script, job, reply_queue};
use crate::{
    coordinator::{
        rules::{Input, Settings},
        store::Asker,
    },
    protocol::Key,
};

const QUEUE: &str = "warrener.work.default";

fn take(count: u32) -> Value {
    json!({"op": "take", "worker": "default", "count": count, "wait": 30})
}

fn urls(runs: &[Run]) -> Vec<&str> {
    runs.iter().map(|run| run.job["url"].as_str().unwrap()).collect()
}

/// With takers that the leader knows of, so that nothing is published.
fn taken_from() -> Script {
    let mut script = Script::new();
    assert!(script.take("w", 1).is_empty());
    script
}

#[test]
fn a_waiting_take_gets_the_next_job_and_no_queue_does() {
    let mut script = Script::new();
    let id = script.send("w", take(5));
    script.submit(job("a"));
    assert_eq!((urls(&script.runs(&id)), script.queue.len()), (vec!["a"], 0));
    assert_eq!(script.state("a"), "running");
}

#[test]
fn a_take_times_out_or_is_withdrawn() {
    let mut script = Script::new();
    let [patient, withdrawn] = ["a", "b"].map(|caller| script.send(caller, take(1)));
    script.expect("ok", "b", take(0));
    assert_eq!(script.answer(&withdrawn)["status"], "timeout");
    script.wait("29s");
    assert!(script.answer(&patient).is_null());
    script.wait("1s");
    assert_eq!(script.answer(&patient)["status"], "timeout");
    assert!(script.journal.takes.is_empty());
}

#[test]
fn a_caller_that_is_not_bound_gets_nothing() {
    let mut script = Script::new();
    script.submit(job("a"));
    script.unbound.insert(reply_queue("stranger"));
    assert_eq!(script.expect("error", "stranger", take(1))["code"], "not_bound");
    assert_eq!(script.work_off().len(), 1);
}

#[test]
fn priority_and_turns_are_exact_at_the_moment_of_the_take() {
    let mut script = Script::new();
    script.fill("", 500);
    script.fill("big", 500);
    assert_eq!(script.take("w", 2).len(), 2);
    script.submit(json!({"url": "urgent", "priority": 9}));
    script.submit(json!({"url": "small", "lane": "small"}));
    let runs = script.take("w", 3);
    assert!(["urgent", "small"].iter().all(|url| urls(&runs).contains(url)), "{:?}", urls(&runs));
}

#[test]
fn a_lanes_limits_hold_and_its_slot_is_refilled_at_once() {
    let mut script = taken_from();
    script.limit("l", json!({"concurrency": 2}));
    script.fill("l", 5);
    let runs = script.take("w", 9);
    assert_eq!(urls(&runs), ["l:0", "l:1"]);
    let id = script.send("w", take(9));
    script.report(&runs[1], json!({"op": "done"}));
    assert_eq!(urls(&script.runs(&id)), ["l:2"]);
}

#[test]
fn a_rate_is_not_saved_up_while_no_worker_is_free() {
    let mut script = taken_from();
    script.limit("l", json!({"rate": 2}));
    script.fill("l", 9);
    script.wait("10s");
    assert_eq!(script.take("w", 9).len(), 1);
    let id = script.send("w", take(9));
    script.wait("450ms");
    assert!(script.answer(&id).is_null());
    script.wait("100ms");
    assert_eq!(script.runs(&id).len(), 1);
}

#[test]
fn kinds_take_turns_in_a_limited_lane() {
    let mut script = Script::new();
    script.limit("l", json!({"concurrency": 1}));
    script.call("ok", json!({"op": "pause", "lane": "l"}));
    let kinds = ["a", "b", "c"];
    let ask = |script: &mut Script, kind| {
        script.send(kind, json!({"op": "take", "worker": kind, "wait": 30}))
    };
    let mut takes = kinds.map(|kind| ask(&mut script, kind));
    for (kind, number) in kinds.iter().flat_map(|kind| (0..9).map(move |number| (kind, number))) {
        script.submit(json!({"url": number.to_string(), "worker": kind, "lane": "l"}));
    }
    script.call("ok", json!({"op": "resume", "lane": "l"}));
    let mut order = String::new();
    for _ in 0..9 {
        let at = takes.iter().position(|id| !script.runs(id).is_empty()).unwrap();
        let run = script.runs(&takes[at]).remove(0);
        order += kinds[at];
        takes[at] = ask(&mut script, kinds[at]);
        script.report(&run, json!({"op": "done"}));
    }
    assert_eq!(order, "abcabcabc");
}

#[test]
fn a_dead_takers_jobs_go_to_another_and_only_those_with_a_slot_are_blamed() {
    let mut script = taken_from();
    script.fill("", 3);
    let id =
        script.send("doomed", json!({"op": "take", "worker": "default", "count": 3, "early": 2}));
    let early = Vec::from_iter(script.runs(&id).iter().map(|run| run.answer["early"] == true));
    assert_eq!(early, [false, true, true]);
    script.kill("doomed");
    let mut again = Vec::from_iter(
        script
            .take("w", 3)
            .iter()
            .map(|run| (run.job["url"].to_string(), run.answer["crashes"].as_u64())),
    );
    again.sort();
    assert_eq!(Vec::from_iter(again.into_iter().map(|it| it.1)), [Some(1), Some(0), Some(0)]);
}

#[test]
fn a_limited_job_is_never_taken_early() {
    let mut script = taken_from();
    script.limit("l", json!({"concurrency": 9}));
    script.fill("l", 3);
    let id = script.send("w", json!({"op": "take", "worker": "default", "count": 3, "early": 2}));
    assert_eq!(script.runs(&id).len(), 1);
}

#[test]
fn a_returned_answer_costs_its_jobs_nothing() {
    let mut script = taken_from();
    script.fill("l", 3);
    let lost = script.take("unbound", 2);
    let claim = |run: &Run| {
        let key: Key = serde_json::from_value(run.answer["key"].clone()).unwrap();
        (key, run.answer["token"].as_u64().unwrap())
    };
    let (reply_to, correlation_id) = (Some(reply_queue("unbound")), Some("lost".into()));
    let (asker, runs) =
        (Asker { reply_to, correlation_id, ..Asker::default() }, lost.iter().map(claim).collect());
    script.rules.apply(Input::Returned { asker, queue: QUEUE.into(), runs }, script.now);
    let runs = script.take("w", 3);
    assert_eq!(script.answer("lost")["code"], "not_bound");
    assert_eq!(urls(&runs), ["l:0", "l:1", "l:2"]);
    assert!(runs.iter().all(|run| run.answer["attempt"] == 1 && run.answer["crashes"] == 0));
}

#[test]
fn a_take_and_its_runs_outlive_the_leader() {
    let mut script = Script::new();
    let id = script.send("w", take(1));
    script.fail_over();
    script.submit(job("a"));
    assert_eq!(urls(&script.runs(&id)), ["a"]);
    // The answer may have gone with the old leader.
    script.fail_over();
    assert_eq!(script.answer("repeat")["runs"], script.answer(&id)["runs"]);
}

#[test]
fn a_resent_take_gets_the_same_runs() {
    let mut script = taken_from();
    script.fill("", 4);
    let id = script.send("w", take(2));
    let first = script.answer(&id);
    script.answers.clear();
    script.calls -= 1;
    assert_eq!((script.send("w", take(2)), script.answer(&id)), (id, first));
    assert_eq!(script.states()["running"], 2);
}

#[test]
fn what_is_in_the_queue_is_read_back_and_runs_once() {
    let mut script = Script::new();
    script.fill("l", 2);
    let published = script.queue.clone();
    script.queue.extend(published);
    script.queue.extend([job("own"), json!({"url": 5})]);
    let mut taken = Vec::new();
    for _ in 0..3 {
        taken.extend(script.take("w", 9));
        script.wait("1s");
    }
    let mut urls = urls(&taken);
    urls.sort_unstable();
    assert_eq!((urls, &script.rejected), (vec!["l:0", "l:1", "own"], &vec![json!({"url": 5})]));
    assert!(script.queue.is_empty() && script.reader.unwrap().unacked.is_empty());
}

#[test]
fn a_backlog_that_overflows_comes_back_only_as_it_is_taken() {
    let max_stored_bytes = 100_000;
    let settings = Settings { max_stored_bytes, ..Settings::default() };
    let mut script = Script::with(settings, "2030-01-01T00:00:00Z");
    assert!(script.take("w", 1).is_empty());
    let large = |number: u32| json!({"url": number.to_string(), "payload": "x".repeat(2_000), "fresh_for": 0});
    (0..300).for_each(|number| script.submit(large(number)));
    let mut done = 0;
    for _ in 0..300 {
        for run in script.take("w", 4) {
            assert!(script.rules.store().bytes() < max_stored_bytes);
            script.report(&run, json!({"op": "done"}));
            done += 1;
        }
    }
    assert_eq!(done, 300);
}

#[test]
fn a_queue_is_fed_again_when_it_has_consumers_or_its_takers_have_gone() {
    for consumers in [0, 1] {
        let mut script = taken_from();
        script.fill("l", 1);
        script.wait("5s");
        assert!(script.queue.is_empty());
        script.consumers = consumers;
        script.wait(if consumers == 0 { "1m" } else { "1s" });
        assert_eq!(script.work_off().len(), 1);
    }
}

#[test]
fn a_frozen_taker_spends_no_attempt_of_a_job_that_it_never_began() {
    for (is_frozen, attempt) in [(true, 1), (false, 2)] {
        let mut script = taken_from();
        script.submit(json!({"url": "a", "run_for": 1, "backoff": 0.1}));
        let run = script.take("slow", 1).remove(0);
        script.wait("10s");
        assert_eq!(script.notices[0]["reason"], "run_for");
        if is_frozen {
            script.kill("slow");
        } else {
            script.report(&run, json!({"op": "release"}));
        }
        script.wait("1s");
        assert_eq!(script.take("w", 1)[0].answer["attempt"], attempt);
    }
}

#[test]
fn the_status_names_a_kind_whose_jobs_nobody_takes() {
    let mut script = Script::new();
    script.submit(json!({"url": "a", "worker": "mial"}));
    script.wait("2m");
    assert_eq!(json!(script.rules.overview().unserved).to_string().matches("mial").count(), 1);
}

#[test]
fn a_kinds_last_job_leaves_its_slot_to_another_kind() {
    for limits in [json!({"concurrency": 1}), json!({"ordered": true})] {
        let mut script = taken_from();
        script.limit("l", limits);
        script.fill("l", 1);
        let run = script.take("w", 1).remove(0);
        script.submit(json!({"url": "a", "lane": "l", "worker": "other"}));
        assert!(script.queue.is_empty());
        script.report(&run, json!({"op": "done"}));
        assert_eq!(script.work_off().len(), 1);
    }
}

#[test]
fn lanes_share_a_take_that_has_waited_for_all_of_them_to_resume() {
    let mut script = taken_from();
    script.call("ok", json!({"op": "pause", "lane": "*"}));
    let lanes = ["a", "b", "c", "d", "e"];
    lanes.iter().for_each(|lane| drop(script.fill(lane, 100)));
    let id = script.send("w", take(100));
    script.call("ok", json!({"op": "resume", "lane": "*"}));
    script.wait("1s");
    let runs = script.runs(&id);
    let shares = lanes.map(|lane| runs.iter().filter(|run| run.job["lane"] == lane).count());
    assert!(shares.iter().all(|share| (19..=21).contains(share)), "{shares:?}");
}
