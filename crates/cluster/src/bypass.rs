//! The off switch: a label for one node, and a ConfigMap for the whole cluster. The agents and the guard obey it.

use std::convert::Infallible;

use k8s_openapi::api::core::v1::ConfigMap;

use crate::{
    Cluster,
    follow::{Filter, follow},
    node::NodeView,
};

pub const LABEL: &str = "nearpull/bypass";
/// While a ConfigMap of this name exists, nearpull is bypassed on every node, new ones included.
const MAP: &str = "nearpull-bypass";

pub fn is_on_for(node: &NodeView) -> bool {
    node.labels.get(LABEL).is_some_and(|value| value == "true")
}

/// Tells `publish` whether the cluster's switch is on, once that is known and after each change.
pub async fn watch(cluster: &Cluster, mut publish: impl FnMut(bool)) -> Infallible {
    let filter = Filter::default().fields(&format!("metadata.name={MAP}"));
    follow(cluster.in_own_namespace(), filter, |_: ConfigMap| Some(()), |maps| publish(!maps.is_empty()))
        .await
}
