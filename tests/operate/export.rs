use serde_json::{Value, json};

use crate::{
    Shell, assert_has, column, kill, start,
    support::{Caller, Scratch, Warren, eventually_some, job, with},
};

/// Written by the first version. It is never edited: a later version adds a file of its own.
const VERSION_1: &str = include_str!("export-v1.jsonl");

const URLS: [&str; 10] = [
    "done:1",
    "dead:1",
    "delayed:1",
    "backoff:1",
    "https://paused.test/",
    "queued:1",
    "own:1",
    "step:1",
    "step:2",
    "member:1",
];

/// One of everything.
pub fn populate(warren: &Warren) {
    let caller = warren.caller();
    let result = json!({"title": "é", "n": u64::MAX});
    let done = with(job("done:1"), json!({"fresh_for": "100d"}));
    caller.expect("ok", json!({"op": "done", "job": done, "result": result}));
    kill(&caller, &job("dead:1"), "HTTP 410");
    let flaky = with(job("backoff:1"), json!({"backoff": "1h"}));
    let token = start(&caller, &flaky);
    caller.expect("ok", json!({"op": "fail", "job": flaky, "token": token, "error": "HTTP 503"}));
    caller.ask("submit", &with(job("delayed:1"), json!({"delay": "1h"})), "accepted");
    warren.says("pause paused.test");
    warren.says("limit * --concurrency 8");
    warren.says("limit slow.test --rate 0.5");
    warren.says("submit -w crawler --payload [1] https://paused.test/ queued:1");
    warren.says("schedule add hourly --every 1h -w crawler tick:1");
    warren.says("flow add steps --chain -w crawler --then report:1 step:1 step:2 step:3");
    caller.ask("done", &job("step:1"), "ok");
    warren.says("flow add open --open -w crawler member:1 done:1 dead:1");
    warren.says("flow add broken --chain -w crawler dead:1 never:1 never:2");
}

/// What an operator or a caller can learn, but for when a job was last published.
pub fn answers(warren: &Warren) -> String {
    let caller = warren.caller();
    let mut answers = vec![caller.call(json!({"op": "stats"}))];
    for url in URLS {
        let mut inspected = caller.ask("inspect", &job(url), "ok");
        if inspected["state"] == "queued" || inspected["reason"] == "paused" {
            inspected["since"].take();
        }
        answers
            .extend([inspected, caller.call(json!({"op": "result", "job": job(url), "wait": 0}))]);
    }
    let mut lanes = caller.admin(json!({"op": "list_lanes"}));
    // Jobs without a lane count under `*` only if they came after a job with one. `stats` has all.
    lanes["items"][0]["queued"].take();
    answers.push(lanes);
    for listing in ["list_flows", "list_schedules", "list_dead"] {
        answers.push(caller.admin(json!({"op": listing})));
    }
    let members = ["steps", "open", "broken"].map(|id| json!({"op": "members", "id": id}));
    answers.extend(members.map(|call| caller.call(call)));
    format!("{:#}", Value::from(answers)).replace(&warren.name("work"), "NS.work")
}

/// Does every job in the queue, up to the callback.
pub fn run_until_report(worker: &Caller) -> Vec<Value> {
    let mut jobs: Vec<Value> = Vec::new();
    while jobs.last().is_none_or(|job| job["url"] != "report:1") {
        let run = worker.begin();
        worker.report(&run, "done", json!({"result": run.job["url"]}));
        jobs.push(run.job);
    }
    jobs
}

#[test]
fn export_then_import_gives_equal_answers() {
    let (source, target, scratch) =
        (Warren::serving(), Warren::serving(), Scratch::create().unwrap());
    populate(&source);
    let caller = source.caller();
    caller.ask("request", &job("own:1"), "granted");
    caller.ask("queued", &job("own:1"), "ok");
    let before = answers(&source);

    let file = scratch.path.join("backup.jsonl.gz").display().to_string();
    assert_eq!(source.sh(&format!("export --file {file}")).success().stderr, "");
    assert_eq!(target.says(&format!("import --file {file}")), "26 imported, 0 known\n");
    assert_eq!(answers(&target), before);
    assert_eq!(target.says(&format!("import --file {file}")), "0 imported, 26 known\n");
    assert_eq!(answers(&target), before);
    assert_eq!(answers(&source), before);

    for warren in [source, target] {
        let jobs = run_until_report(&warren.caller().work_as("crawler", 1));
        let mut urls = column(&jobs, "/url");
        urls.sort();
        assert_eq!(urls, ["member:1", "queued:1", "report:1", "step:2", "step:3"]);
        assert_eq!(jobs[4]["flow"], json!({"id": "steps", "total": 3, "done": 3, "dead": 0}));
    }
}

#[test]
fn a_queued_job_that_an_older_export_lacks_is_left_absent() {
    let (source, target) = (Warren::serving(), Warren::serving());
    source.says("flow add one -w crawler --then report:1 a:1");
    let without_job = |line: &str| {
        let mut line: Value = serde_json::from_str(line).unwrap();
        if let Some(work) = line.get_mut("work") {
            (work["job"], work["queue"]) = (Value::Null, source.name("work.crawler").into());
        }
        format!("{line}\n")
    };
    let export: String = source.says("export").lines().map(without_job).collect();
    let import = target.piped("import --file -", export);
    assert_eq!((import.code, &*import.stdout), (Some(1), "2 imported, 0 known, 1 without a job\n"));
    assert_eq!(target.json("flow show one")[0]["counts"]["dead"], 1);
    assert_eq!(target.says("submit -w crawler a:1 report:1"), "1 accepted, 1 duplicate\n");
}

fn exported_urls(export: &str) -> Vec<String> {
    let lines = export.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter_map(|line| Some(line["work"]["job"]["url"].as_str()?.into())).collect()
}

/// Waits for an export to fail, which it does once the coordinator has let go of its own copy.
fn await_refusal(source: &Warren, flags: &str) -> String {
    let export = || source.sh(&format!("export --wait 0 {flags}"));
    eventually_some("the export fails", || Some(export()).filter(|it| it.code == Some(1))).stderr
}

#[test]
fn an_export_waits_for_prefetched_jobs_or_writes_no_file() {
    let (source, scratch) = (Warren::serving(), Scratch::create().unwrap());
    source.says("submit -w crawler a:1 a:2 a:3 a:4");
    let worker = source.caller().work_as("crawler", 3);
    let held = [(); 3].map(|()| worker.take().json());
    await_refusal(&source, "--file -");
    let file = scratch.path.join("backup");
    assert_has(&await_refusal(&source, &format!("--file {}", file.display())), "lack 3 queued");
    assert!(!file.exists());

    let export = source.spawn(&["export"]);
    let runner = source.caller();
    runner.ask("start", &held[0], "run");
    runner.ask("done", &held[1], "ok");
    runner.ask("start", &held[2], "run");
    let export = export.wait().success().stdout;
    let mut urls = exported_urls(&export);
    urls.sort();
    assert_eq!((urls.join(" "), export.matches("\"done\"").count()), ("a:1 a:3 a:4".into(), 1));
}

#[test]
fn a_raw_job_is_exported_or_named() {
    let (fair, unfair) = (Warren::serving(), Warren::new());
    unfair.serve(&["--no-fairness"]);
    for source in [&fair, &unfair] {
        let raw = with(job("a:1"), json!({"raw": {"body": "aGk="}}));
        source.caller().ask("submit", &raw, "accepted");
    }
    assert_eq!(exported_urls(&fair.says("export")), ["a:1"]);
    assert_has(&await_refusal(&unfair, "--file -"), "A `raw` job that only its queue has");
}

#[test]
fn a_lanes_jobs_in_a_queue_come_before_those_that_the_coordinator_keeps() {
    let (source, target) = (Warren::new(), Warren::serving());
    source.serve(&["--no-fairness"]);
    let urls: Vec<_> = (0..1_120).map(|number| format!("https://a.test/{number}")).collect();
    source.piped("submit --file -", urls[..1_100].join("\n")).success();
    source.says("pause a.test");
    source.piped("submit --file -", urls[1_100..].join("\n")).success();
    assert!(exported_urls(&source.says("export")) == urls, "the export is out of order");
    source.says(&format!("drain --yes --to-namespace {}", target.namespace));
    assert!(exported_urls(&target.says("export")) == urls, "the drain is out of order");
}

#[test]
fn an_export_of_a_busy_namespace_has_every_job_or_its_ending() {
    const JOBS: usize = 3_000;
    let (source, target) = (Warren::serving(), Warren::serving());
    let urls: String = (0..JOBS).map(|number| format!("a:{number}\n")).collect();
    source.piped("submit -w crawler --file -", urls).success();
    source.spawn(&["work", "--worker", "crawler", "--", "true"]).await_log("done");
    target.piped("import --file -", source.says("export")).success();
    let states = &target.json("status")[0]["states"];
    let [queued, done] = ["queued", "done"].map(|state| states[state].as_u64().unwrap());
    assert!(queued + done == JOBS as u64 && done > 0, "{states}");
}

#[test]
fn an_ordered_lane_keeps_its_order_through_an_export_and_a_drain_while_its_head_backs_off() {
    let (source, imported, drained) = (Warren::serving(), Warren::serving(), Warren::serving());
    let urls: Vec<_> = (0..8).map(|number| format!("event:{number}")).collect();
    source.says("limit c --ordered");
    source.says(&format!("submit -w crawler --lane c --backoff 1h {}", urls[..4].join(" ")));
    source.says(&format!("submit -w crawler --lane c --priority 9 {}", urls[4..].join(" ")));
    let worker = source.caller().work_as("crawler", 8);
    worker.report(&worker.begin(), "fail", json!({"error": "HTTP 503"}));

    imported.piped("import --file -", source.says("export")).success();
    source.says(&format!("drain --yes --to-namespace {}", drained.namespace));
    for target in [imported, drained] {
        let worker = target.caller().work_as("crawler", 8);
        assert_eq!(worker.ask("inspect", &job("event:0"), "ok")["reason"], "backoff");
        assert_eq!(worker.ask("inspect", &job("event:1"), "ok")["reason"], "limit");
        target.says("cancel -w crawler event:0");
        for url in &urls[1..] {
            let run = worker.begin();
            assert_eq!(run.job["url"], **url);
            worker.report(&run, "done", json!({}));
        }
    }
}

#[test]
fn an_export_of_many_pages_has_every_row_once() {
    let (source, target) = (Warren::serving(), Warren::serving());
    let urls: String = (0..1_100).map(|number| format!("a:{number}\n")).collect();
    source.piped("flow add big --file -", urls).success();
    let export = source.says("export");
    assert_eq!(
        target.piped("import --file -", export).success().stdout,
        "2,201 imported, 0 known\n"
    );
    assert_eq!(target.json("status")[0]["states"]["queued"], 1_100);
    assert_eq!(target.json("flow members big"), source.json("flow members big"));
}

#[test]
fn the_first_version_still_opens() {
    let warren = Warren::new();
    warren.serve(&["--dead-for", "36500d", "--queued-for", "36500d"]);
    let import = warren.piped("import --file -", VERSION_1).success();
    assert_eq!(import.stdout, format!("{} imported, 0 known\n", VERSION_1.lines().count() - 2));
    let caller = warren.caller();
    let inspect = |url| caller.ask("inspect", &job(url), "ok");
    assert_eq!(caller.ask("result", &job("done:1"), "done")["result"], json!({"title": "é"}));
    assert_eq!(inspect("done:1")["since"], "2026-01-01T00:00:00.000Z");
    assert_eq!(inspect("dead:1")["error"], "HTTP 410");
    let held = inspect("backoff:1");
    assert_eq!(held["setbacks"], json!([{"at": "2026-01-01T00:00:00.000Z", "error": "HTTP 503"}]));
    assert_eq!((&held["until"], &held["attempt"]), (&json!("2120-01-01T00:00:00.000Z"), &json!(2)));
    assert_eq!(inspect("https://paused.test/")["reason"], "paused");
    assert_eq!(inspect("own:1")["state"], "queued");
    assert_eq!(warren.json("lanes slow.test")[0]["rate"], 0.5);
    let schedules = warren.json("schedule list");
    assert_eq!(column(&schedules, "/zone"), ["-", "Asia/Tokyo"]);
    assert_eq!(column(&schedules, "/next/0"), ["2120-01-01T00:00:00.000Z"; 2]);
    assert_eq!(column(&warren.json("flow list"), "/state"), ["finished", "running", "running"]);

    let jobs = run_until_report(&warren.caller().work_as("crawler", 1));
    let ran = |url| jobs.iter().filter(|job| job["url"] == url).collect::<Vec<_>>();
    assert_eq!(ran("step:3")[0]["previous"], "step:2");
    let payloads: Vec<_> = ran("running:1").iter().map(|job| &job["payload"]).collect();
    assert_eq!(payloads, [1, 2]);
    assert_eq!([ran("reserve:1").len(), ran("due:1").len()], [1, 1]);
}

#[test]
fn an_import_names_what_it_cannot_read() {
    let warren = Warren::serving();
    let fails = |text: String| {
        let output = warren.piped("import --file -", text);
        assert_eq!(output.code, Some(1), "{output:?}");
        output.stderr
    };
    assert_has(&fails("https://a.test/\n".into()), "pass --done");
    assert_has(&fails(VERSION_1.replace("\"version\":1", "\"version\":2")), "version 2");
    let lines: Vec<_> = VERSION_1.lines().collect();
    let spoiled =
        [lines[0], "{\"lane\":{\"name\":\"a\",\"rate\":0}}", "{\"work\"", lines[1], "{\"end\":{}}"];
    let complaints = fails(spoiled.join("\n"));
    assert_has(&complaints, "standard input:2: a limit is above 0");
    assert_has(&complaints, "standard input:3: this is no line of an export");
    assert_eq!(warren.json("lanes").len(), 1);

    // A flow that lacks members can still be cancelled and removed.
    let flow = lines.iter().position(|line| line.starts_with("{\"flow\"")).unwrap();
    assert_has(&fails(lines[..flow + 2].join("\n")), "breaks off");
    warren.says("flow cancel steps --yes");
    assert_eq!(warren.json("flow show steps")[0]["counts"]["dead"], 3);
}

#[test]
fn a_list_seeds_what_is_already_done() {
    let warren = Warren::serving();
    warren.says("submit -w crawler https://b.test/");
    let list = "id,url\n1,https://b.test/\n2,HTTPS://A.test:443/x\n";
    let import = warren.piped("import --done -w crawler --fresh-for 30d --file -", list);
    assert_eq!(import.success().stdout, "1 imported, 1 known\n");
    assert_has(&warren.says("why -w crawler https://a.test/x"), "(in 29d 23h)");
    assert_eq!(
        warren.caller().ask("submit", &job("https://a.test/x"), "duplicate")["state"],
        "done"
    );
}

#[test]
fn an_export_takes_the_live_job_and_not_a_cancelled_copy() {
    let (source, target) = (Warren::serving(), Warren::serving());
    for command in ["submit --payload 1", "cancel", "submit --payload 2"] {
        source.says(&format!("{command} -w crawler a:1"));
    }
    let (caller, queue) = (source.caller(), source.name("work.crawler"));
    eventually_some("both are in the queue", || caller.depth(&queue).filter(|&depth| depth == 2));
    target.piped("import --file -", source.says("export")).success();
    assert_eq!(target.caller().work_as("crawler", 1).begin().job["payload"], 2);
}
