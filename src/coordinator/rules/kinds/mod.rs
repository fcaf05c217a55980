//! What is known of each kind of worker.
//!
//! | File | Job |
//! |---|---|
//! | this one | Names a job's kind, and puts a kind's figures together |
//! | [`counts`] | How many of its jobs wait, run or are dead, from the rows alone |
//! | [`activity`] | What has happened to its jobs under this leader |
//! | [`processes`] | The processes that work it |
//! | [`listing`] | `list_workers`, which waits for the broker's counts of consumers |

mod activity;
mod counts;
mod listing;
mod processes;

use std::{borrow::Cow, cmp::Reverse, collections::BTreeSet};

pub(crate) use activity::{Activities, Activity, Histogram};
pub(crate) use counts::KindCounts;
pub(super) use listing::Listings;
pub(crate) use processes::Processes;

use super::works::Works;
use crate::{
    coordinator::store::{KeptJob, Stage, Work},
    protocol::{Label, Namespace, Span, listing::Unserved},
};

/// Each has some fifty series of metrics.
const MEASURED_KINDS: usize = 100;

/// One kind, for the metrics.
#[derive(Clone)]
pub(crate) struct KindFigures {
    pub worker: String,
    pub waiting: u64,
    pub delayed: u64,
    pub running: u64,
    pub dead: u64,
    pub oldest_wait: Span,
    pub is_paused: bool,
    pub activity: Activity,
}

/// Whether a kind of this name has jobs or workers.
pub(super) fn is_known(works: &Works, processes: &Processes, name: &str) -> bool {
    works.kinds.of(name).total() > 0
        || works.activities.of(name).is_some()
        || processes.of_kind(name).next().is_some()
}

/// The kinds that have jobs waiting and no worker, the largest first.
pub(super) fn unserved(works: &Works, processes: &Processes) -> Vec<Unserved> {
    let kinds =
        works.scheduler.unserved().filter_map(|it| works.cx.settings.namespace.worker_of(it));
    let kinds = kinds.filter(|kind| processes.of_kind(kind).next().is_none());
    let mut unserved = Vec::from_iter(
        kinds.map(|kind| Unserved { worker: kind.into(), waiting: works.kinds.of(kind).waiting }),
    );
    unserved.sort_by_key(|kind| Reverse(kind.waiting));
    unserved.truncate(MEASURED_KINDS);
    unserved
}

/// The kinds with the most jobs.
pub(super) fn figures(works: &Works) -> Vec<KindFigures> {
    let Works { cx, kinds, activities, .. } = works;
    let names = kinds.names_after("").chain(activities.names_after("")).collect::<BTreeSet<_>>();
    let mut names = Vec::from_iter(names);
    names.sort_by_cached_key(|name| Reverse(kinds.of(name).total()));
    let figures = |name: &str| {
        let counts = kinds.of(name);
        KindFigures {
            worker: name.into(),
            waiting: counts.waiting,
            delayed: counts.delayed,
            running: counts.running,
            dead: counts.dead,
            oldest_wait: counts.oldest().map_or(Span::ZERO, |since| cx.now - since),
            is_paused: super::scheduler::kind_paused_until(cx, name).is_some(),
            activity: activities.of(name).cloned().unwrap_or_default(),
        }
    };
    names.into_iter().take(MEASURED_KINDS).map(figures).collect()
}

/// A work queue's name says it, which spares reading the job.
pub(super) fn kind_of_job<'a>(namespace: &Namespace, job: &'a KeptJob) -> Cow<'a, str> {
    namespace.kind_of(&job.route.queue).map_or_else(|| Label::of(&job.text).worker, Cow::from)
}

/// `None` where only the key is kept, unless that is in a work queue.
fn kind_of<'a>(namespace: &Namespace, work: &'a Work) -> Option<Cow<'a, str>> {
    match &work.stage {
        Stage::InQueueOnly(queue) => namespace.worker_of(queue).map(Cow::from),
        Stage::Dead(dead) => Some(Label::of(&dead.job).worker),
        _ => work.job().map(|job| kind_of_job(namespace, job)),
    }
}
