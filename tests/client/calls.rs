//! How calls travel: together, in order, and again until they are answered.

use futures_util::future::{join_all, try_join_all};
use lapin::types::FieldTable;
use serde_json::{Value, json};
use warrener::{ErrorCode, Job, State, Verdict};

use crate::{
    HOUR, await_state, builder, connect, numbered, serving, soon, state,
    support::{Caller, Proxy, Warren, block_on, eventually, shared_node},
};

/// A caller whose deliveries are copies of every message that is sent to the coordinator.
fn wiretap(warren: &Warren) -> Caller {
    let (caller, queue) = (warren.caller(), warren.name("tap"));
    caller.declare(&queue, FieldTable::default());
    let (exchange, (options, arguments)) = (warren.namespace.as_str(), Default::default());
    let (from, to) = (exchange.into(), queue.as_str().into());
    block_on(caller.channel.queue_bind(to, from, "rpc".into(), options, arguments)).unwrap();
    caller.consume(&queue, 0, FieldTable::default());
    caller
}

/// The next batch of a client. Coordinators send messages of their own this way too.
fn next_batch(tap: &Caller) -> (String, Vec<Value>) {
    loop {
        let delivery = tap.take();
        if let Ok(calls) = serde_json::from_slice(&delivery.body) {
            return (delivery.properties.correlation_id().as_ref().unwrap().to_string(), calls);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_calls_share_messages_and_keep_their_order() {
    let warren = Warren::new();
    let (coordinator, tap) = (warren.serve(&[]), wiretap(&warren));
    let client = connect(&warren).await;
    let jobs = numbered("page", 500);

    coordinator.freeze();
    let mut calls: Vec<_> = jobs.iter().map(|job| Box::pin(client.submit(job))).collect();
    for call in &mut calls {
        assert!(futures_util::FutureExt::now_or_never(call).is_none());
    }
    coordinator.thaw();
    assert!(try_join_all(calls).await.unwrap().iter().all(|answer| answer.is_accepted()));

    let (mut ids, mut urls) = (Vec::new(), Vec::new());
    while urls.len() < jobs.len() {
        let (id, calls) = next_batch(&tap);
        if !ids.contains(&id) {
            ids.push(id);
            urls.extend(calls.iter().map(|call| call["job"]["url"].clone()));
        }
    }
    assert_eq!(urls, jobs.iter().map(|job| json!(job.url)).collect::<Vec<_>>());
    assert!(ids.len() <= 4, "{} messages", ids.len());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_call_is_sent_again_as_the_same_call() {
    let warren = Warren::new();
    let (coordinator, tap) = (warren.serve(&[]), wiretap(&warren));
    let client = connect(&warren).await.with_timeout(HOUR);
    coordinator.kill();
    tap.delete(&warren.name("rpc"));

    let request = tokio::spawn(async move { client.request("a").await });
    let lost = next_batch(&tap);
    warren.serve(&[]);
    assert!(matches!(soon(request).await.unwrap(), Ok(Verdict::Granted(_))));
    assert_eq!(next_batch(&tap), lost);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_that_would_spoil_its_batch_fails_alone() {
    let (_warren, client) = serving().await;
    let deep = (0..70).fold(json!(0), |inner, _| json!([inner]));
    let jobs = [
        Job::new("before"),
        Job::new("deep").payload(deep).unwrap(),
        Job::new("huge").payload("x".repeat(5 << 20)).unwrap(),
        Job::new("odd").worker("no spaces"),
        Job::new("after"),
    ];
    let answers = join_all(jobs.iter().map(|job| client.submit(job))).await;
    let codes: Vec<_> = answers.iter().map(|answer| answer.as_ref().err()?.code()).collect();
    let (large, bad) = (Some(ErrorCode::TooLarge), Some(ErrorCode::BadRequest));
    assert_eq!(codes, [None, large, large, bad, None]);
    assert_eq!(client.stats().await.unwrap()[&State::Queued], 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_may_be_longer_and_larger_than_any_message() {
    let (_warren, client) = serving().await;
    let client = client.with_timeout(crate::support::PATIENCE);
    let heavy = |job: Job| job.payload("x".repeat(200 << 10)).unwrap();
    let mut jobs: Vec<_> = numbered("heavy", 25).into_iter().map(heavy).collect();
    jobs.extend((0..10_500).map(|n| Job::new(format!("light:{}", n % 500))));

    let answers = client.submit_all(jobs.into_iter().map(|job| job.delay(HOUR))).await.unwrap();
    assert_eq!(answers.len(), 10_525);
    for (index, answer) in answers.iter().enumerate().skip(25) {
        assert_eq!(answer.is_accepted(), index < 525);
        assert_eq!(answer.key(), answers[25 + (index - 25) % 500].key());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusal_in_a_list_names_its_place_and_stops_no_other() {
    let (_warren, client) = serving().await;
    let error = client.submit_all(["a", "", "c"]).await.unwrap_err();
    assert_eq!(error.code(), Some(ErrorCode::BadRequest));
    assert!(error.to_string().starts_with("the job at index 1: `url` is empty"), "{error}");
    assert_eq!(state(&client, "c").await, State::Queued);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_of_leader_is_only_a_delay() {
    let warren = Warren::new();
    let leader = warren.serve(&[]);
    warren.serve(&[]);
    let client = connect(&warren).await;
    let before = client.ping().await.unwrap().epoch;
    let Verdict::Granted(claim) = client.request("a").await.unwrap() else { panic!() };
    let rival = client.clone();
    let waiting = tokio::spawn(async move { rival.request("a").await });
    crate::claims::await_waiters(&client, "a", 1).await;

    leader.kill();
    claim.queued().await.unwrap();
    assert!(matches!(soon(waiting).await.unwrap(), Ok(Verdict::Duplicate(_))));
    assert!(client.ping().await.unwrap().epoch > before);
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_lost_connection_the_client_is_a_new_caller() {
    let (warren, proxy) = (Warren::serving(), Proxy::to(shared_node().port()));
    let client = builder(&warren, &proxy.url()).connect().await.unwrap();
    let Verdict::Granted(old) = client.request("a").await.unwrap() else { panic!() };
    let first = client.inspect("a").await.unwrap().holder.unwrap();

    proxy.refuse();
    soon(old.revoked()).await;
    let caller = warren.caller();
    eventually("the old caller is gone", || !caller.exists(&first));
    let (verdict, ()) = tokio::join!(client.request("a"), async { proxy.restore() });
    let Verdict::Granted(new) = verdict.unwrap() else { panic!() };

    assert!(new.token() > old.token());
    assert_ne!(client.inspect("a").await.unwrap().holder.unwrap(), first);
    drop(old);
    new.queued().await.unwrap();
    await_state(&client, "a", State::Queued).await;
}
