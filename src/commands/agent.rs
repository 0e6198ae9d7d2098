use std::{fs, path::PathBuf};

use anyhow::Context;
use nearpull_agent::{OwnNode, Settings};
use nearpull_cluster::ObjectName;
use tracing::info;

use super::{
    block_on,
    kubernetes::{ClusterArgs, stop_signal},
    pod,
};
use crate::{commands::config_args::ConfigArgs, logging};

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
    /// Delay the first heartbeat until the proxy has its peer certificate, or the guard behind this Service runs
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
            return nearpull_agent::check(file).map_err(anyhow::Error::msg);
        }
        let config = self.config.load()?;
        self.prepare_for.map(|user| pod::prepare(&config, user)).transpose()?;
        if let Some(file) = &self.prepared {
            fs::write(file, "").with_context(|| format!("cannot write {}", file.display()))?;
        }
        let _log = logging::start(config.log);
        let agent = nearpull_agent::Agent::new(Settings {
            cache_dir: config.cache_dir,
            runtime: config.runtime,
            heartbeat: self.heartbeat,
            guard_service: self.guard_service,
            policy: config.agent,
            prefetch: config.prefetch,
            unpack: config.unpack,
        });
        block_on(async {
            let stop = stop_signal()?;
            let node = match self.node_name {
                Some(name) => {
                    Some(OwnNode { cluster: self.cluster.connect().await?, name: name.to_string() })
                }
                None => {
                    info!("no node name is set, so the agent does not use the API server");
                    None
                }
            };
            Ok(agent.run(node, stop).await?)
        })
    }
}
