//! The compact calls `submit_urls` and `done_urls`: one job's fields, a list of URLs, and a letter
//! of answer for each.

use serde::{Deserialize, Serialize};

use super::{Answer, Job, Json, Key, State, Status, Time, answer::BUSY};

/// The letter of a `duplicate` in each state. Its capital is that of an `accepted`.
const STATES: [(State, char); 5] = [
    (State::Queued, 'q'),
    (State::Held, 'h'),
    (State::Running, 'r'),
    (State::Done, 'd'),
    (State::Dead, 'x'),
];
const ACCEPTED: char = 'a';
const OK: char = 'o';
const ERROR: char = 'e';
/// Another caller has requested the work. Nothing has changed, and a call of its own will wait.
const ASK_ALONE: char = '?';

/// The answers for a list of URLs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct Each {
    /// One for each URL.
    letters: String,
    /// One for each letter but `o`, `e` and `?`.
    keys: Vec<Key>,
    /// One for each `d`, in milliseconds since 1970.
    fresh_until: Vec<u64>,
    /// One for each `e`.
    errors: Vec<Answer>,
}

impl Each {
    /// Returns whether a letter says it.
    pub fn push(&mut self, answer: &Answer) -> bool {
        let state = STATES.iter().find(|(state, _)| answer.state == Some((*state).into()));
        let letter = match (answer.status, state) {
            (Status::Ok, _) => OK,
            (Status::Error, _) => ERROR,
            (Status::Accepted, None) => ACCEPTED,
            (Status::Accepted, Some((_, letter))) => letter.to_ascii_uppercase(),
            (Status::Duplicate, Some((_, letter))) => *letter,
            _ => ASK_ALONE,
        };
        self.letters.push(letter);
        self.keys.extend(answer.key.filter(|_| !matches!(letter, OK | ERROR | ASK_ALONE)));
        self.errors.extend((letter == ERROR).then(|| answer.clone()));
        self.fresh_until.extend(answer.fresh_until.filter(|_| letter == 'd').map(|time| time.0));
        letter != ASK_ALONE
    }

    /// Why the first URL that had no effect had none.
    pub(super) fn refusal(&self) -> Option<String> {
        let busy = || self.letters.contains(ASK_ALONE).then(|| BUSY.into());
        self.errors.first().and_then(Answer::refusal).or_else(busy)
    }

    /// `None` for a URL that needs a call of its own.
    pub fn answers(self) -> impl Iterator<Item = Option<Answer>> {
        let (mut keys, mut times) = (self.keys.into_iter(), self.fresh_until.into_iter());
        let mut errors = self.errors.into_iter();
        self.letters.into_bytes().into_iter().map(char::from).map(move |letter| match letter {
            OK => Some(Answer::new(Status::Ok)),
            ERROR => errors.next(),
            ACCEPTED => Some(Answer::about(Status::Accepted, keys.next()?)),
            _ => {
                let (state, _) = STATES.iter().find(|it| it.1 == letter.to_ascii_lowercase())?;
                let status =
                    if letter.is_lowercase() { Status::Duplicate } else { Status::Accepted };
                let fresh_until = (letter == 'd').then(|| times.next().map(Time)).flatten();
                Some(Answer { fresh_until, ..Answer::about(status, keys.next()?).in_state(*state) })
            }
        })
    }
}

impl Job {
    /// All its fields but its `url`, which must be empty.
    pub(crate) fn shared(&self) -> Json {
        let whole = Json::of(self);
        let rest = whole.text().trim_start_matches(r#"{"url":"""#).trim_start_matches(',');
        Json::from_text(format!("{{{rest}")).unwrap_or(whole)
    }

    /// The job that has this URL and the `shared` fields. If those are no object, it is not one either.
    pub(crate) fn with_url(shared: &Json, url: &str) -> Json {
        let Some(rest) = shared.text().strip_prefix('{') else { return shared.clone() };
        let comma = if rest.trim_start().starts_with('}') { "" } else { "," };
        let url = serde_json::to_string(url).unwrap_or_default();
        Json::from_text([r#"{"url":"#, &url, comma, rest].concat())
            .unwrap_or_else(|_| shared.clone())
    }
}

#[test]
fn a_job_is_the_same_after_its_url_is_taken_out_and_put_back() {
    for shared in [Job::new(""), Job::new("").worker("w").payload([r#"{"url":""#]).unwrap()] {
        let job = Job { url: "a \"b\"".into(), ..shared.clone() };
        assert_eq!(Job::with_url(&shared.shared(), &job.url), Json::of(&job));
    }
}
