//! The pods that are bound to this node, from the one watch that the agent keeps on them.
//!
//! They are apart from the other facts, so that a busy node's pods wake only the loops that read them.

use std::{collections::BTreeMap, convert::Infallible, time::SystemTime};

use k8s_openapi::api::core::v1::Pod;
use nearpull_admin::PodName;
use tokio::sync::watch;

use crate::settings::OwnNode;
use nearpull_cluster::{
    follow::{Filter, follow},
    pod::{PodImage, PodView},
};

/// Empty unless prefetch is on, since only then may the agent read pods.
#[derive(Clone, Default)]
pub struct BoundPods(watch::Sender<Vec<PodView>>);

fn name_of(pod: &PodView) -> PodName {
    PodName { namespace: pod.namespace.clone(), name: pod.name.clone() }
}

impl BoundPods {
    pub fn subscribe(&self) -> watch::Receiver<Vec<PodView>> {
        self.0.subscribe()
    }

    /// The pods that have an image which `is_meant`.
    pub fn with_image(&self, is_meant: impl Fn(&PodImage) -> bool) -> Vec<PodName> {
        let pods = self.0.borrow();
        let users = pods.iter().filter(|pod| pod.images.iter().any(&is_meant));
        users.map(name_of).collect()
    }

    /// When those of these pods that are still starting were bound.
    pub fn bound(&self, names: &[PodName]) -> BTreeMap<PodName, SystemTime> {
        let pods = self.0.borrow();
        let starting = pods.iter().filter_map(|pod| Some((pod.bound?, pod)));
        starting.map(|(bound, pod)| (name_of(pod), bound)).filter(|(name, _)| names.contains(name)).collect()
    }

    /// While the API server is away, the pods stay as they last were.
    pub async fn follow(&self, node: &OwnNode) -> Infallible {
        let fields = format!("spec.nodeName={},status.phase!=Succeeded,status.phase!=Failed", node.name);
        let filter = Filter::default().fields(&fields);
        let publish = |pods| drop(self.0.send_replace(pods));
        follow(node.cluster.everywhere::<Pod>(), filter, |pod| Some(pod.into()), publish).await
    }
}
