//! `list_lanes`.

use super::{
    inspect::first_job,
    lists::page_items,
    scan::{Effort, Part, pattern, scan},
};
use crate::{
    coordinator::rules::{context::Context, works::Works},
    protocol::{
        Answer, Json, LaneFilter, Refusal,
        listing::{Lane, LaneOrder},
    },
};

/// Describing a lane costs about as much as reading this many bytes.
const LANE_BYTES: usize = 400;

/// Lanes are looked at by name. In any other order, a page has the first of the lanes that its
/// call looked at, so the first of all are among those of all pages.
pub(crate) fn lanes(
    cx: &Context,
    works: &Works,
    after: Option<String>,
    count: Option<u32>,
    filter: &LaneFilter,
) -> Result<Answer, Refusal> {
    let scheduler = works.scheduler();
    let pattern = pattern(filter.matching.as_deref())?;
    let search = Part::new("search", filter.search.as_deref())?;
    let admits = |lane: &Lane, effort: &mut Effort| {
        effort.spend(LANE_BYTES);
        filter.state.is_none_or(|state| state == lane.state())
            && search.as_ref().is_none_or(|part| part.is_in(&lane.lane))
            && pattern.as_ref().is_none_or(|pattern| effort.matches(pattern, &lane.lane))
    };
    let one = filter.lane.as_deref().map(|lane| scheduler.describe(cx, &lane.into()));
    let all = one.is_none().then(|| scheduler.lanes_after(cx, &after.unwrap_or_default()));
    let lanes = one.into_iter().chain(all.into_iter().flatten());
    let (order, mut found) = (filter.sort.unwrap_or_default(), Vec::new());
    let last = scan(lanes.map(|lane| (lane.lane.clone(), lane)), |_, lane, effort| {
        found.extend(admits(&lane, effort).then_some(lane));
        order != LaneOrder::Name || found.len() < page_items(count)
    });
    let total = Some(found.len() as u64);
    order.sort(&mut found);
    found.truncate(page_items(count));
    for lane in found.iter_mut().filter(|lane| lane.ordered == Some(true)) {
        lane.behind = first_job(cx, works, &lane.lane.as_str().into());
    }
    Ok(Answer { items: Some(Json::of(&found)), count: total, cursor: last, ..Answer::default() })
}
