//! The answers to a batch of calls.

use super::io::ReplyBody;
use crate::protocol::{Answer, Json, Status, limits};

/// Of an answer with a key and a state.
const USUAL_ANSWER_BYTES: usize = 160;
/// The longest `waiting`, less its `call_id`.
const WAITING_BYTES: usize = r#"{"status":"waiting","call_id":""},"#.len();

/// An array of answers that stays within the limit of a message.
pub(super) struct Batch {
    bytes: Vec<u8>,
    /// Room kept for a `waiting` in place of each answer still to come.
    reserved: usize,
    call_id_bytes: std::vec::IntoIter<usize>,
}

impl Batch {
    pub fn new(call_id_bytes: Vec<usize>) -> Batch {
        let mut bytes = Vec::with_capacity(call_id_bytes.len() * USUAL_ANSWER_BYTES);
        bytes.push(b'[');
        let reserved = call_id_bytes.iter().map(|id| WAITING_BYTES + id).sum();
        Batch { bytes, reserved, call_id_bytes: call_id_bytes.into_iter() }
    }

    /// Gives the answer back if it does not fit.
    pub fn push(&mut self, mut answer: Option<Answer>, call_id: Option<String>) -> Option<Answer> {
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

    pub fn finish(mut self) -> ReplyBody {
        self.bytes.pop_if(|last| *last == b',');
        self.bytes.push(b']');
        ReplyBody::Batch(self.bytes)
    }
}
