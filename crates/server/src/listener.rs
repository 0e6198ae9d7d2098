//! One listening socket, and whom it is for.

use std::{
    io,
    net::{SocketAddr, TcpListener},
};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// For the container runtime.
    Node,
    Pods,
    Peers,
    /// Metrics and health only.
    Metrics,
    /// One that a later version has, met in a rollback.
    #[serde(other)]
    Unknown,
}

pub struct Listener {
    pub role: Role,
    /// As configured, so perhaps with port 0.
    pub wanted: SocketAddr,
    pub address: SocketAddr,
    pub socket: TcpListener,
    /// Where it came from, for the log.
    pub origin: &'static str,
}

impl Listener {
    pub fn new(
        role: Role,
        wanted: Option<SocketAddr>,
        socket: TcpListener,
        origin: &'static str,
    ) -> io::Result<Self> {
        let address = socket.local_addr()?;
        socket.set_nonblocking(true)?;
        Ok(Self { role, wanted: wanted.unwrap_or(address), address, socket, origin })
    }
}
