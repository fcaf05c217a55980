//! Which part of the rules takes which call.

use super::{
    Rules,
    callers::check_caller,
    drain_state::check_unsealed,
    flows::Plan,
    io::Envelope,
    limits::{EVERY_LANE, QuotaChange, is_prefix},
    parsed_job::ParsedJob,
    queries::{self, Paging, kinds},
    receipts::Seen,
    schedules::calendar,
    takers,
    waiters::WaitingCall,
    works::{Failure, Timing},
};
use crate::{
    coordinator::store::{Asker, JobResult, WaitingOp},
    protocol::{
        Answer, Call, FlowState, Json, Refusal, Time, check_worker, gate::Definition,
        listing::Overview,
    },
};

impl Rules {
    /// Applies one call. `waiting` means that its answer is sent later.
    pub(super) fn on_call(
        &mut self,
        mut call: Call,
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
        if let Call::Throttled { kind_only: Some(true), pause: None, .. } = call {
            return Err(Refusal::bad(
                "`kind_only` narrows a `pause`; give that too, or leave it out",
            ));
        }
        let note = match call.take_spent() {
            Some((token, spent)) => self.works.settle(&mut self.cx, key()?, token, spent),
            None => None,
        };
        let noted = |answer: Answer| Answer { message: answer.message.or(note), ..answer };
        let waiting = |op, wait| parsed().map(|parsed| WaitingCall { op, parsed, wait, asker });
        let Rules {
            cx, works, waiters, takers, receipts, flows, schedules, gates, processes, ..
        } = self;
        match call {
            Call::Submit { wait, .. } => {
                parsed()?.check_new(cx)?;
                let answer = works.submit(cx, parsed()?)?;
                waiters.keep_if_waiting(cx, works, answer, waiting(WaitingOp::Submit, wait)?)
            }
            Call::Request { wait, .. } => {
                parsed().and(check_caller(cx, asker))?;
                let answer = works.request(cx, parsed()?, asker)?;
                waiters.keep_if_waiting(cx, works, answer, waiting(WaitingOp::Request, wait)?)
            }
            Call::Result { wait, .. } => {
                let answer = works.result(cx, parsed()?.key);
                waiters.keep_if_waiting(cx, works, answer, waiting(WaitingOp::Result, wait)?)
            }
            Call::SubmitUrls { shared, urls } => self.submit_urls(&shared, &urls, seen),
            Call::DoneUrls { shared, urls } => self.done_urls(&shared, &urls, asker, seen),
            Call::SubmitOutbox { outbox, batch, after, jobs } => {
                self.submit_outbox(&outbox, batch, after, jobs)
            }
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
                works.done(cx, key()?, parsed().ok(), token, result, asker).map(noted)
            }
            Call::Release { token, .. } => Ok(noted(works.release(cx, key()?, token))),
            Call::Throttled { token, pause: Some(reason), kind_only, .. } => Ok(noted(
                works.throttled_with_pause(cx, key()?, token, &reason, kind_only == Some(true)),
            )),
            Call::Throttled { token, retry_after, quota, .. } => Ok(noted(works.throttled(
                cx,
                key()?,
                token,
                retry_after.as_ref(),
                quota.as_deref(),
            ))),
            Call::Fail { token, error, permanent, default_attempts, .. } => {
                let is_permanent = permanent == Some(true);
                let failure = Failure { error, is_permanent, default_attempts };
                Ok(noted(works.fail(cx, key()?, token, &failure)))
            }
            Call::Checkpoint { key, token, state, progress } => {
                works.checkpoint(cx, key, token, state, progress)
            }
            Call::Cancel { job } => Ok(works.cancel(cx, parsed()?.key, Some(&job))),
            Call::Forget { job } => Ok(works.forget(cx, parsed()?.key, Some(&job))),
            Call::RunNow { job, lane, schedule } => match (job, lane, schedule) {
                (Some(_), None, None) => Ok(works.run_now(cx, parsed()?.key)),
                (None, Some(lane), None) => works.run_lane_now(cx, &lane),
                (None, None, Some(name)) => schedules.run_now(cx, works, &name),
                _ => Err(Refusal::bad("`run_now` takes one of `job`, `lane` and `schedule`")),
            },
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

            Call::Limit { lane, worker, advisory, change } => {
                works.change_limits(cx, |limiter, cx| {
                    match (lane, worker, advisory == Some(true)) {
                        (Some(lane), None, is_advisory) => {
                            limiter.limit(cx, &lane, *change, is_advisory)
                        }
                        (None, Some(kind), false) => limiter.limit_kind(cx, &kind, *change),
                        (None, Some(_), true) => {
                            Err(Refusal::bad("only a lane's limit can be `advisory`"))
                        }
                        _ => Err(Refusal::bad("`limit` takes one of `lane` and `worker`")),
                    }
                })
            }
            Call::Quota { name, allow, per, concurrency } => {
                let change = QuotaChange { allow, per, concurrency };
                works.change_limits(cx, |limiter, cx| limiter.set_quota(cx, &name, change))
            }
            Call::RemoveQuota { name } => {
                works.change_limits(cx, |limiter, cx| limiter.remove_quota(cx, &name))
            }
            Call::Pause { lane, worker, quota, r#for } => {
                let until = r#for.map_or(Time::NEVER, |span| cx.now + span);
                match (lane, worker, quota) {
                    (Some(lane), None, None) => self.pause_lane(&lane, until),
                    (None, Some(kind), None) => {
                        works.change_limits(cx, |limiter, cx| limiter.pause_kind(cx, &kind, until))
                    }
                    (None, None, Some(name)) => {
                        works.change_limits(cx, |limiter, cx| limiter.pause_quota(cx, &name, until))
                    }
                    _ => Err(Refusal::bad("`pause` takes one of `lane`, `worker` and `quota`")),
                }
            }
            Call::Resume { lane, worker, quota } => match (lane, worker, quota) {
                (Some(lane), None, None) => self.resume_lane(&lane),
                (None, Some(kind), None) => {
                    works.change_limits(cx, |limiter, cx| limiter.resume_kind(cx, &kind))
                }
                (None, None, Some(name)) => {
                    works.change_limits(cx, |limiter, cx| limiter.resume_quota(cx, &name))
                }
                _ => Err(Refusal::bad("`resume` takes one of `lane`, `worker` and `quota`")),
            },
            Call::CancelLane { lane } => works.scheduler_mut().cancel_lane(cx, &lane),

            Call::Chain { id, jobs, then } => {
                let plan = self.plan(&id, jobs, then)?;
                self.flows.chain(&mut self.cx, &mut self.works, plan)
            }
            Call::Group { id, jobs, then, open, auto_close } => {
                let (plan, is_open) = (self.plan(&id, jobs, then)?, open == Some(true));
                self.flows.group(&mut self.cx, &mut self.works, plan, is_open, auto_close)
            }
            Call::Rerun { id, jobs } => {
                check_unsealed(cx)?;
                // A job from the history has grown as a delivered one has, and its quotas may have gone.
                let plan = Plan::new(&id, jobs, None, |parsed| parsed.check(cx, true))?;
                flows.rerun(cx, works, plan)
            }
            Call::Flow { id, wait } => match flows.describe(cx, &id)? {
                answer if wait.is_none() || answer.flow_state() != Some(FlowState::Running) => {
                    Ok(answer)
                }
                _ => waiters.wait_for_flow(cx, works, &id, wait, asker),
            },
            Call::RetryFlow { id } => flows.retry(cx, works, &id),
            Call::CancelFlow { id } => flows.cancel(cx, works, &id),
            Call::ForgetFlow { id } => flows.forget(cx, &id),

            Call::Schedule { name, cron, every, zone, job } => {
                let (when, parsed) = (calendar::when(cron, every, zone)?, ParsedJob::parse(job)?);
                parsed.check_new(cx)?;
                schedules.add(cx, &name, when, &parsed)
            }
            Call::Unschedule { name } => schedules.remove(cx, &name),

            Call::AddGate { name, to, to_queue, key, fresh_for, lane } => {
                gates.add(cx, &Definition { name, to, to_queue, key, fresh_for, lane })
            }
            Call::RemoveGate { name } => Ok(gates.remove(cx, &name)),

            Call::Inspect { .. } => Ok(queries::inspect(cx, works, parsed()?)),
            Call::ShowJob { key } => Ok(queries::show_job(cx, works, key)),
            Call::Ping {} => Ok(queries::ping(cx)),
            Call::Stats {} => Ok(Answer { states: Some(works.states()), ..Answer::default() }),
            Call::Status {} => {
                Ok(Answer { overview: Some(Json::of(&self.overview())), ..Answer::default() })
            }
            Call::Members { id, after, count } => queries::members(cx, flows, &id, after, count),
            Call::ListLanes { after, count, filter } => {
                queries::lanes(cx, works, after, count, &filter)
            }
            Call::ListWorkers { after, count, filter } => {
                let kinds = kinds::choose(cx, works, processes, after, count, &filter);
                Ok(self.listings.ask(cx, works, processes, takers, asker, kinds))
            }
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
            Call::ListQuotas { after, count } => Ok(queries::quotas(cx, works, after, count)),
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
        let call = WaitingCall { op: WaitingOp::Start, parsed, wait: None, asker };
        waiters.keep_if_waiting(cx, works, answer, call)
    }

    /// Pauses a lane, and warns if the name is a kind's, since that would stop nothing.
    fn pause_lane(&mut self, lane: &str, until: Time) -> Result<Answer, Refusal> {
        let Rules { cx, works, .. } = self;
        let is_empty = !works.scheduler().has_jobs(lane);
        if is_empty && is_prefix(lane) && lane != EVERY_LANE {
            return Err(Refusal::bad(
                "only `limit` takes a prefix; pause each lane, or their kind",
            ));
        }
        let message = (is_empty && kinds::is_known(works, &self.processes, lane)).then(|| {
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
        let plan = Plan::new(id, jobs, then, |parsed| parsed.check_new(&self.cx))?;
        plan.jobs()
            .iter()
            .for_each(|parsed| drop(self.works.get_after_cancels(&mut self.cx, parsed)));
        self.pass_on_updates();
        Ok(plan)
    }

    pub fn overview(&self) -> Overview {
        let Rules { cx, works, flows, gates, processes, standbys, .. } = self;
        queries::overview(cx, works, flows, gates, processes, standbys)
    }
}
