//! `warrener dead`: the jobs that were given up on.

mod archive;
mod filter;

use std::{future::ready, path::PathBuf};

use anyhow::{Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use archive::Archive;
use filter::Filter;

use super::{
    Coordinator, Global, Output,
    output::{Consent, Row, brief, counted, moment, note, print, relative},
    template::outline,
};
use crate::protocol::{
    Call, ErrorCode, Key, Status, Time, clip, limits, listing::Dead, transfer::Step,
};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List dead jobs, oldest first
    #[command(after_help = "\
Examples:
  warrener dead list --worker crawler --error timeout
  warrener dead list --all --json > dead.jsonl")]
    List {
        /// At most this many
        #[arg(long, default_value_t = 100, value_name = "N", conflicts_with = "all")]
        limit: usize,
        /// All of them
        #[arg(long)]
        all: bool,
        /// Go on from here, as the page before says
        #[arg(long, value_name = "CURSOR")]
        after: Option<String>,
        #[command(flatten)]
        filter: Filter,
    },
    /// Show dead jobs in full
    #[command(
        mut_arg("names", |names| names.required(true)),
        after_help = "Example:\n  warrener dead show 3fa85f64"
    )]
    Show(Filter),
    /// Accept dead jobs again, with fresh counters
    #[command(after_help = "\
Examples:
  warrener dead replay https://example.org/a
  warrener dead replay --lane example.org --newer-than 2h --yes")]
    Replay(Change),
    /// Forget dead jobs, so that their works would be accepted again
    #[command(after_help = "Example:\n  warrener dead purge --older-than 7d --yes")]
    Purge(Change),
    /// Move dead jobs to gzipped files, which `submit --file` reads
    #[command(after_help = "Example:\n  warrener dead archive --to dead/ --older-than 1d --yes")]
    Archive {
        /// The folder for the files. A job is purged only once its file is on disk
        #[arg(long, env = "WARRENER_ARCHIVE_TO", value_name = "FOLDER")]
        to: PathBuf,
        #[command(flatten)]
        change: Change,
    },
}

#[derive(clap::Args)]
pub(crate) struct Change {
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    filter: Filter,
}

impl Command {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let output = Output::new(global);
        let coordinator = &Coordinator::reach(global, "dead").await?;
        match self {
            Command::List { limit, all, after, filter } => {
                list(coordinator, output, &filter, after, if all { usize::MAX } else { limit })
                    .await
            }
            Command::Show(filter) => show(coordinator, output, &filter).await,
            Command::Replay(change) => {
                let count = change.apply(coordinator, "replay", replay).await?;
                let words = format!("Replayed {}.", counted(count, "job"));
                output.say(&json!({ "replayed": count }), words)
            }
            Command::Purge(change) => {
                let purge_page = async |coordinator: &Coordinator, page: Vec<Dead>| {
                    purge(coordinator, page.iter().map(|it| (it.key, it.since)).collect()).await
                };
                let count = change.apply(coordinator, "purge", purge_page).await?;
                let words = format!("Purged {}.", counted(count, "job"));
                output.say(&json!({ "purged": count }), words)
            }
            Command::Archive { to, change } => {
                let mut archive = Archive::open(&to)?;
                let add =
                    async |coordinator: &Coordinator, page| archive.add(coordinator, page).await;
                let count = change.apply(coordinator, "archive and purge", add).await?;
                archive.commit(coordinator).await?;
                let files: Vec<_> = archive.files.iter().map(|it| it.to_string_lossy()).collect();
                let mut words = format!("Archived {}", counted(count, "job"));
                words.extend((count > 0).then(|| format!(" to {}", files.join(", "))));
                output.say(&json!({ "archived": count, "files": files }), words)
            }
        }
    }
}

async fn list(
    coordinator: &Coordinator,
    output: Output,
    filter: &Filter,
    after: Option<String>,
    limit: usize,
) -> Result<()> {
    let pages = filter.pages(coordinator, after).await?;
    let mut jobs = pages.map_ok(|page| stream::iter(page).map(anyhow::Ok)).try_flatten();
    let mut last = None;
    output
        .list(jobs.by_ref().take(limit).inspect_ok(|dead| last = Some((dead.since.0, dead.key))))
        .await?;
    if let Some((since, key)) = last
        && jobs.try_next().await?.is_some()
    {
        note(&format!("There are more: add --all, or --after {since}-{key}"));
    }
    Ok(())
}

async fn show(coordinator: &Coordinator, output: Output, filter: &Filter) -> Result<()> {
    let (mut pages, mut shown) = (filter.pages(coordinator, None).await?, false);
    while let Some(page) = pages.try_next().await? {
        for dead in page {
            if std::mem::replace(&mut shown, true) && !output.json {
                print("")?;
            }
            let mut facts = vec![
                ("URL", Some(outline(&dead.job).url)),
                ("Key", Some(dead.key.to_string())),
                ("Died", Some(moment(dead.since))),
                ("Job", Some(dead.job.text().to_owned())),
            ];
            let labels = ["Error"].into_iter().chain(std::iter::repeat(""));
            facts.extend(labels.zip(dead.error.lines().map(|line| Some(line.to_owned()))));
            output.describe(&dead, &facts)?;
        }
    }
    if shown { Ok(()) } else { bail!(NO_SUCH_JOB) }
}

const NO_SUCH_JOB: &str = "no dead job has that URL or key; see `warrener dead list`";

impl Change {
    /// Counts the matches, asks, and hands them to `change` page by page.
    async fn apply(
        &self,
        coordinator: &Coordinator,
        verb: &str,
        mut change: impl AsyncFnMut(&Coordinator, Vec<Dead>) -> Result<u64>,
    ) -> Result<u64> {
        let named = self.filter.names.len() as u64;
        if !self.consent.yes || named > 0 {
            let add = |count, page: Vec<Dead>| ready(Ok(count + page.len() as u64));
            match self.filter.pages(coordinator, None).await?.try_fold(0, add).await? {
                0 if named > 0 => bail!(NO_SUCH_JOB),
                // Whoever names each job has already said yes.
                count if count <= named => {}
                count => self.consent.obtain(&format!("{verb} {}", counted(count, "dead job")))?,
            }
        }
        let (mut pages, mut changed) = (self.filter.pages(coordinator, None).await?, 0);
        while let Some(page) = pages.try_next().await? {
            changed += change(coordinator, page).await?;
        }
        Ok(changed)
    }
}

async fn replay(coordinator: &Coordinator, page: Vec<Dead>) -> Result<u64> {
    let calls = page.into_iter().map(|dead| Call::Replay { job: dead.job });
    let mut replayed = 0;
    for answer in coordinator.ask_all(calls.collect()).await? {
        match (answer.status, answer.code) {
            // Someone else was quicker.
            (Status::Error, Some(ErrorCode::NotFound)) => {}
            (Status::Error, _) => bail!("{}", answer.message.unwrap_or_default()),
            _ => replayed += 1,
        }
    }
    Ok(replayed)
}

/// Spares any that has been replayed since it was listed.
async fn purge(coordinator: &Coordinator, dead: Vec<(Key, Time)>) -> Result<u64> {
    let mut purged = 0;
    for part in dead.chunks(limits::PAGE_ITEMS) {
        purged += coordinator.step::<Key>(Step::Purge { dead: part.into() }).await?.len() as u64;
    }
    Ok(purged)
}

impl Row for Dead {
    const HEADINGS: &[&str] = &["key", "died", "worker", "url", "error"];
    const NONE: &str = "No dead job matches.";

    fn cells(&self) -> Vec<String> {
        let job = outline(&self.job);
        let worker = [job.worker, job.processor].join(" ");
        // A command's standard error ends with what matters.
        let error = self.error.trim().lines().next_back().unwrap_or_default();
        let key = clip(&self.key.to_string(), 12).to_owned();
        vec![key, relative(self.since), worker, brief(&job.url, 80), brief(error, 60)]
    }
}
