use std::{net::SocketAddr, time::Duration};

use futures_util::future::OptionFuture;
use nearpull_cluster::{ObjectName, TaintKey, guard, view};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{
    block_on,
    kubernetes::{ClusterArgs, PLAIN_LOG, stop_signal},
};
use crate::{config::flag, logging};

/// Lift the taints that no agent lifted, keep the peers' certificate, and answer the --cluster commands; one to a cluster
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
    /// Watch workloads, and write their rollouts into the ConfigMap nearpull-rollouts, which must exist
    #[arg(long)]
    rollouts: bool,
    /// The port on which the nodes answer their peers, and so the guard's questions
    #[arg(long, value_name = "PORT", default_value_t = 7440)]
    peer_port: u16,
    /// Answer the --cluster commands at this address
    #[arg(long, value_name = "ADDR", value_parser = flag::<SocketAddr>, requires = "view_account")]
    view_listen: Option<SocketAddr>,
    /// Answer only callers who have a token of this service account
    #[arg(long, value_name = "NAME", requires = "view_listen")]
    view_account: Option<ObjectName>,
    /// Keep the totals of nodes that have left in this ConfigMap, which must exist
    #[arg(long, value_name = "NAME", requires = "view_listen")]
    view_totals: Option<ObjectName>,
}

impl Guard {
    pub fn run(self) -> anyhow::Result<()> {
        let view = self.view_listen.zip(self.view_account).map(|(listen, account)| view::Settings {
            listen,
            account,
            peer_secret: self.peer_secret.clone(),
            peer_port: self.peer_port,
            totals: self.view_totals,
        });
        let Self {
            cluster,
            taint_key,
            agent_wait,
            taint_timeout,
            agent_lost_after,
            peer_secret,
            rollouts,
            ..
        } = self;
        let settings =
            guard::Settings { taint_key, agent_wait, taint_timeout, agent_lost_after, peer_secret, rollouts };
        let _log = logging::start(PLAIN_LOG);
        // Each node that is slow to answer holds a socket.
        let descriptors = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors });
        block_on(async {
            let (stop, cluster) = (stop_signal()?, cluster.connect().await?);
            let view = OptionFuture::from(view.map(|view| view::serve(cluster.clone(), view)));
            tokio::select! {
                never = guard::run(cluster, settings) => match never {},
                Some(never) = view => match never {},
                () = stop => Ok(()),
            }
        })
    }
}
