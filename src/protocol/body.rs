//! A message's body: one call, or a batch.

use std::fmt;

use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;

use super::{Call, Refusal, fields::Fields, limits};

/// A body that is JSON and within the limits. Its calls are read one by one, so that a bad one
/// does not spoil the rest.
pub(crate) struct Body<'a> {
    pub is_batch: bool,
    calls: Vec<&'a RawValue>,
}

impl<'a> Body<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Body<'a>, Refusal> {
        if bytes.len() > limits::BODY_BYTES {
            return Err(Body::too_large());
        }
        let text = str::from_utf8(bytes)
            .map_err(|error| Refusal::bad(format!("the body is not UTF-8 ({error}); send JSON")))?;
        let is_batch = text.trim_start().starts_with('[');
        let calls = if is_batch {
            serde_json::from_str(text).map(|Calls(calls)| calls)
        } else {
            serde_json::from_str(text).map(|call| vec![call])
        };
        let calls = calls.map_err(|error| {
            Refusal::bad(format!(
                "the body is not JSON ({error}); send a call or an array of calls"
            ))
        })?;
        if calls.len() > limits::BATCH_CALLS {
            return Err(Refusal::too_large("a batch holds at most 10,000 calls; split it"));
        }
        if calls.iter().any(|call| is_too_deep(call.get())) {
            return Err(Refusal::too_large("a call nests at most 64 levels deep; flatten it"));
        }
        Ok(Body { is_batch, calls })
    }

    pub fn too_large() -> Refusal {
        Refusal::too_large("a message holds at most 4 MiB; send smaller batches")
    }

    /// Each call with its `call_id`.
    pub fn calls(self) -> impl Iterator<Item = (Option<String>, Result<Call, Refusal>)> {
        self.calls.into_iter().map(|raw| match serde_json::from_str::<Fields<'_>>(raw.get()) {
            Ok(fields) => Call::read(fields),
            Err(_) => (None, Err(Refusal::bad("a call is an object, such as {\"op\":\"ping\"}"))),
        })
    }
}

fn is_too_deep(call: &str) -> bool {
    // Counting brackets is much quicker than matching them, and nearly always settles it.
    let brackets = call.bytes().filter(|byte| matches!(byte, b'[' | b'{')).count();
    brackets > limits::DEPTH && depth(call) > limits::DEPTH
}

/// How deeply arrays and objects nest in valid JSON.
pub(crate) fn depth(json: &str) -> usize {
    let (mut level, mut deepest, mut in_string) = (0_usize, 0, false);
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => drop(bytes.next()),
            (false, b'[' | b'{') => level += 1,
            (false, b']' | b'}') => level = level.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(level);
    }
    deepest
}

/// At most one call more than a batch may hold.
struct Calls<'a>(Vec<&'a RawValue>);

impl<'de> Deserialize<'de> for Calls<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Calls(Vec::new()))
    }
}

impl<'de> de::Visitor<'de> for Calls<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of calls")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(mut self, mut calls: A) -> Result<Self, A::Error> {
        while let Some(call) = calls.next_element()? {
            if self.0.len() <= limits::BATCH_CALLS {
                self.0.push(call);
            }
        }
        Ok(self)
    }
}
