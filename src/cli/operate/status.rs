//! `warrener status` and `warrener callers`.

use anyhow::Result;
use bytesize::ByteSize;
use indicatif::HumanCount;
use serde::Serialize;

use super::{
    Coordinator, Global, Output,
    output::{Row, counted, moment, relative},
};
use crate::protocol::{
    Call, State,
    listing::{Caller, Overview, Totals},
    transfer::{Drain, Phase},
};

#[derive(Serialize)]
struct Status {
    #[serde(flatten)]
    overview: Overview,
    #[serde(skip_serializing_if = "Option::is_none")]
    drain: Option<Drain>,
}

pub(super) async fn status(global: &Global) -> Result<()> {
    let coordinator = Coordinator::reach(global, "status").await?;
    let (overview, drain) = tokio::try_join!(coordinator.overview(), coordinator.drain())?;
    let Overview { leader, version, epoch, since, standbys, totals, .. } = &overview;
    let mut facts = vec![
        ("Leader", Some(format!("{leader}, version {version}, epoch {epoch}"))),
        ("Since", Some(moment(*since))),
        ("Standby", standbys.is_empty().then(|| "none".into())),
    ];
    facts.extend(standbys.iter().map(|standby| {
        let (lag, seen) = (counted(standby.lag, "record"), relative(standby.seen));
        ("Standby", Some(format!("{}, {lag} behind, seen {seen}", standby.name)))
    }));
    let states = State::ALL.into_iter().filter(|&state| state != State::Absent).map(|state| {
        format!("{} {state}", HumanCount(overview.states.get(&state).copied().unwrap_or(0)))
    });
    let others = [
        counted(overview.callers, "caller"),
        counted(overview.waiters, "waiting call"),
        counted(overview.lanes, "lane"),
        counted(overview.flows, "flow"),
        counted(overview.schedules, "schedule"),
    ];
    facts.extend([
        ("Works", Some(states.collect::<Vec<_>>().join(", "))),
        ("Also", Some(others.join(", "))),
        ("Stored", Some(stored(&overview))),
        ("This epoch", Some(activity(totals))),
        ("Closed", drain.as_ref().map(closed)),
    ]);
    Output::new(global).describe(&Status { overview, drain }, &facts)
}

pub(super) fn closed(Drain { to, phase }: &Drain) -> String {
    format!(
        "it {} drained to {to}",
        if *phase == Phase::Finished { "has been" } else { "is being" }
    )
}

pub(super) fn stored(overview: &Overview) -> String {
    let (used, limit) = (overview.stored_bytes, overview.max_stored_bytes);
    let percent = used.saturating_mul(100) / limit.max(1);
    format!("{} of {} ({percent}%)", ByteSize(used), ByteSize(limit))
}

fn activity(totals: &Totals) -> String {
    let counts = [
        (totals.accepted + totals.granted, "admitted"),
        (totals.duplicates, "refused as duplicates"),
        (totals.done, "done"),
        (totals.failed, "failed"),
        (totals.throttled, "throttled"),
    ];
    let counts = counts.map(|(count, what)| format!("{} {what}", HumanCount(count)));
    format!("{}, {} died", counts.join(", "), counted(totals.deaths, "caller"))
}

pub(super) async fn callers(global: &Global) -> Result<()> {
    let coordinator = Coordinator::reach(global, "callers").await?;
    let callers = coordinator.items(None, |after, count| Call::ListCallers { after, count });
    Output::new(global).list::<Caller>(callers).await
}

impl Row for Caller {
    const HEADINGS: &[&str] = &["caller", "claims", "waiting", "reachable"];
    const NONE: &str = "No caller holds a claim or waits for one.";

    fn cells(&self) -> Vec<String> {
        let reachable = if self.reachable { "yes" } else { "no" };
        vec![
            self.caller.clone(),
            self.claims.to_string(),
            self.waiting.to_string(),
            reachable.into(),
        ]
    }
}
