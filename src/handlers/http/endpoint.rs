//! A lane's URL, headers and signing secrets, as the endpoints file gives them.
//!
//! The file is walked by hand, because serde's errors quote values, and any value may be a secret.

use std::collections::HashMap;

use reqwest::header::HeaderMap;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};
use url::Url;

use super::{headers, signature::Secret};
use crate::protocol::{check_name, clip};

#[derive(Default)]
pub(crate) struct Endpoint {
    pub url: Option<Url>,
    pub(super) secrets: Vec<Secret>,
    pub headers: HeaderMap,
}

/// Where in the file something is wrong, and what.
type Fault = (usize, String);
type Value<'a> = Spanned<DeValue<'a>>;

/// Each lane's endpoint. An error names a line, and quotes no value.
pub(crate) fn parse_all(text: &str) -> Result<HashMap<String, Endpoint>, String> {
    let lanes = DeTable::parse(text).map_err(|error| {
        (error.span().unwrap_or_default().start, format!("{}; mend the TOML", error.message()))
    });
    let endpoints = lanes.and_then(|lanes| {
        let lanes = lanes.get_ref().iter();
        lanes.map(|(lane, table)| Ok((lane_name(lane)?, Endpoint::parse(table)?))).collect()
    });
    endpoints.map_err(|(offset, cause)| {
        format!("line {}: {cause}", clip(text, offset).matches('\n').count() + 1)
    })
}

fn lane_name(name: &Spanned<impl AsRef<str>>) -> Result<String, Fault> {
    let lane = name.get_ref().as_ref();
    if lane == "*" || lane.contains("://") || check_name("lane", lane).is_err() {
        return Err(fault(name, "name one lane, such as [\"customer:7\"] or [\"example.org\"]"));
    }
    Ok(lane.to_owned())
}

impl Endpoint {
    /// Whether it receives webhooks. A lane that has only headers is an API with many resources.
    pub fn is_receiver(&self) -> bool {
        self.url.is_some() || !self.secrets.is_empty()
    }

    fn parse(table: &Value<'_>) -> Result<Endpoint, Fault> {
        let fields = table.get_ref().as_table();
        let fields = fields.ok_or_else(|| fault(table, "put this under a [\"lane\"] heading"))?;
        let mut endpoint = Endpoint::default();
        for (name, value) in fields {
            match &**name.get_ref() {
                "url" => {
                    let url = value.get_ref().as_str().and_then(|url| web_url(Url::parse(url)));
                    let url = url.ok_or_else(|| fault(value, "`url` must be an http(s) URL"))?;
                    endpoint.url = Some(url);
                }
                "secrets" => endpoint.secrets = secrets(value)?,
                "headers" => endpoint.headers = header_map(value)?,
                _ => {
                    let cure = "an endpoint takes only url, secrets and headers, and a lane with \
                                a dot needs quotes, as in [\"example.org\"]";
                    return Err(fault(name, cure));
                }
            }
        }
        Ok(endpoint)
    }
}

fn secrets(value: &Value<'_>) -> Result<Vec<Secret>, Fault> {
    let values = value.get_ref().as_array().map_or(std::slice::from_ref(value), |list| list);
    let secret = |value: &Value<'_>| {
        let secret = value.get_ref().as_str().and_then(Secret::parse);
        secret.ok_or_else(|| fault(value, "a secret must be \"whsec_\" and then its key in base64"))
    };
    values.iter().map(secret).collect()
}

fn header_map(value: &Value<'_>) -> Result<HeaderMap, Fault> {
    let cure = "`headers` must be a table of strings, such as { Authorization = \"Bearer 123\" }";
    let mut map = HeaderMap::new();
    for (name, value) in value.get_ref().as_table().ok_or_else(|| fault(value, cure))? {
        let text = value.get_ref().as_str().ok_or_else(|| fault(value, cure))?;
        headers::set(&mut map, name.get_ref(), text).map_err(|cause| fault(name, &cause))?;
    }
    Ok(map)
}

fn fault<T>(at: &Spanned<T>, cause: &str) -> Fault {
    (at.span().start, cause.to_owned())
}

pub(super) fn web_url(url: Result<Url, url::ParseError>) -> Option<Url> {
    url.ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_named_by_its_line_and_no_value_is_quoted() {
        let mistakes = [
            ("url = hunter2", "mend the TOML"),
            ("url = \"hunter2", "mend the TOML"),
            ("url = \"example.org/hunter2\"", "http(s) URL"),
            ("secret = \"hunter2\"", "takes only"),
            ("hunter2 = 1", "takes only"),
            ("secrets = [\"hunter2!\"]", "base64"),
            ("secrets = [\"whsec_\"]", "base64"),
            ("headers = \"Authorization: hunter2\"", "table of strings"),
            ("headers = { \"Authorization: hunter2\" = \"\" }", "cannot be sent"),
            ("headers = { Authorization = \"hunter2\\n2\" }", "cannot be sent"),
            ("[example.org]", "needs quotes"),
            ("[\"https://example.org/hunter2\"]", "name one lane"),
        ];
        for (line, cure) in mistakes {
            let error = parse_all(&format!("[a]\r\n{line}\r\n")).err().expect(line);
            assert!(error.starts_with("line 2: ") && error.contains(cure), "{line}: {error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
