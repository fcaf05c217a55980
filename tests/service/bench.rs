//! `warrener bench` as a command. Its figures are not judged here.

use crate::support::{Warren, eventually, shared_node};

#[test]
fn every_scenario_gives_both_sides_figures_and_leaves_nothing_on_the_broker() {
    let warren = Warren::new();
    let lines = warren.run(&["bench", "--json", "--scale", "0.002"]).success().json();
    let names: Vec<_> = lines.iter().map(|line| &line["scenario"]).collect();
    assert_eq!(
        names,
        ["done", "duplicates", "submit", "queued", "calls", "latency", "jobs", "lanes"]
    );
    for side in lines.iter().flat_map(|line| [line, &line["bare"]]) {
        assert!(side["per_second"].is_number() && side["p99_ms"].as_f64() > Some(0.0), "{side}");
    }
    for list in ["list_queues", "list_exchanges"] {
        eventually(&format!("{list} shows none of its own"), || {
            shared_node().ctl(&[list, "name"]).is_ok_and(|names| !names.contains(&warren.namespace))
        });
    }
}
