//! Lanes against hosts that throttle or fail, on a virtual clock.

use std::collections::{BTreeMap, VecDeque};

use serde_json::{Value, json};

use crate::{
    coordinator::{
        rules::{Depth, Effect, Envelope, Input, Inquiry, Liveness, Rules, Settings},
        store::Store,
    },
    protocol::Time,
};

const EPOCH: u64 = 1_900_000_000_000;
const JOB_MILLIS: u64 = 100;
const SLOTS: usize = 16;

/// One queue and one worker. Times are milliseconds from the beginning.
struct World {
    rules: Rules,
    now: u64,
    /// From a job's publish to its `start`. Each trip takes up to half as long again.
    trip: u64,
    calls: u64,
    queue: VecDeque<(u64, Value)>,
    /// Jobs whose `start` is unanswered, by its correlation id, and those that may run.
    starting: BTreeMap<u64, Value>,
    admitted: VecDeque<(Value, Value)>,
    /// Reports, by when they are due.
    running: BTreeMap<(u64, u64), Value>,
    /// Every run: when it began, its lane, and its report's `op`.
    runs: Vec<(u64, String, &'static str)>,
}

impl World {
    fn new(settings: Settings, trip: u64) -> World {
        let rules = Rules::take_over(settings, Store::default(), 1, Time(EPOCH));
        let (queue, starting, admitted, running, runs) = Default::default();
        World { rules, now: 0, trip, calls: 0, queue, starting, admitted, running, runs }
    }

    fn submit(&mut self, lanes: &[&str], each: usize) {
        for number in 0..each {
            for lane in lanes {
                let job = json!({"url": format!("{lane}:{number}"), "lane": lane});
                self.call(&json!({"op": "submit", "job": job}));
            }
        }
    }

    /// Runs until `done` jobs are done. `host` sees the runs so far, and gives the next one's `op`.
    fn run(&mut self, done: usize, host: impl Fn(&World, &str) -> &'static str) {
        let mut left = done;
        while left > 0 {
            self.now += 1;
            assert!(self.now < 600_000, "{left} jobs are stuck");
            while let Some(due) = self.running.first_entry().filter(|it| it.key().0 <= self.now) {
                let report = due.remove();
                left -= usize::from(report["op"] == "done");
                self.call(&report);
            }
            while self.running.len() + self.starting.len() + self.admitted.len() < SLOTS
                && let Some((_, job)) = self.queue.pop_front_if(|(at, _)| *at <= self.now)
            {
                self.starting.insert(self.calls + 1, job.clone());
                self.call(&json!({"op": "start", "job": job}));
            }
            while let Some((job, answer)) = self.admitted.pop_front() {
                let lane = job["lane"].as_str().unwrap();
                self.begin(&job, &answer["token"], lane, host(self, lane));
            }
            if self.rules.deadline().is_some_and(|at| at.0 <= EPOCH + self.now) {
                self.commit();
            }
        }
    }

    fn begin(&mut self, job: &Value, token: &Value, lane: &str, op: &'static str) {
        let mut report = json!({"op": op, "job": job, "token": token});
        match op {
            "throttled" => report["retry_after"] = json!(2),
            "fail" => report["error"] = json!("down"),
            _ => {}
        }
        let takes = if op == "throttled" { self.trip } else { JOB_MILLIS };
        self.running.insert((self.now + takes, token.as_u64().unwrap()), report);
        self.runs.push((self.now, lane.into(), op));
    }

    fn call(&mut self, call: &Value) {
        self.calls += 1;
        let envelope = Envelope {
            reply_to: Some("warrener.reply.worker".into()),
            correlation_id: Some(self.calls.to_string().into()),
            ..Envelope::default()
        };
        self.apply(Input::Calls(envelope, Some(call.to_string().as_bytes())));
        self.commit();
    }

    fn apply(&mut self, input: Input<'_>) {
        self.rules.apply(input, Time(EPOCH + self.now));
    }

    /// Plays the broker.
    fn commit(&mut self) {
        let output = self.rules.end_transaction(Time(EPOCH + self.now));
        for effect in output.effects {
            match effect {
                Effect::Reply(it) => {
                    let answer: Value = serde_json::from_slice(&it.body.into_bytes()).unwrap();
                    assert_ne!(answer["status"], "error", "{answer}");
                    let job = self.starting.remove(&it.correlation_id.unwrap().parse().unwrap());
                    self.admitted
                        .extend(job.filter(|_| answer["status"] == "run").map(|job| (job, answer)));
                }
                Effect::Publish(it) => {
                    let arrival = self.now + self.trip + it.serial % 997 % (self.trip / 2);
                    self.queue.push_back((arrival, it.job.decode().unwrap()));
                    self.apply(Input::Published {
                        key: it.key,
                        serial: it.serial,
                        outcome: Ok(()),
                    });
                }
                _ => {}
            }
        }
        for inquiry in output.inquiries {
            match inquiry {
                Inquiry::Probe(caller) => self.apply(Input::Probed(caller, Liveness::Alive)),
                Inquiry::Marker(number) => self.apply(Input::Marker(number)),
                Inquiry::Binding { .. } => panic!("these workers take nothing"),
                Inquiry::Measure(queue) => {
                    let ready = self.queue.iter().filter(|(at, _)| *at <= self.now).count() as u32;
                    self.apply(Input::Measured {
                        queue,
                        depth: Some(Depth { ready, consumers: 1 }),
                    });
                }
            }
        }
    }

    /// When each of a lane's runs that reported `op` began.
    fn times(&self, lane: &str, op: &str) -> impl DoubleEndedIterator<Item = u64> {
        self.runs.iter().filter(move |run| run.1 == lane && run.2 == op).map(|run| run.0)
    }

    fn last_done(&self, lane: &str) -> u64 {
        self.times(lane, "done").next_back().unwrap()
    }

    /// What a host says that takes so many requests in any second.
    fn tolerating(&self, lane: &str, per_second: usize) -> &'static str {
        let recent = self.times(lane, "done").rev().take_while(|at| self.now - at < 1_000);
        if recent.count() < per_second { "done" } else { "throttled" }
    }
}

#[test]
fn a_strict_host_is_learned_with_few_refusals_and_slows_no_other() {
    for trip in [5, 150] {
        let mut world = World::new(Settings::default(), trip);
        world.submit(&["strict", "calm"], 500);
        world.run(1_000, |world, lane| match lane {
            "strict" => world.tolerating(lane, 20),
            _ => "done",
        });
        assert!(world.times("strict", "throttled").count() <= 30);
        assert!(world.last_done("strict") <= 45_000, "{} ms", world.last_done("strict"));
        assert!(world.last_done("calm") <= 1_000 * JOB_MILLIS / SLOTS as u64);
    }
}

#[test]
fn without_learning_a_throttle_only_pauses() {
    let refusals = |learning| {
        let mut world = World::new(Settings { learning, ..Settings::default() }, 10);
        world.submit(&["strict"], 200);
        world.run(200, |world, lane| world.tolerating(lane, 20));
        world.times("strict", "throttled").count()
    };
    assert!(refusals(false) > 3 * refusals(true));
}

#[test]
fn a_configured_rate_is_never_exceeded_and_long_trips_cost_little_of_it() {
    for trip in [5, 60, 150] {
        let mut world = World::new(Settings::default(), trip);
        world.call(&json!({"op": "limit", "lane": "strict", "rate": 18}));
        world.submit(&["strict"], 540);
        world.run(540, |world, lane| world.tolerating(lane, 18));
        assert_eq!(world.times("strict", "throttled").count(), 0);
        let share = 30_000.0 / world.last_done("strict") as f64;
        assert!(share >= 0.95, "{share} of the rate with trips of {trip} ms");
    }
}

#[test]
fn a_learned_rate_recovers_when_its_host_does() {
    let mut world = World::new(Settings::default(), 10);
    world.submit(&["strict"], 1_000);
    world.run(1_000, |world, lane| {
        world.tolerating(lane, if world.now < 20_000 { 5 } else { usize::MAX })
    });
    let end = world.last_done("strict");
    assert!(end < 80_000, "{end} ms, where the old rate takes 200 s");
}

#[test]
fn an_outage_costs_a_few_runs_unless_the_breaker_is_off() {
    let outage = |breaker| {
        let mut world = World::new(Settings { breaker, ..Settings::default() }, 10);
        world.submit(&["down"], 60);
        world.run(60, |world, _| if world.now < 60_000 { "fail" } else { "done" });
        (world.times("down", "fail").count(), world.last_done("down"))
    };
    let (failures, end) = outage(true);
    assert!(failures <= 2 * SLOTS && end <= 91_000, "{failures} failures, and {end} ms");
    assert!(outage(false).0 >= 5 * 60);
}

#[test]
fn limited_lanes_keep_their_rates_behind_a_flood() {
    let mut world = World::new(Settings::default(), 10);
    let rates = [("slow", 1), ("medium", 5), ("quick", 40)];
    world.submit(&["flood"], 4_000);
    for (lane, rate) in rates {
        world.call(&json!({"op": "limit", "lane": lane, "rate": rate}));
        world.submit(&[lane], 30 * rate);
    }
    world.run(4_200, |_, _| "done");
    for (lane, rate) in rates {
        let starts = world.times(lane, "done").filter(|at| (5_000..25_000).contains(at)).count();
        assert!((19 * rate..=20 * rate).contains(&starts), "{lane} had {starts} starts in 20 s");
    }
}
