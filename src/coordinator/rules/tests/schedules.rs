use serde_json::json;

use super::{Script, job};
use crate::{
    coordinator::rules::Settings,
    protocol::{Span, Time},
};

/// When a schedule's first `count` runs come, with a change of leader before each.
fn runs(cron: &str, zone: &str, from: &str, count: usize) -> Vec<Time> {
    let mut script = Script::with(Settings::default(), from);
    let call =
        json!({"op": "schedule", "name": "s", "cron": cron, "zone": zone, "job": job("tick")});
    script.call("ok", call);
    let next = || {
        script.fail_over();
        while script.work_off().is_empty() {
            script.now = script.rules.deadline().unwrap();
            script.commit();
        }
        script.now
    };
    std::iter::repeat_with(next).take(count).collect()
}

fn times<const N: usize>(texts: [&str; N]) -> [Time; N] {
    texts.map(|text| text.parse().unwrap())
}

#[test]
fn half_past_two_runs_once_on_the_day_that_has_none() {
    assert_eq!(
        runs("30 2 * * *", "Europe/Prague", "2030-03-30T00:00:00Z", 3),
        times(["2030-03-30T02:30+01:00", "2030-03-31T03:00+02:00", "2030-04-01T02:30+02:00"])
    );
}

#[test]
fn half_past_two_runs_once_on_the_day_that_has_two() {
    assert_eq!(
        runs("30 2 * * *", "Europe/Prague", "2030-10-26T00:00:00Z", 3),
        times(["2030-10-26T02:30+02:00", "2030-10-27T02:30+02:00", "2030-10-28T02:30+01:00"])
    );
}

#[test]
fn every_minute_has_no_gap_and_no_double_at_either_change() {
    for from in ["2030-03-30T23:30:00Z", "2030-10-26T23:30:00Z"] {
        let runs = runs("* * * * *", "Europe/Prague", from, 180);
        assert!(runs.windows(2).all(|pair| pair[1] - pair[0] == Span::seconds(60)), "{from}");
    }
}

#[test]
fn the_31st_skips_the_months_that_have_none() {
    assert_eq!(
        runs("0 0 31 * *", "UTC", "2030-01-01T00:00:00Z", 3),
        times(["2030-01-31T00:00Z", "2030-03-31T00:00Z", "2030-05-31T00:00Z"])
    );
}

#[test]
fn the_29th_of_february_waits_for_a_leap_year() {
    assert_eq!(
        runs("0 0 29 2 *", "UTC", "2093-01-01T00:00:00Z", 2),
        times(["2096-02-29T00:00Z", "2104-02-29T00:00Z"])
    );
}

#[test]
fn a_date_that_never_comes_is_refused() {
    let call = json!({"op": "schedule", "name": "s", "cron": "0 0 30 2 *", "job": job("tick")});
    assert_eq!(Script::new().call("error", call)["code"], "bad_request");
}

#[test]
fn ticks_missed_in_downtime_make_one_run() {
    let mut script = Script::new();
    script.call("ok", json!({"op": "schedule", "name": "s", "every": "1m", "job": job("tick")}));
    script.now = script.now + Span::hours(3);
    script.fail_over();
    assert_eq!(script.work_off().len(), 1);
    script.wait("59s");
    assert_eq!(script.work_off().len(), 0);
}

#[test]
fn a_schedule_never_overlaps_a_run_that_is_being_recovered_and_holds_up_no_other() {
    let mut script = Script::new();
    let every =
        |name, every| json!({"op": "schedule", "name": name, "every": every, "job": job(name)});
    script.call("ok", every("slow", "100ms"));
    script.wait("100ms");
    let first = script.begin("doomed").unwrap();
    script.call("ok", every("other", "500ms"));
    script.kill("doomed");
    script.fail_over();
    script.wait("1s");

    let runs = script.work_off();
    assert_eq!(runs.iter().map(|job| &job["url"]).collect::<Vec<_>>(), ["other", "slow"]);
    assert_eq!(runs[1]["ticket"], first.job["ticket"]);
}
