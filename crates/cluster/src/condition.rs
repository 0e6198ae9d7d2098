//! The `NearpullReady` condition, which is all that an agent may publish about its node.
//!
//! `await` therefore reads its message, which ends with the revisions of the lists that the node holds in full.

use k8s_openapi::{api::core::v1::NodeCondition, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use crate::api::{Cluster, Error, call};

const TYPE: &str = "NearpullReady";
const LISTS: &str = " Warm lists:";

/// The reason while the off switch is on.
pub const BYPASSED: &str = "Bypassed";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    /// It is absent, which Kubernetes calls Unknown, when no agent looks after the node.
    pub ready: Option<bool>,
    pub reason: String,
    /// For people.
    pub summary: String,
    /// See [`WarmList::revision`](crate::list::WarmList::revision).
    pub warm_lists: Vec<String>,
}

impl Condition {
    pub fn unknown(reason: &str, summary: &str) -> Self {
        Self { ready: None, reason: reason.into(), summary: summary.into(), warm_lists: Vec::new() }
    }

    pub fn find(conditions: &[NodeCondition]) -> Option<Self> {
        let condition = conditions.iter().find(|condition| condition.type_ == TYPE)?;
        let message = condition.message.as_deref().unwrap_or_default();
        // From the right, since the summary quotes registries.
        let (summary, lists) = message.rsplit_once(LISTS).unwrap_or((message, ""));
        Some(Self {
            ready: (condition.status != "Unknown").then_some(condition.status == "True"),
            reason: condition.reason.clone().unwrap_or_default(),
            summary: summary.to_owned(),
            warm_lists: lists.split_whitespace().filter(|word| word.contains('@')).map(Into::into).collect(),
        })
    }

    fn to_api(&self, previous: Option<&Self>) -> NodeCondition {
        let now = Time(Timestamp::now());
        let lists = if self.warm_lists.is_empty() { "none".to_owned() } else { self.warm_lists.join(" ") };
        NodeCondition {
            type_: TYPE.into(),
            status: self.ready.map_or("Unknown", |ready| if ready { "True" } else { "False" }).into(),
            reason: Some(self.reason.clone()),
            message: Some(format!("{}{LISTS} {lists}", self.summary)),
            last_transition_time: previous.is_none_or(|old| old.ready != self.ready).then(|| now.clone()),
            last_heartbeat_time: Some(now),
        }
    }

    pub async fn publish(&self, cluster: &Cluster, node: &str, previous: Option<&Self>) -> Result<(), Error> {
        merge(cluster, node, json!(self.to_api(previous))).await
    }

    pub async fn withdraw(cluster: &Cluster, node: &str) -> Result<(), Error> {
        merge(cluster, node, json!({"type": TYPE, "$patch": "delete"})).await
    }
}

/// A strategic patch merges conditions by type, so the kubelet's are left alone.
async fn merge(cluster: &Cluster, node: &str, condition: Value) -> Result<(), Error> {
    let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
    call("write the node's condition", cluster.nodes().patch_status(node, &PatchParams::default(), &patch))
        .await
        .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn condition(summary: &str, warm_lists: &[&str]) -> Condition {
        let warm_lists = warm_lists.iter().map(|list| list.to_string()).collect();
        Condition { ready: Some(true), reason: "Warm".into(), summary: summary.into(), warm_lists }
    }

    #[test]
    fn it_reads_back_as_written_whatever_the_summary_says() {
        for written in [
            condition("2 of 2 images warm.", &["a/b@1", "c/d@2"]),
            condition("Failing: app (the registry says Warm lists: a/b@1).", &[]),
            Condition::unknown("AgentGone", "The agent is gone."),
        ] {
            assert_eq!(Condition::find(&[written.to_api(None)]), Some(written));
        }
    }

    #[test]
    fn only_a_change_of_status_is_a_transition() {
        let ready = condition("", &[]);
        assert!(ready.to_api(Some(&condition("other", &[]))).last_transition_time.is_none());
        assert!(
            ready
                .to_api(Some(&Condition { ready: Some(false), ..ready.clone() }))
                .last_transition_time
                .is_some()
        );
    }
}
