//! As much of RabbitMQ as the design leans on.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{gate::GateQueues, pipe::Pipe};
use crate::{
    coordinator::{
        journal::Start,
        replica::Control,
        rules::{Envelope, InboxDelivery, Liveness},
        store::Name,
    },
    protocol::{Job, Json, Key, Span, Time},
};

/// How long a stream takes to reach the disk.
const WRITTEN_WITHIN: Span = Span::seconds(2);

#[derive(Default)]
pub(super) struct Broker {
    /// Every message and its offset, the trimmed ones too.
    pub stream: Vec<(u64, Vec<u8>)>,
    /// The index of the oldest that can be read.
    pub retained_from: usize,
    /// The next offset is this much further on.
    pub offset_gap: u64,
    /// The appends of coordinators that are gone.
    pub late_records: Vec<Pipe<Vec<u8>>>,
    /// When each message of the stream was appended.
    appended: Vec<Time>,
    /// The synced tail's two queues, and every message that they have ever been given.
    pub tail: [Vec<Vec<u8>>; 2],
    pub synced: Vec<Vec<u8>>,
    pub inbox: Inbox,
    /// By routing key. Each goes with its coordinator's consumer of the inbox.
    pub fast_inboxes: BTreeMap<Name, VecDeque<Mail>>,
    pub copies: Vec<JobCopy>,
    /// Those of live callers.
    pub reply_queues: BTreeMap<Name, Pipe<Reply>>,
    /// Those that are bound to the work queue's exchange.
    pub bound: BTreeSet<Name>,
    pub gate: Option<GateQueues>,
    /// Reply queues on a node that is down.
    pub unreachable: BTreeSet<Name>,
    /// Until then nothing can be published.
    pub alarm_until: Time,
    /// Until then work queues deliver nothing, and cannot be counted.
    pub frozen_until: Time,
    last_id: u64,
}

/// A correlation id, which a notice lacks, and a body.
type Reply = (Option<Name>, Vec<u8>);

/// A quorum queue with a single active consumer.
#[derive(Default)]
pub(super) struct Inbox {
    /// With their tags.
    messages: VecDeque<(u64, Mail)>,
    last_tag: u64,
    /// The first is active.
    consumers: VecDeque<u64>,
    unacked: usize,
}

#[derive(Clone)]
pub(super) enum Mail {
    Calls(Envelope, Vec<u8>),
    Control(Control),
}

/// A job in a work queue.
pub(super) struct JobCopy {
    pub id: u64,
    pub key: Key,
    pub queue: Name,
    pub job: Json,
    /// The worker that has it unacked.
    pub holder: Option<Name>,
    pub published: Time,
    pub was_delivered: bool,
}

impl Broker {
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn append(&mut self, message: Vec<u8>, now: Time) {
        self.appended.push(now);
        let gap = std::mem::take(&mut self.offset_gap);
        self.stream.push((self.stream.last().map_or(0, |(last, _)| last + 1 + gap), message));
    }

    /// The stream loses up to `count` messages that it had yet to write to disk.
    pub fn cut_power(&mut self, count: usize, now: Time) {
        let on_disk = self.on_disk(now).len();
        self.stream.truncate(on_disk.max(self.stream.len().saturating_sub(count)));
        self.appended = vec![Time(0); self.stream.len()];
        self.late_records.clear();
        // Retention has room to spare, so this never takes the only whole sweep.
        self.retained_from = 0;
    }

    /// The part of the stream that no power cut takes.
    pub fn on_disk(&self, now: Time) -> &[(u64, Vec<u8>)] {
        &self.stream[..self.appended.partition_point(|at| *at + WRITTEN_WITHIN <= now)]
    }

    pub fn land_late_records(&mut self, now: Time) {
        for mut pipe in std::mem::take(&mut self.late_records) {
            while let Some(record) = pipe.pop(now) {
                self.append(record, now);
            }
            self.late_records.extend(Some(pipe).filter(|pipe| !pipe.is_empty()));
        }
    }

    /// The index at which a subscription begins. The last chunk is `chunk` messages long.
    pub fn seek(&self, start: Start, chunk: usize) -> usize {
        match start {
            Start::First => self.retained_from,
            Start::Last => self.stream.len().saturating_sub(chunk),
            Start::At(wanted) => self.stream.partition_point(|(offset, _)| *offset < wanted),
        }
    }

    pub fn enqueue(&mut self, queue: Name, job: Json, published: Time) {
        let (id, (key, _)) = (self.new_id(), Job::parse(&job).unwrap().locate());
        self.copies.push(JobCopy {
            id,
            key,
            queue,
            job,
            holder: None,
            published,
            was_delivered: false,
        });
    }

    /// To the fast inbox that has this routing key, or else to the inbox. Returns whether it arrived.
    pub fn post(&mut self, fast: Option<&str>, mail: Mail) -> bool {
        match fast {
            Some(key) => self.fast_inboxes.get_mut(key).map(|it| it.push_back(mail)).is_some(),
            None => {
                self.inbox.post(mail);
                true
            }
        }
    }

    /// Hands a consumer of these queues up to `count` copies.
    pub fn deliver(
        &mut self,
        consumer: &Name,
        count: usize,
        consumes: impl Fn(&str) -> bool,
        now: Time,
    ) -> Vec<&JobCopy> {
        let ready = self.copies.iter_mut().filter(|it| it.holder.is_none() && consumes(&it.queue));
        let delivered = ready.take(if self.frozen_until <= now { count } else { 0 }).map(|copy| {
            (copy.holder, copy.was_delivered) = (Some(consumer.clone()), true);
            &*copy
        });
        delivered.collect()
    }

    pub fn ack(&mut self, copy: u64) {
        self.copies.retain(|other| other.id != copy);
    }

    /// What it had unacked is ready again, in its old place.
    pub fn disconnect(&mut self, caller: &Name) {
        self.reply_queues.remove(caller);
        self.bound.remove(caller);
        for copy in &mut self.copies {
            copy.holder.take_if(|holder| holder == caller);
        }
    }

    pub fn probe(&self, caller: &Name) -> Liveness {
        match (self.reply_queues.contains_key(caller), self.unreachable.contains(caller)) {
            (true, _) => Liveness::Alive,
            (false, true) => Liveness::Unreachable,
            (false, false) => Liveness::Dead,
        }
    }

    pub fn is_drained(&self) -> bool {
        let fast = self.fast_inboxes.values().flatten();
        let mut waiting = self.inbox.messages.iter().map(|(_, mail)| mail).chain(fast);
        let has_calls = waiting.any(|mail| matches!(mail, Mail::Calls(..)));
        !has_calls && self.copies.is_empty() && self.late_records.is_empty()
    }
}

impl Mail {
    fn mark(&mut self, delivery: InboxDelivery) {
        if let Mail::Calls(envelope, _) = self {
            envelope.delivery = delivery;
        }
    }
}

impl Inbox {
    pub fn post(&mut self, mut mail: Mail) {
        mail.mark(InboxDelivery::First);
        self.last_tag += 1;
        self.messages.push_back((self.last_tag, mail));
    }

    pub fn join(&mut self, consumer: u64) {
        self.consumers.push_back(consumer);
    }

    pub fn has(&self, consumer: u64) -> bool {
        self.consumers.contains(&consumer)
    }

    pub fn leave(&mut self, consumer: u64) {
        if self.consumers.front() == Some(&consumer) {
            let unacked = self.messages.iter_mut().take(std::mem::take(&mut self.unacked));
            unacked.for_each(|(_, mail)| mail.mark(InboxDelivery::Again));
        }
        self.consumers.retain(|other| *other != consumer);
    }

    pub fn deliver(&mut self, consumer: u64) -> Option<(u64, Mail)> {
        let message = self
            .messages
            .get(self.unacked)
            .filter(|_| self.consumers.front() == Some(&consumer))?;
        self.unacked += 1;
        Some(message.clone())
    }

    pub fn ack_through(&mut self, consumer: u64, tag: u64) {
        while self.consumers.front() == Some(&consumer)
            && self.messages.pop_front_if(|(first, _)| *first <= tag).is_some()
        {
            self.unacked -= 1;
        }
    }

    pub fn reject(&mut self, tag: u64) {
        self.messages.retain(|(other, _)| *other != tag);
        self.unacked -= 1;
    }

    /// With its calls and its consumers. It is declared again at once.
    pub fn delete(&mut self) {
        *self = Inbox { last_tag: self.last_tag, ..Inbox::default() };
    }
}
