use std::{path::PathBuf, time::Duration};

use nearpull_cluster::{Cluster, Deadlines, ObjectName, TaintKey};
use nearpull_store::Amount;

#[derive(Clone, Debug)]
pub struct Settings {
    /// The proxy's cache directory.
    pub cache_dir: PathBuf,
    pub runtime: nearpull_node::Settings,
    /// The file that [`check`](crate::check) reads.
    pub heartbeat: Option<PathBuf>,
    /// The guard's Service. With it, [`check`](crate::check) fails at first, until the peers' certificate exists.
    pub guard_service: Option<ObjectName>,
    pub policy: Policy,
    /// With it, the agent watches pods.
    pub prefetch: Option<PrefetchSettings>,
    /// With it, the agent unpacks layers for the runtime.
    pub unpack: Option<UnpackSettings>,
}

/// What the agent does in a cluster.
#[derive(Clone, Debug)]
pub struct Policy {
    /// Where warm lists are, besides nearpull's own namespace.
    pub warm_namespaces: Vec<ObjectName>,
    /// How often tags are resolved again.
    pub warm_refresh: Duration,
    /// The runtime's CRI socket, if warm images should be pulled into it too.
    pub runtime_socket: Option<PathBuf>,
    pub taint_key: TaintKey,
    pub deadlines: Deadlines,
    /// Whether to taint a new node while it warms.
    pub taint_while_warming: bool,
    /// The Service whose endpoints are the peers.
    pub peer_service: Option<ObjectName>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            warm_namespaces: Vec::new(),
            warm_refresh: Duration::from_secs(5 * 60),
            runtime_socket: None,
            taint_key: TaintKey::default(),
            deadlines: Deadlines::default(),
            taint_while_warming: false,
            peer_service: None,
        }
    }
}

/// The Node that this agent runs on.
#[derive(Clone)]
pub struct OwnNode {
    pub cluster: Cluster,
    pub name: String,
}

#[derive(Clone, Debug)]
pub struct UnpackSettings {
    /// The runtime's socket, as this process finds it.
    pub socket: PathBuf,
    /// For all layers together. By default it follows from the number of cores.
    pub threads: Option<usize>,
    /// Unpacking stops before it leaves the snapshots' disk with less than this.
    pub min_free: Amount,
    /// Whether each layer is synced to disk before it is committed. By default, if containerd would do so.
    pub sync: Option<bool>,
    /// How long a stopping agent goes on with the pulls that wait for it.
    pub shutdown_grace: Duration,
}

impl UnpackSettings {
    pub fn is_for_crio(&self) -> bool {
        self.socket.ends_with("crio.sock")
    }
}

#[derive(Clone, Debug)]
pub struct PrefetchSettings {
    /// The names of the pull secrets that the agent may read, in any namespace.
    pub pull_secrets: Vec<ObjectName>,
    /// How long after its creation a node prefetches for unscheduled pods.
    pub guess_for: Duration,
    /// Taints that will be lifted as a node starts, besides the well-known ones.
    pub startup_taints: Vec<TaintKey>,
    /// Whether to fetch for the rollouts that the guard announces.
    pub rollouts: bool,
    /// The compressed bytes that all guesses together may fetch.
    pub guess_budget: u64,
    /// Nothing is unpacked ahead of its pull, or kept so, while the snapshots' disk has less than this.
    pub min_free: Amount,
}
