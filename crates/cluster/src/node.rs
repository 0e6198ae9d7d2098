//! What nearpull needs to know of a Node, and the Events that it records there.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, Node, ObjectReference, Taint},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::api::{ObjectMeta, PostParams};
use tracing::{info, warn};

use crate::{
    api::{Cluster, Error, call},
    condition::Condition,
    taint,
};

/// Selects the pods of nearpull's DaemonSet.
pub const NODE_PODS: &str = "app.kubernetes.io/name=nearpull,app.kubernetes.io/component=node";

/// The parts of a Node that nearpull uses. Unlike a Node, this does not change with the kubelet's heartbeats.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    pub name: String,
    pub uid: Option<String>,
    pub created: Timestamp,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub kubelet_ready: bool,
    pub disk_pressure: bool,
    /// Such as `containerd://2.1.9`.
    pub runtime: String,
    pub condition: Option<Condition>,
}

impl From<Node> for NodeView {
    fn from(node: Node) -> Self {
        let status = node.status.unwrap_or_default();
        let conditions = status.conditions.unwrap_or_default();
        let holds = |kind| conditions.iter().any(|it| it.type_ == kind && it.status == "True");
        Self {
            name: node.metadata.name.unwrap_or_default(),
            uid: node.metadata.uid,
            created: node.metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            labels: node.metadata.labels.unwrap_or_default(),
            taints: node.spec.and_then(|spec| spec.taints).unwrap_or_default(),
            kubelet_ready: holds("Ready"),
            disk_pressure: holds("DiskPressure"),
            runtime: status.node_info.map(|info| info.container_runtime_version).unwrap_or_default(),
            condition: Condition::find(&conditions),
        }
    }
}

/// How long ago `then` was at `now`; zero if it is still to come.
pub fn age(then: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(then).try_into().unwrap_or_default()
}

/// Something that `kubectl describe node` should show.
pub struct NodeEvent {
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
}

impl NodeEvent {
    /// For a change to the Node that the API server or an admission webhook has denied.
    pub fn denied(error: &Error) -> Self {
        let advice = "On AKS, nearpull can lift only a node initialization taint, not a node pool's taint.";
        let advice = if matches!(error, Error::Refused { action: taint::LIFT, .. }) { advice } else { "" };
        let message = format!("nearpull {error}. {advice}").trim_end().into();
        Self { warning: true, reason: "NearpullDenied", message }
    }

    /// Logs it and records it as an Event. A failure is only logged, since nothing depends on an Event.
    pub async fn record(self, cluster: &Cluster, node: &NodeView) {
        info!(node = node.name, reason = self.reason, "{}", self.message);
        let now = Some(Time(Timestamp::now()));
        let event = Event {
            metadata: ObjectMeta { generate_name: Some("nearpull-".into()), ..Default::default() },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Node".into()),
                name: Some(node.name.clone()),
                uid: node.uid.clone(),
                ..Default::default()
            },
            type_: Some(if self.warning { "Warning" } else { "Normal" }.into()),
            reason: Some(self.reason.into()),
            message: Some(self.message),
            source: Some(EventSource { component: Some("nearpull".into()), host: None }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Default::default()
        };
        // Events about objects that have no namespace belong in this one.
        let events = cluster.within("default");
        if let Err(error) = call("record an Event", events.create(&PostParams::default(), &event)).await {
            warn!(node = node.name, "{error}");
        }
    }
}
