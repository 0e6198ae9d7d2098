//! Marking the condition Unknown on a node whose agent is gone, since what the agent last wrote no longer holds.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::warn;

use super::{PARALLEL, PERIOD, View};
use crate::{
    Cluster,
    condition::Condition,
    follow::{Filter, follow},
    node::{NODE_PODS, NodeEvent, NodeView},
};

const AGENT_CONTAINER: &str = "agent";
const SUMMARY: &str =
    "nearpull's agent no longer runs on this node. Its cache and its mirror entries may still be there.";

pub(super) async fn run(cluster: &Cluster, grace: Duration, view: &Mutex<View>) -> Infallible {
    let pods = follow(
        cluster.in_own_namespace(),
        Filter::default().labels(NODE_PODS),
        node_of_running_agent,
        |nodes| {
            view.lock().with_agent = Some(nodes.into_iter().collect());
        },
    );
    let mark = async {
        let mut missing_since = HashMap::<String, Instant>::new();
        loop {
            tokio::time::sleep(PERIOD).await;
            let mut nodes = without_agent(&view.lock());
            let since = |node: &NodeView| missing_since.get(&node.name).copied().unwrap_or_else(Instant::now);
            missing_since = nodes.iter().map(|node| (node.name.clone(), since(node))).collect();
            nodes.retain(|node| missing_since.get(&node.name).is_some_and(|since| since.elapsed() >= grace));
            stream::iter(nodes).for_each_concurrent(PARALLEL, |node| mark_unknown(cluster, node)).await;
        }
    };
    tokio::select! {
        never = pods => never,
        never = mark => never,
    }
}

fn node_of_running_agent(pod: Pod) -> Option<String> {
    let containers = pod.status?.container_statuses?;
    containers.into_iter().find(|container| container.name == AGENT_CONTAINER)?.state?.running?;
    pod.spec?.node_name
}

/// The nodes whose condition is still an agent's, though no agent runs there.
fn without_agent(view: &View) -> Vec<NodeView> {
    let Some(with_agent) = &view.with_agent else { return Vec::new() };
    let has_report = |node: &NodeView| node.condition.as_ref().is_some_and(|it| it.ready.is_some());
    view.nodes.iter().filter(|node| has_report(node) && !with_agent.contains(&node.name)).cloned().collect()
}

async fn mark_unknown(cluster: &Cluster, node: NodeView) {
    match Condition::unknown("AgentGone", SUMMARY).publish(cluster, &node.name, node.condition.as_ref()).await
    {
        Ok(()) => {
            let event = NodeEvent { warning: true, reason: "NearpullAgentGone", message: SUMMARY.into() };
            event.record(cluster, &node).await;
        }
        Err(error) => warn!(node = node.name, "{error}"),
    }
}
