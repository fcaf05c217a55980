//! From a message to its answers: batches, and which rule takes which call.

use super::{Effect, Envelope, Reply, Rules, Said, jobs::Given};
use crate::{
    protocol::{Answer, Body, Call, Json, Refusal, Status, check_worker, limits},
    rows::{Asker, Name, Wish},
};

/// A call's answer, or `None` if it waits.
pub(super) type Outcome = Result<Option<Answer>, Refusal>;

/// Of an answer with a key and a state.
const USUAL_ANSWER_BYTES: usize = 160;
/// The longest `waiting`, less its `call_id`.
const WAITING_BYTES: usize = r#"{"status":"waiting","call_id":""},"#.len();

impl Rules {
    pub(super) fn on_calls(&mut self, envelope: &Envelope, body: Option<&[u8]>) {
        let mut asker = Asker {
            reply_to: envelope.reply_to.clone(),
            correlation_id: envelope.correlation_id.clone(),
            ..Asker::default()
        };
        let body = match body.ok_or_else(Body::too_large).and_then(Body::parse) {
            Ok(body) => body,
            Err(refusal) => return self.answer(&asker, refusal.into()),
        };
        let is_batch = body.is_batch;
        // The array goes out before any lone answer that its own calls cause.
        let place = self.output.effects.len();
        let mut batch = Batch::new(body.call_id_bytes());
        let (mut lone, mut declares) = (None, Vec::new());
        for ((call_id, call), index) in body.calls().zip(0..) {
            if let Ok(Call::Declare { worker }) = &call {
                declares.extend(check_worker(worker).is_ok().then(|| worker.clone()));
            }
            asker.call_id = call_id.as_deref().map(Name::from);
            asker.index = is_batch.then_some(index);
            let job = call.as_ref().ok().and_then(Call::job).cloned();
            let outcome = call.and_then(|call| self.on_call(call, &asker, envelope.is_admin));
            let answer = outcome.unwrap_or_else(|refusal| {
                let key = job.and_then(|job| Given::parse(job).ok()).map(|given| given.key);
                Some(Answer { key, ..refusal.into() })
            });
            self.settle();
            self.totals.calls += 1;
            answer.iter().for_each(|answer| self.tally(answer));
            if !is_batch {
                lone = answer.map(|answer| Said::Answer(Box::new(Answer { call_id, ..answer })));
            } else if let Some(overflow) = batch.push(answer, call_id) {
                self.send(&asker, overflow);
            }
        }
        let said = if is_batch { Some(batch.finish()) } else { lone };
        // A queue is declared even for a caller that wants no answer.
        let to = asker.reply_to.or_else(|| (!declares.is_empty()).then(Name::default));
        if let (Some(said), Some(to)) = (said, to) {
            self.output_bytes += said.own_bytes() as u64;
            let reply = Reply { to, correlation_id: asker.correlation_id, said, declares };
            self.output.effects.insert(place, Effect::Reply(reply));
        }
    }

    fn on_call(&mut self, call: Call, asker: &Asker, is_admin: bool) -> Outcome {
        if call.is_admin() && !is_admin {
            let (op, exchange) = (call.op(), self.settings.namespace.admin());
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
        if let Some(answer) = self.turn_back(&call)? {
            return Ok(Some(answer));
        }
        let given = |job: Json| Given::parse(job);
        let answer = match call {
            Call::Request { job, wait } => {
                return self.wish(Wish::Request, given(job)?, wait, asker);
            }
            Call::Submit { job, wait } => return self.wish(Wish::Submit, given(job)?, wait, asker),
            Call::Result { job, wait } => return self.wish(Wish::Result, given(job)?, wait, asker),
            Call::Start { job } => return self.wish(Wish::Start, given(job)?, None, asker),
            Call::Queued { job, token } => self.queued(given(job)?.key, token, asker),
            Call::Done { job, token, result } => self.done(&given(job)?, token, result, asker)?,
            Call::Release { job, token } => self.release(given(job)?.key, token),
            Call::Declare { worker } => self.declare(&worker)?,
            Call::Throttled { job, token, retry_after } => {
                self.throttled(given(job)?.key, token, retry_after.as_ref())
            }
            Call::Fail { job, token, error, permanent } => {
                self.fail(given(job)?.key, token, &error, permanent == Some(true))
            }
            Call::Cancel { job } => self.cancel(given(job)?.key),
            Call::Forget { job } => self.forget(given(job)?.key),
            Call::Replay { job } => self.replay(given(job)?.key)?,
            Call::Limit { lane, rate, concurrency } => self.limit(&lane, rate, concurrency)?,
            Call::Pause { lane, r#for } => self.pause(&lane, r#for)?,
            Call::Resume { lane } => self.resume(&lane)?,
            Call::Inspect { job } => self.inspect(given(job)?.key),
            Call::Ping {} => self.ping(),
            Call::Stats {} => self.stats(),
            Call::Chain { id, jobs, then } => self.chain(&id, jobs, then)?,
            Call::Group { id, jobs, then, open, auto_close } => {
                self.group(&id, jobs, then, open == Some(true), auto_close)?
            }
            Call::Flow { id } => self.flow(&id)?,
            Call::Members { id, after, count } => self.list_members(&id, after, count)?,
            Call::CancelFlow { id } => self.cancel_flow(&id)?,
            Call::ForgetFlow { id } => self.forget_flow(&id)?,
            Call::Schedule { name, cron, every, zone, job } => {
                self.schedule(&name, super::calendar::when(cron, every, zone)?, given(job)?)?
            }
            Call::Unschedule { name } => self.unschedule(&name)?,
            Call::Status {} => self.status(),
            Call::ListLanes { after, count } => self.list_lanes(after, count),
            Call::ListCallers { after, count } => self.list_callers(after, count),
            Call::ListDead { after, count } => self.list_dead(after, count)?,
            Call::ListFlows { after, count } => self.list_flows(after, count),
            Call::ListSchedules { after, count } => self.list_schedules(after, count),
            Call::Transfer { step } => self.transfer(&step)?,
        };
        Ok(Some(answer))
    }

    /// Sends a final answer on its own.
    pub(super) fn answer(&mut self, asker: &Asker, answer: Answer) {
        self.tally(&answer);
        self.send(asker, answer);
    }

    fn send(&mut self, asker: &Asker, answer: Answer) {
        let Some(to) = asker.reply_to.clone() else {
            return;
        };
        let call_id = asker.call_id.as_deref().map(str::to_owned);
        let said = Said::Answer(Box::new(Answer { call_id, index: asker.index, ..answer }));
        let correlation_id = asker.correlation_id.clone();
        self.output.effects.push(Effect::Reply(Reply {
            to,
            correlation_id,
            said,
            declares: Vec::new(),
        }));
    }

    fn tally(&mut self, answer: &Answer) {
        match answer.status {
            Status::Error => self.totals.errors += 1,
            Status::Duplicate => self.totals.duplicates += 1,
            _ => {}
        }
    }
}

/// An array of answers that stays within the limit of a message.
struct Batch {
    bytes: Vec<u8>,
    /// Room kept for a `waiting` in place of each answer still to come.
    reserved: usize,
    call_id_bytes: std::vec::IntoIter<usize>,
}

impl Batch {
    fn new(call_id_bytes: Vec<usize>) -> Batch {
        let mut bytes = Vec::with_capacity(call_id_bytes.len() * USUAL_ANSWER_BYTES);
        bytes.push(b'[');
        let reserved = call_id_bytes.iter().map(|id| WAITING_BYTES + id).sum();
        Batch { bytes, reserved, call_id_bytes: call_id_bytes.into_iter() }
    }

    /// Gives the answer back if it does not fit.
    fn push(&mut self, mut answer: Option<Answer>, call_id: Option<String>) -> Option<Answer> {
        self.reserved -= WAITING_BYTES + self.call_id_bytes.next().unwrap_or(0);
        let before = self.bytes.len();
        let room = limits::BODY_BYTES.saturating_sub(self.reserved);
        if let Some(answer) = &mut answer
            && before + answer.result.as_ref().map_or(0, Json::len) < room
        {
            answer.call_id.clone_from(&call_id);
            self.write(answer);
            if self.bytes.len() <= room {
                return None;
            }
            self.bytes.truncate(before);
        }
        self.write(&Answer { call_id, ..Answer::new(Status::Waiting) });
        answer
    }

    fn write(&mut self, answer: &Answer) {
        // Writing to a vector cannot fail.
        let _ = serde_json::to_writer(&mut self.bytes, answer);
        self.bytes.push(b',');
    }

    fn finish(mut self) -> Said {
        self.bytes.pop_if(|last| *last == b',');
        self.bytes.push(b']');
        Said::Batch(self.bytes)
    }
}
