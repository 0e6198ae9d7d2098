//! Whether the scheduler might put a pod on a new node, once that node has finished starting.
//!
//! Only the node selector, the required node affinity and the tolerations are judged. Resources are not, since a
//! device plug-in reports its devices late.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, Pod, Taint, Toleration};

use crate::{Selector, TaintKey, node::NodeView};

/// Taints that Kubernetes, autoscalers and node agents lift by themselves as a node starts.
const STARTUP_TAINTS: [&str; 5] = [
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/network-unavailable",
    "node.cloudprovider.kubernetes.io/uninitialized",
    "karpenter.sh/unregistered",
    "cni.istio.io/not-ready",
];
const STARTUP_PREFIXES: [&str; 3] = [
    "startup-taint.cluster-autoscaler.kubernetes.io/",
    "ignore-taint.cluster-autoscaler.kubernetes.io/",
    "readiness.k8s.io/",
];
/// Cilium and many CSI drivers name their taints so.
const STARTUP_SUFFIX: &str = "/agent-not-ready";

/// A node as the scheduler will see it once it has started.
#[derive(Clone, Debug, PartialEq)]
pub struct StartedNode {
    name: String,
    labels: BTreeMap<String, String>,
    taints: Vec<Taint>,
}

impl StartedNode {
    /// `startup_taints` are lifted too, besides the well-known ones.
    pub fn of(node: &NodeView, startup_taints: &[TaintKey]) -> Self {
        let is_startup = |taint: &Taint| {
            STARTUP_TAINTS.contains(&taint.key.as_str())
                || STARTUP_PREFIXES.iter().any(|prefix| taint.key.starts_with(prefix))
                || taint.key.ends_with(STARTUP_SUFFIX)
                || startup_taints.iter().any(|key| key.covers(taint))
        };
        let lasting = node.taints.iter().filter(|it| it.effect != "PreferNoSchedule" && !is_startup(it));
        Self { name: node.name.clone(), labels: node.labels.clone(), taints: lasting.cloned().collect() }
    }

    pub fn admits(&self, pod: &Pod) -> bool {
        let Some(spec) = &pod.spec else { return false };
        // A queue may keep a gated pod for hours, and a nominated one has had room made for it.
        let is_gated = spec.scheduling_gates.as_ref().is_some_and(|gates| !gates.is_empty());
        let nominated = pod.status.as_ref().and_then(|status| status.nominated_node_name.as_deref());
        let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        let required =
            affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
        let is_tolerated = |taint| spec.tolerations.iter().flatten().any(|it| tolerates(it, taint));
        !is_gated
            && nominated.is_none_or(|node| node.is_empty() || node == self.name)
            && spec.node_selector.iter().flatten().all(|(key, value)| self.labels.get(key) == Some(value))
            && required.is_none_or(|it| it.node_selector_terms.iter().any(|term| self.matches(term)))
            && self.taints.iter().all(is_tolerated)
    }

    /// An empty term matches no node.
    fn matches(&self, term: &NodeSelectorTerm) -> bool {
        let on_labels = term.match_expressions.as_deref().unwrap_or_default();
        let on_fields = term.match_fields.as_deref().unwrap_or_default();
        let hold = |requirements: &[NodeSelectorRequirement], values: &BTreeMap<String, String>| {
            Selector::of_node_requirements(requirements).is_some_and(|selector| selector.matches(values))
        };
        on_labels.len() + on_fields.len() > 0
            && hold(on_labels, &self.labels)
            && hold(on_fields, &[("metadata.name".into(), self.name.clone())].into())
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let text = |text: &Option<String>| text.clone().unwrap_or_default();
    let is_any_or = |own: &Option<String>, taints: &str| ["", taints].contains(&text(own).as_str());
    let value_fits = match text(&toleration.operator).as_str() {
        "Exists" => true,
        "" | "Equal" => text(&toleration.value) == text(&taint.value),
        _ => false,
    };
    value_fits && is_any_or(&toleration.key, &taint.key) && is_any_or(&toleration.effect, &taint.effect)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn admits(taints: &Value, mut spec: Value) -> bool {
        let labels = [("pool".into(), "gpu".into()), ("cores".into(), "8".into())].into();
        let taints = from_value(taints.clone()).unwrap();
        let node = NodeView { name: "node1".into(), labels, taints, ..NodeView::default() };
        spec["containers"] = json!([]);
        let pod = from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        StartedNode::of(&node, &["example.com/booting".parse().unwrap()]).admits(&pod)
    }

    fn requiring(terms: Value) -> Value {
        let required = json!({"nodeSelectorTerms": terms});
        json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}})
    }

    #[test]
    fn the_selector_and_the_required_affinity_must_match() {
        let term = |key: &str, operator: &str, values: &[&str]| json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        let named = |node: &str| json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]);
        for (spec, expected) in [
            (json!({}), true),
            (json!({"nodeSelector": {"pool": "gpu"}}), true),
            (json!({"nodeSelector": {"pool": "gpu", "zone": "a"}}), false),
            (json!({"schedulingGates": [{"name": "queue"}]}), false),
            (requiring(json!([term("pool", "In", &["cpu"]), term("cores", "Gt", &["4"])])), true),
            (requiring(json!([term("pool", "NotIn", &["gpu"]), term("cores", "Lt", &["8"])])), false),
            (requiring(json!([term("zone", "DoesNotExist", &[])])), true),
            (requiring(json!([term("zone", "Exists", &[]), term("cores", "Gt", &["x"]), {}])), false),
            (requiring(json!([term("pool", "Later", &["gpu"])])), false),
            (requiring(named("node1")), true),
            (requiring(named("node2")), false),
        ] {
            assert_eq!(admits(&json!([]), spec.clone()), expected, "{spec}");
        }
    }

    #[test]
    fn only_taints_that_will_stay_must_be_tolerated() {
        let taint = |key: &str| json!([{"key": key, "value": "yes", "effect": "NoSchedule"}]);
        for key in [
            "node.kubernetes.io/not-ready",
            "startup-taint.cluster-autoscaler.kubernetes.io/any",
            "node.cilium.io/agent-not-ready",
            "example.com/booting",
        ] {
            assert!(admits(&taint(key), json!({})), "{key}");
        }
        assert!(admits(&json!([{"key": "gpu", "effect": "PreferNoSchedule"}]), json!({})));
        assert!(!admits(&taint("node.kubernetes.io/unschedulable"), json!({})));
        for (toleration, expected) in [
            (json!({"operator": "Exists"}), true),
            (json!({"key": "gpu", "operator": "Exists", "effect": "NoSchedule"}), true),
            (json!({"key": "gpu", "value": "yes"}), true),
            (json!({"key": "gpu", "value": "no"}), false),
            (json!({"key": "cpu", "operator": "Exists"}), false),
            (json!({"operator": "Exists", "effect": "NoExecute"}), false),
        ] {
            assert_eq!(admits(&taint("gpu"), json!({"tolerations": [toleration]})), expected, "{toleration}");
        }
    }
}
