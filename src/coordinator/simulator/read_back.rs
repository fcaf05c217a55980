//! A leader's own consumer of the work queue.

use std::collections::BTreeMap;

use super::{World, workload::WORK_QUEUE};
use crate::coordinator::{
    rules::{Input, QueuedMessage, ReadBack},
    store::Name,
};

#[derive(Default)]
pub(super) struct QueueReader {
    consumer: u64,
    /// 0 while it does not consume.
    prefetch: usize,
    last_tag: u64,
    /// The copies that it holds, by tag.
    unacked: BTreeMap<u64, u64>,
}

impl QueueReader {
    pub fn carry_out(&mut self, order: ReadBack, world: &mut World) {
        match order {
            ReadBack::Start { prefetch } => {
                self.stop(world);
                (self.consumer, self.prefetch) = (world.broker.new_id(), prefetch.into());
            }
            ReadBack::Settle { rejected, .. } if !rejected.is_empty() => {
                world.oracle.breach("a sound job was rejected".into());
            }
            ReadBack::Settle { consumer, acked_through, .. } if consumer == self.consumer => {
                let acked = self.unacked.extract_if(.., |tag, _| Some(*tag) <= acked_through);
                acked.for_each(|(_, copy)| world.broker.ack(copy));
            }
            ReadBack::Settle { .. } => {}
            ReadBack::Stop => self.stop(world),
        }
    }

    pub fn read(&mut self, world: &mut World) -> Option<Input<'static>> {
        let (name, room) = (self.name(), self.prefetch - self.unacked.len());
        let mut messages = Vec::new();
        for copy in world.broker.deliver(&name, room, |queue| queue == WORK_QUEUE, world.now) {
            self.last_tag += 1;
            self.unacked.insert(self.last_tag, copy.id);
            messages.push(QueuedMessage { tag: self.last_tag, job: Some(copy.job.clone()) });
        }
        world.oracle.facts.read_back += messages.len();
        let (queue, consumer) = (WORK_QUEUE.into(), self.consumer);
        (!messages.is_empty()).then_some(Input::Read { queue, consumer, messages })
    }

    pub fn stop(&mut self, world: &mut World) {
        world.broker.disconnect(&std::mem::take(self).name());
    }

    fn name(&self) -> Name {
        format!("reader.{}", self.consumer).into()
    }
}
