//! The connection to the API server.

use std::{path::Path, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use k8s_openapi::{NamespaceResourceScope, api::core::v1::Node};
use kube::{
    Api, Client, Config, Resource,
    config::{KubeConfigOptions, Kubeconfig},
};

use crate::name::ObjectName;

const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot set up a Kubernetes client: {0}")]
    Config(String),
    #[error("cannot {action}: {message}")]
    Refused { action: &'static str, code: u16, message: String },
    #[error("cannot {action}: {cause}")]
    Failed { action: &'static str, cause: String },
}

impl Error {
    pub fn new(action: &'static str, error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused { action, code: status.code, message: status.message },
            other => Self::Failed { action, cause: root_cause(&other) },
        }
    }

    /// Whether RBAC, an admission policy or a webhook said no, so that trying again soon will not help.
    pub fn is_denial(&self) -> bool {
        matches!(self, Self::Refused { code: 400 | 403 | 405 | 422, .. })
    }

    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Refused { code: 409, .. })
    }
}

/// Which API server to use, and how.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub kubeconfig: Option<&'a Path>,
    /// In place of the kubeconfig's current one.
    pub context: Option<&'a str>,
    /// Whether a request that gets 429, 503 or 504 is repeated until its deadline.
    pub retries: bool,
}

#[derive(Clone)]
pub struct Cluster {
    client: Client,
    namespace: ObjectName,
}

impl Cluster {
    /// Reads `kubeconfig`, else the one that `kubectl` would, else the pod's service account. Sends nothing yet.
    ///
    /// `namespace` is nearpull's own.
    pub async fn connect(kubeconfig: Option<&Path>, namespace: ObjectName) -> Result<Self, Error> {
        Self::connect_to(Target { kubeconfig, context: None, retries: true }, namespace).await
    }

    pub async fn connect_to(target: Target<'_>, namespace: ObjectName) -> Result<Self, Error> {
        let mut config = load(target).await.map_err(|error| Error::Config(error.to_string()))?;
        config.connect_timeout = Some(DEADLINE);
        config.default_retry = target.retries;
        let client = Client::try_from(config).map_err(|error| Error::Config(error.to_string()))?;
        Ok(Self { client, namespace })
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub fn nodes(&self) -> Api<Node> {
        self.everywhere()
    }

    pub fn everywhere<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub fn within<K>(&self, namespace: &str) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), namespace)
    }

    pub fn in_own_namespace<K>(&self) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        self.within(&self.namespace)
    }
}

async fn load(target: Target<'_>) -> Result<Config, Box<dyn std::error::Error + Send + Sync>> {
    let (mut config, file) = match (target.kubeconfig, target.context) {
        (None, None) => (Config::infer().await?, Kubeconfig::read().ok()),
        (path, context) => {
            let mut file = path.map_or_else(Kubeconfig::read, Kubeconfig::read_from)?;
            file.current_context = context.map(Into::into).or(file.current_context);
            (Config::from_custom_kubeconfig(file.clone(), &KubeConfigOptions::default()).await?, Some(file))
        }
    };
    // The library would also take HTTPS_PROXY, which on a node is there for registries.
    config.proxy_url = file.as_ref().and_then(proxy_url).map(str::parse).transpose()?;
    Ok(config)
}

/// The `proxy-url` of the current context's cluster.
fn proxy_url(file: &Kubeconfig) -> Option<&str> {
    let context = file.contexts.iter().find(|it| Some(&it.name) == file.current_context.as_ref())?;
    let name = &context.context.as_ref()?.cluster;
    let cluster = file.clusters.iter().find(|it| it.name == *name)?.cluster.as_ref()?;
    cluster.proxy_url.as_deref().filter(|url| !url.is_empty())
}

/// Makes one request, with a deadline. `action` completes "cannot ...".
pub async fn call<T>(
    action: &'static str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Error> {
    let silent = |_| Error::Failed { action, cause: format!("no answer in {} s", DEADLINE.as_secs()) };
    tokio::time::timeout(DEADLINE, request).await.map_err(silent)?.map_err(|error| Error::new(action, error))
}

/// The outer layers of a transport error name only the libraries that it passed through.
fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// The pauses between tries, without end. The jitter can double each.
pub fn retry_delays(longest: Duration) -> ExponentialBackoff {
    let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(250).min(longest / 2));
    delays.with_max_delay(longest / 2).with_jitter().without_max_times().build()
}

/// Shortens a period by up to a quarter, so that nodes which joined together do not stay in step.
pub fn jitter(period: Duration) -> Duration {
    period - period.mul_f64(fastrand::f64() / 4.0)
}
