//! What the agent warms, pins and reports.

use std::time::Duration;

use nearpull_admin::{AgentReport, ImageState, Owner};
use serde_json::json;

use crate::world::*;

#[tokio::test]
async fn pins_follow_the_lists_that_select_the_node() {
    let mut world = World::new(&[]).await;
    world.settings.policy.warm_namespaces = vec!["hub".parse().unwrap()];
    let by_hand = ("registry.test/app:1".parse().unwrap(), Owner::Cli);
    world
        .daemon
        .state()
        .pins
        .extend([by_hand.clone(), ("registry.test/stale:1".parse().unwrap(), Owner::Agent)]);
    world.list("nearpull/base", &["app:1", "shared:1"], "");
    world.list("hub/cpu", &["shared:1"], "pool in (cpu)");
    world.list("hub/gpu", &["cuda:1"], "pool=gpu");
    world.list("unnamed/other", &["other:1"], "");
    let _agent = world.agent();
    until("the first pins", || world.daemon.pinned() == ["app:1", "shared:1"]).await;

    world.list("nearpull/base", &["app:2"], "");
    until("the next version", || world.daemon.pinned() == ["app:2", "shared:1"]).await;
    world.edit_node(|node| node["metadata"]["labels"]["pool"] = json!("gpu"));
    until("the new label's list", || world.daemon.pinned() == ["app:2", "cuda:1"]).await;
    world.api.store().delete("configmaps", "base");
    until("the deleted list to go", || world.daemon.pinned() == ["cuda:1"]).await;
    assert!(world.daemon.state().pins.contains(&by_hand));
}

#[tokio::test]
async fn a_namespace_that_cannot_be_read_loses_no_pin_and_stops_no_other() {
    let mut world = World::new(&[STARTUP]).await;
    world.settings.policy.warm_namespaces = vec!["hub".parse().unwrap()];
    world.api.store().failing = vec!["/hub/"];
    world.daemon.state().pins.insert(("registry.test/notebook:1".parse().unwrap(), Owner::Agent));
    world.list("nearpull/base", &["app:1"], "");
    let _agent = world.agent();
    until("the condition", || {
        world.condition("message").starts_with("1 of 1 images warm. Namespaces not read: hub.")
    })
    .await;
    assert_eq!(world.daemon.pinned(), ["app:1", "notebook:1"]);
    assert_eq!(world.taints(), [STARTUP]);
}

#[tokio::test]
async fn bad_images_are_reported_and_retried_while_the_others_go_on() {
    let world = World::new(&[]).await;
    let hanging = ["hanging:1", "hanging:2", "hanging:3", "hanging:4", "hanging:5"];
    world.list("nearpull/stuck", &hanging, "");
    world.list("nearpull/odd", &["missing:1", "NOT AN IMAGE"], "");
    world.list("nearpull/good", &["zebra:1"], "");
    let _agent = world.agent();
    until("the good list", || world.condition("message").contains("Warm lists: nearpull/good@")).await;
    until("the failure", || world.condition("message").contains("Failing: registry.test/missing:1")).await;
    assert!(world.condition("message").contains("nearpull/odd, images, line 2"));

    world.daemon.state().is_fixed = true;
    until("the retry", || world.daemon.pinned() == ["missing:1", "zebra:1"]).await;
}

#[tokio::test]
async fn tags_are_resolved_again_and_neither_that_nor_an_outage_writes_to_the_node() {
    let mut world = World::new(&[]).await;
    world.settings.policy.warm_refresh = Duration::from_millis(100);
    world.daemon.state().is_fixed = true;
    world.list("nearpull/base", &["outage:1"], "");
    let _agent = world.agent();
    until("the condition", || world.condition("reason") == "Warm").await;
    let writes = world.api.store().condition_writes;

    until("some refreshes", || world.daemon.warms("outage:1") >= 5).await;
    world.daemon.state().is_fixed = false;
    let before = world.daemon.warms("outage:1");
    until("some failed refreshes", || world.daemon.warms("outage:1") >= before + 3).await;
    assert_eq!(world.api.store().condition_writes, writes);
    let is_warm = |report: &AgentReport| report.images.iter().any(|it| it.state == ImageState::Warm);
    until("the report", || world.daemon.state().hello.agent.as_ref().is_some_and(is_warm)).await;
}

#[tokio::test]
async fn a_changed_list_leaves_a_working_node_ready() {
    let world = World::new(&[]).await;
    let _agent = world.agent();
    until("the condition", || world.condition("reason") == "Warm").await;
    world.list("nearpull/base", &["hanging:1"], "");
    until("the new state", || world.condition("reason") == "Warming").await;
    assert_eq!(world.condition("status"), "True");
}

#[tokio::test]
async fn a_private_image_is_cached_but_kept_out_of_the_runtime() {
    let mut world = World::new(&[STARTUP]).await;
    world.settings.policy.runtime_socket = Some(world.settings.cache_dir.join("absent.sock"));
    world.list("nearpull/base", &["private:1"], "");
    let _agent = world.agent();
    assert_eq!(world.events(1).await, ["NearpullIncomplete"]);
    until("the advice", || world.condition("message").contains("set share_private")).await;
    assert_eq!(world.daemon.pinned(), ["private:1"]);

    world.list("nearpull/base", &["app:1"], "");
    until("a public one to go on", || world.condition("message").contains("cannot reach the runtime")).await;
}

#[tokio::test]
async fn an_evicted_image_is_no_longer_reported_as_warm() {
    let world = World::new(&[]).await;
    world.list("nearpull/base", &["app:1", "app:2"], "");
    let _agent = world.agent();
    until("the list to be warm", || world.condition("reason") == "Warm").await;

    world.daemon.state().evicted = vec!["registry.test/app:1".parse().unwrap()];
    world.daemon.state().hello.evicted_pinned_files = 1;

    until("the condition to say so", || world.condition("message").contains("evicted")).await;
    assert!(world.condition("message").starts_with("1 of 2 images warm."));
    assert_eq!((world.condition("status"), world.daemon.warms("app:1")), ("True".into(), 1));
}
