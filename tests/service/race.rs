//! Producer processes that race for the same URLs.

use std::{collections::HashMap, env, thread};

use lapin::types::FieldTable;
use serde_json::{Value, json};

use crate::{
    LONG_CLAIMS, batch, column,
    support::{Caller, Warren, block_on, eventually, job},
};

const URLS: usize = 5_000;
const PRODUCERS: usize = 8;
const BATCH: usize = 125;

/// Makes the test below act as one of its own producers, with this number.
const ROLE: &str = "RACING_PRODUCER";
/// These hang on their third batch, claims in hand, until they are killed.
const HANG_BEFORE_PUBLISHING: [usize; 2] = [0, 1];
const HANGS_AFTER_PUBLISHING: usize = 2;

#[test]
fn eight_producers_enqueue_every_url_while_three_are_killed() {
    if let Ok(number) = env::var(ROLE) {
        return Producer::connect(number.parse().unwrap()).run();
    }
    let warren = Warren::new();
    warren.serve(LONG_CLAIMS);
    let (consumer, queue) = (warren.caller(), warren.name("pages"));
    consumer.declare(&queue, FieldTable::default());
    let start = |number: usize| {
        let mut producer = warren.program(env::current_exe().unwrap());
        let this_test = "race::eight_producers_enqueue_every_url_while_three_are_killed";
        warren.launch(
            producer.args([this_test, "--exact", "--nocapture"]).env(ROLE, number.to_string()),
        )
    };

    let victims: Vec<_> = (0..=HANGS_AFTER_PUBLISHING).map(start).collect();
    victims.iter().for_each(|victim| victim.await_log("hanging"));
    let survivors: Vec<_> = (victims.len()..PRODUCERS).map(start).collect();
    eventually("producers wait in line", || consumer.overview()["waiters"].as_u64() > Some(0));
    victims.iter().for_each(|victim| victim.kill());
    survivors.iter().for_each(|survivor| drop(survivor.wait().success()));

    // Only what was published and never reported may be there twice.
    let published = consumer.depth(&queue).unwrap();
    assert_eq!(published as usize, URLS + BATCH);
    consumer.consume(&queue, 0, FieldTable::default());
    let mut copies = HashMap::<Value, usize>::new();
    for _ in 0..published {
        *copies.entry(consumer.take().json()).or_default() += 1;
    }
    let unreported = batches(HANGS_AFTER_PUBLISHING).nth(2).unwrap();
    for page in batches(0).flatten() {
        assert_eq!(
            copies.get(&page),
            Some(&(1 + usize::from(unreported.contains(&page)))),
            "{page}"
        );
    }
    assert_eq!(consumer.expect("ok", json!({"op": "stats"}))["states"]["queued"], URLS);
}

/// Every URL, from a starting point of the producer's own.
fn batches(producer: usize) -> impl Iterator<Item = Vec<Value>> {
    let page =
        move |n| job(&format!("https://example.org/{}", (n + producer * URLS / PRODUCERS) % URLS));
    (0..URLS).step_by(BATCH).map(move |first| (first..first + BATCH).map(page).collect())
}

struct Producer {
    number: usize,
    caller: Caller,
    queue: String,
}

impl Producer {
    fn connect(number: usize) -> Producer {
        let [url, namespace] =
            ["WARRENER_AMQP_URL", "WARRENER_NAMESPACE"].map(|name| env::var(name).unwrap());
        Producer {
            number,
            caller: Caller::connect(&url, &namespace),
            queue: format!("{namespace}.pages"),
        }
    }

    fn run(&self) {
        for (round, pages) in batches(self.number).enumerate() {
            let id = self.caller.send(&batch("request", &pages));
            let mut open = pages.len();
            while open > 0 {
                let answers: Vec<(usize, Value)> = match self.caller.answer(&id) {
                    Value::Array(answers) => answers.into_iter().enumerate().collect(),
                    answer => vec![(answer["index"].as_u64().unwrap() as usize, answer)],
                };
                let mut granted = Vec::new();
                for (index, answer) in answers {
                    match answer["status"].as_str().unwrap() {
                        "waiting" => continue,
                        "granted" => granted.push(&pages[index]),
                        status => assert_eq!(status, "duplicate"),
                    }
                    open -= 1;
                }
                if !granted.is_empty() {
                    self.enqueue(&granted, round == 2);
                }
            }
        }
    }

    fn enqueue(&self, pages: &[&Value], fateful: bool) {
        hang_if(fateful && HANG_BEFORE_PUBLISHING.contains(&self.number));
        let publish = |page: &&Value| {
            let (queue, body) = (self.queue.as_str().into(), page.to_string());
            let (options, properties) = Default::default();
            block_on(self.caller.channel.basic_publish(
                "".into(),
                queue,
                options,
                body.as_bytes(),
                properties,
            ))
        };
        for confirm in pages.iter().map(publish).collect::<Vec<_>>() {
            assert!(block_on(confirm.unwrap()).unwrap().is_ack());
        }
        hang_if(fateful && self.number == HANGS_AFTER_PUBLISHING);
        let answers =
            self.caller.answer(&self.caller.send(&batch("queued", pages.iter().copied())));
        assert_eq!(column(&answers, "status"), vec!["ok"; pages.len()]);
    }
}

fn hang_if(condition: bool) {
    if condition {
        eprintln!("hanging");
        loop {
            thread::park();
        }
    }
}
