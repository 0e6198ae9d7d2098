//! Which images the agent plans to prefetch, from the pods that the API server shows it.

use std::time::Duration;

use nearpull_admin::PrefetchKind;
use nearpull_agent::PrefetchSettings;
use nearpull_store::Amount;
use serde_json::{Value, json};

use crate::world::{LONG_AGO, NEVER, STARTUP, World, tainted, until};

pub struct Scene {
    pub world: World,
}

impl Scene {
    pub async fn new(guess_for: Duration) -> Self {
        let mut world = World::new(&[]).await;
        world.settings.prefetch = Some(PrefetchSettings {
            pull_secrets: vec!["regcred".parse().unwrap()],
            guess_for,
            startup_taints: Vec::new(),
            guess_budget: 0,
            rollouts: true,
            min_free: Amount::Bytes(0),
        });
        Self { world }
    }

    /// With an empty `node` it is unscheduled.
    pub fn pod(&self, name: &str, node: &str, images: &[&str], mut spec: Value) {
        let container = |image: &&str| json!({"name": image, "image": format!("registry.test/{image}:1")});
        spec["containers"] = images.iter().map(container).collect();
        spec["nodeName"] = json!(node);
        let metadata = json!({"namespace": "apps", "name": name});
        let pod = json!({"metadata": metadata, "spec": spec, "status": {"phase": "Pending"}});
        self.world.api.store().put("pods", pod);
    }

    /// A guess is written with a question mark.
    pub async fn until_planned(&self, expected: &str) {
        let planned = || {
            let plan = self.world.plan();
            let names = plan.wanted.iter().map(|it| {
                format!(
                    "{}{}",
                    it.image.name.repository,
                    if it.kind == PrefetchKind::Guess { "?" } else { "" }
                )
            });
            names.collect::<Vec<_>>().join(" ")
        };
        until(&format!("the plan {expected:?}"), || planned() == expected).await;
    }
}

#[tokio::test]
async fn the_plan_follows_the_pods_of_this_node() {
    let scene = Scene::new(Duration::ZERO).await;
    scene.pod("web", "node1", &["web", "logs"], json!({}));
    scene.pod("elsewhere", "node2", &["other"], json!({}));
    scene.pod("unscheduled", "", &["other"], json!({}));
    let _agent = scene.world.agent();
    scene.until_planned("web logs").await;

    scene.pod("job", "node1", &["job", "logs"], json!({}));
    scene.until_planned("job web logs").await;
    scene.pod("web", "node1", &["web-next", "logs"], json!({}));
    scene.until_planned("job web-next logs").await;
    scene.world.api.store().delete("pods", "job");
    scene.until_planned("web-next logs").await;

    scene.world.edit_node(|node| node["metadata"]["labels"]["nearpull/bypass"] = json!("true"));
    scene.until_planned("").await;
    assert_eq!(scene.world.api.store().pod_watches.len(), 1);
}

#[tokio::test]
async fn a_new_node_guesses_the_most_wanted_images_of_the_pods_that_it_would_admit() {
    let scene = Scene::new(NEVER).await;
    scene
        .world
        .edit_node(|node| node["spec"]["taints"] = tainted(&[STARTUP, "node.kubernetes.io/not-ready"]));
    scene.pod("one", "", &["rare", "usual"], json!({}));
    scene.pod("two", "", &["usual"], json!({}));
    scene.pod("gpu", "", &["model"], json!({"nodeSelector": {"pool": "gpu"}}));
    let _agent = scene.world.agent();
    scene.until_planned("usual? rare?").await;
    until("guesses not to hold the taint", || scene.world.taints() == ["node.kubernetes.io/not-ready"]).await;

    scene.world.edit_node(|node| node["metadata"]["labels"]["pool"] = json!("gpu"));
    scene.until_planned("usual? model? rare?").await;
    scene.pod("two", "node1", &["usual"], json!({}));
    scene.pod("gpu", "node2", &["model"], json!({}));
    scene.until_planned("usual rare?").await;

    scene
        .world
        .edit_node(|node| node["status"]["conditions"] = json!([{"type": "DiskPressure", "status": "True"}]));
    scene.until_planned("usual").await;
    assert!(scene.world.plan().disk_pressure);
}

#[tokio::test]
async fn the_watch_on_unscheduled_pods_ends_with_the_nodes_first_minutes_and_an_old_node_opens_none() {
    let scene = Scene::new(Duration::from_secs(4)).await;
    scene.pod("here", "node1", &["here"], json!({}));
    let agent = scene.world.agent();
    let open = || scene.world.api.store().pod_watches.iter().map(|it| it.strong_count()).collect::<Vec<_>>();
    scene.until_planned("here").await;
    until("only the node's own watch to be left", || open().iter().sum::<usize>() == 1).await;
    agent.stop().await;

    let scene = Scene::new(NEVER).await;
    scene.world.edit_node(|node| node["metadata"]["creationTimestamp"] = json!(LONG_AGO));
    scene.pod("unscheduled", "", &["other"], json!({}));
    scene.pod("here", "node1", &["here"], json!({}));
    let _agent = scene.world.agent();
    scene.until_planned("here").await;
    scene.pod("later", "node1", &["later"], json!({}));
    scene.until_planned("here later").await;
    assert_eq!(scene.world.api.store().pod_watches.len(), 1);
}

#[tokio::test]
async fn of_very_many_unscheduled_pods_only_a_sample_is_read() {
    let scene = Scene::new(NEVER).await;
    for index in 0..1500 {
        scene.pod(&format!("pod{index}"), "", &[if index < 1000 { "early" } else { "late" }], json!({}));
    }
    let _agent = scene.world.agent();
    scene.until_planned("early?").await;
    let watches =
        || scene.world.api.store().pod_watches.iter().map(|it| it.strong_count()).collect::<Vec<_>>();
    until("the agent to hang up", || matches!(watches()[..], [0, 1] | [1, 0])).await;
    scene.until_planned("early?").await;
}

#[tokio::test]
async fn nothing_is_planned_for_a_registry_that_the_runtime_reaches_by_itself() {
    let mut scene = Scene::new(Duration::ZERO).await;
    scene.world.settings.runtime.direct = vec!["direct.test".parse().unwrap()];
    let others =
        json!([{"name": "a", "image": "direct.test/cni:1"}, {"name": "b", "image": "quay.io/known:1"}]);
    scene.pod("web", "node1", &["web"], json!({"initContainers": others}));
    let _agent = scene.world.agent();
    scene.until_planned("known web").await;

    // CRI-O has mirrors only for the registries that are named.
    scene
        .world
        .edit_node(|node| node["status"]["nodeInfo"] = json!({"containerRuntimeVersion": "cri-o://1.33.0"}));
    scene.until_planned("known").await;
}
