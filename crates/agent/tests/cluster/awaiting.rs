//! `await`, reading what a real agent publishes.

use std::time::Duration;

use nearpull_cluster::awaiter::{self, Error, Progress, Settings};
use serde_json::json;

use crate::world::*;

/// A warm `node1` with nearpull's pod on it.
async fn warm() -> (World, Agent) {
    let world = World::new(&[]).await;
    world.list("nearpull/base", &["app:1"], "pool=cpu");
    let labels = json!({"app.kubernetes.io/name": "nearpull", "app.kubernetes.io/component": "node"});
    let pod = json!({"metadata": {"namespace": "nearpull", "name": "pod", "labels": labels}, "spec": {"nodeName": "node1"}});
    world.api.store().put("pods", pod);
    let agent = world.agent();
    until("the condition", || world.condition("reason") == "Warm").await;
    (world, agent)
}

fn patient() -> Settings {
    Settings { lists: Vec::new(), scheduling_wait: None, timeout: Some(Duration::from_secs(90)) }
}

/// Waits until `await` gives up on a cluster that it has seen.
async fn given_up(world: &World, settings: Settings) -> Progress {
    let settings = Settings { timeout: Some(Duration::from_secs(1)), ..settings };
    loop {
        match awaiter::run(&world.api.cluster, &settings, |_| {}).await {
            Err(Error::NoAnswer) => {}
            outcome => return outcome.unwrap(),
        }
    }
}

#[tokio::test]
async fn being_warm_for_an_earlier_version_of_a_list_does_not_count() {
    let (world, agent) = warm().await;
    agent.stop().await;
    world.list("nearpull/base", &["app:2"], "");
    assert_eq!(
        given_up(&world, patient()).await.behind[0].to_string(),
        "node1 is behind on nearpull/base (registry.test/app:2). It reports: 1 of 1 images warm."
    );

    let _agent = world.agent();
    let progress = awaiter::run(&world.api.cluster, &patient(), |_| {}).await.unwrap();
    assert_eq!((progress.warm, world.daemon.pinned()), (vec!["node1".into()], vec!["app:2".into()]));
}

#[tokio::test]
async fn a_node_without_the_pod_counts_only_during_the_scheduling_wait() {
    let (world, _agent) = warm().await;
    world.api.store().put("nodes", node("full", &[]));
    for scheduling_wait in [None, Some(NEVER)] {
        let progress = given_up(&world, Settings { scheduling_wait, ..patient() }).await;
        assert_eq!((progress.behind[0].node.as_str(), &progress.behind[0].report), ("full", &None));
    }
    let brief = Settings { scheduling_wait: Some(Duration::ZERO), ..patient() };
    let progress = awaiter::run(&world.api.cluster, &brief, |_| {}).await.unwrap();
    assert_eq!((progress.skipped, progress.behind), (vec!["full".into()], vec![]));

    world.api.store().delete("pods", "pod");
    assert_eq!(given_up(&world, brief).await.behind.len(), 1, "no pod anywhere is not success");
}

#[tokio::test]
async fn nodes_that_vanish_or_that_no_list_selects_do_not_block() {
    let (world, _agent) = warm().await;
    world.api.store().put("nodes", node("leaving", &[]));
    world.api.store().put("nodes", json!({"metadata": {"name": "unselected"}}));
    let vanish = |progress: &Progress| {
        assert_eq!(progress.behind.len(), 1);
        world.api.store().delete("nodes", "leaving");
    };
    let progress = awaiter::run(&world.api.cluster, &patient(), vanish).await.unwrap();
    assert_eq!(progress, Progress { warm: vec!["node1".into()], ..Progress::default() });
}

#[tokio::test]
async fn a_named_list_is_not_held_up_by_another_and_must_exist_and_parse() {
    let (world, _agent) = warm().await;
    world.list("nearpull/broken", &["missing:1"], "");
    world.list("hub/wrong", &["app:1"], "pool: cpu");
    let only = async |list: &str| {
        awaiter::run(
            &world.api.cluster,
            &Settings { lists: vec![list.parse().unwrap()], ..patient() },
            |_| {},
        )
        .await
    };
    assert_eq!(only("nearpull/base").await.unwrap().warm, ["node1"]);
    assert!(matches!(only("nearpull/bsae").await, Err(Error::NoSuchList(_))));
    assert!(matches!(only("hub").await, Err(Error::WrongList(_))));
}

#[tokio::test]
async fn the_kubeconfigs_proxy_url_is_used() {
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
        net::{TcpListener, TcpStream},
    };
    let (world, _agent) = warm().await;
    let (proxy, api) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), world.api.address);
    // Nothing listens on port 1, so only the proxy leads to the API server.
    let settings = json!({"server": "http://127.0.0.1:1", "proxy-url": format!("http://{}", proxy.local_addr().unwrap())});
    tokio::spawn(async move {
        while let Ok((client, _)) = proxy.accept().await {
            tokio::spawn(async move {
                let (mut client, mut head) = (BufReader::new(client), String::new());
                while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await? > 0 {}
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                copy_bidirectional(&mut client, &mut TcpStream::connect(api).await?).await
            });
        }
    });

    let progress = awaiter::run(&crate::api::connect(settings).await, &patient(), |_| {}).await.unwrap();

    assert_eq!(progress.warm, ["node1"]);
}
