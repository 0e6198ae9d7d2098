//! The loop that writes to the Node: its taints and its condition.

use std::{convert::Infallible, time::Duration};

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{ResourceExt, api::ListParams};
use tokio::time::Instant;
use tracing::warn;

use crate::{
    facts::SharedFacts,
    heartbeat::LoopHeartbeat,
    readiness::{self, Release},
    settings::OwnNode,
    settings::Policy,
};
use nearpull_cluster::{
    api::retry_delays,
    api::{Error, call},
    condition::Condition,
    node::{NodeEvent, NodeView, age},
    taint,
};

const PERIOD: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How long a passing state must last to be published. A restart then writes nothing, and a warm little.
const DEBOUNCE: Duration = Duration::from_secs(5);
/// Past this age a node is never tainted.
const NEW_FOR: Duration = Duration::from_secs(5 * 60);

pub async fn run(
    own: &OwnNode,
    policy: &Policy,
    shared: &SharedFacts,
    heartbeat: LoopHeartbeat,
) -> Infallible {
    let mut writer = NodeWriter {
        own,
        policy,
        shared,
        may_taint: policy.taint_while_warming,
        waiting_since: None,
        announced: None,
        differs_since: None,
        written: None,
        is_denial_reported: false,
    };
    let mut backoff = retry_delays(LONGEST_PAUSE);
    let mut changes = shared.changes();
    loop {
        heartbeat.beat();
        match writer.turn().await {
            Ok(()) => {
                backoff = retry_delays(LONGEST_PAUSE);
                writer.is_denial_reported = false;
                shared.set(|facts| &mut facts.denial, None);
            }
            Err(error) => {
                warn!("{error}");
                writer.report_if_denied(&error).await;
                tokio::time::sleep(backoff.next().unwrap_or(LONGEST_PAUSE)).await;
            }
        }
        changes.next_or(PERIOD).await;
    }
}

struct NodeWriter<'a> {
    own: &'a OwnNode,
    policy: &'a Policy,
    shared: &'a SharedFacts,
    /// The agent's own taint is considered once.
    may_taint: bool,
    /// The deadlines count from here.
    waiting_since: Option<Instant>,
    announced: Option<Release>,
    differs_since: Option<Instant>,
    written: Option<(Condition, Instant)>,
    is_denial_reported: bool,
}

impl NodeWriter<'_> {
    async fn turn(&mut self) -> Result<(), Error> {
        let (node, without_waiting, release, condition) = {
            let facts = self.shared.read();
            let Some(node) = facts.node.clone().filter(|_| facts.is_active) else { return Ok(()) };
            let (without_waiting, now) = (Release::without_waiting(&facts), Instant::now());
            self.waiting_since = without_waiting.is_none().then(|| self.waiting_since.unwrap_or(now));
            let overdue = |since| Release::by_deadline(&facts, self.policy.deadlines, since, now);
            let release = without_waiting.or_else(|| self.waiting_since.and_then(overdue));
            (node, without_waiting, release, readiness::condition(&facts, release.is_some()))
        };
        let taints = match release {
            Some(release) => self.lift(&node, release, &condition.summary).await,
            None => self.taint_if_new(&node).await,
        };
        taints.and(self.publish(&node, condition, without_waiting.is_some()).await)
    }

    /// A node that stays tainted takes no pods, so the reason goes into an Event, the condition and `status`.
    async fn report_if_denied(&mut self, error: &Error) {
        let node = self.shared.read().node.clone();
        let Some(node) = node.filter(|_| error.is_denial()) else { return };
        let event = NodeEvent::denied(error);
        self.shared.set(|facts| &mut facts.denial, Some(event.message.clone()));
        if !std::mem::replace(&mut self.is_denial_reported, true) {
            event.record(&self.own.cluster, &node).await;
        }
    }

    async fn lift(&mut self, node: &NodeView, release: Release, summary: &str) -> Result<(), Error> {
        self.may_taint = false;
        let ours = |taint: &_| self.policy.taint_key.covers(taint);
        if !node.taints.iter().any(ours) || !taint::lift(&self.own.cluster, &node.name, ours).await? {
            return Ok(());
        }
        if self.announced.replace(release) == Some(release) {
            // Something puts the taint back. Keep lifting it, but not as fast as the API server allows.
            warn!("lifted the taint again");
            tokio::time::sleep(Duration::from_secs(1)).await;
        } else {
            release.event(summary).record(&self.own.cluster, node).await;
        }
        Ok(())
    }

    /// Adds the agent's own taint to a node that has just joined, that no agent has reported on, and that has no work.
    async fn taint_if_new(&mut self, node: &NodeView) -> Result<(), Error> {
        let is_new = node.condition.is_none() && age(node.created, Timestamp::now()) < NEW_FOR;
        let is_held = node.taints.iter().any(|taint| self.policy.taint_key.covers(taint));
        let cluster = &self.own.cluster;
        if self.may_taint
            && is_new
            && !is_held
            && self.is_idle().await?
            && taint::add_warming(cluster, &node.name).await?
        {
            let message = "Tainted this new node until it is warm.".into();
            NodeEvent { warning: false, reason: "NearpullWarming", message }.record(cluster, node).await;
        }
        self.may_taint = false;
        Ok(())
    }

    /// Whether the node runs nothing but DaemonSets' pods and static pods.
    async fn is_idle(&self) -> Result<bool, Error> {
        let here = ListParams::default().fields(&format!("spec.nodeName={}", self.own.name)).match_any();
        let pods =
            call("list the node's pods", self.own.cluster.everywhere::<Pod>().list_metadata(&here)).await?;
        Ok(pods
            .iter()
            .all(|pod| pod.owner_references().iter().any(|it| it.kind == "DaemonSet" || it.kind == "Node")))
    }

    async fn publish(&mut self, node: &NodeView, condition: Condition, settled: bool) -> Result<(), Error> {
        // The watch takes a moment to show a write.
        let just_written = self.written.as_ref().filter(|(_, at)| at.elapsed() < DEBOUNCE).map(|(it, _)| it);
        let shown = just_written.or(node.condition.as_ref());
        if shown == Some(&condition) {
            self.differs_since = None;
        } else if settled || self.differs_since.get_or_insert_with(Instant::now).elapsed() >= DEBOUNCE {
            condition.publish(&self.own.cluster, &node.name, shown).await?;
            (self.differs_since, self.written) = (None, Some((condition, Instant::now())));
        }
        Ok(())
    }
}
