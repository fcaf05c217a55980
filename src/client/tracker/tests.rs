use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::*;
use crate::protocol::{Job, Json};

const KEY: &str = "0101010101010101010101010101010101010101010101010101010101010101";

/// A tracker that has sent one message, numbered 0, with this many starts.
fn started(starts: usize, now: Instant) -> (Tracker, UnboundedReceiver<Vec<Reply>>) {
    let (tracker, (sender, replies)) = (Tracker::new(1), unbounded_channel());
    let start = Call::Start { job: Json::of(&Job::new("a")), keep: None, early: None };
    tracker.post(iter::repeat_n(start, starts), 0, &sender, Timeout::Default, now);
    assert_eq!(sent(&tracker, now).len(), starts);
    (tracker, replies)
}

/// The calls of the next message.
fn sent(tracker: &Tracker, now: Instant) -> Vec<Value> {
    let body = tracker.next_message(now).and_then(|message| tracker.send(&message, now));
    body.map_or(Vec::new(), |body| serde_json::from_slice(&body).unwrap())
}

fn run(token: u64) -> Value {
    json!({"status": "run", "key": KEY, "token": token})
}

fn release(token: u64) -> Value {
    json!({"op": "release", "key": KEY, "token": token})
}

#[test]
fn a_grant_for_a_call_that_has_ended_is_released() {
    let now = Instant::now();
    let (tracker, _replies) = started(2, now);
    let answer = |body: Value| tracker.answer(0, body.to_string().as_bytes(), now);
    answer(json!([{"status": "held"}, {"status": "waiting"}]));
    answer(json!([run(7), {"status": "held"}]));
    assert_eq!(sent(&tracker, now), [release(7)]);

    assert!(!tracker.is_open(0), "the batch is forgotten");
    answer(json!([run(8), run(9)]));
    answer(json!({"status": "granted", "key": KEY, "token": 10, "index": 1}));
    assert_eq!(sent(&tracker, now), [8, 9, 10].map(release));
}

#[test]
fn a_grant_for_a_call_that_timed_out_is_released() {
    let now = Instant::now();
    let (tracker, mut replies) = started(1, now);
    tracker.expire(&Error::Closed, now + Duration::from_secs(30));
    assert!(replies.try_recv().unwrap()[0].answer.is_err());
    tracker.answer(0, json!([run(7)]).to_string().as_bytes(), now);
    assert_eq!(sent(&tracker, now), [release(7)]);
}

#[test]
fn a_claim_is_released_when_it_is_dropped_and_not_when_its_grant_is_repeated() {
    let now = Instant::now();
    let (tracker, mut replies) = started(1, now);
    for _ in 0..2 {
        tracker.answer(0, json!([run(7)]).to_string().as_bytes(), now);
    }
    assert!(tracker.is_idle());

    drop(replies.try_recv().unwrap());
    let (sender, _replies) = unbounded_channel();
    tracker.post(iter::once(Call::Ping {}), 0, &sender, Timeout::Default, now);
    let ops: Vec<_> = sent(&tracker, now).into_iter().map(|mut call| call["op"].take()).collect();
    assert_eq!(ops, ["release", "ping"]);
}

/// Drives a tracker by hand. Each call is a `declare` that carries a name.
struct Wire {
    tracker: Tracker,
    replies: (ReplySender, UnboundedReceiver<Vec<Reply>>),
    now: Instant,
    last_id: u64,
}

impl Wire {
    /// One that has just asked for the fast inbox.
    fn asking() -> Wire {
        let (tracker, replies) = (Tracker::new(1), unbounded_channel());
        let mut wire = Wire { tracker, replies, now: Instant::now(), last_id: 0 };
        for _ in 0..8 {
            assert_eq!(wire.call("first"), ["first to rpc"]);
            wire.answer(json!([{"status": "ok"}]));
        }
        assert_eq!(wire.call("a"), ["ping to rpc"]);
        wire
    }

    fn call(&mut self, name: &str) -> Vec<String> {
        let call = iter::once(Call::Declare { worker: name.into() });
        self.tracker.post(call, 0, &self.replies.0, Timeout::Never, self.now);
        self.sent_after(0)
    }

    fn sent_after(&mut self, millis: u64) -> Vec<String> {
        self.now += Duration::from_millis(millis);
        let next = || {
            let message = self.tracker.next_message(self.now)?;
            let body: Value =
                serde_json::from_slice(&self.tracker.send(&message, self.now)?).unwrap();
            self.last_id = message.id;
            let name = body[0]["worker"].as_str().unwrap_or("ping");
            Some(format!("{name} to {}", message.fast.as_deref().unwrap_or("rpc")))
        };
        iter::from_fn(next).collect()
    }

    fn answer(&self, body: Value) {
        self.tracker.answer(self.last_id, body.to_string().as_bytes(), self.now);
    }

    fn name_fast_inbox(&mut self, routing_key: &str) -> Vec<String> {
        self.answer(json!({"status": "ok", "fast_inbox": routing_key}));
        self.sent_after(0)
    }
}

#[test]
fn a_fast_inbox_is_not_used_if_a_call_was_sent_behind_the_ping_that_names_it() {
    let mut wire = Wire::asking();
    let ping = wire.last_id;
    assert_eq!(wire.sent_after(500), ["a to rpc"]);
    wire.last_id = ping;
    wire.name_fast_inbox("one");
    assert_eq!(wire.call("b"), ["b to rpc"]);
}

#[test]
fn after_a_return_open_calls_are_resent_in_order_ahead_of_new_ones() {
    let mut wire = Wire::asking();
    assert_eq!(wire.name_fast_inbox("one"), ["a to one"]);
    wire.tracker.on_returned("an older one");
    assert_eq!(wire.call("b"), ["b to one"]);
    wire.tracker.on_returned("one");
    assert_eq!(wire.call("c"), ["a to rpc", "b to rpc", "c to rpc"]);
}

#[test]
fn silence_ends_the_use_of_a_fast_inbox_only_when_the_leader_names_another() {
    let mut wire = Wire::asking();
    assert_eq!(wire.name_fast_inbox("one"), ["a to one"]);
    assert_eq!(wire.sent_after(200), ["ping to rpc"]);
    assert!(wire.name_fast_inbox("one").is_empty() && wire.sent_after(999).is_empty());
    assert_eq!(wire.sent_after(1), ["ping to rpc"]);
    assert_eq!(wire.name_fast_inbox("two"), ["a to rpc"]);
}

#[test]
fn the_floor_stays_at_an_open_call_that_changes_something_and_passes_a_waiting_take() {
    let (tracker, (sender, _replies), now) = (Tracker::new(1), unbounded_channel(), Instant::now());
    let number_and_floor = |call: Option<Call>| {
        tracker.post(call.into_iter(), 0, &sender, Timeout::Never, now);
        let sequence = tracker.next_message(now).unwrap().sequence.unwrap();
        (sequence.number, sequence.floor)
    };
    let take = Call::Take { worker: "a".into(), count: None, early: None, wait: None };
    let submit = || Some(Call::Submit { job: Json::of(&Job::new("a")), wait: None });
    assert_eq!([Some(take), submit()].map(number_and_floor), [(0, 0), (1, 1)]);
    (0..2).for_each(|id| tracker.answer(id, br#"[{"status":"waiting"}]"#, now));
    assert_eq!(number_and_floor(submit()), (2, 1));

    tracker.answer(1, br#"{"status":"accepted","index":0}"#, now);
    tracker.disconnected();
    assert_eq!([None, None].map(number_and_floor), [(0, 0), (2, 2)], "a resend keeps its number");
}

#[test]
fn runs_that_no_open_take_expects_are_released_unless_they_are_held() {
    let (tracker, (sender, mut replies), now) =
        (Tracker::new(1), unbounded_channel(), Instant::now());
    let take = Call::Take { worker: "a".into(), count: Some(2), early: None, wait: None };
    tracker.post(iter::once(take), 0, &sender, Timeout::Never, now);
    sent(&tracker, now);
    for tokens in [&[7][..], &[7, 8]] {
        let run =
            |token| json!({"key": KEY, "token": token, "attempt": 1, "crashes": 0, "job": {}});
        let runs = Vec::from_iter(tokens.iter().map(run));
        tracker.answer(
            0,
            json!({"status": "ok", "runs": runs, "index": 0}).to_string().as_bytes(),
            now,
        );
    }
    let taken = replies.try_recv().unwrap();
    assert_eq!((taken[0].runs.len(), sent(&tracker, now)), (1, vec![release(8)]));
}
