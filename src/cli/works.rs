//! The flags and the loop that `forget` and `cancel` share.

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::{
    Consent, Global, Output,
    source::{LayoutFlags, Source},
    template::KeyFlags,
};
use crate::{
    admin::summary,
    protocol::{Answer, Call, Json, State, Status},
};

#[derive(clap::Args)]
pub(crate) struct Works {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    key_flags: KeyFlags,
    #[command(flatten)]
    layout: LayoutFlags,
}

#[derive(Serialize)]
struct AnswerLine {
    #[serde(flatten)]
    answer: Answer,
    url: String,
}

impl Works {
    /// Makes one call for each work. `effect` says what became of a work that was in that state.
    /// If that counts as a failure, it also gives the likely cause.
    pub async fn change(
        self,
        global: &Global,
        name: &str,
        call: fn(Json) -> Call,
        effect: fn(State) -> (String, Option<&'static str>),
    ) -> Result<ExitCode> {
        let template = self.key_flags.template()?;
        if let Some(file) = &self.source.file {
            self.consent.obtain(&format!("{name} every work that {} lists", file.display()))?;
        }
        let (mut input, progress) = self.source.open(self.layout)?;
        let coordinator = global.connect(name).await?;
        let mut status = ExitCode::SUCCESS;
        let mut report_line = |line, cause: &str| {
            progress.report_line(line, cause);
            status = ExitCode::FAILURE;
        };
        while let Some(batch) = input.next().await? {
            let mut jobs = Vec::new();
            for entry in batch {
                match entry.item {
                    Ok(item) => jobs.push((entry.line, template.job(&item))),
                    Err(cause) => report_line(entry.line, &cause),
                }
            }
            let calls = jobs.iter().map(|(_, job)| call(job.clone()));
            for ((line, job), answer) in
                jobs.iter().zip(coordinator.ask_all(calls.collect()).await?)
            {
                if answer.status == Status::Error {
                    report_line(*line, answer.message.as_deref().unwrap_or_default());
                    continue;
                }
                let url = summary(job).url;
                let (effect, failure) = effect(answer.work_state().unwrap_or(State::Absent));
                let words = format!("{url}: {effect}");
                progress
                    .suspended(|| Output::new(global).say(&AnswerLine { answer, url }, words))?;
                if let Some(cause) = failure {
                    report_line(*line, cause);
                }
            }
        }
        Ok(status)
    }
}
