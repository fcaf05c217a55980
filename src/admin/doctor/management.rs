//! What only the management API shows: policies, and queues that nobody consumes.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use reqwest::{Certificate, StatusCode};
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use super::{Finding, Target};
use crate::{
    admin::text::counted,
    protocol::{Namespace, listing::Overview},
};

const ANSWER_FOR: Duration = Duration::from_secs(15);
const PAGE_BYTES: usize = 16 << 20;

pub(crate) struct Management {
    url: Url,
}

#[derive(Deserialize)]
struct Page {
    items: Vec<Queue>,
    page_count: u32,
}

#[derive(Deserialize)]
struct Queue {
    name: String,
    policy: Option<String>,
    operator_policy: Option<String>,
    /// An object, an empty list, or missing until the queue has reported its statistics.
    effective_policy_definition: Option<Value>,
    messages: Option<u64>,
    consumers: Option<u64>,
}

impl Management {
    pub fn new(url: &str, target: &Target) -> Result<Management, String> {
        let unreadable = || "write --management-url as http://host:15672".to_owned();
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or_else(unreadable)?;
        url.path_segments_mut().map_err(|()| unreadable())?.pop_if_empty().extend([
            "api",
            "queues",
            target.broker.vhost(),
        ]);
        url.set_fragment(None);
        Ok(Management { url })
    }

    pub async fn check(&self, target: &Target, leader: Option<&Overview>) -> Result<Vec<Finding>> {
        // Before RabbitMQ 4, a delivery limit of -1 drops a message at its first return.
        let allows_no_limit =
            target.broker.product().await.is_ok_and(|[_, it]| !it.starts_with("3."));
        let mut findings = Vec::new();
        for number in 1.. {
            let Page { items, page_count } = self.page(target, number).await?;
            findings.extend(
                items
                    .iter()
                    .flat_map(|queue| queue.judge(&target.namespace, leader, allows_no_limit)),
            );
            if number >= page_count {
                break;
            }
        }
        if findings.is_empty() {
            findings.push(Finding::ok("none trims the journal or drops jobs"));
        }
        Ok(findings)
    }

    async fn page(&self, target: &Target, number: u32) -> Result<Page> {
        #[expect(deprecated, reason = "the other provider needs cmake to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let authority = target.broker.authority().unwrap_or_default();
        // A proxy would see the password.
        let client = reqwest::Client::builder().no_proxy().timeout(ANSWER_FOR);
        let client = match self.url.scheme() == "https" && authority.is_empty() {
            true => client,
            false => client.tls_certs_only(Certificate::from_pem_bundle(authority.as_bytes())?),
        };
        let mut url = self.url.clone();
        url.query_pairs_mut().extend_pairs([
            ("name", &*format!(r"^{}\.(journal|tail\.[ab]|rpc|work\..+)$", target.namespace)),
            ("use_regex", "true"),
            ("page_size", "500"),
            ("page", &number.to_string()),
        ]);
        let mut request = client.build()?.get(url);
        if let Some((user, password)) =
            target.broker.login().filter(|_| self.url.username().is_empty())
        {
            request = request.basic_auth(user, Some(password));
        }
        let failed = |error: reqwest::Error| {
            anyhow::Error::new(error.without_url()).context("cannot reach the management API")
        };
        let mut response = request.send().await.map_err(failed)?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::UNAUTHORIZED => {
                bail!("the management API refuses the user; give it the tag `monitoring`")
            }
            status => bail!("the management API says {status}; check --management-url"),
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(failed)?
            && body.len() < PAGE_BYTES
        {
            body.extend(chunk);
        }
        serde_json::from_slice(&body).context("that is not the management API's answer")
    }
}

impl Queue {
    fn judge(
        &self,
        namespace: &Namespace,
        leader: Option<&Overview>,
        allows_no_limit: bool,
    ) -> Vec<Finding> {
        let Some(definition) = &self.effective_policy_definition else {
            let why = format!("{} has not reported its policy yet", self.name);
            return vec![Finding::unchecked(why, Some("try again in a few seconds"))];
        };
        let settings = BTreeMap::<String, Value>::deserialize(definition).unwrap_or_default();
        let policies = [&self.policy, &self.operator_policy].into_iter().flatten();
        let policies = policies.map(String::as_str).filter(|name| !name.is_empty());
        let policies = policies.collect::<Vec<_>>().join(" or ");
        let rejects = settings.get("overflow").is_some_and(|overflow| overflow == "reject-publish");
        let (is_journal, is_work) =
            (self.name == namespace.journal(), namespace.worker_of(&self.name).is_some());
        let is_tail = namespace.tail().contains(&self.name);
        let harm = |key: &str, value: &Value| match key {
            "max-age" if is_journal => Some("an idle namespace would lose its state".into()),
            "max-length-bytes" if is_journal => too_small(value.as_u64()?, leader),
            _ if is_journal => None,
            "expires" => Some("the queue would be deleted while nobody consumes it".into()),
            "message-ttl" | "max-length" | "max-length-bytes" if is_tail => {
                Some("a power cut could lose the latest changes".into())
            }
            "delivery-limit" if *value == -1 && allows_no_limit => None,
            _ if key.starts_with("delayed-retry-") && *value != "disabled" => {
                Some("the broker would hold back what a worker or a leader had when it died".into())
            }
            "message-ttl" | "delivery-limit" if is_work => Some("jobs would be dropped".into()),
            "max-length" | "max-length-bytes" if is_work && !rejects => {
                Some("the oldest jobs would be dropped".into())
            }
            _ => None,
        };
        let problem = |(key, value): (&String, &Value)| {
            Some(Finding::problem(
                format!("a policy sets {key} to {value} on {}: {}", self.name, harm(key, value)?),
                format!(
                    "narrow the pattern of the policy {policies}, so that it spares {namespace}.*"
                ),
            ))
        };
        let mut findings: Vec<_> = settings.iter().filter_map(problem).collect();
        if let (Some(worker), Some(jobs @ 1..), Some(0)) =
            (namespace.worker_of(&self.name), self.messages, self.consumers)
        {
            findings.push(Finding::warning(
                format!("{} holds {}, and nobody consumes it", self.name, counted(jobs, "job")),
                format!("start a worker of the kind {worker}"),
            ));
        }
        findings
    }
}

/// The journal must keep the last complete sweep while the next is written, and all between.
fn too_small(retention: u64, leader: Option<&Overview>) -> Option<String> {
    let stored = leader?.max_stored_bytes;
    (retention / 8 < stored).then(|| {
        let (retention, stored) = (ByteSize(retention), ByteSize(stored));
        format!("the journal keeps {retention}, less than 8 times --max-stored ({stored})")
    })
}
