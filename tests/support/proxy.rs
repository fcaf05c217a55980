//! A loopback TCP proxy, for cutting and stalling connections.

use std::net::Ipv4Addr;

use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinHandle,
};

use super::{block_on, wait::IO};

pub struct Proxy {
    port: u16,
    state: watch::Sender<State>,
    accepting: JoinHandle<()>,
}

#[derive(Clone, Copy, Default)]
struct State {
    cuts: u64,
    refusing: bool,
    stalled: bool,
}

impl Proxy {
    /// Forwards to a port on loopback.
    pub fn to(target: u16) -> Proxy {
        let listener = block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let port = listener.local_addr().unwrap().port();
        let (state, watched) = watch::channel(State::default());
        let accepting = IO.spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let now = *watched.borrow();
                if !now.refusing {
                    tokio::spawn(forward(near, target, now.cuts, watched.clone()));
                }
            }
        });
        Proxy { port, state, accepting }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The broker behind it, as guest.
    pub fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.port)
    }

    /// Drops every connection with no goodbye. New ones get through.
    pub fn cut(&self) {
        self.state.send_modify(|state| state.cuts += 1);
    }

    /// Drops every connection, and each new one, until [`restore`](Proxy::restore).
    pub fn refuse(&self) {
        self.state.send_modify(|state| (state.cuts, state.refusing) = (state.cuts + 1, true));
    }

    /// Keeps connections open and passes nothing on, until [`restore`](Proxy::restore).
    pub fn stall(&self) {
        self.state.send_modify(|state| state.stalled = true);
    }

    pub fn restore(&self) {
        self.state.send_modify(|state| (state.refusing, state.stalled) = (false, false));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
        self.accepting.abort();
    }
}

async fn forward(mut near: TcpStream, target: u16, cuts: u64, mut state: watch::Receiver<State>) {
    let Ok(mut far) = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await else { return };
    let _ = (near.set_nodelay(true), far.set_nodelay(true));
    let mut copy = std::pin::pin!(tokio::io::copy_bidirectional(&mut near, &mut far));
    loop {
        let now = *state.borrow_and_update();
        if now.cuts != cuts {
            return;
        }
        tokio::select! {
            biased;
            changed = state.changed() => if changed.is_err() { return },
            _ = &mut copy, if !now.stalled => return,
        }
    }
}
