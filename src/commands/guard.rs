use std::time::Duration;

use nearpull_cluster::{ObjectName, TaintKey, guard};

use super::{
    block_on,
    kubernetes::{ClusterArgs, PLAIN_LOG, stop_signal},
};
use crate::{config::flag, logging};

/// Lift the taints that no agent lifted, and keep the peers' certificate; one to a cluster
#[derive(clap::Args)]
pub struct Guard {
    #[command(flatten)]
    cluster: ClusterArgs,
    /// The key of the start-up taint
    #[arg(long, value_name = "KEY", default_value_t)]
    taint_key: TaintKey,
    /// Lift a taint after this long if the node's agent has not reported
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = flag::<Duration>)]
    agent_wait: Duration,
    /// The agents' taint_timeout. If the agent has reported, the guard waits this much longer
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = flag::<Duration>)]
    taint_timeout: Duration,
    /// Mark a node's condition Unknown once it has had no running agent pod for this long
    #[arg(long, value_name = "DURATION", value_parser = flag::<Duration>)]
    agent_lost_after: Option<Duration>,
    /// Make this Secret with a certificate for the peers if it is absent, and renew it
    #[arg(long, value_name = "NAME")]
    peer_secret: Option<ObjectName>,
}

impl Guard {
    pub fn run(self) -> anyhow::Result<()> {
        let Self { cluster, taint_key, agent_wait, taint_timeout, agent_lost_after, peer_secret } = self;
        let settings =
            guard::Settings { taint_key, agent_wait, taint_timeout, agent_lost_after, peer_secret };
        let _log = logging::start(PLAIN_LOG);
        block_on(async {
            let stop = stop_signal()?;
            tokio::select! {
                never = guard::run(cluster.connect().await?, settings) => match never {},
                () = stop => Ok(()),
            }
        })
    }
}
