//! The coordinator's fuzz targets.

use crate::{
    amqp::Foreign,
    coordinator::{
        journal::{Head, Salvage, Stamp, Tail},
        rules::{Effect, Envelope, Input, Rules, Settings},
        runtime::gates::job,
        store::{Gate, Source, Store, Target},
    },
    protocol::{Namespace, Span, Time},
};

const NOW: Time = Time(1_800_000_000_000);

/// Each line is a message to the inbox, an hour after the last. Whatever answers it is JSON.
pub fn calls(bytes: &[u8]) {
    let (mut rules, mut now) =
        (Rules::take_over(Settings::default(), Store::default(), 1, NOW), NOW);
    for body in bytes.split(|byte| *byte == b'\n') {
        let envelope = Envelope {
            reply_to: Some("warrener.reply.a".into()),
            correlation_id: None,
            is_admin: true,
            ..Envelope::default()
        };
        rules.apply(Input::Calls(envelope, Some(body)), now);
        for effect in rules.end_transaction(now).effects {
            if let Effect::Reply(reply) = effect {
                let answer = reply.body.into_bytes();
                assert!(serde_json::from_slice::<serde::de::IgnoredAny>(&answer).is_ok());
            }
        }
        now = now + Span::hours(1);
    }
}

/// A message of the stream or of the synced tail. It gets a good checksum, so that it reaches the
/// decoder.
pub fn record(bytes: &[u8]) {
    let takeover = Head::Takeover { leader: 1, after: Stamp::default(), anchor: None }.encode();
    let framed = [b"WRN", &crc32fast::hash(bytes).to_le_bytes()[..], bytes].concat();
    let mut salvage = Salvage::default();
    for (message, offset) in [&takeover, &framed, bytes].into_iter().zip(0..) {
        let _ = salvage.read(offset, message);
    }
    let mut tail = Tail::for_repair(salvage.last_transaction());
    let _ = tail.add(&framed);
    salvage.restore(tail);
    // A row of a few bytes weighs what it takes in memory, which is some hundreds.
    assert!(salvage.finish().1.bytes() <= 256 * bytes.len() as u64);
}

/// The encoded properties of a message that reaches a gate. Its job holds it unchanged.
pub fn message(bytes: &[u8]) {
    let Some(mut message) = Foreign::decode("key".into(), bytes, Vec::new()) else { return };
    let header = |name: &str| Source::Header(name.into());
    let (target, key, lane) = (Target::Exchange("target".into()), header("id"), header("lane"));
    let row = &Gate { target, key, fresh_for: None, lane, is_removed: false };
    let (namespace, rows) = (&Namespace::default(), &Default::default());
    if let Ok(job) = (job::Reader { namespace, name: "gate", row, rows }).job("", &mut message) {
        assert_eq!(job::message(&job).unwrap().encoded_properties(), message.encoded_properties());
    }
}

#[test]
fn the_targets_take_their_seeds() {
    calls(include_bytes!("../../tests/fixtures/calls.jsonl"));
    message(b"\x20\0\0\0\0\x09\x02idS\0\0\0\x01a");
    let mut records = include_str!("../../tests/fixtures/journal-v1.hex")
        .lines()
        .chain(include_str!("../../tests/fixtures/journal-v2.hex").lines())
        .chain(include_str!("../../tests/fixtures/journal-v3.hex").lines());
    assert!(records.all(|line| hex::decode(line).map(|framed| record(&framed[7..])).is_ok()));
}
