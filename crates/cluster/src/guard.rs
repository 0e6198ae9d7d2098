//! The guard, one to a cluster. It does what a node's agent cannot when the agent is missing: it lifts the taint, and
//! marks the node's condition Unknown. It also keeps the peers' certificates, and announces rollouts.
//!
//! It stores nothing, and a write that is repeated changes nothing, so two guards at once are harmless.

mod agents;
mod rollouts;
mod taints;
mod workloads;

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use k8s_openapi::api::core::v1::Node;
use parking_lot::Mutex;

use crate::{
    Cluster, ObjectName, TaintKey, bypass, certificates,
    follow::{Filter, follow},
    node::NodeView,
};

const PERIOD: Duration = Duration::from_secs(2);
const PARALLEL: usize = 16;

#[derive(Clone, Debug)]
pub struct Settings {
    pub taint_key: TaintKey,
    /// How long a node may wait for its agent's first report.
    pub agent_wait: Duration,
    /// How long an agent may then keep the taint.
    pub taint_timeout: Duration,
    /// How long a node may be without an agent's pod before its condition turns Unknown. If it is absent, the agents
    /// need not run in pods, and the guard leaves the conditions alone.
    pub agent_lost_after: Option<Duration>,
    /// The Secret for the peers' certificates, if there are peers.
    pub peer_secret: Option<ObjectName>,
    /// Whether to watch workloads, and tell the nodes of their rollouts.
    pub rollouts: bool,
}

/// What the watches have shown so far.
#[derive(Default)]
struct View {
    /// The nodes that have one of nearpull's taints or its condition.
    nodes: Vec<NodeView>,
    bypass: bool,
    /// The nodes on which an agent's container runs. It is absent until the pods have been listed.
    with_agent: Option<BTreeSet<String>>,
}

pub async fn run(cluster: Cluster, settings: Settings) -> Infallible {
    let (cluster, settings, view) = (&cluster, &settings, &Mutex::new(View::default()));
    let if_ours = |node: Node| {
        let mut node = NodeView::from(node);
        node.labels.retain(|key, _| key == bypass::LABEL);
        let is_tainted = node.taints.iter().any(|taint| settings.taint_key.covers(taint));
        (is_tainted || node.condition.is_some()).then_some(node)
    };
    let watch_agents = async {
        match settings.agent_lost_after {
            Some(grace) => agents::run(cluster, grace, view).await,
            None => std::future::pending().await,
        }
    };
    let certify = async {
        match &settings.peer_secret {
            Some(secret) => certificates::keep(cluster, secret).await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        never = follow(cluster.nodes(), Filter::default(), if_ours, |nodes| view.lock().nodes = nodes) => never,
        never = bypass::watch(cluster, |is_on| view.lock().bypass = is_on) => never,
        never = taints::run(cluster, settings, view) => never,
        never = watch_agents => never,
        never = certify => never,
        never = rollouts::run(cluster), if settings.rollouts => never,
    }
}
