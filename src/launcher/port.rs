//! Free ports on loopback.

use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};

use anyhow::{Result, bail};

/// A loopback TCP port that is free, and stays so until its owner listens on it.
///
/// It lies below the ports that the system hands out. Holding the UDP port of the same number
/// keeps other processes that run this code away from it.
pub struct Port {
    pub number: u16,
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Result<Port> {
        for _ in 0..1_000 {
            let address = (Ipv4Addr::LOCALHOST, fastrand::u16(16_000..32_000));
            if let Ok(lock) = UdpSocket::bind(address)
                && TcpListener::bind(address).is_ok()
            {
                return Ok(Port { number: address.1, _lock: lock });
            }
        }
        bail!("no port on loopback is free")
    }

    pub fn is_free(&self) -> bool {
        TcpListener::bind((Ipv4Addr::LOCALHOST, self.number)).is_ok()
    }

    pub fn answers(&self) -> bool {
        TcpStream::connect((Ipv4Addr::LOCALHOST, self.number)).is_ok()
    }
}
