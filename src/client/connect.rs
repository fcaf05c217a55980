//! Opening a client.

use std::{fmt, sync::Arc, time::Duration};

use super::{Client, Error, Patience, Result, session::Session, switchboard::Switchboard};
use crate::{
    amqp::{self, Broker, Tls},
    protocol::{Namespace, clip},
};

/// The settings of a connection, from [`Client::builder`].
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let client = warrener::Client::builder("amqps://app@one.internal, amqps://app@two.internal")
///     .namespace("billing")
///     .password(std::env::var("AMQP_PASSWORD")?)
///     .tls_authority(std::fs::read_to_string("ca.pem")?)
///     .connect()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "nothing is opened until `connect`"]
pub struct ClientBuilder {
    urls: String,
    namespace: Option<String>,
    name: String,
    heartbeat: Option<Duration>,
    password: Option<String>,
    tls: Tls,
}

impl Client {
    /// Connects to the namespace `warrener`. `urls` is an AMQP URL, or the URLs of several nodes
    /// of one cluster with commas between them.
    ///
    /// # Errors
    ///
    /// If no node can be reached, or the login is refused. A coordinator need not be running yet.
    pub async fn connect(urls: &str) -> Result<Client> {
        Client::builder(urls).connect().await
    }

    /// As [`connect`](Client::connect), with settings.
    pub fn builder(urls: &str) -> ClientBuilder {
        ClientBuilder {
            urls: urls.to_owned(),
            namespace: None,
            name: "client".into(),
            heartbeat: None,
            password: None,
            tls: Tls::default(),
        }
    }

    /// `name` says what this caller is. The management UI shows it with the host and process.
    pub(crate) async fn open(broker: Broker, namespace: Namespace, name: &str) -> Result<Client> {
        let name = format!("{namespace} {} {}", clip(name, 128), amqp::process_name());
        let board = Arc::new(Switchboard::new(broker, namespace, name));
        let session = Session::open(&board).await?;
        amqp::runtime()?.spawn(session.keep(board.clone()));
        let open = Arc::new(board.closing.clone().drop_guard());
        Ok(Client { board, _open: open, patience: Patience::Usual, wait: None })
    }
}

impl ClientBuilder {
    /// The coordinator's `--namespace`. Default: `warrener`.
    pub fn namespace(self, namespace: impl Into<String>) -> ClientBuilder {
        ClientBuilder { namespace: Some(namespace.into()), ..self }
    }

    /// What the management UI calls this connection, before its host and process.
    /// Default: `client`.
    pub fn name(self, name: impl Into<String>) -> ClientBuilder {
        ClientBuilder { name: name.into(), ..self }
    }

    /// A frozen process loses its claims within three of these, in whole seconds. Heartbeats have
    /// a thread of their own, so busy code does not count as frozen. Default: the URL's, or 5 s.
    pub fn heartbeat(self, interval: Duration) -> ClientBuilder {
        ClientBuilder { heartbeat: Some(interval), ..self }
    }

    /// Replaces the URL's password. It needs no percent-encoding.
    pub fn password(self, password: impl Into<String>) -> ClientBuilder {
        ClientBuilder { password: Some(password.into()), ..self }
    }

    /// A private certificate authority to trust for `amqps`, as PEM. Default: the system's.
    pub fn tls_authority(mut self, pem: impl Into<String>) -> ClientBuilder {
        self.tls.authority = Some(pem.into());
        self
    }

    /// A client certificate for `amqps` and its private key, both as PEM.
    pub fn tls_identity(
        mut self,
        certificate: impl Into<Vec<u8>>,
        key: impl Into<Vec<u8>>,
    ) -> ClientBuilder {
        self.tls.identity = Some((certificate.into(), key.into()));
        self
    }

    /// Opens the connection.
    ///
    /// # Errors
    ///
    /// If a setting cannot be used, no node can be reached, or the login is refused.
    pub async fn connect(self) -> Result<Client> {
        let namespace = self.namespace.as_deref().map(str::parse).transpose();
        let namespace = namespace.map_err(Error::Invalid)?.unwrap_or_default();
        let mut broker = Broker::parse(&self.urls)?.tls(self.tls);
        if let Some(interval) = self.heartbeat {
            broker = broker.heartbeat(interval);
        }
        if let Some(password) = &self.password {
            broker = broker.password(password);
        }
        Client::open(broker, namespace, &self.name).await
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder")
            .field("namespace", &self.namespace)
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
