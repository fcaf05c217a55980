//! The runtime's part, played around a real [`Replica`].

use std::collections::VecDeque;

use wildmatch::WildMatch;

use super::{
    Planted, World, broker::Mail, gate::GateLink, oracle::Oracle, pipe::Pipe,
    read_back::QueueReader, workload::OWN_QUEUE,
};
use crate::{
    coordinator::{
        journal::{Retention, Stamp, Tail},
        replica::{Action, InboxMessage, Replica, Role, StepDown},
        rules::{Depth, Effect, Envelope, Input, Publish, Reply, ReplyBody, Settings},
        store::{Asker, Name},
    },
    protocol::{Span, Time},
};

/// Tiny, so that transactions have several parts and sweeps are always under way.
const POLICY: Retention = Retention {
    part_bytes: 600,
    min_churn_bytes: 20_000,
    max_churn_bytes: 40_000,
    tail_seconds: 4,
    light_tail_bytes: 0,
    full_tail_bytes: 400_000,
    journal_bytes: 1 << 20,
};
const TIMEOUT: Span = Span::seconds(3);

pub(super) struct Coordinator {
    settings: Settings,
    replica: Replica,
    /// How far its clock is ahead, or behind.
    pub skew_millis: i64,
    pub frozen_until: Time,
    /// The index of the next message in the journal.
    cursor: Option<usize>,
    last_read: Time,
    next_tick: Time,
    pub appends: Pipe<Vec<u8>>,
    /// Transactions on their way to the synced tail, each with the queue of it that it goes to.
    pub syncs: Pipe<(usize, u64, Vec<Vec<u8>>)>,
    confirms: Pipe<u64>,
    /// A read of the tail that is under way, and where the stream ends.
    tail_read: Pipe<Stamp>,
    /// Its consumer of the inbox, and what that has been sent.
    consumer: Option<u64>,
    prefetched: VecDeque<(u64, Mail)>,
    /// Orders on their way to the broker, each with the consumer of that moment.
    outbox: Pipe<(Action, Option<u64>)>,
    pub reports: Pipe<Input<'static>>,
    queue_reader: QueueReader,
    gate: GateLink,
    /// An invariant has failed, and it has yet to step down.
    is_broken: bool,
    /// How many of its next publishes fail.
    pub failing_publishes: u32,
}

impl Coordinator {
    pub fn new(number: usize, world: &mut World) -> Coordinator {
        let settings = Settings {
            name: format!("coordinator {number}"),
            claim_for: Span::seconds(2),
            queued_for: world.profile.queued_for(),
            max_stored_bytes: world.profile.max_stored_bytes(),
            max_pause: Span::seconds(2),
            allowed_queues: vec![WildMatch::new(OWN_QUEUE)],
            allowed_exchanges: vec![WildMatch::new("out")],
            fairness: !world.profile.is_unfair,
            ..Settings::default()
        };
        Coordinator::start(Replica::new(settings.clone(), POLICY), settings, world)
    }

    fn start(mut replica: Replica, settings: Settings, world: &mut World) -> Coordinator {
        replica.restart(world.rng.u64(..));
        Coordinator {
            replica,
            settings,
            skew_millis: 0,
            frozen_until: Time(0),
            cursor: None,
            last_read: world.now,
            next_tick: world.now,
            appends: Pipe::default(),
            syncs: Pipe::default(),
            confirms: Pipe::default(),
            tail_read: Pipe::default(),
            consumer: None,
            prefetched: VecDeque::new(),
            outbox: Pipe::default(),
            reports: Pipe::default(),
            queue_reader: QueueReader::default(),
            gate: GateLink::default(),
            is_broken: false,
            failing_publishes: 0,
        }
    }

    pub fn is_leading(&self) -> bool {
        self.replica.role() == Role::Leader
    }

    /// The broker cancels its consumer of the inbox.
    pub fn depose(&self, world: &mut World) {
        self.consumer.into_iter().for_each(|consumer| world.broker.inbox.leave(consumer));
    }

    /// All that it had yet to say is lost, but what it has appended may still land.
    pub fn restart(&mut self, keeps_memory: bool, world: &mut World) {
        self.leave_inbox(world);
        self.queue_reader.stop(world);
        self.gate.close(world);
        world.broker.late_records.push(std::mem::take(&mut self.appends));
        let mut replica = Replica::new(self.settings.clone(), POLICY);
        if keeps_memory {
            std::mem::swap(&mut replica, &mut self.replica);
        }
        let fresh = Coordinator::start(replica, self.settings.clone(), world);
        *self = Coordinator { skew_millis: self.skew_millis, ..fresh };
    }

    pub fn step(&mut self, world: &mut World) {
        if world.broker.alarm_until <= world.now {
            while let Some(record) = self.appends.pop(world.now) {
                world.broker.append(record, world.now);
            }
            while let Some((queue, seq, messages)) = self.syncs.pop(world.now) {
                world.broker.synced.extend(messages.clone());
                world.broker.tail[queue].extend(messages);
                self.confirms.push(world.soon(), seq);
            }
            while let Some((action, consumer)) = self.outbox.pop(world.now) {
                self.carry_out(action, consumer, world);
            }
        } else {
            self.last_read = world.now;
        }
        let delivered = || world.broker.inbox.deliver(self.consumer?);
        self.prefetched.extend(std::iter::from_fn(delivered));
        for input in [self.queue_reader.read(world), self.gate.offer(world)].into_iter().flatten() {
            self.reports.push(world.soon(), input);
        }
        if self.frozen_until > world.now {
            return;
        }
        match self.work(world) {
            Err(StepDown::Damaged(damage)) => world.oracle.breach(format!("it stopped: {damage}")),
            Err(StepDown::Deposed | StepDown::LostRecords | StepDown::Broken) => {
                self.restart(true, world)
            }
            Ok(()) if !self.replica.awaits_journal() => self.last_read = world.now,
            Ok(()) if world.now > self.last_read + TIMEOUT => self.restart(true, world),
            Ok(()) => {}
        }
    }

    fn work(&mut self, world: &mut World) -> Result<(), StepDown> {
        let now = Time(world.now.0.saturating_add_signed(self.skew_millis));
        world.oracle.latest_clock = world.oracle.latest_clock.max(now);
        while let Some(seq) = self.confirms.pop(world.now) {
            self.replica.on_synced(seq);
        }
        if let Some(stream_end) = self.tail_read.pop(world.now) {
            let mut tail = Tail::new(stream_end);
            world.broker.tail.iter().flatten().try_for_each(|message| tail.add(message))?;
            self.replica.on_tail(tail);
        }
        // Either may be heard first: the calls that it was sent, or the takeover that deposed it.
        if world.rng.bool() {
            self.take_calls(now, world);
            self.read_journal(now, world)?;
        } else {
            self.read_journal(now, world)?;
            self.take_calls(now, world);
        }
        if self.is_broken {
            while let Some((action, consumer)) = self.outbox.pop(Time::NEVER) {
                self.carry_out(action, consumer, world);
            }
            world.oracle.facts.broken_leaders += 1;
            return Err(StepDown::Broken);
        }
        if self.next_tick <= world.now && world.broker.alarm_until <= world.now {
            self.next_tick = world.now + Span::seconds(1);
            self.replica.tick(now);
            if world.one_in(4) {
                self.check_indexes(&mut world.oracle);
                world.oracle.read(&world.broker);
                self.compare_if_at_rest(world);
            }
        }
        Ok(())
    }

    fn read_journal(&mut self, now: Time, world: &mut World) -> Result<(), StepDown> {
        for _ in 0..world.rng.usize(..40) {
            self.carry_out_actions(world);
            // The broker skips what it has trimmed, and says nothing.
            let Some(cursor) = self.cursor.map(|at| at.max(world.broker.retained_from)) else {
                break;
            };
            let Some((offset, bytes)) = world.broker.stream.get(cursor) else {
                break;
            };
            (self.cursor, self.last_read) = (Some(cursor + 1), world.now);
            self.replica.read(*offset, bytes, now)?;
        }
        self.carry_out_actions(world);
        Ok(())
    }

    fn take_calls(&mut self, now: Time, world: &mut World) {
        let is_cut = self.consumer.is_some_and(|consumer| !world.broker.inbox.has(consumer));
        if is_cut && self.prefetched.is_empty() {
            self.leave_inbox(world);
            self.replica.forget_deliveries();
        }
        if self.consumer.is_none() && self.replica.role() != Role::CatchingUp {
            let consumer = world.broker.new_id();
            world.broker.inbox.join(*self.consumer.insert(consumer));
            world.broker.fast_inboxes.insert(fast_inbox(consumer), VecDeque::new());
        }
        let routing_key = self.consumer.map(fast_inbox);
        if self.replica.rules().is_some_and(|rules| rules.fast_inbox() != routing_key.as_ref()) {
            self.replica.apply(Input::FastInbox(routing_key.clone()), now);
        }
        if !self.prefetched.is_empty() {
            self.replica.stand();
        }
        while self.replica.takes_messages()
            && let Some((tag, mail)) = self.next_mail(routing_key.as_ref(), world)
        {
            // Another leader may have applied it since, and the broker has not marked this copy.
            if let (Mail::Calls(Envelope { sequence: None, .. }, body), true) = (&mail, is_cut) {
                world.oracle.facts.note_unnumbered_repeat(body);
            }
            let message = match &mail {
                Mail::Calls(envelope, body) => InboxMessage::Calls(envelope.clone(), Some(body)),
                Mail::Control(note) => InboxMessage::Control(note.clone()),
            };
            self.replica.deliver(tag, message, now);
        }
        while let Some(report) = self.reports.pop(world.now) {
            self.replica.apply(report, now);
        }
        self.replica.end_transaction(now);
        self.carry_out_actions(world);
    }

    /// Either inbox may be read first, and the fast one may be slow.
    fn next_mail(
        &mut self,
        routing_key: Option<&Name>,
        world: &mut World,
    ) -> Option<(Option<u64>, Mail)> {
        let is_read = !world.one_in(4);
        let fast =
            routing_key.filter(|_| is_read).and_then(|it| world.broker.fast_inboxes.get_mut(it));
        match fast.and_then(VecDeque::pop_front) {
            Some(mail) => {
                world.oracle.facts.fast_messages += 1;
                Some((None, mail))
            }
            None => self.prefetched.pop_front().map(|(tag, mail)| (Some(tag), mail)),
        }
    }

    fn carry_out_actions(&mut self, world: &mut World) {
        for action in self.replica.take_actions() {
            match action {
                Action::Seek(start) => {
                    self.cursor = Some(world.broker.seek(start, world.rng.usize(1..4)))
                }
                Action::Append(record) => {
                    world.oracle.check_append(&record, self.replica.committed());
                    self.appends.push(world.soon(), record);
                }
                Action::Sync { queue, seq, messages } => {
                    self.syncs.push(world.soon(), (queue, seq, messages))
                }
                Action::ReadTail(stream_end) => self.tail_read.push(world.soon(), stream_end),
                // A purge takes several round trips, and a deposed leader stops before they end.
                Action::TrimTail(queue) => {
                    world.oracle.read(&world.broker);
                    if world.oracle.epoch() == self.replica.epoch() {
                        world.broker.tail[queue].clear();
                        self.replica.on_trimmed(true);
                    }
                }
                Action::LeaveInbox => {
                    self.tail_read = Pipe::default();
                    self.leave_inbox(world);
                }
                Action::WarnOfLostTransactions { .. } => world.oracle.facts.restorations += 1,
                Action::WarnOfForeign(_) => {}
                Action::Broken(what) if !Planted::BreakOnPoison.is_in() => {
                    world.oracle.breach(what)
                }
                Action::Broken(_) => self.is_broken = true,
                Action::Reject(_) | Action::Effect(Effect::Reject { .. }) if !self.is_broken => {
                    world.oracle.breach("a sound call was rejected".into());
                }
                action => {
                    if let Action::Effect(effect) = &action {
                        world.oracle.read(&world.broker);
                        world.oracle.check_effect(effect, self.replica.committed());
                    }
                    self.outbox.push(world.soon(), (action, self.consumer));
                }
            }
        }
    }

    fn carry_out(&mut self, action: Action, consumer: Option<u64>, world: &mut World) {
        let (soon, broker) = (world.soon(), &mut world.broker);
        match action {
            Action::Effect(Effect::Reply(Reply {
                to,
                exchange: Some(queue),
                correlation_id,
                body,
                ..
            })) if !broker.bound.contains(&to) => {
                let ReplyBody::Answer(answer) = body else { panic!("{body:?} has no runs") };
                let runs = Vec::from_iter(answer.runs.unwrap().iter().map(|it| (it.key, it.token)));
                world.oracle.facts.returned.extend(runs.iter().map(|(_, token)| token));
                let (call_id, index) = (None, answer.index);
                let asker = Asker { reply_to: Some(to), correlation_id, call_id, index };
                self.reports.push(soon, Input::Returned { asker, queue, runs });
            }
            Action::Effect(Effect::Record(rows)) => {
                let fails = self.fails_to_publish();
                let ids =
                    Vec::from_iter(rows.iter().flat_map(|(_, row)| row.iter()).map(|it| it.id));
                // Any part of an append that is not confirmed may have arrived all the same.
                let arrived = if fails { world.rng.usize(..=ids.len()) } else { ids.len() };
                ids[..arrived].iter().for_each(|id| world.oracle.check_history(*id));
                let is_confirmed = !fails || Planted::TrustFailedAppend.is_in();
                let through = rows.last().map(|(id, _)| *id).filter(|_| is_confirmed);
                self.reports.push(soon, Input::Recorded(through));
            }
            Action::Effect(Effect::ReadBack(_, order)) => self.queue_reader.carry_out(order, world),
            Action::Effect(Effect::Gate(_, effect)) => {
                let fails = GateLink::publishes(&effect) && self.fails_to_publish();
                let report = self.gate.carry_out(effect, fails, world);
                report.into_iter().for_each(|report| self.reports.push(soon, report));
            }
            Action::CheckBinding { caller, queue } => {
                let is_bound = Some(broker.bound.contains(&caller));
                self.reports.push(soon, Input::Bound { caller, queue, is_bound });
            }
            Action::Effect(Effect::Reply(reply)) => {
                if let Some(queue) = broker.reply_queues.get_mut(&reply.to) {
                    queue.push(soon, (reply.correlation_id, reply.body.into_bytes()));
                }
            }
            Action::Effect(Effect::Publish(Publish { key, serial, queue, job, .. })) => {
                let fails = self.fails_to_publish();
                // A publish that is not confirmed may have arrived all the same.
                if !fails || world.rng.bool() {
                    broker.enqueue(queue, job, world.now);
                }
                let outcome = if fails { Err("nacked".into()) } else { Ok(()) };
                self.reports.push(soon, Input::Published { key, serial, outcome });
            }
            Action::Probe(caller) => {
                let verdict = broker.probe(&caller);
                self.reports.push(soon, Input::Probed(caller, verdict));
            }
            Action::Measure(queue) => {
                let ready =
                    broker.copies.iter().filter(|it| it.queue == queue && it.holder.is_none());
                let consumers =
                    if &*queue == OWN_QUEUE { 1 } else { 3 - world.profile.takers as u32 };
                let depth = match broker.frozen_until > world.now {
                    true => Planted::BelieveFalseZero
                        .is_in()
                        .then_some(Depth { ready: 0, consumers: 0 }),
                    false => Some(Depth { ready: ready.count() as u32, consumers }),
                };
                self.reports.push(soon, Input::Measured { queue, depth });
            }
            Action::Post(note) => broker.inbox.post(Mail::Control(note)),
            Action::PostFast(to, note) => drop(broker.post(Some(&to), Mail::Control(note))),
            Action::Reject(tag) => {
                broker.inbox.reject(tag);
                world.oracle.facts.calls_set_aside += 1;
            }
            Action::Effect(Effect::Reject { .. }) => world.oracle.facts.calls_set_aside += 1,
            Action::Ack(tag) => {
                consumer.into_iter().for_each(|it| broker.inbox.ack_through(it, tag))
            }
            _ => {}
        }
    }

    fn fails_to_publish(&mut self) -> bool {
        let fails = self.failing_publishes > 0;
        self.failing_publishes -= u32::from(fails);
        fails
    }

    fn leave_inbox(&mut self, world: &mut World) {
        if let Some(consumer) = self.consumer.take() {
            world.broker.inbox.leave(consumer);
            let lost = fast_inbox(consumer);
            world.broker.fast_inboxes.remove(&lost);
            world.oracle.facts.arrivals.retain(|_, it| it.fast_inbox.as_ref() != Some(&lost));
        }
        self.prefetched.clear();
    }

    pub fn is_at_rest(&self, world: &World) -> bool {
        self.cursor == Some(world.broker.stream.len())
            && self.appends.is_empty()
            && !self.replica.awaits_journal()
            && self.replica.is_settled()
            && self.replica.deadline() != Some(Time(0))
    }

    fn compare_if_at_rest(&self, world: &mut World) {
        if self.is_at_rest(world) {
            self.compare_with(&mut world.oracle);
        }
    }

    /// Wherever it began to read, it has the rows of the whole journal.
    pub fn compare_with(&self, oracle: &mut Oracle) {
        oracle.check_store(self.replica.store());
        self.check_indexes(oracle);
    }

    /// A leader's indexes are those that its successor would derive.
    fn check_indexes(&self, oracle: &mut Oracle) {
        if let Some(Err(part)) = self.replica.rules().map(|rules| rules.check()) {
            oracle.breach(format!("the indexes of a leader's {part} are not those of its rows"));
        }
    }
}

fn fast_inbox(consumer: u64) -> Name {
    format!("fast.{consumer}").into()
}
