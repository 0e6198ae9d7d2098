//! The names of the workloads whose pods are replaced in rollouts.

use std::fmt;

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

/// The surer it is that the new pod comes to the old one's node, the earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WorkloadKind {
    DaemonSet,
    StatefulSet,
    Deployment,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Workload {
    pub kind: WorkloadKind,
    pub namespace: String,
    pub name: String,
}

impl Workload {
    pub fn of_pod(pod: &ObjectMeta) -> Option<Self> {
        let owner = pod.owner_references.iter().flatten().find(|it| it.controller == Some(true))?;
        let (kind, name) = match (owner.api_version.as_str(), owner.kind.as_str()) {
            ("apps/v1", "DaemonSet") => (WorkloadKind::DaemonSet, owner.name.as_str()),
            ("apps/v1", "StatefulSet") => (WorkloadKind::StatefulSet, owner.name.as_str()),
            // A Deployment names each of its ReplicaSets after itself and the hash in this label.
            ("apps/v1", "ReplicaSet") => {
                let hash = pod.labels.as_ref()?.get("pod-template-hash")?;
                (WorkloadKind::Deployment, owner.name.strip_suffix(hash)?.strip_suffix('-')?)
            }
            _ => return None,
        };
        Some(Self { kind, namespace: pod.namespace.clone()?, name: name.into() })
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}/{}", self.kind, self.namespace, self.name)
    }
}
