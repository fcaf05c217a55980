//! `warrener lanes`, `limit`, `pause` and `resume`.

use std::{future::ready, str::FromStr};

use anyhow::Result;
use futures_util::TryStreamExt;
use wildmatch::WildMatch;

use super::{
    Coordinator, Global, Output,
    output::{Row, moment, or_dash, relative},
};
use crate::protocol::{Call, Setting, Span, listing::Lane};

/// List the lanes that hold jobs, run them, or have settings
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  warrener lanes
  warrener lanes '*.example.org'")]
pub(crate) struct List {
    /// Only lanes of this name, in which * and ? are wildcards
    pattern: Option<String>,
}

/// Limit a lane's rate or concurrency, across all workers
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("limits").required(true).multiple(true),
    after_help = "\
Examples:
  warrener limit example.org --rate 2 --concurrency 4
  warrener limit '*' --rate 10/m
  warrener limit example.org --rate none"
)]
pub(crate) struct Limit {
    /// A host, a lane that jobs name, or * for the default of every lane
    #[arg(value_parser = lane)]
    lane: String,

    /// Starts per second, or per minute or hour as in 30/m and 500/h, or "none"
    #[arg(long, group = "limits", value_parser = rate)]
    rate: Option<Setting<f64>>,

    /// Jobs running at once, or "none"
    #[arg(long, group = "limits", value_name = "N", value_parser = concurrency)]
    concurrency: Option<Setting<u32>>,
}

/// Start no more of a lane's jobs. Running ones finish
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  warrener pause example.org --for 15m
  warrener pause '*'")]
pub(crate) struct Pause {
    /// A host, a lane that jobs name, or * for every job
    #[arg(value_parser = lane)]
    lane: String,

    /// For how long [default: until it is resumed]
    #[arg(long = "for", value_name = "DURATION")]
    duration: Option<Span>,
}

/// End a lane's pause
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  warrener resume example.org")]
pub(crate) struct Resume {
    /// A host, a lane that jobs name, or * for the pause of every job
    #[arg(value_parser = lane)]
    lane: String,
}

/// A limit on a URL would be accepted, and would limit nothing.
fn lane(text: &str) -> Result<String, String> {
    match text.starts_with("http://") || text.starts_with("https://") {
        true => {
            Err("a URL's lane is its host, with any port: example.org or example.org:8080".into())
        }
        false => Ok(text.into()),
    }
}

fn rate(text: &str) -> Result<Setting<f64>, String> {
    let (count, seconds) = match text.split_once('/') {
        None => (text, 1.0),
        Some((count, "s")) => (count, 1.0),
        Some((count, "m")) => (count, 60.0),
        Some((count, "h")) => (count, 3_600.0),
        Some(_) => return Err("write a rate as 2, 30/m or 500/h".into()),
    };
    Ok(match setting(count, |count: &f64| count.is_finite() && *count > 0.0)? {
        Setting::Set(count) => Setting::Set(count / seconds),
        other => other,
    })
}

fn concurrency(text: &str) -> Result<Setting<u32>, String> {
    setting(text, |&count| count > 0)
}

fn setting<T: FromStr>(text: &str, is_valid: impl Fn(&T) -> bool) -> Result<Setting<T>, String> {
    if text == "none" {
        return Ok(Setting::Removed);
    }
    let value = text.parse().ok().filter(is_valid).map(Setting::Set);
    value.ok_or_else(|| "use a number above 0, or \"none\"; `warrener pause` stops a lane".into())
}

impl List {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let pattern = WildMatch::new(self.pattern.as_deref().unwrap_or("*"));
        let coordinator = Coordinator::reach(global, "lanes").await?;
        let lanes = coordinator.items(None, |after, count| Call::ListLanes { after, count });
        // The lane `*` bears on every other.
        let is_shown = |lane: &Lane| ready(lane.lane == "*" || pattern.matches(&lane.lane));
        Output::new(global).list(lanes.try_filter(is_shown)).await
    }
}

impl Limit {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let words = format!("The limits of {} are set.", self.lane);
        let call = Call::Limit {
            lane: self.lane,
            rate: self.rate.unwrap_or(Setting::Unchanged),
            concurrency: self.concurrency.unwrap_or(Setting::Unchanged),
        };
        Output::new(global).say(&Coordinator::once(global, call).await?, words)
    }
}

impl Pause {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let call = Call::Pause { lane: self.lane.clone(), r#for: self.duration };
        let answer = Coordinator::once(global, call).await?;
        let until = answer.until.map_or_else(|| "it is resumed".into(), moment);
        Output::new(global).say(&answer, format!("{} is paused until {until}.", self.lane))
    }
}

impl Resume {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let words = format!("{} is open.", self.lane);
        let answer = Coordinator::once(global, Call::Resume { lane: self.lane }).await?;
        Output::new(global).say(&answer, words)
    }
}

impl Row for Lane {
    const HEADINGS: &[&str] =
        &["lane", "held", "running", "rate", "learned", "concurrency", "state"];
    const NONE: &str = "No lane holds a job, runs one, or has settings.";

    fn cells(&self) -> Vec<String> {
        let state = match (self.paused, self.until) {
            (true, Some(until)) => format!("paused, reopens {}", relative(until)),
            (true, None) => "paused".into(),
            (false, _) if self.on_trial => "on trial".into(),
            (false, _) => "open".into(),
        };
        vec![
            self.lane.clone(),
            self.held.to_string(),
            self.running.to_string(),
            or_dash(self.rate.map(per_unit)),
            or_dash(self.learned_rate.map(per_unit)),
            or_dash(self.concurrency),
            state,
        ]
    }
}

fn per_unit(per_second: f64) -> String {
    let (count, unit) = match per_second {
        0.1.. => (per_second, 's'),
        0.01.. => (per_second * 60.0, 'm'),
        _ => (per_second * 3_600.0, 'h'),
    };
    format!("{}/{unit}", (count * 100.0).round() / 100.0)
}
