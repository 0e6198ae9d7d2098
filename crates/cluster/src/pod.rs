//! What nearpull needs to know of a Pod: which images the kubelet will ask for, and in what order.

use std::time::SystemTime;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use nearpull_oci::ImageRef;
use serde::{Deserialize, Serialize};

use crate::workload::Workload;

/// Far more than any real pod has, and a bound on what is kept of one.
const MOST_IMAGES: usize = 32;
const MOST_SECRETS: usize = 16;

/// Unlike a Pod, this changes only when a container first starts or gets another image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodView {
    pub namespace: String,
    pub name: String,
    pub uid: Option<String>,
    pub owner: Option<Workload>,
    /// When it was bound to its node, to the second. Absent once it has started.
    pub bound: Option<SystemTime>,
    /// In the order in which the kubelet pulls them: image volumes, init containers and sidecars, then the others.
    pub images: Vec<PodImage>,
    /// By name, in its namespace. Admission has added those of its service account.
    pub pull_secrets: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodImage {
    pub image: ImageRef,
    pub policy: PullPolicy,
    /// The kubelet is still to start its container from it.
    pub is_pending: bool,
    /// By digest, the image that its container was last started from.
    pub started_from: Option<ImageRef>,
}

/// The one that asks most of the registry is the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PullPolicy {
    Never,
    IfNotPresent,
    Always,
}

impl PullPolicy {
    /// The API server fills in the default.
    fn of(text: Option<&str>) -> Self {
        match text {
            Some("Never") => Self::Never,
            Some("Always") => Self::Always,
            _ => Self::IfNotPresent,
        }
    }
}

impl PodView {
    /// The images that the kubelet may still pull for it.
    pub fn awaited(&self) -> impl Iterator<Item = &PodImage> {
        self.images.iter().filter(|it| it.is_pending && it.policy != PullPolicy::Never)
    }
}

impl From<Pod> for PodView {
    fn from(pod: Pod) -> Self {
        let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let is_starting = status.phase.is_none_or(|phase| phase == "Pending");
        let scheduled = status.conditions.into_iter().flatten().find(|it| it.type_ == "PodScheduled");
        // A pod that was created with a node's name has the condition only once the kubelet has seen it.
        let bound =
            scheduled.and_then(|it| it.last_transition_time).or(pod.metadata.creation_timestamp.clone());

        let statuses =
            [status.init_container_statuses, status.container_statuses, status.ephemeral_container_statuses];
        let started: Vec<ContainerStatus> =
            statuses.into_iter().flatten().flatten().filter(|it| !it.image_id.is_empty()).collect();

        let volumes = spec.volumes.into_iter().flatten().filter_map(|volume| volume.image);
        let volumes = volumes.map(|it| (None, it.reference, it.pull_policy));
        let containers = spec.init_containers.into_iter().flatten().chain(spec.containers);
        let containers = containers.map(|it| (Some(it.name), it.image, it.image_pull_policy));
        let ephemeral = spec.ephemeral_containers.into_iter().flatten();
        let ephemeral = ephemeral.map(|it| (Some(it.name), it.image, it.image_pull_policy));

        let is_leaving = pod.metadata.deletion_timestamp.is_some();
        let images = volumes.chain(containers).chain(ephemeral).filter_map(|(container, image, policy)| {
            let image: ImageRef = image?.parse().ok()?;
            let status = started.iter().find(|it| Some(&it.name) == container.as_ref());
            let has_started = match status {
                Some(status) => [&status.image, &status.image_id].into_iter().any(|it| is_named(&image, it)),
                // Volumes are pulled before any container starts.
                None => container.is_none() && !started.is_empty(),
            };
            Some(PodImage {
                image,
                policy: PullPolicy::of(policy.as_deref()),
                is_pending: !has_started && !is_leaving,
                started_from: status.and_then(|status| status.image_id.parse().ok()),
            })
        });
        Self {
            images: images.take(MOST_IMAGES).collect(),
            pull_secrets: spec
                .image_pull_secrets
                .into_iter()
                .flatten()
                .take(MOST_SECRETS)
                .map(|it| it.name)
                .collect(),
            bound: bound.filter(|_| is_starting).map(|time| time.0.into()),
            owner: Workload::of_pod(&pod.metadata),
            namespace: pod.metadata.namespace.unwrap_or_default(),
            name: pod.metadata.name.unwrap_or_default(),
            uid: pod.metadata.uid,
        }
    }
}

/// A runtime may report another of the image's tags. The image then seems pending, and is found in the runtime.
fn is_named(image: &ImageRef, reported: &str) -> bool {
    reported.parse::<ImageRef>().is_ok_and(|reported| reported == *image)
}

#[cfg(test)]
mod tests {
    use nearpull_oci::Digest;
    use serde_json::{Value, json};

    use super::*;

    fn awaited(pod: &Value) -> Vec<String> {
        let view = PodView::from(serde_json::from_value::<Pod>(pod.clone()).unwrap());
        view.awaited().map(|it| it.image.name.repository.as_str().replace("library/", "")).collect()
    }

    fn pod() -> Value {
        let container = |name: &str| json!({"name": name, "image": format!("{name}:1")});
        json!({"metadata": {}, "spec": {
            "containers": [
                container("main"),
                {"name": "local", "image": "local:1", "imagePullPolicy": "Never"},
                {"name": "wrong", "image": "Not An Image"},
            ],
            "initContainers": [container("init"), container("sidecar")],
            "volumes": [{"name": "scratch", "emptyDir": {}}, {"name": "model", "image": {"reference": "model:1"}}],
        }})
    }

    fn started(name: &str, image: &str) -> Value {
        let id = format!("docker.io/library/{name}@{}", Digest::sha256(b""));
        json!({"name": name, "image": image, "imageID": id, "ready": true, "restartCount": 0})
    }

    #[test]
    fn images_are_awaited_in_the_kubelets_order_until_their_containers_start() {
        let mut pod = pod();
        assert_eq!(awaited(&pod), ["model", "init", "sidecar", "main"]);
        let waiting = json!({"name": "sidecar", "image": "sidecar:1", "imageID": "", "ready": false, "restartCount": 0});
        pod["status"] =
            json!({"initContainerStatuses": [started("init", "docker.io/library/init:1"), waiting]});
        assert_eq!(awaited(&pod), ["sidecar", "main"]);
        pod["metadata"]["deletionTimestamp"] = json!("2020-01-01T00:00:00Z");
        assert_eq!(awaited(&pod), [""; 0]);
    }

    #[test]
    fn a_running_container_awaits_its_image_again_only_if_that_is_changed() {
        let mut pod = json!({"metadata": {}, "status": {"containerStatuses": [started("main", "main:1")]}});
        let by_digest = format!("main@{}", Digest::sha256(b""));
        for (image, count) in [("main:1", 0), (&by_digest, 0), ("main:2", 1)] {
            pod["spec"] = json!({"containers": [{"name": "main", "image": image}]});
            assert_eq!(awaited(&pod).len(), count, "{image}");
        }
    }
}
