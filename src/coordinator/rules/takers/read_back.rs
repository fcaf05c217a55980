//! The messages that the leader has read from work queues for takers. Each is acked once the journal
//! has its job, and waits here, unacked, while the store has no room for that.

use std::collections::{BTreeMap, VecDeque};

use crate::{
    coordinator::{
        rules::{
            context::Context,
            io::{Effect, QueuedMessage, ReadBack},
            parsed_job::ParsedJob,
            works::{ReadBackVerdict, Works},
        },
        store::Name,
    },
    protocol::{Job, Json, Refusal, depth, limits},
};

/// By queue. A consumer's prefetch bounds each.
#[derive(Default)]
pub(super) struct Readers(BTreeMap<Name, Reader>);

#[derive(Default)]
struct Reader {
    consumer: u64,
    unacked: VecDeque<QueuedMessage>,
}

impl Readers {
    pub fn receive(&mut self, queue: &Name, consumer: u64, messages: Vec<QueuedMessage>) {
        let reader = self.0.entry(queue.clone()).or_default();
        // The broker has put back what an earlier consumer had.
        if std::mem::replace(&mut reader.consumer, consumer) != consumer {
            reader.unacked.clear();
        }
        reader.unacked.extend(messages);
    }

    pub fn unacked(&self, queue: &Name) -> u32 {
        self.0.get(queue).map_or(0, |reader| reader.unacked.len() as u32)
    }

    /// Offers a queue's messages to the works, in order, as far as there is room.
    pub fn offer(&mut self, cx: &mut Context, works: &mut Works, queue: &Name) {
        let Some(Reader { consumer, unacked }) = self.0.get_mut(queue) else { return };
        let (consumer, mut rejected, mut acked_through) = (*consumer, Vec::new(), None);
        if !works.scheduler().is_read_back(queue) {
            unacked.clear();
        }
        while let Some(QueuedMessage { tag, job }) = unacked.front() {
            match read(cx, queue, job.clone()).and_then(|parsed| works.read_back(cx, &parsed)) {
                Ok(ReadBackVerdict::Settled) => acked_through = Some(*tag),
                Ok(ReadBackVerdict::NoRoom) => break,
                Err(Refusal { message, .. }) => {
                    let kept_in = cx.settings.namespace.rejected();
                    let text =
                        format!("a message in {queue} cannot run ({message}); see {kept_in}");
                    cx.warn("rejected", text);
                    rejected.push(*tag);
                }
            }
            unacked.pop_front();
        }
        if unacked.is_empty() {
            self.0.remove(queue);
        }
        if acked_through.is_some() || !rejected.is_empty() {
            let settle = ReadBack::Settle { consumer, rejected, acked_through };
            cx.emit(Effect::ReadBack(queue.clone(), settle));
        }
    }

    /// The same for every queue, whether or not takers need the jobs.
    pub fn offer_all(&mut self, cx: &mut Context, works: &mut Works) {
        let waiting =
            Vec::from_iter(self.0.iter().map(|(queue, it)| (queue.clone(), it.unacked.len())));
        for (queue, count) in waiting {
            works.scheduler_mut().want_from_queue(cx, &queue, count as u32);
            self.offer(cx, works, &queue);
        }
    }
}

/// A job that was found in a queue belongs to that queue, whatever it says itself.
fn read(cx: &Context, queue: &Name, job: Option<Json>) -> Result<ParsedJob, Refusal> {
    let mut parsed =
        ParsedJob::parse(job.ok_or_else(|| Refusal::bad("it is not JSON, or is too large"))?)?;
    parsed.check(cx, true)?;
    if depth(parsed.text.text()) >= limits::DEPTH {
        return Err(Refusal::too_large("a job is nested at most 63 deep"));
    }
    if !parsed.can_be_published() || parsed.route(cx).queue != *queue {
        let named = Job::amend(&parsed.text, &["queue"], &[("queue", Json::of(&**queue).text())]);
        parsed = ParsedJob::parse(named)?;
    }
    Ok(parsed)
}
