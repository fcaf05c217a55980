//! Which dead jobs a command is about.

use std::future::ready;

use anyhow::Result;
use futures_util::{Stream, StreamExt, TryStreamExt};
use wildmatch::WildMatch;

use crate::{
    cli::operate::{Coordinator, output::now, template::outline},
    protocol::{Call, Job, Key, Span, State, Time, listing::Dead},
};

/// All of its conditions must hold. They have no variables: a forgotten one would change what
/// is purged.
#[derive(clap::Args, Default)]
#[command(next_help_heading = "Filter")]
pub(crate) struct Filter {
    /// Only these: a URL in any spelling, or a key or its first 8 digits or more
    #[arg(value_name = "URL_OR_KEY")]
    pub names: Vec<String>,

    /// Only this kind of worker's
    #[arg(long, short)]
    worker: Option<String>,

    /// Only this processor's
    #[arg(long, short)]
    processor: Option<String>,

    /// Only the work that has the URL exactly as written
    #[arg(long, requires = "names")]
    exact: bool,

    /// Only this lane's
    #[arg(long)]
    lane: Option<String>,

    /// Only URLs that match, with * and ? as wildcards
    #[arg(long, value_name = "PATTERN", value_parser = |text: &str| anyhow::Ok(WildMatch::new(text)))]
    matching: Option<WildMatch>,

    /// Only errors that contain this, in any case
    #[arg(long, value_name = "TEXT")]
    error: Option<String>,

    /// Only jobs that died longer ago
    #[arg(long, value_name = "DURATION")]
    older_than: Option<Span>,

    /// Only jobs that died more recently
    #[arg(long, value_name = "DURATION")]
    newer_than: Option<Span>,
}

impl Filter {
    /// The matches in each page of the dead set, oldest first. It ends after as many jobs as were
    /// dead at its start, so that one which is replayed and dies again does not come round for ever.
    pub(super) async fn pages(
        &self,
        coordinator: &Coordinator,
        after: Option<String>,
    ) -> Result<impl Stream<Item = Result<Vec<Dead>>> + Unpin> {
        let (dead, now) = (coordinator.count(&[State::Dead]).await?, now());
        let pages = coordinator.pages(after, |after, count| Call::ListDead { after, count });
        let matches = pages.scan(dead as usize, move |unseen, page: Result<Vec<Dead>>| {
            ready((*unseen > 0).then(|| {
                let mut page = page?;
                page.truncate(*unseen);
                *unseen -= page.len();
                page.retain(|dead| self.admits(dead, now));
                Ok(page)
            }))
        });
        Ok(matches.try_filter(|page| ready(!page.is_empty())))
    }

    fn admits(&self, dead: &Dead, now: Time) -> bool {
        let (job, age) = (outline(&dead.job), now - dead.since);
        let is_in = |text: &String| dead.error.to_lowercase().contains(&text.to_lowercase());
        (self.names.is_empty() || self.names.iter().any(|name| self.is_named(name, dead.key, &job)))
            && self.worker.as_ref().is_none_or(|worker| *worker == job.worker)
            && self.processor.as_ref().is_none_or(|processor| *processor == job.processor)
            && self.lane.as_ref().is_none_or(|lane| job.locate().1.as_ref() == Some(lane))
            && self.matching.as_ref().is_none_or(|pattern| pattern.matches(&job.url))
            && self.error.as_ref().is_none_or(is_in)
            && self.older_than.is_none_or(|least| age >= least)
            && self.newer_than.is_none_or(|most| age < most)
    }

    fn is_named(&self, name: &str, key: Key, job: &Job) -> bool {
        let spelled = Job { url: name.into(), exact: Some(self.exact), ..job.clone() };
        name == job.url
            || (name.len() >= 8 && key.to_string().starts_with(name))
            || spelled.locate().0 == key
    }
}
