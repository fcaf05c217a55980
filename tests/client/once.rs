//! A call takes effect once, though its leader goes.

use std::{sync::mpsc, time::Duration};

use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::json;
use warrener::{Job, Outcome, State, Stop, Worker};

use crate::{
    HOUR, connect, numbered, soon, state,
    support::{Warren, eventually_async},
};

/// The leader acks the durable inbox a little late, so its heir is given the `cancel_lane` again.
#[tokio::test(flavor = "multi_thread")]
async fn a_cancel_that_is_delivered_again_spares_a_job_from_the_fast_inbox() {
    let warren = Warren::new();
    let (mut leader, caller) = (warren.serve(&[]), warren.caller());
    let client = connect(&warren).await;
    for round in ["a", "b", "c", "d", "e"] {
        let standby = warren.serve(&[]);
        client.submit(Job::new(format!("old:{round}")).lane(round).delay(HOUR)).await.unwrap();
        let fast_inbox = caller.ping()["fast_inbox"].as_str().unwrap().to_owned();
        let submit = json!({"op": "submit", "job": {"url": round, "lane": round, "delay": "1h"}});

        caller.expect("ok", json!({"op": "cancel_lane", "lane": round}));
        let body = submit.to_string();
        caller.publish(&warren.namespace, &fast_inbox, body.as_bytes(), caller.properties(round));
        assert_eq!(caller.answer(round)["status"], "accepted");
        leader.kill();
        leader = standby;

        leader.await_log("leading");
        let old = json!({"url": format!("old:{round}")});
        caller.await_state(&old, "absent");
        assert_eq!(state(&client, round).await, State::Held);
    }
}

/// With no freshness, a `submit` that was applied twice would be a duplicate, or would run twice.
#[tokio::test(flavor = "multi_thread")]
async fn each_submit_is_accepted_and_runs_once_while_leaders_stop_and_die() {
    let warren = Warren::new();
    let (mut leader, client) = (warren.serve(&[]), connect(&warren).await);
    let (stop, (note_run, ran)) = (Stop::new(), mpsc::channel());
    let worker = Worker::new(&client, "default").concurrency(8).stopped_by(&stop);
    let worker = tokio::spawn(worker.run(move |job| {
        note_run.send(job.url().to_owned()).unwrap();
        async { Ok(Outcome::done()) }
    }));
    let mut accepted = Vec::new();
    for (round, signal) in [Signal::TERM, Signal::KILL].repeat(2).into_iter().enumerate() {
        let standby = warren.serve(&[]);
        let produce = async |producer| {
            let jobs = numbered(&format!("{round}:{producer}"), 30);
            for (number, job) in jobs.iter().enumerate() {
                if (producer, number) == (0, 20) {
                    leader.signal(signal);
                }
                let answer = client.submit(job.clone().fresh_for(Duration::ZERO)).await.unwrap();
                assert!(answer.is_accepted(), "{}: {answer:?}", job.url);
            }
            jobs
        };
        accepted.extend(soon(join_all((0..8).map(produce))).await.concat());
        leader.wait();
        leader = standby;
    }
    let is_idle = async || client.stats().await.unwrap().values().all(|count| *count == 0);
    eventually_async("every job has ended", is_idle).await;
    stop.close();
    soon(worker).await.unwrap().unwrap();

    let mut ran = Vec::from_iter(ran.try_iter());
    ran.sort();
    accepted.sort_by(|a, b| a.url.cmp(&b.url));
    assert_eq!(ran, Vec::from_iter(accepted.into_iter().map(|job| job.url)));
}
