//! Collecting the nodes' totals while they are there to be asked, and storing those of the nodes that have left.

use std::{convert::Infallible, time::Duration};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use parking_lot::Mutex;
use serde_json::json;
use tracing::warn;

use super::{
    answers::{Answers, now},
    totals::{Gone, RunningTotals},
};
use crate::{Cluster, Error, ObjectName, api::call};

/// The totals are collected this often, and less often in a cluster of more than 250 nodes.
const SHORTEST_PERIOD: Duration = Duration::from_secs(15);
const PERIOD_PER_NODE: Duration = Duration::from_millis(60);
const TIMEOUT: Duration = Duration::from_secs(5);
const KEY: &str = "gone.json";

pub async fn run(cluster: &Cluster, answers: &Answers, config_map: Option<&ObjectName>) -> Infallible {
    let mut storage = config_map.map(|name| Storage { cluster, name, stored: None, complaint: None });
    if let Some(storage) = &mut storage {
        storage.update(&answers.running_totals).await;
    }
    loop {
        let nodes = answers.status(TIMEOUT).await.map_or(0, |status| status.nodes.len());
        if let Some(storage) = &mut storage {
            storage.update(&answers.running_totals).await;
        }
        tokio::time::sleep(SHORTEST_PERIOD.max(PERIOD_PER_NODE * nodes as u32)).await;
    }
}

struct Storage<'a> {
    cluster: &'a Cluster,
    name: &'a str,
    /// How many nodes the ConfigMap counts.
    stored: Option<u64>,
    complaint: Option<String>,
}

impl Storage<'_> {
    async fn update(&mut self, running_totals: &Mutex<RunningTotals>) {
        let problem = self.try_update(running_totals).await.err().map(|error| error.to_string());
        if let Some(problem) = problem.as_ref().filter(|_| problem != self.complaint) {
            warn!(config_map = self.name, "{problem}");
        }
        self.complaint = problem;
    }

    /// Nothing is written before what is there has been read.
    async fn try_update(&mut self, running_totals: &Mutex<RunningTotals>) -> Result<(), Error> {
        let maps = self.cluster.in_own_namespace::<ConfigMap>();
        if !running_totals.lock().is_restored() {
            let data = call("read the stored totals", maps.get(self.name)).await?.data.unwrap_or_default();
            let gone: Option<Gone> = data.get(KEY).and_then(|text| serde_json::from_str(text).ok());
            self.stored = gone.as_ref().map(Gone::nodes);
            running_totals.lock().restore(gone, now());
        }
        let gone = running_totals.lock().gone(now());
        if self.stored != Some(gone.nodes()) {
            let patch = Patch::Merge(json!({"data": {KEY: json!(gone).to_string()}}));
            call("store the totals", maps.patch(self.name, &PatchParams::default(), &patch)).await?;
            self.stored = Some(gone.nodes());
        }
        Ok(())
    }
}
