//! The agent's loop: watch the proxy's pulls for as long as this node can unpack them.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use nearpull_admin::{Client, UnpackReadiness};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::{
    lease::TAKEOVER_GRACE,
    pull::Pull,
    setup::{Unsupported, unsupported},
    unpacker::Unpacker,
};

/// The wait before the proxy is tried again. It may be about to lose its last agent.
const PROXY_RETRY: Duration = Duration::from_millis(200);
const PROXY_POLL: Duration = Duration::from_millis(25);
const CONTAINERD_RETRY: Duration = Duration::from_secs(1);
/// A self-test writes to containerd's database and makes it collect garbage, so a failing one is seldom repeated.
const SELF_TEST_RETRY: Duration = Duration::from_secs(30);
const SWEEP_EVERY: Duration = Duration::from_secs(10);
const INSPECTION_DEADLINE: Duration = Duration::from_secs(30);
/// How long a session's pulls may take to delete their leases. A later sweep deletes the rest.
const WIND_DOWN: Duration = TAKEOVER_GRACE.saturating_mul(2);

/// Unpacks the runtime's pulls until `stopping` is cancelled.
pub async fn run(unpacker: &Unpacker, proxy: Client, stopping: CancellationToken) {
    Watcher { unpacker, proxy, self_test: None, logged: None }.run(&stopping).await;
}

struct Watcher<'a> {
    unpacker: &'a Unpacker,
    proxy: Client,
    /// When it was last run, and its result.
    self_test: Option<(Instant, Result<(), Unsupported>)>,
    logged: Option<UnpackReadiness>,
}

impl Watcher<'_> {
    async fn run(&mut self, stopping: &CancellationToken) {
        while let Some(is_ready) = stopping.run_until_cancelled(self.report_readiness()).await {
            let ended = if is_ready { Some(self.session(stopping).await) } else { None };
            if let Some(Err(error)) = &ended {
                debug!(%error, "not watching the proxy's pulls");
            }
            let pause = async {
                match ended {
                    Some(Err(nearpull_admin::Error::Connect { .. })) => self.wait_for_proxy().await,
                    Some(_) => sleep(PROXY_RETRY).await,
                    None => sleep(CONTAINERD_RETRY).await,
                }
            };
            stopping.run_until_cancelled(pause).await;
        }
    }

    /// On a new node the first pull comes soon after the proxy has started.
    async fn wait_for_proxy(&self) {
        let answers = async {
            loop {
                sleep(PROXY_POLL).await;
                if self.proxy.hello().await.is_ok() {
                    return;
                }
            }
        };
        let _ = timeout(CONTAINERD_RETRY, answers).await;
    }

    async fn report_readiness(&mut self) -> bool {
        let late = |_| Err(unsupported("containerd does not answer", "read containerd's log"));
        let readiness = match timeout(INSPECTION_DEADLINE, self.inspect()).await.unwrap_or_else(late) {
            Ok(syncs) => UnpackReadiness::Ready { syncs },
            Err(Unsupported { problem, fix }) => UnpackReadiness::Unable { problem, fix },
        };
        if self.logged.replace(readiness.clone()).as_ref() != Some(&readiness) {
            match &readiness {
                UnpackReadiness::Ready { syncs } => info!(syncs, "ready to unpack containerd's pulls"),
                UnpackReadiness::Unable { problem, fix } => warn!("cannot unpack: {problem}: {fix}"),
            }
        }
        let is_ready = matches!(readiness, UnpackReadiness::Ready { .. });
        self.unpacker.is_ready.send_replace(Some(is_ready));
        // If the proxy is away, this is repeated before the next attempt to watch it.
        let _ = self.proxy.report_readiness(&readiness).await;
        is_ready
    }

    /// Returns whether layers will be synced.
    async fn inspect(&mut self) -> Result<bool, Unsupported> {
        let containerd = self.unpacker.connect().await?;
        let setup = self.unpacker.setup(&containerd).await?;
        let (_, result) = match self.self_test.take() {
            Some(last) if last.1.is_ok() || last.0.elapsed() < SELF_TEST_RETRY => self.self_test.insert(last),
            _ => self.self_test.insert((Instant::now(), self.unpacker.self_test(&containerd, &setup).await)),
        };
        result.clone().map(|()| setup.syncs)
    }

    /// Serves one proxy's pulls until that proxy, containerd or this agent goes away.
    async fn session(&self, stopping: &CancellationToken) -> Result<(), nearpull_admin::Error> {
        let session = CancellationToken::new();
        let Some(pulls) = stopping.run_until_cancelled(self.proxy.watch_pulls()).await else { return Ok(()) };
        let (mut pulls, mut running) = (pulls?, FuturesUnordered::new());
        // The proxy admits one agent at a time, so the leases that this one does not know are no longer in use.
        let mut sweeping = Box::pin(self.sweep_while_able());
        let mut grace_over = Box::pin(async {
            stopping.cancelled().await;
            sleep(self.unpacker.settings.shutdown_grace.saturating_sub(TAKEOVER_GRACE)).await;
        });
        let result = loop {
            tokio::select! {
            // A pull that is released halfway starts its layers from zero, so those under way are finished first.
            () = stopping.cancelled(), if running.is_empty() => break Ok(()),
            () = &mut grace_over => break Ok(()),
                            () = session.cancelled() => break Ok(()),
                            () = &mut sweeping => break Ok(()),
                            Some(()) = running.next() => {}
                            held = pulls.next() => match held {
                                Ok(held) if stopping.is_cancelled() => drop(self.proxy.release_hold(&held.id).await),
            Ok(held) => {
                                    let (unpacker, proxy, session) = (self.unpacker, &self.proxy, session.clone());
                                    running.push(Pull { unpacker, proxy, held, session }.run());
                                }
                                Err(error) => break Err(error),
                            },
                        }
        };
        session.cancel();
        drop(pulls);
        let _ = timeout(WIND_DOWN, running.count()).await;
        result
    }

    /// Returns once containerd is gone, or has come back with settings that rule unpacking out.
    async fn sweep_while_able(&self) {
        let sweep = async || {
            let containerd = self.unpacker.connect().await?;
            self.unpacker.leases.sweep(&containerd).await?;
            let syncs = self.unpacker.setup(&containerd).await?.syncs;
            let _ = self.proxy.report_readiness(&UnpackReadiness::Ready { syncs }).await;
            Ok::<_, Unsupported>(())
        };
        while sweep().await.is_ok() {
            sleep(SWEEP_EVERY).await;
        }
    }
}
