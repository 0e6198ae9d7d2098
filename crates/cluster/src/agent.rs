//! The agent, one to a node.
//!
//! Watches of the API server and its loops share one set of [`Facts`]. No loop waits for another, so a silent
//! API server never delays the mirror config, and a silent daemon or registry never delays a deadline.
//!
//! | Loop | Reads | Acts on |
//! |---|---|---|
//! | [`host`] | the off switch, the members | the daemon, the runtime's mirror config |
//! | [`warmer`] | the warm lists | the daemon's pins, the runtime's images |
//! | [`prefetch`] | the pods | the [`Plan`] of what to prefetch |
//! | [`node_writer`] | all of it | the Node's taints and condition |

mod arrivals;
mod facts;
mod first_install;
mod heartbeat;
mod host;
mod image;
mod members;
mod node_writer;
mod pods;
mod prefetch;
mod pulls;
mod readiness;
mod unscheduled;
mod warmer;
mod watches;

use std::{convert::Infallible, path::PathBuf, time::Duration};

use nearpull_admin::Client;
use nearpull_node::cri::Runtime;
use tracing::warn;

use self::{
    facts::{Facts, SharedFacts},
    heartbeat::Heartbeat,
    pods::BoundPods,
};
pub use self::{
    heartbeat::check,
    host::HostsFolderReplaced,
    prefetch::{Plan, Planning, Wanted},
};
use crate::{Cluster, Deadlines, ObjectName, TaintKey, taint};

/// How long a stopping agent tries to lift its own taint. The guard covers a failure.
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Settings {
    /// The daemon's cache folder.
    pub cache_dir: PathBuf,
    pub runtime: nearpull_node::Settings,
    /// The runtime's CRI socket, if warming or unpacking has given it to the agent. The account of pulls only reads there.
    pub cri_socket: Option<PathBuf>,
    /// The file that [`check`] reads.
    pub heartbeat: Option<PathBuf>,
    /// The guard's Service. With it, [`check`] fails at first, until the peers' certificate exists.
    pub guard_service: Option<ObjectName>,
    pub policy: Policy,
    /// With it, the agent watches pods.
    pub prefetch: Option<Planning>,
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

/// Runs until `stop`. With no `node` it only keeps the mirror config in place.
pub async fn run(
    settings: Settings,
    node: Option<OwnNode>,
    stop: impl Future<Output = ()>,
) -> Result<(), HostsFolderReplaced> {
    let shared = SharedFacts::new(Facts::default());
    let pods = BoundPods::default();
    let daemon = Client::new(&settings.cache_dir);
    let cri = settings.cri_socket.clone().map(Runtime::new);
    let heartbeat = Heartbeat::new(settings.heartbeat.clone());

    let in_cluster = async {
        let Some(node) = &node else { return std::future::pending::<Infallible>().await };
        tokio::select! {
            never = watches::run(node, &settings.policy, &shared) => never,
            never = warmer::run(&daemon, &settings.policy, &shared, heartbeat.pulse()) => never,
            never = prefetch::run(node, &settings, &shared, &pods) => never,
            never = node_writer::run(node, &settings.policy, &shared, heartbeat.pulse()) => never,
        }
    };
    let beating = async {
        if let Some((node, guard)) = node.as_ref().zip(settings.guard_service.as_ref()) {
            heartbeat.hold(first_install::WAITING).await;
            first_install::until_certificate_exists(&daemon, &node.cluster, guard).await;
        }
        heartbeat.run().await
    };
    tokio::select! {
        replaced = host::run(&daemon, &settings, node.is_some(), &shared, heartbeat.pulse()) => return Err(replaced),
        never = in_cluster => match never {},
        never = pulls::run(&daemon, cri.as_ref(), &pods) => match never {},
        never = arrivals::run(&daemon, cri.as_ref(), node.is_some(), &shared, &pods) => match never {},
        never = beating => match never {},
        () = stop => {}
    }

    if let Some(node) = node.filter(|_| settings.policy.taint_while_warming && shared.read().is_active) {
        let lift = taint::lift(&node.cluster, &node.name, taint::is_warming);
        if let Ok(Err(error)) = tokio::time::timeout(SHUTDOWN_DEADLINE, lift).await {
            warn!("{error}");
        }
    }
    Ok(())
}
