//! `warrener work --http --endpoints FILE`, against receivers that the test runs on loopback.

use std::{fs, path::PathBuf, time::Duration};

use axum::response::IntoResponse;
use serde_json::json;
use standardwebhooks::Webhook;
use warrener::{Client, Job, Limit, State};

use crate::{
    await_state, connect,
    http::{LOOPBACK, give_up, status},
    output,
    site::{Site, Visit},
    support::{Process, Scratch, Warren},
};

const OLD: &str = "whsec_b2xkIG9sZCBvbGQgb2xkIG9sZCBvbGQgb2xk";
const NEW: &str = "whsec_bmV3IG5ldyBuZXcgbmV3IG5ldyBuZXcgbg==";
const LANE: &str = "customer:7";

struct Sender {
    client: Client,
    worker: Process,
    file: PathBuf,
    warren: Warren,
    _scratch: Scratch,
}

impl Sender {
    async fn start(endpoint: &str) -> Sender {
        let (warren, scratch) = (Warren::new(), Scratch::create().unwrap());
        let file = scratch.path.join("endpoints.toml");
        fs::write(&file, format!("['{LANE}']\n{endpoint}")).unwrap();
        warren.serve(&["--no-breaker"]);
        let work = ["work", "--log=debug", "--http", "--endpoints", file.to_str().unwrap()];
        let worker = warren.spawn(&[&work[..], &LOOPBACK].concat());
        // It must have read the file before a test changes it.
        worker.await_log("working");
        Sender { client: connect(&warren).await, worker, file, warren, _scratch: scratch }
    }

    fn save(&self, endpoint: &str) {
        fs::write(&self.file, format!("['{LANE}']\n{endpoint}")).unwrap();
    }

    async fn deliver(&self, job: Job) {
        self.client.submit(&job).await.unwrap();
        output(&self.client, job).await;
    }
}

fn event(number: u32) -> Job {
    let job = Job::new(format!("event:{number}")).lane(LANE).attempts(2).backoff(Duration::ZERO);
    job.payload(json!({"body": {"name": "Zoë"}})).unwrap()
}

/// Whether a receiver with the old secret accepts it, and one with the new.
fn accepted(visit: &Visit) -> [bool; 2] {
    let verify =
        |secret| Webhook::new(secret).unwrap().verify(visit.body.as_bytes(), &visit.headers);
    [OLD, NEW].map(|secret| verify(secret).is_ok())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_official_library_verifies_every_delivery_across_a_rotation() {
    let site =
        Site::new(|it| status(if it.earlier == 0 { 500 } else { 204 }).into_response()).await;
    let endpoint = |secrets: &[&str]| format!("url = '{}'\nsecrets = {secrets:?}", site.url("/"));
    let sender = Sender::start(&endpoint(&[OLD])).await;
    sender.deliver(event(1)).await;
    sender.save(&endpoint(&[OLD, NEW]));
    sender.deliver(event(2)).await;
    sender.save(&endpoint(&[NEW]));
    sender.deliver(event(3)).await;

    let visits = site.visits();
    let verdicts: Vec<_> = visits.iter().map(accepted).collect();
    assert_eq!(verdicts, [[true, false], [true, false], [true, true], [false, true]]);
    sender.worker.await_log("done took=");
    let ids: Vec<_> = visits.iter().map(|it| it.header("webhook-id").unwrap()).collect();
    assert!(ids[0] == ids[1] && ids[1] != ids[2] && ids[2] != ids[3], "{ids:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_endpoint_wins_over_the_job_and_outlasts_a_broken_file() {
    let site = Site::new(|_| ().into_response()).await;
    let endpoint = format!("url = '{}'\nheaders = {{ X-Key = 'ours' }}", site.url("/ours"));
    let sender = Sender::start(&endpoint).await;
    let own = json!({"url": site.url("/own"), "headers": {"x-key": "own"}});
    sender.save("secrets = hunter2");
    sender.worker.await_log("the last good endpoints stay in use: line 2: ");
    sender.deliver(event(1).payload(&own).unwrap()).await;
    fs::write(&sender.file, "").unwrap();
    sender.deliver(event(2).payload(&own).unwrap()).await;
    sender.deliver(event(3).lane("another").payload(&own).unwrap()).await;

    let visits = site.visits();
    let seen: Vec<_> = visits.iter().map(|it| (&*it.path, it.header("x-key").unwrap())).collect();
    assert_eq!(seen, [("/ours", "ours"), ("/ours", "ours"), ("/own", "own")]);
    assert!(!sender.worker.log().contains("hunter2"));

    let unlisted = event(4).lane("another");
    assert!(give_up(&sender.client, unlisted.clone()).await.contains("add it to the endpoints"));
    assert_eq!(sender.client.inspect(unlisted).await.unwrap().attempt, Some(2));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_host_gets_its_headers_however_the_file_spells_it_and_its_410_is_one_jobs() {
    let site = Site::new(|_| status(410).into_response()).await;
    let lane = format!("127.0.0.1.:{}", site.port);
    let sender = Sender::start(&format!("['{lane}']\nheaders.X-Key = 'ours'")).await;
    assert_eq!(give_up(&sender.client, Job::new(site.url("/"))).await, "HTTP 410 Gone");
    assert_eq!(site.visits()[0].header("x-key"), Some("ours"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_410_keeps_the_lanes_jobs_until_it_is_resumed_with_a_new_url() {
    let site = Site::new(|it| status(if it.path == "/old" { 410 } else { 200 }).into_response());
    let site = site.await;
    let sender = Sender::start(&format!("url = '{}'", site.url("/old"))).await;
    for job in [event(1), event(2)] {
        sender.client.submit(job.clone().attempts(1)).await.unwrap();
        await_state(&sender.client, job, State::Held).await;
    }
    let lanes = sender.warren.run(&["--json", "lanes"]).success().stdout;
    assert!(lanes.contains("410 Gone"), "{lanes}");
    sender.client.submit(event(3).worker("mail")).await.unwrap();
    assert_eq!(sender.client.take("mail", 1).await.unwrap().len(), 1, "other kinds go on");

    sender.save(&format!("url = '{}'", site.url("/new")));
    sender.client.resume(LANE).await.unwrap();
    for job in [event(1), event(2)] {
        output(&sender.client, job).await;
    }
    assert_eq!((site.visits_to("/old").len(), site.visits_to("/new").len()), (1, 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn no_secret_reaches_a_failure_or_a_log_though_the_receiver_repeats_it() {
    let site = Site::new(|visit| {
        let (path, key) = (&visit.path, visit.header("x-key").unwrap_or("none"));
        let (escaped, login) = (path.replace('/', "%2F"), visit.header("authorization").unwrap());
        (status(404), format!("Cannot POST {path} ({escaped}) as {key}, {login}")).into_response()
    });
    let site = site.await;
    let url = site.url("/hunter2a/x1?token=hunter2b").replace("//", "//me:hunter2c@");
    let sender = Sender::start(&format!("url = '{url}'\nheaders.X-Key = 'hunter2d'")).await;
    let error = give_up(&sender.client, event(1)).await;
    assert_eq!(error, "HTTP 404 Not Found: Cannot POST /*/*?token=* (%*%*?token=*) as *, * *=");
    give_up(&sender.client, Job::new(url)).await;
    sender.worker.terminate();
    let log = sender.worker.wait().stderr;
    assert!(log.contains("Cannot POST") && !log.contains("hunter2"), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deploy_at_the_receiver_loses_no_event_and_changes_no_order() {
    let site = Site::new(|visit| match visit.earlier {
        0 => status(401).into_response(),
        1 => status(404).into_response(),
        2..8 => (status(307), [("location", "/")]).into_response(),
        _ => ().into_response(),
    });
    let site = site.await;
    let sender = Sender::start(&format!("url = '{}'", site.url("/"))).await;
    sender.client.limit(LANE, Limit::new().ordered(true)).await.unwrap();
    let events = [1, 2].map(|n| event(n).attempts(4).payload(json!({"body": [n]})).unwrap());
    sender.client.submit_all(&events).await.unwrap();
    output(&sender.client, &events[1]).await;
    let bodies = Vec::from_iter(site.visits().into_iter().map(|visit| visit.body));
    assert_eq!(bodies, [vec!["[1]"; 9], vec!["[2]"]].concat());
}

/// With the default backoff, those attempts outlast a day.
#[tokio::test(flavor = "multi_thread")]
async fn an_event_that_sets_no_attempts_gets_fifty_unless_its_content_is_refused() {
    let site = Site::new(|it| status(if it.body == "bad" { 422 } else { 500 }).into_response());
    let site = site.await;
    let sender = Sender::start(&format!("url = '{}'", site.url("/"))).await;
    for (body, attempts) in [("good", 50), ("bad", 1)] {
        let job = Job::new(body).lane(LANE).backoff(Duration::ZERO);
        give_up(&sender.client, job.payload(json!({"body": body})).unwrap()).await;
        assert_eq!(site.visits().iter().filter(|visit| visit.body == body).count(), attempts);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_whose_lane_is_misspelt_is_not_sent_unsigned() {
    let site = Site::new(|_| ().into_response()).await;
    let sender = Sender::start(&format!("secrets = ['{OLD}']")).await;
    let misspelt = event(1).lane("costumer:7").payload(json!({"url": site.url("/")})).unwrap();
    let error = give_up(&sender.client, misspelt).await;
    assert!(error.contains("the lane `costumer:7` is not in the endpoints file"), "{error}");
    assert!(site.visits().is_empty());
}
