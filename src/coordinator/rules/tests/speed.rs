//! Early claims, reports by key, compact calls, and what a lost fast inbox means for deadlines.

use serde_json::{Value, json};

use super::{Script, job};
use crate::coordinator::rules::Input;

impl Script {
    /// Asks for the next job in the queue, and leaves it there.
    fn start_early(&mut self, status: &str, worker: &str) -> Value {
        let call = json!({"op": "start", "job": self.queue[0], "early": true});
        self.expect(status, worker, call)
    }

    fn letters(&mut self, op: &str, shared: Value, urls: &[&str]) -> Value {
        self.call("ok", json!({"op": op, "shared": shared, "urls": urls}))["each"].take()
    }
}

#[test]
fn a_death_with_an_early_claim_is_free_once_even_across_a_failover() {
    let mut script = Script::new();
    script.submit(job("a"));
    script.start_early("run", "first");
    script.fail_over();
    script.kill("first");
    script.start_early("later", "second");
    assert_eq!(script.begin("second").unwrap().answer["crashes"], 0);
    script.kill("second");
    script.wait("2s");
    assert_eq!(script.begin("third").unwrap().answer["crashes"], 1);
}

#[test]
fn a_job_with_a_limit_or_a_run_for_is_not_claimed_early() {
    for limit in [json!({"rate": 1000}), json!({"concurrency": 9}), json!({"ordered": true})] {
        let mut script = Script::new();
        script.limit("a", limit);
        script.fill("a", 1);
        script.start_early("later", "worker");
        assert!(script.begin("worker").is_some());
    }
    let mut script = Script::new();
    script.submit(json!({"url": "a", "run_for": 9}));
    script.start_early("later", "worker");
}

#[test]
fn whatever_holds_a_lane_back_recalls_its_early_claims_once_and_no_others() {
    let calls = [
        (json!({"op": "pause", "lane": "a"}), 1),
        (json!({"op": "pause", "lane": "*"}), 1),
        (json!({"op": "pause", "worker": "default"}), 1),
        (json!({"op": "limit", "lane": "a", "rate": 5}), 1),
        (json!({"op": "limit", "lane": "a", "weight": 5}), 0),
        (json!({"op": "pause", "lane": "b"}), 0),
    ];
    for (call, recalls) in calls {
        let mut script = Script::new();
        script.fill("a", 2);
        script.begin("worker").unwrap();
        let early = script.start_early("run", "worker");
        script.call("ok", call.clone());
        script.call("ok", call);
        let notice = json!({"event": "recalled", "key": early["key"], "token": early["token"]});
        assert_eq!(script.notices, vec![notice; recalls]);
        // It may have begun, so its claim stands.
        script.call("ok", json!({"op": "done", "key": early["key"], "token": early["token"]}));
    }
}

#[test]
fn a_report_by_key_does_what_one_with_the_job_does() {
    let reports = [
        (json!({"op": "done", "result": 7}), "done"),
        (json!({"op": "fail", "error": "no", "permanent": true}), "dead"),
        (json!({"op": "throttled"}), "held"),
    ];
    for (mut report, state) in reports {
        let mut script = Script::new();
        script.submit(json!({"url": "a", "fresh_for": 9}));
        let run = script.begin("worker").unwrap().answer;
        (report["key"], report["token"]) = (run["key"].clone(), run["token"].clone());
        script.call("ok", report.clone());
        assert_eq!(script.state("a"), state);
        script.call("ok", json!({"op": "forget", "job": job("a")}));
        script.submit(job("a"));
        script.call("stale", report.clone());
        report["job"] = job("a");
        script.call("error", report);
    }
}

#[test]
fn done_by_key_needs_a_token_and_is_stale_after_a_cancel() {
    let mut script = Script::new();
    script.submit(job("a"));
    let run = script.begin("worker").unwrap().answer;
    script.call("error", json!({"op": "done", "key": run["key"]}));
    script.call("ok", json!({"op": "cancel", "job": job("a")}));
    script.call("stale", json!({"op": "done", "key": run["key"], "token": run["token"]}));
}

#[test]
fn a_list_of_urls_gets_a_letter_for_each() {
    let mut script = Script::new();
    assert_eq!(script.letters("done_urls", json!({}), &["done", ""])["letters"], "oe");
    script.call("granted", json!({"op": "request", "job": job("requested")}));
    let each = script.letters(
        "submit_urls",
        json!({"payload": 7}),
        &["a \"b\"", "done", "", "requested", "a \"b\""],
    );
    assert_eq!(each["letters"], "ade?q");
    assert_eq!(each["errors"][0]["code"], "bad_request");
    let alone = script.call("duplicate", json!({"op": "submit", "job": job("done")}));
    assert_eq!((&each["keys"][1], &each["keys"][2]), (&alone["key"], &each["keys"][0]));
    assert_eq!(each["fresh_until"], json!([script.now.0 + 86_400_000]));
    let run = script.begin("worker").unwrap();
    assert_eq!((&run.job["url"], &run.job["payload"]), (&json!("a \"b\""), &json!(7)));
    assert_eq!(
        script.letters("submit_urls", json!({"run_again": true}), &["a \"b\""])["letters"],
        "R"
    );
    assert_eq!(script.letters("submit_urls", json!({}), &[])["letters"], "");
}

#[test]
fn a_list_is_refused_whole_if_it_is_too_large_or_what_its_jobs_share_is_bad() {
    let (mut script, payload) = (Script::new(), "x".repeat(100_000));
    let lists = [
        (json!({}), 10_001),
        (json!({"payload": payload}), 50),
        (json!({"attempts": 0}), 1),
        (json!({"url": "a"}), 1),
        (json!(7), 1),
    ];
    for (shared, count) in lists {
        script.call(
            "error",
            json!({"op": "submit_urls", "shared": shared, "urls": vec!["a"; count]}),
        );
    }
    assert_eq!(script.changes, []);
}

#[test]
fn a_claim_from_before_a_fast_inbox_was_lost_gets_time_for_its_report_to_be_resent() {
    let mut script = Script::new();
    ["a", "b"].into_iter().for_each(|url| script.submit(json!({"url": url, "run_for": 1})));
    let (reported, _silent) = (script.begin("worker").unwrap(), script.begin("worker").unwrap());
    script.wait("900ms");
    script.rules.apply(Input::FastInbox(Some("fast.new".into())), script.now);
    script.wait("1900ms");
    assert_eq!(script.report(&reported, json!({"op": "done"}))["status"], "ok");
    assert_eq!(script.state("b"), "running");
    script.wait("200ms");
    assert_eq!(script.state("b"), "held");
}

#[test]
fn a_report_by_key_keeps_the_freshness_of_the_job_that_was_started() {
    let mut script = Script::new();
    script.call("granted", json!({"op": "request", "job": job("a")}));
    let delivered = json!({"url": "a", "fresh_for": 9, "queue": "warrener.work.default"});
    let run = script.call("run", json!({"op": "start", "job": delivered}));
    script.call("ok", json!({"op": "done", "key": run["key"], "token": run["token"]}));
    script.wait("10s");
    assert_eq!(script.state("a"), "absent");
}
