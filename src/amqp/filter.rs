//! Filters the broker's frames before lapin parses them.
//!
//! One message with properties that are not UTF-8 makes lapin drop the whole connection, again at
//! every reconnect, with no delivery tag to reject. And lapin buffers any body, whatever its size.
//! Here such a message is replaced by an empty one that names its flaw. The broker still has the
//! original, so rejecting the stand-in dead-letters the real thing.

use std::collections::HashSet;

use amq_protocol::{
    frame::{AMQPContentHeader, AMQPFrame, WriteContext, gen_frame, parse_frame},
    protocol::{AMQPClass, BasicProperties, basic::AMQPMethod, constants},
    types::{AMQPValue, FieldTable},
};

use super::Flaw;

/// A frame's type, channel and size.
const PREAMBLE_BYTES: usize = 7;
/// Above any honest properties, and below the smallest frame limit that RabbitMQ suggests.
const MAX_HEADER_BYTES: usize = 100_000;
const BASIC_CLASS: u16 = 60;
const BASIC_RETURN: [u8; 4] = [0, 60, 0, 50];
const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];

pub(super) struct FrameFilter {
    max_body_bytes: u64,
    /// Channels whose current message is being dropped.
    dropping: HashSet<u16>,
}

impl FrameFilter {
    pub fn new(max_body_bytes: u64) -> FrameFilter {
        FrameFilter { max_body_bytes, dropping: HashSet::new() }
    }

    /// The length of the first frame in `bytes`, once its preamble is there.
    pub fn frame_len(bytes: &[u8]) -> Option<usize> {
        let size = u32::from_be_bytes(*bytes.get(3..)?.first_chunk()?);
        Some(PREAMBLE_BYTES + size as usize + 1)
    }

    pub fn begins_content(frame: &[u8]) -> bool {
        frame.first() == Some(&constants::FRAME_HEADER)
    }

    /// The routing key, if the frame says that a message was returned.
    pub fn returned_key(frame: &[u8]) -> Option<String> {
        if frame.first() != Some(&constants::FRAME_METHOD)
            || !frame.get(PREAMBLE_BYTES..)?.starts_with(&BASIC_RETURN)
        {
            return None;
        }
        match parse_frame(frame).ok()?.1 {
            AMQPFrame::Method(_, AMQPClass::Basic(AMQPMethod::Return(it))) => {
                Some(it.routing_key.to_string())
            }
            _ => None,
        }
    }

    /// Appends what lapin should see of one whole frame. If it begins a message, returns
    /// the size of that, with its properties.
    pub fn pass(&mut self, frame: &[u8], out: &mut Vec<u8>) -> Option<u64> {
        let channel = u16::from_be_bytes([frame[1], frame[2]]);
        match frame[0] {
            constants::FRAME_HEADER => return Some(self.pass_header(channel, frame, out)),
            constants::FRAME_BODY if self.dropping.contains(&channel) => {}
            constants::FRAME_METHOD => {
                let payload = out.len() + PREAMBLE_BYTES;
                out.extend_from_slice(frame);
                mend_routing_key(&mut out[payload..]);
            }
            _ => out.extend_from_slice(frame),
        }
        None
    }

    fn pass_header(&mut self, channel: u16, frame: &[u8], out: &mut Vec<u8>) -> u64 {
        let parsed = (frame.len() <= MAX_HEADER_BYTES).then(|| parse_frame(frame));
        let (properties, flaw) = match parsed {
            Some(Ok((_, AMQPFrame::Header(_, header))))
                if header.body_size > self.max_body_bytes =>
            {
                (header.properties, Flaw::TooLarge)
            }
            Some(Ok((_, AMQPFrame::Header(_, header)))) => {
                self.dropping.remove(&channel);
                out.extend_from_slice(frame);
                return header.body_size + frame.len() as u64;
            }
            _ => (BasicProperties::default(), Flaw::Unreadable),
        };
        self.dropping.insert(channel);
        let mut headers = FieldTable::default();
        headers.insert(Flaw::HEADER.into(), AMQPValue::Boolean(flaw == Flaw::TooLarge));
        let properties = properties.with_headers(headers);
        let header = AMQPContentHeader { class_id: BASIC_CLASS, body_size: 0, properties };
        let stand_in = AMQPFrame::Header(channel, header);
        if let Ok(written) = gen_frame(&stand_in)(WriteContext::from(Vec::new())) {
            out.extend(written.write);
        }
        0
    }
}

/// A `CC` header can route a message here under any routing key, UTF-8 or not.
fn mend_routing_key(method: &mut [u8]) -> Option<()> {
    let after_text = |at: usize| Some(at + 1 + usize::from(*method.get(at)?));
    let consumer_tag = method.starts_with(&BASIC_DELIVER).then_some(BASIC_DELIVER.len())?;
    let exchange = after_text(consumer_tag)? + size_of::<u64>() + 1;
    let key = after_text(exchange)?;
    let end = after_text(key)?;
    let key = method.get_mut(key + 1..end)?;
    str::from_utf8(key).is_err().then(|| key.fill(b'?'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_messages_size_includes_its_headers() {
        let mut headers = FieldTable::default();
        headers.insert("large".into(), AMQPValue::LongString("x".repeat(9_000).into()));
        let properties = BasicProperties::default().with_headers(headers);
        let header = AMQPContentHeader { class_id: BASIC_CLASS, body_size: 50, properties };
        let frame = gen_frame(&AMQPFrame::Header(1, header))(WriteContext::from(Vec::new()));
        let size = FrameFilter::new(100).pass(&frame.unwrap().write, &mut Vec::new());
        assert!(size > Some(9_050));
    }

    #[test]
    fn a_binary_routing_key_is_mended_and_a_body_that_looks_like_one_is_not() {
        let deliver = [&BASIC_DELIVER[..], &[0; 11], &[1, 0xff]].concat();
        for (kind, key) in [(constants::FRAME_METHOD, b'?'), (constants::FRAME_BODY, 0xff)] {
            let frame =
                [&[kind, 0, 1, 0, 0, 0, 17][..], &deliver, &[constants::FRAME_END]].concat();
            let mut screened = Vec::new();
            FrameFilter::new(100).pass(&frame, &mut screened);
            assert_eq!(screened[screened.len() - 2], key);
        }
    }
}
