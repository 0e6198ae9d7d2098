//! The pods that have no node yet and that this node would admit, for as long as it is new.
//!
//! A cluster may have tens of thousands, and a thousand new nodes may ask at once. A list would come whole from the
//! API server's cache, or page by page from etcd. So this opens a watch at resource version 0, which the cache answers
//! with one event for each pod, and hangs up once it has read a sample.

use std::{collections::BTreeMap, convert::Infallible, future::pending, pin::pin, time::Duration};

use futures_util::StreamExt;
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{
    ResourceExt,
    api::{WatchEvent, WatchParams},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{info, warn};

use crate::facts::{Facts, SharedFacts};
use nearpull_cluster::{
    Cluster, Error, TaintKey, api::call, api::retry_delays, node::age, placement::StartedNode, pod::PodView,
};

/// What one watch reads at most. It bounds the agent's memory, and the API server's work for each new node.
const MOST_EVENTS: usize = 1000;
/// Pods come in bursts, and which image is most wanted shows only after the burst.
const SETTLE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const ACTION: &str = "watch unscheduled pods";

pub struct Unscheduled<'a> {
    pub cluster: &'a Cluster,
    pub shared: &'a SharedFacts,
    pub startup_taints: Vec<TaintKey>,
    pub pods: &'a watch::Sender<Vec<PodView>>,
}

impl Unscheduled<'_> {
    /// Keeps `pods` current until the Node is `new_for` old, and then empties it.
    pub async fn follow(&self, new_for: Duration) -> Infallible {
        self.shared.until(|facts| facts.node.is_some()).await;
        let created = self.shared.read().node.as_ref().map(|node| node.created).unwrap_or_default();
        let left = new_for.saturating_sub(age(created, Timestamp::now()));
        if !left.is_zero() {
            let _ = timeout(left, self.watch_as_the_node_changes()).await;
            self.pods.send_replace(Vec::new());
            info!("the node is no longer new, so it stops guessing which pods will come");
        }
        pending().await
    }

    /// Only the admitted pods are kept, so a change of the node's labels or taints needs a new watch.
    async fn watch_as_the_node_changes(&self) -> Infallible {
        let started = |facts: &Facts| Some(StartedNode::of(facts.node.as_ref()?, &self.startup_taints));
        let mut backoff = retry_delays(LONGEST_PAUSE);
        loop {
            let node = started(&self.shared.read());
            if let Some(node) = node {
                tokio::select! {
                    () = self.shared.until(|facts| started(facts).as_ref() != Some(&node)) => {}
                    ended = self.watch(&node) => if let Err(error) = ended {
                        warn!("{error}; trying again");
                    }
                }
            }
            sleep(backoff.next().unwrap_or(LONGEST_PAUSE)).await;
        }
    }

    /// Returns when the server ends the watch. After [`MOST_EVENTS`] it keeps what it has, and never returns.
    async fn watch(&self, node: &StartedNode) -> Result<(), Error> {
        let api = self.cluster.everywhere::<Pod>();
        let params = WatchParams::default().fields("spec.nodeName=,status.phase=Pending").disable_bookmarks();
        let mut admitted = BTreeMap::new();
        let publish = |admitted: &BTreeMap<_, PodView>| {
            self.pods.send_replace(admitted.values().cloned().collect());
        };
        {
            let mut events = pin!(call(ACTION, api.watch(&params, "0")).await?);
            let (mut read, mut due) = (0, Some(Instant::now() + SETTLE));
            while read < MOST_EVENTS {
                let event = tokio::select! {
                    event = events.next() => event,
                    () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                        publish(&admitted);
                        due = None;
                        continue;
                    }
                };
                let (pod, exists) = match event.transpose().map_err(|error| Error::new(ACTION, error))? {
                    Some(WatchEvent::Added(pod) | WatchEvent::Modified(pod)) => (pod, true),
                    Some(WatchEvent::Deleted(pod)) => (pod, false),
                    Some(WatchEvent::Bookmark(_)) => continue,
                    Some(WatchEvent::Error(status)) => {
                        return Err(Error::new(ACTION, kube::Error::Api(status)));
                    }
                    None => return Ok(()),
                };
                let key = (pod.namespace(), pod.name_any());
                if exists && node.admits(&pod) {
                    admitted.insert(key, PodView::from(pod));
                } else {
                    admitted.remove(&key);
                }
                read += 1;
                due.get_or_insert_with(|| Instant::now() + SETTLE);
            }
        }
        publish(&admitted);
        info!(
            admitted = admitted.len(),
            "has read {MOST_EVENTS} events of unscheduled pods, and guesses from those"
        );
        pending().await
    }
}
