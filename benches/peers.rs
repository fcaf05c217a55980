//! `warrener bench`, Redis and BullMQ on the same work, in turn. `benches/compare` runs this.

#[path = "../tests/support/mod.rs"]
mod support;
mod targets;

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    process::{Command, ExitCode},
    thread,
    time::Instant,
};

use serde_json::Value;
use sha2::{Digest, Sha256};
use support::{Port, Process, Scratch, Warren, eventually_some};
use targets::Targets;

const ROUNDS: usize = 5;
/// As in `warrener bench`.
const BATCH: usize = 1_000;
const BATCHES_AT_ONCE: usize = 3;

/// Each scenario's peer, and the least ratio to it and to the bare broker.
const SCENARIOS: [(&str, &str, Option<f64>, Option<f64>); 7] = [
    ("done", "Redis", Some(1.0), Some(0.6)),
    ("duplicates", "Redis", Some(1.0), Some(0.6)),
    ("submit", "BullMQ", Some(5.0), None),
    ("queued", "BullMQ", None, None),
    ("calls", "BullMQ", Some(1.5), None),
    // Its rates are one over the median time of a call.
    ("latency", "Redis", None, Some(1.0 / 1.25)),
    ("jobs", "BullMQ", Some(2.0), Some(0.45)),
];

fn main() -> ExitCode {
    let warren = Warren::new();
    let mut rates = BTreeMap::<_, [Vec<f64>; 3]>::new();
    for (scenario, peer, ..) in SCENARIOS.iter().cycle().take(ROUNDS * SCENARIOS.len()) {
        let line = bench(&warren, scenario);
        let rate = |side: &Value| match *scenario {
            "latency" => 1e3 / side["p50_ms"].as_f64().unwrap(),
            _ => side["per_second"].as_f64().unwrap(),
        };
        let (redis, count) = (Redis::start(), line["count"].as_u64().unwrap() as usize);
        let theirs = if *peer == "Redis" {
            redis.alone(scenario, count)
        } else {
            redis.bullmq(scenario, count)
        };
        let round = [rate(&line), rate(&line["bare"]), theirs];
        eprintln!("{scenario}: Warrener, bare, {peer}: {round:.0?} a second");
        rates
            .entry(scenario)
            .or_default()
            .iter_mut()
            .zip(round)
            .for_each(|(all, one)| all.push(one));
    }

    let mut targets = Targets::default();
    for (scenario, peer, of_peer, of_bare) in &SCENARIOS {
        let [ours, bare, theirs] = rates[scenario].clone().map(median);
        for (name, other, least) in [(*peer, theirs, of_peer), ("the bare broker", bare, of_bare)] {
            let ratio = ours / other;
            let figure =
                format!("{scenario}: {ours:.0} a second, {ratio:.2} times {name} ({other:.0})");
            match least {
                Some(least) => targets.check(ratio >= *least, figure, &format!("{least:.2}")),
                None => println!("{:7}{figure}", ""),
            }
        }
    }
    targets.exit_code()
}

fn bench(warren: &Warren, scenario: &str) -> Value {
    let output = warren.command(&["bench", "--json", "--scenario", scenario]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// A new, empty server.
struct Redis {
    _process: Process,
    port: Port,
    _home: Scratch,
}

impl Redis {
    fn start() -> Redis {
        let (port, home) = (Port::reserve().unwrap(), Scratch::create().unwrap());
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--port", &port.number.to_string(), "--save", ""]);
        command.args(["--appendonly", "yes", "--appendfsync", "everysec", "--dir"]).arg(&home.path);
        let redis = Redis { _process: Process::spawn(&mut command), port, _home: home };
        redis.connect();
        redis
    }

    fn connect(&self) -> BufReader<TcpStream> {
        let socket = eventually_some("Redis listens", || {
            TcpStream::connect(("127.0.0.1", self.port.number)).ok()
        });
        socket.set_nodelay(true).unwrap();
        BufReader::new(socket)
    }

    fn bullmq(&self, scenario: &str, count: usize) -> f64 {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/bullmq/run.mjs");
        let arguments = [script, &self.port.number.to_string(), scenario, &count.to_string()];
        let output = Command::new("node").args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim().parse().unwrap()
    }

    /// With no client library, so that the figure is Redis's own.
    fn alone(&self, scenario: &str, count: usize) -> f64 {
        if scenario == "latency" {
            let mut socket = self.connect();
            let seconds = (0..count).map(|number| {
                let began = Instant::now();
                set_new(&mut socket, number..number + 1, "+OK\r\n");
                began.elapsed().as_secs_f64()
            });
            return 1.0 / median(seconds.collect());
        }
        let new = self.pipeline(count, "+OK\r\n");
        if scenario == "done" { new } else { self.pipeline(count, "$-1\r\n") }
    }

    fn pipeline(&self, count: usize, reply: &str) -> f64 {
        let began = Instant::now();
        thread::scope(|scope| {
            for task in 0..BATCHES_AT_ONCE {
                let mut socket = self.connect();
                let firsts = (task * BATCH..count).step_by(BATCHES_AT_ONCE * BATCH);
                scope.spawn(move || {
                    firsts.for_each(|first| {
                        set_new(&mut socket, first..count.min(first + BATCH), reply)
                    });
                });
            }
        });
        count as f64 / began.elapsed().as_secs_f64()
    }
}

/// `SET key 1 NX EX 86400` for each, where the key is a URL's SHA-256.
fn set_new(socket: &mut BufReader<TcpStream>, numbers: std::ops::Range<usize>, reply: &str) {
    let command = |number| {
        let key = hex::encode(Sha256::digest(format!("https://example.org/page/{number}")));
        let words = ["SET", &key, "1", "NX", "EX", "86400"];
        format!("*6\r\n{}", words.map(|word| format!("${}\r\n{word}\r\n", word.len())).concat())
    };
    let commands: String = numbers.clone().map(command).collect();
    socket.get_mut().write_all(commands.as_bytes()).unwrap();
    let mut line = String::new();
    for _ in numbers {
        line.clear();
        socket.read_line(&mut line).unwrap();
        assert_eq!(line, reply);
    }
}
