//! Loopback ports that no other test can take, even while their server restarts.

use std::fmt;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;

use tokio::net::TcpSocket;

use crate::eventually;

/// Below the range from which the kernel picks the ports of outgoing connections.
const PORTS: Range<u16> = 24_000..26_000;

/// A port, held through a lock file until it is dropped. Displays as `127.0.0.1:PORT`.
#[derive(Debug)]
pub struct Port {
    address: SocketAddr,
    _lock: File,
}

impl Port {
    pub fn reserve() -> Port {
        // Start at a random port, so that a client that is still shutting down does not connect to
        // the next test that reserves its server's port.
        let start = fastrand::u16(PORTS);
        let mut numbers = (start..PORTS.end).chain(PORTS.start..start);
        numbers.find_map(Port::try_reserve).expect("every test port is taken")
    }

    /// Reserves a port that stored data names, once no other test holds it.
    pub async fn wait_for(number: u16) -> Port {
        let mut port = None;
        eventually(&format!("port {number} is free"), async || {
            port = Port::try_reserve(number);
            port.is_some()
        })
        .await;
        port.unwrap()
    }

    fn try_reserve(number: u16) -> Option<Port> {
        let user = rustix::process::getuid().as_raw();
        let locks = std::env::temp_dir().join(format!("esker-test-ports-{user}"));
        fs::create_dir_all(&locks).unwrap();
        let lock = File::create(locks.join(number.to_string())).unwrap();
        lock.try_lock().ok()?;
        // Programs other than tests know nothing of the locks.
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let probe = TcpSocket::new_v4().unwrap();
        probe.set_reuseaddr(true).unwrap();
        probe.bind(address).ok()?;
        Some(Port { address, _lock: lock })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(formatter)
    }
}
