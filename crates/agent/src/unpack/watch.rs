//! The agent's loop: watch the proxy's pulls for as long as this node can unpack them.

use std::time::Duration;

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use nearpull_admin::{Client, PullEvent, UnpackReadiness};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::{
    held::Held,
    shared::Shared,
    unsupported::{Unsupported, unsupported},
};

/// How long a back end may need after it has released a pull.
pub const TAKEOVER_GRACE: Duration = Duration::from_secs(3);

/// The wait before the proxy is tried again. It may be about to lose its last agent.
const PROXY_RETRY: Duration = Duration::from_millis(200);
const PROXY_POLL: Duration = Duration::from_millis(25);
const RUNTIME_RETRY: Duration = Duration::from_secs(1);
/// A self-test writes to the runtime's store, so a failing one is seldom repeated.
const SELF_TEST_RETRY: Duration = Duration::from_secs(30);
const SWEEP_EVERY: Duration = Duration::from_secs(10);
const INSPECTION_DEADLINE: Duration = Duration::from_secs(30);
/// How long a session's pulls may take to clean up. A later sweep does the rest.
const WIND_DOWN: Duration = TAKEOVER_GRACE.saturating_mul(2);

/// A back end, as this loop knows it.
pub trait Watched: Sync {
    fn name(&self) -> &'static str;

    fn shared(&self) -> &Shared;

    /// Whether the runtime's settings allow unpacking. Returns whether layers will be synced.
    fn inspect(&self) -> BoxFuture<'_, Result<bool, Unsupported>>;

    fn self_test(&self) -> BoxFuture<'_, Result<(), Unsupported>>;

    /// Removes what an earlier agent has left. The proxy admits one agent at a time, so that is no longer in use.
    fn sweep(&self) -> BoxFuture<'_, Result<(), Unsupported>>;

    fn unpack<'a>(&'a self, held: Held<'a>) -> BoxFuture<'a, ()>;
}

/// Unpacks the runtime's pulls until `stopping` is cancelled.
pub async fn run(runtime: &dyn Watched, proxy: Client, stopping: CancellationToken) {
    Watcher { runtime, proxy, self_test: None, logged: None }.run(&stopping).await;
}

struct Watcher<'a> {
    runtime: &'a dyn Watched,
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
                    None => sleep(RUNTIME_RETRY).await,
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
        let _ = timeout(RUNTIME_RETRY, answers).await;
    }

    async fn report_readiness(&mut self) -> bool {
        let name = self.runtime.name();
        let late =
            |_| Err(unsupported(format_args!("{name} does not answer"), format_args!("read {name}'s log")));
        let readiness = match timeout(INSPECTION_DEADLINE, self.inspect()).await.unwrap_or_else(late) {
            Ok(syncs) => UnpackReadiness::Ready { syncs },
            Err(Unsupported { problem, fix }) => UnpackReadiness::Unable { problem, fix },
        };
        if self.logged.replace(readiness.clone()).as_ref() != Some(&readiness) {
            match &readiness {
                UnpackReadiness::Ready { syncs } => info!(syncs, "ready to unpack {name}'s pulls"),
                UnpackReadiness::Unable { problem, fix } => warn!("cannot unpack: {problem}: {fix}"),
            }
        }
        let is_ready = matches!(readiness, UnpackReadiness::Ready { .. });
        self.runtime.shared().is_ready.send_replace(Some(is_ready));
        // If the proxy is away, this is repeated before the next attempt to watch it.
        let _ = self.proxy.report_readiness(&readiness).await;
        is_ready
    }

    /// Returns whether layers will be synced.
    async fn inspect(&mut self) -> Result<bool, Unsupported> {
        let syncs = self.runtime.inspect().await?;
        let (_, result) = match self.self_test.take() {
            Some(last) if last.1.is_ok() || last.0.elapsed() < SELF_TEST_RETRY => self.self_test.insert(last),
            _ => self.self_test.insert((Instant::now(), self.runtime.self_test().await)),
        };
        result.clone().map(|()| syncs)
    }

    /// Serves one proxy's pulls until that proxy, the runtime or this agent goes away.
    async fn session(&self, stopping: &CancellationToken) -> Result<(), nearpull_admin::Error> {
        let session = CancellationToken::new();
        let Some(pulls) = stopping.run_until_cancelled(self.proxy.watch_pulls()).await else { return Ok(()) };
        let (mut pulls, mut running) = (pulls?, FuturesUnordered::new());
        let (shared, mut uploads) = (self.runtime.shared(), FuturesUnordered::new());
        let mut offering = Box::pin(shared.offers.publish(&self.proxy));
        let mut sweeping = Box::pin(self.sweep_while_able());
        let mut grace_over = Box::pin(async {
            stopping.cancelled().await;
            sleep(shared.settings.shutdown_grace.saturating_sub(TAKEOVER_GRACE)).await;
        });
        let result = loop {
            tokio::select! {
            // A pull that is released halfway starts its layers from zero, so those under way are finished first.
            () = stopping.cancelled(), if running.is_empty() => break Ok(()),
            () = &mut grace_over => break Ok(()),
                            () = session.cancelled() => break Ok(()),
                            () = &mut sweeping => break Ok(()),
                            Some(()) = running.next() => {}
                            Some(()) = uploads.next() => {}
                never = &mut offering => match never {},
                event = pulls.next() => match event {
                    Ok(PullEvent::Held(pull)) if stopping.is_cancelled() => drop(self.proxy.release_hold(&pull.id).await),
                    Ok(PullEvent::Held(pull)) => running.push(self.runtime.unpack(Held::new(&self.proxy, pull, session.clone()))),
                    Ok(PullEvent::Archive(request)) => uploads.push(shared.offers.upload(shared.queue.extractor(), &self.proxy, request)),
                    Ok(PullEvent::Idle) => {}
                    Err(error) => break Err(error),
                            },
                        }
        };
        session.cancel();
        drop((pulls, uploads));
        let _ = timeout(WIND_DOWN, running.count()).await;
        result
    }

    /// Returns once the runtime is gone, or has come back with settings that rule unpacking out.
    async fn sweep_while_able(&self) {
        let sweep = async || {
            self.runtime.sweep().await?;
            let syncs = self.runtime.inspect().await?;
            let _ = self.proxy.report_readiness(&UnpackReadiness::Ready { syncs }).await;
            Ok::<_, Unsupported>(())
        };
        while sweep().await.is_ok() {
            sleep(SWEEP_EVERY).await;
        }
    }
}
