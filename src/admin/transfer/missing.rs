//! Getting the jobs that went straight to a work queue, of which the coordinator has only the keys.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use futures_util::TryStreamExt;
use tokio::time::sleep;

use super::{OnProgress, queue_reader::QueueReader};
use crate::{
    admin::{AdminClient, text::counted},
    amqp::Broker,
    protocol::{
        Key, Namespace, limits,
        transfer::{Entry, Step, Work},
    },
};

/// Jobs borrowed by one consumer.
const BORROWED: u16 = 10_000;
const POLL: Duration = Duration::from_millis(100);

/// Works whose jobs are wanted, by queue.
#[derive(Default)]
pub(super) struct Missing(BTreeMap<String, HashSet<Key>>);

pub(super) struct Search<'a> {
    pub broker: &'a Broker,
    pub namespace: &'a Namespace,
    pub coordinator: &'a AdminClient,
    /// How long it may go on with nothing found.
    pub wait: Duration,
    pub progress: OnProgress<'a>,
    /// Takes each missing work, with its job or its ending.
    pub found: &'a mut dyn FnMut(Work) -> Result<()>,
}

/// The work queue that has the only copy of this work's job.
pub(super) fn only_in<'a>(work: &'a Work, namespace: &Namespace) -> Option<&'a str> {
    work.queue.as_deref().filter(|queue| namespace.worker_of(queue).is_some())
}

impl Missing {
    pub fn add(&mut self, queue: &str, key: Key) {
        self.0.entry(queue.into()).or_default().insert(key);
    }

    fn count(&self) -> u64 {
        self.0.values().map(|keys| keys.len() as u64).sum()
    }
}

impl Search<'_> {
    /// An error unless each work is found, or has become absent.
    pub async fn run(&mut self, mut missing: Missing) -> Result<()> {
        self.look(&mut missing).await?;
        // Workers have prefetched the rest, and the coordinator has each job once it starts.
        let mut progressed = Instant::now();
        while let before @ 1.. = missing.count()
            && progressed.elapsed() < self.wait
        {
            (self.progress)(format!("waiting for {} to start", counted(before, "job")));
            sleep(POLL).await;
            for keys in missing.0.values_mut() {
                self.ask_coordinator(keys).await?;
            }
            if missing.count() < before {
                progressed = Instant::now();
            }
        }
        // A worker that has stopped meanwhile has given its jobs back.
        self.look(&mut missing).await?;
        let Some((queue, _)) = missing.0.iter().find(|(_, keys)| !keys.is_empty()) else {
            return Ok(());
        };
        bail!(
            "the export would lack {} that cannot be read, as from {queue}. If a worker has \
             prefetched them, stop it or raise --wait. A `raw` job that only its queue has, as \
             with --no-fairness, can be exported only once it has started. Jobs that were purged \
             are forgotten after --queued-for",
            counted(missing.count(), "queued job")
        )
    }

    async fn look(&mut self, missing: &mut Missing) -> Result<()> {
        for (queue, keys) in missing.0.iter_mut().filter(|(_, keys)| !keys.is_empty()) {
            let opening = QueueReader::open(self.broker, self.namespace, "export", queue.clone());
            if let Some(mut reader) = opening.await? {
                self.borrow(&mut reader, keys).await?;
                reader.close().await;
            }
            self.ask_coordinator(keys).await?;
        }
        Ok(())
    }

    /// Reads at most as many jobs as the queue has now, and acks none.
    async fn borrow(&mut self, reader: &mut QueueReader, keys: &mut HashSet<Key>) -> Result<()> {
        let (mut room, mut progressed) = (0, Instant::now());
        while reader.expected > 0 && !keys.is_empty() {
            if room == 0 {
                room = reader.expected.min(BORROWED.into());
                reader.add_prefetch(room as u16).await?;
            }
            let taken = reader.take().await?;
            if !taken.is_empty() {
                progressed = Instant::now();
            } else if progressed.elapsed() > self.wait || reader.ready().await? == 0 {
                break;
            }
            room = room.saturating_sub(taken.len());
            let jobs = taken.into_iter().filter_map(|(_, job)| Some(job?.text().to_owned()));
            let (queue, jobs): (_, Vec<_>) = (&reader.queue, jobs.collect());
            let step = |after| Step::Borrowed { queue: queue.clone(), jobs: jobs.clone(), after };
            for work in self.works(step).await? {
                if keys.remove(&work.key) {
                    (self.found)(work)?;
                }
            }
        }
        Ok(())
    }

    /// Leaves only the keys of jobs that have neither started nor ended.
    async fn ask_coordinator(&mut self, keys: &mut HashSet<Key>) -> Result<()> {
        let mut asked = std::mem::take(keys).into_iter().peekable();
        while asked.peek().is_some() {
            let part: Vec<_> = asked.by_ref().take(limits::PAGE_ITEMS).collect();
            for work in self.works(|after| Step::Works { keys: part.clone(), after }).await? {
                match only_in(&work, self.namespace) {
                    Some(_) => keys.extend([work.key]),
                    None => (self.found)(work)?,
                }
            }
        }
        Ok(())
    }

    async fn works(&self, step: impl Fn(Option<String>) -> Step) -> Result<Vec<Work>> {
        let entries: Vec<Entry> = self.coordinator.steps(step).try_concat().await?;
        let work = |entry| if let Entry::Work(work) = entry { Some(work) } else { None };
        Ok(entries.into_iter().filter_map(work).collect())
    }
}
