//! `warrener import`.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use super::Tally;
use crate::{
    cli::operate::{
        Coordinator, Global, Output,
        feed::{Feed, Input, Progress, Sender},
        list::{self, Layout},
        output::{counted, note, now},
        template::{Naming, Template},
    },
    protocol::{
        FlowState, Job, Json, Namespace, Span, State,
        transfer::{Entry, Outcome, VERSION, Work},
    },
};

/// Restore an export, or mark a list of works as already done
#[derive(clap::Args)]
#[command(after_help = "\
Whatever the namespace knows already is left as it is, so an import can be run again.
A bad line is reported with its number, the rest go on, and the exit status is 1.

Examples:
  warrener import --file backup.jsonl.gz
  warrener import --done --worker crawler --fresh-for 30d --file crawled.csv")]
pub(crate) struct Args {
    /// An export, or with --done any list that `submit` reads. "-" is standard input
    #[arg(long, short, value_name = "FILE")]
    file: PathBuf,

    /// The file lists works that are done, and are to be refused as duplicates
    #[arg(long)]
    done: bool,

    /// How long they are refused [default: the coordinator's]
    #[arg(long, requires = "done", value_name = "DURATION")]
    fresh_for: Option<Span>,

    #[command(flatten)]
    naming: Naming,
    #[command(flatten)]
    layout: Layout,
}

/// A line's number, and its entry as text or why it has none.
type Line = (u64, Result<String, String>);

enum Part {
    From(Namespace),
    Line(Line),
    /// A flow that is not at rest, and so must be adopted.
    Flow(String),
}

struct Import {
    coordinator: Coordinator,
    from: Namespace,
    progress: Progress,
    tally: Tally,
}

impl Args {
    pub(in crate::cli::operate) async fn run(self, global: &Global) -> Result<ExitCode> {
        let (feed, progress) = match self.done {
            true => done_list(&self.file, self.layout, self.naming.template()?, self.fresh_for)?,
            false => Feed::read(&self.file, read_export)?,
        };
        let coordinator = Coordinator::reach(global, "import").await?;
        let from = global.namespace.clone();
        let mut import = Import { coordinator, from, progress, tally: Tally::default() };
        let ended = import.all(feed).await;
        let Import { progress, tally, .. } = import;
        progress.clear();
        Output::new(global).say(&tally, tally.to_string())?;
        if tally.jobless > 0 {
            note(&format!(
                "The export was made without --queued, so {} left absent; submit those again.",
                counted(tally.jobless, "queued work")
                    + if tally.jobless == 1 { " is" } else { " are" }
            ));
        }
        ended.map(|()| ExitCode::from(u8::from(tally.failed > 0)))
    }
}

impl Import {
    async fn all(&mut self, mut feed: Feed<Part>) -> Result<()> {
        let mut flows = Vec::new();
        while let Some(parts) = feed.next().await? {
            let mut lines = Vec::new();
            for part in parts {
                match part {
                    Part::From(namespace) => self.from = namespace,
                    Part::Line(line) => lines.push(line),
                    Part::Flow(id) => flows.push(id),
                }
            }
            self.batch(lines).await?;
        }
        self.coordinator.adopt(flows).await
    }

    async fn batch(&mut self, lines: Vec<Line>) -> Result<()> {
        let texts = lines.iter().filter_map(|(_, text)| text.clone().ok()).collect();
        let mut outcomes = self.coordinator.import(&self.from, texts).await?.into_iter();
        for (number, text) in lines {
            let outcome =
                text.map_or_else(|cause| Some(Outcome::Refused(cause)), |_| outcomes.next());
            if let Some(cause) = outcome.and_then(|outcome| self.tally.count(outcome)) {
                self.progress.complain(number, &cause);
            }
        }
        self.progress.show(&self.tally);
        Ok(())
    }
}

fn read_export(mut lines: Input, send: Sender<'_, Part>) -> Result<()> {
    let (mut has_begun, mut has_ended) = (false, false);
    while let Some(line) = lines.next()? {
        let text = line.trimmed();
        if text.is_empty() || text.starts_with('#') {
            continue;
        } else if has_ended {
            bail!("line {} comes after the export's end; import each by itself", line.number);
        } else if !std::mem::replace(&mut has_begun, true) {
            send(Part::From(header(text)?), 0)?;
            continue;
        }
        match serde_json::from_str(text) {
            Ok(Entry::End {}) => {
                has_ended = true;
                continue;
            }
            Ok(Entry::Flow(flow)) if flow.state == FlowState::Running || flow.then.is_some() => {
                send(Part::Flow(flow.id), 0)?;
            }
            _ => {}
        }
        let entry = line.legible(text).map(str::to_owned);
        send(Part::Line((line.number, entry)), text.len())?;
    }
    match (has_begun, has_ended) {
        (false, _) => bail!("it is empty; make an export with `warrener export`"),
        (_, false) => {
            bail!("it breaks off before its last line, {{\"end\":{{}}}}; import a whole copy")
        }
        _ => Ok(()),
    }
}

/// Read loosely, so that a later version is named as such whatever else has changed.
fn header(line: &str) -> Result<Namespace> {
    let line: Value = serde_json::from_str(line).unwrap_or_default();
    let header = &line["warrener_export"];
    let version = header["version"].as_u64().context(
        "it does not begin as an export does; restore its first line, or pass --done for a list",
    )?;
    if version != u64::from(VERSION) {
        bail!("it is an export of version {version}, and this reads {VERSION}; update warrener");
    }
    let namespace = header["namespace"].as_str().unwrap_or_default();
    namespace.parse().map_err(|cause| anyhow!("its first line names no namespace: {cause}"))
}

fn done_list(
    file: &Path,
    layout: Layout,
    template: Template,
    fresh_for: Option<Span>,
) -> Result<(Feed<Part>, Progress)> {
    let done = move |item: list::Item| {
        let job = Job::parse(&template.job(&item)).map_err(|refusal| refusal.message)?;
        let fresh_for = job.fresh_for.or(fresh_for);
        let work = Work { fresh_for, ..Work::new(job.locate().0, State::Done, now()) };
        Ok(Json::of(&Entry::Work(work)).text().to_owned())
    };
    Feed::read(file, move |lines, send| {
        list::read(lines, &layout, |entry| {
            send(Part::Line((entry.line, entry.item.and_then(&done))), 0)
        })
    })
}
