//! What the executor's tasks work with.

use std::{collections::BTreeSet, future::pending};

use nearpull_admin::{Client, PrefetchKind};
use nearpull_cluster::Cluster;
use nearpull_oci::{Digest, ImageRef};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{disk_budget::DiskBudget, permits::Permits};
use crate::{
    facts::SharedFacts,
    layer_queue::Rank,
    plan::{Plan, Wanted},
    runtime::Runtime,
    settings::Settings,
};

pub struct Context<'a> {
    pub settings: &'a Settings,
    pub proxy: &'a Client,
    pub runtime: &'a Runtime,
    pub cluster: Option<&'a Cluster>,
    pub facts: &'a SharedFacts,
    pub plan: watch::Receiver<Plan>,
    pub permits: Permits,
    pub disk: DiskBudget,
}

impl Context<'_> {
    /// Waits for a plan of which `holds` is true.
    pub async fn until(&self, holds: impl FnMut(&Plan) -> bool) {
        if self.plan.clone().wait_for(holds).await.is_err() {
            pending::<()>().await;
        }
    }

    /// With no access to the runtime, the API server's word must do.
    pub async fn runtime_has(&self, image: &ImageRef) -> bool {
        self.runtime.has(image).await.unwrap_or_else(|| self.plan.borrow().in_runtime.contains(image))
    }
}

/// The prefetch of one image.
pub struct Task<'a> {
    pub context: &'a Context<'a>,
    /// As it was first wanted. `rank` has the kind that it has now.
    pub wanted: Wanted,
    pub rank: watch::Receiver<Rank>,
    /// These are cancelled when the previous image, and this one, have begun to download or have given up.
    pub after: Option<CancellationToken>,
    pub begun: CancellationToken,
    /// The fingerprints of the logins that did not open it. None is tried twice.
    pub refused: Mutex<BTreeSet<Digest>>,
}

impl Task<'_> {
    pub async fn until_bound(&self) {
        if self.rank.clone().wait_for(|rank| rank.kind == PrefetchKind::Bound).await.is_err() {
            pending::<()>().await;
        }
    }
}
