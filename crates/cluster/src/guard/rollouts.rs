//! Announcing rollouts to the nodes. Each write goes to every node, so the writes are kept small and few.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment, StatefulSet},
        core::v1::ConfigMap,
    },
    jiff::Timestamp,
};
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use tracing::warn;

use super::workloads;
use crate::{
    Cluster,
    api::call,
    rollout::{Announcement, KEY, LIFETIME, MAP, Rollout},
    workload::WorkloadKind,
};

/// About a thousand rollouts.
const LARGEST: usize = 256 << 10;
/// What each node is sent at most, on average.
const BYTES_A_SECOND: f64 = 4096.0;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(10);

type ByKind = BTreeMap<WorkloadKind, Vec<Rollout>>;

pub(super) async fn run(cluster: &Cluster) -> Infallible {
    let found = watch::Sender::new(ByKind::new());
    let set = |kind| {
        let found = &found;
        move |rollouts| found.send_modify(|all| drop(all.insert(kind, rollouts)))
    };
    let (daemon, stateful, deployment) =
        (WorkloadKind::DaemonSet, WorkloadKind::StatefulSet, WorkloadKind::Deployment);
    tokio::select! {
        never = workloads::watch::<DaemonSet>(cluster, daemon, set(daemon)) => never,
        never = workloads::watch::<StatefulSet>(cluster, stateful, set(stateful)) => never,
        never = workloads::watch::<Deployment>(cluster, deployment, set(deployment)) => never,
        never = announce(cluster, found.subscribe()) => never,
    }
}

async fn announce(cluster: &Cluster, mut found: watch::Receiver<ByKind>) -> Infallible {
    // A part would call off what an earlier guard has announced.
    let _ = found.wait_for(|all| all.len() == 3).await;
    let (mut announced, mut renewal) = (Vec::new(), Some(Instant::now()));
    loop {
        let rollouts = next(&found.borrow_and_update(), &announced);
        if rollouts == announced && renewal.is_none_or(|due| Instant::now() < due) {
            tokio::select! {
                _ = found.changed() => {}
                () = sleep_until(renewal.unwrap_or_else(Instant::now)), if renewal.is_some() => {}
            }
            continue;
        }
        let announcement =
            Announcement { until: Timestamp::now().as_second() + LIFETIME.as_secs() as i64, rollouts };
        let text = json!(announcement).to_string();
        let (maps, patch) =
            (cluster.in_own_namespace::<ConfigMap>(), Patch::Merge(json!({"data": {KEY: text}})));
        if let Err(error) = call("announce rollouts", maps.patch(MAP, &PatchParams::default(), &patch)).await
        {
            warn!("{error}; trying again");
            sleep(AFTER_FAILURE).await;
            continue;
        }
        announced = announcement.rollouts;
        renewal = (!announced.is_empty()).then(|| Instant::now() + LIFETIME / 3);
        sleep(SHORTEST_PAUSE.max(Duration::from_secs_f64(text.len() as f64 / BYTES_A_SECOND))).await;
    }
}

/// What was proven stays so, although the count of ready pods goes up and down.
fn next(found: &ByKind, announced: &[Rollout]) -> Vec<Rollout> {
    let proven =
        BTreeMap::from_iter(announced.iter().filter(|it| it.is_proven).map(|it| (&it.workload, &it.images)));
    let mut size = 0;
    let fitting = found.values().flatten().take_while(|it| {
        size += json!(it).to_string().len();
        size <= LARGEST
    });
    let is_proven = |it: &Rollout| it.is_proven || proven.get(&it.workload) == Some(&&it.images);
    fitting.map(|it| Rollout { is_proven: is_proven(it), ..it.clone() }).collect()
}
