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
use nearpull_admin::{AgentReport, HUGE_LAYER, Unpacking};
use nearpull_cache::{Cache, Rate};
use nearpull_history::{History, LogLimiter};
use nearpull_images::Images;
use nearpull_oci::{Naming, Registry, Repositories};
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    hold::Holds, listener::Role, offers::Offers, peer_uploads::PeerUploads, tls::LoopbackTls,
    watchdog::Heartbeat,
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
    /// For all that is sent to peers.
    pub peer_bandwidth: Option<Rate>,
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
    pub images: Images,
    pub history: Arc<History>,
    pub naming: Naming,
    pub bound: Vec<(Role, SocketAddr)>,
    /// Differs for every process.
    pub instance: String,
    pub heartbeat: Arc<Heartbeat>,
    /// Cancelled at SIGTERM.
    pub draining: CancellationToken,
    pub connections: TaskTracker,
    pub bypass: AtomicBool,
    /// In seconds since the Unix epoch, or 0.
    pub last_request: AtomicU64,
    pub agent: Mutex<Option<AgentReport>>,
    pub holds: Arc<Holds>,
    pub offers: Offers,
    pub tls: LoopbackTls,
    pub peer_uploads: Arc<PeerUploads>,
    pub hit_log: LogLimiter,
    pub failure_log: LogLimiter,
}

impl State {
    /// From this size on, a layer that the runtime unpacks is not worth its room in the cache.
    pub fn huge_layer(&self) -> u64 {
        HUGE_LAYER.min(Some(self.cache.store().usage().cap / 2).filter(|half| *half > 0).unwrap_or(u64::MAX))
    }

    pub fn unpacking(&self) -> Option<Unpacking> {
        self.history.unpacking.status(self.holds.is_watched(), self.holds.images())
    }

    pub fn addresses(&self, role: Role) -> impl Iterator<Item = SocketAddr> {
        self.bound.iter().filter(move |bound| bound.0 == role).map(|bound| bound.1)
    }
}
