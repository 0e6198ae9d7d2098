//! The mirror config and the off switch.

use serde_json::json;
use tokio::net::TcpSocket;

use crate::world::*;

#[tokio::test]
async fn with_no_cluster_the_mirror_config_is_written_and_repaired() {
    let world = World::new(&[]).await;
    let agent = world.agent_on(None);
    until("the mirror config", || world.is_mirror()).await;
    std::fs::write(world.hosts_file(), "# from a configuration tool\n").unwrap();
    until("the repair", || world.is_mirror()).await;
    agent.stop().await;
    assert!(world.is_mirror(), "an upgrade must not take it out");
}

#[tokio::test]
async fn a_runtime_that_ignores_the_mirror_is_reported_and_holds_no_node() {
    let world = World::new(&[STARTUP]).await;
    world.set_config_path("");
    let _agent = world.agent();
    until("the condition", || world.condition("reason") == "MirrorIgnored" && world.taints().is_empty())
        .await;
    assert!(world.condition("message").contains("set config_path"));
}

#[tokio::test]
async fn either_off_switch_takes_nearpull_out_of_the_path_and_puts_it_back() {
    let world = World::new(&[]).await;
    let is_off = || !world.is_mirror() && world.daemon.state().hello.bypass;
    let is_on = || world.is_mirror() && !world.daemon.state().hello.bypass;
    let _agent = world.agent();
    until("the start", is_on).await;

    world.edit_node(|node| node["metadata"]["labels"]["nearpull/bypass"] = json!("true"));
    until("the label to work", is_off).await;
    world.edit_node(|node| node["metadata"]["labels"] = json!({}));
    until("its removal to work", is_on).await;

    world
        .api
        .store()
        .put("configmaps", json!({"metadata": {"namespace": "nearpull", "name": "nearpull-bypass"}}));
    until("the ConfigMap to work", is_off).await;
    world.api.store().delete("configmaps", "nearpull-bypass");
    until("its deletion to work", is_on).await;
}

#[tokio::test]
async fn while_bypassed_the_taint_lifts_and_nothing_is_warmed() {
    let world = World::new(&[STARTUP]).await;
    world.list("nearpull/base", &["hanging:1"], "");
    world.edit_node(|node| node["metadata"]["labels"]["nearpull/bypass"] = json!("true"));
    let _agent = world.agent();
    assert_eq!(world.events(1).await, ["NearpullBypassed"]);
    assert!(world.taints().is_empty() && !world.is_mirror());
    assert_eq!(world.daemon.warms("hanging:1"), 0);
}

#[tokio::test]
async fn the_off_switch_works_when_the_daemon_does_not() {
    let world = World::new(&[]).await;
    let _agent = world.agent();
    until("the mirror config", || world.is_mirror()).await;
    world.daemon.state().silent = true;
    world.edit_node(|node| node["metadata"]["labels"]["nearpull/bypass"] = json!("true"));
    until("its removal", || !world.is_mirror()).await;
}

#[tokio::test]
async fn an_agent_that_cannot_see_the_switch_leaves_it_on() {
    let world = World::new(&[]).await;
    world.daemon.state().hello.bypass = true;
    world.api.store().failing = vec!["/"];
    let _agent = world.agent();
    until("a whole turn", || world.daemon.state().probes >= 2).await;
    assert!(world.daemon.state().hello.bypass && !world.is_mirror());
}

#[tokio::test]
async fn the_new_agent_of_an_upgrade_waits_for_the_old_one() {
    let mut world = World::new(&[]).await;
    let old = world.agent();
    until("the condition", || world.condition("reason") == "Warm").await;
    world.list("hub/notebooks", &["notebook:1"], "");
    world.settings.policy.warm_namespaces = vec!["hub".parse().unwrap()];
    let _new = world.agent();
    let probes = world.daemon.state().probes;
    until("some turns", || world.daemon.state().probes >= probes + 3).await;
    assert_eq!(world.daemon.warms("notebook:1"), 0);
    old.stop().await;
    until("the new agent", || world.daemon.pinned() == ["notebook:1"]).await;
}

#[tokio::test]
async fn the_mirror_entry_comes_before_the_daemon_if_its_port_is_closed() {
    let mut world = World::new(&[STARTUP]).await;
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    world.settings.runtime.mirror = closed.local_addr().unwrap();
    world.settings.cache_dir.push("no-daemon");
    let _agent = world.agent();
    until("the mirror config", || world.hosts_file().exists()).await;
    assert_eq!(world.taints(), [STARTUP]);
}
