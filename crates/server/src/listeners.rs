//! Getting hold of the ports: from systemd, from the process before this one, or by binding them.

use std::{
    io::{self, ErrorKind},
    net::{SocketAddr, TcpListener},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use crate::{
    handover,
    listener::{Listener, Role},
    run_dir,
};

const BACKLOG: i32 = 4096;
/// A predecessor may be just starting, just leaving, or taking its socket back from a failed successor.
const WAIT_FOR_PORT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error(
        "{address} is in use by another program, or by a nearpull with another cache directory; `ss -ltnp` shows which \
         (asking for a hand-over: {handover})"
    )]
    InUse { address: SocketAddr, handover: String },
    #[error("cannot listen on {address}: {cause}")]
    Refused { address: SocketAddr, cause: io::Error },
    #[error("systemd passed a socket that is not a TCP listener: {0}")]
    Activation(io::Error),
    #[error("there is no address to listen on")]
    Nothing,
}

pub struct Listeners(pub(crate) Vec<Listener>);

impl Listeners {
    /// Call it first, and before any thread starts. Connections queue in the kernel from then on.
    pub fn bind(wanted: &[(Role, SocketAddr)], cache_dir: &Path) -> Result<Self, BindError> {
        let mut all = activated(wanted).map_err(BindError::Activation)?;
        let is_activated = all.iter().any(|listener| listener.role == Role::Node);
        let mut inherited = None;
        for &(role, address) in wanted {
            if (is_activated && role == Role::Node) || all.iter().any(|have| have.address == address) {
                continue;
            }
            match acquire(role, address, cache_dir, &mut inherited) {
                Err(BindError::Refused { .. }) if address.is_ipv6() && address.ip().is_loopback() => {}
                listener => all.push(listener?),
            }
        }
        if all.iter().any(|listener| listener.role == Role::Node) {
            Ok(Self(all))
        } else {
            Err(BindError::Nothing)
        }
    }

    pub fn addresses(&self) -> Vec<(Role, SocketAddr)> {
        self.0.iter().map(|listener| (listener.role, listener.address)).collect()
    }
}

/// systemd's sockets take the place of `listen`, but for any that is on another listener's address.
fn activated(wanted: &[(Role, SocketAddr)]) -> io::Result<Vec<Listener>> {
    let mut passed = listenfd::ListenFd::from_env();
    let mut all = Vec::new();
    for index in 0..passed.len() {
        let Some(socket) = passed.take_tcp_listener(index)? else { continue };
        let address = socket.local_addr()?;
        let role = wanted.iter().find(|wanted| wanted.1 == address).map_or(Role::Node, |wanted| wanted.0);
        all.push(Listener::new(role, None, socket, "systemd")?);
    }
    Ok(all)
}

/// The disk is touched only when the port is taken, or is left to chance and so may be a predecessor's.
fn acquire(
    role: Role,
    address: SocketAddr,
    cache_dir: &Path,
    inherited: &mut Option<Vec<Listener>>,
) -> Result<Listener, BindError> {
    let started = Instant::now();
    let fresh = || listen(address).and_then(|socket| Listener::new(role, Some(address), socket, "bound"));
    let refused = |cause| BindError::Refused { address, cause };
    loop {
        if address.port() != 0 {
            match fresh() {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                bound => return bound.map_err(refused),
            }
        }
        let mut problem = "it does not hold that address".to_owned();
        if inherited.is_none() {
            *inherited = handover::receive(cache_dir).map_err(|error| problem = error.to_string()).ok();
        }
        let is_it = |old: &Listener| old.address == address || (old.wanted, old.role) == (address, role);
        if let Some(offered) = inherited
            && let Some(index) = offered.iter().position(is_it)
        {
            return Ok(Listener { role, wanted: address, ..offered.remove(index) });
        }
        let is_late = started.elapsed() > WAIT_FOR_PORT;
        if address.port() == 0 && (is_late || inherited.is_some() || !run_dir::is_in_use(cache_dir)) {
            return fresh().map_err(refused);
        } else if is_late {
            return Err(BindError::InUse { address, handover: problem });
        }
        thread::sleep(Duration::from_millis(50));
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}
