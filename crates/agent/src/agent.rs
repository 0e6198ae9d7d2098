//! The agent's loops, wired together.

use std::{convert::Infallible, time::Duration};

use futures_util::future::OptionFuture;
use nearpull_admin::Client;
use nearpull_cluster::taint;
use nearpull_node::cri;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::{
    arrivals,
    containerd::Unpacker,
    crio::Crio,
    executor::Executor,
    facts::{Facts, SharedFacts},
    first_install,
    heartbeat::Heartbeat,
    host::{self, HostsDirectoryReplaced},
    node_writer, pins,
    plan::{self, Plan},
    pods::BoundPods,
    pulls,
    runtime::{Backend, Runtime},
    settings::{OwnNode, Settings},
    watches,
};

/// How long a stopping agent tries to lift its own taint. The guard covers a failure.
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(5);

pub struct Agent {
    settings: Settings,
    proxy: Client,
    runtime: Runtime,
    facts: SharedFacts,
    plan: watch::Sender<Plan>,
}

impl Agent {
    pub fn new(settings: Settings) -> Self {
        let (unpack, policy) = (settings.unpack.clone(), &settings.policy);
        let socket = policy.runtime_socket.clone().or(unpack.as_ref().map(|it| it.socket.clone()));
        let backend = unpack.map(|it| -> Box<dyn Backend> {
            match it.is_for_crio() {
                true => Box::new(Crio::new(it, settings.runtime.clone())),
                false => Box::new(Unpacker::new(it, settings.runtime.clone(), settings.cache_dir.clone())),
            }
        });
        Self {
            proxy: Client::new(&settings.cache_dir),
            runtime: Runtime { cri: socket.map(cri::Runtime::new), backend },
            facts: SharedFacts::new(Facts::default()),
            plan: watch::Sender::default(),
            settings,
        }
    }

    pub fn plan(&self) -> watch::Receiver<Plan> {
        self.plan.subscribe()
    }

    /// Runs until `stop`. With no `node` it only keeps the mirror config in place, and unpacks pulls.
    pub async fn run(
        &self,
        node: Option<OwnNode>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), HostsDirectoryReplaced> {
        let Self { settings, proxy, runtime, facts, .. } = self;
        let stopping = CancellationToken::new();
        let reconcile = async {
            let _stop_the_others = stopping.clone().drop_guard();
            self.reconcile(node.as_ref(), stop).await?;
            self.lift_own_taint(node.as_ref()).await;
            Ok(())
        };
        let executor =
            Executor::new(settings, proxy, runtime, node.as_ref().map(|it| &it.cluster), facts, self.plan());
        // A pull may be waiting for layers that a prefetch is at work on, so those stop last.
        let pulls_ended = CancellationToken::new();
        let unpack = async {
            let pulls = runtime.backend.as_ref().map(|it| it.unpack_pulls(proxy.clone(), stopping.clone()));
            tokio::join!(OptionFuture::from(pulls), stopping.cancelled());
            pulls_ended.cancel();
        };
        tokio::join!(reconcile, executor.run(&pulls_ended), unpack).0
    }

    /// The loops that have nothing to clean up.
    async fn reconcile(
        &self,
        node: Option<&OwnNode>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), HostsDirectoryReplaced> {
        let Self { settings, proxy, facts, .. } = self;
        let (pods, cri) = (BoundPods::default(), self.runtime.cri.as_ref());
        let heartbeat = Heartbeat::new(settings.heartbeat.clone());
        let in_cluster = async {
            let Some(node) = node else { return std::future::pending::<Infallible>().await };
            tokio::select! {
                never = watches::run(node, &settings.policy, facts) => never,
                never = pins::run(proxy, facts, heartbeat.for_loop()) => never,
                never = plan::run(node, settings, facts, &pods, &self.plan) => never,
                never = node_writer::run(node, &settings.policy, facts, heartbeat.for_loop()) => never,
            }
        };
        let beating = async {
            if let Some((node, guard)) = node.zip(settings.guard_service.as_ref()) {
                heartbeat.hold(first_install::WAITING).await;
                first_install::until_certificate_exists(proxy, &node.cluster, guard).await;
            }
            heartbeat.run().await
        };
        tokio::select! {
            replaced = host::run(proxy, settings, node.is_some(), facts, heartbeat.for_loop()) => Err(replaced),
            never = in_cluster => match never {},
            never = pulls::run(proxy, cri, &pods) => match never {},
            never = arrivals::run(proxy, cri, node.is_some(), facts, &pods) => match never {},
            never = beating => match never {},
            () = stop => Ok(()),
        }
    }

    async fn lift_own_taint(&self, node: Option<&OwnNode>) {
        if let Some(node) =
            node.filter(|_| self.settings.policy.taint_while_warming && self.facts.read().is_active)
        {
            let lift = taint::lift(&node.cluster, &node.name, taint::is_warming);
            if let Ok(Err(error)) = tokio::time::timeout(SHUTDOWN_DEADLINE, lift).await {
                warn!("{error}");
            }
        }
    }
}
