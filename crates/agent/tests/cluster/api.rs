//! A small API server on loopback: lists, watches, conditional patches, and faults.

use std::{
    collections::{BTreeMap, VecDeque},
    convert::Infallible,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use futures_util::stream;
use http::{Method, Request};
use hyper::body::Incoming;
use k8s_openapi::jiff::Timestamp;
use nearpull_cluster::{Cluster, Selector};
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch};

use crate::serve::{Reply, read_json, reply, serve, streamed};

/// Runs just before the next patch of a Node's spec, and may refuse it with a status.
type Interference = Box<dyn FnOnce(&mut Store) -> Option<u16> + Send>;

#[derive(Default)]
pub struct Store {
    /// By plural and name.
    objects: BTreeMap<(String, String), Value>,
    /// Each change as its plural, type and object. Its position gives its resource version.
    history: Vec<(String, &'static str, Value)>,
    changed: watch::Sender<()>,
    /// Requests whose path holds one of these fail.
    pub failing: Vec<&'static str>,
    pub refusals: usize,
    /// Every watch on pods so far. Those that are open can be upgraded.
    pub pod_watches: Vec<Weak<Scope>>,
    /// The field selector of each list or watch of EndpointSlices that asked for more than metadata.
    pub slices_read: Vec<String>,
    pub interference: VecDeque<Interference>,
    pub condition_writes: usize,
    pub daemon_set_patches: Vec<Value>,
}

impl Store {
    pub fn put(&mut self, plural: &str, mut object: Value) -> Value {
        let version = (self.history.len() + 1).to_string();
        let metadata = object["metadata"].as_object_mut().unwrap();
        metadata.entry("creationTimestamp").or_insert(json!(Timestamp::now().to_string()));
        let name = metadata.entry("name").or_insert(json!(version)).as_str().unwrap().to_owned();
        metadata.insert("resourceVersion".into(), json!(version));
        self.objects.insert((plural.into(), name), object.clone());
        self.history.push((plural.into(), "MODIFIED", object.clone()));
        self.changed.send_replace(());
        object
    }

    pub fn edit(&mut self, plural: &str, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut object = self.get(plural, name).unwrap();
        edit(&mut object);
        self.put(plural, object);
    }

    pub fn delete(&mut self, plural: &str, name: &str) {
        let mut object = self.objects.remove(&(plural.into(), name.into())).unwrap();
        object["metadata"]["resourceVersion"] = json!((self.history.len() + 1).to_string());
        self.history.push((plural.into(), "DELETED", object));
        self.changed.send_replace(());
    }

    pub fn get(&self, plural: &str, name: &str) -> Option<Value> {
        self.objects.get(&(plural.into(), name.into())).cloned()
    }

    pub fn all(&self, plural: &str) -> Vec<Value> {
        self.objects.iter().filter(|(key, _)| key.0 == plural).map(|(_, object)| object.clone()).collect()
    }

    fn patch_taints(&mut self, name: &str, patch: &Value) -> Reply {
        if let Some(code) = self.interference.pop_front().and_then(|interfere| interfere(self)) {
            return refusal(code);
        }
        let mut node = self.get("nodes", name).unwrap();
        let version = &patch["metadata"]["resourceVersion"];
        if !version.is_null() && *version != node["metadata"]["resourceVersion"] {
            return refusal(409);
        }
        node["spec"]["taints"] = patch["spec"]["taints"].clone();
        reply(200, &self.put("nodes", node))
    }

    fn patch_condition(&mut self, name: &str, patch: &Value) -> Reply {
        self.condition_writes += 1;
        let mut node = self.get("nodes", name).unwrap();
        let condition = &patch["status"]["conditions"][0];
        let conditions = node["status"]["conditions"].as_array_mut().unwrap();
        conditions.retain(|old| old["type"] != condition["type"]);
        conditions.extend(condition["$patch"].is_null().then(|| condition.clone()));
        reply(200, &self.put("nodes", node))
    }
}

#[derive(Clone)]
pub struct Api {
    store: Arc<Mutex<Store>>,
    pub cluster: Cluster,
    pub address: std::net::SocketAddr,
}

/// Connects with a kubeconfig whose one cluster has these settings.
pub async fn connect(cluster: Value) -> Cluster {
    let kubeconfig = json!({
        "clusters": [{"name": "c", "cluster": cluster}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "current-context": "c",
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, kubeconfig.to_string()).unwrap();
    Cluster::connect(Some(file.path()), "nearpull".parse().unwrap()).await.unwrap()
}

impl Api {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let cluster = connect(json!({"server": format!("http://{address}")})).await;
        let api = Self { store: Arc::default(), cluster, address };
        let server = api.clone();
        serve(move |cx| listener.poll_accept(cx), move |request| server.clone().answer(request));
        api
    }

    pub fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock()
    }

    async fn answer(self, request: Request<Incoming>) -> Reply {
        let (head, body) = request.into_parts();
        let body = read_json(body).await;
        let query =
            form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        let path: Vec<_> = head.uri.path().split_once("/v1/").unwrap().1.split('/').collect();
        let (namespace, path) = match &path[..] {
            ["namespaces", namespace, rest @ ..] => (Some(namespace.to_string()), rest),
            path => (None, path),
        };
        let scope = Scope { namespace, query };
        let mut store = self.store();
        if store.failing.iter().any(|part| head.uri.path().contains(part)) {
            store.refusals += 1;
            return refusal(500);
        }
        let accept = head.headers.get("accept").map(|accept| accept.to_str().unwrap());
        if path == ["endpointslices"] && !accept.is_some_and(|it| it.contains("PartialObjectMetadata")) {
            store.slices_read.push(scope.query.get("fieldSelector").cloned().unwrap_or_default());
        }
        match (head.method, path) {
            (Method::GET, [plural]) if scope.query.contains_key("watch") => {
                let scope = Arc::new(scope);
                store.pod_watches.extend((*plural == "pods").then(|| Arc::downgrade(&scope)));
                self.watch(plural.to_string(), scope, store.changed.subscribe())
            }
            (Method::GET, [plural]) => {
                let items: Vec<_> =
                    store.all(plural).into_iter().filter(|object| scope.holds(object)).collect();
                reply(
                    200,
                    &json!({"metadata": {"resourceVersion": store.history.len().to_string()}, "items": items}),
                )
            }
            (Method::GET, [plural, name]) => {
                store.get(plural, name).map_or(refusal(404), |it| reply(200, &it))
            }
            (Method::POST, [plural]) | (Method::PUT, [plural, _]) => reply(200, &store.put(plural, body)),
            (Method::PATCH, ["nodes", name]) => store.patch_taints(name, &body),
            (Method::PATCH, ["nodes", name, "status"]) => store.patch_condition(name, &body),
            (Method::PATCH, ["configmaps", name]) if store.get("configmaps", name).is_some() => {
                store.edit("configmaps", name, |map| map["data"] = body["data"].clone());
                reply(200, &store.get("configmaps", name))
            }
            (Method::PATCH, ["daemonsets", name]) => {
                store.daemon_set_patches.push(body);
                reply(200, &store.get("daemonsets", name))
            }
            _ => refusal(405),
        }
    }

    fn watch(&self, plural: String, scope: Arc<Scope>, changed: watch::Receiver<()>) -> Reply {
        let seen: usize = scope.query["resourceVersion"].parse().unwrap();
        let state = (self.clone(), plural, scope, changed, seen);
        streamed(stream::unfold(state, |(api, plural, scope, mut changed, mut seen)| async move {
            loop {
                let Some((of, kind, object)) = api.store().history.get(seen).cloned() else {
                    changed.changed().await.ok()?;
                    continue;
                };
                seen += 1;
                // An object that no longer matches the selectors leaves the watch.
                let was_held = || {
                    let is_it = |it: &&(String, &str, Value)| {
                        it.0 == of && it.2["metadata"]["name"] == object["metadata"]["name"]
                    };
                    api.store().history[..seen - 1].iter().rfind(is_it).is_some_and(|it| scope.holds(&it.2))
                };
                let kind = if scope.holds(&object) {
                    Some(kind)
                } else {
                    (of == plural && was_held()).then_some("DELETED")
                };
                if let Some(kind) = kind.filter(|_| of == plural) {
                    let line = Bytes::from(format!("{}\n", json!({"type": kind, "object": object})));
                    return Some((Ok::<_, Infallible>(line), (api, plural, scope, changed, seen)));
                }
            }
        }))
    }
}

pub struct Scope {
    namespace: Option<String>,
    query: BTreeMap<String, String>,
}

impl Scope {
    fn holds(&self, object: &Value) -> bool {
        let labels = serde_json::from_value(object["metadata"]["labels"].clone()).unwrap_or_default();
        let field_holds = |requirement: &str| {
            let (path, value) = requirement.split_once('=').unwrap();
            let field = path.trim_end_matches('!').split('.').fold(object, |object, key| &object[key]);
            (field.as_str().unwrap_or_default() == value) != path.ends_with('!')
        };
        self.namespace.as_ref().is_none_or(|namespace| object["metadata"]["namespace"] == **namespace)
            && self
                .query
                .get("labelSelector")
                .is_none_or(|it| it.parse::<Selector>().unwrap().matches(&labels))
            && self.query.get("fieldSelector").is_none_or(|selector| selector.split(',').all(field_holds))
    }
}

fn refusal(code: u16) -> Reply {
    let reason = if code == 404 { "NotFound" } else { "Scripted" };
    reply(
        code,
        &json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": reason}),
    )
}
