//! When the agent lifts and adds taints, and how.

use std::time::Duration;

use serde_json::json;

use crate::world::*;

#[tokio::test]
async fn a_patch_that_is_rejected_or_loses_a_race_is_made_again_and_spares_other_taints() {
    let world = World::new(&["first", STARTUP]).await;
    world.api.store().interference.push_back(Box::new(|_| Some(500)));
    world.api.store().interference.push_back(Box::new(|store| {
        store.edit("nodes", "node1", |node| node["spec"]["taints"] = tainted(&["late", STARTUP, "first"]));
        None
    }));
    let _agent = world.agent();
    assert_eq!(world.events(1).await, ["NearpullWarm"]);
    assert_eq!(world.taints(), ["late", "first"]);
    assert!(world.is_mirror());
}

#[tokio::test]
async fn a_taint_that_comes_late_or_comes_back_is_lifted_each_time() {
    let world = World::new(&[]).await;
    let _agent = world.agent();
    until("the condition", || world.condition("status") == "True").await;
    for _ in 0..3 {
        world.edit_node(|node| node["spec"]["taints"] = tainted(&[STARTUP]));
        until("the taint to lift", || world.taints().is_empty()).await;
    }
    assert_eq!(world.events(1).await, ["NearpullWarm"]);
}

#[tokio::test]
async fn a_configured_key_is_lifted_with_every_effect_and_no_other_key_is() {
    let mut world = World::new(&[]).await;
    world.settings.policy.taint_key = "example.com/cold".parse().unwrap();
    world.edit_node(|node| {
        node["spec"]["taints"] = json!([
            {"key": "example.com/cold", "value": "yes", "effect": "NoExecute"},
            {"key": "example.com/cold", "effect": "PreferNoSchedule"},
            {"key": STARTUP, "effect": "NoSchedule"},
        ]);
    });
    let _agent = world.agent();
    world.events(1).await;
    assert_eq!(world.taints(), [STARTUP]);
}

#[tokio::test]
async fn with_the_api_server_down_at_start_the_mirror_is_set_and_the_taint_lifts_later() {
    let world = World::new(&[STARTUP]).await;
    world.api.store().failing = vec!["/"];
    let _agent = world.agent();
    until("the mirror config", || world.is_mirror()).await;
    world.api.store().failing.clear();
    assert_eq!(world.events(1).await, ["NearpullWarm"]);
    assert!(world.taints().is_empty());
}

#[tokio::test]
async fn nothing_is_written_or_lifted_until_the_listener_really_serves() {
    let world = World::new(&[STARTUP]).await;
    world.daemon.state().silent = true;
    let _agent = world.agent();
    until("the condition", || world.condition("reason") == "NotServing").await;
    assert_eq!((world.condition("status"), world.taints()), ("False".into(), vec![STARTUP.into()]));
    assert!(!world.hosts_file().exists());

    world.daemon.state().silent = false;
    assert_eq!(world.events(1).await, ["NearpullWarm"]);
    assert!(world.is_mirror());
}

#[tokio::test]
async fn a_short_outage_holds_the_node_until_the_image_arrives() {
    let world = World::new(&[STARTUP]).await;
    world.list("nearpull/base", &["outage:1"], "");
    let _agent = world.agent();
    until("some retries", || world.daemon.warms("outage:1") >= 3).await;
    assert_eq!(world.taints(), [STARTUP]);
    world.daemon.state().is_fixed = true;
    assert_eq!(world.events(1).await, ["NearpullWarm"]);
}

#[tokio::test]
async fn a_registry_that_stays_down_does_not_hold_the_node_and_its_image_arrives_later() {
    let world = World::new(&[STARTUP]).await;
    world.list("nearpull/base", &["outage:1", "app:1"], "");
    let _agent = world.agent();
    until("some retries", || world.daemon.warms("outage:1") >= 4).await;
    assert_eq!(world.events(1).await, ["NearpullIncomplete"]);
    assert_eq!(world.taints(), [""; 0]);
    world.daemon.state().is_fixed = true;
    until("the image", || world.condition("reason") == "Warm").await;
}

#[tokio::test]
async fn an_image_that_can_never_arrive_does_not_hold_the_node() {
    let world = World::new(&[STARTUP]).await;
    world.list("nearpull/base", &["missing:1", "app:1"], "");
    let _agent = world.agent();
    assert_eq!(world.events(1).await, ["NearpullIncomplete"]);
    until("the condition", || world.condition("status") == "True").await;
    assert_eq!(
        world.condition("message"),
        "1 of 2 images warm. Failing: registry.test/missing:1 (NotFound). Warm lists: none"
    );
}

#[tokio::test]
async fn a_hanging_image_holds_the_node_until_the_short_deadline() {
    let mut world = World::new(&[STARTUP]).await;
    world.settings.policy.deadlines.stall = Duration::from_secs(1);
    world.list("nearpull/base", &["hanging:1"], "");
    let _agent = world.agent();
    assert_eq!(world.events(1).await, ["NearpullStalled"]);
    assert!(world.taints().is_empty());
}

#[tokio::test]
async fn an_image_that_keeps_coming_holds_the_node_until_the_long_deadline() {
    let mut world = World::new(&[STARTUP]).await;
    world.settings.policy.deadlines.total = Duration::from_secs(1);
    world.list("nearpull/base", &["endless:1"], "");
    let _agent = world.agent();
    assert_eq!(world.events(1).await, ["NearpullTimedOut"]);
}

#[tokio::test]
async fn the_deadline_runs_with_no_daemon_at_all() {
    let mut world = World::new(&[STARTUP]).await;
    world.settings.policy.deadlines.stall = Duration::from_secs(1);
    world.settings.cache_dir.push("absent");
    let _agent = world.agent();
    assert_eq!(world.events(1).await, ["NearpullStalled"]);
    assert!(!world.hosts_file().exists());
}

/// A node with no start-up taint and a list that is slow to warm.
async fn untainted() -> World {
    let mut world = World::new(&[]).await;
    world.settings.policy.taint_while_warming = true;
    world.list("nearpull/base", &["outage:1"], "");
    world
}

fn run_pod(world: &World, owner: &str) {
    let owners = json!([{"apiVersion": "v1", "kind": owner, "name": "owner", "uid": "1"}]);
    world
        .api
        .store()
        .put("pods", json!({"metadata": {"ownerReferences": owners}, "spec": {"nodeName": "node1"}}));
}

#[tokio::test]
async fn the_agents_own_taint_outlives_no_crash() {
    let mut world = untainted().await;
    run_pod(&world, "DaemonSet");
    let agent = world.agent();
    assert_eq!(world.events(1).await, ["NearpullWarming"]);
    assert_eq!(world.taints(), [WARMING]);
    drop(agent);

    world.daemon.state().is_fixed = true;
    world.settings.policy.taint_while_warming = false;
    let _agent = world.agent();
    until("the taint to lift", || world.taints().is_empty()).await;
}

#[tokio::test]
async fn a_stopping_agent_takes_its_own_taint_along() {
    let world = untainted().await;
    let agent = world.agent();
    until("the taint", || world.taints() == [WARMING]).await;
    agent.stop().await;
    assert!(world.taints().is_empty());
}

#[tokio::test]
async fn a_node_that_has_work_or_is_not_new_is_never_tainted_nor_any_by_default() {
    let (working, old, mut unasked) = (untainted().await, untainted().await, untainted().await);
    run_pod(&working, "ReplicaSet");
    old.edit_node(|node| node["metadata"]["creationTimestamp"] = json!(LONG_AGO));
    unasked.settings.policy.taint_while_warming = false;
    let worlds = [working, old, unasked];
    let _agents = worlds.each_ref().map(World::agent);
    for world in &worlds {
        until("the condition", || world.condition("status") == "False").await;
        assert!(world.taints().is_empty());
    }
}

#[tokio::test]
async fn a_denied_patch_is_reported_once_in_an_event_and_in_the_condition() {
    let world = World::new(&[STARTUP]).await;
    for _ in 0..1000 {
        world.api.store().interference.push_back(Box::new(|_| Some(400)));
    }
    let _agent = world.agent();

    until("the condition to say so", || world.condition("message").contains("cannot lift the taint")).await;
    world.api.store().interference.clear();

    assert_eq!(world.events(2).await, ["NearpullDenied", "NearpullWarm"]);
    until("the problem to clear", || !world.condition("message").contains("cannot")).await;
}
