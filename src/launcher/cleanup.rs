//! Processes and folders that do not outlive their owner, even if it is killed.

use std::{
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

/// A process that ends, with its descendants, when this value is dropped or this process dies.
pub struct OwnedProcess {
    pub child: Child,
    guard: Guard,
}

impl OwnedProcess {
    pub fn spawn(command: &mut Command) -> io::Result<OwnedProcess> {
        let guard = Guard::spawn("kill -KILL 0", Path::new(""))?;
        let group = guard.pid().as_raw_nonzero().get();
        Ok(OwnedProcess { child: command.process_group(group).spawn()?, guard })
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// With its descendants. Its guard runs on, so that they still end if this process dies.
    pub fn freeze(&self, is_frozen: bool) {
        let _ = kill_process_group(
            self.guard.pid(),
            if is_frozen { Signal::STOP } else { Signal::CONT },
        );
        let _ = kill_process(self.guard.pid(), Signal::CONT);
    }

    /// Signals the process alone, unless it has ended: its id may then be another's.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            let _ = kill_process(Pid::from_child(&self.child), signal);
        }
    }
}

impl Drop for OwnedProcess {
    fn drop(&mut self) {
        let _ = kill_process_group(self.guard.pid(), Signal::KILL);
        let _ = self.child.wait();
    }
}

/// A folder that is removed when this value is dropped or this process dies.
pub struct Scratch {
    pub path: PathBuf,
    _guard: Guard,
}

impl Scratch {
    pub fn create() -> io::Result<Scratch> {
        let path = tempfile::Builder::new().prefix("warrener-").tempdir()?.keep();
        // What writes there may be dying at the same moment.
        let guard = Guard::spawn(r#"rm -rf "$0" || { sleep 1; rm -rf "$0"; }"#, &path)?;
        Ok(Scratch { path, _guard: guard })
    }
}

/// A shell that runs a last command when its input closes. The kernel closes that even when no
/// destructor runs. The shell leads a process group of its own, which Ctrl-C does not reach.
struct Guard(Child);

impl Guard {
    fn spawn(last: &str, argument: &Path) -> io::Result<Guard> {
        let mut shell = Command::new("/bin/sh");
        shell.arg("-c").arg(format!("trap '' HUP INT TERM; read -r _; {last}")).arg(argument);
        shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        shell.spawn().map(Guard)
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.0.wait();
    }
}
