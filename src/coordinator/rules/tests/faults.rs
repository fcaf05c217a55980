//! Trouble around the coordinator is no job's fault.

use serde_json::json;

use super::{Script, job};
use crate::{coordinator::rules::Input, protocol::Span};

impl Script {
    fn warnings(&self) -> String {
        self.rules.overview().warnings.concat()
    }
}

#[test]
fn a_report_that_an_alarm_held_back_still_counts() {
    let mut script = Script::new();
    for url in ["in time", "hung"] {
        script.submit(json!({"url": url, "run_for": 5, "attempts": 1}));
    }
    let [run, _] = ["one", "two"].map(|worker| script.begin(worker).unwrap());
    for _ in 0..20 {
        script.rules.apply(Input::Alarm, script.now);
        script.wait("1s");
    }
    assert_eq!(script.report(&run, json!({"op": "done"}))["status"], "ok");
    script.wait("5s");
    assert_eq!([script.state("in time"), script.state("hung")], ["done", "dead"]);
}

#[test]
fn a_worker_that_reports_after_its_death_had_only_lost_its_connection() {
    let mut script = Script::new();
    script.submit(job("long"));
    let mut run = script.begin("0").unwrap();
    for connection in 0..10 {
        script.kill(&connection.to_string());
        script.wait("2s");
        let next = script.begin(&(connection + 1).to_string()).unwrap();
        assert_eq!(next.answer["crashes"], 1);
        script.fail_over();
        script.report(&std::mem::replace(&mut run, next), json!({"op": "release"}));
    }
    assert_eq!(script.report(&run, json!({"op": "done"}))["status"], "ok");
}

#[test]
fn workers_that_no_answer_reaches_make_no_job_dead() {
    let mut script = Script::new();
    script.submit(job("innocent"));
    for worker in (0..20).map(|number| number.to_string()) {
        script.kill(&worker);
        script.begin(&worker).unwrap();
        script.wait("10s");
    }
    assert_eq!(script.begin("sound").unwrap().answer["crashes"], 1);
}

#[test]
fn lanes_and_schedules_go_on_after_a_clock_that_was_an_hour_ahead() {
    for fails_over in [true, false] {
        let mut script = Script::new();
        script.limit("a", json!({"rate": 1}));
        script.fill("a", 100);
        let tick = json!({"url": "tick", "fresh_for": 0});
        script.call("ok", json!({"op": "schedule", "name": "s", "every": 5, "job": tick}));
        let right = script.now;
        script.now = right + Span::hours(1);
        let work_for_ten_seconds = |script: &mut Script| {
            let mut ran = Vec::new();
            for _ in 0..1_000 {
                script.wait("10ms");
                ran.extend(script.work_off());
            }
            let ticks = ran.iter().filter(|job| job["url"] == "tick").count();
            (ran.len() - ticks, ticks)
        };
        work_for_ten_seconds(&mut script);

        script.now = right + Span::seconds(10);
        if fails_over {
            script.fail_over();
        }
        script.states();
        let (jobs, ticks) = work_for_ten_seconds(&mut script);
        assert!((5..=11).contains(&jobs) && ticks >= 1, "{jobs} jobs and {ticks} ticks");
        assert!(script.warnings().contains("clock"));
    }
}

#[test]
fn a_purge_is_noticed_within_a_minute_of_the_consumers_going_idle() {
    let cases = [
        (Script::new(), Some("a"), "done"),
        (Script::new(), None, "done"),
        (Script::unfair(), None, "absent"),
    ];
    for (mut script, lane, state) in cases {
        script.consumers = 1;
        for url in ["long", "purged"] {
            script.submit(json!({"url": url, "lane": lane}));
        }
        let run = script.begin("worker").unwrap();
        script.queue.clear();
        script.wait("5m");
        assert_eq!((script.state("purged"), script.queue.len()), (json!("queued"), 0));

        script.report(&run, json!({"op": "done"}));
        script.wait("1m");
        script.work_off();
        assert_eq!(script.state("purged"), state);
        assert!(script.warnings().contains("warrener.work.default"));
    }
}

#[test]
fn a_job_that_was_given_up_as_lost_does_not_replace_a_newer_one_that_waits() {
    let mut script = Script::unfair();
    script.consumers = 1;
    script.submit(json!({"url": "a", "payload": "old"}));
    script.submit(job("other"));
    let lost = script.queue.drain(..1).next().unwrap();
    script.work_off();
    script.wait("2m");
    assert_eq!(script.state("a"), "absent");

    script.consumers = 0;
    script.limit("lane", json!({"concurrency": 1}));
    script.fill("lane", 2);
    script.submit(json!({"url": "a", "lane": "lane", "payload": "new"}));
    script.expect("skip", "worker", json!({"op": "start", "job": lost}));
}

#[test]
fn a_pattern_is_refused_for_what_is_wrong_with_it() {
    for (cron, said) in [
        ("*/90 * * * *", "--every"),
        ("0 1,*/36 * * *", "36 hours"),
        ("0 0 31 4 *", "never comes round"),
        ("0 0 30 2 *", "never comes round"),
        ("0 25 * * *", "the minute, hour"),
        ("0 0 *", "five fields"),
    ] {
        let call = json!({"op": "schedule", "name": "s", "cron": cron, "job": job("tick")});
        let answer = Script::new().call("error", call);
        assert!(answer["message"].as_str().unwrap().contains(said), "{cron}: {answer}");
    }
    for cron in ["0 0 29 2 *", "0 0 L 2 *", "0 0 * 2 MON#5", "0 0 31W * *", "*/60 * * * *"] {
        let call = json!({"op": "schedule", "name": "s", "cron": cron, "job": job("tick")});
        Script::new().call("ok", call);
    }
}

#[test]
fn works_that_are_absent_and_still_stored_are_counted() {
    let mut script = Script::new();
    script.submit(json!({"url": "a", "fresh_for": 0}));
    script.work_off();
    assert_eq!(script.rules.overview().remembered, 1);
    script.wait("2h");
    assert_eq!(script.rules.overview().remembered, 0);
}

#[test]
fn a_new_leader_repeats_the_last_grants_since_nobody_may_ask_for_them_again() {
    let mut script = Script::new();
    let answers = ["old", "new", "ended"].map(|url| {
        script.submit(job(url));
        let job = script.queue.pop_front().unwrap();
        let start = json!({"op": "start", "job": job, "call_id": url});
        let answer = script.expect("run", "worker", start);
        if url == "old" {
            script.wait("1m");
        } else if url == "ended" {
            script.report(&super::Run { job, answer: answer.clone() }, json!({"op": "done"}));
        }
        answer
    });
    script.fail_over();
    assert_eq!(script.answers["repeat"], answers[1..2]);
}
