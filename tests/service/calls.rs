//! The envelope, and preventing duplicates with queues of one's own.

use serde_json::json;

use crate::{
    LONG_CLAIMS, batch, column,
    support::{Warren, eventually, job, with},
    token, wait_in_line,
};

#[test]
fn one_producer_is_granted_and_those_in_line_hear_duplicate() {
    let warren = Warren::new();
    warren.serve(LONG_CLAIMS);
    let (first, second, page) = (warren.caller(), warren.caller(), job("https://example.org/a"));

    let grant = first.ask("request", &page, "granted");
    let waiting = wait_in_line(&second, &page);
    assert_eq!(second.ask("queued", &page, "error")["code"], "not_holder");
    first.expect("ok", json!({"op": "queued", "job": page, "token": grant["token"]}));

    let refusal = second.answer(&waiting);
    assert_eq!([&refusal["status"], &refusal["state"]], ["duplicate", "queued"]);
    assert_eq!(refusal["key"], grant["key"]);
}

#[test]
fn done_work_is_refused_until_it_is_forgotten() {
    let warren = Warren::serving();
    let (caller, page) = (warren.caller(), job("https://example.org/a"));
    caller.ask("done", &page, "ok");

    let refusal = caller.ask("request", &job("HTTPS://Example.org:443/a#top"), "duplicate");
    assert_eq!(refusal["state"], "done");
    assert!(refusal["fresh_until"].is_string(), "{refusal}");
    assert_eq!(caller.expect("ok", json!({"op": "stats"}))["states"]["done"], 1);

    caller.ask("forget", &page, "ok");
    caller.ask("request", &page, "granted");
}

#[test]
fn expired_work_leaves_by_itself() {
    let warren = Warren::serving();
    let caller = warren.caller();
    caller.ask("done", &with(job("a"), json!({"fresh_for": 0.2})), "ok");
    caller.ask("done", &job("b"), "ok");

    let done = || caller.expect("ok", json!({"op": "stats"}))["states"]["done"].take();
    eventually("only the fresh work is counted", || done() == 1);
    caller.ask("request", &job("a"), "granted");
}

#[test]
fn a_released_claim_passes_to_the_next_in_line() {
    let warren = Warren::new();
    warren.serve(LONG_CLAIMS);
    let [first, second, third] = [(); 3].map(|()| warren.caller());
    let grant = first.ask("request", &job("a"), "granted");
    let next = wait_in_line(&second, &job("a"));
    wait_in_line(&third, &job("a"));

    let release = json!({"op": "release", "job": job("a"), "token": grant["token"]});
    first.expect("ok", release.clone());
    assert!(token(&second.answer(&next)) > token(&grant));
    first.expect("stale", release);
}

#[test]
fn a_claim_that_is_held_too_long_is_revoked() {
    let warren = Warren::new();
    warren.serve(&["--claim-for", "0.5"]);
    let (slow, rival) = (warren.caller(), warren.caller());
    let grant = slow.ask("request", &job("a"), "granted");

    rival.ask("request", &job("a"), "granted");
    let notice = slow.notice();
    assert_eq!(notice["event"], "revoked");
    assert_eq!(notice["token"], grant["token"]);
}

#[test]
fn a_wait_ends_in_timeout() {
    let warren = Warren::new();
    warren.serve(LONG_CLAIMS);
    let (holder, rival) = (warren.caller(), warren.caller());
    holder.ask("request", &job("a"), "granted");
    for wait in [0.0, 0.2] {
        rival.expect("timeout", json!({"op": "request", "job": job("a"), "wait": wait}));
    }
}

#[test]
fn a_resent_request_gets_its_own_claim_back() {
    let warren = Warren::new();
    warren.serve(LONG_CLAIMS);
    let (caller, request) = (warren.caller(), json!({"op": "request", "job": job("a")}));
    let id = caller.send(&request);
    let grant = caller.answer(&id);
    caller.resend(&id, &request);
    assert_eq!(token(&caller.answer(&id)), token(&grant));
}

#[test]
fn a_batch_is_answered_in_order_and_a_waiting_call_follows_alone() {
    let warren = Warren::new();
    warren.serve(LONG_CLAIMS);
    let (holder, caller) = (warren.caller(), warren.caller());
    holder.ask("request", &job("held"), "granted");
    holder.ask("done", &job("done"), "ok");

    let id = caller.send(&batch("request", &[job("new"), job(""), job("held"), job("done")]));
    assert_eq!(column(&caller.answer(&id), "status"), ["granted", "error", "waiting", "duplicate"]);
    holder.ask("queued", &job("held"), "ok");
    let last = caller.answer(&id);
    assert_eq!((&last["status"], &last["index"]), (&json!("duplicate"), &json!(2)));
}

#[test]
fn direct_reply_to_may_submit_but_not_claim() {
    let warren = Warren::serving();
    let (caller, direct) = (warren.caller(), "amq.rabbitmq.reply-to");
    caller.hear_answers_on(direct);
    for (op, field, wanted) in
        [("request", "code", "needs_reply_queue"), ("submit", "status", "accepted")]
    {
        let body = json!({"op": op, "job": job("a")}).to_string();
        let properties = caller.properties(op).with_reply_to(direct.into());
        caller.publish(&warren.namespace, "rpc", body.as_bytes(), properties);
        assert_eq!(caller.answer(op)[field], wanted);
    }
}

#[test]
fn a_call_without_reply_to_still_counts() {
    let warren = Warren::serving();
    let (caller, body) = (warren.caller(), json!({"op": "done", "job": job("a")}).to_string());
    caller.publish(&warren.namespace, "rpc", body.as_bytes(), Default::default());
    assert_eq!(caller.state(&job("a")), "done");
}

#[test]
fn namespaces_do_not_see_each_other() {
    let (ours, theirs) = (Warren::serving(), Warren::serving());
    ours.caller().ask("done", &job("a"), "ok");
    theirs.caller().ask("request", &job("a"), "granted");
}

#[test]
fn a_full_coordinator_refuses_new_work_and_still_takes_reports() {
    let warren = Warren::new();
    warren.serve(&["--max-stored", "1MiB"]);
    let worker = warren.caller().work_as("crawler", 1);
    worker.ask("submit", &job("running"), "accepted");
    let run = worker.begin();

    let bulky = |n| {
        with(job(&format!("bulky:{n}")), json!({"delay": "1h", "payload": "x".repeat(100_000)}))
    };
    let mut answers = (0..20).map(|n| worker.call(json!({"op": "submit", "job": bulky(n)})));
    let refusal = answers.find(|answer| answer["status"] != "accepted").expect("a refusal");
    assert_eq!(refusal["code"], "full");

    worker.report(&run, "done", json!({}));
    for n in 0..5 {
        worker.ask("cancel", &bulky(n), "ok");
    }
    worker.ask("submit", &bulky(20), "accepted");
}
