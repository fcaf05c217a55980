//! Callers that die, freeze, or only look dead.

use serde_json::json;

use crate::{
    LONG_CLAIMS,
    support::{Caller, Node, Process, Proxy, Warren, eventually, job, shared_node},
    token, wait_in_line,
};

/// A caller whose connection can be cut, as `kill -9` does, or stalled, as a freeze does.
fn mortal(warren: &Warren, node: &Node, query: &str) -> (Caller, Proxy) {
    let line = Proxy::to(node.port());
    (Caller::connect(&(line.url() + query), &warren.namespace), line)
}

fn assert_takeover(warren: &Warren, node: &Node) {
    let ((holder, line), rival) =
        (mortal(warren, node, ""), Caller::connect(&node.url(), &warren.namespace));
    let grant = holder.ask("request", &job("a"), "granted");
    let waiting = wait_in_line(&rival, &job("a"));
    line.cut();
    assert!(token(&rival.answer(&waiting)) > token(&grant));
}

#[track_caller]
fn assert_advises_once(coordinator: &Process, about: &str) {
    coordinator.await_log(about);
    assert_eq!(coordinator.log().lines().filter(|line| line.contains(about)).count(), 1);
}

#[test]
fn a_killed_producers_claim_passes_to_the_next_in_line() {
    let warren = Warren::new();
    warren.serve(LONG_CLAIMS);
    let observer = warren.caller();
    eventually("the leader hears events", || observer.overview()["hears_events"] == true);
    assert_takeover(&warren, shared_node());
}

#[test]
fn a_death_is_noticed_without_the_event_plugin() {
    let node = Node::options().start().unwrap();
    let warren = Warren::on(&node);
    let coordinator = warren.serve(LONG_CLAIMS);

    assert_takeover(&warren, &node);
    assert_eq!(warren.caller().overview()["hears_events"], false);
    assert_advises_once(&coordinator, "rabbitmq_event_exchange");
}

#[test]
fn a_death_is_noticed_without_the_right_to_read_events() {
    let node = shared_node();
    node.ctl(&["add_user", "deaf", "secret"]).unwrap();
    node.ctl(&["set_permissions", "deaf", ".*", ".*", "^deaf"]).unwrap();
    let warren = Warren::at(&node.url_as("deaf", "secret"), "deaf");
    let coordinator = warren.serve(LONG_CLAIMS);

    assert_takeover(&warren, node);
    assert_eq!(warren.caller().overview()["hears_events"], false);
    assert_advises_once(&coordinator, "amq.rabbitmq.event");
}

#[test]
fn a_dead_waiter_is_passed_over() {
    let warren = Warren::new();
    warren.serve(LONG_CLAIMS);
    let (holder, (dying, line), last) =
        (warren.caller(), mortal(&warren, shared_node(), ""), warren.caller());
    holder.ask("request", &job("a"), "granted");
    wait_in_line(&dying, &job("a"));
    let waiting = wait_in_line(&last, &job("a"));

    line.cut();
    drop(holder);
    assert_eq!(last.answer(&waiting)["status"], "granted");
}

#[test]
fn a_callers_last_report_counts_although_it_died_at_once() {
    let warren = Warren::new();
    let coordinator = warren.serve(&["--claim-for", "1h", "--heartbeat", "60"]);
    let ((holder, line), rival) = (mortal(&warren, shared_node(), ""), warren.caller());
    holder.ask("request", &job("a"), "granted");
    let waiting = wait_in_line(&rival, &job("a"));

    // The report and the news of the death then reach the coordinator together.
    coordinator.freeze();
    holder.send(&json!({"op": "queued", "job": job("a")}));
    line.cut();

    eventually("the reply queue is gone", || !rival.exists(&holder.reply_queue));
    coordinator.thaw();
    assert_eq!(rival.answer(&waiting)["status"], "duplicate");
}

#[test]
fn a_killed_workers_job_runs_again_whether_or_not_it_was_acked() {
    let warren = Warren::serving();
    let janitor = warren.caller().subscribe("caller.died");
    for (url, acked) in [("unacked", false), ("acked", true)] {
        let (victim, line) = mortal(&warren, shared_node(), "");
        let victim = victim.work_as("crawler", 1);
        victim.ask("submit", &job(url), "accepted");
        let first = victim.begin();
        if acked {
            victim.ack(first.tag);
            victim.ping();
        }
        line.cut();

        let heir = warren.caller().work_as("crawler", 1);
        let second = heir.begin();
        assert_eq!(second.job["url"], url);
        assert_eq!([&second.answer["attempt"], &second.answer["crashes"]], [1, 1]);
        heir.report(&second, "done", json!({}));

        let death = janitor.notice();
        assert_eq!(death["caller"], *victim.reply_queue);
        assert_eq!([&death["held"][0]["url"], &death["held"][0]["state"]], [url, "running"]);
    }
}

#[test]
fn a_frozen_workers_job_is_taken_over_and_its_late_done_is_stale() {
    let warren = Warren::serving();
    let (frozen, line) = mortal(&warren, shared_node(), "?heartbeat=2");
    let frozen = frozen.work_as("crawler", 1);
    frozen.ask("submit", &job("a"), "accepted");
    let old = frozen.begin();
    line.stall();

    let heir = warren.caller().work_as("crawler", 1);
    heir.report(&heir.begin(), "done", json!({"result": "new"}));
    let thawed = warren.caller();
    let late = json!({"op": "done", "job": old.job, "token": old.answer["token"], "result": "old"});
    thawed.expect("stale", late);
    assert_eq!(thawed.ask("result", &job("a"), "done")["result"], "new");
}

#[test]
fn a_job_outlives_its_producer_and_a_worker_that_dies_before_start() {
    let warren = Warren::serving();
    let (victim, line) = mortal(&warren, shared_node(), "");
    let victim = victim.work_as("crawler", 1);
    victim.ask("submit", &job("a"), "accepted");
    victim.take();
    line.cut();

    let run = warren.caller().work_as("crawler", 1).begin();
    assert_eq!([&run.answer["attempt"], &run.answer["crashes"]], [1, 0]);
}

#[test]
fn a_job_whose_worker_dies_between_done_and_its_ack_is_skipped() {
    let warren = Warren::serving();
    let (victim, line) = mortal(&warren, shared_node(), "");
    let victim = victim.work_as("crawler", 1);
    victim.ask("submit", &job("a"), "accepted");
    let run = victim.begin();
    victim.expect("ok", json!({"op": "done", "job": run.job, "token": run.answer["token"]}));
    line.cut();

    let heir = warren.caller().work_as("crawler", 1);
    assert_eq!(heir.ask("start", &heir.take().json(), "skip")["state"], "done");
}
