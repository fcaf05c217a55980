//! What a response means for its job.

use reqwest::{Response, StatusCode, header::RETRY_AFTER};
use serde::Serialize;

use super::{body::Body, redaction::Redactor};
use crate::{
    client::{Failure, Outcome},
    handlers::retry_after::{self, Advice},
    protocol::{Json, clip, limits},
};

const TEXT_BYTES: usize = 60 * 1024;
/// Enough to fill the text from UTF-16.
pub(super) const BODY_BYTES: usize = 2 * TEXT_BYTES + 4;
/// How much of an error page its failure quotes.
pub(super) const EXCERPT_BYTES: usize = 512;

/// The result of a job that is done.
#[derive(Serialize)]
struct Delivered<'a> {
    status: u16,
    body: &'a str,
    truncated: bool,
}

/// The outcome of a response that means "later".
pub(super) fn throttle(response: &Response) -> Option<Outcome> {
    let advice = || Advice::read(response.headers());
    let pause = match response.status().as_u16() {
        429 => advice().pause,
        503 | 529 if response.headers().contains_key(RETRY_AFTER) => advice().pause,
        // Some caches put `Retry-After` on every error, so other statuses do not count.
        403 | 420 | 503 | 529 => Some(advice()).filter(|advice| advice.says_later)?.pause,
        _ => return None,
    };
    Some(retry_after::throttled(pause))
}

pub(super) fn success(status: StatusCode, body: &Body) -> Result<Outcome, Failure> {
    let Some(whole) = &body.text else { return Ok(Outcome::done_with_dropped_result()) };
    let mut text = clip(whole, TEXT_BYTES);
    // Escapes can make a text six times as long, and a result that is too long is dropped.
    loop {
        let truncated = !body.is_whole || text.len() < whole.len();
        let result = Json::of(&Delivered { status: status.as_u16(), body: text, truncated });
        if result.len() <= limits::RESULT_BYTES {
            return Outcome::done_with(result);
        }
        text = clip(text, text.len() * 7 / 8);
    }
}

/// `advice` follows the excerpt of the error page.
pub(super) fn failure(
    status: StatusCode,
    page: &Body,
    secrets: &Redactor,
    advice: &str,
) -> Failure {
    let whole = page.text.as_deref().unwrap_or_default();
    let mut excerpt = clip(whole, EXCERPT_BYTES);
    if !page.is_whole || excerpt.len() < whole.len() {
        // Half of a secret would not be recognised.
        excerpt = excerpt.trim_end_matches(|c: char| c.is_ascii_alphanumeric());
    }
    Failure::from(match secrets.redact(excerpt.trim()).as_str() {
        "" => format!("HTTP {status}{advice}"),
        excerpt => format!("HTTP {status}: {excerpt}{advice}"),
    })
}

/// Whether a retry may get another answer. A receiver of webhooks has one URL for every event, so
/// only a status that blames the request's content says anything about this job.
pub(super) fn may_pass(status: StatusCode, is_receiver: bool) -> bool {
    match status.as_u16() {
        // 409 is how a receiver says that the same `Idempotency-Key` is still being worked on.
        408 | 409 | 425 | 500..600 => true,
        413 | 422 => false,
        _ => is_receiver,
    }
}
