//! What is known of each kind of worker, for `status` and the metrics.

use std::{cmp::Reverse, collections::BTreeSet};

use crate::{
    coordinator::rules::{
        context::Context,
        limits::kind_paused_until,
        processes::Processes,
        works::{Activity, Works},
    },
    protocol::{Span, listing::Unserved},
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
pub(crate) fn is_known(works: &Works, processes: &Processes, name: &str) -> bool {
    works.kinds().of(name).total() > 0
        || works.activities().of(name).is_some()
        || processes.of_kind(name).next().is_some()
}

/// The kinds that have jobs waiting and no worker, the largest first.
pub(crate) fn unserved(cx: &Context, works: &Works, processes: &Processes) -> Vec<Unserved> {
    let kinds = works.scheduler().unserved().filter_map(|it| cx.settings.namespace.worker_of(it));
    let kinds = kinds.filter(|kind| processes.of_kind(kind).next().is_none());
    let mut unserved = Vec::from_iter(
        kinds.map(|kind| Unserved { worker: kind.into(), waiting: works.kinds().of(kind).waiting }),
    );
    unserved.sort_by_key(|kind| Reverse(kind.waiting));
    unserved.truncate(MEASURED_KINDS);
    unserved
}

/// The kinds with the most jobs.
pub(crate) fn figures(cx: &Context, works: &Works) -> Vec<KindFigures> {
    let (kinds, activities) = (works.kinds(), works.activities());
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
            is_paused: kind_paused_until(cx, name).is_some(),
            activity: activities.of(name).cloned().unwrap_or_default(),
        }
    };
    names.into_iter().take(MEASURED_KINDS).map(figures).collect()
}
