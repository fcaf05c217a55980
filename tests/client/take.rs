//! Jobs that are taken from the leader, and come through no queue.

use std::time::Duration;

use serde_json::json;
use warrener::{Client, Job, Lease, Outcome, State};

use crate::{
    await_state, epitaph, numbered, output,
    puppet::Puppet,
    serving, soon, state,
    support::{block_on, eventually, shared_node},
};

async fn take_one(client: &Client) -> Lease {
    soon(client.take("default", 1)).await.unwrap().pop().expect("a job")
}

fn url(lease: &Lease) -> String {
    lease.job().unwrap().url
}

#[tokio::test(flavor = "multi_thread")]
async fn take_gives_up_to_its_count_and_a_dropped_lease_gives_its_job_back() {
    let (_warren, client) = serving().await;
    assert!(client.with_wait(Duration::ZERO).take("default", 2).await.unwrap().is_empty());
    client.submit_all(numbered("a", 3)).await.unwrap();
    let mut leases = client.take("default", 2).await.unwrap();
    assert_eq!(Vec::from_iter(leases.iter().map(url)), ["a:0", "a:1"]);
    assert_eq!(state(&client, "a:1").await, State::Running);

    leases.remove(0).report(Outcome::done_with(7)).await.unwrap();
    assert_eq!(output(&client, "a:0").await, 7);
    let _last = take_one(&client).await;
    drop(leases);
    let again = take_one(&client).await;
    assert_eq!((url(&again), again.attempt(), again.crashes()), ("a:1".into(), 1, 0));
    assert!(client.take("default", 1_001).await.unwrap_err().to_string().contains("1,000"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_consumes_no_queue_and_an_urgent_job_overtakes_its_backlog() {
    let (warren, client) = serving().await;
    client.submit_all(numbered("a", 300)).await.unwrap();
    let mut worker = Puppet::with_slots(&client, 1);
    let first = worker.next().await;
    client.submit(Job::new("urgent").priority(9)).await.unwrap();
    first.done();
    assert_eq!(worker.next().await.job.url(), "urgent");

    let listed = shared_node().ctl(&["list_consumers", "queue_name", "consumer_tag"]).unwrap();
    let queue = warren.name("work.default");
    let consumers = Vec::from_iter(listed.lines().filter(|line| line.starts_with(&queue)));
    assert!(matches!(consumers[..], [leader] if leader.contains("for takers")), "{consumers:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_taker_that_is_not_bound_is_told_so_and_costs_a_job_nothing() {
    let (warren, client) = serving().await;
    let (caller, take) = (warren.caller(), json!({"op": "take", "worker": "default"}));
    client.submit_all(["first", "second"]).await.unwrap();
    assert_eq!(caller.call(take.clone())["code"], "not_bound");
    let caller = caller.bound_to("default");
    assert_eq!(caller.call(take.clone())["runs"][0]["job"]["url"], "first");

    // The leader remembers the binding, so it claims the job, and the broker returns the answer.
    let (queue, exchange) = (|| caller.reply_queue.as_str().into(), warren.name("work.default"));
    block_on(caller.channel.queue_unbind(queue(), exchange.into(), queue(), Default::default()))
        .unwrap();
    assert_eq!(caller.call(take)["code"], "not_bound");
    assert_eq!(caller.notice()["reason"], "unreachable");
    let second = take_one(&client).await;
    assert_eq!((url(&second), second.attempt(), second.crashes()), ("second".into(), 1, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_that_its_producer_published_reaches_a_taker_whatever_its_flow_says() {
    let (warren, client) = serving().await;
    let (producer, queue) = (warren.caller(), client.declare("default").await.unwrap());
    let jobs = [
        json!({"url": "number", "flow": 3}),
        json!({"url": "part", "flow": {"id": "x"}}),
        json!({"url": "good", "queue": null, "processor": null, "payload": 7, "backoff": 0}),
    ];
    for job in jobs {
        producer.publish("", &queue, job.to_string().as_bytes(), Default::default());
    }
    let mut worker = Puppet::with_slots(&client, 1);
    worker.next().await.end(Err("not yet".into()));
    let retry = worker.next().await;
    let run = &retry.job;
    assert_eq!((run.url(), run.attempt(), run.payload().unwrap()), ("good", 2, 7));
    for url in ["number", "part"] {
        assert_eq!(epitaph(&client, url).await, "it is not a job");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_purge_before_any_worker_has_come_loses_no_job() {
    let (warren, client) = serving().await;
    let (caller, queue) = (warren.caller(), warren.name("work.default"));
    client.submit_all(numbered("a", 3)).await.unwrap();
    eventually("they are in the queue", || caller.depth(&queue) == Some(3));
    block_on(caller.channel.queue_purge(queue.into(), Default::default())).unwrap();

    let mut worker = Puppet::with_slots(&client, 1);
    for _ in 0..3 {
        worker.next().await.done();
    }
    for job in numbered("a", 3) {
        await_state(&client, job, State::Done).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_result_that_cannot_be_json_is_dropped_and_its_job_is_done() {
    let (warren, client) = serving().await;
    let mut worker = Puppet::with_slots(&client, 1);
    client.submit("a").await.unwrap();
    worker.next().await.end(Outcome::done_with([f64::NAN]));
    crate::assert_result_dropped(&warren, "a");
}
