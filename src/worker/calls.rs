//! A worker's calls, from when they are made until they are answered.

use std::collections::HashMap;

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::{
    client::{Client, Reply, ReplySender},
    protocol::Call,
};

/// Each call has a number, and a `Purpose` that says what its answer is for.
pub(super) struct Calls<Purpose> {
    purposes: HashMap<usize, Purpose>,
    unposted: Vec<Call>,
    posted: usize,
    reply_to: ReplySender,
    pub replies: UnboundedReceiver<Vec<Reply>>,
}

impl<Purpose> Calls<Purpose> {
    pub fn new() -> Calls<Purpose> {
        let (reply_to, replies) = unbounded_channel();
        Calls { purposes: HashMap::new(), unposted: Vec::new(), posted: 0, reply_to, replies }
    }

    pub fn make(&mut self, call: Call, purpose: Purpose) {
        self.purposes.insert(self.posted + self.unposted.len(), purpose);
        self.unposted.push(call);
    }

    /// Posts all at once, so that reports share a message with the call that refills their slots.
    pub fn post(&mut self, client: &Client) {
        let (first, count) = (self.posted, self.unposted.len());
        if count > 0 {
            self.posted += count;
            client.post(self.unposted.drain(..), first, &self.reply_to);
        }
    }

    /// For a call that has been answered.
    pub fn take_purpose(&mut self, number: usize) -> Option<Purpose> {
        self.purposes.remove(&number)
    }
}
