//! `inspect` and `show_job`: where one work stands, and why.

use super::job_filter::text_of;
use crate::{
    coordinator::{
        rules::{
            context::Context,
            limits::Policy,
            parsed_job::ParsedJob,
            waiters::Waiters,
            works::{Works, is_retired},
        },
        store::{Attempt, Held, Name, Stage, Work},
    },
    protocol::{
        Answer, Key, Label, State, Status, Time,
        listing::{self, FirstJob, Setback},
    },
};

const LISTED_SETBACKS: usize = 5;

pub(crate) fn inspect(cx: &Context, works: &Works, job: &ParsedJob) -> Answer {
    let is_stale = is_retired(job.ticket(cx).ok().flatten(), &works.get(cx, job.key));
    Answer { stale: is_stale.then_some(true), ..describe(cx, works, job.key) }
}

fn describe(cx: &Context, works: &Works, key: Key) -> Answer {
    let work = works.get(cx, key);
    let (state, history) = (works.shown_state(cx, &work), work.history());
    let mut answer = Answer::about(Status::Ok, key).in_state(state);
    if state == State::Absent {
        return answer;
    }
    answer.since = Some(work.since);
    answer.holder = work.claim().map(|claim| claim.caller.to_string());
    answer.queue = work.queue().map(|queue| queue.to_string());
    answer.lane = work.job().map(|job| job.route.lane.to_string()).filter(|lane| !lane.is_empty());
    answer.expires_at = work.job().and_then(|job| job.expires);
    answer.progress = cx.store.progress.get(&key).cloned();
    answer.sensitive = match &work.stage {
        Stage::Done(result) => Some(result.is_sensitive()),
        Stage::Dead(dead) => Label::of(&dead.job).sensitive,
        _ => work.job().and_then(|job| Label::of(&job.text).sensitive),
    }
    .filter(|is_sensitive| *is_sensitive);
    answer.crashes = Some(history.crashes).filter(|crashes| *crashes > 0);
    if !history.attempts.is_empty() {
        answer.attempts = Some(history.attempts.iter().map(attempt).collect());
    }
    if state != State::Done {
        let setback = |it: &Attempt| Some(Setback { at: it.ended, error: it.error.clone()? });
        let latest = &history.attempts[history.attempts.len().saturating_sub(LISTED_SETBACKS)..];
        answer.setbacks = (!latest.is_empty()).then(|| latest.iter().filter_map(setback).collect());
        answer.error = latest.last().and_then(|attempt| attempt.error.clone());
    }
    if state.is_under_way() {
        answer.waiters = Some(Waiters::count(cx, key) as u64);
        answer.attempt = (state != State::Requested).then_some(history.failures.saturating_add(1));
    }
    match &work.stage {
        Stage::Requested(_) | Stage::Running(_) => answer.until = work.claim().map(|it| it.until),
        Stage::Publishing(publishing) => answer.until = publishing.due,
        Stage::Held(held) => {
            let (reason, until) = why_held(cx, &work, held);
            (answer.reason, answer.until) = (Some(reason.into()), until);
            let limit =
                (reason == "limit").then(|| works.scheduler().waits_for(cx, &work, &held.job));
            answer.limit = limit.flatten().map(Box::new);
            let first = first_job(cx, works, &held.job.route.lane);
            answer.behind = first.filter(|first| first.key != key).map(Box::new);
        }
        Stage::Done(_) => answer.fresh_until = works.remembered_until(cx, &work),
        Stage::Dead(dead) => {
            (answer.until, answer.error) =
                (works.remembered_until(cx, &work), Some(dead.error.clone()));
            answer.fresh_until = works.fresh_until(cx, &work);
            answer.attempt = Some(history.failures).filter(|failures| *failures > 0);
        }
        _ => {}
    }
    answer.until.take_if(|until| *until == Time::NEVER);
    answer
}

/// As `inspect`, with the job or its result. Only operators may read every kind's jobs.
pub(crate) fn show_job(cx: &Context, works: &Works, key: Key) -> Answer {
    let job = text_of(&works.get(cx, key)).map(|(job, _)| job.clone());
    let Answer { result, result_dropped, sensitive, .. } = works.result(cx, key);
    let answer = describe(cx, works, key);
    Answer { job, result, result_dropped, sensitive: sensitive.or(answer.sensitive), ..answer }
}

/// In an ordered lane, the job that the others wait behind.
pub(super) fn first_job(cx: &Context, works: &Works, lane: &Name) -> Option<FirstJob> {
    let key = works.scheduler().first_in_order(cx, lane)?;
    let work = works.get(cx, key);
    let Label { url, worker, .. } = Label::of(&work.job()?.text);
    let (reason, until) = match &work.stage {
        Stage::Held(held) => Some(why_held(cx, &work, held)),
        _ => None,
    }
    .unzip();
    Some(FirstJob {
        key,
        url: url.into(),
        worker: worker.into(),
        state: works.shown_state(cx, &work),
        reason: reason.map(String::from),
        until: until.flatten().filter(|until| *until != Time::NEVER),
    })
}

pub(crate) fn attempt(Attempt { ended, run, error }: &Attempt) -> listing::Attempt {
    let (caller, took) = run.as_ref().map(|(caller, took)| (caller.to_string(), *took)).unzip();
    listing::Attempt { at: *ended, took, caller, error: error.clone() }
}

pub(super) fn why_held(cx: &Context, work: &Work, held: &Held) -> (&'static str, Option<Time>) {
    let policy = Policy::of_job(cx, &held.job);
    match (&work.history().stopping, held.until, policy.paused_until) {
        (Some(stopping), until, _) if Some(stopping.until) > until => {
            ("revoked", Some(stopping.until))
        }
        (_, Some(_), _) if work.has_run() => ("backoff", held.until),
        (_, Some(_), _) => ("delay", held.until),
        (_, None, Some(reopens)) => ("paused", Some(reopens)),
        (_, None, None) if policy.is_unlimited() => ("turn", None),
        (_, None, None) => ("limit", None),
    }
}
