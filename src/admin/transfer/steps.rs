//! The coordinator's `transfer` call, a step at a time.

use anyhow::Result;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;

use crate::admin::AdminClient;
use crate::protocol::{
    Call, Json, Namespace, limits,
    transfer::{Drain, LineResult, Step},
};

const FLOWS_AT_ONCE: usize = 16;

impl AdminClient {
    pub async fn step<T: DeserializeOwned>(&self, step: Step) -> Result<Vec<T>> {
        Ok(self.page(transfer(&step)).await?.items)
    }

    /// The drain that has closed this namespace, if one has.
    pub async fn drain(&self) -> Result<Option<Drain>> {
        Ok(self.step(Step::Progress {}).await?.pop())
    }

    /// Repeats a step until its answer has no cursor.
    pub(super) fn steps<T: DeserializeOwned>(
        &self,
        step: impl Fn(Option<String>) -> Step,
    ) -> impl Stream<Item = Result<Vec<T>>> + Unpin {
        self.pages(None, move |after, _| transfer(&step(after)))
    }

    pub(super) async fn complete(&self, step: impl Fn(Option<String>) -> Step) -> Result<()> {
        self.steps::<Json>(step).try_for_each(async |_| Ok(())).await
    }

    /// An outcome for each line. Quoting can double a line, so each call is kept far below the
    /// limit.
    pub(super) async fn import(
        &self,
        from: &Namespace,
        lines: Vec<String>,
    ) -> Result<Vec<LineResult>> {
        let (mut lines, mut outcomes) = (lines.into_iter().peekable(), Vec::new());
        while let Some(first) = lines.next() {
            let (mut bytes, mut part) = (first.len(), vec![first]);
            while let Some(line) = lines.next_if(|line| bytes + line.len() <= limits::PAGE_BYTES) {
                bytes += line.len();
                part.push(line);
            }
            let step = Step::Import { from: from.to_string(), lines: part };
            outcomes.extend(self.step::<LineResult>(step).await?);
        }
        Ok(outcomes)
    }

    pub(super) async fn adopt(&self, flows: Vec<String>) -> Result<()> {
        let adopt = async |flow: String| {
            self.complete(|after| Step::Adopt { flow: flow.clone(), after }).await
        };
        stream::iter(flows).map(Ok).try_for_each_concurrent(FLOWS_AT_ONCE, &adopt).await
    }

    /// The work queues that should hold jobs.
    pub(super) async fn queues(&self) -> Result<Vec<String>> {
        let mut queues: Vec<String> =
            self.steps(|after| Step::Queues { after }).try_concat().await?;
        queues.sort();
        queues.dedup();
        Ok(queues)
    }
}

fn transfer(step: &Step) -> Call {
    Call::Transfer { step: Json::of(step) }
}
