//! The guard, and the cleanup after an uninstall.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use nearpull_cluster::{TaintKey, cleanup, guard};
use serde_json::{Value, json};

use crate::world::*;

const MINUTE: Duration = Duration::from_secs(60);

fn with_condition(mut node: Value) -> Value {
    node["status"]["conditions"]
        .as_array_mut()
        .unwrap()
        .push(json!({"type": "NearpullReady", "status": "False"}));
    node
}

pub fn guard_settings() -> guard::Settings {
    guard::Settings {
        taint_key: TaintKey::default(),
        agent_wait: 5 * MINUTE,
        taint_timeout: 15 * MINUTE,
        agent_lost_after: None,
        peer_secret: None,
        rollouts: false,
    }
}

fn condition_of(world: &World, node: &str) -> Value {
    world.api.store().get("nodes", node).unwrap()["status"]["conditions"][1].clone()
}

#[tokio::test]
async fn either_off_switch_lifts_the_taint_with_no_agent() {
    let world = World::new(&[STARTUP]).await;
    world.api.store().put("nodes", node("node2", &[STARTUP, "other"]));
    tokio::spawn(guard::run(world.api.cluster.clone(), guard_settings()));

    world.edit_node(|node| node["metadata"]["labels"]["nearpull/bypass"] = json!("true"));
    assert_eq!(world.events(1).await, ["NearpullBypassed"]);
    assert_eq!((world.taints().len(), world.taints_of("node2").len()), (0, 2));

    world
        .api
        .store()
        .put("configmaps", json!({"metadata": {"namespace": "nearpull", "name": "nearpull-bypass"}}));
    until("the other node's taint to lift", || world.taints_of("node2") == ["other"]).await;
}

#[tokio::test]
async fn a_denied_patch_is_reported_on_the_node() {
    let world = World::new(&[STARTUP]).await;
    world.api.store().interference.push_back(Box::new(|_| Some(400)));
    tokio::spawn(guard::run(
        world.api.cluster.clone(),
        guard::Settings { agent_wait: Duration::ZERO, ..guard_settings() },
    ));

    assert_eq!(world.events(1).await, ["NearpullDenied"]);
}

#[tokio::test]
async fn the_condition_turns_unknown_where_no_agent_runs() {
    let world = World::new(&[]).await;
    for (name, state) in [("running", Some("running")), ("crashing", Some("waiting")), ("deselected", None)] {
        world.api.store().put("nodes", with_condition(node(name, &[])));
        let Some(state) = state else { continue };
        let labels = json!({"app.kubernetes.io/name": "nearpull", "app.kubernetes.io/component": "node"});
        let pod = json!({
            "metadata": {"namespace": "nearpull", "name": name, "labels": labels},
            "spec": {"nodeName": name},
            "status": {"containerStatuses": [{"name": "agent", "state": {state: {}}}]},
        });
        world.api.store().put("pods", pod);
    }
    let settings = guard::Settings { agent_lost_after: Some(Duration::ZERO), ..guard_settings() };
    tokio::spawn(guard::run(world.api.cluster.clone(), settings));

    assert_eq!(world.events(2).await, ["NearpullAgentGone"; 2]);
    let statuses = ["running", "crashing", "deselected", "node1"]
        .map(|node| condition_of(&world, node)["status"].take());
    assert_eq!(statuses, [json!("False"), json!("Unknown"), json!("Unknown"), Value::Null]);
}

#[tokio::test]
async fn only_overdue_taints_are_lifted_and_the_peers_get_a_certificate() {
    let world = World::new(&[STARTUP]).await;
    let aged = |name, minutes| {
        let mut node = node(name, &["other", STARTUP, WARMING]);
        node["metadata"]["creationTimestamp"] = json!((Timestamp::now() - MINUTE * minutes).to_string());
        node
    };
    let mut retainted = aged("retainted", 60);
    retainted["spec"]["taints"] =
        json!([{"key": WARMING, "effect": "NoSchedule", "timeAdded": Timestamp::now().to_string()}]);
    for node in
        [aged("silent", 6), with_condition(aged("warming", 6)), with_condition(aged("gone", 21)), retainted]
    {
        world.api.store().put("nodes", node);
    }
    let settings = guard::Settings { peer_secret: Some("peer".parse().unwrap()), ..guard_settings() };
    tokio::spawn(guard::run(world.api.cluster.clone(), settings));

    assert_eq!(world.events(2).await, ["NearpullOverdue"; 2]);
    assert_eq!([world.taints_of("silent"), world.taints_of("gone")], [["other"]; 2]);
    assert_eq!(["node1", "warming", "retainted"].map(|node| world.taints_of(node).len()), [1, 3, 1]);
    until("the Secret", || world.api.store().get("secrets", "peer").is_some()).await;
}

#[tokio::test]
async fn cleanup_reaches_a_node_that_lost_its_pod_and_names_a_dead_one() {
    let world = World::new(&[]).await;
    let mut dead = with_condition(node("dead", &[WARMING]));
    dead["status"]["conditions"][0]["status"] = json!("Unknown");
    let pod = |node: &str, ready: &str| {
        let owners = json!([{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "clean", "uid": "1"}]);
        json!({
            "metadata": {"namespace": "nearpull", "name": node, "ownerReferences": owners},
            "spec": {"nodeName": node},
            "status": {"conditions": [{"type": "Ready", "status": ready}]},
        })
    };
    let status = json!({"observedGeneration": 1, "desiredNumberScheduled": 2});
    for (plural, object) in [
        ("nodes", with_condition(node("node1", &[STARTUP, "other"]))),
        ("nodes", dead),
        ("nodes", with_condition(node("deselected", &[]))),
        ("nodes", node("never-selected", &[])),
        ("daemonsets", json!({"metadata": {"name": "clean", "uid": "1"}, "status": status})),
        ("pods", pod("node1", "False")),
        ("pods", pod("dead", "False")),
        ("secrets", json!({"metadata": {"name": "operators-own"}})),
    ] {
        world.api.store().put(plural, object);
    }
    let settings = cleanup::Settings {
        taint_key: TaintKey::default(),
        peer_secret: Some("operators-own".parse().unwrap()),
        daemon_set: "clean".parse().unwrap(),
        timeout: NEVER,
    };
    let clean_the_live_nodes = async {
        until("the DaemonSet to be changed", || !world.api.store().daemon_set_patches.is_empty()).await;
        for node in ["node1", "deselected"] {
            world.api.store().put("pods", pod(node, "True"));
        }
    };

    let (undone, ()) = tokio::join!(cleanup::run(&world.api.cluster, &settings), clean_the_live_nodes);

    assert!(matches!(&undone[..], [only] if only.starts_with("dead was not cleaned")), "{undone:?}");
    let patches = json!(world.api.store().daemon_set_patches).to_string();
    assert!(patches.contains("[\"deselected\"]") && !patches.contains("never-selected"), "{patches}");
    assert_eq!([world.taints(), world.taints_of("dead")], [vec!["other"], vec![]]);
    let reasons = ["node1", "deselected", "dead"].map(|node| condition_of(&world, node)["reason"].take());
    assert_eq!(reasons, [Value::Null, Value::Null, json!("NotCleaned")]);
    assert_eq!(world.events(1).await, ["NearpullNotCleaned"]);
    assert!(world.api.store().get("secrets", "operators-own").is_some());
}
