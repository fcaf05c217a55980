//! A producer or a worker. Its calls, resends and claims are kept by the real client's tracker.

use std::{collections::BTreeMap, iter, sync::Arc, time::Instant};

use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{Planted, World, broker::Mail, facts::Arrival, pipe::Pipe, workload::OWN_QUEUE};
use crate::{
    client::tracker::{ClaimGuard, RESEND_AFTER, Reply, ReplySender, Timeout, Tracker},
    coordinator::{rules::Envelope, store::Name},
    protocol::{Body, ErrorCode, Json, Span, Status, Time},
};

pub(super) const PREFETCH: usize = 3;

pub(super) struct Caller {
    pub name: Name,
    is_worker: bool,
    tracker: Tracker,
    replies: (ReplySender, UnboundedReceiver<Vec<Reply>>),
    /// The calls that have no final answer, by number.
    pending: BTreeMap<usize, Pending>,
    calls: usize,
    /// Each with the routing key of its fast inbox, if it has one.
    outbox: Pipe<(Option<Arc<str>>, Mail)>,
}

#[derive(Default)]
struct Pending {
    call: Value,
    /// When it is made, until it has been.
    due: Option<Time>,
    /// The delivery to ack once this is answered.
    copy: Option<u64>,
    /// The claim that this reports on.
    guard: Option<ClaimGuard>,
}

impl Caller {
    pub fn new(is_worker: bool, world: &mut World) -> Caller {
        let name = Name::from(format!("warrener.reply.{}", world.broker.new_id()));
        world.broker.reply_queues.insert(name.clone(), Pipe::default());
        let (tracker, replies, pending) =
            (Tracker::new(world.broker.new_id().into()), unbounded_channel(), BTreeMap::new());
        Caller { name, is_worker, tracker, replies, pending, calls: 0, outbox: Pipe::default() }
    }

    /// Some of its last calls still arrive. It comes back as a new caller.
    pub fn crash(&mut self, world: &mut World) {
        while let Some((fast, mail)) = self.outbox.pop(Time::NEVER).filter(|_| !world.one_in(3)) {
            world.broker.post(fast.as_deref(), mail);
        }
        world.broker.disconnect(&self.name);
        world.oracle.facts.dead_callers.insert(self.name.clone());
        *self = Caller::new(self.is_worker, world);
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.outbox.is_empty() && self.tracker.is_idle()
    }

    pub fn call(&mut self, due: Time, call: Value) {
        self.plan(Pending { call, due: Some(due), ..Pending::default() });
    }

    fn plan(&mut self, pending: Pending) {
        self.calls += 1;
        self.pending.insert(self.calls, pending);
    }

    pub fn step(&mut self, world: &mut World) {
        let now = world.instant();
        while let Some((id, body)) =
            world.broker.reply_queues.get_mut(&self.name).and_then(|queue| queue.pop(world.now))
        {
            // It takes no notice of revocations, which is the worst that a worker can do.
            let Some(id) = id.map(|id| id.parse().unwrap()) else { continue };
            if self.tracker.is_open(id) || !Planted::KeepLateGrants.is_in() {
                self.tracker.answer(id, &body, now);
            }
        }
        while let Ok(replies) = self.replies.1.try_recv() {
            replies.into_iter().for_each(|reply| self.on_reply(reply, world));
        }
        if self.is_worker && world.broker.frozen_until <= world.now {
            self.take_deliveries(world);
        }
        self.send_what_is_due(now, world);
        while world.broker.alarm_until <= world.now
            && let Some((fast, mail)) = self.outbox.pop(world.now)
        {
            let fast_inbox = fast.as_deref().map(Name::from);
            let arrives =
                fast_inbox.as_ref().is_none_or(|it| world.broker.fast_inboxes.contains_key(it));
            if let (Mail::Calls(_, body), true) = (&mail, arrives) {
                let arrival = Arrival { at: world.now, fast_inbox };
                world.oracle.facts.note_arrival(&calls(body), arrival);
            }
            // A node that is down returns nothing.
            if !world.broker.post(fast.as_deref(), mail) && !world.one_in(4) {
                self.tracker.on_returned(&fast.unwrap());
            }
        }
    }

    fn take_deliveries(&mut self, world: &mut World) {
        let copies = &mut world.broker.copies;
        let in_hand = copies.iter().filter(|it| it.holder.as_ref() == Some(&self.name)).count();
        for copy in copies.iter_mut().filter(|it| it.holder.is_none()).take(PREFETCH - in_hand) {
            (copy.holder, copy.was_delivered) = (Some(self.name.clone()), true);
            let (job, early) = (copy.job.decode::<Value>().unwrap(), world.rng.u8(..3) == 0);
            let call = json!({"op": "start", "job": job, "early": early});
            self.plan(Pending { call, due: Some(world.now), copy: Some(copy.id), guard: None });
        }
    }

    fn send_what_is_due(&mut self, now: Instant, world: &mut World) {
        for (&number, pending) in &mut self.pending {
            if pending.due.take_if(|due| *due <= world.now).is_none() {
                continue;
            }
            if pending.call["op"] == "queued" {
                world.broker.enqueue(OWN_QUEUE.into(), Json::of(&pending.call["job"]), world.now);
            }
            let text = pending.call.to_string();
            let call = Body::parse(text.as_bytes()).unwrap().calls().next().unwrap().1.unwrap();
            self.tracker.post(iter::once(call), number, &self.replies.0, Timeout::Never, now);
        }
        self.tracker.resend(RESEND_AFTER, now);
        while let Some(message) = self.tracker.next_message(now) {
            let (id, body) = (message.id, self.tracker.send(&message, now).unwrap());
            calls(&body).iter().for_each(|call| world.oracle.facts.note_call(call));
            let (reply_to, correlation_id) = (Some(self.name.clone()), Some(id.to_string().into()));
            let sequence = message.sequence.map(|it| it.to_string());
            let envelope = Envelope { reply_to, correlation_id, sequence, ..Envelope::default() };
            self.outbox.push(world.soon(), (message.fast, Mail::Calls(envelope, body)));
        }
    }

    fn on_reply(&mut self, Reply { number, answer, guard, .. }: Reply, world: &mut World) {
        let (mut pending, answer) = (self.pending.remove(&number).unwrap(), answer.unwrap());
        pending.guard.take().into_iter().for_each(ClaimGuard::settle);
        let job = pending.call["job"].clone();
        match guard {
            Some(guard) if answer.status == Status::Run => {
                self.run(job, guard, pending.copy, world)
            }
            Some(guard) => {
                let op = if world.one_in(5) { "release" } else { "queued" };
                let delay = if world.one_in(10) { 3_000 } else { 100 };
                let call = json!({"op": op, "job": job, "token": guard.token});
                self.plan(Pending {
                    call,
                    due: Some(world.within(delay)),
                    copy: None,
                    guard: Some(guard),
                });
            }
            None if answer.status == Status::Later => {
                pending.call["early"] = false.into();
                self.plan(Pending { due: Some(world.within(50)), ..pending });
            }
            // The store may stay full for good, which keeps out only a copy whose work is absent.
            None if answer.code == Some(ErrorCode::Full)
                && pending.call["op"] == "start"
                && world.oracle.is_under_way(answer.key.unwrap()) =>
            {
                self.plan(Pending { due: Some(world.within(500)), ..pending });
            }
            None => pending.copy.into_iter().for_each(|copy| world.broker.ack(copy)),
        }
    }

    fn run(&mut self, job: Value, guard: ClaimGuard, copy: Option<u64>, world: &mut World) {
        let result = "x".repeat(if world.profile.has_small_store { 2_000 } else { 2 });
        let mut call = match world.rng.u32(..if world.profile.has_floods { 400 } else { 20 }) {
            0..3 => json!({"op": "fail", "error": "no"}),
            3 if !world.profile.has_floods => json!({"op": "throttled", "retry_after": 0.3}),
            4 => json!({"op": "release"}),
            _ => json!({"op": "done", "result": result}),
        };
        let ends = match job["run_for"].is_number().then(|| world.rng.u32(..3)) {
            Some(0) => world.within(8_000),
            // Its report races with its deadline.
            Some(1) => world.within(40) + Span(940),
            _ => world.within(200),
        };
        world.oracle.check_run(&job, world.now, ends, call["op"] == "done");
        let (field, work) = if world.rng.bool() { ("job", job) } else { ("key", json!(guard.key)) };
        (call[field], call["token"]) = (work, guard.token.into());
        let acks_early = world.one_in(4);
        copy.filter(|_| acks_early).into_iter().for_each(|copy| world.broker.ack(copy));
        self.plan(Pending { call, due: Some(ends), copy, guard: Some(guard) });
    }
}

fn calls(body: &[u8]) -> Vec<Value> {
    serde_json::from_slice(body).unwrap_or_else(|_| vec![serde_json::from_slice(body).unwrap()])
}
