//! A namespace for one scenario, and a coordinator in it.

use anyhow::{Result, anyhow};
use tokio::{sync::watch, task::JoinHandle};
use tokio_util::sync::CancellationToken;

use super::load::WORKER;
use crate::{
    amqp::{Broker, Channel, Connection, ReadLimits, process_name, topology},
    client::Client,
    coordinator::{self, Config, Health, Settings},
    protocol::{Namespace, clip},
};

pub(crate) struct Testbed {
    pub namespace: Namespace,
    broker: Broker,
    connection: Connection,
    channel: Channel,
    stop: CancellationToken,
    coordinator: Option<JoinHandle<Result<(), coordinator::Error>>>,
}

impl Testbed {
    pub async fn open(broker: Broker, parent: &Namespace) -> Result<Testbed> {
        let prefix = clip(parent.exchange(), 80);
        let name = format!("{prefix}-bench-{:06x}", fastrand::u32(..1 << 24));
        let namespace = name.parse().map_err(anyhow::Error::msg)?;
        let connection = broker.connect(&name, ReadLimits::BY_PREFETCH).await?;
        let (channel, stop) = (connection.channel().await?, CancellationToken::new());
        Ok(Testbed { namespace, broker, connection, channel, stop, coordinator: None })
    }

    pub async fn connect(&self) -> Result<Connection> {
        Ok(self.broker.connect(self.namespace.exchange(), ReadLimits::BY_PREFETCH).await?)
    }

    /// A queue for the bare broker's side.
    pub fn bare_queue(&self) -> String {
        format!("{}.bare", self.namespace)
    }

    pub fn bare_stream(&self) -> String {
        format!("{}.bare-stream", self.namespace)
    }

    /// Starts a coordinator with the default settings but for `fairness`, and returns once it leads.
    pub async fn start_coordinator(&mut self, fairness: bool) -> Result<Client> {
        self.remove_bare().await?;
        let (namespace, broker) = (self.namespace.clone(), self.broker.clone());
        let settings = Settings {
            namespace: namespace.clone(),
            name: process_name(),
            fairness,
            ..Settings::default()
        };
        let config = Config {
            broker: broker.clone(),
            settings,
            journal_bytes: None,
            tail_seconds: coordinator::Retention::TAIL_SECONDS,
        };
        let (health, mut latest) = watch::channel(Health::default());
        // On a thread of its own, as it is in a process of its own.
        let (runtime, stop) = (tokio::runtime::Handle::current(), self.stop.clone());
        let serve = move || runtime.block_on(coordinator::run(config, health, stop));
        self.coordinator = Some(tokio::task::spawn_blocking(serve));
        let leads = latest.wait_for(Health::is_leading).await.map(drop);
        leads.map_err(|_| anyhow!("the benchmark's coordinator stopped"))?;
        Ok(Client::open(broker, namespace, "bench").await?)
    }

    /// How many jobs are ready in the work queue.
    pub async fn queued(&self) -> Result<usize> {
        Ok(self.channel.measure(&self.namespace.work_queue(WORKER)).await?.0 as usize)
    }

    pub async fn remove(mut self) -> Result<()> {
        self.stop.cancel();
        let served = match self.coordinator.take() {
            Some(coordinator) => coordinator.await?,
            None => Ok(()),
        };
        self.channel = self.connection.channel().await?;
        self.remove_bare().await?;
        topology::delete_kind(&self.channel, &self.namespace, WORKER).await?;
        topology::delete(&self.channel, &self.namespace).await?;
        self.connection.close().await;
        Ok(served?)
    }

    async fn remove_bare(&self) -> Result<()> {
        self.channel.delete_queue(&self.bare_queue()).await?;
        Ok(self.channel.delete_queue(&self.bare_stream()).await?)
    }
}
