//! Finding what opens an image to its prefetch: nothing or the node's credentials, a pod's pull secret, or else a hint.
//!
//! Whichever it is, the bytes come from peers and the bucket first. A hint is the last resort only because the
//! registry knows better what a tag means.

use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use nearpull_admin::{Failure, FailureKind, ImageDescription, PrefetchAccess, PrefetchKind, PrefetchRequest};
use nearpull_cluster::{
    Cluster,
    api::{call, retry_delays},
};
use nearpull_oci::{ImageRef, Name, Reference};
use nearpull_upstream::{Login, PullSecret};

use super::context::Task;
use crate::plan::Wanted;

/// Of one secret, for one image.
const MOST_LOGINS: usize = 3;
/// Between two looks for a rotated secret, or for a peer that has pulled the image meanwhile.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// The image by digest, with what opens it. `None` if the kubelet will find it in the runtime.
pub type Found = Option<(PrefetchRequest, ImageDescription)>;

pub struct Closed {
    pub failure: Failure,
    /// If it is private, what would open it.
    pub fix: Option<String>,
}

pub async fn find(task: &Task<'_>, kind: PrefetchKind) -> Result<Found, Closed> {
    match describe(task, kind, PrefetchAccess::Node).await {
        // Some registries hide private repositories behind 404.
        Err(failure) if matches!(failure.kind, FailureKind::NeedsLogin | FailureKind::NotFound) => {
            find_private(task, kind).await.map_err(|fixes| {
                let fix = (failure.kind == FailureKind::NeedsLogin).then(|| fixes.join("; or "));
                Closed { failure, fix }
            })
        }
        found => found.map_err(|failure| Closed { failure, fix: None }),
    }
}

/// Returns once a private image that nothing opened can be had after all. It asks the registry only with a new login.
pub async fn until_open(task: &Task<'_>) {
    for pause in retry_delays(LONGEST_PAUSE) {
        tokio::time::sleep(SHORTEST_PAUSE + pause).await;
        let kind = task.rank.borrow().kind;
        if find_private(task, kind).await.is_ok() {
            return;
        }
    }
}

/// Returns once the image of a rollout is known to exist: a new pod has run, or a peer has its manifest. It asks no
/// registry, so a wrong name costs only the requests of the scouts.
pub async fn until_known(task: &Task<'_>) {
    let is_proven =
        |it: &Wanted| it.image == task.wanted.image && it.rollout.as_ref().is_none_or(|it| it.is_proven);
    let at_a_peer = async {
        for pause in retry_delays(LONGEST_PAUSE) {
            tokio::time::sleep(SHORTEST_PAUSE + pause).await;
            if describe(task, task.wanted.kind, PrefetchAccess::Hint).await.is_ok() {
                return;
            }
        }
    };
    tokio::select! {
        () = task.context.until(|plan| plan.wanted.iter().any(is_proven)) => {}
        () = at_a_peer => {}
    }
}

/// The error lists what would change the outcome.
async fn find_private(task: &Task<'_>, kind: PrefetchKind) -> Result<Found, Vec<String>> {
    let (context, image) = (task.context, &task.wanted.image);
    // As they are now: a secret is used only while a pod that refers to it waits.
    let secrets =
        context.plan.borrow().wanted.iter().find(|it| it.image == *image).map(|it| it.secrets.clone());
    let is_listed =
        |name: &str| context.settings.prefetch.iter().flat_map(|it| &it.pull_secrets).any(|it| &**it == name);
    let mut fixes = Vec::new();
    for (namespace, name) in secrets.unwrap_or_default() {
        let Some(cluster) = context.cluster.filter(|_| is_listed(&name)) else {
            fixes.push(format!("add {name:?} to prefetch.pullSecrets"));
            continue;
        };
        let tried =
            async { try_logins(task, kind, read(cluster, &namespace, &name, &image.name).await?).await };
        match tried.await {
            Ok(found) => return Ok(found),
            Err(cause) => fixes.push(format!("mend the secret {namespace}/{name} ({cause})")),
        }
    }
    fixes.sort_unstable();
    fixes.dedup();
    fixes.push(format!("give the node credentials that open {}", image.name));
    match describe(task, kind, PrefetchAccess::Hint).await {
        Ok(found) => return Ok(found),
        Err(failure) if failure.kind == FailureKind::Denied => {
            fixes.push("set peers.private or bucket.private, which serves every node but the first".into());
        }
        Err(_) => fixes.push("wait for one node to pull it".into()),
    }
    Err(fixes)
}

async fn try_logins(task: &Task<'_>, kind: PrefetchKind, logins: Vec<Login>) -> Result<Found, String> {
    let mut cause =
        if logins.is_empty() { "it has no login for the image" } else { "the registry refuses it" }
            .to_owned();
    for login in logins.into_iter().take(MOST_LOGINS) {
        if task.refused.lock().contains(&login.fingerprint()) {
            continue;
        }
        match describe(task, kind, PrefetchAccess::Secret(Login::wrap(Some(&login)))).await {
            Ok(found) => return Ok(found),
            Err(failure) if matches!(failure.kind, FailureKind::NeedsLogin | FailureKind::NotFound) => {
                task.refused.lock().insert(login.fingerprint());
            }
            Err(failure) => cause = failure.message,
        }
    }
    Err(cause)
}

/// A secret is read for each use, and is not kept.
async fn read(cluster: &Cluster, namespace: &str, name: &str, image: &Name) -> Result<Vec<Login>, String> {
    let secrets = cluster.within::<Secret>(namespace);
    let secret = call("read it", secrets.get(name)).await.map_err(|error| error.to_string())?;
    let mut data = secret.data.unwrap_or_default();
    let content = match secret.type_.as_deref() {
        Some("kubernetes.io/dockerconfigjson") => {
            data.remove(".dockerconfigjson").map(|it| PullSecret::ConfigJson(it.0))
        }
        Some("kubernetes.io/dockercfg") => data.remove(".dockercfg").map(|it| PullSecret::Dockercfg(it.0)),
        _ => None,
    };
    content.and_then(|it| it.logins(image)).ok_or_else(|| "it is not a Docker config".into())
}

/// No quota is spent on an image that the runtime has.
async fn describe(task: &Task<'_>, kind: PrefetchKind, access: PrefetchAccess) -> Result<Found, Failure> {
    let (wanted, context) = (&task.wanted, task.context);
    let mut request = PrefetchRequest { image: wanted.image.clone(), kind, access };
    if let Reference::Tag(_) = request.image.reference {
        if !wanted.pulls_always && context.runtime_has(&request.image).await {
            return Ok(None);
        }
        let reference = Reference::Digest(context.proxy.prefetch_resolve(&request).await?);
        request.image = ImageRef { reference, ..request.image };
    }
    if context.runtime_has(&request.image).await {
        return Ok(None);
    }
    let description = context.proxy.prefetch_describe(&request).await?;
    Ok(Some((request, description)))
}
