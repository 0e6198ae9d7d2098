use std::path::PathBuf;

use nearpull_cluster::{ObjectName, agent};
use tracing::info;

use super::{
    block_on,
    kubernetes::{ClusterArgs, stop_signal},
};
use crate::{cli::ConfigArgs, logging};

/// Look after this node: the runtime's mirror config and, in Kubernetes, warm lists, the taint and the peers
#[derive(clap::Args)]
pub struct Agent {
    #[command(flatten)]
    config: ConfigArgs,
    /// This node's name in Kubernetes. Without it, the agent only keeps the mirror config in place
    #[arg(long, env = "NEARPULL_NODE_NAME", value_name = "NAME")]
    node_name: Option<ObjectName>,
    #[command(flatten)]
    cluster: ClusterArgs,
    /// Touch this file for as long as the agent is at work
    #[arg(long, value_name = "FILE")]
    heartbeat: Option<PathBuf>,
    /// Only check the heartbeat of a running agent, as a liveness probe
    #[arg(long, requires = "heartbeat")]
    check: bool,
}

impl Agent {
    pub fn run(self) -> anyhow::Result<()> {
        if let Some(file) = self.heartbeat.as_deref().filter(|_| self.check) {
            return agent::check(file).map_err(anyhow::Error::msg);
        }
        let config = self.config.load()?;
        let _log = logging::start(config.log);
        let settings = agent::Settings {
            cache_dir: config.cache_dir,
            runtime: config.runtime,
            heartbeat: self.heartbeat,
            policy: config.agent,
        };
        block_on(async {
            let stop = stop_signal()?;
            let node = match self.node_name {
                Some(name) => {
                    Some(agent::OwnNode { cluster: self.cluster.connect().await?, name: name.to_string() })
                }
                None => {
                    info!("no node name is set, so the agent only keeps the mirror config in place");
                    None
                }
            };
            Ok(agent::run(settings, node, stop).await?)
        })
    }
}
