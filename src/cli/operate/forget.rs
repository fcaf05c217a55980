//! `warrener forget` and `warrener cancel`, which differ only in what they do to finished work.

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::{
    Coordinator, Global, Output,
    feed::Source,
    list::Layout,
    output::Consent,
    template::{Naming, outline},
};
use crate::protocol::{Answer, Call, State, Status};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    naming: Naming,
    #[command(flatten)]
    layout: Layout,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verb {
    Forget,
    Cancel,
}

#[derive(Serialize)]
struct Outcome {
    #[serde(flatten)]
    answer: Answer,
    url: String,
}

impl Args {
    pub(super) async fn run(self, global: &Global, verb: Verb) -> Result<ExitCode> {
        let name = if verb == Verb::Forget { "forget" } else { "cancel" };
        let template = self.naming.template()?;
        if let Some(file) = &self.source.file {
            self.consent.obtain(&format!("{name} every work that {} lists", file.display()))?;
        }
        let (mut feed, progress) = self.source.open(self.layout)?;
        let coordinator = Coordinator::reach(global, name).await?;
        let mut status = ExitCode::SUCCESS;
        let mut complain = |line, cause: &str| {
            progress.complain(line, cause);
            status = ExitCode::FAILURE;
        };
        while let Some(batch) = feed.next().await? {
            let mut jobs = Vec::new();
            for entry in batch {
                match entry.item {
                    Ok(item) => jobs.push((entry.line, template.job(&item))),
                    Err(cause) => complain(entry.line, &cause),
                }
            }
            let calls = jobs.iter().map(|(_, job)| match verb {
                Verb::Forget => Call::Forget { job: job.clone() },
                Verb::Cancel => Call::Cancel { job: job.clone() },
            });
            for ((line, job), answer) in
                jobs.iter().zip(coordinator.ask_all(calls.collect()).await?)
            {
                if answer.status == Status::Error {
                    complain(*line, answer.message.as_deref().unwrap_or_default());
                    continue;
                }
                let url = outline(job).url;
                let words = format!("{url}: {}", verb.effect(answer.work_state()));
                progress.aside(|| Output::new(global).say(&Outcome { answer, url }, words))?;
            }
        }
        Ok(status)
    }
}

impl Verb {
    fn effect(self, before: Option<State>) -> String {
        match (self, before) {
            (_, Some(State::Absent)) => "nothing to do; it was absent".into(),
            (_, Some(state)) if state.is_under_way() => format!("cancelled; it was {state}"),
            (Verb::Cancel, Some(state)) => format!("left {state}; `warrener forget` frees it"),
            (Verb::Forget, Some(state)) => format!("forgotten; it was {state}"),
            (_, None) => "forgotten".into(),
        }
    }
}
