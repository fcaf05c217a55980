//! Jobs, lanes and events, as a producer or an operator's program sees them.

use std::time::{Duration, SystemTime};

use warrener::{Ending, ErrorCode, Event, Events, Failure, Job, Limit, Outcome, Raw, State};

use crate::{
    HOUR, await_state, builder, connect, epitaph, numbered,
    puppet::Puppet,
    serving, soon, state,
    support::{Proxy, Warren, eventually_async, shared_node},
};

async fn next<T>(events: &mut Events, pick: impl Fn(Event) -> Option<T>) -> T {
    loop {
        if let Some(picked) = pick(soon(events.next()).await.expect("the stream goes on")) {
            return picked;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_is_held_cancelled_buried_and_replayed() {
    let (_warren, client) = serving().await;
    let at = SystemTime::UNIX_EPOCH + Duration::from_secs(4_000_000_000);
    client.submit(Job::new("a").at(at)).await.unwrap();
    let held = client.inspect("a").await.unwrap();
    assert_eq!((held.state, held.until), (State::Held, Some(at)));
    assert_eq!(client.with_wait(Duration::ZERO).result("a").await.unwrap(), Ending::Unfinished);
    assert_eq!(client.replay("a").await.unwrap_err().code(), Some(ErrorCode::NotFound));
    assert_eq!(client.cancel("a").await.unwrap(), State::Held);
    assert_eq!(client.result("a").await.unwrap(), Ending::Absent);

    let mut worker = Puppet::with_slots(&client, 1);
    client.submit("a").await.unwrap();
    worker.next().await.end(Err(Failure::permanent("no such invoice")));
    assert_eq!(epitaph(&client, "a").await, "no such invoice");
    client.replay("a").await.unwrap();
    assert_eq!(worker.next().await.job.attempt(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_raw_job_reaches_a_queue_of_your_own_in_your_format() {
    let warren = Warren::new();
    let (consumer, queue) = (warren.caller(), format!("legacy-{}", warren.namespace));
    warren.serve(&["--allow-queue", &queue]);
    consumer.declare(&queue, Default::default());
    consumer.consume(&queue, 1, Default::default());
    let client = connect(&warren).await;

    let raw = Raw::new([0xff, 0]).content_type("image/gif").header("task", "resize");
    client.submit(Job::new("a").queue(queue).raw(raw)).await.unwrap();
    let delivery = consumer.take();
    assert_eq!(delivery.body, [0xff, 0]);
    assert_eq!(delivery.properties.content_type().as_ref().unwrap().as_str(), "image/gif");
    let refusal = client.submit(Job::new("b").queue("elsewhere")).await.unwrap_err();
    assert_eq!(refusal.code(), Some(ErrorCode::QueueNotAllowed));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_changes_only_what_it_mentions() {
    let (_warren, client) = serving().await;
    client.limit("shop", Limit::new().concurrency(1)).await.unwrap();
    client.limit("shop", Limit::new().rate(1_000.0)).await.unwrap();
    for rate in [0.0, f64::NAN, f64::INFINITY] {
        let refusal = client.limit("shop", Limit::new().rate(rate)).await.unwrap_err();
        assert_eq!(refusal.code(), Some(ErrorCode::BadRequest));
    }
    let mut worker = Puppet::with_slots(&client, 4);
    client.submit_all(numbered("a", 2).into_iter().map(|job| job.lane("shop"))).await.unwrap();
    let _first = worker.next().await;
    assert_eq!(state(&client, "a:1").await, State::Held);

    client.limit("shop", Limit::new().concurrency(None)).await.unwrap();
    assert_eq!(worker.next().await.job.url(), "a:1");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_throttle_pauses_its_lane_alone_and_spends_no_attempt() {
    let (_warren, client) = serving().await;
    let mut events = client.events().await.unwrap();
    let mut worker = Puppet::with_slots(&client, 1);
    client.submit("https://busy.example/").await.unwrap();
    worker.next().await.end(Ok(Outcome::throttled(Some("1800"))));

    let (lane, until) = next(&mut events, |event| match event {
        Event::LanePaused { lane, until, .. } => Some((lane, until)),
        _ => None,
    })
    .await;
    assert_eq!(lane, "busy.example");
    assert!(until > Some(SystemTime::now() + HOUR / 4));
    client.submit_all(["https://busy.example/2", "https://calm.example/"]).await.unwrap();
    let calm = worker.next().await;
    assert_eq!(calm.job.url(), "https://calm.example/");
    calm.done();

    client.resume(&lane).await.unwrap();
    let again = worker.next().await;
    assert_eq!((again.job.url(), again.job.attempt()), ("https://busy.example/", 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn events_tell_of_deaths_dead_jobs_and_new_leaders() {
    let warren = Warren::new();
    let leader = warren.serve(&[]);
    let client = connect(&warren).await;
    let mut events = client.events().await.unwrap();

    let doomed = warren.spawn(&["work", "--", "sleep", "600"]);
    let key = client.submit("a").await.unwrap().key();
    await_state(&client, "a", State::Running).await;
    doomed.kill();
    let held = next(&mut events, |event| match event {
        Event::CallerDied { held, .. } => Some(held),
        _ => None,
    });
    let held: Vec<_> = held.await.into_iter().map(|it| (it.key, it.url, it.state)).collect();
    assert_eq!(held, [(key, "a".to_owned(), State::Running)]);

    let mut worker = Puppet::with_slots(&client, 1);
    worker.next().await.end(Err(Failure::permanent("hopeless")));
    let dead = next(&mut events, |event| match event {
        Event::JobDead { key, error, .. } => Some((key, error)),
        _ => None,
    });
    assert_eq!(dead.await, (key, "hopeless".to_owned()));

    leader.kill();
    warren.serve(&["--name", "heir"]);
    let elected = next(&mut events, |event| match event {
        Event::LeaderElected { leader, .. } => Some(leader),
        _ => None,
    });
    assert_eq!(elected.await, "heir");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_event_stream_outlasts_a_lost_connection() {
    let ((warren, operator), proxy) = (serving().await, Proxy::to(shared_node().port()));
    let client = builder(&warren, &proxy.url()).connect().await.unwrap();
    let mut events = client.events().await.unwrap();
    proxy.cut();
    let heard = tokio::spawn(async move {
        next(&mut events, |event| matches!(event, Event::LaneReopened { .. }).then_some(())).await
    });
    eventually_async("an event is heard", async || {
        operator.pause("shop", None).await.unwrap();
        operator.resume("shop").await.unwrap();
        heard.is_finished()
    })
    .await;
    heard.await.unwrap();
}
