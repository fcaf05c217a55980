//! What the history is told.

use serde_json::json;

use super::{Script, job};
use crate::{
    coordinator::{rules::Settings, store::Class},
    protocol::{Label, Span, history::Outcome},
};

impl Script {
    fn endings(&mut self) -> Vec<(String, Outcome)> {
        self.wait("1s");
        let url = |job| Label::of(job).url.to_string();
        self.history.iter().map(|it| (url(it.job.as_ref().unwrap()), it.outcome)).collect()
    }
}

#[test]
fn every_ending_is_recorded_once_and_then_costs_no_room() {
    let mut script = Script::new();
    script.submit(job("done"));
    script.submit(job("dead"));
    script.submit(json!({"url": "cancelled", "delay": 60}));
    script.submit(json!({"url": "expired", "expires_in": 9}));
    script.wait("2s");
    let runs = script.take("worker", 2);
    script.wait("3s");
    script.report(&runs[0], json!({"op": "done"}));
    script.report(&runs[0], json!({"op": "done"}));
    script.report(&runs[1], json!({"op": "fail", "error": "no", "permanent": true}));
    script.call("ok", json!({"op": "cancel", "job": job("cancelled")}));
    script.call("ok", json!({"op": "done", "job": job("never a job")}));
    script.wait("9s");
    let outcomes = [Outcome::Done, Outcome::Dead, Outcome::Cancelled, Outcome::Expired];
    let expected =
        ["done", "dead", "cancelled", "expired"].map(String::from).into_iter().zip(outcomes);
    assert_eq!(script.endings(), Vec::from_iter(expected));
    assert_eq!(script.history[0].ran, Some(Span::seconds(3)));
    assert!(script.history.is_sorted_by_key(|it| it.id) && script.journal.endings.is_empty());
}

#[test]
fn endings_wait_for_the_stream_through_a_failover_within_a_bound() {
    let settings = Settings { max_stored_bytes: 1 << 20, ..Settings::default() };
    let mut script = Script::with(settings, "2030-01-01T00:00:00Z");
    script.is_history_away = true;
    for number in 0..250 {
        script
            .submit(json!({"url": number.to_string(), "payload": "x".repeat(60_000), "delay": 9}));
        script.call("ok", json!({"op": "cancel", "job": job(&number.to_string())}));
    }
    let overview = script.rules.overview();
    assert!(script.journal.bytes_of(Class::History) < 13 << 20 && overview.warnings.len() == 1);
    script.is_history_away = false;
    script.fail_over();
    assert_eq!(script.endings().len() as u64, 250 - overview.totals.endings_dropped);
    assert!(script.history.len() > 200 && script.journal.endings.is_empty());
}

#[test]
fn with_no_history_nothing_is_recorded() {
    let mut script =
        Script::with(Settings { history: false, ..Settings::default() }, "2030-01-01T00:00:00Z");
    script.submit(job("a"));
    assert_eq!((script.work_off().len(), script.endings().len()), (1, 0));
}

#[test]
fn jobs_from_the_history_run_in_turn_however_fresh_under_their_first_numbers() {
    let mut script = Script::new();
    script.call("ok", json!({"op": "done", "job": job("a")}));
    let jobs = [7, 8, 9].map(|n| json!({"url": "a", "replay_of": n.to_string(), "delay": "1h"}));
    let rerun = json!({"op": "rerun", "id": "again", "jobs": jobs});
    script.call("accepted", rerun.clone());
    script.call("duplicate", rerun);
    for number in 7..=9 {
        let [run] = &script.take("worker", 3)[..] else { panic!("no run, or several") };
        assert_eq!(run.answer["acceptance"], number);
        script.report(run, json!({"op": "done"}));
    }
    assert_eq!(script.call("ok", json!({"op": "flow", "id": "again"}))["state"], "finished");
    assert_eq!(script.rules.check(), Ok(()));
}

#[test]
fn a_sealed_namespace_refuses_jobs_from_the_history() {
    let mut script = Script::new();
    for step in [json!({"begin": {"to": "new", "id": "other"}}), json!({"seal": {}})] {
        script.call("ok", json!({"op": "transfer", "step": step}));
    }
    let rerun = json!({"op": "rerun", "id": "again", "jobs": [job("a")]});
    assert_eq!(script.call("error", rerun)["code"], "full");
}

#[test]
fn a_flow_of_more_than_can_wait_for_the_stream_is_cancelled_with_every_ending() {
    let mut script = Script::new();
    script.call("ok", json!({"op": "pause", "lane": "*"}));
    for part in 0..4 {
        let job = |n| json!({"url": format!("{part}:{n}"), "payload": "x".repeat(250_000)});
        let jobs = Vec::from_iter((0..15).map(job));
        script.call("accepted", json!({"op": "group", "id": "g", "open": true, "jobs": jobs}));
    }
    script.fail_over_to(Settings { max_stored_bytes: 1 << 20, ..Settings::default() });
    script.call("ok", json!({"op": "cancel_flow", "id": "g"}));
    script.wait("1s");
    assert_eq!(script.history.len(), 60);
}
