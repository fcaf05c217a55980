//! A page: held works of one lane and queue, packed end to end. Sweeps write it as it is.
//!
//! ```text
//! page  = Head | entry | entry | …                        in order of acceptance
//! entry = key | accepted | due | length | Rest | middle   all but the key and the middle are postcard
//! ```
//!
//! Numbers are relative to the head's. Of a job's text, only the middle is kept: what it does not
//! share with the head's sample at either end. The sample is kept in the same way, against the text
//! that is usual for the lane.

use std::{cmp::Reverse, ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Change, Held, History, KeptJob, Name, Route, Stage, Work};
use crate::protocol::{Json, Key, Span, Time, Token};

/// A lookup reads through a page, so they are short.
pub(super) const PAGE_BYTES: usize = 4_096;
const GROWTH_BYTES: usize = 512;
const SAMPLE_BYTES: usize = 255;

/// Where a page is. It has the works accepted from `from` on, up to its section's next page.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PageId {
    pub(super) lane: Name,
    pub(super) section: Arc<Section>,
    pub(super) from: Token,
}

/// Which of a lane's works may share a page.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Section {
    pub queue: Name,
    pub class: Class,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Class {
    /// Jobs of this priority that have never run, and wait only for their lane.
    New(Reverse<i8>),
    Other,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Page {
    pub(super) id: PageId,
    /// No work in it was accepted later.
    pub(super) last: Token,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Head<'a> {
    accepted: Token,
    fresh_for: Span,
    /// The start of the text of the page's first job.
    #[serde(borrow)]
    sample: (Shared, &'a [u8]),
}

/// How many bytes a text shares with another, at its start and at its end.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Shared(u8, u8);

type Sample = SmallVec<[u8; SAMPLE_BYTES + 1]>;

pub(super) struct Entry<'a> {
    pub key: Key,
    pub accepted: Token,
    pub due: Time,
    rest: &'a [u8],
    /// Where in the page it is.
    range: Range<usize>,
}

#[derive(Serialize, Deserialize)]
struct Rest {
    since: i64,
    fresh_for: i64,
    /// Relative to when it is due.
    until: Option<i64>,
    priority: i8,
    unusual: Option<Unusual>,
    /// The text ends in a ticket that is the number of its acceptance.
    has_ticket: bool,
    shared: Shared,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Unusual {
    token: i64,
    cost: Option<f64>,
    is_raw: bool,
    history: Option<Box<History>>,
}

impl PageId {
    /// A template, which is part of the stored format.
    fn usual_text(&self) -> Sample {
        let kind = self.section.queue.split_once(".work.").map_or("", |(_, kind)| kind);
        join(
            &[r#"{"url":"https://"#, &self.lane, r#"/","worker":""#, kind, "\""].map(str::as_bytes),
        )
    }
}

impl Shared {
    /// What `text` shares with `other`, and its middle.
    fn strip<'a>(text: &'a [u8], other: &[u8]) -> (Shared, &'a [u8]) {
        let start = count_alike(text.iter(), other.iter());
        let end = count_alike(text[start.into()..].iter().rev(), other.iter().rev());
        (Shared(start, end), &text[start.into()..text.len() - usize::from(end)])
    }

    /// What goes before and after the middle.
    fn ends(self, other: &[u8]) -> Option<(&[u8], &[u8])> {
        Some((other.get(..self.0.into())?, other.get(other.len().checked_sub(self.1.into())?..)?))
    }
}

impl Page {
    /// With no works yet. It suits those that are like this one.
    pub(super) fn new(id: PageId, work: &Work, held: &Held, buffer: Vec<u8>) -> Page {
        let (text, _) = without_ticket(work, held);
        let sample = Shared::strip(&text[..text.len().min(SAMPLE_BYTES)], &id.usual_text());
        let head = Head { accepted: work.accepted(), fresh_for: work.fresh_for, sample };
        Page {
            last: id.from,
            id,
            bytes: postcard::to_extend(&head, buffer).expect("a page's head cannot be encoded"),
        }
    }

    /// Roughly what a sweep writes for it.
    pub(super) fn size(&self) -> u64 {
        (self.bytes.len() + self.id.lane.len() + self.id.section.queue.len() + 32) as u64
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Where a sweep stands once it has written this page.
    pub(super) fn end(&self) -> PageId {
        PageId { from: self.last, ..self.id.clone() }
    }

    /// It stops at one that is damaged, which only [`works`](Page::works) reports.
    pub(super) fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let (base, mut bytes) =
            self.head().map_or((0, &[][..]), |(head, rest)| (head.accepted, rest));
        std::iter::from_fn(move || {
            let start = self.bytes.len() - bytes.len();
            let (key, after_key) = bytes.split_first_chunk()?;
            let (accepted, due, rest): (i64, Option<i64>, _);
            ((accepted, due, rest), bytes) = postcard::take_from_bytes(after_key).ok()?;
            let accepted = base.wrapping_add_signed(accepted);
            let due =
                due.map_or(Time::NEVER, |due| Time((accepted / 1_000).wrapping_add_signed(due)));
            Some(Entry {
                key: Key(*key),
                accepted,
                due,
                rest,
                range: start..self.bytes.len() - bytes.len(),
            })
        })
    }

    /// `None` if the page is damaged.
    pub fn changes(&self) -> Option<Vec<Change>> {
        Some(self.works()?.into_iter().map(|(key, work)| Change::Work(key, Some(work))).collect())
    }

    pub(super) fn works(&self) -> Option<Vec<(Key, Work)>> {
        let is_whole = self.entries().last()?.range.end == self.bytes.len();
        let works = self.entries().map(|entry| Some((entry.key, self.work(&entry)?)));
        is_whole.then(|| works.collect())?
    }

    pub(super) fn work(&self, entry: &Entry<'_>) -> Option<Work> {
        let (head, _) = self.head()?;
        let (rest, middle) = postcard::take_from_bytes::<Rest>(entry.rest).ok()?;
        let sample = self.sample(&head)?;
        let (start, end) = rest.shared.ends(&sample)?;
        let mut digits = itoa::Buffer::new();
        let ticket = if rest.has_ticket { ticket(digits.format(entry.accepted)) } else { [""; 3] };
        let [name, number, closing] = ticket.map(str::as_bytes);
        let text = [start, middle, end, name, number, closing].concat();
        let text = Json::from_text(String::from_utf8(text).ok()?).ok()?;

        let Unusual { token, cost, is_raw, history } = rest.unusual.unwrap_or_default();
        let route = Route { queue: self.id.section.queue.clone(), lane: self.id.lane.clone() };
        let job = KeptJob { text, route, priority: rest.priority, cost, is_raw };
        let until = rest.until.map(|until| Time(entry.due.0.wrapping_add_signed(until)));
        Some(Work {
            stage: Stage::Held(Box::new(Held { job, until })),
            since: Time((entry.accepted / 1_000).wrapping_add_signed(rest.since)),
            token: entry.accepted.wrapping_add_signed(token),
            fresh_for: Span(head.fresh_for.0.wrapping_add_signed(rest.fresh_for)),
            history,
        })
    }

    pub(super) fn insert(&mut self, key: Key, work: &Work, held: &Held) {
        let entry =
            self.encode(key, work, held).expect("a held job cannot be packed into its page");
        let accepted = work.accepted();
        let mut later = self.entries().filter(|it| (it.accepted, it.key) > (accepted, key));
        let next = (accepted <= self.last).then(|| later.next()).flatten();
        let at = next.map_or(self.bytes.len(), |next| next.range.start);
        drop(later);
        if self.bytes.capacity() - self.bytes.len() < entry.len() {
            // Doubling would leave a quarter of all memory unused. Small steps cost a copy each,
            // but most lanes never have more than a few jobs.
            let len = self.bytes.len();
            let step = if len < GROWTH_BYTES {
                0
            } else {
                GROWTH_BYTES.min(PAGE_BYTES.saturating_sub(len))
            };
            self.bytes.reserve_exact(entry.len() + step);
        }
        self.bytes.splice(at..at, entry);
        self.last = self.last.max(accepted);
    }

    pub(super) fn remove(&mut self, key: &Key) -> Option<Work> {
        let entry = self.entries().find(|entry| entry.key == *key)?;
        let (work, range) = (self.work(&entry).expect("a packed job cannot be read"), entry.range);
        self.bytes.drain(range);
        if self.bytes.len() < self.bytes.capacity() / 2 {
            self.bytes.shrink_to_fit();
        }
        Some(work)
    }

    /// Takes its later half, unless all its works have the same number.
    pub(super) fn split(&mut self) -> Option<Page> {
        let (first, half) = (self.entries().next()?, self.bytes.len() / 2);
        let middle =
            self.entries().find(|it| it.range.end > half && it.accepted > first.accepted)?;
        let at = self.entries().find(|it| it.accepted == middle.accepted)?.range.start;
        let bytes = [&self.bytes[..first.range.start], &self.bytes[at..]].concat();
        let id = PageId { from: middle.accepted, ..self.id.clone() };
        let last = std::mem::replace(&mut self.last, id.from - 1);
        self.bytes.truncate(at);
        self.bytes.shrink_to_fit();
        Some(Page { id, last, bytes })
    }

    fn encode(&self, key: Key, work: &Work, held: &Held) -> Option<Vec<u8>> {
        let (head, _) = self.head()?;
        let (text, has_ticket) = without_ticket(work, held);
        let (shared, middle) = Shared::strip(text, &self.sample(&head)?);
        let (accepted, due) = (work.accepted(), work.held_until());
        let KeptJob { priority, cost, is_raw, .. } = held.job;
        let (token, history) = (difference(work.token, accepted), work.history.clone());
        let rest = Rest {
            since: difference(work.since.0, accepted / 1_000),
            fresh_for: difference(work.fresh_for.0, head.fresh_for.0),
            until: held.until.map(|until| difference(until.0, due.0)),
            priority,
            unusual: Some(Unusual { token, cost, is_raw, history })
                .filter(|it| *it != Unusual::default()),
            has_ticket,
            shared,
        };
        let mut rest = postcard::to_extend(&rest, Vec::with_capacity(text.len())).ok()?;
        rest.extend_from_slice(middle);
        let due = (due != Time::NEVER).then(|| difference(due.0, accepted / 1_000));
        let mut entry = Vec::with_capacity(rest.len() + 48);
        entry.extend(key.0);
        entry = postcard::to_extend(&(difference(accepted, head.accepted), due, rest.len()), entry)
            .ok()?;
        entry.extend(rest);
        Some(entry)
    }

    fn head(&self) -> Option<(Head<'_>, &[u8])> {
        postcard::take_from_bytes(&self.bytes).ok()
    }

    fn sample(&self, head: &Head<'_>) -> Option<Sample> {
        let (usual, (shared, middle)) = (self.id.usual_text(), head.sample);
        shared.ends(&usual).map(|(start, end)| join(&[start, middle, end]))
    }
}

fn join(pieces: &[&[u8]]) -> Sample {
    let mut sample = Sample::new();
    pieces.iter().for_each(|piece| sample.extend_from_slice(piece));
    sample
}

/// How a text with this ticket ends.
fn ticket(digits: &str) -> [&str; 3] {
    [r#","ticket":""#, digits, r#""}"#]
}

/// The text before its ticket, and whether it ends in one.
fn without_ticket<'a>(work: &Work, held: &'a Held) -> (&'a [u8], bool) {
    let (text, mut digits) = (held.job.text.text(), itoa::Buffer::new());
    let ending = ticket(digits.format(work.accepted()));
    let before = ending.iter().try_rfold(text, |text, piece| text.strip_suffix(piece));
    (before.unwrap_or(text).as_bytes(), before.is_some())
}

fn count_alike<'a>(text: impl Iterator<Item = &'a u8>, sample: impl Iterator<Item = &'a u8>) -> u8 {
    text.zip(sample).take(SAMPLE_BYTES).take_while(|(one, other)| one == other).count() as u8
}

fn difference(number: u64, base: u64) -> i64 {
    number.wrapping_sub(base).cast_signed()
}
