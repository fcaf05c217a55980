//! The demo's broker and processes. All of them end when this is dropped.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::process::Signal;

use super::{
    POLL,
    crawler::Orders,
    node::{Node, Scratch, Tethered},
};
use crate::cli::Global;

/// Short, so that a frozen crawler is found while the crawl goes on.
const CRAWLER_HEARTBEAT: &str = "2s";

pub struct Fleet {
    members: Mutex<Vec<Member>>,
    /// The broker and the namespace that the members use.
    pub global: Global,
    pub node: Option<Node>,
    duplicates: Arc<AtomicU64>,
    logs: Scratch,
}

struct Member {
    name: String,
    process: Tethered,
}

impl Fleet {
    /// On the user's broker the demo takes a namespace of its own. With none it boots a node.
    pub async fn new(global: &Global) -> Result<Fleet> {
        let (mut global, mut node) = (global.clone(), None);
        if global.amqp_url.is_some() {
            let own = format!("{}-demo-{:06x}", global.namespace, fastrand::u32(..1 << 24));
            global.namespace = own.parse().map_err(anyhow::Error::msg)?;
        } else {
            let node = node.insert(Node::options().events().management().prepare()?);
            let since = node.begin_boot()?;
            while !node.has_booted(since)? {
                tokio::time::sleep(POLL).await;
            }
            (global.amqp_url, global.password_file) = (Some(node.url()), None);
        }
        let (members, duplicates) = Default::default();
        Ok(Fleet { members, global, node, duplicates, logs: Scratch::create()? })
    }

    /// Returns when it leads or stands by.
    pub async fn start_coordinator(&self, name: &str) -> Result<()> {
        self.start(name, &["serve", "--name", name])?;
        while !["leading", "standing by"].iter().any(|role| self.log(name).contains(role)) {
            self.check()?;
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    pub fn start_crawler(&self, orders: &Orders) -> Result<()> {
        let json = serde_json::to_string(orders)?;
        self.start(&orders.name, &["demo", "--heartbeat", CRAWLER_HEARTBEAT, "--crawl", &json])
    }

    /// Runs this same program, with these arguments.
    pub fn start(&self, name: &str, arguments: &[&str]) -> Result<()> {
        let mut command = Command::new(env::current_exe()?);
        // The user's settings are meant for their own coordinators.
        let theirs = env::vars_os().map(|(name, _)| name);
        for name in theirs.filter(|name| name.to_string_lossy().starts_with("WARRENER_")) {
            command.env_remove(name);
        }
        command.args(arguments).envs(self.settings()).stdin(Stdio::null()).stdout(Stdio::piped());
        command.stderr(File::create(self.logs.path.join(name))?);
        let mut process =
            Tethered::spawn(&mut command).with_context(|| format!("cannot start {name}"))?;

        let (output, duplicates) = (process.child.stdout.take(), self.duplicates.clone());
        thread::Builder::new().spawn(move || {
            let lines =
                output.into_iter().flat_map(|it| BufReader::new(it).lines()).map_while(Result::ok);
            for count in lines.filter_map(|line| line.parse().ok()) {
                duplicates.fetch_add(count, Relaxed);
            }
        })?;
        self.members().push(Member { name: name.into(), process });
        Ok(())
    }

    /// In the environment, because anyone can read a command line, password and all.
    fn settings(&self) -> impl Iterator<Item = (&'static str, OsString)> {
        let Global { amqp_url, namespace, password_file, tls_ca, tls_cert, tls_key, .. } =
            self.global.clone();
        let settings = [
            ("WARRENER_AMQP_URL", amqp_url.map(OsString::from)),
            ("WARRENER_NAMESPACE", Some(namespace.to_string().into())),
            ("WARRENER_PASSWORD_FILE", password_file.map(OsString::from)),
            ("WARRENER_TLS_CA", tls_ca.map(OsString::from)),
            ("WARRENER_TLS_CERT", tls_cert.map(OsString::from)),
            ("WARRENER_TLS_KEY", tls_key.map(OsString::from)),
        ];
        settings.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }

    /// As `kill -9` does.
    pub fn kill(&self, name: &str) {
        self.members().retain(|member| member.name != name);
    }

    pub fn kill_all(&self) {
        self.members().clear();
    }

    pub fn freeze(&self, name: &str) {
        for member in self.members().iter_mut().filter(|member| member.name == name) {
            member.process.signal(Signal::STOP);
        }
    }

    /// Fails if a member has ended that nobody killed.
    pub fn check(&self) -> Result<()> {
        for Member { name, process } in self.members().iter_mut() {
            if !process.is_running() {
                let log = self.log(name);
                bail!("{name} stopped: {}", log.lines().last().unwrap_or("it logged nothing"));
            }
        }
        Ok(())
    }

    /// Ends only when a member does.
    pub async fn watch(&self) -> Result<()> {
        loop {
            self.check()?;
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    /// How many links the crawlers were told are duplicates.
    pub fn duplicates(&self) -> u64 {
        self.duplicates.load(Relaxed)
    }

    fn log(&self, name: &str) -> String {
        fs::read_to_string(self.logs.path.join(name)).unwrap_or_default()
    }

    fn members(&self) -> MutexGuard<'_, Vec<Member>> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
