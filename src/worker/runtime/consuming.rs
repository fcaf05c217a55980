//! Claiming jobs that come from a queue of the user's own: each delivery says `start`.

use tracing::{debug, warn};

use super::{Purpose, slots::Slots};
use crate::{
    amqp,
    client::{Client, Error},
    protocol::{Answer, Call, ErrorCode, Status, TakenRun},
    worker::{
        calls::Calls,
        deliveries::{Deliveries, DeliveryId, Demand},
        redact,
        run::DeliveredJob,
    },
};

pub(super) struct Consuming {
    pub deliveries: Deliveries,
    /// `start`s that await their answers.
    starting: usize,
    /// Jobs that were told `full`. They keep their slots, and ask again at the next tick.
    deferred: Vec<(DeliveryId, DeliveredJob)>,
    /// Consuming has not failed since the last tick.
    may_consume: bool,
}

impl Consuming {
    pub fn new(queue: String, client: &Client) -> Consuming {
        let deliveries = Deliveries::new(queue, client.connection());
        Consuming { deliveries, starting: 0, deferred: Vec::new(), may_consume: true }
    }

    pub fn is_starting(&self) -> bool {
        self.starting > 0
    }

    pub fn ask(&mut self, slots: Slots, calls: &mut Calls<Purpose>) {
        while self.free(slots) > 0
            && let Some((delivery, job)) = self.deliveries.take()
        {
            self.starting += 1;
            let start = Call::Start { job: job.json.clone(), keep: None, early: None };
            calls.make(start, Purpose::Start(delivery, job));
        }
    }

    /// Sends the acks, and fetches for the free slots. Returns whether any `start` is unanswered.
    pub async fn sync(&mut self, slots: Slots) -> Result<bool, Error> {
        let Slots { all, reporting, is_closing, .. } = slots;
        let (free, starting) = (self.free(slots), self.starting + self.deferred.len());
        let demand = Demand { slots: all, free, starting, reporting, is_closing };
        if self.may_consume
            && let Err(error) = self.deliveries.sync(demand).await
        {
            self.may_consume = false;
            match error {
                amqp::Error::Lost(_) | amqp::Error::Differs(_) => debug!("{error}; trying again"),
                _ => return Err(error.into()),
            }
        }
        Ok(self.is_starting())
    }

    pub fn tick(&mut self) {
        self.may_consume = true;
        self.deferred.drain(..).for_each(|(delivery, job)| self.deliveries.put_back(delivery, job));
    }

    /// The job, if it may run. An error is a refusal that every job of the queue would meet.
    pub fn on_answer(
        &mut self,
        delivery: DeliveryId,
        job: DeliveredJob,
        answer: Answer,
    ) -> Result<Option<(DeliveredJob, TakenRun)>, Error> {
        self.starting -= 1;
        let is_at_fault = match answer.code {
            Some(ErrorCode::BadRequest | ErrorCode::TooLarge) => true,
            Some(ErrorCode::QueueNotAllowed) => job.names_another_queue(&self.deliveries.queue),
            _ => false,
        };
        match answer.status {
            Status::Run => return Ok(answer.run_of(job.json.clone()).map(|taken| (job, taken))),
            Status::Skip | Status::Held => self.deliveries.ack(delivery),
            _ if answer.code == Some(ErrorCode::Full) => self.deferred.push((delivery, job)),
            _ if is_at_fault => {
                let cause = Error::unexpected(answer).to_string();
                warn!(cause = ?redact::urls_in(&cause, ""), "a job cannot start, and is rejected");
                self.deliveries.reject(delivery);
            }
            _ => {
                self.deliveries.put_back(delivery, job);
                return Err(Error::unexpected(answer));
            }
        }
        Ok(None)
    }

    fn free(&self, slots: Slots) -> usize {
        slots.free().saturating_sub(self.starting + self.deferred.len())
    }
}
