//! Moving a live namespace. The progress is kept in the source's journal, so a drain can be
//! killed and run again.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures_util::TryStreamExt;
use serde::Serialize;
use tokio::time::sleep;

use super::{OnProgress, Tally, queue_reader::QueueReader};
use crate::{
    admin::{AdminClient, text::counted},
    amqp::{self, Broker, Connection, ReadLimits, process_name},
    protocol::{
        Call, ErrorCode, Json, Key, Namespace, State, Status, clip, limits, listing,
        transfer::{self, Entry, Phase, Step},
    },
};

const POLL: Duration = Duration::from_millis(100);
/// How long the broker gets to notice that an earlier drain was killed.
const UNLOCK_FOR: Duration = Duration::from_secs(2);
const PREFETCH: u16 = 2_000;
/// How much of a queue the source takes back before its jobs are moved on. It keeps each lane's in
/// order, so taking more at once keeps more of that order, and costs it more memory.
const HANDED_BYTES: usize = 128 << 20;
/// How long revoked runs get to stop. The coordinator frees their jobs well before this.
const STOP_WITHIN: Duration = Duration::from_secs(15);

/// The namespace to be drained. While this lives, no other drain of it can start.
pub(crate) struct Source {
    broker: Broker,
    namespace: Namespace,
    coordinator: AdminClient,
    _lock: Connection,
}

/// A namespace that has shown that it takes imports.
pub(crate) struct Destination {
    /// Its namespace, broker and vhost, in words.
    pub name: String,
    id: String,
    coordinator: AdminClient,
}

#[derive(Default, Serialize)]
pub(crate) struct Drained {
    /// Unfinished jobs that the target accepted.
    pub moved: u64,
    /// Jobs whose works the target had under way, or had finished since.
    pub known: u64,
    /// All other rows.
    pub copied: u64,
    /// Queued jobs that could not be fetched.
    pub left: u64,
}

struct Drain<'a> {
    broker: &'a Broker,
    namespace: &'a Namespace,
    source: &'a AdminClient,
    target: &'a AdminClient,
    wait: Duration,
    progress: OnProgress<'a>,
    counts: Drained,
}

impl Source {
    pub async fn lock(broker: Broker, namespace: Namespace) -> Result<Source> {
        let coordinator = AdminClient::connect(broker.clone(), namespace.clone(), "drain").await?;
        Ok(Source { _lock: lock(&broker, &namespace).await?, broker, namespace, coordinator })
    }

    /// The drain that has closed the namespace, if one has.
    pub async fn closed_by(&self) -> Result<Option<transfer::Drain>> {
        self.coordinator.drain().await
    }

    pub async fn destination(&self, broker: Broker, namespace: Namespace) -> Result<Destination> {
        let name = format!("`{namespace}` at {broker}, vhost {}", broker.vhost());
        let coordinator = AdminClient::connect(broker, namespace, "drain").await?;
        let nothing = Step::Import { from: self.namespace.to_string(), lines: Vec::new() };
        coordinator.step::<Json>(nothing).await?;
        // The source gets its id first, so that a drain into itself is recognised.
        let (_, id) = (identify(&self.coordinator).await?, identify(&coordinator).await?);
        Ok(Destination { name: clip(&name, limits::NAME_BYTES).into(), id, coordinator })
    }

    /// Begins a drain, or goes on with one. `wait` is how long running jobs get to finish.
    pub async fn drain(
        &self,
        to: &Destination,
        wait: Duration,
        leave_queued: bool,
        progress: OnProgress<'_>,
    ) -> Result<Drained> {
        let Source { broker, namespace, coordinator: source, .. } = self;
        let begin = Step::Begin { to: to.name.clone(), id: to.id.clone() };
        let begun = source.step::<transfer::Drain>(begin).await?;
        let phase = begun.first().map_or(Phase::Settling, |drain| drain.phase);
        let (target, counts) = (&to.coordinator, Drained::default());
        let mut drain = Drain { broker, namespace, source, target, wait, progress, counts };
        let left = drain.run(phase, leave_queued).await;
        let left = left.context("the drain is not finished, and can be run again")?;
        Ok(Drained { left, ..drain.counts })
    }

    /// It adopts the flows even if the namespace is open, since an earlier try may have been
    /// killed.
    pub async fn reopen(&self) -> Result<()> {
        self.coordinator.step::<Json>(Step::Reopen {}).await?;
        self.coordinator.adopt(flows(&self.coordinator).await?).await
    }
}

/// Keeps a second drain out while this one lives. Every step is safe without it.
async fn lock(broker: &Broker, namespace: &Namespace) -> Result<Connection> {
    let name = format!("{namespace} drain {}", process_name());
    let (connection, began) =
        (broker.connect(&name, ReadLimits::BY_PREFETCH).await?, Instant::now());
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

async fn identify(coordinator: &AdminClient) -> Result<String> {
    let id = format!("{:032x}", fastrand::u128(..));
    coordinator.step(Step::Identify { id }).await?.pop().context("the answer has no id")
}

async fn flows(coordinator: &AdminClient) -> Result<Vec<String>> {
    let flows = coordinator.items(None, |after, count| Call::ListFlows { after, count });
    flows.map_ok(|flow: listing::Flow| flow.id).try_collect().await
}

impl Drain<'_> {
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
                "{} could not be fetched. If workers hold them, stop those. If a gate has no room \
                 for them, raise --max-stored. If they are `raw`, in queues of your own, or were \
                 purged, pass --leave-queued",
                counted(left, "queued job")
            );
        }
        self.target.adopt(flows(self.source).await?).await?;
        self.source.complete(|_| Step::Finish { leave_queued }).await?;
        Ok(left)
    }

    async fn settle(&self) -> Result<()> {
        let began = Instant::now();
        while let claims @ 1.. = self.source.count(&[State::Running, State::Requested]).await?
            && began.elapsed() < self.wait
        {
            (self.progress)(format!("waiting for {}", counted(claims, "running job")));
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Copies everything but the unfinished jobs.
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
            self.counts.copied += self.hand_over(&entries).await?.imported;
            (self.progress)(format!("copied {}", counted(self.counts.copied, "row")));
        }
        Ok(())
    }

    /// Returns how many queued jobs are left, once none has come for as long as it may wait.
    async fn move_jobs(&mut self) -> Result<u64> {
        let (mut progressed, mut handed) = (Instant::now(), 0);
        loop {
            // Queues first, since they hold each lane's oldest jobs.
            for queue in self.source.queues().await? {
                if let Some(mut reader) =
                    QueueReader::open(self.broker, self.namespace, "drain", queue).await?
                {
                    self.empty(&mut reader).await?;
                    reader.close().await;
                }
            }
            self.move_kept().await?;
            // In this order, since a job that comes back goes from the first count to the second.
            let gated: u64 = self.source.overview().await?.gates.iter().map(|it| it.backlog).sum();
            let queued = gated + self.source.count(&[State::Queued]).await?;
            let kept = self.source.count(&[State::Held, State::Running]).await?;
            if std::mem::replace(&mut handed, self.counts.moved + self.counts.known) != handed {
                progressed = Instant::now();
            }
            let waited = progressed.elapsed();
            if kept == 0 && (queued == 0 || waited >= self.wait) {
                return Ok(queued);
            } else if waited >= self.wait + STOP_WITHIN {
                bail!("the source does not give up {}", counted(kept, "job"));
            }
            (self.progress)(format!("waiting for {}", counted(queued + kept, "job")));
            sleep(POLL).await;
        }
    }

    async fn move_kept(&mut self) -> Result<()> {
        let key = |entry: &Entry| if let Entry::Work(work) = entry { Some(work.key) } else { None };
        let mut pages = self.source.steps(|after| Step::Kept { after });
        while let Some(entries) = pages.try_next().await? {
            let keys: Vec<Key> = entries.iter().filter_map(key).collect();
            if !keys.is_empty() {
                let tally = self.hand_over(&entries).await?;
                self.counts.moved += tally.imported;
                self.counts.known += tally.known;
                self.source.step::<Json>(Step::Moved { keys }).await?;
                (self.progress)(format!("moved {}", counted(self.counts.moved, "job")));
            }
        }
        Ok(())
    }

    /// Hands a queue's jobs back to the source a batch at a time.
    async fn empty(&mut self, reader: &mut QueueReader) -> Result<()> {
        reader.add_prefetch(PREFETCH).await?;
        // A message that is not a job stays unacked, and so returns to its queue.
        let (mut acks_all, mut bytes) = (true, 0);
        while let taken = reader.take().await?
            && !taken.is_empty()
        {
            acks_all &= taken.iter().all(|(_, job)| job.is_some());
            bytes += taken.iter().filter_map(|(_, job)| job.as_ref()).map(Json::len).sum::<usize>();
            let jobs = taken.into_iter().filter_map(|(tag, job)| {
                Some((tag, Call::Start { job: job?, keep: None, early: None }))
            });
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
            reader.ack(&handed, acks_all).await?;
            if is_full {
                break;
            } else if bytes >= HANDED_BYTES {
                self.move_kept().await?;
                bytes = 0;
            }
        }
        Ok(())
    }

    /// An error unless the target has confirmed every entry.
    async fn hand_over(&self, entries: &[Entry]) -> Result<Tally> {
        let lines: Vec<_> = entries.iter().map(|entry| Json::of(entry).text().to_owned()).collect();
        let outcomes = self.target.import(self.namespace, lines.clone()).await?;
        let mut tally = Tally::default();
        for (line, outcome) in lines.iter().zip(outcomes) {
            if let Some(cause) = tally.count(outcome) {
                bail!("the target refuses {}…: {cause}", clip(line, 200));
            }
        }
        Ok(tally)
    }
}
