//! Gates, with the test in the place of their connections.

mod overflow;

use serde_json::{Value, json};
use wildmatch::WildMatch;

use super::Script;
use crate::{
    coordinator::rules::{Forwarded, GateEffect, GateInput, Input, Observation, Settings, Verdict},
    protocol::Json,
};

fn settings() -> Settings {
    let allowed = || vec![WildMatch::new("*")];
    Settings { allowed_exchanges: allowed(), allowed_queues: allowed(), ..Settings::default() }
}

fn with_gate(settings: Settings) -> Script {
    let mut script = Script::with(settings, "2030-01-01T00:00:00Z");
    script.call("ok", json!({"op": "add_gate", "name": "g", "to": "out"}));
    script
}

/// The job that the gate `g` makes of a message.
fn message(identity: impl ToString, mut fields: Value) -> Value {
    fields["url"] = identity.to_string().into();
    (fields["worker"], fields["queue"]) = ("gate.g".into(), "warrener.gate.g".into());
    fields
}

fn messages(count: usize, fields: Value) -> Vec<Value> {
    (0..count).map(|number| message(number, fields.clone())).collect()
}

fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

fn identity(job: &Json) -> String {
    job.decode::<Value>().unwrap()["url"].as_str().unwrap().to_owned()
}

impl Script {
    fn tell_gate(&mut self, input: GateInput) {
        self.rules.apply(Input::Gate("g".into(), input), self.now);
        self.commit();
        assert_eq!(self.rules.check(), Ok(()));
    }

    /// How many are taken, and which of those are refused.
    fn offer(&mut self, jobs: &[Value]) -> (usize, Vec<usize>) {
        self.tell_gate(GateInput::Offered(jobs.iter().map(|job| Ok(Json::of(job))).collect()));
        let at = self.gates.iter().position(|it| matches!(it, GateEffect::Taken(_)));
        let Some(GateEffect::Taken(Verdict { count, refused, .. })) =
            self.gates.remove(at.unwrap())
        else {
            unreachable!()
        };
        (count, refused.into_iter().map(|(at, _)| at).collect())
    }

    /// The identities of the batch that is being forwarded.
    fn batch(&mut self) -> Vec<String> {
        let batches = self.gates.drain(..).filter_map(|effect| match effect {
            GateEffect::Forward { jobs, .. } => Some(jobs),
            _ => None,
        });
        batches.flatten().map(|job| identity(&job)).collect()
    }

    fn end_batch(&mut self, outcome: Forwarded) -> Vec<String> {
        let batch = self.batch();
        if !batch.is_empty() {
            self.tell_gate(GateInput::Forwarded(vec![outcome; batch.len()]));
        }
        batch
    }

    /// Confirms all that is due.
    fn pass(&mut self) -> Vec<String> {
        let next = || Some(self.end_batch(Forwarded::Passed)).filter(|batch| !batch.is_empty());
        std::iter::from_fn(next).flatten().collect()
    }

    fn listed_gate(&mut self) -> Value {
        self.call("ok", json!({"op": "status"}))["overview"]["gates"][0].clone()
    }

    fn observe_empty(&mut self) {
        let observed = Observation { is_in_place: true, is_empty: true, ..Observation::default() };
        self.tell_gate(GateInput::Observed(self.journal.gates["g"].clone(), observed));
    }
}

#[test]
fn a_twin_is_dropped_while_the_first_waits_and_for_its_freshness_after_it_has_passed() {
    let mut script = with_gate(settings());
    let twin = [message("a", json!({"fresh_for": "10s"}))];
    script.offer(&[message("a", json!({"fresh_for": "10s", "delay": "1m"}))]);
    script.offer(&twin);
    script.wait("59s");
    assert!(script.pass().is_empty());
    script.wait("1s");
    assert_eq!(script.pass(), ["a"]);
    script.wait("9s");
    script.fail_over();
    script.offer(&twin);
    assert!(script.pass().is_empty());
    script.wait("1s");
    script.offer(&twin);
    assert_eq!(script.pass(), ["a"]);
    assert_eq!(script.listed_gate()["totals"], json!({"passed": 1, "duplicates": 1, "refused": 0}));
}

#[test]
fn nothing_is_stored_of_a_message_that_is_refused_or_no_longer_fresh() {
    let mut script = with_gate(settings());
    let empty = script.journal.bytes();
    script.offer(&messages(5, json!({"fresh_for": 0})));
    script.pass();
    script.offer(&messages(5, json!({})));
    assert_eq!(script.end_batch(Forwarded::Refused), numbers(0..5));
    assert_eq!(script.journal.bytes(), empty);
}

#[test]
fn order_holds_through_failed_publishes_a_failover_and_a_cancel() {
    let mut script = with_gate(settings());
    let all = messages(300, json!({}));
    script.offer(&all[..100]);
    assert_eq!(script.end_batch(Forwarded::Failed("no target".into())).len(), 100);
    script.offer(&all[100..200]);
    script.wait("1s");
    assert_eq!(script.end_batch(Forwarded::Failed("no target".into())), ["0"]);
    assert_eq!(script.listed_gate()["error"], "no target");
    script.call("ok", json!({"op": "cancel", "job": all[0]}));
    script.fail_over();
    script.offer(&all[200..]);
    assert_eq!(script.pass(), numbers(1..300));
    assert_eq!(script.listed_gate()["error"], Value::Null);
}

#[test]
fn a_confirm_for_a_cancelled_message_does_not_end_its_successor() {
    let mut script = with_gate(settings());
    let job = message("a", json!({}));
    script.offer(std::slice::from_ref(&job));
    script.call("ok", json!({"op": "cancel", "job": job}));
    script.offer(&[job]);
    assert_eq!(script.pass(), ["a", "a"]);
}

#[test]
fn a_lanes_rate_pause_and_budget_hold_and_stop_no_other_lane() {
    let mut script = with_gate(settings());
    script.limit("slow", json!({"rate": 1, "budget": 200}));
    assert_eq!(script.offer(&messages(201, json!({"lane": "slow"}))), (201, vec![200]));
    script.offer(&[message("free", json!({}))]);
    assert_eq!(script.pass(), ["0", "free"]);
    for number in 1..4 {
        script.wait("1100ms");
        assert_eq!(script.pass(), [number.to_string()]);
    }
    script.call("ok", json!({"op": "pause", "lane": "slow"}));
    script.limit("slow", json!({"rate": null}));
    script.wait("1h");
    assert!(script.pass().is_empty());
    script.call("ok", json!({"op": "resume", "lane": "slow"}));
    assert_eq!(script.pass(), numbers(4..200));
}

#[test]
fn a_job_that_its_lane_holds_back_gives_the_lanes_messages_no_more_of_the_rate() {
    let mut script = with_gate(settings());
    script.limit("slow", json!({"rate": 1}));
    script.offer(&messages(3, json!({"lane": "slow"})));
    assert_eq!(script.pass(), ["0"]);
    let job = json!({"url": "a", "lane": "slow", "queue": "own"});
    script.call("held", json!({"op": "start", "job": job}));
    script.wait("500ms");
    assert!(script.pass().is_empty() && script.queue.is_empty());
}

#[test]
fn a_stuck_target_lets_only_a_seconds_worth_of_a_limited_lane_gather() {
    let mut script = with_gate(settings());
    script.consumers = 1;
    script.limit("slow", json!({"rate": 10}));
    script.offer(&messages(1_000, json!({"lane": "slow"})));
    script.wait("10m");
    let passed = script.pass();
    assert!(passed == numbers(0..passed.len()) && (10..=11).contains(&passed.len()), "{passed:?}");
}

#[test]
fn a_pause_or_a_limit_that_is_set_while_the_target_is_missing_holds_when_it_returns() {
    let pause = |field: &str, name| json!({"op": "pause", field: name});
    let limit = |lane, rate| json!({"op": "limit", "lane": lane, "rate": rate});
    for (old_rate, change, passing) in [
        (None, pause("lane", "a"), 0..=0),
        (None, pause("lane", "*"), 0..=0),
        (None, pause("worker", "gate.g"), 0..=0),
        (Some(1_000), pause("lane", "a"), 0..=0),
        (None, limit("a", 2), 1..=3),
        (None, limit("*", 2), 1..=3),
        (Some(1_000), limit("a", 2), 1..=3),
        (None, json!({"op": "limit", "worker": "gate.g", "rate": 2}), 1..=3),
    ] {
        let mut script = with_gate(settings());
        script.limit("a", json!({"rate": old_rate}));
        script.offer(&messages(200, json!({"lane": "a"})));
        script.end_batch(Forwarded::Failed("no target".into()));
        script.call("ok", change.clone());
        script.wait("1m");
        let mut passed = script.pass();
        assert!(passing.contains(&passed.len()), "{change}: {passed:?}");
        for lane in ["a", "*"] {
            script.limit(lane, json!({"rate": null}));
            script.call("ok", json!({"op": "resume", "lane": lane}));
        }
        script.call("ok", json!({"op": "resume", "worker": "gate.g"}));
        script.call("ok", json!({"op": "limit", "worker": "gate.g", "rate": null}));
        passed.extend(script.pass());
        assert!(passed == numbers(0..200), "{change}");
    }
}

#[test]
fn a_removed_gate_is_deleted_once_its_last_message_has_passed() {
    let mut script = with_gate(settings());
    script.offer(&[message("a", json!({"delay": "1m"}))]);
    script.call("ok", json!({"op": "remove_gate", "name": "g"}));
    script.observe_empty();
    assert_eq!(script.listed_gate()["state"], "removed");
    script.wait("1m");
    assert_eq!(script.pass(), ["a"]);
    script.observe_empty();
    assert!(matches!(script.gates.pop_back(), Some(GateEffect::Delete)));
    assert!(script.journal.gates.is_empty());
}

#[test]
fn a_gate_reaches_only_what_is_allowed_and_no_call_makes_one_of_its_jobs() {
    let mut script = with_gate(settings());
    for (field, name) in [
        ("to", "warrener"),
        ("to", "warrener.gate.g"),
        ("to", "other.admin"),
        ("to", "other.gate.g"),
        ("to_queue", "warrener.gate.g"),
        ("to_queue", "warrener.work.mail"),
        ("to_queue", "other.rpc"),
    ] {
        let answer = script.call("error", json!({"op": "add_gate", "name": "h", field: name}));
        assert_eq!(answer["code"], "queue_not_allowed", "{name}");
    }
    for call in [
        json!({"op": "add_gate", "name": "h"}),
        json!({"op": "add_gate", "name": "g.refused", "to": "out"}),
        json!({"op": "add_gate", "name": "h", "to": ""}),
        json!({"op": "add_gate", "name": "h", "to": "out", "key": "routing-key"}),
        json!({"op": "submit", "job": message("a", json!({}))}),
    ] {
        script.call("error", call);
    }

    script.fail_over_to(Settings { allowed_exchanges: Vec::new(), ..settings() });
    script.offer(&[message("a", json!({}))]);
    assert!(script.pass().is_empty());
    assert!(script.listed_gate()["error"].as_str().unwrap().contains("--allow-exchange"));
}
