use std::fs;

use serde_json::{Value, json};

use crate::{
    Shell, assert_has, column, kill,
    support::{Scratch, Warren, eventually, job, with},
};

fn with_dead_jobs() -> Warren {
    let warren = Warren::serving();
    let caller = warren.caller();
    let errors = [("a.test/1", "Timeout"), ("a.test/2", "HTTP 404"), ("b.test/1", "timeout")];
    for (url, error) in errors {
        kill(&caller, &with(job(&format!("https://{url}")), json!({"payload": url})), error);
    }
    warren
}

fn payloads(warren: &Warren, filter: &str) -> Vec<String> {
    let dead = warren.json(format!("dead list {filter}").trim());
    let mut payloads: Vec<_> = column(&dead, "/job/payload").into_iter().map(Into::into).collect();
    payloads.sort();
    payloads
}

#[test]
fn dead_jobs_are_filtered_paged_and_shown() {
    let warren = with_dead_jobs();
    assert_eq!(payloads(&warren, "--error TIMEOUT"), ["a.test/1", "b.test/1"]);
    assert_eq!(payloads(&warren, "--lane a.test --matching */2"), ["a.test/2"]);
    assert_eq!(payloads(&warren, "HTTPS://B.test/1#top"), ["b.test/1"]);
    assert_has(&warren.says("dead list --older-than 1h"), "No dead job");

    let first = warren.sh("--json dead list --limit 2").success();
    let cursor = first.stderr.split_whitespace().last().unwrap();
    let pages = [first.json(), warren.json(&format!("dead list --after {cursor}"))];
    assert_eq!(pages.concat(), warren.json("dead list --all"));
    let key = pages[1][0]["key"].as_str().unwrap();
    assert_has(&warren.says(&format!("dead show {}", &key[..8])), key);
    assert_has(&warren.fails(1, "dead show a:1"), "no dead job");
}

#[test]
fn replay_and_purge_ask_first_and_change_only_their_matches() {
    let warren = with_dead_jobs();
    assert_has(&warren.fails(2, "dead purge"), "purge 3 dead jobs; pass --yes");
    assert_eq!(warren.says("dead replay https://a.test/2"), "Replayed 1 job.\n");
    assert_eq!(warren.says("dead purge --lane b.test --yes"), "Purged 1 job.\n");
    let caller = warren.caller();
    let state = |url| caller.state(&job(&format!("https://{url}")));
    assert_eq!(["a.test/1", "a.test/2", "b.test/1"].map(state), ["dead", "queued", "absent"]);
}

#[test]
fn a_purge_spares_a_job_that_was_replayed_after_it_was_listed() {
    let warren = with_dead_jobs();
    let listed = warren.json("dead list");
    warren.says("dead replay https://a.test/2");
    let dead: Vec<Value> = listed.iter().map(|dead| json!([dead["key"], dead["since"]])).collect();
    let caller = warren.caller();
    let purged = caller.admin(json!({"op": "transfer", "step": {"purge": {"dead": dead}}}));
    assert_eq!(purged["items"].as_array().unwrap().len(), 2);
    assert_eq!(caller.state(&job("https://a.test/2")), "queued");
}

#[test]
fn an_archive_is_read_by_submit_and_nothing_is_purged_without_one() {
    let (warren, scratch) = (with_dead_jobs(), Scratch::create().unwrap());
    let folder = scratch.path.join("dead");
    let archive = format!("dead archive --to {} --lane a.test --yes", folder.display());
    fs::write(&folder, "in the way").unwrap();
    assert_has(&warren.fails(1, &archive), "cannot create");
    assert_eq!(payloads(&warren, "").len(), 3);

    fs::remove_file(&folder).unwrap();
    let archived = &warren.json(&archive)[0];
    assert_eq!((&archived["archived"], fs::read_dir(&folder).unwrap().count()), (&json!(2), 1));
    assert_eq!(payloads(&warren, ""), ["b.test/1"]);

    let file = archived["files"][0].as_str().unwrap();
    assert_eq!(fs::read(file).unwrap()[..2], [0x1f, 0x8b]);
    assert_eq!(warren.says(&format!("submit --file {file}")), "2 accepted, 0 duplicate\n");
    let delivered = warren.caller().work_as("crawler", 1).begin().job;
    assert_eq!(delivered["url"], format!("https://{}", delivered["payload"].as_str().unwrap()));
}

#[test]
fn a_chains_step_is_not_submitted_without_what_it_was_given() {
    let warren = Warren::serving();
    let submit = warren.piped("submit --file -", "{\"url\":\"a:1\",\"previous\":7}\n");
    assert_eq!((submit.code, &*submit.stdout), (Some(1), "0 accepted, 0 duplicate, 1 failed\n"));
    assert_has(&submit.stderr, "would lose its `previous`");
}

#[test]
fn jobs_that_were_dead_lettered_are_put_back_and_other_messages_are_left() {
    let warren = Warren::new();
    warren.serve(&["--no-fairness"]);
    let (caller, rejected) = (warren.caller().work_as("crawler", 0), warren.name("rejected"));
    let urls = Vec::from_iter((0..1_200).map(|number| number.to_string()));
    caller
        .expect("ok", json!({"op": "submit_urls", "shared": {"worker": "crawler"}, "urls": urls}));
    for _ in &urls {
        let delivery = caller.take();
        for body in [&b"junk"[..], &delivery.body] {
            caller.publish("", &rejected, body, Default::default());
        }
        caller.ack(delivery.tag);
    }
    caller.ask("cancel", &job("0"), "ok");

    assert_eq!(
        warren.json("requeue"),
        [json!({"requeued": 1_199, "not_needed": 1, "left": 1_200})]
    );
    let again = std::collections::BTreeSet::from_iter(
        (1..1_200).map(|_| caller.take().json()["url"].to_string()),
    );
    assert_eq!(again.len(), 1_199);
    eventually("the junk is back", || caller.depth(&rejected) == Some(1_200));
    assert_has(&warren.says("requeue"), "Put back 0 jobs. Left 1,200 other messages");
}
