//! A handler that runs a program for each job.

pub(crate) mod reports;

use std::{
    env,
    ffi::OsString,
    io,
    path::Path,
    pin::pin,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{join, join3},
};
use jiff::Timestamp;
use rustix::{
    fs::{Access, access},
    process::{Pid, Signal, kill_process_group},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use self::reports::{Reports, Spawning};
use super::{
    retry_after,
    shortage::{give_back, is_shortage},
};
use crate::{
    client::{Failure, Outcome},
    protocol::{self, limits},
    worker::{Ended, Run},
};

/// `EX_DATAERR` and `EX_TEMPFAIL`, from `sysexits.h`.
const EXIT_PERMANENT: i32 = 65;
const EXIT_THROTTLED: i32 = 75;
/// Leaves room for the exit status in a failure's text.
const STDERR_BYTES: usize = limits::ERROR_BYTES - 128;
/// The time from SIGTERM to SIGKILL. It must be less than a revoked handler is given.
const TERMINATE_FOR: Duration = Duration::from_secs(3);
/// How long to read output after the program exits. A child of it may keep the pipes open.
const DRAIN_FOR: Duration = Duration::from_secs(1);

pub(crate) struct Program {
    name: OsString,
    arguments: Vec<OsString>,
}

impl Program {
    /// Refuses a program that is not there, before it can spend any job's attempts.
    pub fn find(name: OsString, arguments: Vec<OsString>) -> Result<Program, String> {
        let runs = |file: &Path| file.is_file() && access(file, Access::EXEC_OK).is_ok();
        let path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        let is_found = if name.as_encoded_bytes().contains(&b'/') {
            runs(name.as_ref())
        } else {
            env::split_paths(&path).any(|folder| runs(&folder.join(&name)))
        };
        if !is_found {
            return Err(format!(
                "{name:?} is not a program that can be run; check its path and its permissions, \
                 or use `sh -c` for a shell command"
            ));
        }
        Ok(Program { name, arguments })
    }

    pub async fn run(&self, job: Run) -> Ended {
        if job.url().contains('\0') {
            return Err(Failure::permanent("the URL has a NUL, which WARRENER_URL cannot hold"));
        }
        let (group, child, reports) = match self.spawn(&job) {
            Ok(started) => started,
            Err(error) if is_shortage(&error) => return give_back(&job, error.into()).await,
            Err(error) => return Err(format!("cannot start {:?}: {error}", self.name).into()),
        };
        let exited = CancellationToken::new();
        let running = await_end(child, group, &job).inspect(|_| exited.cancel());
        let give_up = exited.cancelled().then(|()| sleep(DRAIN_FOR));
        let (ended, throttled) = join(running, reports.follow(&job, give_up)).await;
        match throttled {
            Some(quota) => ended.map(|outcome| outcome.quota(quota)),
            None => ended,
        }
    }

    fn spawn(&self, job: &Run) -> io::Result<(ProcessGroup, Child, Reports)> {
        let spawning = Spawning::begin();
        let group = ProcessGroup::open()?;
        let mut command = Command::new(&self.name);
        command
            .args(&self.arguments)
            .env("WARRENER_URL", job.url())
            .env("WARRENER_KEY", job.key().to_string())
            .env("WARRENER_TOKEN", job.token().to_string())
            .env("WARRENER_ATTEMPT", job.attempt().to_string())
            .envs(job.traceparent().map(|parent| ("TRACEPARENT", parent)))
            .envs(job.tracestate().map(|state| ("TRACESTATE", state.replace('\0', ""))))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(group.id.as_raw_pid())
            .kill_on_drop(true);
        let (child, reports) = Reports::spawn(&mut command, job, &spawning)?;
        Ok((group, child, reports))
    }
}

/// Ends the process group as it returns.
async fn await_end(mut child: Child, group: ProcessGroup, job: &Run) -> Ended {
    let (mut stdout, mut stderr) = (Tail::new(limits::RESULT_BYTES), Tail::new(STDERR_BYTES));
    let stdin = child.stdin.take();
    // All three at once, so that no pipe fills up. A program need not read its job.
    let mut pipes = Box::pin(join3(
        async { stdin?.write_all(format!("{}\n", job.json().text()).as_bytes()).await.ok() },
        stdout.follow(child.stdout.take()),
        stderr.follow(child.stderr.take()),
    ));
    let mut exit = pin!(supervise(&mut child, &group, job));
    let status = tokio::select! {
        _ = &mut pipes => exit.await?,
        status = &mut exit => timeout(DRAIN_FOR, &mut pipes).map(|_| status).await?,
    };
    drop(pipes);
    match status {
        Some(status) => outcome(job, status, &stdout, &stderr.text()),
        None => Ok(Outcome::released()),
    }
}

/// `None` if the program had to be stopped: its status then says nothing about the job.
async fn supervise(
    child: &mut Child,
    group: &ProcessGroup,
    job: &Run,
) -> io::Result<Option<ExitStatus>> {
    tokio::select! {
        status = child.wait() => return status.map(Some),
        () = job.revoked() => {}
    }
    // A worker that was frozen sees the exit and the revocation together. The exit still counts.
    let status = child.try_wait()?;
    if status.is_none() {
        group.signal(Signal::TERM);
        if timeout(TERMINATE_FOR, child.wait()).await.is_err() {
            group.signal(Signal::KILL);
        }
    }
    Ok(status)
}

fn outcome(job: &Run, status: ExitStatus, stdout: &Tail, stderr: &str) -> Ended {
    debug!(stderr = ?job.redact(stderr), "{status}");
    let failure = || match stderr.trim() {
        "" => status.to_string(),
        said => format!("{status}: {said}"),
    };
    match status.code() {
        Some(0) => {
            stdout.whole().map_or(Ok(Outcome::done_with_dropped_result()), Outcome::done_with)
        }
        Some(EXIT_THROTTLED) => {
            let output = stdout.text();
            let last = output.trim_end().lines().next_back().unwrap_or_default();
            Ok(retry_after::throttled(protocol::retry_after::parse(last, Timestamp::now().into())))
        }
        Some(EXIT_PERMANENT) => Err(Failure::permanent(failure())),
        _ => Err(failure().into()),
    }
}

/// A process group that ends when this is dropped, and when this process dies.
///
/// Its leader is a shell that sees nothing of the job. It waits on a pipe that only this process
/// holds open, and then kills the group. While it is not reaped, no other group can get its id.
struct ProcessGroup {
    id: Pid,
    _leader: Child,
}

impl ProcessGroup {
    fn open() -> io::Result<ProcessGroup> {
        let leader = Command::new("/bin/sh")
            .args(["-c", "trap '' HUP INT QUIT TERM; read _; kill -s KILL 0"])
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        let id = leader.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        Ok(ProcessGroup { id: id.ok_or(io::ErrorKind::NotFound)?, _leader: leader })
    }

    fn signal(&self, signal: Signal) {
        // It fails only if the group is empty.
        let _ = kill_process_group(self.id, signal);
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

/// The last bytes of a stream.
struct Tail {
    bytes: Vec<u8>,
    limit: usize,
}

impl Tail {
    fn new(limit: usize) -> Tail {
        Tail { bytes: Vec::new(), limit }
    }

    async fn follow(&mut self, stream: Option<impl AsyncRead + Unpin>) -> Option<()> {
        let (mut stream, mut chunk) = (stream?, vec![0; 16 * 1024]);
        while let Ok(count @ 1..) = stream.read(&mut chunk).await {
            self.bytes.extend_from_slice(chunk.get(..count)?);
            if self.bytes.len() > 2 * self.limit {
                self.bytes.drain(..self.bytes.len() - self.limit);
            }
        }
        Some(())
    }

    /// All of the stream, if it is UTF-8 and shorter than `limit`.
    fn whole(&self) -> Option<&str> {
        str::from_utf8(&self.bytes).ok().filter(|text| text.len() < self.limit)
    }

    /// About the last `limit` bytes, with what is not UTF-8 replaced.
    fn text(&self) -> String {
        let mut text = String::from_utf8_lossy(&self.bytes).into_owned();
        text.split_off(text.floor_char_boundary(text.len().saturating_sub(self.limit)))
    }
}
