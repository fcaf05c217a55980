//! A private RabbitMQ node: on loopback, in a scratch folder, and stopped with its owner.
//!
//! The tests include this module by path, so it names nothing else in the crate. Python reaches
//! it through `tests/support/launcher.rs`.

mod cleanup;
mod port;
mod tear;

use std::{
    env,
    fs::{self, File},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

pub use cleanup::{OwnedProcess, Scratch};
pub use port::Port;
pub use tear::Tear;

const BOOT_FOR: Duration = Duration::from_secs(180);

/// Listen on loopback only, and do not busy-wait: the node shares its cores.
const ERLANG_FLAGS: &str = "-kernel inet_dist_use_interface {127,0,0,1} -start_epmd false \
                            +sbwt none +sbwtdcpu none +sbwtdio none";

/// A stream's replicas listen on every address. Only this, which binds them to `lo`, prevents it.
const REPLICAS_ON_LOOPBACK: &str =
    "-kernel inet_default_listen_options [{bind_to_device,<<108,111>>}]";

/// How a node differs from a bare one.
#[derive(Clone, Default)]
pub struct Options {
    plugins: Vec<&'static str>,
    management: bool,
    config: String,
    erlang_flags: String,
    peer: Option<(String, Arc<Cluster>)>,
}

impl Options {
    /// Enables the plugin that reports closed connections and deleted queues.
    pub fn events(self) -> Options {
        self.plugin("rabbitmq_event_exchange")
    }

    /// Enables the management UI and its HTTP API.
    pub fn management(self) -> Options {
        Options { management: true, ..self }.plugin("rabbitmq_management")
    }

    pub fn plugin(mut self, name: &'static str) -> Options {
        self.plugins.push(name);
        self
    }

    /// Adds lines to `rabbitmq.conf`.
    pub fn config(mut self, lines: &str) -> Options {
        self.config.extend([lines, "\n"]);
        self
    }

    /// Adds settings that `rabbitmq.conf` has no key for, as in `-rabbit NAME VALUE`.
    pub fn erlang_flags(mut self, flags: &str) -> Options {
        self.erlang_flags.extend([" ", flags]);
        self
    }

    /// For a node that others will join.
    pub fn clustered(self) -> Options {
        if cfg!(target_os = "linux") { self.erlang_flags(REPLICAS_ON_LOOPBACK) } else { self }
    }

    /// Joins the cluster of a running node.
    pub fn join(self, peer: &Node) -> Options {
        Options { peer: Some((peer.name.clone(), peer.cluster.clone())), ..self.clustered() }
    }

    /// Lays out the node, and does not boot it yet.
    pub fn prepare(self) -> Result<Node> {
        let script = find_server()?;
        let (amqp, distribution) = (Port::reserve()?, Port::reserve()?);
        let management = self.management.then(Port::reserve).transpose()?;
        let name = format!("warrener{}@localhost", amqp.number);

        let mut config = format!("listeners.tcp.1 = 127.0.0.1:{}\n{}", amqp.number, self.config);
        if let Some(Port { number, .. }) = &management {
            config += &format!("management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {number}\n");
        }
        let cluster = match self.peer {
            Some((peer, cluster)) => {
                config += &format!(
                    "cluster_formation.peer_discovery_backend = classic_config\n\
                     cluster_formation.classic_config.nodes.1 = {peer}\n\
                     cluster_formation.classic_config.nodes.2 = {name}\n"
                );
                cluster
            }
            None => Arc::new(Cluster::create(&script)?),
        };

        let home = Scratch::create()?;
        fs::write(home.path.join("rabbitmq.conf"), config)?;
        fs::write(home.path.join("plugins"), format!("[{}].", self.plugins.join(",")))?;
        fs::write(home.path.join("env.conf"), "")?;
        fs::write(home.path.join("inetrc"), loopback_names())?;
        let mut private = File::options();
        private.write(true).create_new(true).mode(0o400);
        private.open(home.path.join(".erlang.cookie"))?.write_all(cluster.cookie.as_bytes())?;

        Ok(Node {
            process: Mutex::new(None),
            erlang_flags: format!("{ERLANG_FLAGS}{}", self.erlang_flags),
            name,
            script,
            cluster,
            amqp,
            distribution,
            management,
            home,
        })
    }

    /// A node that is ready for connections.
    pub fn start(self) -> Result<Node> {
        let node = self.prepare()?;
        node.boot()?;
        Ok(node)
    }
}

pub struct Node {
    // First, so that it ends before its folder is removed.
    process: Mutex<Option<OwnedProcess>>,
    name: String,
    script: PathBuf,
    erlang_flags: String,
    cluster: Arc<Cluster>,
    amqp: Port,
    distribution: Port,
    management: Option<Port>,
    home: Scratch,
}

impl Node {
    pub fn options() -> Options {
        Options::default()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn port(&self) -> u16 {
        self.amqp.number
    }

    /// Where other nodes reach it.
    pub fn distribution_port(&self) -> u16 {
        self.distribution.number
    }

    pub fn url(&self) -> String {
        self.url_as("guest", "guest")
    }

    pub fn url_as(&self, user: &str, password: &str) -> String {
        format!("amqp://{user}:{password}@127.0.0.1:{}/%2f", self.port())
    }

    pub fn management_url(&self) -> Option<String> {
        self.management.as_ref().map(|port| format!("http://127.0.0.1:{}", port.number))
    }

    /// Where it keeps its queues and streams.
    pub fn data_folder(&self) -> PathBuf {
        self.home.path.join("data").join(&self.name)
    }

    /// What the node has logged so far.
    pub fn log(&self) -> String {
        self.read("rabbitmq.log")
    }

    /// Boots on the node's data and ports, and returns when it takes connections.
    pub fn boot(&self) -> Result<()> {
        self.await_boot(self.begin_boot()?)
    }

    pub fn await_boot(&self, since: Instant) -> Result<()> {
        while !self.has_booted(since)? {
            thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    /// Returns at once. After all nodes of a cluster were down, each waits for the others to boot.
    pub fn begin_boot(&self) -> Result<Instant> {
        self.kill();
        let console = File::create(self.home.path.join("console"))?;
        let mut server = self.command(&self.script);
        server.env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", &self.erlang_flags);
        server.stdout(console.try_clone()?).stderr(console);
        let failed = || format!("cannot run {}", self.script.display());
        *self.process() = Some(OwnedProcess::spawn(&mut server).with_context(failed)?);
        Ok(Instant::now())
    }

    /// An error means that it has stopped, or has taken too long.
    pub fn has_booted(&self, since: Instant) -> Result<bool> {
        let running = self.process().as_mut().is_some_and(OwnedProcess::is_running);
        let console = self.read("console");
        ensure!(running, "RabbitMQ stopped as it booted:\n{console:.2000}");
        ensure!(since.elapsed() < BOOT_FOR, "RabbitMQ did not boot within {BOOT_FOR:?}");
        Ok(console.contains("completed with") && self.amqp.answers())
    }

    /// As `kill -9` does.
    pub fn kill(&self) {
        self.process().take();
        // That waits only for the start script. Erlang has its ports and files for a moment more.
        let since = Instant::now();
        while !self.distribution.is_free() && since.elapsed() < BOOT_FOR {
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// Stops or resumes all its processes, as SIGSTOP and SIGCONT do.
    pub fn freeze(&self, is_frozen: bool) {
        self.process().iter().for_each(|process| process.freeze(is_frozen));
    }

    /// Copies the streams as they are now, for a later [`cut_power`](Node::cut_power).
    pub fn mark_streams_synced(&self) -> Result<()> {
        // RabbitMQ saves its list of Raft members late. Without it, a new stream never comes back.
        self.ctl(&["eval", "[dets:sync(Table) || Table <- dets:all()]."])?;
        copy_folder(&self.data_folder().join("stream"), &self.home.path.join("synced"))
    }

    /// Kills the node, and takes its streams back to the last
    /// [`mark_streams_synced`](Node::mark_streams_synced). A real power cut does the same, because
    /// streams do not sync to disk and quorum queues do.
    pub fn cut_power(&self) -> Result<()> {
        self.kill();
        copy_folder(&self.home.path.join("synced"), &self.data_folder().join("stream"))
    }

    /// As [`cut_power`](Node::cut_power), for a system that had written some files and not others.
    pub fn tear_streams(&self, tear: Tear) -> Result<()> {
        self.kill();
        tear.apply(&self.data_folder().join("stream"), &self.home.path.join("synced"))
    }

    /// Kills the node, and does what `warrener repair` advises for a stream that does not start.
    pub fn remove_torn_files(&self) -> Result<()> {
        self.kill();
        tear::remove_torn_files(&self.data_folder().join("stream"))
    }

    /// Runs `rabbitmqctl`, and returns its output.
    pub fn ctl(&self, arguments: &[&str]) -> Result<String> {
        let ports = Port::reserve()?;
        let mut ctl = self.command(&self.script.with_file_name("rabbitmqctl"));
        ctl.env("RABBITMQ_CTL_ERL_ARGS", ERLANG_FLAGS);
        ctl.env("RABBITMQ_CTL_DIST_PORT_MIN", ports.number.to_string());
        ctl.env("RABBITMQ_CTL_DIST_PORT_MAX", ports.number.to_string());
        let output = ctl.arg("--quiet").args(arguments).output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "rabbitmqctl {arguments:?} failed: {complaint}");
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn command(&self, program: &Path) -> Command {
        let home = &self.home.path;
        let mut command = Command::new(program);
        // The user's own settings would point the node at their real data.
        let theirs = env::vars_os().map(|(name, _)| name);
        for name in theirs.filter(|name| name.to_string_lossy().starts_with("RABBITMQ_")) {
            command.env_remove(name);
        }
        command
            .current_dir(home)
            .stdin(Stdio::null())
            .env("HOME", home)
            .env("PATH", path_for(&self.script))
            .env("LANG", "C.UTF-8")
            .env("ERL_INETRC", home.join("inetrc"))
            .env("ERL_EPMD_PORT", self.cluster.port.number.to_string())
            .env("ERL_EPMD_ADDRESS", "127.0.0.1")
            .env("RABBITMQ_NODENAME", &self.name)
            .env("RABBITMQ_DIST_PORT", self.distribution.number.to_string())
            .env("RABBITMQ_MNESIA_BASE", home.join("data"))
            .env("RABBITMQ_LOG_BASE", home)
            .env("RABBITMQ_LOGS", home.join("rabbitmq.log"))
            .env("RABBITMQ_CONFIG_FILE", home.join("rabbitmq.conf"))
            .env("RABBITMQ_ADVANCED_CONFIG_FILE", home.join("advanced.config"))
            .env("RABBITMQ_CONF_ENV_FILE", home.join("env.conf"))
            .env("RABBITMQ_ENABLED_PLUGINS_FILE", home.join("plugins"));
        command
    }

    fn read(&self, file: &str) -> String {
        let bytes = fs::read(self.home.path.join(file)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn process(&self) -> MutexGuard<'_, Option<OwnedProcess>> {
        self.process.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Replaces `to`.
fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    ensure!(from.is_dir(), "there is no {} to copy", from.display());
    if to.exists() {
        fs::remove_dir_all(to)?;
    }
    let copied = Command::new("cp").arg("-Rp").args([from, to]).output()?;
    ensure!(copied.status.success(), "{}", String::from_utf8_lossy(&copied.stderr));
    Ok(())
}

/// What lets Erlang nodes find and trust each other, and no others.
struct Cluster {
    _port_mapper: OwnedProcess,
    port: Port,
    cookie: String,
}

impl Cluster {
    fn create(script: &Path) -> Result<Cluster> {
        let port = Port::reserve()?;
        let mut epmd = Command::new("epmd");
        epmd.args(["-address", "127.0.0.1", "-port", &port.number.to_string()]);
        epmd.env("PATH", path_for(script)).stdout(Stdio::null()).stderr(Stdio::null());
        let port_mapper = OwnedProcess::spawn(&mut epmd).context("cannot run Erlang's epmd")?;
        let mut secret = [0; 16];
        getrandom::fill(&mut secret)?;
        Ok(Cluster { _port_mapper: port_mapper, port, cookie: hex::encode(secret) })
    }
}

/// A stream's replicas call each other by the machine's name, so that must mean loopback too.
fn loopback_names() -> String {
    let host = gethostname::gethostname().to_string_lossy().into_owned();
    let short = host.split('.').next().unwrap_or_default();
    format!("{{host, {{127,0,0,1}}, [\"localhost\", {short:?}]}}.\n{{lookup, [file, native]}}.\n")
}

/// The real start script. Debian's and conda's wrappers would switch to the system's node.
fn find_server() -> Result<PathBuf> {
    if let Some(named) = env::var_os("RABBITMQ_SERVER").filter(|named| !named.is_empty()) {
        let named = std::path::absolute(named)?;
        ensure!(named.is_file(), "RABBITMQ_SERVER names {}, which is no file", named.display());
        return Ok(named);
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let homebrew = ["/opt/homebrew/sbin", "/usr/local/sbin"].map(PathBuf::from);
    let folders = env::split_paths(&path).chain(homebrew).flat_map(|folder| {
        [folder.join("../lib/rabbitmq/bin"), folder.join("../lib/rabbitmq/sbin"), folder]
    });
    let mut scripts =
        folders.filter_map(|folder| folder.join("rabbitmq-server").canonicalize().ok());
    scripts.next().context(
        "RabbitMQ is not installed: install rabbitmq-server, or name its start script in \
         RABBITMQ_SERVER",
    )
}

/// conda keeps the script in `PREFIX/lib/rabbitmq/sbin`, and its own Erlang in `PREFIX/bin`.
fn path_for(script: &Path) -> std::ffi::OsString {
    let path = env::var_os("PATH").unwrap_or_default();
    let erlang = script.ancestors().nth(4).map(|prefix| prefix.join("bin"));
    let erlang = erlang.filter(|folder| folder.join("erl").exists());
    env::join_paths(erlang.into_iter().chain(env::split_paths(&path))).unwrap_or(path)
}
