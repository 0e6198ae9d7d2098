//! Keeping one image warm. Each has a task of its own, so that no image can hold up another.

use std::{convert::Infallible, pin::pin, time::Duration};

use nearpull_admin::{Client, Error, Failure, FailureKind, ImageState, Owner, Progress, WarmRequest, Warmed};
use nearpull_node::cri::{self, Runtime};
use nearpull_oci::{Digest, ImageRef};
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout},
};
use tracing::{info, warn};

use super::facts::SharedFacts;
use crate::backoff::{Backoff, spread};

const TICK: Duration = Duration::from_secs(1);
/// An image that has not moved for this long goes on trying, but gives its slot to the next.
const YIELD_AFTER: Duration = Duration::from_secs(3);
/// CRI reports no progress, so a pull into the runtime is taken to be moving, but holds its slot only this long.
const YIELD_UNPACKING_AFTER: Duration = Duration::from_secs(60);
/// One that has not moved for this long is started again.
const RESTART_AFTER: Duration = Duration::from_secs(5 * 60);
/// How often to look whether the kubelet has collected the image.
const RUNTIME_PERIOD: Duration = Duration::from_secs(15);
/// How long an image whose registry is down holds a node. It outlasts a blip, and the first moments of a new node's network.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_TRANSIENT_PAUSE: Duration = Duration::from_secs(30);

pub struct Warmer {
    pub daemon: Client,
    pub runtime: Option<Runtime>,
    pub refresh: Duration,
    pub shared: SharedFacts,
    pub slots: Semaphore,
}

/// What one image's task remembers.
#[derive(Default)]
struct Memory {
    /// The most that was ever there, so that fetching the same bytes again is not progress.
    most_bytes: u64,
    /// What the tag meant when the runtime last pulled it.
    pulled: Option<Digest>,
    /// Since when the daemon has reported an outage, with no progress in between.
    outage: Option<Instant>,
}

impl Warmer {
    pub async fn keep(self: std::sync::Arc<Self>, image: ImageRef) -> Infallible {
        let mut memory = Memory::default();
        let mut transient = Backoff::up_to(LONGEST_TRANSIENT_PAUSE);
        let mut permanent = Backoff::up_to(self.refresh);
        loop {
            self.shared.until(|facts| facts.host.can_warm()).await;
            let instance = self.shared.read().host.daemon.clone();
            let outcome = self.attempt(&image, &mut memory).await;
            let rest = async {
                match outcome {
                    Ok(()) => {
                        transient.reset();
                        permanent.reset();
                        memory.most_bytes = 0;
                        self.set_in_outage(&image, false);
                        self.set(&image, ImageState::Warm);
                        let _ = timeout(spread(self.refresh), self.until_collected(&image)).await;
                    }
                    Err(failure) => {
                        let backoff =
                            if failure.kind.is_permanent() { &mut permanent } else { &mut transient };
                        self.fail(&image, failure);
                        let patience =
                            memory.outage.map(|since| OUTAGE_PATIENCE.saturating_sub(since.elapsed()));
                        self.set_in_outage(&image, patience == Some(Duration::ZERO));
                        // One try falls at the end of that time.
                        let longest = patience.filter(|left| !left.is_zero()).unwrap_or(Duration::MAX);
                        tokio::time::sleep(backoff.pause().min(longest)).await;
                    }
                }
            };
            // A new daemon may have a new cache, or new credentials.
            let replaced =
                self.shared.until(|facts| facts.host.daemon.is_some() && facts.host.daemon != instance);
            tokio::select! {
                biased;
                () = rest => {}
                () = replaced => {}
            }
        }
    }

    async fn attempt(&self, image: &ImageRef, memory: &mut Memory) -> Result<(), Failure> {
        let mut slot = self.slots.acquire().await.ok();
        let moved = Mutex::new(Instant::now());
        let (outage, bytes_before) = (memory.outage.take(), memory.most_bytes);
        let warmed = {
            let mut caching = pin!(self.cache(image, &mut memory.most_bytes, &moved));
            loop {
                if let Ok(outcome) = timeout(TICK, &mut caching).await {
                    break outcome;
                }
                let still = moved.lock().elapsed();
                if still > RESTART_AFTER {
                    let limit = humantime::format_duration(RESTART_AFTER);
                    return Err(unavailable(format!("no progress for {limit}")));
                }
                slot.take_if(|_| still > YIELD_AFTER);
            }
        };
        if matches!(&warmed, Err(Error::Failed(failure)) if !failure.kind.is_permanent()) {
            memory.outage =
                Some(outage.filter(|_| memory.most_bytes == bytes_before).unwrap_or(*moved.lock()));
        }
        let warmed = warmed?;
        match &self.runtime {
            Some(runtime) => self.unpack(runtime, image, warmed, &mut memory.pulled, slot).await,
            None => Ok(()),
        }
    }

    async fn cache(
        &self,
        image: &ImageRef,
        most_bytes: &mut u64,
        moved: &Mutex<Instant>,
    ) -> Result<Warmed, Error> {
        let request = WarmRequest { image: image.clone(), platform: None, pin: Some(Owner::Agent) };
        let mut bytes = 0;
        let on_progress = |progress: Progress| {
            if std::mem::replace(&mut bytes, progress.bytes) < progress.bytes {
                *moved.lock() = Instant::now();
            }
            if progress.bytes > *most_bytes && progress.bytes < progress.total {
                *most_bytes = progress.bytes;
                self.set(image, ImageState::Warming);
                self.note_progress();
            }
        };
        self.daemon.warm(&request).await?.finish(on_progress).await
    }

    async fn unpack(
        &self,
        runtime: &Runtime,
        image: &ImageRef,
        warmed: Warmed,
        pulled: &mut Option<Digest>,
        slot: Option<SemaphorePermit<'_>>,
    ) -> Result<(), Failure> {
        if !warmed.anonymous {
            let message = "it is cached but private, and any pod can run an image that is in the runtime; \
                           set share_private for its registry to allow that";
            return Err(Failure { kind: FailureKind::Denied, message: message.into() });
        }
        let failed = |error: cri::Error| unavailable(error.to_string());
        let digests = runtime.image_digests(image).await.map_err(failed)?;
        // The runtime may know the image by another digest, as when the tag moved between the two pulls.
        if digests.is_some_and(|it| it.contains(&warmed.digest) || pulled.as_ref() == Some(&warmed.digest)) {
            return Ok(());
        }
        if self.shared.read().node.as_ref().is_some_and(|node| node.disk_pressure) {
            let message = "the node is under disk pressure, so it is not pulled into the runtime";
            return Err(Failure { kind: FailureKind::NoRoom, message: message.into() });
        }
        self.shared.edit(|facts| {
            let state = facts.images.get_mut(image).filter(|state| **state == ImageState::Warm);
            state.map(|state| *state = ImageState::Warming).is_some()
        });
        wait_for_runtime(runtime.pull(image), slot, || self.note_progress()).await.map_err(failed)?;
        *pulled = Some(warmed.digest);
        Ok(())
    }

    /// Returns when the image has gone from the runtime.
    async fn until_collected(&self, image: &ImageRef) {
        let Some(runtime) = &self.runtime else { return std::future::pending().await };
        loop {
            tokio::time::sleep(spread(RUNTIME_PERIOD)).await;
            if matches!(runtime.image_digests(image).await, Ok(None)) {
                info!(%image, "gone from the runtime");
                return self.set(image, ImageState::Warming);
            }
        }
    }

    fn fail(&self, image: &ImageRef, failure: Failure) {
        // An outage does not take away what is already here.
        if !failure.kind.is_permanent() && *self.shared.read().state(image) == ImageState::Warm {
            return info!(%image, "cannot check for a newer version: {failure}");
        }
        self.set(image, ImageState::Failing(failure));
    }

    fn set(&self, image: &ImageRef, state: ImageState) {
        self.shared.edit(|facts| {
            // An image that has just left its list has no entry, and must not get one back.
            let Some(known) = facts.images.get_mut(image).filter(|known| **known != state) else {
                return false;
            };
            match &state {
                ImageState::Warming => {}
                ImageState::Warm => {
                    info!(%image, "warm");
                    facts.progressed = Some(Instant::now());
                }
                ImageState::Failing(failure) => {
                    warn!(%image, "cannot warm it, and will try again: {failure}")
                }
            }
            *known = state;
            true
        });
    }

    fn set_in_outage(&self, image: &ImageRef, is_in_outage: bool) {
        self.shared.edit(|facts| match is_in_outage {
            true => facts.in_outage.insert(image.clone()),
            false => facts.in_outage.remove(image),
        });
    }

    fn note_progress(&self) {
        self.shared.edit(|facts| {
            facts.progressed = Some(Instant::now());
            false
        });
    }
}

async fn wait_for_runtime<T>(
    pull: impl Future<Output = T>,
    mut slot: Option<SemaphorePermit<'_>>,
    note_progress: impl Fn(),
) -> T {
    let (mut pull, started) = (pin!(pull), Instant::now());
    loop {
        if let Ok(outcome) = timeout(TICK, &mut pull).await {
            return outcome;
        }
        slot.take_if(|_| started.elapsed() > YIELD_UNPACKING_AFTER);
        note_progress();
    }
}

fn unavailable(message: String) -> Failure {
    Failure { kind: FailureKind::Unavailable, message }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_pull_that_hangs_in_the_runtime_lets_the_next_image_start() {
        let (slots, started) = (Semaphore::new(1), Instant::now());
        let hanging = wait_for_runtime(std::future::pending::<Infallible>(), slots.try_acquire().ok(), || {});
        tokio::select! {
            never = hanging => match never {},
            next = timeout(2 * YIELD_UNPACKING_AFTER, slots.acquire()) => assert!(next.is_ok()),
        }
        assert!(started.elapsed() > YIELD_UNPACKING_AFTER);
    }
}
