//! A message's body: one call, or a batch.

use std::fmt;

use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;

use super::{Call, Refusal, fields::Fields, limits};

/// A body that is JSON and within the limits. Its calls are read one by one, so that a bad one
/// does not spoil the rest.
pub(crate) struct Body<'a> {
    pub is_batch: bool,
    /// `None` for one that is no object.
    calls: Vec<Option<Fields<'a>>>,
}

impl<'a> Body<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Body<'a>, Refusal> {
        if bytes.len() > limits::BODY_BYTES {
            return Err(Body::too_large());
        }
        let text = str::from_utf8(bytes)
            .map_err(|error| Refusal::bad(format!("the body is not UTF-8 ({error}); send JSON")))?;
        let is_batch = text.trim_start().starts_with('[');
        // Only a body with a bad call pays for being read twice.
        let mut has_deep_junk = false;
        let calls = split::<Option<Fields<'_>>>(text, is_batch).or_else(|_| {
            let read = |call: &'a RawValue| {
                has_deep_junk |= depth(call.get()) > limits::DEPTH;
                serde_json::from_str(call.get()).ok()
            };
            split(text, is_batch).map(|calls| calls.into_iter().map(read).collect())
        });
        let calls = calls.map_err(|error| {
            Refusal::bad(format!(
                "the body is not JSON ({error}); send a call or an array of calls"
            ))
        })?;
        if calls.len() > limits::BATCH_CALLS {
            return Err(Refusal::too_large("a batch holds at most 10,000 calls; split it"));
        }
        let mut values = calls.iter().flatten().flat_map(|Fields(fields)| fields);
        if has_deep_junk || values.any(|(_, value)| is_too_deep(value.get())) {
            return Err(Refusal::too_large("a call nests at most 64 levels deep; flatten it"));
        }
        Ok(Body { is_batch, calls })
    }

    pub fn too_large() -> Refusal {
        Refusal::too_large("a message holds at most 4 MiB; send smaller batches")
    }

    /// The most that echoing each call's `call_id` can take.
    pub fn call_id_bytes(&self) -> Vec<usize> {
        let bytes = |Fields(fields): &Fields<'_>| {
            fields.iter().find(|(name, _)| name.0 == "call_id").map(|(_, id)| id.get().len())
        };
        self.calls.iter().map(|call| call.as_ref().and_then(bytes).unwrap_or(0)).collect()
    }

    /// Each call with its `call_id`.
    pub fn calls(self) -> impl Iterator<Item = (Option<String>, Result<Call, Refusal>)> {
        self.calls.into_iter().map(|call| match call {
            Some(fields) => Call::read(fields),
            None => (None, Err(Refusal::bad("a call is an object, such as {\"op\":\"ping\"}"))),
        })
    }
}

fn split<'a, T: Deserialize<'a>>(text: &'a str, is_batch: bool) -> serde_json::Result<Vec<T>> {
    if is_batch {
        serde_json::from_str(text).map(|Calls(calls)| calls)
    } else {
        serde_json::from_str(text).map(|call| vec![call])
    }
}

/// For the value of a call's field, which is one level down.
fn is_too_deep(value: &str) -> bool {
    // Counting brackets is much quicker than matching them, and nearly always settles it.
    let brackets = || value.bytes().filter(|byte| matches!(byte, b'[' | b'{')).count();
    value.len() >= 2 * limits::DEPTH && brackets() >= limits::DEPTH && depth(value) >= limits::DEPTH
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
struct Calls<T>(Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Calls<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Calls(Vec::new()))
    }
}

impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Calls<T> {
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

#[test]
fn a_call_may_nest_64_deep_alone_or_in_a_batch_and_junk_spoils_only_itself() {
    let read = |text: String| {
        Some(
            Body::parse(text.as_bytes())
                .ok()?
                .calls()
                .map(|(_, it)| it.is_ok())
                .collect::<Vec<_>>(),
        )
    };
    let call = |levels| {
        format!(r#"{{"op":"inspect","job":{}{}}}"#, "[".repeat(levels), "]".repeat(levels))
    };
    assert_eq!((read(call(63)), read(call(64))), (Some(vec![true]), None));
    assert_eq!(read(format!("[1e999,{},null]", call(63))), Some(vec![false, true, false]));
    assert_eq!(read(format!("[{}]", call(64))), None);
}
