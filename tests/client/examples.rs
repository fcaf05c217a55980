//! Each program in `examples/`, run as a user would run it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use axum::{
    http::StatusCode,
    response::{Html, IntoResponse, Redirect},
};
use serde_json::json;

use crate::{
    SECOND,
    site::Site,
    support::{Scratch, Warren, eventually, job},
};

/// `cargo test` builds the examples, unless it is asked for one test target alone.
fn built(name: &str) -> PathBuf {
    let program = Path::new(env!("CARGO_BIN_EXE_warrener")).with_file_name("examples").join(name);
    assert!(program.exists(), "{program:?} is missing; run `cargo build --examples`");
    program
}

/// The lines that an example prints.
fn run(name: &str) -> Vec<String> {
    let (program, warren) = (built(name), Warren::serving());
    let ended = warren.launch(&mut warren.program(program)).wait().success();
    ended.stdout.lines().map(str::to_owned).collect()
}

#[test]
fn dedup() {
    let mut lines: Vec<_> = run("dedup").iter().map(|line| line.to_lowercase()).collect();
    lines.sort();
    assert_eq!(lines, ["processing https://example.org/a", "processing https://example.org/b"]);
}

#[test]
fn worker() {
    let lines = run("worker");
    assert_eq!(lines.iter().filter(|line| line.starts_with("attempt")).count(), 2);
    assert_eq!(lines.last().unwrap(), "Done(1550)");
}

#[test]
fn lanes() {
    let lines = run("lanes");
    assert_eq!(lines.len(), 9);
    let millis = |url| {
        let line = lines.iter().find(|line| line.ends_with(url)).unwrap();
        line.split_whitespace().next().unwrap().parse::<u32>().unwrap()
    };
    assert!(millis("limited:3") >= 450 && millis("throttled:1") >= 1_000, "{lines:?}");
}

#[test]
fn chain() {
    let lines = run("chain");
    assert_eq!(lines[2], "upload(transcode(download(video:7)))");
    assert!(lines[3].contains("total: 3, done: 3"), "{lines:?}");
}

#[test]
fn group() {
    let expected = [r#"left out photo:3: Dead("not an image")"#, "4 of 5 photos, 4096 bytes"];
    assert_eq!(run("group"), expected);
}

#[test]
fn schedule() {
    assert_eq!(run("schedule"), ["run 1: tidying cache:main", "run 2: tidying cache:main"]);
}

#[test]
fn run_again() {
    assert_eq!(run("run_again"), ["indexing version 1", "indexing version 4"]);
}

#[test]
fn janitor() {
    let (program, warren, temp) = (built("janitor"), Warren::serving(), Scratch::create().unwrap());
    let janitor = warren.launch(warren.program(program).env("TMPDIR", &temp.path));
    eventually("it listens", || janitor.stdout().contains("listening"));
    let worker = warren.caller().work_as("crawler", 1);
    worker.expect("accepted", json!({"op": "submit", "job": job("a")}));
    let litter = temp.path.join(format!("warrener-run-{}", worker.begin().answer["token"]));
    fs::create_dir(&litter).unwrap();
    drop(worker);
    eventually("it has cleaned up", || janitor.stdout().contains("scratch removed: true"));
    assert!(!litter.exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn crawler() {
    let site = Site::new(|visit| {
        let page = |links: &str| {
            let anchors = links.split(' ').map(|link| format!("<a href='{link}'>it</a>"));
            Html(anchors.collect::<String>()).into_response()
        };
        match (visit.path.as_str(), visit.earlier) {
            ("/robots.txt", _) => {
                "User-agent: *\nDisallow: /docs/private\nCrawl-delay: 0.25\n".into_response()
            }
            ("/docs/", _) => page("a a#top private ../outside moved busy gone"),
            ("/docs/a", _) => page("./ deep"),
            ("/docs/deep", _) => page("too-deep"),
            ("/docs/moved", _) => Redirect::permanent("/docs/new").into_response(),
            ("/docs/busy", 0) => {
                (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response()
            }
            ("/docs/gone", _) => StatusCode::NOT_FOUND.into_response(),
            _ => page("./"),
        }
    });
    let (site, program, warren) = (site.await, built("crawler"), Warren::serving());
    let mut command = warren.program(program);
    command.args([&site.url("/docs/"), "2"]).env("NO_PROXY", "127.0.0.1");
    for copy in [warren.launch(&mut command), warren.launch(&mut command)] {
        let ended = copy.wait().success();
        assert!(ended.stdout.ends_with("6 pages done, 1 given up on\n"), "{ended:?}");
    }

    let visits: Vec<_> = site.visits().into_iter().filter(|it| it.path != "/robots.txt").collect();
    let mut paths: Vec<_> = visits.iter().map(|it| it.path.trim_start_matches("/docs")).collect();
    paths.sort_unstable();
    assert_eq!(paths, ["/", "/a", "/busy", "/busy", "/deep", "/gone", "/moved", "/new"]);
    // The first page ends before the second is submitted, so lateness can only lengthen this.
    assert!(visits[7].at - visits[0].at >= 6 * SECOND / 4, "the crawl delay holds across copies");

    let mut another = warren.program(built("crawler"));
    another.args([&site.url("/docs/a"), "1"]).env("NO_PROXY", "127.0.0.1");
    warren.launch(&mut another).wait().success();
    assert_eq!(site.visits_to("/docs/deep").len(), 2, "another crawl has pages of its own");
}
