//! What a worker does with its jobs when nothing else goes wrong.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use serde_json::json;
use warrener::{Error, Failure, Job, Outcome, State, Stop, Verdict, Worker};

use crate::{
    HOUR, SECOND, await_state, connect, epitaph, numbered, output,
    puppet::{Puppet, Source},
    serving, soon, state,
    support::{Warren, eventually},
};

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_gets_its_job_typed_and_each_retry_a_greater_token() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Order {
        id: u128,
    }
    let (_warren, client) = serving().await;
    let job = Job::new("HTTP://Example.org/a#b").processor("pack").backoff(Duration::ZERO);
    let job = job.payload(Order { id: u128::MAX }).unwrap();
    let key = client.submit(&job).await.unwrap().key();
    let mut worker = Puppet::with_slots(&client, 1);

    let first = worker.next().await;
    let (run, token) = (&first.job, first.job.token());
    assert_eq!((run.url(), run.processor(), run.key()), (job.url.as_str(), "pack", key));
    assert_eq!((run.payload().unwrap(), run.attempt()), (Order { id: u128::MAX }, 1));
    let misfit = run.payload::<String>().unwrap_err();
    first.end(Err(misfit.into()));

    let second = worker.next().await;
    assert!(second.job.token() > token && second.job.attempt() == 2);
    let error = client.inspect(&job).await.unwrap().error.unwrap();
    assert!(error.starts_with("the job's `payload` does not fit"), "{error}");
    second.end(Outcome::done_with(["packed"]));
    assert_eq!(output(&client, &job).await, json!(["packed"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outcome_may_shorten_freshness_or_give_the_job_back() {
    let (_warren, client) = serving().await;
    let mut worker = Puppet::with_slots(&client, 1);
    client.submit(Job::new("a").fresh_for(HOUR)).await.unwrap();
    worker.next().await.end(Ok(Outcome::released()));
    worker.next().await.end(Ok(Outcome::throttled_for(Duration::from_millis(1))));
    let third = worker.next().await;
    assert_eq!(third.job.attempt(), 1);
    third.end(Ok(Outcome::done().fresh_for(Duration::ZERO)));
    await_state(&client, "a", State::Absent).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn as_many_jobs_run_as_there_are_slots_and_the_rest_are_left_to_others() {
    for source in Source::BOTH {
        let (_warren, client) = serving().await;
        client.submit_all(numbered("a", 5)).await.unwrap();
        let mut busy = source.puppet(&client, 3).await;
        let running = [busy.next().await, busy.next().await, busy.next().await];
        let mut idle = source.puppet(&client, 3).await;
        idle.next().await.done();
        idle.next().await.done();
        running.into_iter().for_each(|turn| turn.done());
        busy.close().await;
        idle.close().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn jobs_fetched_ahead_of_a_slow_one_are_given_back() {
    for source in Source::BOTH {
        let (_warren, client) = serving().await;
        let mut first = source.puppet(&client, 1).await;
        client.submit_all(numbered("a", 53)).await.unwrap();
        for _ in 0..50 {
            first.next().await.done();
        }
        let slow = first.next().await;
        let mut second = source.puppet(&client, 1).await;
        second.next().await.done();
        second.next().await.done();
        slow.done();
        first.close().await;
        second.close().await;
        assert_eq!(client.stats().await.unwrap()[&State::Done], 53);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn two_workers_run_thousands_of_jobs_once_each_and_ack_them_all() {
    let (warren, client) = serving().await;
    let (stop, seen, jobs) = (Stop::new(), Arc::new(Mutex::new(Vec::new())), numbered("a", 3_000));
    let mut workers = Vec::new();
    for source in Source::BOTH {
        let worker = source.worker(&connect(&warren).await, 32).await;
        let seen = seen.clone();
        workers.push(tokio::spawn(worker.stopped_by(&stop).run(move |job| {
            seen.lock().unwrap().push(job.key());
            async { Ok(Outcome::done()) }
        })));
    }
    client.submit_all(&jobs).await.unwrap();
    eventually("all have run", || seen.lock().unwrap().len() >= jobs.len());
    // A channel keeps acks back while its queue is behind, and drops them if it then closes.
    client.submit("last").await.unwrap();
    client.result("last").await.unwrap();
    stop.close();
    for worker in workers {
        soon(worker).await.unwrap().unwrap();
    }
    let seen = std::mem::take(&mut *seen.lock().unwrap());
    assert_eq!((seen.len(), BTreeSet::from_iter(&seen).len()), (3_001, 3_001));
    assert_eq!(client.stats().await.unwrap()[&State::Done], 3_001);
    assert_eq!(warren.caller().depth(&warren.name("work.default")), Some(0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_panic_fails_only_its_job_and_hooks_see_it() {
    let (_warren, client) = serving().await;
    let trace = Arc::new(Mutex::new(Vec::new()));
    let mut worker = Worker::new(&client, "default").stopped_by(&Stop::new());
    for name in ["outer", "inner"] {
        let trace = trace.clone();
        worker = worker.around(move |job, next| {
            let trace = trace.clone();
            async move {
                trace.lock().unwrap().push(format!("{name} {}", job.url()));
                next.run(job).await.map_err(|why| Failure::permanent(format!("{name}: {why}")))
            }
        });
    }
    tokio::spawn(worker.run(|job| async move {
        assert!(job.url() == "good", "{} is cursed", job.url());
        Outcome::done_with("fine")
    }));
    client.submit_all(["bad", "good"]).await.unwrap();
    assert_eq!(epitaph(&client, "bad").await, "outer: inner: the handler panicked: bad is cursed");
    assert_eq!(output(&client, "good").await, "fine");
    assert_eq!(*trace.lock().unwrap(), ["outer bad", "inner bad", "outer good", "inner good"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_revoked_handler_is_told_and_dropped_if_it_goes_on() {
    let (_warren, client) = serving().await;
    let mut worker = Puppet::with_slots(&client, 2);
    client.submit("cancelled").await.unwrap();
    let cancelled = worker.next().await;
    assert!(!cancelled.job.is_revoked());
    client.cancel("cancelled").await.unwrap();
    soon(cancelled.job.revoked()).await;
    cancelled.done();

    client.submit(Job::new("hung").run_for(SECOND / 4).backoff(Duration::ZERO)).await.unwrap();
    worker.next().await.dropped().await;
    let retry = worker.next().await;
    assert_eq!((retry.job.url(), retry.job.attempt()), ("hung", 2));
    assert_eq!(state(&client, "cancelled").await, State::Absent);
}

#[tokio::test(flavor = "multi_thread")]
async fn unreadable_deliveries_are_set_aside_and_the_worker_goes_on() {
    for source in Source::BOTH {
        let (warren, client) = serving().await;
        let (caller, queue) = (warren.caller(), client.declare("default").await.unwrap());
        let deep = format!(r#"{{"url":"a","payload":{}{}}}"#, "[".repeat(99), "]".repeat(99));
        let bodies: [&[u8]; 7] = [
            b"\xff\xfe",
            b"",
            b"{\"url\":",
            br#"["a", "", null, null, null, null, null]"#,
            br#"{"link":"a"}"#,
            br#"{"url":"a","attempts":"many"}"#,
            deep.as_bytes(),
        ];
        bodies.iter().for_each(|body| caller.publish("", &queue, body, Default::default()));
        client.submit("good").await.unwrap();

        let mut worker = source.puppet(&client, 1).await;
        assert_eq!(worker.next().await.job.url(), "good");
        eventually("all are set aside", || caller.depth(&warren.name("rejected")) == Some(7));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_that_its_producer_published_is_retried_in_its_own_queue() {
    let warren = Warren::new();
    let (producer, queue) = (warren.caller(), format!("own-{}", warren.namespace));
    warren.serve(&["--allow-queue", &queue]);
    producer.declare(&queue, Default::default());
    let client = connect(&warren).await;
    let Ok(Verdict::Granted(claim)) = client.request("a").await else { panic!() };
    producer.publish("", &queue, br#" {"url":"a","backoff":0} "#, Default::default());
    claim.queued().await.unwrap();

    let mut worker = Puppet::of(Worker::new(&client, "default").queue(queue));
    worker.next().await.end(Err("not yet".into()));
    worker.next().await.end(Outcome::done_with(2));
    assert_eq!(output(&client, "a").await, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_that_cannot_work_says_why() {
    let (_warren, client) = serving().await;
    let why = async |worker| soon(Puppet::of(worker).task).await.unwrap().unwrap_err().to_string();
    let worker = || Worker::new(&client, "default");
    assert!(why(Worker::new(&client, "a b")).await.contains("`worker` names a queue"));
    assert!(why(worker().concurrency(0)).await.contains("from 1 to 10,000"));
    assert!(why(worker().queue("missing")).await.contains("no queue 'missing'"));

    let orphan = Puppet::of(worker());
    client.close().await;
    assert!(matches!(soon(orphan.task).await.unwrap(), Err(Error::Closed)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_jobs_log_has_its_origin_and_key_and_no_more_of_its_url() {
    let (warren, client) = serving().await;
    let script = r#"echo "cannot post to $WARRENER_URL" >&2; exit 65"#;
    let worker = warren.spawn(&["work", "--log", "trace", "--", "sh", "-c", script]);
    let key = client.submit("https://hooks.test/s3cret?token=s3cret").await.unwrap().key();
    worker.await_log("failed");
    let log = worker.log();
    let line = log.lines().find(|line| line.contains("failed")).unwrap();
    assert!(line.contains("https://hooks.test") && line.contains(&key.to_string()), "{log}");
    assert!(!log.contains("s3cret"), "{log}");
}
