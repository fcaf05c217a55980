//! Reading an export, or a list of done works, into a namespace.

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use super::{OnProgress, Tally};
use crate::{
    admin::{AdminClient, text::now},
    lists::{
        self, Item, Layout,
        read_ahead::{Input, InputLines, ReadAhead, Sender},
    },
    protocol::{
        FlowState, Job, Json, Namespace, Span, State,
        transfer::{Entry, LineResult, VERSION, Work},
    },
};

/// A line's number, and its entry as text or why it has none.
type NumberedLine = (u64, Result<String, String>);

pub(crate) enum Part {
    From(Namespace),
    Line(NumberedLine),
    /// A flow that is running or has a callback to come. It is started once every line is in.
    Flow(String),
}

pub(crate) struct Import<'a> {
    pub coordinator: AdminClient,
    /// The namespace that the lines come from, until an export's header names another.
    pub from: Namespace,
    pub tally: Tally,
    pub progress: OnProgress<'a>,
    /// Takes the number of each line that is refused, and the cause.
    pub refused: &'a dyn Fn(u64, &str),
}

impl Import<'_> {
    pub async fn run(&mut self, mut input: ReadAhead<Part>) -> Result<()> {
        let mut flows = Vec::new();
        while let Some(parts) = input.next().await? {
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

    async fn batch(&mut self, lines: Vec<NumberedLine>) -> Result<()> {
        let texts = lines.iter().filter_map(|(_, text)| text.clone().ok()).collect();
        let mut outcomes = self.coordinator.import(&self.from, texts).await?.into_iter();
        for (number, text) in lines {
            let outcome =
                text.map_or_else(|cause| Some(LineResult::Refused(cause)), |_| outcomes.next());
            if let Some(cause) = outcome.and_then(|outcome| self.tally.count(outcome)) {
                (self.refused)(number, &cause);
            }
        }
        (self.progress)(self.tally.to_string());
        Ok(())
    }
}

pub(crate) fn read_export(input: Input) -> ReadAhead<Part> {
    ReadAhead::read(input, parse_export)
}

fn parse_export(mut lines: InputLines, send: Sender<'_, Part>) -> Result<()> {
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

/// Reads the header as any JSON, so that a later version is reported as such whatever has changed.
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

/// Reads a list of works that are done. `to_job` makes a job of each item.
pub(crate) fn read_done_list(
    input: Input,
    layout: Layout,
    to_job: impl Fn(&Item) -> Json + Send + 'static,
    fresh_for: Option<Span>,
) -> ReadAhead<Part> {
    let done = move |item: Item| {
        let job = Job::parse(&to_job(&item.into_done())).map_err(|refusal| refusal.message)?;
        let fresh_for = job.fresh_for.or(fresh_for);
        let work = Work { fresh_for, ..Work::new(job.locate().0, State::Done, now()) };
        Ok(Json::of(&Entry::Work(work)).text().to_owned())
    };
    ReadAhead::read(input, move |lines, send| {
        lists::read(lines, &layout, |entry| {
            send(Part::Line((entry.line, entry.item.and_then(&done))), 0)
        })
    })
}
