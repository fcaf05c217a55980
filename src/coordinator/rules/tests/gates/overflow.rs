//! Gates in a small store, whose messages wait in the broker.

use std::collections::{BTreeMap, VecDeque};

use serde_json::{Value, json};

use super::{Script, identity, message, messages, numbers, settings, with_gate};
use crate::{
    coordinator::rules::{
        Envelope, Forwarded, GateEffect, GateInput, Input, Observation, Reading, Settings, Verdict,
    },
    protocol::{Json, gate::Overflowed},
};

const SMALL: u64 = 1 << 20;

/// The gate `g` in a small store, with its queues and its target.
struct Site {
    script: Script,
    queue: VecDeque<Json>,
    /// How many messages were last offered, unless the gate may be offered more.
    offered: Option<usize>,
    overflow: BTreeMap<u8, VecDeque<Overflowed>>,
    reading: u8,
    exported: Vec<String>,
    is_target_missing: bool,
    passed: Vec<String>,
}

impl Site {
    fn new() -> Site {
        let script = with_gate(Settings { max_stored_bytes: SMALL, ..settings() });
        let (queue, offered, overflow, reading, exported, is_target_missing, passed) =
            Default::default();
        Site { script, queue, offered, overflow, reading, exported, is_target_missing, passed }
    }

    fn publish(&mut self, identity: impl ToString, fields: Value) {
        self.queue.push_back(Json::of(&message(identity, fields)));
    }

    /// Messages of about 1 KB, named `LANE:NUMBER`.
    fn publish_to(&mut self, lane: &str, numbers: std::ops::Range<usize>) {
        let fields = json!({"lane": lane, "fresh_for": 0, "payload": "x".repeat(1_000)});
        numbers.for_each(|number| self.publish(format!("{lane}:{number}"), fields.clone()));
    }

    /// How many of the lane's messages have passed, which must be in order.
    #[track_caller]
    fn passed_in(&self, lane: &str) -> usize {
        let own = self.passed.iter().filter_map(|it| it.strip_prefix(lane)?.strip_prefix(':'));
        let own = Vec::from_iter(own);
        assert!(own == numbers(0..own.len()), "{lane}: {own:?}");
        own.len()
    }

    fn steer(&mut self, op: &str, lane: &str) {
        self.script.call("ok", json!({"op": op, "lane": lane}));
    }

    /// What the last leader had yet to carry out is lost.
    fn fail_over(&mut self) {
        (self.offered, self.script.gates) = Default::default();
        self.script.fail_over();
    }

    /// Until nothing more happens at this time.
    fn run(&mut self) {
        while self.step() {}
        let overflow = self.overflow.values().map(|queue| queue.len() as u64).collect();
        let (backlog, is_empty) = (self.queue.len() as u64, self.queue.is_empty());
        let observed = Observation {
            is_in_place: true,
            backlog,
            overflow,
            is_empty,
            ..Observation::default()
        };
        self.script
            .tell_gate(GateInput::Observed(self.script.journal.gates["g"].clone(), observed));
    }

    fn step(&mut self) -> bool {
        let input = match self.script.gates.pop_front() {
            Some(effect) => self.carry_out(effect),
            None if self.offered.is_some() || self.queue.is_empty() => return false,
            None => {
                self.offered = Some(self.queue.len().min(100));
                Some(GateInput::Offered(self.queue.iter().take(100).cloned().map(Ok).collect()))
            }
        };
        if let Some(input) = input {
            self.script.rules.apply(Input::Gate("g".into(), input), self.script.now);
            self.script.commit();
        }
        true
    }

    fn carry_out(&mut self, effect: GateEffect) -> Option<GateInput> {
        let ended = Some(GateInput::ReadEnded { has_failed: false });
        match effect {
            GateEffect::Taken(Verdict { count, moved, .. }) => {
                for (_, no, message) in moved {
                    self.overflow.entry(no).or_default().push_back(message);
                }
                self.queue.drain(..count);
                self.offered.take_if(|offered| *offered == count);
            }
            GateEffect::Resume => self.offered = None,
            GateEffect::Read(no, Reading::Back { through }) => {
                let queue = self.overflow.entry(no).or_default();
                queue.extend(through.filter(|_| queue.is_empty()).map(Overflowed::End));
                self.reading = no;
                return Some(GateInput::ReadBack(queue.iter().take(20).cloned().collect()));
            }
            GateEffect::Read(no, Reading::Copy(_)) => {
                self.reading = no;
                return Some(GateInput::ReadBack(self.overflow[&no].iter().cloned().collect()));
            }
            GateEffect::TakenBack(Verdict { count, moved, .. }) => {
                let queue = self.overflow.get_mut(&self.reading).unwrap();
                queue.drain(..count);
                for (_, _, message) in moved {
                    let Overflowed::Message { job, .. } = &message else { unreachable!() };
                    self.exported.push(identity(job));
                    queue.push_back(message);
                }
                return ended;
            }
            GateEffect::Forward { jobs, .. } if self.is_target_missing => {
                return Some(GateInput::Forwarded(vec![
                    Forwarded::Failed("none".into());
                    jobs.len()
                ]));
            }
            GateEffect::Forward { jobs, .. } => {
                self.passed.extend(jobs.iter().map(identity));
                return Some(GateInput::Forwarded(vec![Forwarded::Passed; jobs.len()]));
            }
            GateEffect::Open(_) | GateEffect::Delete => {}
        }
        None
    }
}

#[test]
fn messages_stay_in_the_broker_while_the_store_is_full_or_the_target_is_behind() {
    let mut site = Site::new();
    (0..8_000).for_each(|number| site.publish(number, json!({"fresh_for": "1m"})));
    site.script.fail_over_to(Settings { max_stored_bytes: 50_000, ..settings() });
    site.run();
    let gate = site.script.listed_gate();
    assert!(gate["error"].as_str().unwrap().contains("--max-stored"), "{gate}");
    assert_eq!(gate["backlog"], 8_000 - site.passed.len());
    let passed = site.passed.len();
    site.script.wait("2h");
    site.run();
    assert!(site.passed.len() > passed && site.passed == numbers(0..site.passed.len()));

    let (mut script, all) = (with_gate(settings()), messages(7_000, json!({})));
    let taken: usize = all.chunks(1_000).map(|part| script.offer(part).0).sum();
    assert_eq!(taken, 6_000);
}

#[test]
fn gates_whose_targets_are_missing_leave_the_store_to_others() {
    let mut site = Site::new();
    site.is_target_missing = true;
    site.script.limit("*", json!({"rate": 1}));
    (0..100).for_each(|lane| site.publish_to(&lane.to_string(), 0..10));
    site.run();
    let gate = site.script.listed_gate();
    assert!(site.script.journal.bytes() < SMALL / 6 && site.overflow.is_empty());
    assert_eq!(gate["backlog"].as_u64().unwrap() + gate["held"].as_u64().unwrap(), 1_000);

    // Each is filled before the next is added, with messages that are larger than its share.
    for number in 0..99 {
        let name = format!("h{number}");
        site.script.call("ok", json!({"op": "add_gate", "name": name, "to": "out"}));
        let job = |url: u32| {
            let (worker, queue) = (format!("gate.{name}"), format!("warrener.gate.{name}"));
            let payload = "x".repeat(20_000);
            Ok(Json::of(
                &json!({"url": url.to_string(), "worker": worker, "queue": queue, "payload": payload}),
            ))
        };
        let offered = GateInput::Offered((0..10).map(job).collect());
        site.script.rules.apply(Input::Gate(name.as_str().into(), offered), site.script.now);
        site.script.commit();
    }
    assert!(site.script.journal.bytes() < SMALL * 6 / 10, "{}", site.script.journal.bytes());
    site.script.submit(json!({"url": "another's"}));
}

#[test]
fn lanes_that_are_paused_or_slow_stop_no_other_however_many_they_are() {
    for count in [1, 10, 100] {
        let (mut site, lanes) =
            (Site::new(), Vec::from_iter((0..count).map(|it| format!("p{it}"))));
        site.script.limit("slow", json!({"rate": 10}));
        for lane in &lanes {
            site.steer("pause", lane);
            site.publish_to(lane, 0..1_500 / count + 30);
        }
        site.publish_to("slow", 0..150);
        site.publish_to("free", 0..500);
        let total = site.queue.len();
        site.run();
        assert_eq!(site.passed_in("free"), 500);
        assert!(site.script.journal.bytes() < SMALL / 2);
        let gate = site.script.listed_gate();
        let waiting = gate["backlog"].as_u64().unwrap() + gate["held"].as_u64().unwrap();
        assert_eq!(waiting as usize, total - site.passed.len());
        let is_shared = gate["error"].as_str().is_some_and(|it| it.contains("wait behind `p"));
        assert_eq!(is_shared, count == 100, "{gate}");

        for _ in 0..100 {
            site.script.wait("100ms");
            while site.step() {}
        }
        assert!((95..=105).contains(&site.passed_in("slow")), "{}", site.passed_in("slow"));
        site.script.limit("slow", json!({"rate": null}));
        lanes.iter().for_each(|lane| site.steer("resume", lane));
        site.run();
        assert!(lanes.iter().all(|lane| site.passed_in(lane) == 1_500 / count + 30));
        assert!(site.passed.len() == total && site.script.journal.overflows.is_empty());
    }
}

#[test]
fn each_lane_keeps_its_order_wherever_a_leader_is_lost() {
    for seed in 0..6 {
        let (mut site, mut rng) = (Site::new(), fastrand::Rng::with_seed(seed));
        let (lanes, mut sent) = (["a", "b", "c"], [0; 3]);
        for _ in 0..150 {
            let at = rng.usize(..3);
            match rng.u8(..10) {
                0 => site.fail_over(),
                1 | 2 => site.steer("pause", lanes[at]),
                3 => site.steer("resume", lanes[at]),
                4 => site.script.limit(lanes[at], json!({"rate": rng.choice([None, Some(5)])})),
                5 => site.is_target_missing = at == 0,
                6 => site.script.wait("2s"),
                _ => {
                    site.publish_to(lanes[at], sent[at]..sent[at] + 20);
                    sent[at] += 20;
                }
            }
            (0..rng.u8(..6)).for_each(|_| _ = site.step());
        }
        assert!(!site.overflow.is_empty(), "{seed}");
        site.is_target_missing = false;
        for lane in lanes {
            site.script.limit(lane, json!({"rate": null}));
            site.steer("resume", lane);
        }
        site.run();
        site.script.wait("5s");
        site.run();
        // A failover can repeat a message.
        let mut seen = std::collections::BTreeSet::new();
        site.passed.retain(|it| seen.insert(it.clone()));
        assert_eq!(lanes.map(|lane| site.passed_in(lane)), sent, "{seed}");
        assert!(site.script.journal.overflows.is_empty());
    }
}

#[test]
fn delayed_messages_overflow_without_starting_their_delay_again() {
    let mut site = Site::new();
    let delayed = json!({"delay": "1h", "payload": "x".repeat(3_000)});
    (0..400).for_each(|number| site.publish(number, delayed.clone()));
    site.publish_to("free", 0..1);
    site.run();
    assert!(site.passed == ["free:0"] && site.script.journal.bytes() < SMALL / 2);
    site.script.wait("59m");
    site.run();
    assert_eq!(site.passed.len(), 1);
    site.script.wait("1m");
    site.run();
    assert_eq!(site.passed.len(), 401);
}

#[test]
fn a_lane_goes_on_after_its_overflow_is_cancelled_or_purged_and_its_twins_are_dropped_at_once() {
    for is_purged in [false, true] {
        let mut site = Site::new();
        site.steer("pause", "a");
        site.publish_to("a", 0..300);
        site.publish_to("a", 0..1);
        site.run();
        assert_eq!(site.script.listed_gate()["totals"]["duplicates"], 1);
        let held = site.script.listed_gate()["held"].as_u64().unwrap() as usize;
        match is_purged {
            true => site.overflow.values_mut().for_each(VecDeque::clear),
            false => site.steer("cancel_lane", "a"),
        }
        (0..2).for_each(|_| site.run());
        assert_eq!(site.script.listed_gate()["backlog"], 0);
        let next = if is_purged { held } else { 0 };
        site.publish_to("a", next..next + 1);
        site.steer("resume", "a");
        site.run();
        assert_eq!(site.passed_in("a"), next + 1);
    }
}

#[test]
fn cancelled_messages_behind_others_neither_pass_hours_later_nor_are_exported() {
    for exports in [false, true] {
        let mut site = Site::new();
        let delayed = |lane| json!({"lane": lane, "delay": "5h", "payload": "x".repeat(3_000)});
        (0..200).for_each(|number| site.publish(number, delayed("a")));
        site.publish("cancelled", delayed("b"));
        site.run();
        site.steer("cancel_lane", "b");
        site.publish("later", delayed("b"));
        site.run();
        site.script.wait("3h");
        if exports {
            let step = json!({"overflow": {"to": "warrener.reply.a"}});
            site.script.call("ok", json!({"op": "transfer", "step": step}));
            site.run();
            assert_eq!(site.exported[site.exported.len() - 2..], ["199", "later"]);
        }
        site.script.wait("2h");
        site.run();
        assert!(site.passed.len() == 201 && !site.passed.contains(&"cancelled".into()));
    }
}

#[test]
fn the_twin_of_a_message_that_is_being_cancelled_overtakes_none() {
    let mut site = Site::new();
    site.steer("pause", "a");
    site.publish_to("a", 0..300);
    site.run();
    let last_held = site.script.listed_gate()["held"].as_u64().unwrap() - 1;
    let sent = ["first".into(), format!("a:{last_held}")];
    sent.iter().for_each(|identity| site.publish(identity, json!({"lane": "a"})));
    // They are offered in the same transaction, before the cancellation has reached any job.
    let cancel = json!({"op": "cancel_lane", "lane": "a"}).to_string();
    let envelope = Envelope { is_admin: true, ..Envelope::default() };
    site.script.rules.apply(Input::Calls(envelope, Some(cancel.as_bytes())), site.script.now);
    site.run();
    site.steer("resume", "a");
    site.run();
    assert_eq!(site.passed, sent);
}

#[test]
fn a_queue_that_no_lane_waits_for_is_read_and_is_given_no_marker() {
    let mut site = Site::new();
    site.overflow.insert(0, [Overflowed::End(1)].into());
    (0..2).for_each(|_| site.run());
    let read = site.script.gates.front();
    assert!(matches!(read, Some(GateEffect::Read(0, Reading::Back { through: None }))), "{read:?}");
    site.run();
    assert_eq!(site.script.listed_gate()["backlog"], 0);
}

#[test]
fn an_overflow_queue_takes_no_message_while_it_is_copied_and_outlasts_its_gates_removal() {
    let mut site = Site::new();
    site.steer("pause", "a");
    site.publish_to("a", 0..300);
    site.run();
    let step = |to| json!({"op": "transfer", "step": {"overflow": {"to": to}}});
    site.script.call("error", step("warrener.journal"));
    assert!(site.script.call("ok", step("warrener.reply.a"))["items"][0].is_u64());
    site.script.call("error", step("warrener.reply.b"));
    site.fail_over();
    let copying = site.script.gates.drain(..).collect::<Vec<_>>();
    site.publish_to("a", 300..310);
    site.run();
    assert_eq!(site.queue.len(), 10);
    site.script.gates.extend(copying);
    site.run();
    assert!(site.queue.is_empty() && site.exported.last().unwrap() == "a:299");

    // With nothing left in the store, only the overflow queue keeps the gate.
    site.script.call("ok", json!({"op": "remove_gate", "name": "g"}));
    for number in 0..300 - site.exported.len() {
        let job = json!({"worker": "gate.g", "url": format!("a:{number}")});
        site.script.call("ok", json!({"op": "cancel", "job": job}));
    }
    site.script.observe_empty();
    let gate = site.script.listed_gate();
    assert_eq!((&gate["state"], &gate["held"]), (&"removed".into(), &0.into()));
}
