//! From a message to its answers: batches, and which rule takes which call.

use std::collections::VecDeque;

use super::{
    Rules,
    batch::Batch,
    callers::check_caller,
    flows::Plan,
    io::{Envelope, Reply, ReplyBody},
    parsed_job::ParsedJob,
    queries::{self, Paging, kinds},
    receipts::{Seen, first_answer},
    schedules::calendar,
    takers,
    urls::READ_AHEAD,
    waiters::{Waiters, WaitingCall},
    works::{Failure, Timing},
};
use crate::{
    coordinator::store::{Asker, FirstAnswer, JobResult, Name, WaitingOp},
    protocol::{
        Answer, Body, Call, Json, Key, Refusal, State, Status, Time, check_worker,
        gate::Definition, listing::Overview,
    },
};

/// A call that has been read, and not yet applied.
struct Read {
    call: Result<Call, Refusal>,
    /// The one work that it is about.
    parsed: Result<ParsedJob, Refusal>,
    call_id: Option<String>,
    index: u32,
}

impl Read {
    fn new(((call_id, call), index): ((Option<String>, Result<Call, Refusal>), u32)) -> Read {
        let job = call.as_ref().ok().and_then(Call::job).cloned();
        let parsed =
            job.ok_or_else(|| Refusal::bad("the call has no `job`")).and_then(ParsedJob::parse);
        Read { call, parsed, call_id, index }
    }
}

impl Rules {
    pub(super) fn on_calls(&mut self, envelope: &Envelope, bytes: Option<&[u8]>) {
        let mut asker = Asker {
            reply_to: envelope.reply_to.clone(),
            correlation_id: envelope.correlation_id.clone(),
            ..Asker::default()
        };
        let body = bytes.ok_or_else(Body::too_large).and_then(Body::parse);
        let bytes = bytes.unwrap_or_default();
        let opened = body
            .and_then(|body| Ok((body, self.receipts.begin_message(&self.cx, envelope, bytes)?)));
        let (body, mut seen) = match opened {
            Ok(opened) => opened,
            Err(refusal) => {
                if asker.reply_to.is_none() {
                    self.cx.reject(bytes, &refusal.message);
                }
                return self.cx.answer(&asker, refusal.into());
            }
        };
        let is_batch = body.is_batch;
        // The array goes out before any lone answer that its own calls cause.
        let position = self.cx.next_effect();
        let mut batch = Batch::new(body.call_id_bytes());
        let (mut lone, mut declares, mut unanswered) = (None, Vec::new(), Vec::new());
        let (mut calls, mut ahead) = (body.calls().zip(0..).map(Read::new), VecDeque::new());
        while let Some(Read { call, parsed, call_id, index }) =
            self.next_call(&mut calls, &mut ahead)
        {
            if let Ok(Call::Declare { worker }) = &call {
                declares.extend(check_worker(worker).is_ok().then(|| worker.clone()));
            }
            asker.call_id = call_id.as_deref().map(Name::from);
            asker.index = is_batch.then_some(index);
            let answer = self.answer_once(call, &parsed, &asker, envelope, &mut seen);
            self.cx.totals.calls += 1;
            self.cx.count_answer(&answer);
            if asker.reply_to.is_none() && !seen.is_repeat() {
                unanswered.extend(answer.refusal().map(|reason| (index as usize, reason)));
            }
            let answer = Some(answer).filter(|answer| answer.status != Status::Waiting);
            if !is_batch {
                lone =
                    answer.map(|answer| ReplyBody::Answer(Box::new(Answer { call_id, ..answer })));
            } else if let Some(overflow) = batch.push(answer, call_id) {
                self.cx.send(&asker, overflow);
            }
        }
        self.receipts.end_message(seen);
        self.reject(bytes, unanswered);
        let body = if is_batch { Some(batch.finish()) } else { lone };
        // A queue is declared even for a caller that wants no answer.
        let to = asker.reply_to.or_else(|| (!declares.is_empty()).then(Name::default));
        if let (Some(body), Some(to)) = (body, to) {
            let reply = Reply { declares, ..Reply::new(to, asker.correlation_id, body) };
            self.cx.insert_reply(position, reply);
        }
    }

    /// Keeps the calls at these indexes, each with the refusal that nobody will get.
    fn reject(&mut self, body: &[u8], refused: Vec<(usize, String)>) {
        if refused.is_empty() {
            return;
        }
        let batch: Vec<Json> = serde_json::from_slice(body).unwrap_or_default();
        for (index, reason) in refused {
            let call = batch.get(index).map_or(body, |call| call.text().as_bytes());
            self.cx.reject(call, &reason);
        }
    }

    /// Applies a call, unless an earlier copy of its message has.
    fn answer_once(
        &mut self,
        call: Result<Call, Refusal>,
        parsed: &Result<ParsedJob, Refusal>,
        asker: &Asker,
        envelope: &Envelope,
        seen: &mut Seen,
    ) -> Answer {
        let job_key = parsed.as_ref().ok().map(|parsed| parsed.key);
        let key = job_key.or_else(|| call.as_ref().ok()?.key());
        // A list of URLs has a first answer for each URL.
        let is_kept = call.as_ref().is_ok_and(|call| !call.is_safe_to_repeat() && !call.is_list());
        let is_list = call.as_ref().is_ok_and(Call::is_list);
        let first = seen.first_answer(asker.index.unwrap_or(0) as usize);
        if is_kept && let Some(answer) = self.repeat(first, key, asker) {
            return answer;
        }
        let applied = call.and_then(|call| self.on_call(call, parsed, asker, envelope, seen));
        let answer = applied.unwrap_or_else(|refusal| Answer { key: job_key, ..refusal.into() });
        if !is_list {
            seen.push(|| match key.filter(|_| answer.status == Status::Waiting) {
                _ if !is_kept => FirstAnswer::SafeToRepeat,
                Some(key) => FirstAnswer::Waiting(Waiters::last_position(&self.cx, key)),
                None => first_answer(&answer),
            });
        }
        self.pass_on_updates();
        answer
    }

    /// The answer that a call got the first time. `None` if the call is to be applied.
    pub(super) fn repeat(
        &mut self,
        first: FirstAnswer,
        key: Option<Key>,
        asker: &Asker,
    ) -> Option<Answer> {
        match first {
            FirstAnswer::SafeToRepeat => None,
            FirstAnswer::Brief(Status::Waiting, _) => Some(Answer::new(Status::Waiting)),
            FirstAnswer::Brief(status, state) => {
                let is_fresh = status == Status::Duplicate && state == Some(State::Done.into());
                let fresh_until = key.filter(|_| is_fresh).map(|key| {
                    self.works
                        .fresh_until(&self.cx, &self.works.get(&self.cx, key))
                        .unwrap_or(self.cx.now)
                });
                Some(Answer { key, state, fresh_until, ..Answer::new(status) })
            }
            FirstAnswer::Whole(answer) => Some(Answer { key, ..answer.decode().ok()? }),
            FirstAnswer::Waiting(position) => {
                if self.waiters.readdress(&mut self.cx, &mut self.works, (key?, position), asker) {
                    return Some(Answer::new(Status::Waiting));
                }
                let late = self.receipts.late_answer(&self.cx, position)?;
                self.repeat(late, key, asker)
            }
        }
    }

    /// Reads calls some at a time, so that their rows are fetched from memory together.
    fn next_call(
        &self,
        calls: impl Iterator<Item = Read>,
        ahead: &mut VecDeque<Read>,
    ) -> Option<Read> {
        if ahead.is_empty() {
            ahead.extend(calls.take(READ_AHEAD));
            ahead
                .iter()
                .flat_map(|read| &read.parsed)
                .for_each(|parsed| self.store().prefetch(&parsed.key));
        }
        ahead.pop_front()
    }

    /// The answer is `waiting` if the call waits.
    fn on_call(
        &mut self,
        call: Call,
        parsed: &Result<ParsedJob, Refusal>,
        asker: &Asker,
        envelope: &Envelope,
        seen: &mut Seen,
    ) -> Result<Answer, Refusal> {
        if call.is_admin() && !envelope.is_admin {
            let (op, exchange) = (call.op(), self.cx.settings.namespace.admin());
            return Err(Refusal::bad(format!(
                "`{op}` is for operators; publish it to `{exchange}`"
            )));
        }
        if call.is_lone() && asker.index.is_some() {
            return Err(Refusal::bad(format!(
                "`{}` cannot be in a batch; send it alone",
                call.op()
            )));
        }
        if let Some(answer) = self.answer_if_sealed(&call)? {
            return Ok(answer);
        }
        let parsed = || parsed.as_ref().map_err(Refusal::clone);
        let key = match (call.job(), call.key()) {
            (Some(_), Some(_)) => {
                return Err(Refusal::bad("a report takes `job` or `key`, not both"));
            }
            (_, key) => key,
        };
        let key = || key.map_or_else(|| parsed().map(|parsed| parsed.key), Ok);
        let Rules {
            cx, works, waiters, takers, receipts, flows, schedules, gates, processes, ..
        } = self;
        match call {
            Call::Submit { wait, .. } => {
                parsed()?.check(cx, false)?;
                let answer = works.submit(cx, parsed()?)?;
                waiters.keep_if_waiting(
                    cx,
                    works,
                    answer,
                    WaitingCall { op: WaitingOp::Submit, parsed: parsed()?, wait, asker },
                )
            }
            Call::Request { wait, .. } => {
                let (parsed, _) = (parsed()?, check_caller(cx, asker)?);
                let answer = works.request(cx, parsed, asker)?;
                waiters.keep_if_waiting(
                    cx,
                    works,
                    answer,
                    WaitingCall { op: WaitingOp::Request, parsed, wait, asker },
                )
            }
            Call::Result { wait, .. } => {
                let answer = works.result(cx, parsed()?.key);
                waiters.keep_if_waiting(
                    cx,
                    works,
                    answer,
                    WaitingCall { op: WaitingOp::Result, parsed: parsed()?, wait, asker },
                )
            }
            Call::SubmitUrls { shared, urls } => self.submit_urls(&shared, &urls, seen),
            Call::DoneUrls { shared, urls } => self.done_urls(&shared, &urls, asker, seen),
            Call::Take { worker, count, early, wait } => {
                let ask = takers::Ask::check(cx, &worker, count, early, wait, asker)?;
                let is_repeat = match envelope.sequence {
                    Some(_) => seen.is_repeat(),
                    None => receipts.note_take(cx, asker),
                };
                takers.take(cx, works, ask, is_repeat)
            }
            Call::Start { keep: Some(false), early: Some(true), .. } => {
                Err(Refusal::bad("a `start` with `keep: false` cannot be `early`; leave that out"))
            }
            Call::Start { keep: Some(false), .. } => {
                self.start(&parsed()?.for_consumer_retries()?, false, asker)
            }
            Call::Start { .. } if !parsed()?.can_be_published() => Err(Refusal::bad(
                "a job without a ticket must name its `queue`, so that it can be published again",
            )),
            Call::Start { early, .. } => self.start(parsed()?, early == Some(true), asker),

            Call::Queued { token, .. } => Ok(works.queued(cx, parsed()?.key, token, asker)),
            Call::Done { key: Some(_), token: None, .. } => {
                Err(Refusal::bad("`done` by `key` needs the `token`; without one, send the `job`"))
            }
            Call::Done { token, result, result_dropped, .. } => {
                let result = JobResult::new(result, result_dropped == Some(true));
                works.done(cx, key()?, parsed().ok(), token, result, asker)
            }
            Call::Release { token, .. } => Ok(works.release(cx, key()?, token)),
            Call::Throttled { token, pause: Some(reason), kind_only, .. } => {
                Ok(works.pause_lane(cx, key()?, token, &reason, kind_only == Some(true)))
            }
            Call::Throttled { kind_only: Some(true), .. } => {
                Err(Refusal::bad("`kind_only` narrows a `pause`; give that too, or leave it out"))
            }
            Call::Throttled { token, retry_after, .. } => {
                Ok(works.throttled(cx, key()?, token, retry_after.as_ref()))
            }
            Call::Fail { token, error, permanent, default_attempts, .. } => {
                let is_permanent = permanent == Some(true);
                Ok(works.fail(
                    cx,
                    key()?,
                    token,
                    &Failure { error, is_permanent, default_attempts },
                ))
            }
            Call::Cancel { .. } => Ok(works.cancel(cx, parsed()?.key)),
            Call::Forget { .. } => Ok(works.forget(cx, parsed()?.key)),
            Call::Replay { .. } => works.replay(cx, parsed()?.key),
            Call::Declare { worker } => {
                check_worker(&worker)?;
                let queue = Some(cx.settings.namespace.work_queue(&worker));
                Ok(Answer { queue, ..Answer::default() })
            }

            Call::Hello { worker, process, concurrency } => {
                processes.hello(cx, asker, &worker, process, concurrency)?;
                works.scheduler_mut().note_hello(&cx.settings.namespace.work_queue(&worker).into());
                Ok(Answer::default())
            }

            Call::Limit { lane, advisory, change } => works.change_limits(cx, |limiter, cx| {
                limiter.limit(cx, &lane, *change, advisory == Some(true))
            }),
            Call::Pause { lane, worker, r#for } => {
                let until = r#for.map_or(Time::NEVER, |span| cx.now + span);
                match (lane, worker) {
                    (Some(lane), None) => self.pause_lane(&lane, until),
                    (None, Some(kind)) => {
                        works.change_limits(cx, |limiter, cx| limiter.pause_kind(cx, &kind, until))
                    }
                    _ => Err(Refusal::bad("`pause` takes one of `lane` and `worker`")),
                }
            }
            Call::Resume { lane, worker } => match (lane, worker) {
                (Some(lane), None) => self.resume_lane(&lane),
                (None, Some(kind)) => {
                    works.change_limits(cx, |limiter, cx| limiter.resume_kind(cx, &kind))
                }
                _ => Err(Refusal::bad("`resume` takes one of `lane` and `worker`")),
            },
            Call::CancelLane { lane } => works.scheduler_mut().cancel_lane(cx, &lane),

            Call::Chain { id, jobs, then } => {
                let plan = self.plan(&id, jobs, then)?;
                self.flows.chain(&mut self.cx, &mut self.works, plan)
            }
            Call::Group { id, jobs, then, open, auto_close } => {
                let plan = self.plan(&id, jobs, then)?;
                self.flows.group(
                    &mut self.cx,
                    &mut self.works,
                    plan,
                    open == Some(true),
                    auto_close,
                )
            }
            Call::Flow { id } => flows.describe(cx, &id),
            Call::CancelFlow { id } => flows.cancel(cx, works, &id),
            Call::ForgetFlow { id } => flows.forget(cx, &id),

            Call::Schedule { name, cron, every, zone, job } => {
                let when = calendar::when(cron, every, zone)?;
                schedules.add(cx, &name, when, &ParsedJob::parse(job)?)
            }
            Call::Unschedule { name } => schedules.remove(cx, &name),

            Call::AddGate { name, to, to_queue, key, fresh_for, lane } => {
                gates.add(cx, &Definition { name, to, to_queue, key, fresh_for, lane })
            }
            Call::RemoveGate { name } => Ok(gates.remove(cx, &name)),

            Call::Inspect { .. } => Ok(queries::inspect(cx, works, parsed()?.key)),
            Call::Ping {} => Ok(queries::ping(cx)),
            Call::Stats {} => Ok(Answer { states: Some(works.states()), ..Answer::default() }),
            Call::Status {} => {
                Ok(Answer { overview: Some(Json::of(&self.overview())), ..Answer::default() })
            }
            Call::Members { id, after, count } => queries::members(cx, flows, &id, after, count),
            Call::ListLanes { after, count, filter } => {
                queries::lanes(cx, works, after, count, &filter)
            }
            Call::ListWorkers { after, count } => Ok(self.listings.ask(
                cx,
                works,
                processes,
                takers,
                asker,
                &after.unwrap_or_default(),
                count,
            )),
            Call::ListJobs { after, count, only_count, filter } => {
                queries::jobs(cx, works, Paging { after, count, only_count }, &filter)
            }
            Call::ListCallers { after, count } => {
                Ok(queries::callers(works, processes, after, count))
            }
            Call::ListDead { after, count, only_count, filter } => {
                queries::dead(cx, works, Paging { after, count, only_count }, &filter)
            }
            Call::ListFlows { after, count } => Ok(queries::flows(cx, flows, after, count)),
            Call::ListSchedules { after, count } => Ok(queries::schedules(cx, after, count)),
            Call::Transfer { step } => self.transfer(&step),
        }
    }

    fn start(
        &mut self,
        parsed: &ParsedJob,
        is_early: bool,
        asker: &Asker,
    ) -> Result<Answer, Refusal> {
        let Rules { cx, works, waiters, .. } = self;
        check_caller(cx, asker)?;
        parsed.check(cx, true)?;
        if is_early {
            return works.start_early(cx, parsed, asker);
        }
        let answer = works.start(cx, parsed, asker, Timing::Ready)?;
        waiters.keep_if_waiting(
            cx,
            works,
            answer,
            WaitingCall { op: WaitingOp::Start, parsed, wait: None, asker },
        )
    }

    /// A kind's name is easily given for a lane's, and would stop nothing.
    fn pause_lane(&mut self, lane: &str, until: Time) -> Result<Answer, Refusal> {
        let Rules { cx, works, .. } = self;
        let is_kind = kinds::is_known(works, &self.processes, lane);
        let message = (is_kind && !works.scheduler().has_jobs(lane)).then(|| {
            format!("no job is in the lane `{lane}`; to pause the kind of that name, give it as `worker`")
        });
        let paused =
            works.change_limits(cx, |limiter, cx| limiter.pause(cx, lane, until, "paused"))?;
        Ok(Answer { message, ..paused })
    }

    /// The answer names a pause that still holds the lane's jobs.
    fn resume_lane(&mut self, lane: &str) -> Result<Answer, Refusal> {
        let Rules { cx, works, .. } = self;
        let answer = works.change_limits(cx, |limiter, cx| limiter.resume(cx, lane))?;
        let for_kind = works.scheduler().paused_kind_in(cx, lane).map(|kind| {
            format!("the pause of the kind `{kind}` still holds its jobs; resume that too")
        });
        Ok(Answer { message: answer.message.or(for_kind), ..answer })
    }

    /// A flow must not join a work that a `cancel_lane` has yet to reach, so those end first.
    fn plan<'a>(
        &mut self,
        id: &'a str,
        jobs: Vec<Json>,
        then: Option<Json>,
    ) -> Result<Plan<'a>, Refusal> {
        let plan = Plan::new(&self.cx, id, jobs, then)?;
        plan.jobs().iter().for_each(|parsed| drop(self.works.get_for(&mut self.cx, parsed)));
        self.pass_on_updates();
        Ok(plan)
    }

    pub fn overview(&self) -> Overview {
        let Rules { cx, works, flows, gates, processes, standbys, .. } = self;
        queries::overview(cx, works, flows, gates, processes, standbys)
    }
}
