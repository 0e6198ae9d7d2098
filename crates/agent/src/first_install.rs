//! Getting the peers' Secret mounted on a first install, where the guard makes it after this pod has started.
//!
//! The kubelet refreshes a pod's mounts whenever it syncs the pod. Unprompted, it does so every 60 to 90 s, but it also
//! does when a container passes its startup probe. So the agent fails that probe until the guard runs. The agent is at
//! work meanwhile, and needs no right to read the Secret.

use std::time::Duration;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use nearpull_admin::Client;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::members::slices_of;
use nearpull_cluster::{
    Cluster,
    follow::{self, Filter},
};

/// What the startup probe reports meanwhile.
pub const WAITING: &str =
    "waiting for the proxy's peer certificate, which the guard makes on a first install";

const POLL: Duration = Duration::from_millis(100);
/// A guard that cannot run must not stop a rollout.
const DEADLINE: Duration = Duration::from_secs(30);

/// Returns once the proxy has its certificate, or the kubelet can fetch it. The guard makes it as soon as it starts.
pub async fn until_certificate_exists(proxy: &Client, cluster: &Cluster, guard_service: &str) {
    let until_proxy = async |holds: fn(bool) -> bool| {
        while !proxy.hello().await.is_ok_and(|hello| holds(hello.lacks_peer_certificate)) {
            sleep(POLL).await;
        }
    };
    let guard_runs = async {
        // Most proxies start with their certificate, and their agents ask the API server nothing.
        until_proxy(|lacks| lacks).await;
        let filter = Filter::default().labels(&slices_of(guard_service));
        follow::until(cluster.in_own_namespace(), filter, has_ready_endpoint, |ready| !ready.is_empty())
            .await;
    };
    let either = async {
        tokio::select! {
            () = until_proxy(|lacks| !lacks) => {}
            () = guard_runs => {}
        }
    };
    if timeout(DEADLINE, either).await.is_err() {
        warn!("no longer {WAITING}");
    }
}

fn has_ready_endpoint(slice: EndpointSlice) -> Option<()> {
    let mut conditions = slice.endpoints.into_iter().filter_map(|endpoint| endpoint.conditions);
    conditions.any(|conditions| conditions.ready == Some(true)).then_some(())
}
