//! What the API server can tell of a cluster before nearpull is installed.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec},
    core::v1::{Namespace, Node},
};
use kube::api::{ListParams, PostParams};

use crate::{Cluster, Error, api::call};

/// A sample of what the chart creates: the group and the plural.
const CREATED: [(&str, &str); 3] = [
    ("apps", "daemonsets"),
    ("rbac.authorization.k8s.io", "clusterroles"),
    ("rbac.authorization.k8s.io", "clusterrolebindings"),
];

#[derive(Clone, Debug, Default)]
pub struct Prerequisites {
    /// The API server's version, such as `v1.34.3-eks-1a2b3c`.
    pub kubernetes: String,
    pub namespace: String,
    /// The Pod Security level that the namespace's label enforces.
    pub pod_security: Option<String>,
    /// What the chart creates and this user may not.
    pub forbidden: Vec<&'static str>,
    pub nodes: Vec<NodeInfo>,
}

#[derive(Clone, Debug, Default)]
pub struct NodeInfo {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub os: String,
    pub architecture: String,
    /// Such as `Bottlerocket OS 1.50.0`.
    pub os_image: String,
    /// Such as `containerd://2.1.9`.
    pub runtime: String,
    pub kubelet: String,
    pub disk_pressure: bool,
}

impl From<Node> for NodeInfo {
    fn from(node: Node) -> Self {
        let status = node.status.unwrap_or_default();
        let (info, conditions) =
            (status.node_info.unwrap_or_default(), status.conditions.unwrap_or_default());
        Self {
            name: node.metadata.name.unwrap_or_default(),
            labels: node.metadata.labels.unwrap_or_default(),
            os: info.operating_system,
            architecture: info.architecture,
            os_image: info.os_image,
            runtime: info.container_runtime_version,
            kubelet: info.kubelet_version,
            disk_pressure: conditions.iter().any(|it| it.type_ == "DiskPressure" && it.status == "True"),
        }
    }
}

impl Prerequisites {
    pub(super) async fn read(cluster: &Cluster) -> Result<Self, Error> {
        let (nodes, all, namespaces) =
            (cluster.nodes(), ListParams::default().match_any(), cluster.everywhere::<Namespace>());
        let (version, nodes, namespace, forbidden) = tokio::join!(
            call("read the API server's version", cluster.client().apiserver_version()),
            call("list the nodes", nodes.list(&all)),
            call("read the namespace", namespaces.get(cluster.namespace())),
            forbidden(cluster),
        );
        // The namespace may not exist yet.
        let mut labels = namespace.ok().and_then(|it| it.metadata.labels).unwrap_or_default();
        Ok(Self {
            kubernetes: version?.git_version,
            namespace: cluster.namespace().into(),
            pod_security: labels.remove("pod-security.kubernetes.io/enforce"),
            forbidden,
            nodes: nodes?.into_iter().map(NodeInfo::from).collect(),
        })
    }
}

async fn forbidden(cluster: &Cluster) -> Vec<&'static str> {
    let (reviews, mut forbidden) = (cluster.everywhere::<SelfSubjectAccessReview>(), Vec::new());
    for (group, resource) in CREATED {
        let attributes = ResourceAttributes {
            verb: Some("create".into()),
            group: Some(group.into()),
            resource: Some(resource.into()),
            namespace: (group == "apps").then(|| cluster.namespace().into()),
            ..Default::default()
        };
        let spec =
            SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        let answer = call("check a permission", reviews.create(&PostParams::default(), &review)).await;
        if answer.is_ok_and(|review| review.status.is_some_and(|status| !status.allowed)) {
            forbidden.push(resource);
        }
    }
    forbidden
}
