//! `warrener drain`. Its state is in the source's journal, so it can be killed and run again.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use futures_util::TryStreamExt;
use serde_json::json;
use tokio::time::sleep;

use super::{Tally, queues::Tap};
use crate::{
    amqp::{self, Broker, Connection, Intake, process_name},
    cli::operate::{
        Coordinator, Global, Output,
        feed::Progress,
        output::{Consent, counted},
    },
    protocol::{
        Call, ErrorCode, Json, Key, Namespace, Span, State, Status, clip, limits, listing,
        transfer::{self, Entry, Phase, Step},
    },
};

const POLL: Duration = Duration::from_millis(100);
/// How long the broker gets to notice that an earlier drain was killed.
const UNLOCK_FOR: Duration = Duration::from_secs(2);
const PREFETCH: u16 = 2_000;
/// Well past the time for which a revoked run keeps its job.
const STOP_WITHIN: Duration = Duration::from_secs(15);

/// Move a live namespace, queued jobs included, to another namespace or broker
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("target").required(true).multiple(true),
    after_help = "\
A coordinator must be running in both. The source starts no more jobs, lets running ones finish,
and then refuses every change. The exit status is 0 only when the target has confirmed everything
unfinished. If a drain fails or is killed, run it again.

Examples:
  warrener drain --to-namespace crawl-2
  warrener drain --to-amqp-url amqps://operator@new.internal/%2f --to-password-file new.txt --yes
  warrener drain --reopen"
)]
pub(crate) struct Args {
    /// The target's namespace [default: the same name]
    #[arg(long, group = "target", env = "WARRENER_TO_NAMESPACE", value_name = "NAME")]
    to_namespace: Option<Namespace>,

    /// The target's broker [default: the same broker]
    #[arg(
        long,
        group = "target",
        env = "WARRENER_TO_AMQP_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    to_amqp_url: Option<String>,

    /// A file that holds the password for --to-amqp-url
    #[arg(long, requires = "to_amqp_url", env = "WARRENER_TO_PASSWORD_FILE", value_name = "FILE")]
    to_password_file: Option<PathBuf>,

    /// How long running jobs get to finish, and workers to hand back those they have not started
    #[arg(long, env = "WARRENER_DRAIN_WAIT", default_value = "30s", value_name = "DURATION")]
    wait: Span,

    /// Finish even if some queued jobs cannot be fetched, as from queues of your own
    #[arg(long)]
    leave_queued: bool,

    /// Give up a drain, or undo a finished one's closing. What has moved stays moved
    #[arg(long, group = "target", conflicts_with_all = ["to_namespace", "to_amqp_url"])]
    reopen: bool,

    #[command(flatten)]
    consent: Consent,
}

struct Drain {
    broker: Broker,
    namespace: Namespace,
    source: Coordinator,
    target: Coordinator,
    wait: Duration,
    progress: Progress,
    copied: u64,
    moved: u64,
    /// Jobs whose works the target had under way, or had finished since.
    known: u64,
}

impl Args {
    pub(in crate::cli::operate) async fn run(self, global: &Global) -> Result<()> {
        let (broker, namespace) = (global.broker()?, global.namespace.clone());
        let source = Coordinator::reach(global, "drain").await?;
        let _lock = lock(&broker, &namespace).await?;
        if self.reopen {
            return self.reopen(global, &source).await;
        }
        let is_begun = source.drain().await?.is_some();
        let (target, to) = self.target(global).await.context("the target cannot take it")?;
        let (_, id) = (identify(&source).await?, identify(&target).await?);
        if !is_begun {
            self.consent.obtain(&format!("close `{namespace}`, and move it to {to}"))?;
        }
        let begun = source.step::<transfer::Drain>(Step::Begin { to: to.clone(), id }).await?;
        let phase = begun.first().map_or(Phase::Settling, |drain| drain.phase);

        let (wait, progress) = (self.wait.into(), Progress::new(None));
        let mut drain = Drain {
            broker,
            namespace,
            source,
            target,
            wait,
            progress,
            copied: 0,
            moved: 0,
            known: 0,
        };
        let left = drain.run(phase, self.leave_queued).await;
        drain.progress.clear();
        let left = left.context("the drain is not finished, and can be run again")?;
        let Drain { copied, moved, known, .. } = drain;
        let mut words = format!("Moved {} to {to}", counted(moved, "job"));
        words += &format!(", and copied {}.", counted(copied, "other row"));
        words.extend(
            (known > 0).then(|| format!(" It had {} already.", counted(known, "more job"))),
        );
        words.extend((left > 0).then(|| format!(" Left {} behind.", counted(left, "queued job"))));
        Output::new(global)
            .say(&json!({"moved": moved, "known": known, "copied": copied, "left": left}), words)
    }

    /// The target, and its name in words.
    async fn target(&self, global: &Global) -> Result<(Coordinator, String)> {
        let mut there = global.clone();
        there.namespace = self.to_namespace.clone().unwrap_or(there.namespace);
        if self.to_amqp_url.is_some() {
            // The source's password is not for another broker to see.
            there.password_file.clone_from(&self.to_password_file);
            there.amqp_url.clone_from(&self.to_amqp_url);
        }
        let broker = there.broker()?;
        let words = format!("`{}` at {broker}, vhost {}", there.namespace, broker.vhost());
        let target = Coordinator::reach(&there, "drain").await?;
        target
            .step::<Json>(Step::Import { from: global.namespace.to_string(), lines: Vec::new() })
            .await?;
        Ok((target, clip(&words, limits::NAME_BYTES).into()))
    }

    async fn reopen(&self, global: &Global, source: &Coordinator) -> Result<()> {
        let namespace = &global.namespace;
        // One that is open already may have been left before its flows were adopted.
        let is_midway =
            |drain: &transfer::Drain| matches!(drain.phase, Phase::Sealed | Phase::Moving);
        if let Some(drain) = source.drain().await?.filter(is_midway) {
            self.consent.obtain(&format!(
                "reopen `{namespace}`, whose schedules and flows may then run both here and in {}",
                drain.to
            ))?;
        }
        source.step::<Json>(Step::Reopen {}).await?;
        source.adopt(flows(source).await?).await?;
        Output::new(global).say(&json!({"status": "ok"}), format!("`{namespace}` is open."))
    }
}

/// Keeps a second drain out while this one lives. Every step is safe without it.
async fn lock(broker: &Broker, namespace: &Namespace) -> Result<Connection> {
    let name = format!("{namespace} drain {}", process_name());
    let (connection, began) = (broker.connect(&name, Intake::BY_PREFETCH).await?, Instant::now());
    loop {
        match connection
            .channel()
            .await?
            .declare_exclusive(&namespace.reply_queue("drain"), 1)
            .await
        {
            Ok(()) => return Ok(connection),
            Err(amqp::Error::Lost(cause)) if cause.contains("RESOURCE_LOCKED") => {
                if began.elapsed() > UNLOCK_FOR {
                    bail!("another drain of `{namespace}` is running; wait for it, or stop it");
                }
                sleep(POLL).await;
            }
            Err(error) => bail!(error),
        }
    }
}

async fn identify(coordinator: &Coordinator) -> Result<String> {
    let id = format!("{:032x}", fastrand::u128(..));
    coordinator.step(Step::Identify { id }).await?.pop().context("the answer has no id")
}

async fn flows(coordinator: &Coordinator) -> Result<Vec<String>> {
    let flows = coordinator.items(None, |after, count| Call::ListFlows { after, count });
    flows.map_ok(|flow: listing::Flow| flow.id).try_collect().await
}

impl Drain {
    /// Returns how many queued jobs it has left behind.
    async fn run(&mut self, phase: Phase, leave_queued: bool) -> Result<u64> {
        if phase == Phase::Settling {
            self.settle().await?;
        }
        if phase < Phase::Moving {
            self.source.complete(|_| Step::Seal {}).await?;
            self.copy().await?;
            self.source.step::<Json>(Step::Copied {}).await?;
        }
        let left = self.move_jobs().await?;
        if left > 0 && !leave_queued {
            bail!(
                "{} could not be fetched. If workers hold them, stop those. If they are `raw`, in \
                 queues of your own, or were purged, pass --leave-queued",
                counted(left, "queued job")
            );
        }
        self.target.adopt(flows(&self.source).await?).await?;
        self.source.complete(|_| Step::Finish { leave_queued }).await?;
        Ok(left)
    }

    async fn settle(&self) -> Result<()> {
        let began = Instant::now();
        while let claims @ 1.. = self.source.count(&[State::Running, State::Requested]).await?
            && began.elapsed() < self.wait
        {
            self.progress.show(&format!("waiting for {}", counted(claims, "running job")));
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Everything but the unfinished jobs.
    async fn copy(&mut self) -> Result<()> {
        let mut pages = self.source.steps(|after| Step::Export { after });
        while let Some(mut entries) = pages.try_next().await? {
            entries.retain(|entry| match entry {
                Entry::Work(work) if work.state.is_under_way() => {
                    let is_own = |queue: &str| self.namespace.worker_of(queue).is_some();
                    work.job.is_none() && !work.queue.as_deref().is_some_and(is_own)
                }
                _ => true,
            });
            self.copied += self.hand_over(&entries).await?.imported;
            self.progress.show(&format!("copied {}", counted(self.copied, "row")));
        }
        Ok(())
    }

    /// Returns how many queued jobs are left, once none has come for as long as it may wait.
    async fn move_jobs(&mut self) -> Result<u64> {
        let (mut progressed, mut handed) = (Instant::now(), 0);
        loop {
            // Lines first, which keeps their order. The rest takes a search of all works.
            self.move_all(|_| Step::InLine {}).await?;
            self.move_all(|after| Step::Kept { after }).await?;
            for queue in self.source.queues().await? {
                if let Some(mut tap) =
                    Tap::open(&self.broker, &self.namespace, "drain", queue).await?
                {
                    self.empty(&mut tap).await?;
                    tap.close().await;
                }
            }
            // In this order, since a job that comes back goes from the first count to the second.
            let queued = self.source.count(&[State::Queued]).await?;
            let kept = self.source.count(&[State::Held, State::Running]).await?;
            if std::mem::replace(&mut handed, self.moved + self.known) != handed {
                progressed = Instant::now();
            }
            let waited = progressed.elapsed();
            if kept == 0 && (queued == 0 || waited >= self.wait) {
                return Ok(queued);
            } else if waited >= self.wait + STOP_WITHIN {
                bail!("the source does not give up {}", counted(kept, "job"));
            }
            self.progress.show(&format!("waiting for {}", counted(queued + kept, "job")));
            sleep(POLL).await;
        }
    }

    async fn move_all(&mut self, step: impl Fn(Option<String>) -> Step) -> Result<()> {
        let key = |entry: &Entry| if let Entry::Work(work) = entry { Some(work.key) } else { None };
        let mut pages = self.source.steps(step);
        while let Some(entries) = pages.try_next().await? {
            let keys: Vec<Key> = entries.iter().filter_map(key).collect();
            if !keys.is_empty() {
                let tally = self.hand_over(&entries).await?;
                self.moved += tally.imported;
                self.known += tally.known;
                self.source.step::<Json>(Step::Moved { keys }).await?;
                self.progress.show(&format!("moved {}", counted(self.moved, "job")));
            }
        }
        Ok(())
    }

    /// Hands a queue's jobs back to the source a batch at a time, and moves each batch on.
    async fn empty(&mut self, tap: &mut Tap) -> Result<()> {
        tap.widen(PREFETCH).await?;
        // What is no job stays unacked, and so in its queue.
        let mut acks_all = true;
        while let taken = tap.take().await?
            && !taken.is_empty()
        {
            acks_all &= taken.iter().all(|(_, job)| job.is_some());
            let jobs =
                taken.into_iter().filter_map(|(tag, job)| Some((tag, Call::Start { job: job? })));
            let (tags, starts): (Vec<_>, Vec<_>) = jobs.unzip();
            let (mut handed, mut is_full) = (Vec::new(), false);
            for (tag, answer) in tags.iter().zip(self.source.ask_all(starts).await?) {
                match answer.status {
                    Status::Held | Status::Skip => handed.push(*tag),
                    Status::Error => is_full |= answer.code == Some(ErrorCode::Full),
                    _ => bail!("the namespace was reopened meanwhile"),
                }
            }
            acks_all &= handed.len() == tags.len();
            tap.ack(&handed, acks_all).await?;
            self.move_all(|_| Step::InLine {}).await?;
            if is_full {
                break;
            }
        }
        Ok(())
    }

    /// An error unless the target has confirmed every entry.
    async fn hand_over(&self, entries: &[Entry]) -> Result<Tally> {
        let lines: Vec<_> = entries.iter().map(|entry| Json::of(entry).text().to_owned()).collect();
        let outcomes = self.target.import(&self.namespace, lines.clone()).await?;
        let mut tally = Tally::default();
        for (line, outcome) in lines.iter().zip(outcomes) {
            if let Some(cause) = tally.count(outcome) {
                bail!("the target refuses {}…: {cause}", clip(line, 200));
            }
        }
        Ok(tally)
    }
}
