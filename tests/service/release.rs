//! What each release's own binary stored opens whole. `tests/upgrade` had it write these.

use std::fs;

use serde_json::Value;

use crate::support::{Warren, shared_node};

/// Each one's folder, and the namespace of its journal.
const RELEASES: [(&str, &str); 2] = [("release-1", "fixture"), ("release-2", "release-2")];
const FLAGS: &[&str] = &["--dead-for", "32000d", "--allow-queue", "gated"];

fn path(release: &str, file: &str) -> String {
    format!("{}/tests/fixtures/{release}/{file}", env!("CARGO_MANIFEST_DIR"))
}

/// An export of the namespace says all that the release's did.
fn assert_is_whole(warren: &Warren, release: &str) {
    let ours = warren.run(&["export"]).success().json();
    let released = fs::read_to_string(path(release, "export.jsonl")).unwrap();
    let lines: Vec<Value> = released.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    assert!(lines.len() > 70);
    for line in &lines[1..] {
        assert!(ours.iter().any(|it| has_all_of(it, line)), "{line} is missing from {ours:#?}");
    }
}

/// But for the fields that move on with time, or that name the namespace.
fn has_all_of(ours: &Value, released: &Value) -> bool {
    match released.as_object() {
        Some(fields) => fields.iter().all(|(name, field)| {
            ["next", "since", "queue"].contains(&name.as_str()) || has_all_of(&ours[name], field)
        }),
        None => ours == released,
    }
}

#[test]
fn its_journal_opens_whole_and_keeps_the_order_of_held_jobs() {
    for (release, namespace) in RELEASES {
        let warren = Warren::at(&shared_node().url(), namespace);
        let (caller, stream) = (warren.caller(), [("x-queue-type", crate::text("stream"))]);
        caller.declare(&warren.name("journal"), crate::table(stream));
        for record in fs::read_to_string(path(release, "journal.hex")).unwrap().lines() {
            let record = hex::decode(record).unwrap();
            caller.publish("", &warren.name("journal"), &record, Default::default());
        }
        warren.serve(FLAGS).kill();
        warren.serve(FLAGS);
        assert_is_whole(&warren, release);

        let worker = caller.work_as("crawler", 1);
        warren.run(&["resume", "paused.example"]).success();
        for number in (2..60).step_by(3) {
            let run = worker.begin();
            assert_eq!(run.job["url"], format!("https://paused.example/held/{number}"));
            worker.report(&run, "done", serde_json::json!({}));
        }
    }
}

#[test]
fn its_export_and_its_archive_open_whole() {
    for (release, _) in RELEASES {
        let warren = Warren::new();
        warren.serve(FLAGS);
        warren.run(&["import", "--file", &path(release, "export.jsonl")]).success();
        assert_is_whole(&warren, release);

        warren.run(&["submit", "--file", &path(release, "archive.jsonl.gz")]).success();
        let run = warren.caller().work_as("crawler", 1).begin();
        assert_eq!(
            (&run.job["url"], &run.job["payload"]["id"]),
            (&"archived".into(), &u64::MAX.into())
        );
    }
}
