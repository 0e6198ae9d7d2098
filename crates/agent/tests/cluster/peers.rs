//! The members, and the peers' certificate on a first install.

use std::{net::SocketAddr, ops::Range};

use nearpull_admin::Membership;
use nearpull_agent as agent;
use serde_json::{Value, json};

use crate::world::*;

async fn with_peers() -> World {
    let mut world = World::new(&[STARTUP]).await;
    world.settings.policy.peer_service = Some("peers".parse().unwrap());
    world.daemon.state().hello.peer_listen = Some("198.51.100.1:7440".parse().unwrap());
    world
}

fn endpoints(nodes: Range<u8>, conditions: &Value) -> Vec<Value> {
    nodes.map(|n| json!({"addresses": [format!("198.51.100.{n}")], "conditions": conditions})).collect()
}

fn ready(nodes: Range<u8>) -> Vec<Value> {
    endpoints(nodes, &json!({"ready": true}))
}

fn addresses(nodes: Range<u8>) -> Vec<SocketAddr> {
    nodes.map(|n| ([198, 51, 100, n], 7440).into()).collect()
}

/// Makes or replaces the slice `SERVICE-YEAR`, which dates from that year.
fn put_slice(world: &World, service: &str, year: u32, endpoints: &[Value]) {
    let metadata = json!({
        "namespace": "nearpull",
        "name": format!("{service}-{year}"),
        "creationTimestamp": format!("{year}-01-01T00:00:00Z"),
        "labels": {"kubernetes.io/service-name": service},
    });
    let slice = json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints});
    world.api.store().put("endpointslices", slice);
}

async fn until_told(world: &World, members: Range<u8>, others: Range<u8>, unlisted: usize) {
    let expected =
        Membership { zone: None, members: addresses(members), others: addresses(others), unlisted };
    until("the members", || world.daemon.state().membership.as_ref() == Some(&expected)).await;
}

#[tokio::test]
async fn starting_and_ready_pods_are_members_before_the_taint_lifts_and_again_for_a_new_daemon() {
    let world = with_peers().await;
    world.edit_node(|node| node["metadata"]["labels"]["topology.kubernetes.io/zone"] = json!("a"));
    let starting = endpoints(3..4, &json!({"ready": false}));
    let leaving = endpoints(4..5, &json!({"ready": false, "terminating": true}));
    put_slice(&world, "peers", 2020, &[ready(2..3), starting, leaving].concat());
    put_slice(&world, "peers", 2021, &ready(2..3));
    put_slice(&world, "other", 2020, &ready(5..6));
    let expected =
        Some(Membership { zone: Some("a".into()), members: addresses(2..4), ..Default::default() });
    let _agent = world.agent();
    world.events(1).await;
    assert_eq!(world.daemon.state().membership.take(), expected);

    world.daemon.state().hello.instance = "2".into();
    until("the new proxy to be told", || world.daemon.state().membership == expected).await;
}

#[tokio::test]
async fn a_small_cluster_is_followed_from_no_slice_to_several() {
    let world = with_peers().await;
    let _agent = world.agent();
    until_told(&world, 0..0, 0..0, 0).await;
    put_slice(&world, "peers", 2020, &ready(1..3));
    until_told(&world, 1..3, 0..0, 0).await;
    put_slice(&world, "peers", 2021, &ready(3..5));
    until_told(&world, 1..5, 0..0, 0).await;
    world.api.store().delete("endpointslices", "peers-2020");
    until_told(&world, 3..5, 0..0, 0).await;
}

#[tokio::test]
async fn in_a_large_cluster_only_the_oldest_slice_is_read_and_followed() {
    let world = with_peers().await;
    put_slice(&world, "peers", 2021, &ready(100..110));
    put_slice(&world, "peers", 2020, &ready(1..51));
    let _agent = world.agent();
    until_told(&world, 1..51, 0..0, 100).await;

    put_slice(&world, "peers", 2021, &ready(100..120));
    put_slice(&world, "peers", 2020, &ready(2..52));
    until_told(&world, 2..52, 0..0, 100).await;
    assert_eq!(world.api.store().slices_read, ["metadata.name=peers-2020"; 2]);
}

#[tokio::test]
async fn the_other_nodes_are_listed_for_as_long_as_the_daemon_asks() {
    let world = with_peers().await;
    put_slice(&world, "peers", 2020, &ready(1..51));
    put_slice(&world, "peers", 2021, &ready(50..60));
    world.daemon.state().hello.wants_everyone = true;
    let _agent = world.agent();
    until_told(&world, 1..51, 51..60, 0).await;
    world.daemon.state().hello.wants_everyone = false;
    until_told(&world, 1..51, 0..0, 100).await;
}

#[tokio::test]
async fn membership_that_never_comes_holds_the_node_only_briefly() {
    let world = with_peers().await;
    world.api.store().failing = vec!["endpointslices"];
    let _agent = world.agent();
    assert_eq!(world.events(1).await, ["NearpullWarm"]);
    assert!(world.api.store().refusals > 0 && world.daemon.state().membership.is_none());
}

#[tokio::test]
async fn with_no_certificate_the_agent_works_but_counts_as_started_only_once_the_guard_runs() {
    let mut world = with_peers().await;
    let heartbeat = world.settings.cache_dir.join("heartbeat");
    world.settings.heartbeat = Some(heartbeat.clone());
    world.settings.guard_service = Some("guard".parse().unwrap());
    world.daemon.state().hello.lacks_peer_certificate = true;
    put_slice(&world, "guard", 2020, &endpoints(1..2, &json!({"ready": false})));
    let _agent = world.agent();
    assert_eq!(world.events(1).await, ["NearpullWarm"]);
    until("the reason", || agent::check(&heartbeat).is_err_and(|it| it.contains("peer certificate"))).await;

    put_slice(&world, "guard", 2020, &ready(1..2));
    until("the first heartbeat", || agent::check(&heartbeat).is_ok()).await;
}
