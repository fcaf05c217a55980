//! The fast inbox, early claims and compact calls. How fast they are is for the benchmarks.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures_util::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use tokio::time::timeout;
use warrener::{Client, ErrorCode, Job, Limit, Outcome, State, Stop, Submission, Worker};

use crate::{
    connect, numbered, output,
    puppet::Puppet,
    serving, soon,
    support::{Warren, eventually, eventually_async},
};

async fn count(client: &Client, state: State) -> u64 {
    client.stats().await.unwrap()[&state]
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_client_needs_no_durable_inbox() {
    let (warren, client) = serving().await;
    let (caller, hasty) = (warren.caller(), client.with_timeout(4 * crate::SECOND));
    let (inbox, exchange, channel) =
        (warren.name("rpc"), &*warren.namespace, caller.spare_channel());
    // A client stays with the durable inbox for a while if that is slow to name the fast one.
    eventually_async("a call is answered with the inbox unbound", async || {
        for job in numbered("warm", 20) {
            client.submit(job).await.unwrap();
        }
        let (inbox, rpc) = (|| inbox.as_str().into(), || "rpc".into());
        // A call that went there would be lost, and resent only after its timeout.
        channel.queue_unbind(inbox(), exchange.into(), rpc(), Default::default()).await.unwrap();
        let is_answered = hasty.submit("a").await.is_ok();
        let (options, arguments) = Default::default();
        channel.queue_bind(inbox(), exchange.into(), rpc(), options, arguments).await.unwrap();
        is_answered
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_keep_their_order_while_leaders_are_killed_and_frozen() {
    let warren = Warren::new();
    let flags = ["--heartbeat", "2"];
    let mut leader = warren.serve(&flags);
    let client = connect(&warren).await;
    client.limit("line", Limit::new().ordered(true)).await.unwrap();
    for round in 0..4 {
        let standby = warren.serve(&flags);
        for _ in 0..20 {
            client.ping().await.unwrap();
        }
        let mut submits = FuturesUnordered::new();
        let mut answers = Vec::new();
        for number in 0..40 {
            if number == 20 && round % 2 == 0 {
                leader.kill();
            } else if number == 20 {
                leader.freeze();
            }
            submits.push(client.submit(Job::new(format!("{}", round * 40 + number)).lane("line")));
            // Each leaves in a message of its own while the window lets it.
            answers.extend(timeout(crate::SECOND / 1_000, submits.next()).await.ok().flatten());
        }
        answers.extend(submits.collect::<Vec<_>>().await);
        assert!(answers.iter().all(Result::is_ok));
        leader.kill();
        leader = standby;
    }
    let mut worker = Puppet::with_slots(&client, 1);
    for number in 0..160 {
        let turn = worker.next().await;
        assert_eq!(turn.job.url(), number.to_string());
        turn.done();
    }
}

/// A worker with one slot whose jobs take no time, but for its 1,000th, which waits for the lock.
struct Quick {
    ran: Arc<Mutex<Vec<String>>>,
    lock: Arc<tokio::sync::Mutex<()>>,
    most_running: Arc<AtomicUsize>,
    stop: Stop,
}

impl Quick {
    fn start(client: &Client) -> Quick {
        let quick = Quick {
            ran: Arc::default(),
            lock: Arc::default(),
            most_running: Arc::default(),
            stop: Stop::new(),
        };
        let (ran, lock, running) =
            (quick.ran.clone(), quick.lock.clone(), Arc::new(AtomicUsize::new(0)));
        let most = quick.most_running.clone();
        tokio::spawn(Worker::new(client, "default").stopped_by(&quick.stop).run(move |job| {
            let (ran, lock, running, most) =
                (ran.clone(), lock.clone(), running.clone(), most.clone());
            async move {
                most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
                ran.lock().unwrap().push(job.url().to_owned());
                if ran.lock().unwrap().len() == 1_000 {
                    drop(lock.lock().await);
                }
                running.fetch_sub(1, SeqCst);
                Ok(Outcome::done())
            }
        }));
        quick
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn short_jobs_are_claimed_early_and_still_run_one_at_a_time_and_once() {
    let (_warren, client) = serving().await;
    let jobs = numbered("job", 3_000);
    client.submit_all(&jobs).await.unwrap();
    let (worker, mut most_claimed) = (Quick::start(&client), 0);
    eventually_async("all are done", async || {
        let states = client.stats().await.unwrap();
        most_claimed = most_claimed.max(states[&State::Running]);
        states[&State::Done] == 3_000
    })
    .await;
    assert!(most_claimed > 2, "{most_claimed}");
    assert_eq!((worker.most_running.load(SeqCst), worker.ran.lock().unwrap().len()), (1, 3_000));
    worker.stop.halt();
}

#[tokio::test(flavor = "multi_thread")]
async fn jobs_that_were_claimed_behind_a_long_one_go_to_an_idle_worker_unblamed() {
    let (warren, client) = serving().await;
    let worker = Quick::start(&client);
    let held = worker.lock.lock().await;
    client.submit_all(numbered("job", 1_300)).await.unwrap();
    eventually("it is stuck", || worker.ran.lock().unwrap().len() == 1_000);
    let other = Worker::new(&connect(&warren).await, "default").stopped_by(&worker.stop);
    tokio::spawn(other.run(async |job| Outcome::done_with((job.attempt(), job.crashes()))));
    eventually_async("the others are done", async || count(&client, State::Done).await == 1_299)
        .await;
    let ran = worker.ran.lock().unwrap().clone();
    for url in (0..1_300).map(|number| format!("job:{number}")).filter(|url| !ran.contains(url)) {
        assert_eq!(output(&client, &url).await, serde_json::json!([1, 0]));
    }
    drop(held);
    worker.stop.halt();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_of_alike_jobs_is_answered_as_each_would_be_alone() {
    let (_warren, client) = serving().await;
    let jobs: Vec<_> =
        (0..2_500).map(|n| Job::new(format!("https://A.test/{n}#x")).payload(7).unwrap()).collect();
    client.done_all(&jobs[..100]).await.unwrap();
    let first = client.submit_all(&jobs).await.unwrap();
    assert!(first.iter().map(Submission::is_accepted).eq((0..2_500).map(|n| n >= 100)));
    let alone = soon(try_join_all(jobs.iter().map(|job| client.submit(job)))).await.unwrap();
    assert_eq!(client.submit_all(&jobs).await.unwrap(), alone);

    client.limit("b.test", Limit::new().budget(30)).await.unwrap();
    let refusal =
        client.submit_all((0..50).map(|n| format!("https://b.test/{n}"))).await.unwrap_err();
    assert_eq!(refusal.code(), Some(ErrorCode::OverBudget));
    assert!(refusal.to_string().starts_with("the job at index 30:"), "{refusal}");
}
