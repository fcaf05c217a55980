//! Opening and closing a client, and what it says when something is not there.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use warrener::{Client, Error, State, Verdict};

use crate::{
    SECOND, builder, connect,
    puppet::Source,
    serving, soon, state,
    support::{Port, Proxy, Warren, eventually_some, shared_node},
};

#[tokio::test(flavor = "multi_thread")]
async fn with_no_coordinator_the_error_says_just_that() {
    let warren = Warren::new();
    let client = connect(&warren).await;
    let says = format!("no coordinator is running in the namespace `{}`", warren.namespace);
    for error in [soon(client.ping()).await.unwrap_err(), client.events().await.unwrap_err()] {
        assert!(matches!(error, Error::NoCoordinator { .. }), "{error:?}");
        assert!(error.to_string().starts_with(&says), "{error}");
    }
    warren.serve(&[]);
    assert_eq!(client.ping().await.unwrap().version, env!("CARGO_PKG_VERSION"));
}

#[tokio::test(flavor = "multi_thread")]
async fn no_error_or_debug_output_holds_the_password() {
    let (node, unused) = (shared_node(), Port::reserve().unwrap());
    let wrong = Client::connect(&node.url_as("guest", "hunter2")).await.unwrap_err();
    let nobody = format!("amqp://guest:hunter2@127.0.0.1:{}", unused.number);
    let absent = Client::connect(&nobody).await.unwrap_err();
    let garbled = Client::connect("amqp://guest:hunter2@127.0.0.1:port").await.unwrap_err();
    assert!(matches!(wrong, Error::Denied(_)), "{wrong:?}");
    assert!(matches!(absent, Error::Broker(_)), "{absent:?}");
    assert!(matches!(garbled, Error::Invalid(_)), "{garbled:?}");

    let settings = Client::builder(&node.url_as("guest", "hunter2")).password("guest");
    let client = settings.clone().connect().await.unwrap();
    let shown = format!("{wrong:?} {absent:?} {garbled:?} {settings:?} {client:?}");
    assert!(!shown.contains("hunter2") && !shown.contains(":guest"), "{shown}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_first_node_that_answers_is_used() {
    let (warren, unused) = (Warren::serving(), Port::reserve().unwrap());
    let urls = format!("amqp://127.0.0.1:{}, {}", unused.number, warren.url);
    builder(&warren, &urls).connect().await.unwrap().ping().await.unwrap();
}

/// As a node does that is cut off from its cluster, it allows a login and then declares nothing.
async fn node_that_hangs_up_at_the_reply_queue() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("amqp://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = TcpStream::connect(("127.0.0.1", shared_node().port())).await.unwrap();
            let ((mut from_near, mut near), (mut from_far, mut far)) = (near.split(), far.split());
            let until_declare = async {
                let mut sent = Vec::new();
                while from_near.read_buf(&mut sent).await.unwrap() > 0
                    && !sent.windows(7).any(|bytes| bytes == b".reply.")
                {
                    far.write_all(&std::mem::take(&mut sent)).await.unwrap();
                }
            };
            tokio::select! {
                () = until_declare => {}
                _ = tokio::io::copy(&mut from_far, &mut near) => {}
            }
        }
    });
    url
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_fails_after_the_login_is_passed_over() {
    let warren = Warren::serving();
    let urls = format!("{}, {}", node_that_hangs_up_at_the_reply_queue().await, warren.url);
    let client = builder(&warren, &urls).connect().await.unwrap();
    client.ping().await.unwrap();
    client.events().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_user_who_may_not_call_is_told_so() {
    let (warren, node) = (Warren::serving(), shared_node());
    let (user, own) = (&warren.namespace, format!("^{}", warren.name("reply")));
    node.ctl(&["add_user", user, "secret"]).unwrap();
    node.ctl(&["set_permissions", user, &own, &own, &own]).unwrap();
    let client = builder(&warren, &node.url_as(user, "secret")).connect().await.unwrap();
    let error = client.ping().await.unwrap_err();
    assert!(matches!(&error, Error::Denied(why) if why.contains("exchange")), "{error:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_broker_shows_names_and_heartbeats() {
    let warren = Warren::serving();
    let usual = builder(&warren, &warren.url).name("usual").connect().await.unwrap();
    let brisk = builder(&warren, &warren.url).name("brisk").heartbeat(3 * SECOND);
    let _brisk = brisk.connect().await.unwrap();
    let _worker = Source::Queue.puppet(&usual, 1).await;
    let row =
        |table: &str, text: &str| table.lines().find(|row| row.contains(text)).map(str::to_owned);

    let table = shared_node().ctl(&["list_connections", "timeout", "client_properties"]).unwrap();
    for (name, heartbeat) in [("usual", "5\t"), ("brisk", "3\t")] {
        let row = row(&table, &format!("{} {name} ", warren.namespace)).expect(name);
        assert!(row.starts_with(heartbeat) && row.contains("Warrener"), "{row}");
    }
    let consumer = eventually_some("the worker consumes", || {
        row(&shared_node().ctl(&["list_consumers"]).ok()?, &warren.name("work.default"))
    });
    let process = format!(":{} ", std::process::id());
    assert!(consumer.contains("\tworker ") && consumer.contains(&process), "{consumer}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deadline_names_what_is_missing() {
    let (warren, proxy) = (Warren::new(), Proxy::to(shared_node().port()));
    let coordinator = warren.serve(&[]);
    let client = builder(&warren, &proxy.url()).connect().await.unwrap();
    client.ping().await.unwrap();
    let hasty = client.with_timeout(Duration::from_millis(300));

    coordinator.kill();
    let error = soon(hasty.ping()).await.unwrap_err();
    assert!(matches!(error, Error::NoCoordinator { .. }), "{error:?}");

    proxy.refuse();
    let is_outage = async || matches!(hasty.ping().await, Err(Error::Broker(_)));
    crate::eventually_async("the error is the broker's", is_outage).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn closing_sends_what_is_unsent_and_ends_every_clone() {
    let (warren, other) = serving().await;
    let client = connect(&warren).await;
    let (clone, mut events) = (client.clone(), client.events().await.unwrap());
    let _held = other.request("theirs").await.unwrap();
    let waiting = tokio::spawn(async move { clone.request("theirs").await });
    let Verdict::Granted(claim) = client.request("mine").await.unwrap() else { panic!() };

    drop(claim);
    client.close().await;
    assert_eq!(state(&other, "mine").await, State::Absent);
    assert!(matches!(soon(waiting).await.unwrap(), Err(Error::Closed)));
    assert!(matches!(soon(client.ping()).await, Err(Error::Closed)));
    assert_eq!(soon(events.next()).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn dropping_the_last_clone_closes_the_connection() {
    let (warren, client) = serving().await;
    let verdict = client.request("a").await.unwrap();
    let reply_queue = client.inspect("a").await.unwrap().holder.unwrap();
    let caller = warren.caller();
    drop(client);
    assert!(caller.exists(&reply_queue), "a claim keeps its client");
    drop(verdict);
    crate::support::eventually("the reply queue is gone", || !caller.exists(&reply_queue));
}
