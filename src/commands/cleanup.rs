use std::time::Duration;

use nearpull_cluster::{ObjectName, cleanup};
use tracing::warn;

use super::{block_on, kubernetes::ClusterArgs};
use crate::{commands::config_args::ConfigArgs, config::flag, logging};

/// Take nearpull's taints and conditions off every node, and wait for the nodes to be cleaned
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Cleanup {
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
    /// The DaemonSet whose pods are ready once they have cleaned their node
    #[arg(long, value_name = "NAME")]
    daemonset: ObjectName,
    /// Delete this Secret, if the guard made it
    #[arg(long, value_name = "NAME")]
    secret: Option<ObjectName>,
    /// After this long, say what is left and succeed all the same, so that an uninstall never hangs
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = flag::<Duration>)]
    timeout: Duration,
}

impl Cleanup {
    pub fn run(self) -> anyhow::Result<()> {
        let config = self.config.load()?;
        let _log = logging::start(config.log);
        let settings = cleanup::Settings {
            taint_key: config.agent.taint_key,
            peer_secret: self.secret,
            daemon_set: self.daemonset,
            timeout: self.timeout,
        };
        for undone in block_on(async { Ok(cleanup::run(&self.cluster.connect().await?, &settings).await) })? {
            warn!("left undone: {undone}");
        }
        Ok(())
    }
}
