//! SIGTERM and Ctrl-C, which mean the same.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// From its creation on, neither signal ends the process.
pub(super) struct Signals([Signal; 2]);

impl Signals {
    pub fn catch() -> io::Result<Signals> {
        Ok(Signals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
