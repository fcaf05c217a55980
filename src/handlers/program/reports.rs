//! The lines that a program writes to `WARRENER_REPORT` while it runs.

use std::{
    io,
    os::fd::AsRawFd,
    sync::{Mutex, MutexGuard, PoisonError},
};

use futures_util::future::join;
use rustix::io::{FdFlags, fcntl_setfd};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::unix::pipe::{self, Receiver},
    process::{Child, Command},
    sync::watch,
};
use tracing::warn;

use crate::{
    client::Error,
    protocol::{Json, limits},
    worker::Run,
};

/// Room for the longest checkpoint, and its first word.
const LINE_BYTES: u64 = limits::CHECKPOINT_BYTES as u64 + 64;
const BAD_LINE: &str = "a line in WARRENER_REPORT is dropped; write `checkpoint TEXT`, \
    `progress TEXT`, `spent QUOTA=AMOUNT` or `throttled QUOTA`, in up to 64 KiB of UTF-8, and a newline";

/// Hold this while any process starts, or it could inherit the pipe of another run.
pub(super) struct Spawning {
    _lock: MutexGuard<'static, ()>,
}

impl Spawning {
    pub fn begin() -> Spawning {
        static LOCK: Mutex<()> = Mutex::new(());
        Spawning { _lock: LOCK.lock().unwrap_or_else(PoisonError::into_inner) }
    }
}

pub(super) struct Reports(BufReader<Receiver>);

#[derive(Debug, PartialEq)]
pub(crate) enum Report<'a> {
    Checkpoint(&'a str),
    Progress(Json),
    Spent(&'a str, f64),
    Throttled(&'a str),
}

impl Reports {
    /// Starts the program with a pipe for its reports, and with its job's checkpoint.
    pub fn spawn(command: &mut Command, job: &Run, _: &Spawning) -> io::Result<(Child, Reports)> {
        let (writer, reader) = pipe::pipe()?;
        let writer = writer.into_blocking_fd()?;
        fcntl_setfd(&writer, FdFlags::empty())?;
        // A path, since a shell cannot name a descriptor above 9.
        command.env("WARRENER_REPORT", format!("/dev/fd/{}", writer.as_raw_fd()));
        match job.notes().checkpoint() {
            Some(state) => command.env("WARRENER_CHECKPOINT", as_variable(&state)),
            None => command.env_remove("WARRENER_CHECKPOINT"),
        };
        Ok((command.spawn()?, Reports(BufReader::new(reader))))
    }

    /// Reads until the pipe closes or `give_up` completes, and then waits for the last checkpoint to
    /// be saved. Returns the quota that the program has named for a throttle.
    pub async fn follow(mut self, job: &Run, give_up: impl Future<Output = ()>) -> Option<String> {
        let (checkpoints, newest) = watch::channel(String::new());
        let mut throttled = None;
        let named = &mut throttled;
        let reading = async move {
            while let Some(line) = self.next_line().await {
                match Report::parse(&line) {
                    Some(Report::Checkpoint(state)) => drop(checkpoints.send_replace(state.into())),
                    Some(Report::Progress(progress)) => job.report_progress(progress),
                    Some(Report::Spent(quota, amount)) => job.spend(quota, amount),
                    Some(Report::Throttled(quota)) => *named = Some(quota.to_owned()),
                    None => job.notes().warn_once(BAD_LINE),
                }
            }
        };
        let reading = async move {
            tokio::select! {
                () = reading => {}
                () = give_up => {}
            }
        };
        join(reading, save_newest(job, newest)).await;
        throttled
    }

    /// With its newline. A line that is too long is cut, and has none.
    async fn next_line(&mut self) -> Option<Vec<u8>> {
        let mut first = None;
        loop {
            let mut part = Vec::new();
            let count = (&mut self.0).take(LINE_BYTES).read_until(b'\n', &mut part).await.ok()?;
            if count == 0 {
                return first;
            } else if part.ends_with(b"\n") {
                return first.or(Some(part));
            }
            first.get_or_insert(part);
        }
    }
}

impl Report<'_> {
    /// A line with no newline is refused, since its writer may have been killed in the middle.
    pub fn parse(line: &[u8]) -> Option<Report<'_>> {
        let line = str::from_utf8(line).ok()?.strip_suffix('\n')?;
        match line.strip_suffix('\r').unwrap_or(line).split_once(' ')? {
            ("checkpoint", state) if !state.contains('\0') => Some(Report::Checkpoint(state)),
            ("progress", text) => {
                let json = Json::from_text(text.into()).unwrap_or_else(|_| Json::of(text));
                Some(Report::Progress(json))
            }
            ("spent", spent) => {
                let (quota, amount) = spent.split_once('=')?;
                Some(Report::Spent(quota.trim(), amount.trim().parse().ok()?))
            }
            ("throttled", quota) => Some(Report::Throttled(quota.trim())),
            _ => None,
        }
    }
}

/// Skips the states that are overtaken while an earlier one is saved, so the program never waits.
async fn save_newest(job: &Run, mut newest: watch::Receiver<String>) {
    let mut has_warned = false;
    while newest.changed().await.is_ok() {
        let state = newest.borrow_and_update().clone();
        match job.save_checkpoint(state).await {
            // The run is then revoked, which stops the program.
            Err(Error::Stale) => return,
            Err(error) if !has_warned => {
                has_warned = true;
                warn!("a checkpoint is not saved: {error}");
            }
            _ => {}
        }
    }
}

/// A string as it was saved. Any other state, which another kind of worker has saved, as JSON.
fn as_variable(state: &Json) -> String {
    let text = state.decode::<String>().ok().filter(|text| !text.contains('\0'));
    text.unwrap_or_else(|| state.text().to_owned())
}

#[test]
fn a_line_is_read_whole_or_not_at_all() {
    let parse = |line: &'static str| Report::parse(line.as_bytes());
    assert_eq!(parse("checkpoint  \"a b\"\r\n"), Some(Report::Checkpoint(" \"a b\"")));
    assert_eq!(parse("progress [1,2]\n"), Some(Report::Progress(Json::of(&[1, 2]))));
    assert_eq!(parse("progress 1 of 2\n"), Some(Report::Progress(Json::of("1 of 2"))));
    assert_eq!(parse("spent llm tokens=1.5\n"), Some(Report::Spent("llm tokens", 1.5)));
    for bad in ["checkpoint 12", "checkpoint\n", "checkpoint \0\n", "spent a 1\n", "spent a=\n"] {
        assert_eq!(parse(bad), None, "{bad:?}");
    }
}
