//! The cluster's part of `helm uninstall`, run once the agents and the guard have lost their rights.
//!
//! A DaemonSet cleans the nodes that the chart selects now. A node that has nearpull's condition and is no longer
//! selected has lost its pod and kept its files, so the DaemonSet is then pointed at such nodes too. A node that
//! cannot be cleaned keeps the condition, which says so.

mod daemon_set;

use std::{collections::BTreeSet, time::Duration};

use daemon_set::Cleaners;
use futures_util::{StreamExt, stream};
use kube::api::ListParams;

use crate::{
    ObjectName, TaintKey,
    api::{Cluster, Error, call},
    certificates,
    condition::Condition,
    node::{NodeEvent, NodeView},
    taint,
};

const PERIOD: Duration = Duration::from_secs(1);
const PARALLEL: usize = 16;
/// The DaemonSet is pointed at nodes by name, so that waits until few of the selected nodes are left to be named.
const MOST_UNFINISHED: usize = 50;
const MARKING_DEADLINE: Duration = Duration::from_secs(60);
const NOT_CLEANED: &str = "nearpull was uninstalled, but this node keeps its cache and mirror entries. Run `nearpull uninstall --purge` on it.";

#[derive(Clone, Debug)]
pub struct Settings {
    pub taint_key: TaintKey,
    pub peer_secret: Option<ObjectName>,
    /// The DaemonSet whose pods clean each node, and are ready when they have.
    pub daemon_set: ObjectName,
    pub timeout: Duration,
}

/// Removes nearpull's taints, conditions and Secret, and waits for the live nodes to be cleaned.
///
/// Returns what is left undone, with a line for each node that was not cleaned.
pub async fn run(cluster: &Cluster, settings: &Settings) -> Vec<String> {
    let mut cleanup =
        Cleanup { cluster, settings, cleaned: BTreeSet::new(), left: Vec::new(), added: BTreeSet::new() };
    let mut problems = vec!["the API server has not answered".to_owned()];
    let rounds = async {
        loop {
            problems = cleanup.round().await.unwrap_or_else(|error| vec![error.to_string()]);
            if problems.is_empty() && !cleanup.left.iter().any(|node| node.kubelet_ready) {
                break;
            }
            tokio::time::sleep(PERIOD).await;
        }
    };
    let _ = tokio::time::timeout(settings.timeout, rounds).await;

    let marking = stream::iter(&cleanup.left).for_each_concurrent(PARALLEL, |node| mark(cluster, node));
    let _ = tokio::time::timeout(MARKING_DEADLINE, marking).await;
    problems.extend(cleanup.left.iter().map(|node| {
        let why = if node.kubelet_ready { "its cleaning pod did not finish" } else { "it is not Ready" };
        format!("{} was not cleaned, since {why}; run `nearpull uninstall --purge` on it", node.name)
    }));
    problems
}

struct Cleanup<'a> {
    cluster: &'a Cluster,
    settings: &'a Settings,
    cleaned: BTreeSet<String>,
    /// The nodes that may still have nearpull's files.
    left: Vec<NodeView>,
    /// The nodes that the DaemonSet has been pointed at.
    added: BTreeSet<String>,
}

impl Cleanup<'_> {
    /// Returns the problems other than nodes that are not clean yet.
    async fn round(&mut self) -> Result<Vec<String>, Error> {
        let (cluster, settings) = (self.cluster, self.settings);
        let nodes = call("list the nodes", cluster.nodes().list(&ListParams::default())).await?;
        let nodes: Vec<NodeView> = nodes.into_iter().map(Into::into).collect();
        let cleaners = Cleaners::read(cluster, &settings.daemon_set).await;
        if let Ok(cleaners) = &cleaners {
            self.cleaned.extend(cleaners.finished.iter().cloned());
        }

        let cleaned = &self.cleaned;
        let swept = stream::iter(&nodes).map(|node| async move {
            let outcome = sweep(cluster, &settings.taint_key, node, cleaned.contains(&node.name)).await;
            outcome.err().map(|error| format!("{}: {error}", node.name))
        });
        let mut problems: Vec<_> = swept.buffered(PARALLEL).filter_map(std::future::ready).collect().await;
        if let Some(secret) = &settings.peer_secret {
            problems
                .extend(certificates::discard(cluster, secret).await.err().map(|error| error.to_string()));
        }

        let cleaners = cleaners?;
        let had_nearpull = |node: &NodeView| {
            cleaners.targets.contains(&node.name)
                || (node.condition.is_some() && !cleaners.other_releases.contains(&node.name))
        };
        self.left =
            nodes.into_iter().filter(|node| had_nearpull(node) && !cleaned.contains(&node.name)).collect();
        if cleaners.has_all_pods {
            self.add_nodes_without_pod(&cleaners).await?;
        } else {
            problems.push(format!("the DaemonSet {} has not made all its pods", settings.daemon_set));
        }
        Ok(problems)
    }

    async fn add_nodes_without_pod(&mut self, cleaners: &Cleaners) -> Result<(), Error> {
        let live = self.left.iter().filter(|node| node.kubelet_ready).map(|node| node.name.clone());
        let live: BTreeSet<String> = live.collect();
        let is_missed = |name: &String| !cleaners.targets.contains(name) && !self.added.contains(name);
        if live.iter().any(is_missed) && live.intersection(&cleaners.targets).count() <= MOST_UNFINISHED {
            daemon_set::point_at(self.cluster, &self.settings.daemon_set, &live).await?;
            self.added = live;
        }
        Ok(())
    }
}

async fn sweep(cluster: &Cluster, key: &TaintKey, node: &NodeView, is_clean: bool) -> Result<(), Error> {
    if node.taints.iter().any(|taint| key.covers(taint)) {
        taint::lift(cluster, &node.name, |taint| key.covers(taint)).await?;
    }
    if is_clean && node.condition.is_some() {
        Condition::withdraw(cluster, &node.name).await?;
    }
    Ok(())
}

/// Leaves the news on the Node, which outlives the Job and its log.
async fn mark(cluster: &Cluster, node: &NodeView) {
    if node.condition.is_some() {
        let condition = Condition::unknown("NotCleaned", NOT_CLEANED);
        if let Err(error) = condition.publish(cluster, &node.name, node.condition.as_ref()).await {
            tracing::warn!(node = node.name, "{error}");
        }
    }
    NodeEvent { warning: true, reason: "NearpullNotCleaned", message: NOT_CLEANED.into() }
        .record(cluster, node)
        .await;
}
