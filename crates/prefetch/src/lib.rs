//! Carries out the agent's [`Plan`]: has the daemon fetch pods' images, and unpacks them, before the kubelet asks.
//!
//! - No pull depends on this. Whatever is not prefetched, for any reason, is left to the pull.
//! - What may be read, with which credentials and on whose quota is the daemon's decision, not this crate's.
//! - The runtime gets only snapshots under a lease, never an image. The kubelet's own pull still makes the image.

mod attempt;
mod room;
mod runtime;
mod tasks;

use nearpull_admin::Client;
use nearpull_cluster::agent::Plan;
use nearpull_node::cri;
use nearpull_store::Amount;
use nearpull_unpack::Unpacker;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{room::Room, runtime::Runtime};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The compressed bytes that all guesses together may fetch.
    pub guess_budget: u64,
    /// Nothing is unpacked ahead of its pull, or kept so, while the snapshots' disk has less than this.
    pub min_free: Amount,
}

pub struct Prefetcher<'a> {
    settings: Settings,
    daemon: Client,
    plan: watch::Receiver<Plan>,
    runtime: Runtime<'a>,
    unpacker: Option<&'a Unpacker>,
    room: Room,
}

impl<'a> Prefetcher<'a> {
    /// Without `cri`, only the plan tells what the runtime has. Without `unpacker`, images stay in the cache.
    pub fn new(
        settings: Settings,
        daemon: Client,
        plan: watch::Receiver<Plan>,
        cri: Option<cri::Runtime>,
        unpacker: Option<&'a Unpacker>,
    ) -> Self {
        let runtime = Runtime { cri, unpacker, plan: plan.clone() };
        Self { settings, daemon, plan, runtime, unpacker, room: Room::new(settings.guess_budget) }
    }

    /// Follows the plan until `stopping` is cancelled.
    pub async fn run(&self, stopping: CancellationToken) {
        tasks::run(self, &stopping).await;
    }

    /// Waits for a plan of which `holds` is true.
    async fn until(&self, holds: impl FnMut(&Plan) -> bool) {
        if self.plan.clone().wait_for(holds).await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}
