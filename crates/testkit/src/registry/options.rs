use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use rustls::ServerConfig;

use crate::{Auth, Authority, Excess, Registry};

/// What kind of registry to start.
#[derive(Clone)]
pub struct Options {
    pub(super) ip: IpAddr,
    pub(super) auth: Auth,
    pub(super) cdn: bool,
    pub(super) multipart: bool,
    pub(super) latency: Duration,
    pub(super) handshake: Duration,
    pub(super) first_byte: Duration,
    pub(super) transfer_limit: Option<(usize, Excess)>,
    pub(super) connection_rate: Option<u64>,
    pub(super) total_rate: Option<u64>,
    pub(super) burst: Option<u64>,
    pub(super) tls: Option<Arc<ServerConfig>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            ip: Ipv4Addr::LOCALHOST.into(),
            auth: Auth::None,
            cdn: false,
            multipart: false,
            latency: Duration::ZERO,
            handshake: Duration::ZERO,
            first_byte: Duration::ZERO,
            transfer_limit: None,
            connection_rate: None,
            total_rate: None,
            burst: None,
            tls: None,
        }
    }
}

impl Options {
    /// An address in a network namespace of the caller's.
    pub fn ip(self, ip: IpAddr) -> Self {
        Self { ip, ..self }
    }

    pub fn auth(self, auth: Auth) -> Self {
        Self { auth, ..self }
    }

    /// Redirects blobs to signed URLs on another port, which like S3 refuses any `Authorization`.
    pub fn cdn(self) -> Self {
        Self { cdn: true, ..self }
    }

    /// Answers several ranges in one request with `multipart/byteranges`. Without this it refuses them.
    pub fn multipart(self) -> Self {
        Self { multipart: true, ..self }
    }

    /// The delay before each response.
    pub fn latency(self, latency: Duration) -> Self {
        Self { latency, ..self }
    }

    /// A further delay before a connection's first response, for the round trips of TCP and TLS.
    pub fn handshake(self, handshake: Duration) -> Self {
        Self { handshake, ..self }
    }

    /// A further delay before each response that carries a blob's bytes, as from slow storage.
    pub fn first_byte(self, first_byte: Duration) -> Self {
        Self { first_byte, ..self }
    }

    /// Sends at most this many blob responses at once.
    pub fn transfer_limit(self, most: usize, excess: Excess) -> Self {
        Self { transfer_limit: Some((most, excess)), ..self }
    }

    pub fn connection_rate(self, bytes_a_second: u64) -> Self {
        Self { connection_rate: Some(bytes_a_second), ..self }
    }

    /// A link that all connections share evenly.
    pub fn total_rate(self, bytes_a_second: u64) -> Self {
        Self { total_rate: Some(bytes_a_second), ..self }
    }

    /// Keeps to its rates by writing this many bytes at once, and then pausing.
    pub fn bursts(self, bytes: u64) -> Self {
        Self { burst: Some(bytes), ..self }
    }

    pub fn tls(self, authority: &Authority) -> Self {
        Self { tls: Some(authority.server(None)), ..self }
    }

    /// TLS that also demands a client certificate from `clients`.
    pub fn mutual_tls(self, authority: &Authority, clients: &Authority) -> Self {
        Self { tls: Some(authority.server(Some(clients))), ..self }
    }

    pub fn start(self) -> Registry {
        Registry::new(self)
    }
}
