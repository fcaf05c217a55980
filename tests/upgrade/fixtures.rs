//! A journal, an export and an archive. Nothing in them runs or expires for ninety years.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::{
    support::{Scratch, Warren, job, shared_node, with},
    version::Version,
};

const LONG: &str = "32000d";

/// The namespace is named as the folder is.
pub fn write(release: &Version, folder: &Path) {
    let namespace = folder.file_name().unwrap().to_str().unwrap();
    let (warren, scratch) =
        (Warren::at(&shared_node().url(), namespace), Scratch::create().unwrap());
    let run = |arguments: &[&str]| release.spawn(&warren, arguments).feed("").wait().success();
    let coordinator =
        release.spawn(&warren, &["serve", "--dead-for", LONG, "--allow-queue", "gated"]);
    coordinator.await_log("leading");
    let caller = warren.caller().work_as("crawler", 1);
    let end = |url, op, report| {
        let options = json!({"fresh_for": LONG, "backoff": LONG, "payload": {"id": u64::MAX}});
        caller.ask("submit", &with(job(url), options), "accepted");
        caller.report(&caller.begin(), op, report);
    };
    end("archived", "fail", json!({"error": "gone", "permanent": true}));
    run(&["dead", "archive", "--to", scratch.path.to_str().unwrap(), "--yes"]);
    end("dead", "fail", json!({"error": "gone", "permanent": true}));
    end("done", "done", json!({"result": {"pages": 3}}));
    end("backs off", "fail", json!({"error": "busy"}));
    caller.ask("submit", &with(job("delayed"), json!({"delay": LONG})), "accepted");

    caller.expect("ok", json!({"op": "pause", "lane": "paused.example"}));
    caller.expect(
        "ok",
        json!({"op": "limit", "lane": "slow.example", "rate": 0.5, "concurrency": 2}),
    );
    run(&["limit", "line.example", "--ordered", "--weight", "3", "--burst", "2", "--rate", "1"]);
    run(&["gate", "add", "mail", "--to-queue", "gated"]);
    run(&["pause", "--worker", "mailer"]);
    run(&["submit", "--worker", "mailer", "--lane", "line.example", "first", "second"]);
    let pages = |name: &str, count: i64| -> Vec<Value> {
        let options = |number| json!({"priority": number % 3 - 1, "payload": {"é": number}});
        let page = |number| job(&format!("https://paused.example/{name}/{number}"));
        (0..count).map(|number| with(page(number), options(number))).collect()
    };
    pages("held", 60).iter().for_each(|page| drop(caller.ask("submit", page, "accepted")));
    for op in ["chain", "group"] {
        caller
            .expect("accepted", json!({"op": op, "id": op, "jobs": pages(op, 3), "then": job(op)}));
    }
    let tick = &pages("tick", 1)[0];
    let zone = "Europe/Prague";
    caller.expect(
        "ok",
        json!({"op": "schedule", "name": "leap", "cron": "0 0 29 2 *", "zone": zone, "job": tick}),
    );

    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("export.jsonl"), run(&["export"]).stdout).unwrap();
    let archive = fs::read_dir(&scratch.path).unwrap().next().unwrap().unwrap();
    fs::copy(archive.path(), folder.join("archive.jsonl.gz")).unwrap();
    coordinator.terminate();
    coordinator.wait();
    let records: String = warren.read_journal().iter().map(|it| hex::encode(it) + "\n").collect();
    fs::write(folder.join("journal.hex"), records).unwrap();
}
