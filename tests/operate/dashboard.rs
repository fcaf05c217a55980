use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    thread,
};

use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    Shell, assert_has,
    browser::{Browser, request, send},
    kill, secrets, start,
    support::{Process, Proxy, Warren, eventually, eventually_some, job, shared_node},
    words,
};

const TOKEN: &str = "0123456789abcdef";
const ENTER: char = '\u{e007}';
const MARKUP: &str = "<img src=x onerror=window.pwned=1>";

fn dashboard(warren: &Warren, flags: &str) -> String {
    launch(warren, flags).1
}

/// The process, and its link.
fn launch(warren: &Warren, flags: &str) -> (Process, String) {
    let process =
        warren.spawn(&words(format!("dashboard --json --listen 127.0.0.1:0 {flags}").trim()));
    let line = eventually_some("the dashboard listens", || {
        serde_json::from_str::<Value>(&process.stdout()).ok()
    });
    (process, line["url"].as_str().unwrap().into())
}

/// Serves an empty page, for as long as the tests run.
fn another_site() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            thread::spawn(move || {
                BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
                stream.write_all(b"HTTP/1.0 200 OK\r\ncontent-type: text/html\r\n\r\n<body>")
            });
        }
    });
    url
}

#[test]
fn the_page_shows_and_steers_a_namespace_in_a_browser() {
    let warren = Warren::new();
    warren.serve(&["--name", "first"]);
    let caller = warren.caller();
    kill(&caller, &job(MARKUP), MARKUP);
    start(&caller, &job("a:1"));
    caller.expect("ok", json!({"op": "limit", "lane": MARKUP, "rate": 2.0 / 60.0}));
    caller.expect("accepted", json!({"op": "group", "id": MARKUP, "jobs": [job(MARKUP)]}));
    caller.expect(
        "ok",
        json!({"op": "schedule", "name": MARKUP, "every": "150m", "job": job("a:2")}),
    );
    let (link, browser) = (dashboard(&warren, ""), Browser::start());
    let (url, _) = link.split_once("#token=").unwrap();
    browser.open(&link);

    browser.await_text("#coordinators", "first leads");
    assert_eq!(browser.eval("location.href"), url);
    eventually("the chart shows duplicates", || {
        caller.ask("submit", &job("a:1"), "duplicate");
        browser.eval("document.querySelector('.line.duplicates')?.getBBox().height > 0") == true
    });
    for (view, shown) in [
        ("lanes", "2/m"),
        ("schedules", "every 2h 30m"),
        ("flows", "0 done, 1 dead, of 1"),
        ("callers", caller.reply_queue.rsplit('.').next().unwrap()),
        ("workers", "crawler"),
        ("dead", MARKUP),
    ] {
        browser.click(&format!("nav [href='#/{view}']"));
        browser.await_text("main", shown);
        assert!(browser.eval("document.querySelector('main img')").is_null());
    }

    browser.click("tbody a");
    browser.await_text("main", "it was given up on");
    browser.await_text("pre", MARKUP);
    browser.click("main button");
    caller.await_state(&job(MARKUP), "queued");
    browser.fill("#search input", &format!("{MARKUP}{ENTER}"));
    browser.await_text("section:first-child tbody", "queued");

    kill(&caller, &job(secrets::URL), secrets::URL);
    browser.open(&format!("{url}#/dead"));
    browser.await_text("main", "user:***@a.test");
    browser.click("tbody a");
    browser.await_text("main", "it was given up on");
    assert_eq!(browser.eval("document.body.innerHTML.includes('hunter2')"), false);

    browser.open(&format!("{url}#/lanes?search=onerror"));
    browser.await_text("tbody", MARKUP);
    browser.click("tbody button");
    browser.await_text("tbody", "by hand, until it is resumed");
    assert_eq!(browser.eval("document.activeElement.innerText"), "Resume");
    assert_eq!(warren.json("lanes *onerror*")[0]["paused"], true);
    assert!(browser.eval("window.pwned").is_null());
    let fetched = browser.eval("performance.getEntriesByType('resource').map(it => it.name)");
    assert!(fetched.as_array().unwrap().iter().all(|name| name.as_str().unwrap().starts_with(url)));

    browser.open(&another_site());
    let resume = json!({"resume": {"lane": MARKUP}}).to_string();
    let tries = format!(
        "Promise.allSettled([
            fetch('{url}api/state'),
            fetch('{url}api/state', {{headers: {{'x-warrener': '1'}}}}),
            fetch('{url}api/act', {{method: 'POST', body: {resume:?}, mode: 'no-cors'}}),
            fetch('{url}api/act', {{method: 'POST', body: {resume:?},
                headers: {{'x-warrener': '1', 'content-type': 'application/json'}}}}),
        ]).then(all => all.map(it => it.status))"
    );
    assert_eq!(browser.eval(&tries), json!(["rejected", "rejected", "rejected", "rejected"]));
    assert_eq!(warren.json("lanes *onerror*")[0]["paused"], true);

    browser.open(&dashboard(&warren, &format!("--token {TOKEN}")));
    browser.fill("#login input", "wrong");
    browser.click("#login button");
    browser.await_text("#login", "That token is wrong");
    browser.fill("#login input", TOKEN);
    browser.click("#login button");
    browser.await_text("main", MARKUP);
}

#[test]
fn any_of_many_lanes_and_dead_jobs_is_found_and_steered() {
    let warren = Warren::serving();
    let caller = warren.caller();
    let pause = |number| json!({"op": "pause", "lane": format!("host{number:04}.test")});
    caller.call((0..1_500).map(pause).collect());
    let submit =
        |number| json!({"op": "submit", "job": job(&format!("https://host1400.test/{number}"))});
    caller.call((0..20).map(submit).collect());
    let run = start(&caller, &job("https://zebra.test/"));
    caller.expect("ok", json!({"op": "throttled", "job": job("https://zebra.test/"), "token": run, "retry_after": 3_000}));
    for number in 0..53 {
        kill(&caller, &job(&format!("dead:{number}")), if number < 50 { "usual" } else { "odd" });
    }
    let (link, browser) = (dashboard(&warren, ""), Browser::start());
    let (url, _) = link.split_once("#token=").unwrap();
    browser.open(&link);
    browser.await_text("section:last-child tbody tr:first-child", "zebra.test");
    browser.await_text("section:last-child tbody tr:first-child", "throttled");
    browser.open(&format!("{url}#/lanes"));
    browser.await_text("tbody tr:first-child", "host1400.test");
    browser.click("tbody a");
    browser.await_text("main", "https://host1400.test/19");

    browser.open(&format!("{url}#/dead"));
    browser.await_text("tbody", "dead:49");
    for width in [390, 1_280] {
        browser.set_width(width);
        let fits = "[...document.querySelectorAll('main button, td')].every(it => it.getBoundingClientRect().right <= innerWidth)";
        assert_eq!(browser.eval(fits), true, "at {width} px");
    }
    browser.click(".pager [data-subject=Next]");
    browser.await_text("tbody tr:first-child", "dead:50");
    browser.double_click("tbody button");
    browser.await_text("#message", "Replayed 1 job.");
    browser.await_text("tbody tr:first-child", "dead:51");
    assert_eq!(caller.overview()["states"]["dead"], 52);
    warren.says("dead purge --error odd --yes");
    browser.await_text("tbody", "dead:49");

    browser.fill("main [name=search]", &format!("dead:4{ENTER}"));
    browser.await_text("tbody tr:first-child", "dead:4");
    browser.click("[data-subject$=purge]");
    browser.await_text("dialog", "purge 11 dead jobs?");
    kill(&caller, &job("dead:4, too late"), "usual");
    browser.click("dialog .primary");
    browser.await_text("#message", "Purged 11 jobs.");
    assert_eq!(caller.overview()["states"]["dead"], 40);
}

#[test]
fn an_outage_is_shown_and_nothing_is_done_behind_the_users_back() {
    let (warren, proxy) = (Warren::new(), Proxy::to(shared_node().port()));
    let (leader, caller) = (warren.serve(&[]), warren.caller());
    caller.expect("ok", json!({"op": "limit", "lane": "a", "rate": 1}));
    let (server, link) = launch(&warren, &format!("--amqp-url {}", proxy.url()));
    let browser = Browser::start();
    browser.open(&link);
    let is_live = || browser.await_text("#coordinators", "leads");
    let is_down = |words| {
        browser.await_text("#coordinators", words);
        browser.await_text("#warnings", "The figures are");
    };
    browser.await_text("tbody", "Pause");

    leader.kill();
    is_down("No leader");
    browser.click("tbody button");
    browser.await_text("#message", "Nothing was done");
    warren.serve(&["--max-stored", "1B"]);
    is_live();
    assert_eq!(warren.json("lanes")[0]["paused"], false);
    browser.await_text("#warnings", "The store is full");

    for fault in [Proxy::refuse, Proxy::stall] {
        fault(&proxy);
        is_down("No leader");
        proxy.restore();
        is_live();
    }
    server.freeze();
    is_down("Leader unknown");
    server.thaw();
    is_live();
}

#[test]
fn only_its_own_page_is_answered() {
    let warren = Warren::serving();
    assert_has(&warren.fails(2, "dashboard --listen 127.0.0.1:0 --token short"), "16 or more");
    let status = |url: &str, headers: &[(&str, &str)]| {
        let request = request(Method::GET, &format!("{url}api/state"));
        send(headers.iter().fold(request, |it, &(name, value)| it.header(name, value))).unwrap().0
    };
    let (own, links) = (("x-warrener", "1"), [(); 2].map(|()| dashboard(&warren, "")));
    let [(url, token), (_, another)] = links.each_ref().map(|it| it.split_once("#token=").unwrap());
    let [token, another] = [token, another].map(|token| format!("Bearer {token}"));
    eventually("it is let in", || status(url, &[own, ("authorization", &token)]) == 200);
    assert_eq!(status(url, &[("authorization", &token)]), 403);
    assert_eq!(status(url, &[own]), 401);
    assert_eq!(status(url, &[own, ("authorization", &another)]), 401);
    assert_eq!(status(url, &[own, ("host", "rebound.test")]), 401);

    let locked = dashboard(&warren, &format!("--token {TOKEN}"));
    assert!(!locked.contains(TOKEN));
    assert_eq!(status(&locked, &[own]), 401);
    let token = format!("Bearer {TOKEN}");
    eventually("it is let in", || status(&locked, &[own, ("authorization", &token)]) == 200);
}
