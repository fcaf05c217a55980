//! Faults of a single broker node.

use std::{fs, thread, time::Duration};

use lapin::types::AMQPValue;
use serde_json::json;

use crate::{
    LONG_CLAIMS,
    support::{
        Caller, Delivery, Node, Proxy, Scratch, Warren, block_on, eventually, job, shared_node,
        with,
    },
    table, text,
};

/// Longer than a coordinator waits before it takes an unreachable caller for dead.
const LONG_ALARM: Duration = Duration::from_secs(13);

/// RabbitMQ saves the name of a new quorum queue a moment after it has declared it. If it is killed
/// in between, the queue never starts again.
fn await_registered(node: &Node, queue: &str) {
    let names = node.data_folder().join("quorum").join(node.name()).join("names.dets");
    eventually("the broker has saved the queue's name", || {
        String::from_utf8_lossy(&fs::read(&names).unwrap()).contains(queue)
    });
}

#[test]
fn a_coordinator_waits_for_its_broker_and_loses_nothing_when_that_is_killed() {
    let node = Node::options().events().prepare().unwrap();
    let warren = Warren::on(&node);
    let coordinator = warren.spawn(&[&["serve"], LONG_CLAIMS].concat());
    coordinator.await_log(&format!("127.0.0.1:{}", node.port()));
    node.boot().unwrap();
    coordinator.await_log("leading");

    let caller = warren.caller().work_as("crawler", 1);
    caller.ask("submit", &job("running"), "accepted");
    let run = caller.begin();
    caller.ack(run.tag);
    caller.ask("submit", &with(job("queued"), json!({"worker": "idle"})), "accepted");
    caller.ask("request", &job("requested"), "granted");
    caller.ask("done", &job("done"), "ok");

    await_registered(&node, &warren.name("work.idle"));
    node.kill();
    node.boot().unwrap();
    let caller = warren.caller().work_as("crawler", 1);
    caller.ask("request", &job("done"), "duplicate");
    caller.ask("request", &job("requested"), "granted");
    assert_eq!(caller.begin().job["url"], "running");
    assert_eq!(warren.caller().work_as("idle", 1).begin().job["url"], "queued");
    eventually("the leader hears events again", || caller.overview()["hears_events"] == true);
    assert!(!coordinator.log().contains("guest:guest"), "the password is in the log");
}

/// `raise` and `clear` are arguments for `rabbitmqctl`.
fn outlast_alarm(raise: &[&str], clear: &[&str]) {
    let node = Node::options().events().start().unwrap();
    let warren = Warren::on(&node);
    warren.serve(LONG_CLAIMS);
    warren.serve(LONG_CLAIMS);
    let (alive, line) = (warren.caller().work_as("crawler", 1), Proxy::to(node.port()));
    let dying = Caller::connect(&line.url(), &warren.namespace);
    alive.ask("submit", &job("running"), "accepted");
    let run = alive.begin();
    let grant = alive.ask("request", &job("requested"), "granted");
    dying.ask("request", &job("orphaned"), "granted");

    node.ctl(raise).unwrap();
    let canary = warren.caller();
    eventually("the alarm blocks publishers", || {
        let (options, properties) = Default::default();
        let publish =
            canary.channel.basic_publish("".into(), "nowhere".into(), options, b"", properties);
        let _ = block_on(async { tokio::time::timeout(Duration::from_millis(100), publish).await });
        canary.connection.status().blocked()
    });
    line.cut();
    thread::sleep(LONG_ALARM);
    node.ctl(clear).unwrap();

    alive.await_state(&job("orphaned"), "absent");
    assert_eq!(alive.state(&job("running")), "running");
    assert_eq!(alive.state(&job("requested")), "requested");
    assert_eq!(alive.notice_within(Duration::ZERO), None);
    alive.expect("ok", json!({"op": "queued", "job": job("requested"), "token": grant["token"]}));
    alive.report(&run, "done", json!({}));
}

#[test]
fn live_callers_keep_their_claims_through_a_memory_alarm() {
    let set = "set_vm_memory_high_watermark";
    outlast_alarm(&[set, "absolute", "1MB"], &[set, "0.6"]);
}

#[test]
fn live_callers_keep_their_claims_through_a_disk_alarm() {
    outlast_alarm(&["set_disk_free_limit", "1000000GB"], &["set_disk_free_limit", "1MB"]);
}

#[test]
fn a_deleted_inbox_is_declared_again() {
    let warren = Warren::serving();
    let caller = warren.caller();
    caller.ask("done", &job("a"), "ok");
    caller.delete(&warren.name("rpc"));
    assert_eq!(caller.state(&job("a")), "done");
}

#[test]
fn deleted_exchanges_are_declared_and_bound_again() {
    let warren = Warren::new();
    let (coordinator, caller) = (warren.serve(&["--heartbeat", "60"]), warren.caller());
    let exchanges = [warren.namespace.clone(), warren.name("admin"), warren.name("events")];
    // On RabbitMQ 4.2, a deletion that meets a bind leaves a binding that routes nothing.
    coordinator.freeze();
    for exchange in &exchanges {
        block_on(caller.channel.exchange_delete(exchange.as_str().into(), Default::default()))
            .unwrap();
    }
    coordinator.thaw();

    for exchange in &exchanges {
        let exchange = || exchange.as_str().into();
        eventually("the exchange is back", || {
            let passive =
                lapin::options::ExchangeDeclareOptions { passive: true, ..Default::default() };
            let (channel, (kind, arguments)) = (caller.spare_channel(), Default::default());
            block_on(channel.exchange_declare(exchange(), kind, passive, arguments)).is_ok()
        });
    }
    caller.ping();
    assert!(caller.overview()["leader"].is_string());
}

#[test]
fn a_deleted_work_queue_is_declared_again_for_the_next_job() {
    let warren = Warren::serving();
    let (caller, queue) = (warren.caller(), warren.name("work.crawler"));
    caller.expect("ok", json!({"op": "declare", "worker": "crawler"}));
    caller.delete(&queue);

    caller.ask("submit", &job("a"), "accepted");
    eventually("the job is in its queue", || caller.depth(&queue) == Some(1));
}

#[test]
fn a_worker_can_declare_its_deleted_queue_again() {
    let warren = Warren::serving();
    let (caller, queue) = (warren.caller(), warren.name("work.crawler"));
    for _ in 0..2 {
        caller.expect("ok", json!({"op": "declare", "worker": "crawler"}));
        assert!(caller.exists(&queue));
        caller.delete(&queue);
    }
}

#[test]
fn work_that_was_lost_with_its_queue_can_be_submitted_again() {
    let warren = Warren::new();
    warren.serve(&["--queued-for", "1"]);
    let (caller, queue) = (warren.caller(), warren.name("work.crawler"));
    caller.ask("submit", &job("a"), "accepted");
    eventually("the job is in its queue", || caller.depth(&queue) == Some(1));

    caller.delete(&queue);
    caller.await_state(&job("a"), "absent");
}

#[test]
fn a_leader_that_cannot_connect_again_gives_way_until_its_password_file_is_mended() {
    let (node, files) = (Node::options().start().unwrap(), Scratch::create().unwrap());
    let (warren, file) = (Warren::on(&node), files.path.join("password"));
    node.ctl(&["add_user", "old", "one"]).unwrap();
    node.ctl(&["set_permissions", "old", ".*", ".*", ".*"]).unwrap();
    fs::write(&file, "one\n").unwrap();
    let url = format!("amqp://old@127.0.0.1:{}/%2f", node.port());
    let old = warren.serve(&["--amqp-url", &url, "--password-file", file.to_str().unwrap()]);
    let heir = warren.serve(&[]);

    node.ctl(&["change_password", "old", "two"]).unwrap();
    let connections = node.ctl(&["list_connections", "user", "pid", "client_properties"]).unwrap();
    let jobs = connections.lines().find(|it| it.starts_with("old") && it.contains(": jobs"));
    node.ctl(&["close_connection", jobs.unwrap().split('\t').nth(1).unwrap(), "a test"]).unwrap();
    old.await_log("cannot lead");
    heir.await_log("leading");

    fs::write(&file, "two\n").unwrap();
    eventually("it stands by again", || old.log().matches("standing by").count() == 2);
}

#[test]
fn a_limit_on_queues_is_named() {
    let node = Node::options().start().unwrap();
    let warren = Warren::on(&node);
    warren.serve(&[]);
    let caller = warren.caller();
    node.ctl(&["set_vhost_limits", r#"{"max-queues": 1}"#]).unwrap();
    let answer = caller.expect("error", json!({"op": "declare", "worker": "crawler"}));
    assert!(answer["message"].as_str().unwrap().contains("queue limit"), "{answer}");
}

#[test]
fn a_coordinator_serves_without_a_fast_inbox_if_the_broker_allows_no_more_queues() {
    let node = Node::options().start().unwrap();
    let warren = Warren::on(&node);
    let (first, caller) = (warren.serve(&[]), warren.caller());
    assert!(caller.ping()["fast_inbox"].is_string());
    node.ctl(&["set_vhost_limits", r#"{"max-queues": 1}"#]).unwrap();
    first.kill();
    warren.spawn(&["serve"]).await_log("no fast inbox");
    assert!(caller.ping()["fast_inbox"].is_null());
}

#[test]
fn a_marker_has_the_lowest_priority_so_that_it_overtakes_no_call() {
    let warren = Warren::new();
    let (observer, inbox) = (warren.caller(), warren.name("rpc"));
    // With no single active consumer, a consumer of higher priority gets all that comes.
    observer.declare(&inbox, table([("x-queue-type", text("quorum"))]));
    warren.serve(LONG_CLAIMS);
    let holder = warren.caller();
    holder.ask("request", &job("a"), "granted");
    observer.consume(&inbox, 100, table([("x-priority", AMQPValue::LongInt(9))]));
    drop(holder);
    let is_marker = |it: &Delivery| String::from_utf8_lossy(&it.body).contains("marker");
    let marker = std::iter::repeat_with(|| observer.take()).find(is_marker).unwrap();
    assert_eq!(*marker.properties.priority(), Some(0));
}

#[test]
fn a_queue_with_other_arguments_is_not_declared_again_and_again() {
    let warren = Warren::new();
    let (caller, inbox) = (warren.caller(), warren.name("rpc"));
    caller.declare(&inbox, table([("x-queue-type", text("quorum"))]));
    warren.serve(&[]);
    for _ in 0..3 {
        let (events, options) = (warren.name("events"), Default::default());
        block_on(caller.channel.exchange_delete(events.as_str().into(), options)).unwrap();
        eventually("the topology is declared again", || {
            warren.caller().try_publish(&events, "", b"", Default::default()).is_ok()
        });
    }
    // One for each of the two connections that declare it.
    let refusals = shared_node().log().matches(&format!("for queue '{inbox}'")).count();
    assert!((1..=2).contains(&refusals), "{refusals}");
}

#[test]
fn doctor_names_a_queue_that_a_kill_has_left_unusable_and_its_cure_loses_no_job() {
    let node = Node::options().start().unwrap();
    let warren = Warren::on(&node);
    warren.serve(&[]);
    let (caller, queue) = (warren.caller(), warren.name("work.crawler"));
    caller.expect("ok", json!({"op": "declare", "worker": "crawler"}));
    await_registered(&node, &queue);
    node.kill();
    // The broker has noted the queue, and has yet to write its settings.
    let members = fs::read_dir(node.data_folder().join("quorum").join(node.name())).unwrap();
    let mut settings = members.map(|member| member.unwrap().path().join("config"));
    let is_ours = |file: &_| fs::read_to_string(file).is_ok_and(|text| text.contains(&queue));
    fs::write(settings.find(is_ours).unwrap(), "").unwrap();
    node.boot().unwrap();

    let caller = warren.caller();
    caller.ask("submit", &job("kept"), "accepted");
    let findings = warren.run(&["doctor", "--json"]).json();
    let named: Vec<_> = findings.iter().filter(|it| it["check"] == "queues").collect();
    assert!(named.len() == 1 && named[0]["verdict"] == "problem", "{findings:#?}");
    node.ctl(&["delete_queue", "--vhost", "/", &queue]).unwrap();
    assert!(
        named[0]["cure"].as_str().unwrap().contains(&format!("delete_queue --vhost '/' {queue}"))
    );
    assert_eq!(caller.work_as("crawler", 1).begin().job["url"], "kept");
}
