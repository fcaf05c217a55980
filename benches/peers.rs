//! `warrener bench`, Redis, BullMQ and Celery on the same work, in turn. `benches/compare` runs this.

#[path = "../tests/support/mod.rs"]
mod support;
mod targets;

use std::{
    collections::BTreeMap,
    env,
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

/// Syncing every write is slow, and steady, so that side gets this part of the work.
const ALWAYS_SHARE: usize = 5;
const PYTHON_JOBS: usize = 10_000;
const NODE_JOBS: usize = 30_000;
const BARE: &str = "the bare broker";

/// The least ratio of a scenario to another side. The rates of `latency` are one over a call's time.
const TARGETS: [(&str, &str, f64); 9] = [
    ("jobs", "BullMQ", 3.5),
    ("jobs", BARE, 0.55),
    ("calls", "BullMQ", 1.2),
    ("latency", BARE, 1.0),
    ("duplicates", "Redis", 1.0),
    ("done", "Redis", 2.0),
    ("node", "BullMQ", 2.0),
    ("python", "Celery", 3.5),
    ("python", "BullMQ", 1.0),
];
const SCENARIOS: [&str; 10] = [
    "done",
    "duplicates",
    "submit",
    "queued",
    "calls",
    "latency",
    "jobs",
    "lanes",
    "python",
    "node",
];

/// Name scenarios to run only those.
fn main() -> ExitCode {
    let named: Vec<String> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let scenarios =
        SCENARIOS.into_iter().filter(|it| named.is_empty() || named.contains(&it.to_string()));
    let mut rates = BTreeMap::<&str, BTreeMap<String, Vec<f64>>>::new();
    for scenario in (0..ROUNDS).flat_map(|_| scenarios.clone()) {
        let round = measure(scenario);
        eprintln!("{scenario}: {round:.0?}");
        for (side, rate) in round {
            rates.entry(scenario).or_default().entry(side).or_default().push(rate);
        }
    }

    let mut targets = Targets::default();
    let ours = |scenario| rates.get(scenario).map(|sides| median(sides["Warrener"].clone()));
    for scenario in scenarios {
        for (side, theirs) in rates[scenario].iter().filter(|(side, _)| *side != "Warrener") {
            let (ours, theirs) = (ours(scenario).unwrap(), median(theirs.clone()));
            let ratio = ours / theirs;
            let figure =
                format!("{scenario}: {ours:.0} a second, {ratio:.2} times {side} ({theirs:.0})");
            match TARGETS.iter().find(|it| (it.0, it.1) == (scenario, side)) {
                Some((.., least)) => targets.check(ratio >= *least, figure, &format!("{least:.2}")),
                None => println!("{:7}{figure}", ""),
            }
        }
    }
    if let Some(share) = ours("lanes").zip(ours("jobs")).map(|(lanes, jobs)| lanes / jobs) {
        targets.check(share >= 0.85, format!("lanes: {share:.2} times jobs"), "0.85");
    }
    targets.exit_code()
}

/// One round: each side's works a second.
fn measure(scenario: &str) -> Vec<(String, f64)> {
    let (warren, mut rates) = (Warren::new(), Vec::new());
    let count = if matches!(scenario, "python" | "node") {
        let (count, coordinator) =
            (if scenario == "node" { NODE_JOBS } else { PYTHON_JOBS }, warren.serve(&[]));
        rates.push(("Warrener".into(), script(&warren, scenario, "warrener", &[&count])));
        coordinator.kill();
        rates.extend(
            (scenario == "python")
                .then(|| ("Celery".into(), script(&warren, scenario, "celery", &[&count]))),
        );
        count
    } else {
        let line =
            warren.run(&["bench", "--json", "--scenario", scenario]).success().json().remove(0);
        let rate = |side: &Value| match scenario {
            "latency" => 1e3 / side["p50_ms"].as_f64().unwrap(),
            _ => side["per_second"].as_f64().unwrap(),
        };
        rates.extend([("Warrener".into(), rate(&line)), (BARE.into(), rate(&line["bare"]))]);
        line["count"].as_u64().unwrap() as usize
    };
    for (sync, label, count) in
        [("everysec", "", count), ("always", ", always synced", count / ALWAYS_SHARE)]
    {
        let redis = Redis::start(sync);
        let bullmq = |language, work: &str| {
            script(&warren, language, "bullmq", &[&count, &redis.port.number, &work])
        };
        let (peer, rate) = match scenario {
            "lanes" | "queued" => break,
            "done" | "duplicates" | "latency" => ("Redis", redis.alone(scenario, count)),
            "python" | "node" => ("BullMQ", bullmq(scenario, "jobs")),
            _ => ("BullMQ", bullmq("node", scenario)),
        };
        rates.push((format!("{peer}{label}"), rate));
    }
    rates
}

/// Runs one side in Python or Node, which prints its rate.
fn script(warren: &Warren, language: &str, side: &str, arguments: &[&dyn ToString]) -> f64 {
    let (program, file) = match language {
        "python" => ("benches/python/.venv/bin/python", format!("benches/python/with_{side}.py")),
        _ => ("node", format!("benches/node/{side}.mjs")),
    };
    let output = warren
        .program(program)
        .arg(file)
        .args(arguments.iter().map(|it| it.to_string()))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().parse().unwrap()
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
    fn start(sync: &str) -> Redis {
        let (port, home) = (Port::reserve().unwrap(), Scratch::create().unwrap());
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--port", &port.number.to_string(), "--save", ""]);
        command.args(["--appendonly", "yes", "--appendfsync", sync, "--dir"]).arg(&home.path);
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
