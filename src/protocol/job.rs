//! The job: a work, its payload and its options.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Deserializer, Serialize};

use super::{
    Json, Key, Refusal, Span, Time, clip,
    fields::{Fields, explain},
    limits,
    trace::check_traceparent,
    web::WebAddress,
};

/// A work, with its payload and options.
///
/// Two jobs are the same work when their `worker`, `processor` and `url` agree.
///
/// It serializes as the protocol's JSON. Deserializing refuses an unknown field, so that a typo
/// never passes; read a job from a queue with [`from_delivery`](Job::from_delivery) instead.
///
/// ```
/// use std::time::Duration;
///
/// let job = warrener::Job::new("https://example.org/")
///     .worker("crawler")
///     .fresh_for(Duration::from_secs(3600));
/// assert_eq!(job.worker, "crawler");
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[cfg_attr(test, schemars(description = "A work, with its payload and options."))]
#[serde(deny_unknown_fields)]
pub struct Job {
    /// Any text that names the thing: a URL, or `invoice:42`.
    pub url: String,
    /// The kind of worker that does it.
    #[serde(default = "default_worker", deserialize_with = "worker_or_null")]
    #[serde(skip_serializing_if = "is_default_worker")]
    pub worker: String,
    /// What is done to it, where one kind of worker does several things.
    #[serde(
        default,
        deserialize_with = "default_if_null",
        skip_serializing_if = "String::is_empty"
    )]
    pub processor: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) exact: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) payload: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) fresh_for: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) lane: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) delay: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) attempts: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) backoff: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) max_backoff: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) run_for: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) retry_for: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) priority: Option<i8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) run_again: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) cost: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) replace: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) max_delay: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) queue: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) traceparent: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tracestate: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) raw: Option<Box<Raw>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) ticket: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) previous: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) previous_dropped: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) flow: Option<Json>,
    /// What a newer coordinator delivered with it, which goes back as it came.
    #[serde(flatten, skip_deserializing)]
    #[cfg_attr(test, schemars(skip))]
    pub(crate) unknown: BTreeMap<String, Json>,
}

/// A message to publish in place of a job's JSON, for consumers with a format of their own.
///
/// ```
/// use warrener::{Job, Raw};
///
/// let message = Raw::new("resize 42").content_type("text/plain").header("tenant", "acme");
/// let job = Job::new("photo:42").queue("legacy.resize").raw(message);
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[cfg_attr(test, schemars(description = "A message to publish in place of a job's JSON."))]
#[serde(deny_unknown_fields)]
pub struct Raw {
    body: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) content_type: Option<String>,
    #[serde(
        default,
        deserialize_with = "default_if_null",
        skip_serializing_if = "BTreeMap::is_empty"
    )]
    pub(crate) headers: BTreeMap<String, String>,
}

const FIELDS: &str = "url worker processor exact payload fresh_for lane delay at attempts backoff \
    max_backoff run_for retry_for priority run_again cost replace max_delay queue traceparent \
    tracestate raw ticket previous previous_dropped flow";

fn default_worker() -> String {
    "default".into()
}

fn worker_or_null<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_else(default_worker))
}

pub(crate) fn default_if_null<'de, D, T>(from: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

fn is_default_worker(worker: &str) -> bool {
    worker == "default"
}

impl Job {
    /// A job for the worker `default`, with every option at its default.
    pub fn new(url: impl Into<String>) -> Job {
        Job {
            url: url.into(),
            worker: default_worker(),
            processor: String::new(),
            exact: None,
            payload: None,
            fresh_for: None,
            lane: None,
            delay: None,
            at: None,
            attempts: None,
            backoff: None,
            max_backoff: None,
            run_for: None,
            retry_for: None,
            priority: None,
            run_again: None,
            cost: None,
            replace: None,
            max_delay: None,
            queue: None,
            traceparent: None,
            tracestate: None,
            raw: None,
            ticket: None,
            previous: None,
            previous_dropped: None,
            flow: None,
            unknown: BTreeMap::new(),
        }
    }

    /// The kind of worker: 1 to 100 of `A-Z a-z 0-9 _ . -`. Part of the key. Default: `default`.
    #[must_use]
    pub fn worker(self, worker: impl Into<String>) -> Job {
        Job { worker: worker.into(), ..self }
    }

    /// What is done to the URL. Part of the key. Default: empty.
    #[must_use]
    pub fn processor(self, processor: impl Into<String>) -> Job {
        Job { processor: processor.into(), ..self }
    }

    /// Keys on the URL as written. By default, spellings of one http(s) URL are one work.
    #[must_use]
    pub fn exact(self) -> Job {
        Job { exact: Some(true), ..self }
    }

    /// Up to 256 KiB for the worker. It is not part of the key: a duplicate's payload is dropped.
    ///
    /// # Errors
    ///
    /// If the payload cannot be written as JSON.
    pub fn payload(self, payload: impl Serialize) -> serde_json::Result<Job> {
        Ok(Job { payload: Some(Json::encode(&payload)?), ..self })
    }

    /// How long after `done` the work is refused. Default: the coordinator's, 24 hours.
    #[must_use]
    pub fn fresh_for(self, duration: Duration) -> Job {
        Job { fresh_for: Some(duration.into()), ..self }
    }

    /// What it shares limits and pauses with. Default: an http(s) URL's host, else nothing.
    #[must_use]
    pub fn lane(self, lane: impl Into<String>) -> Job {
        Job { lane: Some(lane.into()), ..self }
    }

    /// Holds it for this long after it is submitted. Replaces [`at`](Job::at).
    #[must_use]
    pub fn delay(self, duration: Duration) -> Job {
        Job { delay: Some(duration.into()), at: None, ..self }
    }

    /// Holds it until then, by the coordinator's clock. Replaces [`delay`](Job::delay).
    #[must_use]
    pub fn at(self, time: SystemTime) -> Job {
        Job { at: Some(time.into()), delay: None, ..self }
    }

    /// Failures before it is dead. Crashes and throttles do not count. Default: 10.
    #[must_use]
    pub fn attempts(self, attempts: u32) -> Job {
        Job { attempts: Some(attempts), ..self }
    }

    /// The first retry's delay, which then doubles, each time within ±25 %. Default: 1 s.
    #[must_use]
    pub fn backoff(self, duration: Duration) -> Job {
        Job { backoff: Some(duration.into()), ..self }
    }

    /// The longest delay between retries. Default: 1 hour.
    #[must_use]
    pub fn max_backoff(self, duration: Duration) -> Job {
        Job { max_backoff: Some(duration.into()), ..self }
    }

    /// The longest run. Past it the claim is revoked and an attempt is spent. Default: no limit,
    /// so a handler that hangs in a live process keeps its job.
    #[must_use]
    pub fn run_for(self, duration: Duration) -> Job {
        Job { run_for: Some(duration.into()), ..self }
    }

    /// From its first start, how long it may be put back before it is dead. Default: 24 hours.
    #[must_use]
    pub fn retry_for(self, duration: Duration) -> Job {
        Job { retry_for: Some(duration.into()), ..self }
    }

    /// From -9 to 9. Of a lane's waiting jobs, the highest goes first. Default: 0.
    #[must_use]
    pub fn priority(self, priority: i8) -> Job {
        Job { priority: Some(priority), ..self }
    }

    /// If the work is running when this is submitted, it runs once more afterwards, with the
    /// newest such job. By default that submit is a duplicate.
    #[must_use]
    pub fn run_again(self) -> Job {
        Job { run_again: Some(true), ..self }
    }

    /// How much of its lane's rate a start spends, such as an API's tokens. Default: 1.
    #[must_use]
    pub fn cost(self, cost: f64) -> Job {
        Job { cost: Some(cost), ..self }
    }

    /// If the work is waiting to start, this job takes the older one's place. With a
    /// [`delay`](Job::delay), which then counts afresh, that makes a debounce.
    #[must_use]
    pub fn replace(self) -> Job {
        Job { replace: Some(true), ..self }
    }

    /// The longest that delays may hold the work back, counted from the first of the jobs that
    /// [`replace`](Job::replace) each other. Default: no limit.
    #[must_use]
    pub fn max_delay(self, duration: Duration) -> Job {
        Job { max_delay: Some(duration.into()), ..self }
    }

    /// Where it is published, which the coordinator's `--allow-queue` must allow.
    /// Default: its worker's queue.
    #[must_use]
    pub fn queue(self, queue: impl Into<String>) -> Job {
        Job { queue: Some(queue.into()), ..self }
    }

    /// The W3C trace context of its producer, which [each run](crate::Run::traceparent) is given.
    /// It is not part of the key.
    #[must_use]
    pub fn trace(self, traceparent: impl Into<String>, tracestate: Option<String>) -> Job {
        Job { traceparent: Some(traceparent.into()), tracestate, ..self }
    }

    /// Publishes this in place of the job's JSON. Its consumer gets no ticket.
    #[must_use]
    pub fn raw(self, raw: Raw) -> Job {
        Job { raw: Some(Box::new(raw)), ..self }
    }
}

impl Job {
    /// Reads a job and checks what names its work, which is all that most calls use.
    pub(crate) fn parse(json: &Json) -> Result<Job, Refusal> {
        if !json.text().starts_with('{') {
            return Err(Refusal::bad("a job is an object, such as {\"url\":\"invoice:42\"}"));
        }
        let job: Job = json.decode().map_err(|error| {
            // Tracking the path is slow, so only a job that has failed pays for it.
            let mut again = serde_json::Deserializer::from_str(json.text());
            let path = serde_path_to_error::deserialize::<_, Job>(&mut again)
                .map_or_else(|error| error.path().to_string(), |_| String::new());
            let path = format!("job.{}", clip(&path, 64));
            Refusal::bad(format!("`{}`: {}", path.trim_end_matches('.'), explain(&error)))
        })?;
        check_url(&job.url)?;
        check_size("processor", job.processor.len(), limits::NAME_BYTES)?;
        check_worker(&job.worker)?;
        Ok(job)
    }

    /// Keeps the fields that this version does not know, instead of refusing them.
    pub(crate) fn read_leniently(text: &[u8]) -> serde_json::Result<Job> {
        let fields: BTreeMap<String, Json> = serde_json::from_slice(text)?;
        let (known, unknown): (BTreeMap<_, _>, _) =
            fields.into_iter().partition(|(name, _)| FIELDS.split(' ').any(|field| field == name));
        Ok(Job { unknown, ..Json::of(&known).decode()? })
    }

    /// Checks the rest, for calls that keep the job.
    pub(crate) fn check_options(&self) -> Result<(), Refusal> {
        let payload = self.payload.as_ref().map_or(0, Json::len);
        check_size("payload", payload, limits::PAYLOAD_BYTES)?;
        self.lane.iter().try_for_each(|lane| check_name("lane", lane))?;
        self.queue.iter().try_for_each(|queue| check_name("queue", queue))?;
        self.traceparent.iter().try_for_each(|parent| check_traceparent(parent))?;
        check_size(
            "tracestate",
            self.tracestate.as_ref().map_or(0, String::len),
            limits::HEADER_BYTES,
        )?;
        self.raw.iter().try_for_each(|raw| raw.check())?;
        let fault = if self.lane.as_deref() == Some("*") {
            "`lane` \"*\" stands for every lane; name one"
        } else if self.delay.is_some() && self.at.is_some() {
            "a job takes `delay` or `at`, not both"
        } else if self.attempts == Some(0) {
            "`attempts` is 0; use 1 for a job that is never retried"
        } else if self.run_for == Some(Span::ZERO) {
            "`run_for` is 0; leave it out for no limit"
        } else if self.cost.is_some_and(|cost| !(cost > 0.0 && cost <= limits::COST)) {
            "`cost` is out of range; use a number above 0, up to a trillion"
        } else if self.priority.is_some_and(|priority| !(-9..=9).contains(&priority)) {
            "`priority` is out of range; use -9 to 9"
        } else {
            return Ok(());
        };
        Err(Refusal::bad(fault))
    }

    /// Its key and its lane, which share the cost of parsing the URL.
    pub(crate) fn locate(&self) -> (Key, Option<String>) {
        self.locate_url(&self.url)
    }

    /// The same, for a job that differs from this one only in its URL.
    pub(crate) fn locate_url<L: for<'a> From<&'a str>>(&self, url: &str) -> (Key, Option<L>) {
        let web = WebAddress::parse(url);
        let name = web.as_ref().filter(|_| self.exact != Some(true)).map_or(url, WebAddress::page);
        let lane = WebAddress::lane_of(web.as_ref(), self.lane.as_deref());
        (Key::of(&self.worker, &self.processor, name), lane)
    }

    /// A job's text without the named fields, and with `added` at its end. The rest is unchanged.
    pub(crate) fn amend(json: &Json, removed: &[&str], added: &[(&str, &str)]) -> Json {
        let mut text = String::with_capacity(json.len() + 32);
        match (!removed.is_empty()).then(|| json.decode::<Fields<'_>>()) {
            Some(Ok(Fields(fields))) => {
                for (name, value) in fields.iter().filter(|(name, _)| !removed.contains(&&*name.0))
                {
                    let opening = if text.is_empty() { "{\"" } else { ",\"" };
                    text.extend([opening, &name.0, "\":", value.get()]);
                }
            }
            _ => text.push_str(json.text().strip_suffix('}').unwrap_or_default()),
        }
        text.extend(added.iter().flat_map(|&(name, value)| [",\"", name, "\":", value]));
        text.push('}');
        Json::from_text(text).unwrap_or_else(|_| json.clone())
    }
}

impl Raw {
    /// A message with this body, of at most 256 KiB.
    pub fn new(body: impl AsRef<[u8]>) -> Raw {
        Raw { body: BASE64_STANDARD.encode(body), content_type: None, headers: BTreeMap::new() }
    }

    /// Its content type. Default: none.
    #[must_use]
    pub fn content_type(self, content_type: impl Into<String>) -> Raw {
        Raw { content_type: Some(content_type.into()), ..self }
    }

    /// Adds a header. `CC`, `BCC` and `x-*` are refused, because the broker acts on them.
    #[must_use]
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Raw {
        self.headers.insert(name.into(), value.into());
        self
    }

    pub(crate) fn body(&self) -> Result<Vec<u8>, Refusal> {
        let not_base64 = |_| Refusal::bad("`raw.body` is not base64; use the padded standard kind");
        BASE64_STANDARD.decode(&self.body).map_err(not_base64)
    }

    fn check(&self) -> Result<(), Refusal> {
        check_size("raw.body", self.body()?.len(), limits::PAYLOAD_BYTES)?;
        let content_type = self.content_type.as_ref().map_or(0, String::len);
        check_size("raw.content_type", content_type, limits::NAME_BYTES)?;
        let bytes = self.headers.iter().map(|(name, value)| name.len() + value.len()).sum();
        check_size("raw.headers", bytes, limits::HEADER_BYTES)?;
        for name in self.headers.keys() {
            check_name("raw.headers", name)?;
            let lower = name.to_ascii_lowercase();
            if lower == "cc" || lower == "bcc" || lower.starts_with("x-") {
                let message =
                    format!("the broker acts on the header `{name}`; give it another name");
                return Err(Refusal::bad(message));
            }
        }
        Ok(())
    }
}

fn check_size(field: &str, bytes: usize, limit: usize) -> Result<(), Refusal> {
    if bytes <= limit {
        return Ok(());
    }
    Err(Refusal::too_large(format!("`{field}` has {bytes} bytes; shorten it to {limit}")))
}

pub(crate) fn check_url(url: &str) -> Result<(), Refusal> {
    if url.is_empty() {
        return Err(Refusal::bad("`url` is empty; name the thing to work on"));
    }
    check_size("url", url.len(), limits::URL_BYTES)
}

pub(crate) fn check_name(field: &str, name: &str) -> Result<(), Refusal> {
    if name.is_empty() {
        return Err(Refusal::bad(format!("`{field}` is empty; give it a name")));
    }
    check_size(field, name.len(), limits::NAME_BYTES)
}

pub(crate) fn check_worker(worker: &str) -> Result<(), Refusal> {
    check_size("worker", worker.len(), limits::WORKER_BYTES)?;
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'.' | b'-');
    if worker.is_empty() || !worker.bytes().all(allowed) {
        return Err(Refusal::bad("`worker` names a queue, so use 1 to 100 of A-Z a-z 0-9 _ . -"));
    }
    Ok(())
}

#[test]
fn a_null_field_is_as_if_it_were_left_out() {
    for field in FIELDS.split(' ').skip(1) {
        let json = Json::from_text(format!(r#"{{"url":"a","{field}":null}}"#)).unwrap();
        assert_eq!(Job::parse(&json), Ok(Job::new("a")), "{field}");
        let label = super::Label::of(&json);
        assert_eq!([label.url, label.worker, label.processor], ["a", "default", ""], "{field}");
    }
}

#[test]
fn the_list_of_fields_is_whole() {
    let refusal = serde_json::from_str::<Job>(r#"{"new":1}"#).unwrap_err().to_string();
    let expected = refusal.split('`').skip(3).step_by(2);
    assert!(expected.eq(FIELDS.split(' ')), "{refusal}");
}
