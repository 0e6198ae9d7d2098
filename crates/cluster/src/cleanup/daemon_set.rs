//! The DaemonSet whose pods clean the nodes.

use std::collections::BTreeSet;

use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Pod};
use kube::{
    ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};

use crate::api::{Cluster, Error, call};

const INSTANCE_LABEL: &str = "app.kubernetes.io/instance";
const COMPONENT_LABEL: &str = "app.kubernetes.io/component";

/// Where the DaemonSet's pods are, by the names of the nodes.
pub(super) struct Cleaners {
    pub has_all_pods: bool,
    pub targets: BTreeSet<String>,
    pub finished: BTreeSet<String>,
    /// The nodes that another release of the chart looks after.
    pub other_releases: BTreeSet<String>,
}

impl Cleaners {
    pub(super) async fn read(cluster: &Cluster, name: &str) -> Result<Self, Error> {
        let set =
            call("read the cleaning DaemonSet", cluster.in_own_namespace::<DaemonSet>().get(name)).await?;
        let pods =
            call("list the cleaning pods", cluster.in_own_namespace::<Pod>().list(&ListParams::default()))
                .await?;
        let is_own =
            |pod: &&Pod| pod.owner_references().iter().any(|it| Some(&it.uid) == set.metadata.uid.as_ref());
        let is_other_release = |pod: &&Pod| {
            pod.labels().get(COMPONENT_LABEL).is_some_and(|component| component == "node")
                && pod.labels().get(INSTANCE_LABEL) != set.labels().get(INSTANCE_LABEL)
        };
        let targets: BTreeSet<String> = pods.iter().filter(is_own).filter_map(target).collect();
        let status = set.status.as_ref().filter(|status| status.observed_generation.is_some());
        Ok(Self {
            has_all_pods: status
                .is_some_and(|it| it.desired_number_scheduled.unsigned_abs() as usize <= targets.len()),
            targets,
            finished: pods.iter().filter(is_own).filter(|pod| is_ready(pod)).filter_map(target).collect(),
            other_releases: pods.iter().filter(is_other_release).filter_map(target).collect(),
        })
    }
}

/// Makes the DaemonSet run on exactly these nodes, whatever their labels and taints. Its pods there keep running.
pub(super) async fn point_at(cluster: &Cluster, name: &str, nodes: &BTreeSet<String>) -> Result<(), Error> {
    // A field selector takes one value, so each node needs a term of its own.
    let term = |node| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    let terms: Vec<Value> = nodes.iter().map(term).collect();
    let patch = Patch::Merge(json!({"spec": {
        "updateStrategy": {"type": "OnDelete", "rollingUpdate": null},
        "template": {"spec": {
            "nodeSelector": null,
            "tolerations": [{"operator": "Exists"}],
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}},
        }},
    }}));
    let sets = cluster.in_own_namespace::<DaemonSet>();
    call("add nodes to the cleaning DaemonSet", sets.patch(name, &PatchParams::default(), &patch))
        .await
        .map(drop)
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// The node that a DaemonSet's pod is meant for. Until it is scheduled, only its affinity says so.
fn target(pod: &Pod) -> Option<String> {
    let spec = pod.spec.as_ref()?;
    spec.node_name.clone().or_else(|| {
        let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
        let terms =
            &affinity.required_during_scheduling_ignored_during_execution.as_ref()?.node_selector_terms;
        terms.first()?.match_fields.as_ref()?.first()?.values.as_ref()?.first().cloned()
    })
}
