//! Making calls and awaiting their replies, one or a million.

use std::vec;

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{ClaimGuard, Client, Error, Reply, ReplySender, Result};
use crate::protocol::{Answer, Call, Status};

/// Calls are posted this many at a time, and only so far ahead of their replies. A timeout starts
/// when its call is posted, so the end of a long list does not time out.
const POSTED_AT_ONCE: usize = 1_000;
const MAX_AHEAD: usize = 8 * POSTED_AT_ONCE;

/// The replies to a list of calls, as they come. Dropping it gives up on the rest.
pub(super) struct Replies {
    client: Client,
    unposted: vec::IntoIter<Call>,
    posted: usize,
    received: usize,
    reply_to: ReplySender,
    source: UnboundedReceiver<Vec<Reply>>,
}

impl Replies {
    pub fn to(calls: Vec<Call>, client: &Client) -> Replies {
        let (reply_to, source) = unbounded_channel();
        let (client, unposted) = (client.clone(), calls.into_iter());
        Replies { client, unposted, posted: 0, received: 0, reply_to, source }
    }

    /// The next replies, as many as arrived together.
    pub async fn next(&mut self) -> Option<Vec<Reply>> {
        while self.unposted.len() > 0 && self.posted - self.received < MAX_AHEAD {
            let count = self.unposted.len().min(POSTED_AT_ONCE);
            let calls = self.unposted.by_ref().take(count);
            self.client.shared.post(calls, self.posted, &self.reply_to, self.client.timeout);
            self.posted += count;
        }
        if self.received == self.posted {
            return None;
        }
        let replies = self.source.recv().await?;
        self.received += replies.len();
        Some(replies)
    }
}

impl Client {
    /// The final answer, even if that is an error. A claim that it grants is released.
    pub(crate) async fn call(&self, call: Call) -> Result<Answer> {
        Ok(self.call_for_claim(call).await?.0)
    }

    /// As [`call`](Client::call), in order.
    #[cfg(feature = "cli")]
    pub(crate) async fn call_all(&self, calls: Vec<Call>) -> Result<Vec<Answer>> {
        self.call_each(calls, |answer| answer).await
    }

    pub(super) async fn call_for_claim(&self, call: Call) -> Result<(Answer, Option<ClaimGuard>)> {
        let reply = self.reply_to(call).await?;
        Ok((reply.answer?, reply.guard))
    }

    pub(super) async fn reply_to(&self, call: Call) -> Result<Reply> {
        let replies = Replies::to(vec![call], self).next().await;
        replies.and_then(|mut replies| replies.pop()).ok_or(Error::Closed)
    }

    /// For a call whose only good answer is `ok`.
    pub(super) async fn call_ok(&self, call: Call) -> Result<Answer> {
        let answer = self.call(call).await?;
        if answer.status == Status::Ok { Ok(answer) } else { Err(Error::unexpected(answer)) }
    }

    pub(super) async fn call_each<T>(
        &self,
        calls: Vec<Call>,
        read: fn(Answer) -> T,
    ) -> Result<Vec<T>> {
        let mut all: Vec<Option<T>> = calls.iter().map(|_| None).collect();
        let mut replies = Replies::to(calls, self);
        while let Some(some) = replies.next().await {
            for Reply { number, answer, .. } in some {
                if let Some(place) = all.get_mut(number) {
                    *place = Some(read(answer?));
                }
            }
        }
        all.into_iter().map(|read| read.ok_or(Error::Closed)).collect()
    }
}
