//! Closing and halting.

use warrener::{Client, Job, State, Worker};

use crate::{
    HOUR, SECOND, await_state, connect, output,
    puppet::{Puppet, Source},
    serving, state,
    support::{Scratch, Warren, eventually},
};

/// The job goes to another worker at once, and nothing counts against it.
async fn assert_given_back(client: &Client, url: &str) {
    let again = Puppet::with_slots(client, 1).next().await;
    assert_eq!((again.job.url(), again.job.attempt(), again.job.crashes()), (url, 1, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn closing_takes_no_more_jobs_and_waits_for_the_running() {
    for source in Source::BOTH {
        let (_warren, client) = serving().await;
        let mut worker = Puppet::of(source.worker(&client, 2).await.close_for(HOUR));
        client.submit("running").await.unwrap();
        let running = worker.next().await;

        worker.stop.close();
        client.submit("late").await.unwrap();
        assert_given_back(&client, "late").await;
        assert!(!worker.task.is_finished() && !running.job.is_revoked());
        running.done();
        worker.stopped().await;
        assert_eq!(state(&client, "running").await, State::Done);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn halting_a_deadline_and_dropping_each_give_the_running_job_back() {
    let (_warren, client) = serving().await;
    let ways: [(_, fn(&Puppet)); 3] = [
        (HOUR, |worker| worker.stop.halt()),
        (SECOND / 10, |worker| worker.stop.close()),
        (HOUR, |worker| worker.task.abort()),
    ];
    client.submit(Job::new("a").attempts(1)).await.unwrap();
    for (close_for, stop) in ways {
        let mut worker = Puppet::of(Worker::new(&client, "default").close_for(close_for));
        let turn = worker.next().await;
        let job = turn.job.clone();
        assert_eq!((job.attempt(), job.crashes()), (1, 0));
        stop(&worker);
        turn.dropped().await;
        await_state(&client, "a", State::Queued).await;
        assert!(job.is_revoked(), "work that the handler handed to a thread must learn of it");
    }
    assert_given_back(&client, "a").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_stops_although_no_coordinator_answers() {
    let warren = Warren::new();
    let coordinator = warren.serve(&[]);
    let client = connect(&warren).await;
    let mut worker = Puppet::with_slots(&client, 1);
    client.submit("a").await.unwrap();
    let _running = worker.next().await;
    coordinator.kill();

    Puppet::with_slots(&client, 1).close().await;
    worker.stop.halt();
    worker.stopped().await;
    warren.serve(&[]);
    assert_given_back(&client, "a").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_first_signal_closes_and_the_second_halts() {
    let ((warren, client), scratch) = (serving().await, Scratch::create().unwrap());
    let script = r#"touch "$WARRENER_URL.begun"
        until [ -e "$WARRENER_URL" ]; do sleep 0.05; done; printf finished"#;
    let arguments = ["work", "--concurrency", "2", "--close-for", "1h", "--", "sh", "-c", script];
    let worker = warren.launch(warren.command(&arguments).current_dir(&scratch.path));
    client.submit_all(["short", "endless"]).await.unwrap();
    for mark in ["short.begun", "endless.begun"] {
        eventually("the program has begun", || scratch.path.join(mark).exists());
    }

    worker.terminate();
    worker.await_log("closing");
    std::fs::write(scratch.path.join("short"), "").unwrap();
    assert_eq!(output(&client, "short").await, "finished");
    assert!(worker.is_running());

    worker.interrupt();
    worker.wait().success();
    assert_given_back(&client, "endless").await;
}
