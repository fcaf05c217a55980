//! A polite crawler: it stays under its first URL, obeys robots.txt, and backs off on a 429.
//!
//! ```sh
//! cargo run --example crawler -- https://example.org/docs/ [DEPTH]
//! ```
//!
//! Start it several times, or kill it and start it again: the copies share one crawl.

use std::{env, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use reqwest::{Response, header, redirect};
use scraper::{Html, Selector};
use sha2::{Digest, Sha256};
use texting_robots::Robot;
use url::{Position, Url};
use warrener::{Client, Failure, FlowState, Group, Job, Limit, Outcome, Run, Worker};

const AGENT: &str = "warrener-example";
const MAX_PAGE_BYTES: usize = 5 << 20;

struct Crawl {
    /// Names its group and its kind of worker, so that no other crawl takes or counts its pages.
    id: String,
    scope: Url,
    robots: Robot,
    http: reqwest::Client,
}

#[tokio::main]
async fn main() -> Result<()> {
    let first: Url = env::args().nth(1).context("usage: crawler URL [DEPTH]")?.parse()?;
    let depth: u32 = env::args().nth(2).map_or(Ok(3), |depth| depth.parse())?;
    let client = Client::from_env().await?;
    let crawl = Arc::new(Crawl::new(&first).await?);

    // A page's lane is its host, and a lane's limits hold across all copies.
    let host = &first[Position::BeforeHost..Position::AfterPort];
    let delay = crawl.robots.delay.filter(|&seconds| seconds > 0.0).unwrap_or(0.1);
    client.limit(host, Limit::new().rate(1.0 / f64::from(delay)).concurrency(4)).await?;
    crawl.add(&client, vec![first], depth).await?;

    let visitor = crawl.clone();
    let worker = Worker::new(&client, &crawl.id).concurrency(4);
    tokio::select! {
        stopped = worker.run(move |job| visitor.clone().visit(job)) => stopped?,
        finished = crawl.finish(&client) => finished?,
    }
    client.close().await;
    Ok(())
}

impl Crawl {
    async fn new(first: &Url) -> Result<Crawl> {
        // reqwest does this itself when it has its default features.
        #[expect(deprecated)]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let http = || reqwest::Client::builder().user_agent(AGENT).timeout(Duration::from_secs(30));
        let robots = http().build()?.get(first.join("/robots.txt")?).send().await?;
        let rules = match robots.status().as_u16() {
            400..429 => String::new(),
            _ => text(robots.error_for_status()?).await?,
        };
        Ok(Crawl {
            id: format!("crawler.{}", hex::encode(&Sha256::digest(first.as_str())[..8])),
            scope: first.join(".")?,
            robots: Robot::new(AGENT, rules.as_bytes())?,
            // A redirect is treated as a link, so that scope and robots.txt apply to it.
            http: http().redirect(redirect::Policy::none()).build()?,
        })
    }

    /// Adds pages to the crawl's group, which closes itself when all its pages have ended.
    async fn add(&self, client: &Client, urls: Vec<Url>, depth: u32) -> Result<()> {
        let mut jobs = Vec::new();
        for url in urls.iter().map(Url::as_str).filter(|url| url.len() <= 2_000) {
            if url.starts_with(self.scope.as_str()) && self.robots.allowed(url) {
                jobs.push(Job::new(url).worker(&self.id).attempts(3).payload(depth)?);
            }
        }
        client.group(Group::new(&self.id, jobs).auto_close()).await?;
        Ok(())
    }

    async fn visit(self: Arc<Self>, job: Run) -> Result<Outcome, Failure> {
        let page = self.http.get(job.url()).send().await?;
        let (url, status) = (page.url().clone(), page.status());
        let header = |name| page.headers().get(name).and_then(|value| value.to_str().ok());
        let is_html = header(header::CONTENT_TYPE).is_some_and(|kind| kind.contains("html"));
        let found = match status.as_u16() {
            429 => return Ok(Outcome::throttled(header(header::RETRY_AFTER))),
            200..300 if is_html => links(&url, &text(page).await?),
            200..400 => Vec::from_iter(header(header::LOCATION).and_then(|to| url.join(to).ok())),
            400..500 => return Err(Failure::permanent(status.to_string())),
            _ => return Err(status.to_string().into()),
        };
        println!("{} {url}", status.as_u16()); // Store the page here.
        if let Some(depth) = job.payload::<u32>()?.checked_sub(1) {
            self.add(job.client(), found, depth).await?;
        }
        Ok(Outcome::done())
    }

    async fn finish(&self, client: &Client) -> Result<()> {
        loop {
            let flow = client.flow(&self.id).await?;
            anyhow::ensure!(flow.counts.total > 0, "robots.txt forbids the first page");
            if flow.state != FlowState::Running {
                println!("{} pages done, {} given up on", flow.counts.done, flow.counts.dead);
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}

async fn text(mut page: Response) -> reqwest::Result<String> {
    let mut bytes = Vec::new();
    while bytes.len() < MAX_PAGE_BYTES
        && let Some(chunk) = page.chunk().await?
    {
        bytes.extend(chunk);
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn links(base: &Url, html: &str) -> Vec<Url> {
    let anchors = Selector::parse("a[href]:not([rel~=nofollow])").expect("a valid selector");
    let page = Html::parse_document(html);
    page.select(&anchors).filter_map(|anchor| base.join(anchor.attr("href")?).ok()).collect()
}
