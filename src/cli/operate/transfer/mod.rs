//! `warrener export`, `import` and `drain`.

pub(super) mod drain;
pub(super) mod export;
pub(super) mod import;
mod queues;

use std::fmt;

use anyhow::Result;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use indicatif::HumanCount;
use serde::{Serialize, de::DeserializeOwned};

use super::Coordinator;
use crate::protocol::{
    Call, Json, Namespace, limits,
    transfer::{Drain, Outcome, Step},
};

const FLOWS_AT_ONCE: usize = 16;

/// What became of the lines that a namespace was given.
#[derive(Default, Serialize)]
struct Tally {
    imported: u64,
    known: u64,
    expired: u64,
    jobless: u64,
    failed: u64,
}

impl Coordinator {
    pub async fn step<T: DeserializeOwned>(&self, step: Step) -> Result<Vec<T>> {
        Ok(self.page(transfer(&step)).await?.items)
    }

    /// The drain that has closed this namespace, if one has.
    pub async fn drain(&self) -> Result<Option<Drain>> {
        Ok(self.step(Step::Progress {}).await?.pop())
    }

    /// Takes a step again for as long as it has more.
    fn steps<T: DeserializeOwned>(
        &self,
        step: impl Fn(Option<String>) -> Step,
    ) -> impl Stream<Item = Result<Vec<T>>> + Unpin {
        self.pages(None, move |after, _| transfer(&step(after)))
    }

    async fn complete(&self, step: impl Fn(Option<String>) -> Step) -> Result<()> {
        self.steps::<Json>(step).try_for_each(async |_| Ok(())).await
    }

    /// An outcome for each line. Quoting can double a line, so a call takes well under its limit.
    async fn import(&self, from: &Namespace, lines: Vec<String>) -> Result<Vec<Outcome>> {
        let (mut lines, mut outcomes) = (lines.into_iter().peekable(), Vec::new());
        while let Some(first) = lines.next() {
            let (mut bytes, mut part) = (first.len(), vec![first]);
            while let Some(line) = lines.next_if(|line| bytes + line.len() <= limits::PAGE_BYTES) {
                bytes += line.len();
                part.push(line);
            }
            let step = Step::Import { from: from.to_string(), lines: part };
            outcomes.extend(self.step::<Outcome>(step).await?);
        }
        Ok(outcomes)
    }

    async fn adopt(&self, flows: Vec<String>) -> Result<()> {
        let adopt = async |flow: String| {
            self.complete(|after| Step::Adopt { flow: flow.clone(), after }).await
        };
        stream::iter(flows).map(Ok).try_for_each_concurrent(FLOWS_AT_ONCE, &adopt).await
    }
}

fn transfer(step: &Step) -> Call {
    Call::Transfer { step: Json::of(step) }
}

impl Tally {
    /// Returns the cause of a refusal.
    fn count(&mut self, outcome: Outcome) -> Option<String> {
        match outcome {
            Outcome::Imported => self.imported += 1,
            Outcome::Known => self.known += 1,
            Outcome::Expired => self.expired += 1,
            Outcome::Jobless => self.jobless += 1,
            Outcome::Refused(cause) => {
                self.failed += 1;
                return Some(cause);
            }
        }
        None
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} imported, {} known", HumanCount(self.imported), HumanCount(self.known))?;
        let rare =
            [(self.expired, "expired"), (self.jobless, "without a job"), (self.failed, "failed")];
        let mut rare = rare.into_iter().filter(|(count, _)| *count > 0);
        rare.try_for_each(|(count, what)| write!(f, ", {} {what}", HumanCount(count)))
    }
}
