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

use super::crawler::Assignment;
use crate::{
    amqp::Broker,
    launcher::{Node, OwnedProcess, Scratch},
    protocol::Namespace,
};

/// Short, so that a frozen crawler is found while the crawl goes on.
const CRAWLER_HEARTBEAT: &str = "2s";

pub const POLL: Duration = Duration::from_millis(50);

/// A broker that the user named.
pub struct GivenBroker {
    pub broker: Broker,
    /// How the demo's processes reach it. Not flags, because any user can read a command line.
    pub variables: Vec<(&'static str, OsString)>,
}

pub struct Fleet {
    members: Mutex<Vec<Member>>,
    pub broker: Broker,
    pub namespace: Namespace,
    variables: Vec<(&'static str, OsString)>,
    pub node: Option<Node>,
    duplicates: Arc<AtomicU64>,
    logs: Scratch,
}

struct Member {
    name: String,
    process: OwnedProcess,
}

impl Fleet {
    /// On the user's broker the demo takes a namespace of its own. With none it boots a node.
    pub async fn new(given: Option<GivenBroker>, namespace: &Namespace) -> Result<Fleet> {
        let (mut namespace, mut node) = (namespace.clone(), None);
        let GivenBroker { broker, variables } = match given {
            Some(given) => {
                let own = format!("{namespace}-demo-{:06x}", fastrand::u32(..1 << 24));
                namespace = own.parse().map_err(anyhow::Error::msg)?;
                given
            }
            None => {
                let node = node.insert(Node::options().events().management().prepare()?);
                let since = node.begin_boot()?;
                while !node.has_booted(since)? {
                    tokio::time::sleep(POLL).await;
                }
                let variables = vec![("WARRENER_AMQP_URL", node.url().into())];
                GivenBroker { broker: Broker::parse(&node.url())?, variables }
            }
        };
        let (members, duplicates) = Default::default();
        let logs = Scratch::create()?;
        Ok(Fleet { members, broker, namespace, variables, node, duplicates, logs })
    }

    /// Returns when it leads or stands by.
    pub async fn start_coordinator(&self, name: &str) -> Result<()> {
        self.start(name, &["serve", "--name", name], &[])?;
        while !["leading", "standing by"].iter().any(|role| self.log(name).contains(role)) {
            self.check()?;
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    pub fn start_crawler(&self, assignment: &Assignment) -> Result<()> {
        let json = serde_json::to_string(assignment)?;
        let mut arguments = vec!["demo", "--crawl", &json];
        // One with its own queue is never frozen, and would end if a busy machine made it miss a beat.
        if assignment.own_queue.is_none() {
            arguments.extend(["--heartbeat", CRAWLER_HEARTBEAT]);
        }
        self.start(&assignment.name, &arguments, &[])
    }

    /// Runs this same program, with these arguments and further variables.
    pub fn start(&self, name: &str, arguments: &[&str], variables: &[(&str, &str)]) -> Result<()> {
        let mut command = Command::new(env::current_exe()?);
        // The user's settings are meant for their own coordinators.
        let theirs = env::vars_os().map(|(name, _)| name);
        for name in theirs.filter(|name| name.to_string_lossy().starts_with("WARRENER_")) {
            command.env_remove(name);
        }
        command.envs(self.variables.clone()).env("WARRENER_NAMESPACE", self.namespace.exchange());
        command
            .args(arguments)
            .envs(variables.iter().copied())
            .stdin(Stdio::null())
            .stdout(Stdio::piped());
        command.stderr(File::create(self.logs.path.join(name))?);
        let mut process =
            OwnedProcess::spawn(&mut command).with_context(|| format!("cannot start {name}"))?;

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
