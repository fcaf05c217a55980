use serde_json::{Value, json};

use super::{Script, job};
use crate::coordinator::{
    rules::{Envelope, Input},
    store::Change,
};

fn urls(jobs: &[Value]) -> Vec<&str> {
    jobs.iter().map(|job| job["url"].as_str().unwrap()).collect()
}

fn group(id: &str, urls: &[&str]) -> Value {
    let jobs: Vec<_> = urls.iter().map(|url| job(url)).collect();
    json!({"op": "group", "id": id, "jobs": jobs, "then": job(&format!("then:{id}"))})
}

#[test]
fn one_run_counts_for_every_group_that_has_its_work() {
    let mut script = Script::new();
    script.call("accepted", group("one", &["shared", "a", "a"]));
    script.call("accepted", group("two", &["shared"]));
    let runs = script.work_off();
    assert_eq!(urls(&runs), ["shared", "a", "then:two", "then:one"]);
    assert_eq!(runs[3]["flow"], json!({"id": "one", "total": 2, "done": 2, "dead": 0}));
}

#[test]
fn a_chain_passes_results_on_and_its_steps_after_a_dead_one_are_dead() {
    let mut script = Script::new();
    let steps = ["a", "b", "c"].map(job);
    script.call("accepted", json!({"op": "chain", "id": "c", "jobs": steps, "then": job("then")}));
    let first = script.begin("worker").unwrap();
    script.report(&first, json!({"op": "done", "result": [1]}));
    script.fail_over();
    let second = script.begin("worker").unwrap();
    assert_eq!(second.job["previous"], json!([1]));
    script.report(&second, json!({"op": "fail", "error": "no", "permanent": true}));
    let runs = script.work_off();
    assert_eq!(urls(&runs), ["then"]);
    assert_eq!(runs[0]["flow"], json!({"id": "c", "total": 3, "done": 1, "dead": 2}));
}

#[test]
fn an_open_group_closes_itself_only_once_the_members_that_its_members_added_have_ended() {
    let mut script = Script::new();
    let open = |urls| {
        let mut call = group("site", urls);
        (call["open"], call["auto_close"]) = (true.into(), true.into());
        call
    };
    script.call("accepted", open(&["index"]));
    let index = script.begin("worker").unwrap();
    script.call("accepted", open(&["index", "about"]));
    script.report(&index, json!({"op": "done"}));
    assert_eq!(urls(&script.work_off()), ["about", "then:site"]);
    script.call("duplicate", open(&["late"]));
}

#[test]
fn cancelling_a_flow_spares_the_jobs_that_others_want_and_calls_nothing_back() {
    let mut script = Script::new();
    script.submit(job("submitted"));
    script.call("accepted", group("doomed", &["own", "shared", "submitted"]));
    script.call("accepted", group("other", &["shared"]));
    assert_eq!(
        script.call("ok", json!({"op": "cancel_flow", "id": "doomed"}))["state"],
        "cancelled"
    );
    assert_eq!(urls(&script.work_off()), ["submitted", "shared", "then:other"]);
}

#[test]
fn outcomes_are_read_page_by_page_and_go_after_dead_for() {
    let mut script = Script::new();
    script.call("accepted", group("g", &["a", "b", "c"]));
    script.work_off();
    let first = script.call("ok", json!({"op": "members", "id": "g", "count": 2}));
    let rest = script.call("ok", json!({"op": "members", "id": "g", "after": first["cursor"]}));
    assert_eq!(urls(first["items"].as_array().unwrap()), ["a", "b"]);
    assert_eq!((&rest["items"][0]["outcome"], &rest["cursor"]), (&json!("done"), &Value::Null));

    script.wait("14d 1m");
    assert_eq!(script.call("error", json!({"op": "flow", "id": "g"}))["code"], "not_found");
    assert_eq!(script.journal.bytes(), 0);
}

#[test]
fn a_member_writes_no_more_in_a_large_group_than_in_a_small_one() {
    let [small, large] = [20, 2_000].map(|size| {
        let mut script = Script::unfair();
        let jobs: Vec<_> = (0..size).map(|number| job(&format!("{number:04}"))).collect();
        script.call("accepted", json!({"op": "group", "id": "g", "jobs": jobs}));
        script.work_off();
        script.changes.iter().map(|change| change.bytes()).sum::<u64>() / size
    });
    assert!(large <= small + 8, "{large} bytes a member against {small}");
}

#[test]
fn cancelling_a_flow_spares_a_run_that_another_was_promised_after() {
    let mut script = Script::new();
    script.call("accepted", group("doomed", &["a"]));
    let run = script.begin("worker").unwrap();
    script.submit(json!({"url": "a", "run_again": true}));
    script.call("ok", json!({"op": "cancel_flow", "id": "doomed"}));
    script.report(&run, json!({"op": "done"}));
    assert_eq!(urls(&script.work_off()), ["a"]);
}

#[test]
fn a_group_of_large_results_is_copied_over_many_turns_and_a_failover() {
    let (mut script, result) = (Script::new(), "x".repeat(60_000));
    let jobs: Vec<_> = (0..200).map(|number| json!({"url": number.to_string()})).collect();
    jobs.iter()
        .for_each(|job| _ = script.call("ok", json!({"op": "done", "job": job, "result": result})));
    let call = json!({"op": "group", "id": "g", "jobs": jobs}).to_string();
    script.rules.apply(Input::Calls(Envelope::default(), Some(call.as_bytes())), script.now);
    let changes = Vec::from_iter(script.rules.end_transaction(script.now).changes.iter());
    assert!(changes.iter().map(Change::bytes).sum::<u64>() < 5 << 20);
    changes.iter().for_each(|change| drop(script.journal.apply(change)));
    script.fail_over();
    assert_eq!(script.call("ok", json!({"op": "flow", "id": "g"}))["state"], "finished");
    let last = script.call("ok", json!({"op": "members", "id": "g", "after": "198"}));
    assert!(last["items"][0]["result"] == result);
}
