use std::{
    ffi::OsString,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
    time::Duration,
};

use ipnet::IpNet;
use nearpull_admin::AgentReport;
use nearpull_cache::Cache;
use nearpull_oci::{Naming, Registry, Repositories};
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Role, hold::Holds, ledger::Ledger, metrics::Metrics, peer::Uploads, prefetch_history::PrefetchHistory,
    quiet::Quiet, unpack_history::UnpackHistory, watchdog::Pulse,
};

#[derive(Debug, Clone)]
pub struct Settings {
    /// What the program was built from.
    pub commit: &'static str,
    pub cache_dir: PathBuf,
    /// The flags that give another of the program's commands this configuration.
    pub config_flags: Vec<OsString>,
    pub default_registry: Registry,
    /// Registries that the runtime is always sent to itself.
    pub direct: Vec<Registry>,
    pub connections: usize,
    pub idle_timeout: Duration,
    pub shutdown_grace: Duration,
    pub watchdog: Duration,
    pub pods: PodSettings,
}

#[derive(Debug, Clone, Default)]
pub struct PodSettings {
    pub registries: Repositories,
    /// If absent, any.
    pub allowed_sources: Option<Vec<IpNet>>,
    pub connections: usize,
}

impl PodSettings {
    pub(crate) fn allows(&self, source: IpAddr) -> bool {
        self.allowed_sources
            .as_ref()
            .is_none_or(|networks| networks.iter().any(|network| network.contains(&source)))
    }
}

/// What all connections share.
pub struct State {
    pub settings: Settings,
    pub cache: Arc<Cache>,
    pub naming: Naming,
    pub bound: Vec<(Role, SocketAddr)>,
    /// Differs for every process.
    pub instance: String,
    pub pulse: Arc<Pulse>,
    /// Cancelled at SIGTERM.
    pub draining: CancellationToken,
    pub connections: TaskTracker,
    pub bypass: AtomicBool,
    /// In seconds since the Unix epoch, or 0.
    pub last_request: AtomicU64,
    pub agent: Mutex<Option<AgentReport>>,
    pub prefetch_history: PrefetchHistory,
    pub holds: Holds,
    pub ledger: Ledger,
    pub unpack_history: UnpackHistory,
    pub uploads: Uploads,
    /// Bytes of blobs sent to peers.
    pub uploaded: AtomicU64,
    pub metrics: Metrics,
    pub hit_log: Quiet,
    pub failure_log: Quiet,
}

impl State {
    pub fn addresses(&self, role: Role) -> impl Iterator<Item = SocketAddr> {
        self.bound.iter().filter(move |bound| bound.0 == role).map(|bound| bound.1)
    }
}
