//! One node named `node1`, its proxy, and the cluster around it.

use std::{path::PathBuf, time::Duration};

use nearpull_agent::{OwnNode, Plan, Policy, Settings};
use nearpull_cluster::Deadlines;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use crate::{api::Api, daemon::Daemon};

pub const STARTUP: &str = "startup-taint.cluster-autoscaler.kubernetes.io/nearpull";
pub const WARMING: &str = "startup-taint.cluster-autoscaler.kubernetes.io/nearpull-warming";
pub const LONG_AGO: &str = "2020-01-01T00:00:00Z";
pub const NEVER: Duration = Duration::from_secs(3600);

pub struct World {
    pub api: Api,
    pub daemon: Daemon,
    pub settings: Settings,
    dir: TempDir,
    /// That of the agent that was started last.
    plan: parking_lot::Mutex<Option<tokio::sync::watch::Receiver<Plan>>>,
}

/// Dropping it is a crash.
pub struct Agent {
    stop: oneshot::Sender<()>,
    task: AbortOnDropHandle<()>,
}

impl Agent {
    pub async fn stop(self) {
        self.stop.send(()).unwrap();
        self.task.await.unwrap();
    }
}

impl World {
    pub async fn new(taints: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (api, daemon) = (Api::start().await, Daemon::start(dir.path()).await);
        api.store().put("nodes", node("node1", taints));
        let settings = Settings {
            cache_dir: dir.path().into(),
            runtime: nearpull_node::Settings {
                mirror: daemon.address,
                host_root: dir.path().into(),
                hosts_dir: Some("/certs.d".into()),
                ..Default::default()
            },
            heartbeat: None,
            unpack: None,
            prefetch: None,
            guard_service: None,
            policy: Policy { deadlines: Deadlines { stall: NEVER, total: NEVER }, ..Policy::default() },
        };
        let world = Self { api, daemon, settings, dir, plan: Default::default() };
        world.set_config_path("/certs.d");
        world
    }

    pub fn set_config_path(&self, path: &str) {
        let config =
            format!("version = 2\nplugins.'io.containerd.grpc.v1.cri'.registry.config_path = {path:?}\n");
        std::fs::create_dir_all(self.dir.path().join("etc/containerd")).unwrap();
        std::fs::write(self.dir.path().join("etc/containerd/config.toml"), config).unwrap();
    }

    pub fn agent(&self) -> Agent {
        self.agent_on(Some(OwnNode { cluster: self.api.cluster.clone(), name: "node1".into() }))
    }

    pub fn agent_on(&self, node: Option<OwnNode>) -> Agent {
        let (stop, stopped) = oneshot::channel();
        let agent = nearpull_agent::Agent::new(self.settings.clone());
        *self.plan.lock() = Some(agent.plan());
        let run = async move { agent.run(node, async { drop(stopped.await) }).await.unwrap() };
        Agent { stop, task: AbortOnDropHandle::new(tokio::spawn(run)) }
    }

    pub fn plan(&self) -> Plan {
        self.plan.lock().as_ref().unwrap().borrow().clone()
    }

    pub fn hosts_file(&self) -> PathBuf {
        self.dir.path().join("certs.d/_default/hosts.toml")
    }

    pub fn is_mirror(&self) -> bool {
        std::fs::read_to_string(self.hosts_file())
            .is_ok_and(|text| text.contains(&self.daemon.address.to_string()))
    }

    /// Makes or replaces the list `namespace/name`, with images of `registry.test`.
    pub fn list(&self, list: &str, images: &[&str], selector: &str) {
        let (namespace, name) = list.split_once('/').unwrap();
        let images: String = images.iter().map(|image| format!("registry.test/{image}\n")).collect();
        let metadata = json!({"namespace": namespace, "name": name, "labels": {"nearpull/warm": "true"}});
        let map = json!({"metadata": metadata, "data": {"images": images, "nodeSelector": selector}});
        self.api.store().put("configmaps", map);
    }

    pub fn edit_node(&self, edit: impl FnOnce(&mut Value)) {
        self.api.store().edit("nodes", "node1", edit);
    }

    pub fn taints_of(&self, node: &str) -> Vec<String> {
        let node = self.api.store().get("nodes", node).unwrap();
        texts(node["spec"]["taints"].as_array().unwrap(), "key")
    }

    pub fn taints(&self) -> Vec<String> {
        self.taints_of("node1")
    }

    /// A field of `NearpullReady`; empty if there is none.
    pub fn condition(&self, field: &str) -> String {
        let node = self.api.store().get("nodes", "node1").unwrap();
        let ours =
            node["status"]["conditions"].as_array().unwrap().iter().find(|it| it["type"] == "NearpullReady");
        ours.and_then(|condition| condition[field].as_str()).unwrap_or_default().to_owned()
    }

    /// The reasons of the Events, once there are `count`.
    pub async fn events(&self, count: usize) -> Vec<String> {
        until("the Events", || self.api.store().all("events").len() >= count).await;
        let mut events = self.api.store().all("events");
        events.sort_by_key(|event| event["metadata"]["name"].as_str().unwrap().parse::<u32>().unwrap());
        texts(&events, "reason")
    }
}

pub fn node(name: &str, taints: &[&str]) -> Value {
    json!({
        "metadata": {"name": name, "labels": {"pool": "cpu"}},
        "spec": {"taints": tainted(taints)},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    })
}

pub fn tainted(keys: &[&str]) -> Value {
    keys.iter().map(|key| json!({"key": key, "effect": "NoSchedule"})).collect()
}

fn texts(objects: &[Value], field: &str) -> Vec<String> {
    objects.iter().map(|object| object[field].as_str().unwrap().to_owned()).collect()
}

pub async fn until(what: &str, holds: impl Fn() -> bool) {
    let poll = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(90), poll).await.unwrap_or_else(|_| panic!("gave up on {what}"));
}
