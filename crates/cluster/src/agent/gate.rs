//! The loop that writes to the Node: its taints and its condition.

use std::{convert::Infallible, time::Duration};

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{ResourceExt, api::ListParams};
use tokio::time::Instant;
use tracing::warn;

use super::{
    OwnNode, Policy,
    facts::Board,
    heartbeat::Pulse,
    readiness::{self, Release},
};
use crate::{
    api::{Error, call},
    backoff::Backoff,
    condition::Condition,
    node::{NodeView, Notice, age},
    taint,
};

const PERIOD: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How long a passing state must last to be published. A restart then writes nothing, and a warm little.
const DEBOUNCE: Duration = Duration::from_secs(5);
/// Past this age a node is never tainted.
const NEW_FOR: Duration = Duration::from_secs(5 * 60);

pub async fn run(own: &OwnNode, policy: &Policy, board: &Board, pulse: Pulse) -> Infallible {
    let mut gate = Gate {
        own,
        policy,
        board,
        may_taint: policy.taint_while_warming,
        waiting_since: None,
        announced: None,
        differs_since: None,
        written: None,
        is_denial_reported: false,
    };
    let mut backoff = Backoff::up_to(LONGEST_PAUSE);
    let mut changes = board.changes();
    loop {
        pulse.beat();
        match gate.turn().await {
            Ok(()) => {
                backoff.reset();
                gate.is_denial_reported = false;
                board.set(|facts| &mut facts.denial, None);
            }
            Err(error) => {
                warn!("{error}");
                gate.report_if_denied(&error).await;
                tokio::time::sleep(backoff.pause()).await;
            }
        }
        changes.next_or(PERIOD).await;
    }
}

struct Gate<'a> {
    own: &'a OwnNode,
    policy: &'a Policy,
    board: &'a Board,
    /// The agent's own taint is considered once.
    may_taint: bool,
    /// The deadlines count from here.
    waiting_since: Option<Instant>,
    announced: Option<Release>,
    differs_since: Option<Instant>,
    written: Option<(Condition, Instant)>,
    is_denial_reported: bool,
}

impl Gate<'_> {
    async fn turn(&mut self) -> Result<(), Error> {
        let (node, earned, release, condition) = {
            let facts = self.board.read();
            let Some(node) = facts.node.clone().filter(|_| facts.on_duty) else { return Ok(()) };
            let (earned, now) = (Release::earned(&facts), Instant::now());
            self.waiting_since = earned.is_none().then(|| self.waiting_since.unwrap_or(now));
            let overdue = |since| Release::by_deadline(&facts, self.policy.deadlines, since, now);
            let release = earned.or_else(|| self.waiting_since.and_then(overdue));
            (node, earned, release, readiness::condition(&facts, release.is_some()))
        };
        let taints = match release {
            Some(release) => self.lift(&node, release, &condition.summary).await,
            None => self.taint_if_new(&node).await,
        };
        taints.and(self.publish(&node, condition, earned.is_some()).await)
    }

    /// A node that stays tainted takes no pods, so the reason goes into an Event, the condition and `status`.
    async fn report_if_denied(&mut self, error: &Error) {
        let node = self.board.read().node.clone();
        let Some(node) = node.filter(|_| error.is_denial()) else { return };
        let notice = Notice::denied(error);
        self.board.set(|facts| &mut facts.denial, Some(notice.message.clone()));
        if !std::mem::replace(&mut self.is_denial_reported, true) {
            notice.record(&self.own.cluster, &node).await;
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
            release.notice(summary).record(&self.own.cluster, node).await;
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
            Notice { warning: false, reason: "NearpullWarming", message }.record(cluster, node).await;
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
