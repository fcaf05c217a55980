//! A producer or a worker. Its calls, resends and claims are kept by the real client's tracker.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    iter,
    sync::Arc,
    time::Instant,
};

use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{
    Planted, World,
    broker::Mail,
    facts::Arrival,
    pipe::Pipe,
    workload::{KIND, OWN_QUEUE, TOKENS},
};
use crate::{
    client::tracker::{ClaimGuard, RESEND_AFTER, Reply, ReplySender, Route, Timeout, Tracker},
    coordinator::{rules::Envelope, store::Name},
    protocol::{Body, ErrorCode, Json, Span, Status, Time},
};

pub(super) const PREFETCH: usize = 3;
/// How many of a caller's last messages can arrive once more.
const ECHOED: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Producer,
    /// It does not number its messages.
    PlainProducer,
    /// It consumes every queue, and says `start`.
    Consumer,
    /// The same, for the producers' own queue alone.
    OwnConsumer,
    Taker,
}

/// With the routing key of its fast inbox, if it has one.
type Message = (Option<Arc<str>>, Mail);

pub(super) struct Caller {
    pub name: Name,
    role: Role,
    tracker: Tracker,
    replies: (ReplySender, UnboundedReceiver<Vec<Reply>>),
    /// The calls that have no final answer, by number.
    pending: BTreeMap<usize, Pending>,
    calls: usize,
    outbox: Pipe<Message>,
    /// What its resends and later calls may overtake.
    delayed: Pipe<Message>,
    last_sent: VecDeque<Message>,
    sent_ids: BTreeSet<u64>,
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
    pub fn new(role: Role, world: &mut World) -> Caller {
        let (tracker, replies) = (Tracker::new(world.broker.new_id().into()), unbounded_channel());
        let (pending, calls, outbox, delayed, last_sent, sent_ids) = Default::default();
        let name = connect(role, world);
        Caller {
            name,
            role,
            tracker,
            replies,
            pending,
            calls,
            outbox,
            delayed,
            last_sent,
            sent_ids,
        }
    }

    /// Some of its last calls still arrive. It comes back as a new caller.
    pub fn crash(&mut self, world: &mut World) {
        while let Some((fast, mail)) = self.outbox.pop(Time::NEVER).filter(|_| !world.one_in(3)) {
            world.broker.post(fast.as_deref(), mail);
        }
        self.disconnect(world);
        *self = Caller::new(self.role, world);
    }

    /// It loses its claims, and resends its open calls. Their first copies may arrive later.
    pub fn reconnect(&mut self, world: &mut World) {
        while let Some(message) = self.outbox.pop(Time::NEVER).filter(|_| !world.one_in(3)) {
            self.delayed.push(world.within(500), message);
        }
        self.disconnect(world);
        (self.name, self.outbox) = (connect(self.role, world), Pipe::default());
        self.pending.values_mut().for_each(|pending| pending.copy = None);
        self.tracker.disconnected();
        world.oracle.facts.reconnects += 1;
    }

    pub fn echo(&mut self, world: &mut World) {
        for message in self.last_sent.drain(..).filter(|_| self.role != Role::PlainProducer) {
            self.delayed.push(world.within(500), message);
        }
    }

    fn disconnect(&self, world: &mut World) {
        world.broker.disconnect(&self.name);
        world.oracle.facts.dead_callers.insert(self.name.clone());
    }

    /// A taker always has a `take` open.
    pub fn is_idle(&self) -> bool {
        let is_sending = !self.outbox.is_empty() || !self.delayed.is_empty();
        let is_waiting = !self.tracker.is_idle() && self.role != Role::Taker;
        !is_sending && !is_waiting && self.pending.values().all(|it| it.call["op"] == "take")
    }

    pub fn open_calls(&self) -> Option<Vec<String>> {
        (!self.is_idle()).then(|| self.pending.values().map(|it| it.call.to_string()).collect())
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
        match self.role {
            Role::Producer | Role::PlainProducer => {}
            Role::Consumer | Role::OwnConsumer => self.take_deliveries(world),
            Role::Taker => self.ask_for_jobs(world),
        }
        self.send_what_is_due(now, world);
        while world.broker.alarm_until <= world.now
            && let Some((fast, mail)) =
                self.outbox.pop(world.now).or_else(|| self.delayed.pop(world.now))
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
        let held = world.broker.copies.iter().filter(|it| it.holder.as_ref() == Some(&self.name));
        let (room, role) = (PREFETCH - held.count(), self.role);
        let consumes = |queue: &str| role == Role::Consumer || queue == OWN_QUEUE;
        for copy in world.broker.deliver(&self.name, room, consumes, world.now) {
            let (job, early) = (copy.job.decode::<Value>().unwrap(), world.rng.u8(..3) == 0);
            let call = json!({"op": "start", "job": job, "early": early});
            self.plan(Pending { call, due: Some(world.now), copy: Some(copy.id), guard: None });
        }
    }

    fn ask_for_jobs(&mut self, world: &mut World) {
        let is_asking = self.pending.values().any(|it| it.call["op"] == "take");
        let free = PREFETCH.saturating_sub(self.pending.len());
        if !is_asking && free > 0 {
            let (early, wait) = (world.rng.usize(..2), world.rng.choice([0, 1, 30]));
            let call = json!({"op": "take", "worker": KIND, "count": free + early, "early": early, "wait": wait});
            self.call(world.now, call);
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
            calls(&body).iter().for_each(|call| world.oracle.facts.note_call(call, world.now));
            let is_numbered = self.role != Role::PlainProducer;
            if !self.sent_ids.insert(id) && !is_numbered {
                world.oracle.facts.note_unnumbered_repeat(&body);
            }
            let sequence =
                message.sequence.filter(|_| is_numbered && !Planted::DropSequence.is_in());
            let envelope = Envelope {
                reply_to: Some(self.name.clone()),
                correlation_id: Some(id.to_string().into()),
                is_admin: message.route == Route::Admin,
                sequence: sequence.map(|it| it.to_string()),
                ..Envelope::default()
            };
            let message = (message.fast, Mail::Calls(envelope, body));
            self.last_sent.truncate(ECHOED - 1);
            self.last_sent.push_front(message.clone());
            self.outbox.push(world.soon(), message);
        }
    }

    fn on_reply(&mut self, Reply { number, answer, guard, runs }: Reply, world: &mut World) {
        let (mut pending, answer) = (self.pending.remove(&number).unwrap(), answer.unwrap());
        pending.guard.take().into_iter().for_each(ClaimGuard::settle);
        let job = pending.call["job"].clone();
        world.oracle.facts.refused_as_full += usize::from(answer.code == Some(ErrorCode::Full));
        for (run, guard) in runs {
            self.run(run.job.decode().unwrap(), guard, None, world);
        }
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
            None if answer.code == Some(ErrorCode::NotBound) => {
                world.broker.bound.insert(self.name.clone());
            }
            None if answer.status == Status::Duplicate => {
                job["payload"]
                    .as_u64()
                    .into_iter()
                    .for_each(|call| world.oracle.check_refusal(call));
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
        if job["quotas"][TOKENS].is_number() && call["op"] != "release" && world.rng.bool() {
            call["spent"] = json!({TOKENS: world.rng.u8(..6)});
            if call["op"] == "throttled" {
                call["quota"] = TOKENS.into();
            }
        }
        let ends = match job["run_for"].is_number().then(|| world.rng.u32(..3)) {
            _ if world.profile.has_deadlines => world.within(900),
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

fn connect(role: Role, world: &mut World) -> Name {
    let name = Name::from(format!("warrener.reply.{}", world.broker.new_id()));
    world.broker.reply_queues.insert(name.clone(), Pipe::default());
    world.broker.bound.extend((role == Role::Taker).then(|| name.clone()));
    name
}

pub(super) fn calls(body: &[u8]) -> Vec<Value> {
    serde_json::from_slice(body).unwrap_or_else(|_| vec![serde_json::from_slice(body).unwrap()])
}
