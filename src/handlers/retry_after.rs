//! Which of a response's headers says how long to wait.

use jiff::Timestamp;
use reqwest::header::{DATE, HeaderMap, RETRY_AFTER};

use crate::{
    client::Outcome,
    protocol::{
        Span,
        retry_after::{parse, parse_date},
    },
};

/// What a response's headers say about trying again.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Advice {
    /// `None` if no header gives a time in the future.
    pub pause: Option<Span>,
    /// A header says that it is too early, or that a quota is spent.
    pub says_later: bool,
}

impl Advice {
    pub fn read(headers: &HeaderMap) -> Advice {
        let text = |name: &str| headers.get(name)?.to_str().ok();
        // By the server's own clock, so that it does not matter if ours differs.
        let now =
            text(DATE.as_str()).and_then(parse_date).unwrap_or_else(|| Timestamp::now().into());
        let (mut delays, mut quotas) = (Vec::new(), Vec::new());
        for (name, value) in headers {
            let (name, value) = (name.as_str(), value.to_str().unwrap_or_default());
            let is_limit = name.contains("ratelimit") || name.contains("rate-limit");
            if name.ends_with("retry-after-ms") {
                delays.extend(parse(&format!("{value}ms"), now));
            } else if name.ends_with(RETRY_AFTER.as_str()) {
                delays.extend(parse(value, now));
            } else if name == "ratelimit" {
                quotas.extend(structured_quotas(value));
            } else if is_limit && name.contains("reset") {
                // There may be several, such as `x-ratelimit-reset-tokens`, each with its count.
                let count = name.replace("reset-after", "reset").replace("reset", "remaining");
                quotas.push((text(&count), Some(value)));
            } else if is_limit && name.contains("remaining") {
                quotas.push((Some(value), None));
            }
        }
        let is_zero = |count: &str| count.trim().parse() == Ok(0.0);
        let is_spent = quotas.iter().any(|(remaining, _)| remaining.is_some_and(is_zero));
        // A quota with some left is not what refused the request.
        let resets = quotas.iter().filter(|(remaining, _)| remaining.is_none_or(is_zero));
        let reset = resets.filter_map(|&(_, reset)| parse(reset?, now)).max();
        let delay = delays.into_iter().max();
        Advice { pause: delay.or(reset), says_later: delay.is_some() || is_spent }
    }
}

/// With no `pause`, the lane backs off by itself.
pub(super) fn throttled(pause: Option<Span>) -> Outcome {
    pause.map_or_else(
        || Outcome::throttled(None::<&str>),
        |pause| Outcome::throttled_for(pause.into()),
    )
}

/// What remains of each quota in a `RateLimit` header, and when it resets. The header's drafts
/// spell it `remaining=0, reset=5` and `"name";r=0;t=5, "other";r=9;t=60`.
fn structured_quotas(header: &str) -> Vec<(Option<&str>, Option<&str>)> {
    fn parameter<'a>(text: &'a str, name: &str) -> Option<&'a str> {
        text.split([',', ';']).find_map(|it| it.trim().strip_prefix(name)?.strip_prefix('='))
    }
    let named = header.split(',').map(|quota| (parameter(quota, "r"), parameter(quota, "t")));
    named.chain([(parameter(header, "remaining"), parameter(header, "reset"))]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The server's clock shows Unix time 1,896,076,800.
    fn advice(lines: &str) -> (Option<f64>, bool) {
        let lines = lines.lines().chain(["date: Thu, 31 Jan 2030 08:00:00 GMT"]);
        let pairs = lines.map(|line| line.split_once(": ").unwrap());
        let headers = pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let advice = Advice::read(&headers.collect());
        (advice.pause.map(|pause| pause.0 as f64 / 1e3), advice.says_later)
    }

    #[test]
    fn every_header_that_asks_for_a_minute_is_read() {
        for headers in [
            "retry-after: 60",
            "retry-after: Thu, 31 Jan 2030 08:01:00 GMT",
            "retry-after-ms: 60000",
            "retry-after: 60\nx-ratelimit-remaining: 0\nx-ratelimit-reset: 900",
            "ratelimit: limit=100, remaining=0, reset=60",
            "ratelimit: \"minute\";r=0;t=60, \"day\";r=7;t=900",
            "ratelimit-remaining: 0\nratelimit-reset: 60",
            "x-ratelimit-remaining: 0\nx-ratelimit-reset: 1896076860",
            "x-rate-limit-remaining: 0\nx-rate-limit-reset: 1896076860",
            "x-ratelimit-remaining: 0\nx-ratelimit-reset-after: 60",
            "x-ratelimit-remaining-tokens: 0\nx-ratelimit-reset-tokens: 1m0s\n\
             x-ratelimit-remaining-requests: 9\nx-ratelimit-reset-requests: 1h",
        ] {
            assert_eq!(advice(headers), (Some(60.0), true), "{headers}");
        }
    }

    #[test]
    fn what_names_no_future_time_gives_no_pause() {
        for value in ["0", "-5", "soon", "inf", "NaN", "1896076700", "2030-01-31T07:00:00Z"] {
            assert_eq!(advice(&format!("retry-after: {value}")), (None, false), "{value}");
        }
        assert_eq!(advice("x-ratelimit-remaining: 9\nx-ratelimit-reset: 60"), (None, false));
        assert_eq!(advice("x-ratelimit-remaining: 0"), (None, true));
        assert_eq!(advice("x-ratelimit-reset: 60"), (Some(60.0), false));
    }
}
