//! Where the broker is, and how to log in.

use std::{fmt, fs, path::PathBuf, time::Duration};

use amq_protocol::{
    tcp::{OwnedIdentity, OwnedTLSConfig},
    uri::{AMQPScheme, AMQPUri},
};
use url::{Position, Url};

use super::{Error, Result};

/// The nodes of one RabbitMQ cluster. It displays without credentials.
#[derive(Clone)]
pub(crate) struct Broker {
    pub(super) nodes: Vec<AMQPUri>,
    pub(super) tls: Tls,
    pub(super) password_file: Option<PathBuf>,
}

/// PEM texts for `amqps`. Without any, the system's authorities are trusted.
#[derive(Clone, Default)]
pub(crate) struct Tls {
    pub authority: Option<String>,
    /// A client certificate and its private key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Broker {
    pub const DEFAULT_URL: &str = "amqp://guest:guest@localhost:5672/%2f";
    const DEFAULT_HEARTBEAT_SECONDS: u16 = 5;

    /// One URL, or several with commas between them.
    pub fn parse(urls: &str) -> Result<Broker> {
        let nodes = split(urls).map(parse_node).collect::<Result<_>>()?;
        Ok(Broker { nodes, tls: Tls::default(), password_file: None })
    }

    /// Whole seconds, at least one: with none, a frozen process would never be found dead.
    pub fn heartbeat(self, interval: Duration) -> Broker {
        let seconds = (interval.as_secs_f64().ceil() as u16).max(1);
        self.with_nodes(|node| node.query.heartbeat = Some(seconds))
    }

    pub fn password(self, password: &str) -> Broker {
        self.with_nodes(|node| node.authority.userinfo.password = password.to_owned())
    }

    /// It is read for each new connection, so that the password can be changed.
    #[cfg(feature = "cli")]
    pub fn password_file(self, file: PathBuf) -> Result<Broker> {
        Broker { password_file: Some(file), ..self }.with_current_password()
    }

    pub(super) fn with_current_password(&self) -> Result<Broker> {
        let Some(file) = &self.password_file else { return Ok(self.clone()) };
        let text = fs::read_to_string(file)
            .map_err(|error| Error::Invalid(format!("cannot read {}: {error}", file.display())))?;
        Ok(self
            .clone()
            .password(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n'])))
    }

    /// Fails if a node would ignore these settings, and be reached in plain text.
    pub fn tls(self, tls: Tls) -> Result<Broker> {
        let is_plain = self.nodes.iter().any(|node| node.scheme == AMQPScheme::AMQP);
        if is_plain && (tls.authority.is_some() || tls.identity.is_some()) {
            return Err(Error::Invalid(
                "a TLS option is set, but an amqp:// URL is not encrypted; write amqps://, or \
                 remove the TLS options"
                    .into(),
            ));
        }
        Ok(Broker { tls, ..self })
    }

    pub fn vhost(&self) -> &str {
        self.nodes.first().map_or("/", |node| &node.vhost)
    }

    pub fn in_vhost(self, vhost: &str) -> Broker {
        self.with_nodes(|node| node.vhost = vhost.to_owned())
    }

    /// Makes the first node the last to be tried.
    pub fn rotate(&mut self) {
        let first = self.nodes.len().min(1);
        self.nodes.rotate_left(first);
    }

    fn with_nodes(mut self, change: impl FnMut(&mut AMQPUri)) -> Broker {
        self.nodes.iter_mut().for_each(change);
        self
    }
}

/// Splits only at a comma before a scheme, because a password may hold commas too.
fn split(urls: &str) -> impl Iterator<Item = &str> {
    let is_boundary = |&at: &usize| {
        let next = urls[at + 1..].trim_start();
        next.starts_with("amqp://") || next.starts_with("amqps://")
    };
    let ends = urls.match_indices(',').map(|(at, _)| at).filter(is_boundary);
    let mut start = 0;
    ends.chain([urls.len()])
        .map(move |end| urls[std::mem::replace(&mut start, end + 1)..end].trim())
}

fn parse_node(url: &str) -> Result<AMQPUri> {
    // An "@" after the host means that part of the password was taken for the host.
    let is_cut = Url::parse(url).is_ok_and(|url| url[Position::BeforePath..].contains('@'));
    // The parser's own message can quote the URL, password and all.
    let mut node = url.parse::<AMQPUri>().ok().filter(|_| !is_cut).ok_or_else(|| {
        Error::Invalid(
            "the AMQP URL cannot be read; write it as amqp://user:password@host:5672/%2f, \
             with any special character percent-encoded"
                .into(),
        )
    })?;
    if node.vhost.is_empty() {
        node.vhost = "/".into();
    }
    node.query.heartbeat.get_or_insert(Broker::DEFAULT_HEARTBEAT_SECONDS);
    Ok(node)
}

impl Tls {
    pub(super) fn config(&self) -> OwnedTLSConfig {
        let identity = self.identity.clone().map(|(pem, key)| OwnedIdentity::PKCS8 { pem, key });
        OwnedTLSConfig { identity, cert_chain: self.authority.clone() }
    }
}

impl fmt::Display for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = |node: &AMQPUri| format!("{}:{}", node.authority.host, node.authority.port);
        f.write_str(&self.nodes.iter().map(place).collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_nodes_are_split_and_passwords_stay_hidden() {
        let broker = Broker::parse("amqp://u:se,cret@one:1/, amqps://u:se,cret@two").unwrap();
        assert_eq!(format!("{broker:?}"), "one:1, two:5671");
        assert_eq!(broker.nodes[1].authority.userinfo.password, "se,cret");
        assert_eq!(broker.vhost(), "/");
        for bad in ["http://u:secret@host", "amqp://u:secret@host:port", "u:secret@host", ""] {
            assert!(!Broker::parse(bad).unwrap_err().to_string().contains("secret"));
        }
        for cut in ["amqp://u:1/secret@host", "amqp://u:1?secret@host", "amqp://u:1#secret@host"] {
            assert!(Broker::parse(cut).unwrap_err().to_string().contains("percent-encoded"));
        }
    }
}
