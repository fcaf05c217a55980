//! Three real nodes.

use std::{
    collections::HashMap,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::{
    LONG_CLAIMS, batch, column,
    support::{Caller, Node, Process, Warren, eventually, eventually_some, job},
    token,
};

/// What the callers were told.
#[derive(Default)]
struct Load {
    stop: CancellationToken,
    rounds: AtomicUsize,
    done: Mutex<Vec<Value>>,
    /// For each contested URL, every grant's token and caller.
    grants: Mutex<HashMap<String, Vec<(u64, String)>>>,
}

impl Load {
    /// Calls through one node, and comes back as a new caller whenever that does. Returns the last
    /// caller: the only one of them that is alive.
    fn run(&self, node: &Node, namespace: &str) -> Option<Caller> {
        let mut alive = None;
        while !self.stop.is_cancelled() {
            let caller = alive.or_else(|| Caller::try_connect(&node.url(), namespace).ok());
            alive = caller.filter(|caller| self.round(caller).is_some());
            thread::sleep(Duration::from_millis(if alive.is_some() { 50 } else { 200 }));
        }
        alive
    }

    /// Finishes a work of its own, and asks for recent ones that the others want too. No claim is
    /// ever given up, so a second grant means that the first holder was taken for dead.
    fn round(&self, caller: &Caller) -> Option<()> {
        let round = self.rounds.load(SeqCst);
        let own = job(&format!("{}:{}", caller.reply_queue, fastrand::u64(..)));
        let contested = [round, fastrand::usize(..=round)].map(|n| format!("contested:{n}"));
        let [newest, older] =
            contested.each_ref().map(|url| json!({"op": "request", "job": job(url), "wait": 0}));
        let answers = caller.try_call(&json!([{"op": "done", "job": own}, newest, older]))?;

        // After a resend, the late answer to a call that had to wait can come first.
        if answers.is_array() {
            assert_eq!(answers[0]["status"], "ok");
            self.done.lock().unwrap().push(own);
            for (url, answer) in contested.into_iter().zip([&answers[1], &answers[2]]) {
                if answer["status"] == "granted" {
                    let grant = (token(answer), caller.reply_queue.clone());
                    self.grants.lock().unwrap().entry(url).or_default().push(grant);
                }
            }
            self.rounds.fetch_add(1, SeqCst);
        }
        Some(())
    }

    fn await_progress(&self) {
        let goal = self.rounds.load(SeqCst) + 60;
        eventually("calls are answered", || self.rounds.load(SeqCst) > goal);
    }

    fn outlast(&self, what: &str, victim: &Node) {
        victim.kill();
        let killed = Instant::now();
        self.await_progress();
        println!("{what} is killed, and 60 more calls are answered in {:.1?}", killed.elapsed());
    }
}

/// A queue's leader and its members that are online, as `node` sees them.
fn replicas(node: &Node, queue: &str) -> Option<(String, usize)> {
    let listed =
        node.ctl(&["list_queues", "name", "leader", "online", "--formatter", "json"]).ok()?;
    let queues: Vec<Value> = serde_json::from_str(&listed).ok()?;
    let queue = queues.iter().find(|listed| listed["name"] == queue)?;
    Some((queue["leader"].as_str()?.into(), queue["online"].as_array()?.len()))
}

/// Part of the test below, to spare the start of another cluster.
fn a_node_without_the_journal_is_passed_over(with: &Node, without: &Node) {
    Warren::at(&with.url(), "thin").spawn(&["serve"]).await_log("leading");
    let node = without.name();
    let remove =
        format!(r#"rabbit_stream_queue:delete_replica(<<"/">>, <<"thin.journal">>, '{node}')."#);
    eventually("the replica is removed", || {
        let _ = with.ctl(&["eval", &remove]);
        replicas(with, "thin.journal").is_some_and(|(_, online)| online == 2)
    });
    let coordinator = Warren::at(&[without.url(), with.url()].join(","), "thin").spawn(&["serve"]);
    coordinator.await_log("rabbitmq-streams add_replica thin.journal");
    coordinator.await_log("leading");
}

#[test]
fn losing_the_inboxs_node_and_then_the_journals_loses_no_answer_and_grants_no_key_twice() {
    let first = Node::options().events().clustered().start().unwrap();
    let [second, third] = [(); 2].map(|()| Node::options().events().join(&first).start().unwrap());
    let nodes = [first, second, third];
    a_node_without_the_journal_is_passed_over(&nodes[0], &nodes[2]);
    let warren = Warren::at(&nodes.each_ref().map(Node::url).join(","), "warrener");
    let serve = |role| {
        let coordinator = warren.spawn(&[&["serve"], LONG_CLAIMS].concat());
        coordinator.await_log(role);
        coordinator
    };
    let coordinators = ["leading", "standing by"].map(serve);
    let leader_of = |queue: &str| {
        let replicated = || replicas(&nodes[0], queue).filter(|(_, online)| *online == nodes.len());
        let (leader, _) = eventually_some(&format!("{queue} has three replicas"), replicated);
        nodes.iter().find(|node| node.name() == leader).unwrap()
    };
    let producer = Caller::connect(&nodes[0].url(), "warrener");
    producer.ask("submit", &job("backlog"), "accepted");
    leader_of("warrener.work.crawler");

    let load = Load::default();
    let (survivors, last_killed) = thread::scope(|scope| {
        let callers = nodes.each_ref().map(|node| scope.spawn(|| load.run(node, "warrener")));
        let _stop = load.stop.clone().drop_guard();
        load.await_progress();
        leader_of("warrener.journal");
        let victim = leader_of("warrener.rpc");
        load.outlast("the inbox's node", victim);
        victim.boot().unwrap();

        leader_of("warrener.rpc");
        let victim = leader_of("warrener.journal");
        // As a coordinator that starts does. The broker counts these until that node returns.
        let reader = Caller::connect(&victim.url(), "warrener");
        for queue in ["warrener.tail.a", "warrener.tail.b"] {
            reader.consume(queue, 512, Default::default());
        }
        load.outlast("the journal's node", victim);
        load.stop.cancel();
        (callers.map(|caller| caller.join().unwrap()), victim)
    });

    // That node never returns, and a new coordinator has to read the tail.
    coordinators.iter().for_each(Process::kill);
    serve("leading");
    let node = nodes.iter().find(|node| node.name() != last_killed.name()).unwrap();
    let judge = Caller::connect(&node.url(), "warrener").work_as("crawler", 1);
    let done = load.done.into_inner().unwrap();
    assert_eq!(column(&judge.call(batch("inspect", &done)), "state"), vec!["done"; done.len()]);
    assert_eq!(judge.begin().job["url"], "backlog");

    let alive: Vec<_> = survivors.iter().flatten().map(|caller| &caller.reply_queue).collect();
    let mut kept = 0;
    for (url, mut grants) in load.grants.into_inner().unwrap() {
        grants.sort();
        let (_, holder) = grants.pop().unwrap();
        assert!(
            !grants.iter().any(|(_, earlier)| alive.contains(&earlier)),
            "{url} was granted twice"
        );
        if alive.contains(&&holder) {
            assert_eq!(judge.ask("inspect", &job(&url), "ok")["holder"], holder);
            kept += 1;
        }
    }
    println!("{} answered changes and {kept} claims of live callers are kept", done.len());
    assert!(kept > 0);
}
