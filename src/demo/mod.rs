//! The demo: a crawl under faults, with nothing to set up.

pub(crate) mod crawler;
mod fleet;
mod pages;
mod scenario;
mod screen;
mod site;

use std::{net::SocketAddr, path::PathBuf, pin::pin};

use anyhow::Result;

pub(crate) use fleet::GivenBroker;

use self::{fleet::Fleet, scenario::Scenario, screen::Screen, site::Site};
use crate::{
    admin::new_secret,
    amqp::{ReadLimits, topology},
    dashboard,
    launcher::Port,
    protocol::Namespace,
};

pub(crate) struct Demo {
    /// A folder of HTML to crawl in place of the built-in site.
    pub site: Option<PathBuf>,
    pub own_queue: bool,
    /// Whether to serve the dashboard, and stay up after the crawl.
    pub stay: bool,
    pub json: bool,
}

impl Demo {
    /// Returns whether the crawl lost nothing, and repeated nothing needlessly.
    pub async fn run(
        self,
        broker: Option<GivenBroker>,
        namespace: &Namespace,
        stop: impl Future<Output = ()>,
    ) -> Result<bool> {
        let (mut stop, screen) = (pin!(stop), Screen::new(self.json));
        if broker.is_none() {
            screen.say("Starting a private RabbitMQ node.")?;
        }
        let setting = async {
            tokio::try_join!(
                Site::serve(self.site.clone(), !self.own_queue),
                Fleet::new(broker, namespace)
            )
        };
        let (site, fleet) = tokio::select! {
            setting = setting => setting?,
            () = &mut stop => return Ok(false),
        };

        let mut clean = false;
        let ended = tokio::select! {
            ended = self.play(&fleet, &site, &screen, &mut clean) => ended,
            ended = fleet.watch() => ended,
            () = stop => Ok(()),
        };
        fleet.kill_all();
        let removed = if fleet.node.is_none() { remove_namespace(&fleet).await } else { Ok(()) };
        ended.and(removed)?;
        Ok(clean)
    }

    async fn play(
        &self,
        fleet: &Fleet,
        site: &Site,
        screen: &Screen,
        clean: &mut bool,
    ) -> Result<()> {
        let client = Scenario::start_coordinators(fleet).await?;
        let (pages, namespace) = (site.pages.by_url.len(), &fleet.namespace);
        screen.say(&format!(
            "A leader and a standby serve the namespace {namespace}. The site has {pages} pages."
        ))?;
        let _dashboard = if self.stay { Some(start_dashboard(fleet, screen)?) } else { None };

        let report = Scenario { fleet, site, screen, client }.run(self.own_queue).await?;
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
fn start_dashboard(fleet: &Fleet, screen: &Screen) -> Result<Port> {
    let port = Port::reserve()?;
    let (address, token) = (SocketAddr::from(([127, 0, 0, 1], port.number)), new_secret()?);
    let arguments = ["dashboard", "--listen", &address.to_string()];
    fleet.start("dashboard", &arguments, &[("WARRENER_DASHBOARD_TOKEN", &token)])?;
    screen.say(&format!("The dashboard is at {}", dashboard::link(address, &token)))?;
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

async fn remove_namespace(Fleet { broker, namespace, .. }: &Fleet) -> Result<()> {
    let connection = broker.connect("demo", ReadLimits::BY_PREFETCH).await?;
    let channel = connection.channel().await?;
    topology::delete_kind(&channel, namespace, crawler::KIND).await?;
    channel.delete_queue(&format!("{namespace}.{}", scenario::OWN_QUEUE)).await?;
    topology::delete(&channel, namespace).await?;
    connection.close().await;
    Ok(())
}
