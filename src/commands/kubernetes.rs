//! What the commands that talk to Kubernetes share.

use std::{io, path::PathBuf};

use nearpull_cluster::{Cluster, Error, ObjectName, Target};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;

use crate::logging;

/// For the commands that read no configuration.
pub const PLAIN_LOG: logging::Settings =
    logging::Settings { level: Level::INFO, format: logging::Format::Text };

#[derive(clap::Args)]
pub struct ClusterArgs {
    /// Use this kubeconfig [default: kubectl's, else the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Use this context of the kubeconfig [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The namespace that nearpull is installed in
    #[arg(long, short, env = "NEARPULL_NAMESPACE", value_name = "NAME", default_value = "nearpull")]
    namespace: ObjectName,
}

impl ClusterArgs {
    pub async fn connect(&self) -> Result<Cluster, Error> {
        Cluster::connect_to(self.target(), self.namespace.clone()).await
    }

    /// For a person who is waiting, and would rather hear of a failure than have it retried.
    pub async fn connect_interactively(&self) -> Result<Cluster, Error> {
        Cluster::connect_to(Target { retries: false, ..self.target() }, self.namespace.clone()).await
    }

    fn target(&self) -> Target<'_> {
        Target { kubeconfig: self.kubeconfig.as_deref(), context: self.context.as_deref(), retries: true }
    }
}

/// Resolves at SIGTERM or SIGINT, which a container's first process would otherwise ignore.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
