//! Lifting the taints that are overdue, and all of them while the off switch is on.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use futures_util::{StreamExt, stream};
use k8s_openapi::{api::core::v1::Taint, jiff::Timestamp};
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::warn;

use super::{PARALLEL, PERIOD, Settings, View};
use crate::{
    Cluster, Error, bypass,
    node::{NodeEvent, NodeView, age},
    taint,
};

/// How long to leave a node alone after the API server has denied the change.
const PAUSE_AFTER_DENIAL: Duration = Duration::from_secs(60);

pub(super) async fn run(cluster: &Cluster, settings: &Settings, view: &Mutex<View>) -> Infallible {
    let mut denied = HashMap::<String, Instant>::new();
    loop {
        tokio::time::sleep(PERIOD).await;
        let (mut nodes, bypass) = {
            let view = view.lock();
            let is_tainted =
                |node: &&NodeView| node.taints.iter().any(|taint| settings.taint_key.covers(taint));
            (Vec::from_iter(view.nodes.iter().filter(is_tainted).cloned()), view.bypass)
        };
        denied.retain(|name, _| nodes.iter().any(|node| node.name == *name));
        nodes.retain(|node| denied.get(&node.name).is_none_or(|at| at.elapsed() >= PAUSE_AFTER_DENIAL));

        let lift = |node| async move { (lift_due(cluster, settings, &node, bypass).await, node) };
        let outcomes: Vec<_> = stream::iter(nodes).map(lift).buffer_unordered(PARALLEL).collect().await;
        for (outcome, node) in outcomes {
            let Err(error) = outcome else { continue };
            if error.is_denial() && denied.insert(node.name.clone(), Instant::now()).is_none() {
                NodeEvent::denied(&error).record(cluster, &node).await;
            } else {
                warn!(node = node.name, "{error}");
            }
        }
    }
}

async fn lift_due(
    cluster: &Cluster,
    settings: &Settings,
    node: &NodeView,
    bypass: bool,
) -> Result<(), Error> {
    let has_reported = node.condition.as_ref().is_some_and(|condition| condition.ready.is_some());
    let extra = if has_reported { settings.taint_timeout } else { Duration::ZERO };
    let (allowance, now) = (settings.agent_wait.saturating_add(extra), Timestamp::now());
    let is_bypassed = bypass || bypass::is_on_for(node);
    let is_due = |taint: &Taint| {
        // A kubelet registers its node with taints that carry no time.
        let since = taint.time_added.as_ref().map_or(node.created, |time| time.0);
        settings.taint_key.covers(taint) && (is_bypassed || age(since, now) >= allowance)
    };
    if !node.taints.iter().any(is_due) || !taint::lift(cluster, &node.name, is_due).await? {
        return Ok(());
    }
    let event = if is_bypassed {
        let message = "The guard lifted the taint: nearpull is bypassed.".into();
        NodeEvent { warning: false, reason: "NearpullBypassed", message }
    } else {
        let failing = if has_reported { "did not lift it" } else { "did not report" };
        let allowance = humantime::format_duration(allowance);
        let message = format!("The guard lifted the taint: this node's agent {failing} within {allowance}.");
        NodeEvent { warning: true, reason: "NearpullOverdue", message }
    };
    event.record(cluster, node).await;
    Ok(())
}
