//! The lines of an export as rows. What the namespace knows already wins, so that importing
//! again changes nothing.

use super::{drain, pages::listed};
use crate::{
    coordinator::{
        rules::{
            Rules,
            context::Context,
            given::{Given, with_ticket, without_ticket},
            schedules::calendar,
            works::{Works, is_retired},
        },
        store::{Dead, Flow, Held, JobResult, Limits, Member, Route, Schedule, Stage, Step, Work},
    },
    protocol::{
        Answer, Counts, ErrorCode, FlowState, Job, Json, LimitChange, Namespace, Refusal, Span,
        State, Time, Token, check_name, clip, limits,
        transfer::{self, Entry, Kind, MemberState, Outcome},
    },
};

/// How far ahead the clock of the exporting namespace may have been.
const CLOCK_SKEW: Span = Span::hours(1);

type Imported = Result<Outcome, Refusal>;

impl Rules {
    pub(super) fn import(&mut self, from: &str, lines: &[String]) -> Result<Answer, Refusal> {
        if let Some(drain) = drain::current(&self.works.cx) {
            return Err(drain::closed(&self.works.cx, &drain));
        } else if lines.len() > limits::BATCH_CALLS {
            return Err(Refusal::too_large("one step imports at most 10,000 lines; send fewer"));
        }
        let from: Namespace = from.parse().map_err(Refusal::bad)?;
        let outcomes = lines.iter().map(|line| match self.import_line(&from, line) {
            Err(refusal) if refusal.code != ErrorCode::Full => {
                Ok(Outcome::Refused(clip(&refusal.message, 300).into()))
            }
            other => other,
        });
        outcomes.collect::<Result<Vec<_>, _>>().map(listed)
    }

    fn import_line(&mut self, from: &Namespace, line: &str) -> Imported {
        let unreadable = |error| Refusal::bad(format!("this is no line of an export: {error}"));
        let works = &mut self.works;
        match serde_json::from_str(line).map_err(unreadable)? {
            Entry::Gate(gate) if works.cx.store.gates.contains_key(&*gate.name) => {
                Ok(Outcome::Known)
            }
            Entry::Gate(gate) => self.gates.add(&mut works.cx, &gate).map(|_| Outcome::Imported),
            Entry::PausedKind { worker, .. }
                if works.cx.store.kind_pauses.contains_key(&*worker) =>
            {
                Ok(Outcome::Known)
            }
            Entry::PausedKind { worker, until } => {
                works.scheduler.pause_kind(&mut works.cx, &worker, until.unwrap_or(Time::NEVER))?;
                Ok(Outcome::Imported)
            }
            Entry::Lane(lane) => import_lane(works, lane),
            Entry::PausedQueue { lane, queue, reason } => {
                import_queue_pause(works, from, &lane, &queue, &reason)
            }
            Entry::Schedule(schedule) => self.import_schedule(from, schedule),
            Entry::Flow(entry) => {
                let (flow, callback) = flow(&works.cx, from, entry)?;
                self.flows.import(&mut works.cx, flow, callback)
            }
            Entry::Member(transfer::Member { flow, position, key, url, state }) => {
                let (url, step) =
                    (clip(&url, limits::URL_BYTES).into(), step(&works.cx, from, state)?);
                self.flows.import_member(works, &flow, position, Member { key, url, step })
            }
            Entry::Work(work) => import_work(works, from, work),
            Entry::WarrenerExport(_) | Entry::End {} => {
                Err(Refusal::bad("exports cannot be joined; import each by itself"))
            }
        }
    }

    fn import_schedule(&mut self, from: &Namespace, entry: transfer::Schedule) -> Imported {
        let transfer::Schedule { name, cron, zone, every, next, last_run, job } = entry;
        let cx = &mut self.works.cx;
        if cx.store.schedules.contains_key(&*name) {
            return Ok(Outcome::Known);
        }
        let (when, given) = (calendar::when(cron, every, zone)?, read_job(cx, from, job)?);
        self.schedules.add(cx, &name, when, &given)?;
        let kept = |row: Schedule| Schedule { next: next.unwrap_or(row.next), last_run, ..row };
        let row = cx.store.schedules.get(&*name).cloned().map(kept);
        self.schedules.put(cx, &name.as_str().into(), row);
        Ok(Outcome::Imported)
    }
}

/// A job that names one of its old namespace's work queues or gates gets this one's.
fn read_job(cx: &Context, from: &Namespace, job: Json) -> Result<Given, Refusal> {
    let given = Given::parse(job)?;
    let (old, namespace) = (given.job.queue.as_deref().unwrap_or(""), &cx.settings.namespace);
    let queue = match (from.worker_of(old), from.gate_of(old)) {
        (Some(worker), _) => Json::of(&namespace.work_queue(worker)),
        (_, Some(gate)) => Json::of(&namespace.gate(gate)),
        _ => return Ok(given),
    };
    Given::parse(Job::amend(&given.text, &["queue"], &[("queue", queue.text())]))
}

/// The same, for a job that is yet to run.
fn read_runnable(cx: &Context, from: &Namespace, job: Json) -> Result<Given, Refusal> {
    let given = read_job(cx, from, job)?;
    match given.job.queue.as_deref().and_then(|queue| cx.settings.namespace.gate_of(queue)) {
        Some(gate) if cx.store.gates.contains_key(gate) => Ok(given),
        Some(gate) => Err(Refusal::bad(format!("there is no gate `{gate}`; add it first"))),
        None => given.check(cx, true).map(|()| given),
    }
}

fn read_result(result: Option<Json>, is_dropped: bool) -> Result<JobResult, Refusal> {
    if result.as_ref().is_some_and(|result| result.len() > limits::RESULT_BYTES) {
        return Err(Refusal::too_large("a result has at most 64 KiB; leave it out"));
    }
    Ok(JobResult::new(result, is_dropped))
}

fn import_lane(Works { cx, scheduler, .. }: &mut Works, lane: transfer::Lane) -> Imported {
    let row = cx.store.lanes.get(&*lane.name);
    if row.is_some_and(|it| {
        it.limits != Limits::default() || it.pause.is_some() || it.advisory.is_some()
    }) {
        return Ok(Outcome::Known);
    }
    let limits = LimitChange {
        rate: lane.rate.into(),
        concurrency: lane.concurrency.into(),
        weight: lane.weight.into(),
        burst: lane.burst.into(),
        ordered: lane.ordered.into(),
        budget: lane.budget.into(),
        budget_for: lane.budget_for.into(),
    };
    scheduler.limit(cx, &lane.name, limits, false)?;
    let (rate, concurrency) = (lane.advisory_rate.into(), lane.advisory_concurrency.into());
    let advisory = LimitChange { rate, concurrency, ..LimitChange::default() };
    if advisory != LimitChange::default() {
        scheduler.limit(cx, &lane.name, advisory, true)?;
    }
    if lane.paused {
        let reason = clip(lane.reason.as_deref().unwrap_or("paused"), limits::NAME_BYTES);
        scheduler.pause(cx, &lane.name, lane.until.unwrap_or(Time::NEVER), reason)?;
    }
    Ok(Outcome::Imported)
}

fn import_queue_pause(
    Works { cx, scheduler, .. }: &mut Works,
    from: &Namespace,
    lane: &str,
    queue: &str,
    reason: &str,
) -> Imported {
    check_name("lane", lane).and(check_name("queue", queue)).and(cx.check_reserve())?;
    let moved = from.worker_of(queue).map(|worker| cx.settings.namespace.work_queue(worker));
    let route = Route { lane: lane.into(), queue: moved.as_deref().unwrap_or(queue).into() };
    if cx.store.queue_pauses.contains_key(&(route.lane.clone(), route.queue.clone())) {
        return Ok(Outcome::Known);
    }
    scheduler.pause_queue(cx, &route, clip(reason, limits::NAME_BYTES));
    Ok(Outcome::Imported)
}

/// The flow, and its callback.
fn flow(
    cx: &Context,
    from: &Namespace,
    entry: transfer::Flow,
) -> Result<(Flow, Option<Member>), Refusal> {
    let transfer::Flow { id, kind, state, since, total, done, open, auto_close, then } = entry;
    check_name("id", &id)?;
    let (is_chain, is_running) = (kind == Kind::Chain, state == FlowState::Running);
    let then = then.map(|job| read_runnable(cx, from, job)).transpose()?;
    let callback = then.map(|Given { key, job, text, .. }| {
        let step = if is_running { Step::Later(text) } else { Step::Due(text) };
        Member { key, url: job.url.into(), step }
    });
    let counts = Counts { total, done: done.min(total), dead: total.saturating_sub(done) };
    let (id, open) = (id.into(), open && is_running);
    Ok((Flow { id, is_chain, open, auto_close, state, since, counts, forgotten: false }, callback))
}

fn step(cx: &Context, from: &Namespace, state: MemberState) -> Result<Step, Refusal> {
    let text = |job| read_runnable(cx, from, job).map(|given| given.text);
    Ok(match state {
        MemberState::Done { result, result_dropped } => {
            Step::Done(read_result(result, result_dropped)?)
        }
        MemberState::Dead { error } => Step::Dead(clip(&error, limits::ERROR_BYTES).into()),
        MemberState::Later { job } => Step::Later(text(job)?),
        MemberState::Reserve { job } => Step::Reserve(text(job)?),
        MemberState::Due { job } => Step::Due(text(job)?),
        MemberState::Joined { own } => Step::Joined { own },
    })
}

fn import_work(works: &mut Works, from: &Namespace, mut entry: transfer::Work) -> Imported {
    let (state, is_unfinished) = (entry.state, entry.state.is_under_way());
    let read = if is_unfinished { read_runnable } else { read_job };
    let given = entry.job.take().map(|job| read(&works.cx, from, job)).transpose()?;
    let key = given.as_ref().map_or(entry.key, |given| given.key);
    let old = works.get(key);
    let gives_way_to_job = match old.stage {
        // Neither has a job here, and either may come to nothing.
        Stage::Requested(_) | Stage::QueuedByProducer => true,
        // A replay, a tick or a chain's step runs although its work has ended before.
        Stage::Done(_) | Stage::Dead(_) => old.since < entry.since,
        _ => false,
    };
    if old.state() != State::Absent && !(gives_way_to_job && is_unfinished && given.is_some()) {
        return Ok(Outcome::Known);
    }
    works.cx.check_room()?;

    let mut work = match &given {
        Some(given) => works.renew(old.clone(), &given.job),
        None => Work { fresh_for: works.cx.settings.fresh_for, ..old.clone() },
    };
    restore_history(works, from, &mut work, &entry)?;
    work.stage = match (state, given) {
        (State::Done, _) => Stage::Done(read_result(entry.result, entry.result_dropped)?),
        (State::Dead, Some(given)) => {
            let error = works.cx.clip_error(entry.error.as_deref().unwrap_or_default());
            Stage::Dead(Box::new(Dead { job: given.text, error }))
        }
        (State::Queued | State::Held | State::Running, Some(given)) => {
            if let Some(claim) = old.claim() {
                works.cx.notify_revoked(&claim.caller, key, old.token, "imported");
            }
            let ticket = choose_ticket(&mut works.cx, &mut work, entry.acceptance);
            let job = given.keep(&works.cx, with_ticket(&without_ticket(&given.text), ticket));
            if entry.until.is_none_or(|until| until <= works.cx.now) {
                works.publish_or_hold(key, work, job);
                return Ok(Outcome::Imported);
            }
            Stage::Held(Box::new(Held { job, until: entry.until }))
        }
        // Left absent, it can be submitted again. Called queued, it would be refused.
        (State::Queued, None) if entry.queue.is_some_and(|it| from.worker_of(&it).is_some()) => {
            return Ok(Outcome::Jobless);
        }
        (State::Queued, None) => Stage::QueuedByProducer,
        _ => return Err(Refusal::bad(format!("a work that is {state} needs its `job`"))),
    };
    if works.remembered_until(&work).is_some_and(|until| until <= works.cx.now) {
        return Ok(Outcome::Expired);
    }
    works.put(key, work);
    Ok(Outcome::Imported)
}

fn restore_history(
    works: &Works,
    from: &Namespace,
    work: &mut Work,
    entry: &transfer::Work,
) -> Result<(), Refusal> {
    (work.since, work.stage) = (entry.since.min(works.cx.now), Stage::Gone);
    work.fresh_for = entry.fresh_for.unwrap_or(work.fresh_for);
    for attempt in &entry.setbacks {
        works.log_attempt(work, attempt.error.as_deref());
        if let Some(last) = work.history_mut().attempts.last_mut() {
            let caller = attempt.caller.as_deref().map(|it| clip(it, limits::NAME_BYTES).into());
            (last.ended, last.run) = (attempt.at, caller.zip(attempt.took));
        }
    }
    let again = entry.again.clone().map(|job| read_runnable(&works.cx, from, job)).transpose()?;
    let history = work.history_mut();
    (history.first_start, history.failures) = (entry.first_start, entry.failures);
    (history.crashes, history.again) = (entry.crashes.min(u32::MAX - 1), again.map(|it| it.text));
    Ok(())
}

/// A job keeps its ticket, so that a receiver can tell a repeat, unless that is retired here.
fn choose_ticket(cx: &mut Context, work: &mut Work, exported: Option<Token>) -> Token {
    let latest = (cx.now + CLOCK_SKEW).micros();
    let kept = exported.filter(|&ticket| ticket <= latest && !is_retired(Some(ticket), work));
    if let Some(ticket) = kept.filter(|&ticket| ticket > work.token) {
        // Finishing the work retires only the tickets up to its token.
        cx.store.last_token = cx.store.last_token.max(ticket);
        work.token = cx.next_token();
    }
    kept.unwrap_or(work.token)
}
