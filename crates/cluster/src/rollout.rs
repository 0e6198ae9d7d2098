//! The rollouts that are under way. The guard writes them into one ConfigMap, so that no node has to watch workloads.

use std::{
    convert::Infallible,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use nearpull_oci::ImageRef;
use serde::{Deserialize, Serialize};

use crate::{
    Cluster,
    follow::{Filter, follow},
    pod::{PodImage, PodView, PullPolicy},
    workload::Workload,
};

pub(crate) const MAP: &str = "nearpull-rollouts";
pub(crate) const KEY: &str = "rollouts.json";
/// Without a guard to renew it, an announcement ends by itself.
pub(crate) const LIFETIME: Duration = Duration::from_secs(30 * 60);
/// About this many of a workload's pods at most have their nodes ask the registry for an image that may not exist.
const SCOUTS: u64 = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcement {
    /// In seconds since the Unix epoch.
    pub until: i64,
    pub rollouts: Vec<Rollout>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    pub workload: Workload,
    /// Of the new template, in the order in which the kubelet pulls them.
    pub images: Vec<(ImageRef, PullPolicy)>,
    pub pull_secrets: Vec<String>,
    /// How many the workload has, rounded up to a power of two so that scaling seldom changes it.
    pub pods: u64,
    /// A new pod has been ready, so the images exist.
    pub is_proven: bool,
}

impl Announcement {
    pub fn current(&self) -> &[Rollout] {
        if Timestamp::now().as_second() < self.until { &self.rollouts } else { &[] }
    }
}

impl Rollout {
    /// The pod that will replace `old`, with the images that `old` has not brought to its node. It has `old`'s name.
    pub fn successor(&self, old: &PodView) -> PodView {
        let is_new = |(image, policy): &&(ImageRef, PullPolicy)| {
            *policy == PullPolicy::Always || old.images.iter().all(|it| it.image != *image)
        };
        let images = self.images.iter().filter(is_new).cloned();
        // For a template with no secrets, admission adds the service account's, as it did for the old pod.
        let secrets = if self.pull_secrets.is_empty() { &old.pull_secrets } else { &self.pull_secrets };
        PodView {
            images: images
                .map(|(image, policy)| PodImage { image, policy, is_pending: true, started_from: None })
                .collect(),
            pull_secrets: secrets.clone(),
            ..old.clone()
        }
    }

    /// Whether this pod's node is among the few that find out whether the images exist. They need not know each other.
    pub fn is_scout(&self, pod: &str) -> bool {
        let mut hasher = DefaultHasher::new();
        pod.hash(&mut hasher);
        hasher.finish() % self.pods.max(1) < SCOUTS
    }
}

/// Tells `publish` what the guard has announced, once that is known and after each change.
pub async fn watch(cluster: &Cluster, mut publish: impl FnMut(Announcement)) -> Infallible {
    let filter = Filter::default().fields(&format!("metadata.name={MAP}"));
    let read = |map: ConfigMap| serde_json::from_str::<Announcement>(map.data?.get(KEY)?).ok();
    follow(cluster.in_own_namespace(), filter, read, |mut maps| publish(maps.pop().unwrap_or_default())).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::WorkloadKind;

    #[test]
    fn a_workload_of_any_size_has_a_few_scouts() {
        let workload = Workload { kind: WorkloadKind::StatefulSet, namespace: "a".into(), name: "b".into() };
        for size in [1_u64, 3, 16, 17, 200, 1000, 5000] {
            let (workload, pods) = (workload.clone(), size.next_power_of_two());
            let rollout =
                Rollout { workload, images: Vec::new(), pull_secrets: Vec::new(), pods, is_proven: false };
            let scouts = (0..size).filter(|it| rollout.is_scout(&format!("b-{it}"))).count() as u64;
            assert!((size.min(3)..=2 * SCOUTS).contains(&scouts), "{scouts} of {size}");
        }
    }
}
