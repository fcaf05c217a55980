//! The bodies of the fuzz targets. `scripts/fuzz` runs them.

use std::io::Cursor;

pub use crate::coordinator::fuzzing::{calls, message, record};
use crate::{
    handlers::{
        http::{endpoint, notes::ResponseNotes},
        program::reports::Report,
        retry_after::Advice,
    },
    lists::{self, Layout, Lines},
    outbox,
    protocol::{Job, Sequence, history::Ending},
};

/// As a list of any form, a file of endpoints, an outbox's row and URL, a program's report, a
/// message's number, a delivered job, an ending, and a response's headers.
pub fn text(bytes: &[u8]) {
    if let Ok(lines) = Lines::decode(Cursor::new(bytes.to_vec())) {
        let _ = lists::read(lines, &Layout::default(), |_| Ok(()));
    }
    let text = String::from_utf8_lossy(bytes);
    let _ = endpoint::parse_all(&text);
    outbox::fuzz(&text);
    Report::parse(bytes);
    let _ = text.parse::<Sequence>();
    let _ = Job::read_leniently(bytes);
    let _ = serde_json::from_slice::<Ending>(bytes);
    let header = |line: &str| {
        let (name, value) = line.split_once(": ")?;
        Some((name.parse().ok()?, value.parse().ok()?))
    };
    let headers = text.lines().filter_map(header).collect();
    Advice::read(&headers);
    ResponseNotes::read(&headers);
}
