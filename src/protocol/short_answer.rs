//! A short cut for the answers that batches are full of: a status, a key, and a number or two.
//!
//! Their text needs no escaping, so it is written and read here in a fraction of serde's time.
//! Anything else, and any other spelling, goes through serde.

use jiff::fmt::temporal::DateTimePrinter;

use super::{Answer, Key, Status, Time, Token, state::AnyState};

/// An answer in a fifth of the space, unless it is an unusual one.
#[derive(Clone, Debug, Default)]
pub(crate) struct ShortAnswer {
    pub status: Status,
    pub key: Option<Key>,
    pub token: Option<Token>,
    state: Option<AnyState>,
    attempt: Option<u32>,
    crashes: Option<u32>,
    until: Option<Time>,
    fresh_until: Option<Time>,
    whole: Option<Box<Answer>>,
}

const STATUSES: [(Status, &str); 7] = [
    (Status::Ok, "ok"),
    (Status::Duplicate, "duplicate"),
    (Status::Accepted, "accepted"),
    (Status::Run, "run"),
    (Status::Granted, "granted"),
    (Status::Skip, "skip"),
    (Status::Held, "held"),
];

const STATES: [(AnyState, &str); 4] = [
    (AnyState::Done, "done"),
    (AnyState::Queued, "queued"),
    (AnyState::Running, "running"),
    (AnyState::Held, "held"),
];

impl Answer {
    /// Appends its JSON.
    pub fn write(&self, to: &mut Vec<u8>) {
        let before = to.len();
        if self.write_short(to).is_none() {
            to.truncate(before);
            // Writing to a vector cannot fail.
            let _ = serde_json::to_writer(to, self);
        }
    }

    fn write_short(&self, to: &mut Vec<u8>) -> Option<()> {
        let Answer {
            status,
            key: Some(key),
            state,
            token,
            attempt,
            crashes,
            acceptance: None,
            since: None,
            until,
            fresh_until,
            holder: None,
            waiters: None,
            lane: None,
            queue: None,
            reason: None,
            setbacks: None,
            attempts: None,
            result: None,
            result_dropped: None,
            error: None,
            code: None,
            message: None,
            version: None,
            epoch: None,
            fast_inbox: None,
            states: None,
            counts: None,
            count: None,
            over_budget: None,
            open: None,
            next: None,
            items: None,
            cursor: None,
            overview: None,
            each: None,
            call_id: None,
            index: None,
        } = self
        else {
            return None;
        };
        put(to, [r#"{"status":""#, word(&STATUSES, *status)?, r#"","key":""#]);
        to.extend_from_slice(&key.hex());
        to.push(b'"');
        if let Some(state) = state {
            put(to, [r#","state":""#, word(&STATES, *state)?, "\""]);
        }
        let (attempt, crashes) = (attempt.map(u64::from), crashes.map(u64::from));
        for (name, number) in [("token", *token), ("attempt", attempt), ("crashes", crashes)] {
            if let Some(number) = number {
                put(to, [",\"", name, "\":"]);
                serde_json::to_writer(&mut *to, &number).ok()?;
            }
        }
        for (name, time) in [("until", until), ("fresh_until", fresh_until)] {
            if let Some(time) = time {
                const MILLIS: DateTimePrinter = DateTimePrinter::new().precision(Some(3));
                put(to, [",\"", name, "\":\""]);
                MILLIS.print_timestamp(&time.timestamp(), &mut *to).ok()?;
                to.push(b'"');
            }
        }
        to.push(b'}');
        Some(())
    }
}

fn put(to: &mut Vec<u8>, pieces: [&str; 3]) {
    pieces.iter().for_each(|piece| to.extend_from_slice(piece.as_bytes()));
}

fn word<T: PartialEq>(words: &[(T, &'static str)], of: T) -> Option<&'static str> {
    words.iter().find(|(value, _)| *value == of).map(|(_, word)| *word)
}

impl ShortAnswer {
    /// Reads an array of answers.
    pub fn read_all(text: &str) -> serde_json::Result<Vec<ShortAnswer>> {
        Reader(text).array().map(Ok).unwrap_or_else(|| {
            Ok(serde_json::from_str::<Vec<Answer>>(text)?
                .into_iter()
                .map(ShortAnswer::from)
                .collect())
        })
    }
}

impl From<Answer> for ShortAnswer {
    fn from(answer: Answer) -> ShortAnswer {
        let Answer { status, key, token, .. } = answer;
        ShortAnswer { status, key, token, whole: Some(Box::new(answer)), ..ShortAnswer::default() }
    }
}

impl From<ShortAnswer> for Answer {
    fn from(short: ShortAnswer) -> Answer {
        let ShortAnswer { status, key, token, state, attempt, crashes, until, fresh_until, whole } =
            short;
        match whole {
            Some(answer) => *answer,
            None => {
                let bare = Answer::new(status);
                Answer { key, token, state, attempt, crashes, until, fresh_until, ..bare }
            }
        }
    }
}

/// The text that is left. `None` from any method means that it is not spelled as written above.
struct Reader<'a>(&'a str);

impl<'a> Reader<'a> {
    fn array(&mut self) -> Option<Vec<ShortAnswer>> {
        let mut answers = Vec::new();
        while self.skip(if answers.is_empty() { "[" } else { "," }) {
            let start = self.0;
            answers.push(self.short().or_else(|| self.whole(start))?);
        }
        (self.0 == "]" && !answers.is_empty()).then_some(answers)
    }

    fn whole(&mut self, start: &'a str) -> Option<ShortAnswer> {
        let mut answers = serde_json::Deserializer::from_str(start).into_iter::<Answer>();
        let answer = answers.next()?.ok()?;
        self.0 = start.get(answers.byte_offset()..)?;
        Some(answer.into())
    }

    fn short(&mut self) -> Option<ShortAnswer> {
        let short = ShortAnswer {
            status: self.field(r#"{"status":""#, |it| it.word(&STATUSES))??,
            key: self.field(r#","key":""#, |it| Key::from_hex(it.text(64)?))?,
            state: self.field(r#","state":""#, |it| it.word(&STATES))?,
            token: self.field(r#","token":"#, Reader::number)?,
            attempt: self.field(r#","attempt":"#, Reader::number)?,
            crashes: self.field(r#","crashes":"#, Reader::number)?,
            until: self.field(r#","until":""#, Reader::time)?,
            fresh_until: self.field(r#","fresh_until":""#, Reader::time)?,
            whole: None,
        };
        self.skip("}").then_some(short)
    }

    /// `Some(None)` if the field is left out.
    fn field<T>(
        &mut self,
        opening: &str,
        read: impl FnOnce(&mut Self) -> Option<T>,
    ) -> Option<Option<T>> {
        if self.skip(opening) { read(self).map(Some) } else { Some(None) }
    }

    fn word<T: Copy>(&mut self, words: &[(T, &str)]) -> Option<T> {
        let text = self.text(self.0.bytes().position(|byte| byte == b'"')?)?;
        words.iter().find(|(_, word)| *word == text).map(|(value, _)| *value)
    }

    fn time(&mut self) -> Option<Time> {
        self.text("2030-01-31T08:00:00.000Z".len())?.parse().ok()
    }

    /// The rest of a string, if it has this length.
    fn text(&mut self, len: usize) -> Option<&'a str> {
        let (text, rest) = self.0.split_at_checked(len)?;
        self.0 = rest;
        self.skip("\"").then_some(text)
    }

    fn number<T: std::str::FromStr>(&mut self) -> Option<T> {
        let (digits, rest) = self.0.split_at(self.0.bytes().position(|it| !it.is_ascii_digit())?);
        self.0 = rest;
        digits.parse().ok().filter(|_| digits == "0" || !digits.starts_with('0'))
    }

    fn skip(&mut self, text: &str) -> bool {
        self.0.strip_prefix(text).map(|rest| self.0 = rest).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn any_answer(rng: &mut fastrand::Rng) -> Answer {
        let statuses = STATUSES.map(|(status, _)| status);
        let states = STATES.map(|(state, _)| Some(state));
        let numbers = [None, None, Some(0), Some(10), Some(u32::MAX)];
        let times = [None, None, Some(Time(0)), Some(Time(1_800_000_000_120)), Some(Time::NEVER)];
        Answer {
            status: rng.choice([&statuses[..], &[Status::Stale]].concat()).unwrap(),
            key: (rng.u8(..9) > 0).then(|| Key(std::array::from_fn(|_| rng.u8(..)))),
            state: rng.choice([&states[..], &[None, Some(AnyState::Dead)]].concat()).unwrap(),
            token: rng.bool().then(|| rng.u64(..)),
            attempt: rng.choice(numbers).unwrap(),
            crashes: rng.choice(numbers).unwrap(),
            until: rng.choice(times).unwrap(),
            fresh_until: rng.choice(times).unwrap(),
            call_id: (rng.u8(..9) == 0).then(|| "a \"}, é".into()),
            ..Answer::default()
        }
    }

    #[test]
    fn the_short_cut_writes_what_serde_writes_and_is_read_back_by_it() {
        let (mut rng, mut taken) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..5_000 {
            let (answer, mut text) = (any_answer(&mut rng), Vec::new());
            answer.write(&mut text);
            assert_eq!(text, serde_json::to_vec(&answer).unwrap());
            if answer.write_short(&mut Vec::new()).is_some() {
                assert!(Reader(str::from_utf8(&text).unwrap()).short().is_some(), "{answer:?}");
                taken += 1;
            }
        }
        assert!(taken > 2_000);
    }

    #[test]
    fn the_short_cut_reads_what_serde_reads_even_from_damaged_text() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let answers: Vec<_> = (0..rng.u8(..4)).map(|_| any_answer(&mut rng)).collect();
            let mut text = serde_json::to_string(&answers).unwrap();
            for _ in 0..rng.u8(..3) {
                let at = text.floor_char_boundary(rng.usize(..=text.len()));
                let end = text.ceil_char_boundary(at + rng.usize(..2));
                let pieces = ["", " ", "0", "7", "\"", "\\", ",", "}", "]", ".", "e", "é"];
                text.replace_range(at..end, rng.choice(pieces).unwrap());
            }
            let ours = ShortAnswer::read_all(&text).ok();
            let ours = ours.map(|all| all.into_iter().map(Answer::from).collect());
            assert_eq!(ours, serde_json::from_str::<Vec<Answer>>(&text).ok(), "{text}");
        }
    }
}
