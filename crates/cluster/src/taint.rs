//! Adding and lifting nearpull's taints without disturbing anyone else's.

use std::{fmt, str::FromStr, time::Duration};

use k8s_openapi::{
    api::core::v1::{Node, Taint},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::api::{Patch, PatchParams};
use serde_json::json;

use crate::{
    api::{Cluster, Error, call},
    name::is_key,
};

/// The taint that the agent itself puts on a new node. The prefix tells cluster-autoscaler that it is temporary.
const WARMING: &str = "startup-taint.cluster-autoscaler.kubernetes.io/nearpull-warming";

/// The action that an error from [`lift`] names.
pub const LIFT: &str = "lift the taint";

/// A joining node is written to by many, so losing a race or two is normal.
const TRIES: usize = 5;

/// The key of the start-up taint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaintKey(String);

impl TaintKey {
    /// Whether `taint` is the start-up taint or the agent's own, with any value and effect.
    pub fn covers(&self, taint: &Taint) -> bool {
        taint.key == self.0 || taint.key == WARMING
    }
}

impl Default for TaintKey {
    fn default() -> Self {
        Self("startup-taint.cluster-autoscaler.kubernetes.io/nearpull".into())
    }
}

impl FromStr for TaintKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let key = text.trim();
        let wrong =
            || format!("{key:?} is not a taint's key; write it like example.com/name, with no effect");
        is_key(key).then(|| Self(key.to_owned())).ok_or_else(wrong)
    }
}

impl fmt::Display for TaintKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// How long a node is held for its images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deadlines {
    /// Without progress.
    pub stall: Duration,
    /// In all.
    pub total: Duration,
}

impl Default for Deadlines {
    fn default() -> Self {
        Self { stall: Duration::from_secs(2 * 60), total: Duration::from_secs(15 * 60) }
    }
}

pub fn is_warming(taint: &Taint) -> bool {
    taint.key == WARMING
}

/// Lifts the taints that `ours` picks, and says whether there were any.
pub async fn lift(cluster: &Cluster, node: &str, ours: impl Fn(&Taint) -> bool) -> Result<bool, Error> {
    edit(cluster, node, LIFT, |taints| taints.retain(|taint| !ours(taint))).await
}

/// Adds the agent's own taint, and says whether it was absent.
pub async fn add_warming(cluster: &Cluster, node: &str) -> Result<bool, Error> {
    edit(cluster, node, "add the taint", |taints| {
        if !taints.iter().any(is_warming) {
            let time_added = Some(Time(Timestamp::now()));
            taints.push(Taint { key: WARMING.into(), effect: "NoSchedule".into(), value: None, time_added });
        }
    })
    .await
}

/// A patch can only replace the whole list, so it names the version that it was made from.
async fn edit(
    cluster: &Cluster,
    name: &str,
    action: &'static str,
    change: impl Fn(&mut Vec<Taint>),
) -> Result<bool, Error> {
    let nodes = cluster.nodes();
    let changed = |node: &Node| {
        let before = node.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default();
        let mut after = before.to_vec();
        change(&mut after);
        (after != before).then_some(after)
    };
    for _ in 0..TRIES {
        let Some(node) = call(action, nodes.get_opt(name)).await? else { return Ok(false) };
        let Some(taints) = changed(&node) else { return Ok(false) };
        let version = node.metadata.resource_version;
        let patch =
            Patch::Merge(json!({"metadata": {"resourceVersion": version}, "spec": {"taints": taints}}));
        match call(action, nodes.patch(name, &PatchParams::default(), &patch)).await {
            // The answer is the node as stored, which a webhook may have changed.
            Ok(stored) if changed(&stored).is_none() => return Ok(true),
            Err(error) if !error.is_conflict() => return Err(error),
            _ => {}
        }
    }
    Err(Error::Failed { action, cause: "something else keeps changing the node's taints".into() })
}
