//! From a workload's new template, by way of the guard, to the plan of a node that runs an old pod.

use std::time::Duration;

use nearpull_cluster::guard;
use serde_json::{Value, json};

use crate::{guard::guard_settings, prefetch::Scene, world::until};

const MAP: &str = "nearpull-rollouts";

impl Scene {
    async fn with_guard() -> Self {
        let scene = Self::new(Duration::ZERO).await;
        scene
            .world
            .api
            .store()
            .put("configmaps", json!({"metadata": {"namespace": "nearpull", "name": MAP}}));
        let settings = guard::Settings { rollouts: true, ..guard_settings() };
        tokio::spawn(guard::run(scene.world.api.cluster.clone(), settings));
        scene
    }

    /// It runs the image `old`.
    fn old_pod(&self, name: &str, node: &str, kind: &str, owner: &str) {
        self.pod(name, node, &["old"], json!({"imagePullSecrets": [{"name": "from-account"}]}));
        self.world.api.store().edit("pods", name, |pod| {
            let owner =
                json!({"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": "", "controller": true});
            pod["metadata"]["ownerReferences"] = json!([owner]);
            pod["metadata"]["labels"] = json!({"pod-template-hash": "abc"});
            let image = "registry.test/old:1";
            let status =
                json!({"name": "old", "image": image, "imageID": image, "ready": true, "restartCount": 0});
            pod["status"] = json!({"phase": "Running", "containerStatuses": [status]});
        });
    }

    /// None of its four pods is updated yet.
    fn workload(&self, plural: &str, name: &str, images: &[&str], mut spec: Value) {
        let container = |image: &&str| json!({"name": image, "image": format!("registry.test/{image}:1")});
        spec["template"]["spec"]["containers"] = images.iter().map(container).collect();
        spec["replicas"] = json!(4);
        let (metadata, status) =
            (json!({"namespace": "apps", "name": name}), json!({"replicas": 4, "readyReplicas": 4}));
        self.world.api.store().put(plural, json!({"metadata": metadata, "spec": spec, "status": status}));
    }
}

#[tokio::test]
async fn a_node_plans_the_new_images_of_the_workloads_whose_old_pods_it_runs() {
    let scene = Scene::with_guard().await;
    scene.old_pod("web-abc-1", "node1", "ReplicaSet", "web-abc");
    scene.old_pod("db-0", "node1", "StatefulSet", "db");
    scene.old_pod("logs-1", "node1", "DaemonSet", "logs");
    scene.old_pod("far-0", "node2", "StatefulSet", "far");
    scene.pod("bound", "node1", &["bound"], json!({}));
    let _agent = scene.world.agent();

    let init = json!([{"name": "init", "image": "registry.test/init:1"}]);
    let volumes = json!([{"name": "model", "image": {"reference": "registry.test/model:1"}}]);
    let more = json!({"initContainers": init, "volumes": volumes, "imagePullSecrets": [{"name": "own"}]});
    scene.workload("deployments", "web", &["web"], json!({}));
    scene.workload("statefulsets", "db", &["db", "old"], json!({"template": {"spec": more}}));
    scene.workload("statefulsets", "far", &["far"], json!({}));
    scene.workload("daemonsets", "logs", &["logs"], json!({}));
    scene.until_planned("bound logs model init db web?").await;

    let described = |index: usize| {
        let it = &scene.world.plan().wanted[index];
        format!("{} {}", it.rollout.as_ref().unwrap().workload, it.secrets.first().unwrap().1)
    };
    let expected =
        ["DaemonSet apps/logs from-account", "StatefulSet apps/db own", "Deployment apps/web from-account"];
    assert_eq!([1, 4, 5].map(described), expected);

    scene
        .world
        .edit_node(|node| node["status"]["conditions"] = json!([{"type": "DiskPressure", "status": "True"}]));
    scene.until_planned("bound").await;
}

#[tokio::test]
async fn the_plan_follows_a_rollout_that_is_overtaken_paused_undone_finished_or_deleted() {
    let scene = Scene::with_guard().await;
    scene.old_pod("web-abc-1", "node1", "ReplicaSet", "web-abc");
    let _agent = scene.world.agent();
    let change = |image| scene.workload("deployments", "web", &[image], json!({}));
    let endings: [&dyn Fn(); 4] = [
        &|| scene.workload("deployments", "web", &["new"], json!({"paused": true})),
        &|| change("old"),
        &|| {
            scene
                .world
                .api
                .store()
                .edit("deployments", "web", |it| it["status"]["updatedReplicas"] = json!(4))
        },
        &|| scene.world.api.store().delete("deployments", "web"),
    ];

    change("wrong");
    scene.until_planned("wrong?").await;
    for end in endings {
        change("new");
        scene.until_planned("new?").await;
        end();
        scene.until_planned("").await;
    }
}

#[tokio::test]
async fn an_announcement_that_no_guard_renews_is_not_followed() {
    let scene = Scene::new(Duration::ZERO).await;
    scene.old_pod("db-0", "node1", "StatefulSet", "db");
    let _agent = scene.world.agent();
    for (until, planned) in [(i64::MAX, "db"), (1, "")] {
        let workload = json!({"kind": "StatefulSet", "namespace": "apps", "name": "db"});
        let images = json!([["registry.test/db:1", "IfNotPresent"]]);
        let rollout =
            json!({"workload": workload, "images": images, "pullSecrets": [], "pods": 1, "isProven": false});
        let data = json!({"rollouts.json": json!({"until": until, "rollouts": [rollout]}).to_string()});
        let map = json!({"metadata": {"namespace": "nearpull", "name": MAP}, "data": data});
        scene.world.api.store().put("configmaps", map);
        scene.until_planned(planned).await;
    }
}

#[tokio::test]
async fn of_thousands_of_rollouts_the_nodes_are_sent_a_bounded_part() {
    let scene = Scene::new(Duration::ZERO).await;
    (0..5000).for_each(|index| scene.workload("deployments", &format!("web{index}"), &["web"], json!({})));
    scene.workload("daemonsets", "surest", &["logs"], json!({}));
    scene.world.api.store().put("configmaps", json!({"metadata": {"namespace": "nearpull", "name": MAP}}));
    tokio::spawn(guard::run(
        scene.world.api.cluster.clone(),
        guard::Settings { rollouts: true, ..guard_settings() },
    ));

    let text =
        || scene.world.api.store().get("configmaps", MAP).unwrap()["data"]["rollouts.json"].to_string();
    until("the announcement", || text().contains("surest")).await;
    assert!((200 << 10..400 << 10).contains(&text().len()), "{}", text().len());
}
