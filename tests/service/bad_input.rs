//! Bad input gets its error, or goes to `NS.rejected`, and harms nobody else.

use lapin::types::FieldTable;
use serde_json::{Value, json};

use crate::{
    frames::{Properties, Socket, field, long},
    support::{Caller, Warren, eventually_some, job, shared_node, with},
};

const MIB: usize = 1 << 20;

/// A coordinator, and a way to send it anything.
struct Target {
    warren: Warren,
    caller: Caller,
    socket: Socket,
    epoch: Value,
}

impl Target {
    fn new() -> Target {
        let warren = Warren::serving();
        let caller = warren.caller();
        let epoch = caller.ping()["epoch"].take();
        Target { warren, caller, socket: Socket::open(shared_node()), epoch }
    }

    /// Sends a `done` for `url`, with the caller's `reply_to` unless there is another.
    fn send(&mut self, url: &str, properties: Properties) {
        let own = self.caller.reply_queue.as_bytes();
        let reply_to = if properties.reply_to.is_empty() { own } else { properties.reply_to };
        let properties = Properties { reply_to, ..properties };
        self.socket.publish(&self.warren.namespace, b"rpc", properties, &done(url));
    }

    /// The call is whole in `NS.rejected`, it had no effect, and the leader did not stumble.
    #[track_caller]
    fn assert_rejected(&mut self, url: &str) {
        let queue = self.warren.name("rejected");
        assert_eq!(eventually_some("a rejected message", || self.socket.get(&queue)), done(url));
        assert_eq!(self.caller.state(&job(url)), "absent");
        assert_eq!(self.caller.ping()["epoch"], self.epoch);
    }
}

fn done(url: &str) -> Vec<u8> {
    json!({"op": "done", "job": job(url)}).to_string().into()
}

/// A header that holds `depth` tables, each inside the last.
fn nested(depth: usize) -> Vec<u8> {
    (0..depth).fold(Vec::new(), |inner, _| field(b"n", b'F', &inner))
}

#[test]
fn a_malformed_call_gets_an_error_that_names_the_cause() {
    let warren = Warren::serving();
    let caller = warren.caller();
    let submit =
        |fields| json!({"op": "submit", "job": with(job("a"), fields)}).to_string().into_bytes();
    let too_many = Value::from(vec![json!({"op": "ping"}); 10_001]).to_string();
    let cases: [(Vec<u8>, &str, &str); 11] = [
        (b"".into(), "bad_request", "JSON"),
        (b"{\"op\":".into(), "bad_request", "JSON"),
        (b"{\"op\":\"\xff\"}".into(), "bad_request", "UTF-8"),
        (b"{\"op\":\"fetch\"}".into(), "bad_request", "fetch"),
        (b"{\"op\":\"ping\",\"wiat\":1}".into(), "bad_request", "wiat"),
        (b"{\"op\":\"status\"}".into(), "bad_request", "admin"),
        (submit(json!({"worker": "a b"})), "bad_request", "worker"),
        (submit(json!({"delay": -1})), "bad_request", "delay"),
        (submit(json!({"url": "x".repeat(16 * 1024 + 1)})), "too_large", "url"),
        (("[".repeat(100_000) + &"]".repeat(100_000)).into(), "too_large", "64"),
        (too_many.into(), "too_large", "10000"),
    ];
    for (body, code, cause) in cases {
        let answer = caller.answer(&caller.send_raw(&body));
        assert_eq!(answer["code"], code, "{answer}");
        assert!(answer["message"].as_str().unwrap().replace(',', "").contains(cause), "{answer}");
    }
    assert_eq!(caller.state(&job("a")), "absent");
}

#[test]
fn a_message_with_properties_that_are_not_utf8_is_rejected_and_service_goes_on() {
    let mut target = Target::new();
    target.send("id", Properties { correlation_id: b"\xff\xfe\x00\x80", ..Default::default() });
    target.assert_rejected("id");
    target.send("reply", Properties { reply_to: b"amq.gen-\xff", ..Default::default() });
    target.assert_rejected("reply");
    target.send("name", Properties { headers: field(b"\xff", b'S', b"x"), ..Default::default() });
    target.assert_rejected("name");
}

#[test]
fn header_tables_nested_thousands_deep_are_rejected_and_a_few_deep_are_fine() {
    let mut target = Target::new();
    target.send("deep", Properties { headers: nested(10_000), ..Default::default() });
    target.assert_rejected("deep");
    target.send(
        "shallow",
        Properties { headers: nested(4), correlation_id: b"c", ..Default::default() },
    );
    assert_eq!(target.caller.answer("c")["status"], "ok");
}

#[test]
fn a_binary_routing_key_that_arrives_through_cc_does_no_harm() {
    let mut target = Target::new();
    let copy_to_inbox = field(b"CC", b'A', &[b"S", &*long(b"rpc")].concat());
    let reply_to = target.caller.reply_queue.as_bytes();
    let properties = Properties { headers: copy_to_inbox, correlation_id: b"c", reply_to };
    target.socket.publish(&target.warren.namespace, b"\xff\xfe", properties, &done("a"));

    assert_eq!(target.caller.answer("c")["status"], "ok");
    assert_eq!(target.caller.ping()["epoch"], target.epoch);
}

#[test]
fn a_call_with_a_foreign_reply_to_is_rejected_and_nothing_is_sent_there() {
    let mut target = Target::new();
    let foreign = format!("invoices-{}", target.warren.namespace);
    target.caller.declare(&foreign, FieldTable::default());
    let ours = ["journal", "rpc", "work.crawler"].map(|local| target.warren.name(local));

    for queue in ours.iter().chain([&foreign]) {
        target.send(queue, Properties { reply_to: queue.as_bytes(), ..Default::default() });
        target.assert_rejected(queue);
    }
    assert_eq!(target.socket.get(&foreign), None);
}

#[test]
fn a_backlog_of_large_bodies_is_answered_without_being_held_in_memory() {
    const BODIES: usize = 48;
    let warren = Warren::new();
    let first = warren.serve(&[]);
    first.terminate();
    first.wait().success();
    let caller = warren.caller();
    let backlog: Vec<_> = (0..BODIES)
        .map(|n| {
            let (size, status) = [(4 * MIB, "ok"), (4 * MIB + 1, "error")][n % 2];
            let mut body = br#"{"op":"ping"}"#.to_vec();
            body.resize(size, b' ');
            (caller.send_raw(&body), status)
        })
        .collect();

    let coordinator = warren.spawn(&["serve"]);
    for (id, status) in backlog {
        let answer = caller.answer(&id);
        assert_eq!(answer["status"], status);
        assert!(status == "ok" || answer["code"] == "too_large", "{answer}");
    }
    if cfg!(target_os = "linux") {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", coordinator.pid())).unwrap();
        let peak = status.split_whitespace().skip_while(|&word| word != "VmHWM:").nth(1);
        let peak_bytes = peak.unwrap().parse::<usize>().unwrap() * 1024;
        assert!(peak_bytes < BODIES * 4 * MIB / 2, "it took {} MiB", peak_bytes / MIB);
    }
}

#[test]
fn a_refused_call_that_wants_no_answer_is_kept_with_its_reason() {
    let warren = Warren::new();
    let (leader, caller) = (warren.serve(&[]), warren.caller());
    let misspelt = json!({"op": "submit", "job": {"url": "a", "pirority": 1}});
    let calls = json!([{"op": "submit", "job": job("good")}, misspelt]).to_string();
    caller.publish(&warren.namespace, "rpc", calls.as_bytes(), Default::default());

    caller.consume(&warren.name("rejected"), 1, Default::default());
    let kept = caller.take();
    let headers = kept.properties.headers().clone().unwrap();
    let reason = headers.inner()["x-warrener-refused"].as_long_string().unwrap().to_string();
    assert!(kept.json() == misspelt && reason.contains("pirority"), "{reason}");
    leader.await_log("pirority");
    assert_eq!(caller.state(&job("good")), "queued");
}
