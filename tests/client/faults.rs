//! Workers that die, freeze, lose their connection, or outlast the broker's patience.

use std::{fs, sync::Arc, time::SystemTime};

use serde_json::json;
use tokio::time::sleep;
use warrener::{Client, ErrorCode, Job, Outcome, State, Stop, Worker};

use crate::{
    HOUR, SECOND, await_state, builder, connect, epitaph, numbered, output,
    puppet::{Puppet, Source},
    serving, soon, state,
    support::{Node, Proxy, Scratch, Warren, eventually, eventually_async, shared_node},
};

#[tokio::test(flavor = "multi_thread")]
async fn jobs_that_outlast_the_ack_timeout_run_once() {
    let options = Node::options().config("consumer_timeout = 2000");
    let node = options.erlang_flags("-rabbit channel_tick_interval 250").start().unwrap();
    let warren = Warren::on(&node);
    warren.serve(&[]);
    let client = connect(&warren).await;
    let mut worker = Source::Queue.puppet(&client, 4).await;
    client.submit_all([Job::new("long"), Job::new("delayed").delay(6 * SECOND)]).await.unwrap();

    let long = worker.next().await;
    sleep(6 * SECOND).await;
    eventually("the broker has timed the delivery out", || node.log().contains("timed out"));
    let delayed = worker.next().await;
    for (turn, url) in [(long, "long"), (delayed, "delayed")] {
        assert_eq!((turn.job.url(), turn.job.is_revoked()), (url, false));
        turn.end(Outcome::done_with(url));
        assert_eq!(output(&client, url).await, url);
    }
    let (caller, queue) = (warren.caller(), warren.name("work.default"));
    eventually("no copy is left", || caller.depth(&queue) == Some(0));
    worker.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_job_is_acked_early_and_still_outlives_its_worker() {
    let ((warren, client), proxy) = (serving().await, Proxy::to(shared_node().port()));
    let remote = builder(&warren, &proxy.url()).connect().await.unwrap();
    let mut doomed = Source::Queue.puppet(&remote, 1).await;
    client.submit("a").await.unwrap();
    let _running = doomed.next().await;
    sleep(30 * SECOND).await;
    let empty = format!("{}\t0\n", warren.name("work.default"));
    eventually("the broker has let go of it", || {
        shared_node().ctl(&["list_queues", "name", "messages"]).is_ok_and(|it| it.contains(&empty))
    });
    proxy.refuse();
    assert_eq!(Puppet::with_slots(&client, 1).next().await.job.crashes(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_that_is_told_full_asks_again() {
    let warren = Warren::new();
    warren.serve(&["--max-stored", "1MiB"]);
    let (client, producer) = (connect(&warren).await, warren.caller());
    // Each has a lane of its own, since one lane is refused before the store is full.
    let ballast =
        |job: Job| job.clone().lane(job.url).delay(HOUR).payload("x".repeat(250_000)).unwrap();
    let ballast: Vec<_> = numbered("ballast", 6).into_iter().map(ballast).collect();
    assert_eq!(client.submit_all(&ballast).await.unwrap_err().code(), Some(ErrorCode::Full));
    let errors = || producer.overview()["totals"]["errors"].as_u64().unwrap();
    let (before, queue) = (errors(), client.declare("default").await.unwrap());

    producer.publish("", &queue, br#"{"url":"a"}"#, Default::default());
    let mut worker = Source::Queue.puppet(&client, 1).await;
    eventually("it has been refused twice", || errors() >= before + 2);
    client.cancel(&ballast[0]).await.unwrap();
    assert_eq!(worker.next().await.job.url(), "a");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_workers_job_runs_again_with_no_attempt_spent() {
    let (warren, client) = serving().await;
    let doomed = warren.spawn(&["work", "--", "sleep", "600"]);
    client.submit(Job::new("a").attempts(1)).await.unwrap();
    await_state(&client, "a", State::Running).await;
    let mut heir = Puppet::with_slots(&client, 1);
    doomed.kill();
    let again = heir.next().await;
    assert_eq!((again.job.attempt(), again.job.crashes()), (1, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_frozen_workers_job_is_taken_over_and_its_late_done_is_stale() {
    let ((warren, client), scratch) = (serving().await, Scratch::create().unwrap());
    let script = "touch begun; until [ -e go ]; do sleep 0.05; done; printf older; touch ended";
    let arguments = ["work", "--heartbeat", "3", "--log", "debug", "--", "sh", "-c", script];
    let frozen = warren.launch(warren.command(&arguments).current_dir(&scratch.path));
    client.submit("a").await.unwrap();
    eventually("the run has begun", || scratch.path.join("begun").exists());
    frozen.freeze();
    fs::write(scratch.path.join("go"), "").unwrap();
    eventually("the program has ended", || scratch.path.join("ended").exists());

    let mut heir = Puppet::with_slots(&client, 1);
    heir.next().await.end(Outcome::done_with("newer"));
    assert_eq!(output(&client, "a").await, "newer");
    frozen.thaw();
    frozen.await_log("the report is stale");
    assert!(frozen.log().contains("done=true"), "{}", frozen.log());
    assert_eq!(output(&client, "a").await, "newer");

    heir.close().await;
    client.submit("b").await.unwrap();
    assert_eq!(output(&client, "b").await, "older", "the thawed worker works on");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_that_kills_its_worker_ends_dead_and_takes_no_other_with_it() {
    let (warren, client) = serving().await;
    // The others are still running whenever the poison is, unless they run alone.
    let script = r#"case $WARRENER_URL in poison) sleep 0.2; kill -9 $PPID;; *) sleep 1;; esac"#;
    let mut command = warren.command(&["work", "--concurrency", "4", "--", "sh", "-c", script]);
    client.submit_all(numbered("beside", 3)).await.unwrap();
    client.submit("poison").await.unwrap();

    let mut worker = warren.launch(&mut command);
    eventually_async("every job has ended", async || {
        if !worker.is_running() {
            worker = warren.launch(&mut command);
        }
        let states = client.stats().await.unwrap();
        states[&State::Done] + states[&State::Dead] == 4
    })
    .await;
    assert_eq!(epitaph(&client, "poison").await, "its worker died 5 times while running it");
    assert_eq!(client.stats().await.unwrap()[&State::Done], 3);
}

/// Has two workers die with the job, and keeps it in the paused lane `quarantine`.
async fn quarantine(warren: &Warren, client: &Client, job: Job) {
    client.submit(job.lane("quarantine")).await.unwrap();
    warren.caller().work_as("default", 1).begin();
    let doomed = warren.caller().work_as("default", 1);
    // A second death counts only once a probe has found the worker alive. A rival waits for that.
    warren.caller().ask("start", &doomed.begin().job, "skip");
    client.pause("quarantine", None).await.unwrap();
    drop(doomed);
    await_state(client, "suspect", State::Held).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn waiting_to_run_alone_spends_none_of_a_jobs_run_for() {
    let (warren, client) = serving().await;
    quarantine(&warren, &client, Job::new("suspect").run_for(HOUR)).await;
    let mut worker = Puppet::with_slots(&client, 4);
    client.submit("before").await.unwrap();
    let before = worker.next().await;
    client.resume("quarantine").await.unwrap();
    await_state(&client, "suspect", State::Running).await;
    sleep(SECOND / 10).await;
    assert!(worker.is_quiet());

    let earliest_end = SystemTime::now() + HOUR - SECOND / 100;
    before.done();
    let suspect = worker.next().await;
    assert_eq!((suspect.job.url(), suspect.job.attempt()), ("suspect", 1));
    let has_it_all = async || client.inspect("suspect").await.unwrap().until > Some(earliest_end);
    eventually_async("its whole `run_for` is left", has_it_all).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn run_for_ends_a_hung_handler_after_a_lost_connection_too() {
    let (warren, proxy) = (Warren::serving(), Proxy::to(shared_node().port()));
    let client = builder(&warren, &proxy.url()).connect().await.unwrap();
    let mut worker = Puppet::with_slots(&client, 1);
    client.submit(Job::new("a").run_for(2 * SECOND)).await.unwrap();
    let hung = worker.next().await;
    proxy.refuse();
    hung.dropped().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_that_has_outlived_two_workers_runs_alone() {
    for source in Source::BOTH {
        let (warren, client) = serving().await;
        quarantine(&warren, &client, Job::new("suspect")).await;
        let mut worker = source.puppet(&client, 4).await;
        client.submit("before").await.unwrap();
        let before = worker.next().await;
        client.resume("quarantine").await.unwrap();
        await_state(&client, "suspect", State::Running).await;
        client.submit("after").await.unwrap();
        let mut other = source.puppet(&client, 1).await;
        assert_eq!(other.next().await.job.url(), "after");
        assert!(worker.is_quiet());

        before.done();
        let suspect = worker.next().await;
        assert_eq!((suspect.job.url(), suspect.job.crashes()), ("suspect", 2));
        suspect.done();
        client.submit_all(["one", "two"]).await.unwrap();
        let _together = [worker.next().await, worker.next().await];
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn work_that_ends_while_the_connection_is_lost_is_still_reported() {
    let ((warren, client), proxy) = (serving().await, Proxy::to(shared_node().port()));
    let remote = builder(&warren, &proxy.url()).connect().await.unwrap();
    let mut worker = Puppet::with_slots(&remote, 1);
    client.submit("a").await.unwrap();
    let turn = worker.next().await;

    proxy.refuse();
    soon(turn.job.revoked()).await;
    await_state(&client, "a", State::Queued).await;
    turn.end(Outcome::done_with("meanwhile"));
    proxy.restore();
    assert_eq!(output(&client, "a").await, "meanwhile");
    client.submit("b").await.unwrap();
    assert_eq!(worker.next().await.job.url(), "b");
}

#[tokio::test(flavor = "multi_thread")]
async fn no_old_delivery_is_acked_on_a_new_channel() {
    let (warren, proxy) = (Warren::new(), Proxy::to(shared_node().port()));
    let (coordinator, client) = (warren.serve(&[]), connect(&warren).await);
    let remote = builder(&warren, &proxy.url()).connect().await.unwrap();
    let mut worker = Source::Queue.puppet(&remote, 2).await;
    client.submit("old").await.unwrap();
    let old = worker.next().await;
    proxy.refuse();
    let thief = warren.caller().work_as("default", 0);
    let run = thief.begin();
    thief.report(&run, "done", json!({}));
    drop(thief);

    // Both jobs are the first delivery of their channels, so they have the same tag.
    client.submit("new").await.unwrap();
    proxy.restore();
    let _new = worker.next().await;
    old.done();
    client.submit("later").await.unwrap();
    worker.next().await.done();
    await_state(&client, "later", State::Done).await;

    // With no coordinator to publish a spare copy, only an unacked delivery comes back.
    let witness = warren.caller().work_as("default", 0);
    coordinator.kill();
    proxy.refuse();
    let again = std::iter::repeat_with(|| witness.take()).find(|it| it.json()["url"] == "new");
    assert!(again.is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_waits_for_its_coordinator_and_outlives_its_queue() {
    let warren = Warren::new();
    let client = connect(&warren).await;
    let mut worker = Puppet::with_slots(&client, 1);
    warren.serve(&[]);
    client.submit("first").await.unwrap();
    worker.next().await.done();
    await_state(&client, "first", State::Done).await;

    warren.caller().delete(&warren.name("work.default"));
    client.submit("second").await.unwrap();
    assert_eq!(worker.next().await.job.url(), "second");
}

#[tokio::test(flavor = "multi_thread")]
async fn no_job_is_lost_while_connections_are_cut_again_and_again() {
    let ((warren, client), proxy) = (serving().await, Proxy::to(shared_node().port()));
    let remote = builder(&warren, &proxy.url()).connect().await.unwrap();
    let (proxy, jobs) = (Arc::new(proxy), numbered("a", 600));
    let worker = Worker::new(&remote, "default").concurrency(8).stopped_by(&Stop::new());
    tokio::spawn(worker.run(move |job| {
        if job.url().ends_with("50") && job.crashes() == 0 {
            proxy.cut();
        }
        async { Ok(Outcome::done()) }
    }));
    remote.submit_all(&jobs).await.unwrap();
    let is_done = async || client.stats().await.unwrap()[&State::Done] == 600;
    eventually_async("all are done", is_done).await;
    assert_eq!(state(&remote, "a:599").await, State::Done);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_whose_queue_is_not_allowed_gives_its_jobs_back_and_stops() {
    let warren = Warren::new();
    let strict = warren.serve(&[]);
    let (client, producer) = (connect(&warren).await, warren.caller());
    let queue = format!("own-{}", warren.namespace);
    producer.declare(&queue, Default::default());
    let publish = |job: serde_json::Value| {
        producer.publish("", &queue, job.to_string().as_bytes(), Default::default());
    };
    (0..5).for_each(|n| publish(json!({"url": format!("a:{n}")})));
    let worker = || Puppet::of(Worker::new(&client, "default").queue(&queue).concurrency(2));
    let error = soon(worker().task).await.unwrap().unwrap_err();
    assert_eq!(error.code(), Some(ErrorCode::QueueNotAllowed));
    assert!(error.to_string().contains("--allow-queue"), "{error}");
    eventually("every job is back", || producer.depth(&queue) == Some(5));

    // A message that names a forbidden queue itself is at fault, and must not stop the worker.
    strict.kill();
    warren.serve(&["--allow-queue", &queue]);
    publish(json!({"url": "stray", "queue": "elsewhere"}));
    publish(json!({"url": "a:5"}));
    let mut worker = worker();
    for _ in 0..6 {
        worker.next().await.done();
    }
    worker.close().await;
    assert_eq!(client.stats().await.unwrap()[&State::Done], 6);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_whose_reply_queue_is_deleted_without_notice_connects_again() {
    let (warren, client) = serving().await;
    let mut worker = Puppet::with_slots(&client, 1);
    client.submit("before").await.unwrap();
    worker.next().await.end(Outcome::done_with("before"));
    assert_eq!(output(&client, "before").await, "before");

    // Only the record goes, so the queue's consumer is not cancelled.
    let delete = format!(
        r#"[_|_] = [rabbit_amqqueue:internal_delete(
            case code:which(rabbit_khepri) of non_existing -> Name; _ -> Queue end, <<"test">>)
        || Queue <- rabbit_amqqueue:list(), Name <- [amqqueue:get_name(Queue)],
            string:prefix(element(4, Name), "{}") =/= nomatch]."#,
        warren.name("reply.")
    );
    shared_node().ctl(&["eval", &delete]).unwrap();

    connect(&warren).await.submit("after").await.unwrap();
    worker.next().await.end(Outcome::done_with("after"));
    assert_eq!(output(&client, "after").await, "after");
    worker.close().await;
}
