//! Moments and durations, to the millisecond.

use std::{
    fmt,
    ops::{Add, Sub},
    str::FromStr,
    time::{Duration, SystemTime},
};

use jiff::{SignedDuration, SpanRelativeTo, Timestamp, fmt::temporal::Pieces};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Milliseconds since 1970. RFC 3339 in JSON, a number in the journal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Time(pub u64);

/// Milliseconds. Seconds or text in JSON, a number in the journal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Span(pub u64);

impl Time {
    /// Later than any deadline: the end of a pause that has none.
    pub const NEVER: Time = Time(u64::MAX);

    pub fn micros(self) -> u64 {
        self.0.saturating_mul(1_000)
    }

    pub fn timestamp(self) -> Timestamp {
        i64::try_from(self.0)
            .ok()
            .and_then(|millis| Timestamp::from_millisecond(millis).ok())
            .unwrap_or(Timestamp::MAX)
    }
}

impl Span {
    pub const ZERO: Span = Span(0);
    pub const MAX: Span = Span::hours(100 * 365 * 24);

    pub const fn seconds(count: u64) -> Span {
        Span(count * 1_000)
    }

    pub const fn hours(count: u64) -> Span {
        Span::seconds(count * 3_600)
    }

    /// `self` doubled `times` times, up to `cap`.
    pub fn doubled(self, times: u32, cap: Span) -> Span {
        Span(self.0.saturating_mul(1 << times.min(62))).min(cap)
    }

    fn from_seconds(seconds: f64) -> Result<Span, String> {
        // Rounded to the microsecond first, or 1.1 s would become 1,101 ms.
        let millis = ((seconds * 1e6).round() / 1e3).ceil();
        if seconds < 0.0 {
            Err("a duration cannot be negative; use 0 or more".into())
        } else if millis <= Span::MAX.0 as f64 {
            Ok(Span(millis as u64))
        } else {
            Err("a duration can be at most 100 years".into())
        }
    }
}

impl Add<Span> for Time {
    type Output = Time;

    fn add(self, span: Span) -> Time {
        Time(self.0.saturating_add(span.0))
    }
}

/// Zero when the clock has gone back.
impl Sub for Time {
    type Output = Span;

    fn sub(self, earlier: Time) -> Span {
        Span(self.0.saturating_sub(earlier.0))
    }
}

impl From<Timestamp> for Time {
    fn from(timestamp: Timestamp) -> Time {
        Time(timestamp.as_millisecond().try_into().unwrap_or(0))
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Time {
        let elapsed = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Time(elapsed.as_millis().try_into().unwrap_or(u64::MAX))
    }
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> SystemTime {
        SystemTime::UNIX_EPOCH + time.timestamp().as_duration().unsigned_abs()
    }
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Span {
        let millis = duration.as_nanos().div_ceil(1_000_000);
        Span(millis.try_into().unwrap_or(u64::MAX)).min(Span::MAX)
    }
}

impl From<Span> for Duration {
    fn from(span: Span) -> Duration {
        Duration::from_millis(span.0)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3}", self.timestamp())
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let millis = self.0.try_into().unwrap_or(i64::MAX);
        write!(f, "{:#}", SignedDuration::from_millis(millis))
    }
}

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Time, String> {
        text.parse::<Timestamp>().map(Time::from).map_err(|_| {
            let is_well_formed = Pieces::parse(text).is_ok_and(|pieces| pieces.offset().is_some());
            match is_well_formed {
                true => format!("a time can be at most {:.0}", Timestamp::MAX),
                false => "expected an RFC 3339 time, such as \"2030-01-31T08:00:00Z\"".into(),
            }
        })
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Span, String> {
        let seconds = text.parse().ok().or_else(|| {
            let span: jiff::Span = text.parse().ok()?;
            // A year counts as in the limit of 100 years. A month has no such length.
            let days = i64::from(span.get_years()) * 365 + i64::from(span.get_days());
            let span = span.years(0).try_days(days).ok()?;
            let duration = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
            Some(duration.as_secs_f64())
        });
        Span::from_seconds(seconds.ok_or_else(|| format!("expected {A_DURATION}"))?)
    }
}

const A_DURATION: &str =
    "a duration of up to 100 years: seconds, or text such as \"500ms\", \"15m\" or \"14d\"";

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            serializer.serialize_u64(self.0)
        }
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Time, D::Error> {
        if deserializer.is_human_readable() {
            super::json::Text::deserialize(deserializer)?.0.parse().map_err(de::Error::custom)
        } else {
            u64::deserialize(deserializer).map(Time)
        }
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (serializer.is_human_readable(), self.0 % 1_000) {
            (false, _) => serializer.serialize_u64(self.0),
            (true, 0) => serializer.serialize_u64(self.0 / 1_000),
            (true, _) => serializer.serialize_f64(self.0 as f64 / 1e3),
        }
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Span, D::Error> {
        if deserializer.is_human_readable() {
            deserializer.deserialize_any(SecondsOrText)
        } else {
            u64::deserialize(deserializer).map(Span)
        }
    }
}

struct SecondsOrText;

impl de::Visitor<'_> for SecondsOrText {
    type Value = Span;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(A_DURATION)
    }

    fn visit_f64<E: de::Error>(self, seconds: f64) -> Result<Span, E> {
        Span::from_seconds(seconds).map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, seconds: u64) -> Result<Span, E> {
        self.visit_f64(seconds as f64)
    }

    fn visit_i64<E: de::Error>(self, seconds: i64) -> Result<Span, E> {
        self.visit_f64(seconds as f64)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Span, E> {
        text.parse().map_err(E::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_seconds_or_text() {
        let read = |json| serde_json::from_str::<Span>(json).ok().map(|span| span.0);
        assert_eq!(read("1.1"), Some(1_100));
        assert_eq!(read("0.0001"), Some(1));
        assert_eq!(read("\"15m\""), Some(900_000));
        assert_eq!(read("\"1h 30m\""), Some(5_400_000));
        assert_eq!(read("\"14d\""), Some(14 * 86_400_000));
        for bad in ["-1", "1e30", "\"-5m\"", "\"NaN\"", "\"soon\"", "\"1 month\"", "true"] {
            assert_eq!(read(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_time_or_a_duration_past_its_limit_is_told_the_limit() {
        assert_eq!("100y".parse(), Ok(Span::MAX));
        for long in ["101y", "36501d", "1e30", "99999y"] {
            assert!(long.parse::<Span>().unwrap_err().contains("100 years"), "{long}");
        }
        let refusal = |text: &str| text.parse::<Time>().unwrap_err();
        assert_eq!(refusal("9999-12-31T00:00:00Z"), "a time can be at most 9999-12-30T22:00:00Z");
        assert!(refusal("2030-01-31T08:00:00").contains("RFC 3339"));
    }

    #[test]
    fn times_are_utc_to_the_millisecond() {
        let time: Time = "2030-01-31T09:00:00+01:00".parse().unwrap();
        assert_eq!(time.to_string(), "2030-01-31T08:00:00.000Z");
    }
}
