//! `warrener export`.

use std::{
    io::{self, BufWriter, Write},
    path::PathBuf,
};

use anyhow::Result;
use futures_util::TryStreamExt;
use serde_json::json;

use super::queues::Tap;
use crate::{
    cli::operate::{
        Coordinator, Global, Output,
        durable::DurableFile,
        feed::Progress,
        output::{counted, json_line, note, now},
    },
    protocol::{
        Namespace, Time,
        transfer::{Entry, Header, Step, VERSION, Work},
    },
};

/// Jobs borrowed by one consumer.
const BORROWED: u16 = 10_000;

/// Write a namespace's works, lanes, flows and schedules as JSON Lines
#[derive(clap::Args)]
#[command(after_help = "\
The namespace goes on meanwhile, so an export is not of one moment. To move one, use `drain`.

Examples:
  warrener export --file backup.jsonl.gz --queued
  warrener export | jq -c .schedule")]
pub(crate) struct Args {
    /// Where to write, gzipped if it ends in .gz. It appears only when it is complete and on disk
    /// [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    file: Option<PathBuf>,

    /// Also copy the jobs that wait in work queues. Those that it has read are kept from
    /// workers until it has read their whole queue
    #[arg(long, env = "WARRENER_EXPORT_QUEUED")]
    queued: bool,
}

struct Writer<W> {
    to: W,
    progress: Progress,
    entries: u64,
    /// Works whose jobs are in work queues, and when the last of them was queued.
    queued: u64,
    newest: Time,
}

impl Args {
    pub(in crate::cli::operate) async fn run(self, global: &Global) -> Result<()> {
        let Some(path) = self.file.as_deref().filter(|&path| path != "-") else {
            return self.export(global, BufWriter::new(io::stdout())).await.map(drop);
        };
        let mut file = DurableFile::create(path)?;
        let entries = self.export(global, &mut file).await?;
        file.commit()?;
        let words = format!("Wrote {} to {}.", counted(entries, "item"), path.display());
        Output::new(global).say(&json!({ "exported": entries }), words)
    }

    async fn export(&self, global: &Global, to: impl Write) -> Result<u64> {
        let (namespace, coordinator) =
            (&global.namespace, Coordinator::reach(global, "export").await?);
        let mut pages = coordinator.steps::<Entry>(|after| Step::Export { after });
        // Nothing is written until the coordinator has answered.
        let mut page = pages.try_next().await?;
        let mut writer = Writer {
            to,
            progress: Progress::new(None),
            entries: 0,
            queued: 0,
            newest: Time::default(),
        };
        let header = Header { version: VERSION, namespace: namespace.to_string(), at: now() };
        writer.line(&Entry::WarrenerExport(header))?;
        while let Some(mut entries) = page {
            entries.retain(|entry| {
                let Some(since) = in_work_queue_since(entry, namespace) else { return true };
                (writer.queued, writer.newest) = (writer.queued + 1, writer.newest.max(since));
                !self.queued
            });
            writer.write(&entries)?;
            page = pages.try_next().await?;
        }
        if self.queued {
            for queue in coordinator.queues().await? {
                if let Some(mut tap) =
                    Tap::open(&global.broker()?, namespace, "export", queue).await?
                {
                    borrow(&mut tap, &coordinator, &mut writer).await?;
                    tap.close().await;
                }
            }
        }
        writer.line(&Entry::End {})?;
        writer.to.flush()?;
        writer.progress.clear();
        if writer.queued > 0 {
            let why = match self.queued {
                true => "workers had them, or they are `raw`",
                false => "they are in RabbitMQ's queues; pass --queued to copy them too",
            };
            note(&format!("The export lacks {}: {why}.", counted(writer.queued, "queued job")));
        }
        Ok(writer.entries)
    }
}

fn in_work_queue_since(entry: &Entry, namespace: &Namespace) -> Option<Time> {
    let Entry::Work(Work { queue: Some(queue), since, .. }) = entry else { return None };
    namespace.worker_of(queue).map(|_| *since)
}

/// Reads as many jobs as the queue has now, and acks none.
async fn borrow(
    tap: &mut Tap,
    coordinator: &Coordinator,
    writer: &mut Writer<impl Write>,
) -> Result<()> {
    let mut room = 0;
    while tap.expected > 0 {
        if room == 0 {
            room = tap.expected.min(BORROWED.into());
            tap.widen(room as u16).await?;
        }
        let taken = tap.take().await?;
        if taken.is_empty() && tap.ready().await? == 0 {
            break;
        }
        room = room.saturating_sub(taken.len());
        let jobs = taken.into_iter().filter_map(|(_, job)| Some(job?.text().to_owned()));
        let jobs: Vec<_> = jobs.collect();
        let step = |after| Step::Borrowed { queue: tap.queue.clone(), jobs: jobs.clone(), after };
        let entries: Vec<Entry> = coordinator.steps(step).try_concat().await?;
        // A job that was queued since the works were read makes up for none that is missing.
        let was_counted =
            |entry: &&Entry| matches!(entry, Entry::Work(work) if work.since <= writer.newest);
        writer.queued =
            writer.queued.saturating_sub(entries.iter().filter(was_counted).count() as u64);
        writer.write(&entries)?;
    }
    Ok(())
}

impl<W: Write> Writer<W> {
    fn write(&mut self, entries: &[Entry]) -> Result<()> {
        self.progress.clone().aside(|| entries.iter().try_for_each(|entry| self.line(entry)))?;
        self.entries += entries.len() as u64;
        self.progress.show(&counted(self.entries, "line"));
        Ok(())
    }

    fn line(&mut self, entry: &Entry) -> Result<()> {
        Ok(writeln!(self.to, "{}", json_line(entry)?)?)
    }
}
