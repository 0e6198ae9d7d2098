//! An image on a warm list: pinned in the cache, pulled into the runtime if the agent may, and kept up to date.

use std::{convert::Infallible, pin::pin, time::Duration};

use nearpull_admin::{Error, Failure, FailureKind, ImageState, Owner, Progress, WarmRequest, Warmed};
use nearpull_cluster::api::{jitter, retry_delays};
use nearpull_node::cri::{self, Runtime};
use nearpull_oci::{Digest, ImageRef};
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use super::{
    context::Context,
    download::{Download, YIELD_AFTER},
    permits::Permit,
};

const TICK: Duration = Duration::from_secs(1);
/// CRI reports no progress, so a pull into the runtime is taken to be moving, but holds its permit only this long.
const YIELD_PULL_AFTER: Duration = Duration::from_secs(60);
/// One that has not moved for this long is started again.
const RESTART_AFTER: Duration = Duration::from_secs(5 * 60);
/// How often to look whether the kubelet has collected the image.
const RUNTIME_PERIOD: Duration = Duration::from_secs(15);
/// How long an image whose registry is down holds a node. It outlasts a blip, and the first moments of a new node's network.
const OUTAGE_GRACE: Duration = Duration::from_secs(10);
const LONGEST_TRANSIENT_PAUSE: Duration = Duration::from_secs(30);

pub struct Listed<'a> {
    context: &'a Context<'a>,
    image: ImageRef,
}

/// What one image's task remembers.
#[derive(Default)]
struct Memory {
    /// The most that was ever there, so that fetching the same bytes again is not progress.
    most_bytes: u64,
    /// What the tag meant when the runtime last pulled it.
    pulled: Option<Digest>,
    /// Since when the proxy has reported an outage, with no progress in between.
    outage: Option<Instant>,
}

impl<'a> Listed<'a> {
    pub fn new(context: &'a Context<'a>, image: ImageRef) -> Self {
        Self { context, image }
    }

    pub async fn keep(self) -> Infallible {
        let (mut memory, refresh) = (Memory::default(), self.context.settings.policy.warm_refresh);
        let mut transient = retry_delays(LONGEST_TRANSIENT_PAUSE);
        let mut permanent = retry_delays(refresh);
        loop {
            self.context.facts.until(|facts| facts.host.can_warm()).await;
            let instance = self.context.facts.read().host.proxy.clone();
            let outcome = self.attempt(&mut memory).await;
            let rest = async {
                match outcome {
                    Ok(()) => {
                        transient = retry_delays(LONGEST_TRANSIENT_PAUSE);
                        permanent = retry_delays(refresh);
                        memory.most_bytes = 0;
                        self.set_in_outage(false);
                        self.set(ImageState::Warm);
                        let _ = timeout(jitter(refresh), self.until_collected()).await;
                    }
                    Err(failure) => {
                        let backoff =
                            if failure.kind.is_permanent() { &mut permanent } else { &mut transient };
                        self.fail(failure);
                        let grace = memory.outage.map(|since| OUTAGE_GRACE.saturating_sub(since.elapsed()));
                        self.set_in_outage(grace == Some(Duration::ZERO));
                        // One try falls at the end of that time.
                        let longest = grace.filter(|left| !left.is_zero()).unwrap_or(Duration::MAX);
                        tokio::time::sleep(backoff.next().unwrap_or(refresh).min(longest)).await;
                    }
                }
            };
            // A new proxy may have a new cache, or new credentials.
            let replaced =
                self.context.facts.until(|facts| facts.host.proxy.is_some() && facts.host.proxy != instance);
            tokio::select! {
                biased;
                () = rest => {}
                () = replaced => {}
            }
        }
    }

    async fn attempt(&self, memory: &mut Memory) -> Result<(), Failure> {
        let mut permit = self.context.permits.for_listed().await;
        let download = Download::start();
        let (outage, bytes_before) = (memory.outage.take(), memory.most_bytes);
        let stalled = async {
            download.until_stalled_for(YIELD_AFTER).await;
            permit = None;
            download.until_stalled_for(RESTART_AFTER).await;
        };
        let warmed = tokio::select! {
            warmed = self.cache(&download, &mut memory.most_bytes) => warmed,
            () = stalled => {
                return Err(unavailable(format!("no progress for {}", humantime::format_duration(RESTART_AFTER))));
            }
        };
        if matches!(&warmed, Err(Error::Failed(failure)) if !failure.kind.is_permanent()) {
            memory.outage =
                Some(outage.filter(|_| memory.most_bytes == bytes_before).unwrap_or(download.last_moved()));
        }
        let warmed = warmed?;
        match self.runtime() {
            Some(runtime) => self.pull(runtime, warmed, &mut memory.pulled, permit).await,
            None => Ok(()),
        }
    }

    async fn cache(&self, download: &Download, most_bytes: &mut u64) -> Result<Warmed, Error> {
        let request = WarmRequest { image: self.image.clone(), platform: None, pin: Some(Owner::Agent) };
        let on_progress = |progress: Progress| {
            if progress.bytes > *most_bytes && progress.bytes < progress.total {
                *most_bytes = progress.bytes;
                self.set(ImageState::Warming);
                self.note_progress();
            }
        };
        download.follow(self.context.proxy.warm(&request).await?, on_progress).await
    }

    async fn pull(
        &self,
        runtime: &Runtime,
        warmed: Warmed,
        pulled: &mut Option<Digest>,
        permit: Option<Permit<'_>>,
    ) -> Result<(), Failure> {
        if !warmed.anonymous {
            let message = "it is cached but private, and any pod can run an image that is in the runtime; \
                           set share_private for its registry to allow that";
            return Err(Failure { kind: FailureKind::Denied, message: message.into() });
        }
        let failed = |error: cri::Error| unavailable(error.to_string());
        let digests = runtime.image_digests(&self.image).await.map_err(failed)?;
        // The runtime may know the image by another digest, as when the tag moved between the two pulls.
        if digests.is_some_and(|it| it.contains(&warmed.digest) || pulled.as_ref() == Some(&warmed.digest)) {
            return Ok(());
        }
        if self.context.facts.read().node.as_ref().is_some_and(|node| node.disk_pressure) {
            let message = "the node is under disk pressure, so it is not pulled into the runtime";
            return Err(Failure { kind: FailureKind::NoRoom, message: message.into() });
        }
        self.context.facts.edit(|facts| {
            let state = facts.images.get_mut(&self.image).filter(|state| **state == ImageState::Warm);
            state.map(|state| *state = ImageState::Warming).is_some()
        });
        wait_for_runtime(
            runtime.pull(&self.image, nearpull_admin::time_to_move(warmed.size)),
            permit,
            || self.note_progress(),
        )
        .await
        .map_err(failed)?;
        *pulled = Some(warmed.digest);
        Ok(())
    }

    /// Present if listed images are to be pulled into it.
    fn runtime(&self) -> Option<&Runtime> {
        self.context.runtime.cri.as_ref().filter(|_| self.context.settings.policy.runtime_socket.is_some())
    }

    /// Returns when the image has gone from the runtime.
    async fn until_collected(&self) {
        let Some(runtime) = self.runtime() else { return std::future::pending().await };
        loop {
            tokio::time::sleep(jitter(RUNTIME_PERIOD)).await;
            if matches!(runtime.image_digests(&self.image).await, Ok(None)) {
                info!(image = %self.image, "gone from the runtime");
                return self.set(ImageState::Warming);
            }
        }
    }

    fn fail(&self, failure: Failure) {
        // An outage does not take away what is already here.
        if !failure.kind.is_permanent() && *self.context.facts.read().state(&self.image) == ImageState::Warm {
            return info!(image = %self.image, "cannot check for a newer version: {failure}");
        }
        self.set(ImageState::Failing(failure));
    }

    fn set(&self, state: ImageState) {
        self.context.facts.edit(|facts| {
            // An image that has just left its list has no entry, and must not get one back.
            let Some(known) = facts.images.get_mut(&self.image).filter(|known| **known != state) else {
                return false;
            };
            match &state {
                ImageState::Warming => {}
                ImageState::Warm => {
                    info!(image = %self.image, "warm");
                    facts.progressed = Some(Instant::now());
                }
                ImageState::Failing(failure) => {
                    warn!(image = %self.image, "cannot warm it, and will try again: {failure}")
                }
            }
            *known = state;
            true
        });
    }

    fn set_in_outage(&self, is_in_outage: bool) {
        self.context.facts.edit(|facts| match is_in_outage {
            true => facts.in_outage.insert(self.image.clone()),
            false => facts.in_outage.remove(&self.image),
        });
    }

    fn note_progress(&self) {
        self.context.facts.edit(|facts| {
            facts.progressed = Some(Instant::now());
            false
        });
    }
}

async fn wait_for_runtime<T>(
    pull: impl Future<Output = T>,
    mut permit: Option<Permit<'_>>,
    note_progress: impl Fn(),
) -> T {
    let (mut pull, started) = (pin!(pull), Instant::now());
    loop {
        if let Ok(outcome) = timeout(TICK, &mut pull).await {
            return outcome;
        }
        permit.take_if(|_| started.elapsed() > YIELD_PULL_AFTER);
        note_progress();
    }
}

fn unavailable(message: String) -> Failure {
    Failure { kind: FailureKind::Unavailable, message }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::executor::permits::Permits;

    #[tokio::test(start_paused = true)]
    async fn a_pull_that_hangs_in_the_runtime_lets_the_next_image_start() {
        let (permits, started) = (Permits::default(), Instant::now());
        let mut taken = Vec::from_iter(std::iter::from_fn(|| permits.for_listed().now_or_never()?));
        let hanging = wait_for_runtime(std::future::pending::<Infallible>(), taken.pop(), || {});
        tokio::select! {
            never = hanging => match never {},
            next = timeout(2 * YIELD_PULL_AFTER, permits.for_listed()) => assert!(next.is_ok()),
        }
        assert!(started.elapsed() > YIELD_PULL_AFTER);
    }
}
