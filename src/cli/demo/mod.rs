//! `warrener demo`: a crawl under faults, with nothing to set up.

mod crawler;
mod fleet;
#[expect(dead_code, reason = "the tests include this file too, and use the rest")]
mod node;
mod screen;
mod site;
mod story;
mod web;

use std::{net::SocketAddr, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::builder::BoolishValueParser;

use self::{fleet::Fleet, screen::Screen, site::Site, story::Story};
use super::{Global, Usage, signals::Signals};
use crate::amqp::{Intake, topology};

const POLL: Duration = Duration::from_millis(50);

/// Crawl a site while crawlers and the leader are killed, and show that no page is lost
///
/// Without --amqp-url it starts a private RabbitMQ node, from the installed rabbitmq-server or the
/// one that RABBITMQ_SERVER names. With it, it uses a namespace of its own and removes that
/// afterwards. It exits 1 if a page is lost, or fetched twice with no fault to explain it.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  warrener demo
  warrener demo --site /usr/share/doc/python3/html
  warrener demo --stay")]
pub(super) struct Args {
    /// Crawl a folder of HTML, from its index.html, in place of the built-in site
    #[arg(long, env = "WARRENER_SITE", value_name = "DIR")]
    site: Option<PathBuf>,

    /// Have the crawlers keep a queue of their own, with request, queued and done
    #[arg(long, env = "WARRENER_OWN_QUEUE", value_parser = BoolishValueParser::new())]
    own_queue: bool,

    /// Serve the dashboard during the crawl, and stay up afterwards until Ctrl-C
    #[arg(long, env = "WARRENER_STAY", value_parser = BoolishValueParser::new())]
    stay: bool,

    /// Be one of the demo's crawlers
    #[arg(long, hide = true, value_name = "ORDERS")]
    crawl: Option<String>,
}

impl Args {
    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        if let Some(orders) = &self.crawl {
            crawler::run(serde_json::from_str(orders)?, global).await?;
            return Ok(ExitCode::SUCCESS);
        }
        if let Some(folder) =
            self.site.as_ref().filter(|folder| !folder.join("index.html").is_file())
        {
            let folder = folder.display();
            return Err(Usage(format!(
                "{folder} has no index.html; give --site a folder that has one"
            ))
            .into());
        }

        let (mut signals, screen) = (Signals::catch()?, Screen::new(global.json));
        if global.amqp_url.is_none() {
            screen.say("Starting a private RabbitMQ node.")?;
        }
        let setting = async {
            tokio::try_join!(Site::serve(self.site.clone(), !self.own_queue), Fleet::new(global))
        };
        let (site, fleet) = tokio::select! {
            setting = setting => setting?,
            () = signals.next() => return Ok(ExitCode::FAILURE),
        };

        let mut clean = false;
        let ended = tokio::select! {
            ended = self.play(&fleet, &site, &screen, &mut clean) => ended,
            ended = fleet.watch() => ended,
            () = signals.next() => Ok(()),
        };
        fleet.kill_all();
        let removed =
            if fleet.node.is_none() { remove_namespace(&fleet.global).await } else { Ok(()) };
        ended.and(removed)?;
        Ok(if clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    async fn play(
        &self,
        fleet: &Fleet,
        site: &Site,
        screen: &Screen,
        clean: &mut bool,
    ) -> Result<()> {
        let client = Story::start_coordinators(fleet).await?;
        let (pages, namespace) = (site.web.pages.len(), &fleet.global.namespace);
        screen.say(&format!(
            "A leader and a standby serve the namespace {namespace}. The site has {pages} pages."
        ))?;
        let _dashboard = if self.stay { Some(open_windows(fleet, screen)?) } else { None };

        let report = Story { fleet, site, screen, client }.tell(self.own_queue).await?;
        screen.show_report(&report)?;
        *clean = report.is_clean();
        if self.stay {
            tracing::info!("staying up until Ctrl-C");
            std::future::pending::<()>().await;
        }
        Ok(())
    }
}

/// Starts the dashboard, and says where to look.
fn open_windows(fleet: &Fleet, screen: &Screen) -> Result<node::Port> {
    let port = node::Port::reserve()?;
    let address = SocketAddr::from(([127, 0, 0, 1], port.number)).to_string();
    fleet.start("dashboard", &["dashboard", "--listen", &address])?;
    screen.say(&format!("The dashboard is at http://{address}"))?;
    if let Some(node) = &fleet.node {
        if let Some(url) = node.management_url() {
            screen.say(&format!("RabbitMQ's management UI, for the user guest, is at {url}"))?;
        }
        screen.say(&format!(
            "Other commands work with --amqp-url amqp://127.0.0.1:{}",
            node.port()
        ))?;
    }
    Ok(port)
}

async fn remove_namespace(global: &Global) -> Result<()> {
    let namespace = &global.namespace;
    let connection = global.broker()?.connect("demo", Intake::BY_PREFETCH).await?;
    let channel = connection.channel().await?;
    channel.delete_queue(&namespace.work_queue(crawler::KIND)).await?;
    channel.delete_queue(&format!("{namespace}.{}", story::OWN_QUEUE)).await?;
    topology::delete(&channel, namespace).await?;
    connection.close().await;
    Ok(())
}
