use std::{collections::HashMap, net::SocketAddr, path::PathBuf, time::Duration};

use http::HeaderMap;
use nearpull_oci::{Registry, Repositories};

use crate::{BaseUrl, Proxies};

#[derive(Debug, Clone, Default)]
pub struct Settings {
    /// For registries with no entry.
    pub defaults: RegistrySettings,
    /// Each entry already includes the defaults.
    pub registries: HashMap<Registry, RegistrySettings>,
    pub hosts_dirs: Vec<PathBuf>,
    pub credentials: CredentialSettings,
    pub proxies: Proxies,
    /// nearpull's own listeners, which nothing may lead back to.
    pub own: Vec<SocketAddr>,
}

impl Settings {
    pub fn of(&self, registry: &Registry) -> &RegistrySettings {
        self.registries.get(registry).unwrap_or(&self.defaults)
    }
}

#[derive(Debug, Clone, Default)]
pub struct RegistrySettings {
    pub host: Host,
    pub tuning: Tuning,
    pub login: Option<PasswordFile>,
    /// The repositories that callers on loopback may read with the node's identity.
    pub share_private: Repositories,
    pub challenge_first: bool,
    pub mirrors: Vec<MirrorSettings>,
}

/// How to reach one server.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Host {
    /// If absent, HTTPS at the registry's name.
    pub url: Option<BaseUrl>,
    pub ca_files: Vec<PathBuf>,
    pub skip_verify: bool,
    /// A certificate and its key, which may be one file.
    pub client_cert: Option<(PathBuf, PathBuf)>,
    /// Marked sensitive, so that `Debug` hides them.
    pub headers: HeaderMap,
}

#[derive(Debug, Clone, PartialEq)]
pub struct MirrorSettings {
    pub host: Host,
    /// Send `?ns=<registry>`.
    pub ns: bool,
    /// It stands in for the registry: for tags, and for what is public.
    pub resolve: bool,
    /// How long it may take to answer, or to send its next byte.
    pub timeout: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tuning {
    pub connect_timeout: Duration,
    pub answer_timeout: Duration,
    /// Takes the place of `answer_timeout` for the blobs of a pull that the registry has already answered for.
    pub layer_timeout: Duration,
    pub stall_timeout: Duration,
    pub stale_after: Duration,
    pub connections: usize,
    pub connections_per_blob: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(3),
            answer_timeout: Duration::from_secs(20),
            // containerd cancels a pull after five minutes without a byte. This leaves it one to fall back in.
            layer_timeout: Duration::from_secs(240),
            stall_timeout: Duration::from_secs(10),
            stale_after: Duration::from_secs(2),
            connections: 32,
            connections_per_blob: 16,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct PasswordFile {
    pub username: String,
    pub path: PathBuf,
}

#[derive(Debug, Clone, Default)]
pub struct CredentialSettings {
    pub docker_configs: Vec<PathBuf>,
    /// The kubelet's `--image-credential-provider-config` and `--image-credential-provider-bin-dir`.
    pub providers: Option<(PathBuf, PathBuf)>,
}
