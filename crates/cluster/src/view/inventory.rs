//! What the API server knows of each node and its nearpull pod.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::{
    api::core::v1::{Node, Pod},
    jiff::Timestamp,
};
use nearpull_admin::inspect::{Attention, Reason};

use super::NodeStatus;
use crate::{bypass, condition::BYPASSED, node::NodeView};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const VERSION_LABEL: &str = "app.kubernetes.io/version";
const OS_LABEL: &str = "kubernetes.io/os";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Member {
    pub name: String,
    pub uid: Option<String>,
    pub is_ready: bool,
    os: Option<String>,
    /// What its label and its condition say. It stands in for the node's own answer.
    reported: Option<Attention>,
    pod: Option<NodePod>,
}

/// Ordered so that, of a node's two pods during an upgrade, the greater is the one that serves.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodePod {
    state: PodState,
    is_staying: bool,
    created: Timestamp,
    node: String,
    version: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum PodState {
    Waiting(String),
    Running(IpAddr),
}

impl NodePod {
    pub fn of(pod: Pod) -> Option<Self> {
        let status = pod.status.unwrap_or_default();
        let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        let waiting = containers.filter_map(|it| it.state.as_ref()?.waiting.as_ref()?.reason.clone()).next();
        let phase = status.phase.unwrap_or_else(|| "Pending".into());
        let state = match status.pod_ip.and_then(|ip| ip.parse().ok()) {
            Some(ip) if phase == "Running" => PodState::Running(ip),
            _ => PodState::Waiting(waiting.map_or(phase.clone(), |reason| format!("{phase} ({reason})"))),
        };
        Some(Self {
            state,
            is_staying: pod.metadata.deletion_timestamp.is_none(),
            created: pod.metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            node: pod.spec?.node_name?,
            version: pod.metadata.labels.and_then(|mut labels| labels.remove(VERSION_LABEL)),
        })
    }
}

impl From<Node> for Member {
    fn from(node: Node) -> Self {
        let mut node = NodeView::from(node);
        let reason = node.condition.as_ref().map_or("", |condition| &condition.reason);
        let reported = match reason {
            _ if bypass::is_on_for(&node) => Some(Reason::Bypassed.because("the off switch is on")),
            BYPASSED => Some(Reason::Bypassed.because("the off switch is on")),
            "NotServing" => Some(Reason::NotInPath.because("the proxy does not serve")),
            "MirrorNotConfigured" => Some(Reason::NotInPath.because("nearpull is not the runtime's mirror")),
            "MirrorIgnored" => Some(Reason::NotInPath.because("the runtime ignores its mirrors")),
            "ImagesFailing" => Some(Reason::NotWarm.because("images on a warm list are failing")),
            _ => None,
        };
        let os = node.labels.remove(OS_LABEL);
        Self { name: node.name, uid: node.uid, is_ready: node.kubelet_ready, os, reported, pod: None }
    }
}

/// Gives each node its pod, and sorts them by name.
pub fn join(mut nodes: Vec<Member>, mut pods: Vec<NodePod>) -> Vec<Member> {
    pods.sort_unstable();
    let mut pods: BTreeMap<_, _> = pods.into_iter().map(|pod| (pod.node.clone(), pod)).collect();
    nodes.iter_mut().for_each(|node| node.pod = pods.remove(&node.name));
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    nodes
}

impl Member {
    /// Where its pod runs, or why there is none to ask.
    pub fn ip(&self) -> Result<IpAddr, Attention> {
        let detail = match (self.pod.as_ref().map(|pod| &pod.state), self.os.as_deref()) {
            (Some(PodState::Running(ip)), _) => return Ok(*ip),
            (Some(PodState::Waiting(state)), _) => format!("its pod is {state}"),
            (None, Some(os)) if os != "linux" => format!("it runs {os}"),
            (None, _) => "the DaemonSet does not select it, or its pod was not scheduled".into(),
        };
        Err(Reason::NoPod.because(detail))
    }

    /// The version that its pod is labelled with.
    pub fn version(&self) -> Option<&str> {
        self.pod.as_ref()?.version.as_deref()
    }

    /// Its status without an answer from it. `failure` says why there is none, if it was asked.
    pub fn status(&self, failure: Option<Attention>) -> NodeStatus {
        let mut attention = Vec::from_iter(self.ip().err());
        if attention.is_empty() {
            let version = self.version().and_then(other_version);
            // A proxy that refuses the question for being older has said the same.
            let failure = failure.filter(|it| version.is_none() || it.reason != Reason::AnotherVersion);
            attention.extend([failure, self.reported.clone(), version].into_iter().flatten());
        }
        let version = self.version().map(Into::into);
        NodeStatus { name: self.name.clone(), version, attention, ..NodeStatus::default() }
    }
}

pub fn other_version(version: &str) -> Option<Attention> {
    (version != VERSION).then(|| Reason::AnotherVersion.because(format_args!("{version}, not {VERSION}")))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn pod(version: &str, created: &str, status: Value) -> NodePod {
        let metadata = json!({"labels": {VERSION_LABEL: version}, "creationTimestamp": created});
        let spec = json!({"nodeName": "a", "containers": []});
        NodePod::of(from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap())
            .unwrap()
    }

    fn attention(pods: &[&NodePod]) -> Vec<String> {
        let node = Member { name: "a".into(), ..Member::default() };
        let status = join(vec![node], pods.iter().copied().cloned().collect())[0].status(None);
        status.attention.iter().map(|it| format!("{}: {}", it.reason.as_str(), it.detail)).collect()
    }

    #[test]
    fn during_an_upgrade_the_pod_that_serves_speaks_for_the_node() {
        let running = json!({"phase": "Running", "podIP": "192.0.2.1"});
        let container = json!({"name": "serve", "image": "", "imageID": "", "ready": false, "restartCount": 0,
            "state": {"waiting": {"reason": "ImagePullBackOff"}}});
        let old = pod("0.1.0", "2026-01-01T00:00:00Z", running.clone());
        let new = pod(VERSION, "2026-02-01T00:00:00Z", running);
        let stuck = pod(VERSION, "2026-02-01T00:00:00Z", json!({"containerStatuses": [container]}));

        assert_eq!(attention(&[&new, &old]), [""; 0]);
        assert_eq!(attention(&[&old, &stuck]), [format!("another version: 0.1.0, not {VERSION}")]);
        assert_eq!(attention(&[&stuck]), ["no pod: its pod is Pending (ImagePullBackOff)"]);
    }
}
