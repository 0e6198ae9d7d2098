//! Reading a workload's rollout from its template and its status.

use std::{borrow::Cow, convert::Infallible, marker::PhantomData};

use k8s_openapi::{
    NamespaceResourceScope,
    api::core::v1::{Pod, PodTemplateSpec},
};
use kube::{Resource, api::ObjectMeta};
use serde::Deserialize;

use crate::{
    Cluster,
    follow::{Filter, follow},
    pod::PodView,
    rollout::Rollout,
    workload::{Workload, WorkloadKind},
};

/// Tells `publish` the rollouts of all workloads of one kind.
pub async fn watch<K>(cluster: &Cluster, kind: WorkloadKind, publish: impl FnMut(Vec<Rollout>)) -> Infallible
where
    K: k8s_openapi::Resource + Clone + std::fmt::Debug + Send + 'static,
{
    follow(cluster.everywhere::<Object<K>>(), Filter::default(), |it| it.rollout(kind), publish).await
}

/// The little that is needed of a `K`, since a list brings thousands at once.
#[derive(Clone, Debug, Deserialize)]
#[serde(bound = "")]
struct Object<K> {
    metadata: ObjectMeta,
    spec: Spec,
    #[serde(default)]
    status: Status,
    #[serde(skip)]
    resource: PhantomData<K>,
}

#[derive(Clone, Debug, Deserialize)]
struct Spec {
    template: Template,
    replicas: Option<u32>,
    #[serde(default)]
    paused: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "PodTemplateSpec")]
struct Template(PodView);

/// A DaemonSet has its own names for the same counts.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: Option<i64>,
    #[serde(alias = "currentNumberScheduled")]
    replicas: u32,
    #[serde(alias = "updatedNumberScheduled")]
    updated_replicas: u32,
    #[serde(alias = "numberReady")]
    ready_replicas: u32,
    desired_number_scheduled: u32,
}

impl From<PodTemplateSpec> for Template {
    fn from(template: PodTemplateSpec) -> Self {
        Self(Pod { spec: template.spec, ..Pod::default() }.into())
    }
}

impl<K> Object<K> {
    fn rollout(self, kind: WorkloadKind) -> Option<Rollout> {
        let Self { metadata, spec: Spec { template: Template(pod), replicas, paused }, status, .. } = self;
        let wanted = replicas.unwrap_or(status.desired_number_scheduled);
        // Pods that are shutting down are not counted, and with the strategy Recreate that is all of them.
        let has_old_pods = status.updated_replicas < status.replicas || status.updated_replicas == 0;
        if !has_old_pods || wanted == 0 || paused || metadata.deletion_timestamp.is_some() {
            return None;
        }
        let old = status.replicas.saturating_sub(status.updated_replicas);
        Some(Rollout {
            workload: Workload { kind, namespace: metadata.namespace?, name: metadata.name? },
            images: pod.awaited().map(|it| (it.image.clone(), it.policy)).collect(),
            pull_secrets: pod.pull_secrets,
            pods: u64::from(wanted).next_power_of_two(),
            is_proven: status.ready_replicas > old && status.observed_generation == metadata.generation,
        })
    }
}

impl<K: k8s_openapi::Resource> Resource for Object<K> {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        K::KIND.into()
    }

    fn group((): &()) -> Cow<'_, str> {
        K::GROUP.into()
    }

    fn version((): &()) -> Cow<'_, str> {
        K::VERSION.into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        K::URL_PATH_SEGMENT.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Whether it is proven, if there is a rollout.
    fn rollout(mut spec: Value, status: Value) -> Option<bool> {
        spec["template"] = json!({"spec": {"containers": [{"name": "main", "image": "app:2"}]}});
        let metadata = json!({"namespace": "apps", "name": "web", "generation": 2});
        let object: Object<()> =
            serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap();
        object.rollout(WorkloadKind::Deployment).map(|it| it.is_proven)
    }

    fn status(all: u32, updated: u32, ready: u32) -> Value {
        json!({"observedGeneration": 2, "replicas": all, "updatedReplicas": updated, "readyReplicas": ready})
    }

    #[test]
    fn a_rollout_lasts_while_there_are_old_pods() {
        let four = || json!({"replicas": 4});
        assert_eq!(rollout(four(), status(4, 4, 4)), None);
        assert_eq!(rollout(four(), status(2, 2, 2)), None, "scaling is no rollout");
        assert_eq!(rollout(four(), status(5, 1, 4)), Some(false));
        assert_eq!(rollout(four(), status(0, 0, 0)), Some(false), "Recreate");
        assert_eq!(rollout(json!({"replicas": 0}), status(0, 0, 0)), None);
        assert_eq!(rollout(json!({"replicas": 4, "paused": true}), status(5, 1, 4)), None);
        let daemon_set = json!({"desiredNumberScheduled": 4, "currentNumberScheduled": 4, "numberReady": 4});
        assert_eq!(rollout(json!({}), daemon_set), Some(false));
    }

    #[test]
    fn only_a_ready_pod_of_this_very_template_proves_its_images() {
        assert_eq!(rollout(json!({"replicas": 4}), status(4, 2, 3)), Some(true));
        let mut of_the_template_before = status(4, 2, 3);
        of_the_template_before["observedGeneration"] = json!(1);
        assert_eq!(rollout(json!({"replicas": 4}), of_the_template_before), Some(false));
    }
}
