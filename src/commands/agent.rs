use std::{fs, path::PathBuf};

use anyhow::Context;
use futures_util::future::OptionFuture;
use nearpull_admin::Client;
use nearpull_cluster::{ObjectName, agent};
use nearpull_node::cri;
use nearpull_prefetch::Prefetcher;
use nearpull_unpack::Unpacker;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::{
    block_on,
    kubernetes::{ClusterArgs, stop_signal},
    pod,
};
use crate::{cli::ConfigArgs, logging};

/// Look after this node: the runtime's mirror config, unpacking and, in Kubernetes, prefetch, warm lists, the taint and the peers
#[derive(clap::Args)]
pub struct Agent {
    #[command(flatten)]
    config: ConfigArgs,
    /// This node's name in Kubernetes. Without it, the agent does not use the API server
    #[arg(long, env = "NEARPULL_NODE_NAME", value_name = "NAME")]
    node_name: Option<ObjectName>,
    #[command(flatten)]
    cluster: ClusterArgs,
    /// Touch this file for as long as the agent is at work
    #[arg(long, value_name = "FILE")]
    heartbeat: Option<PathBuf>,
    /// Only check the heartbeat of a running agent, as a startup or liveness probe
    #[arg(long, requires = "heartbeat")]
    check: bool,
    /// Delay the first heartbeat until the daemon has its peer certificate, or the guard behind this Service runs
    #[arg(long, value_name = "NAME", requires = "heartbeat")]
    guard_service: Option<ObjectName>,
    /// First give this user and group the cache directory, and a copy of the hosts directory
    #[arg(long, value_name = "ID")]
    prepare_for: Option<u32>,
    /// Make this file when that is done, for `serve --wait-for`
    #[arg(long, value_name = "FILE", requires = "prepare_for")]
    prepared: Option<PathBuf>,
}

impl Agent {
    pub fn run(self) -> anyhow::Result<()> {
        if let Some(file) = self.heartbeat.as_deref().filter(|_| self.check) {
            return agent::check(file).map_err(anyhow::Error::msg);
        }
        let config = self.config.load()?;
        self.prepare_for.map(|user| pod::prepare(&config, user)).transpose()?;
        if let Some(file) = &self.prepared {
            fs::write(file, "").with_context(|| format!("cannot write {}", file.display()))?;
        }
        let _log = logging::start(config.log);
        let stopped = CancellationToken::new();
        let daemon = Client::new(&config.cache_dir);
        let cri_socket =
            config.agent.runtime_socket.clone().or(config.unpack.as_ref().map(|it| it.socket.clone()));
        let cri = cri_socket.clone().map(cri::Runtime::new);
        let unpacker = config.unpack.map(|unpack| Unpacker::new(unpack, config.runtime.clone()));
        let (plan, plans) = watch::channel(agent::Plan::default());
        let prefetcher = (config.prefetch.as_ref())
            .map(|it| Prefetcher::new(it.limits, daemon.clone(), plans, cri, unpacker.as_ref()));
        let prefetching = prefetcher.as_ref().map(|it| it.run(stopped.clone()));
        let unpacking = unpacker.as_ref().map(|it| nearpull_unpack::run(it, daemon, stopped.clone()));
        let settings = agent::Settings {
            cache_dir: config.cache_dir,
            runtime: config.runtime,
            cri_socket,
            heartbeat: self.heartbeat,
            guard_service: self.guard_service,
            policy: config.agent,
            prefetch: (config.prefetch).map(|it| agent::Planning {
                guess_for: it.guess_for,
                startup_taints: it.startup_taints,
                plan,
            }),
        };
        block_on(async {
            let stop = stop_signal()?;
            let node = match self.node_name {
                Some(name) => {
                    Some(agent::OwnNode { cluster: self.cluster.connect().await?, name: name.to_string() })
                }
                None => {
                    info!("no node name is set, so the agent does not use the API server");
                    None
                }
            };
            let agent = async {
                let _stop_unpacking = stopped.drop_guard();
                agent::run(settings, node, stop).await
            };
            Ok(tokio::join!(agent, OptionFuture::from(unpacking), OptionFuture::from(prefetching)).0?)
        })
    }
}
