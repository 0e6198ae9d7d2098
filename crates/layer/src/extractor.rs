//! Shares a fixed amount of threads and memory among all the layers that are being extracted.

use std::{num::NonZero, path::PathBuf, sync::Arc, thread, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{MIB, Reason, declined::Result, decompress::USUAL_WINDOW, pipeline::STAGES};

/// A child takes up to 13 MiB, or 4 MiB if it has one thread, as the sixth always does. With the windows, that
/// makes 117 MiB.
const MAX_LAYERS: usize = 6;

/// The memory that zstd's windows share. Layers wait for it only if some have unusually large ones.
const WINDOWS: u64 = MAX_LAYERS as u64 * USUAL_WINDOW;

/// More threads than this would have nothing to do.
pub const MAX_THREADS: usize = (MAX_LAYERS - 1) * STAGES + 1;

/// A layer under this size takes a fraction of a second on one thread.
const SMALL_LAYER: u64 = 4 * MIB;

#[derive(Debug, Clone)]
pub struct Settings {
    /// A program that calls [`run_child`](crate::run_child) when its argument is `extract`.
    pub program: PathBuf,
    /// How many threads may work on all layers together, from 1 to [`MAX_THREADS`]. A layer uses up to four.
    pub threads: usize,
    /// How long a layer may go without progress.
    pub stall_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        // Two layers a core keep it busy while some wait for the network. One more thread is for small layers.
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = (2 * cores * STAGES + 1).min(MAX_THREADS);
        Self { program: "/proc/self/exe".into(), threads, stall_timeout: Duration::from_secs(30) }
    }
}

impl Settings {
    /// How many large layers can run at once with all the threads that they can use.
    pub fn large_layers(&self) -> usize {
        self.threads.min(MAX_THREADS) / STAGES
    }
}

pub type Permits = Vec<OwnedSemaphorePermit>;

#[derive(Clone)]
pub struct Extractor(Arc<Budget>);

struct Budget {
    settings: Settings,
    layers: Arc<Semaphore>,
    threads: Arc<Semaphore>,
    /// A process with one thread that only small layers may use, so that they never wait for large ones.
    small_layers: Arc<Semaphore>,
    /// In MiB.
    windows: Arc<Semaphore>,
}

impl Extractor {
    pub fn new(settings: Settings) -> Self {
        let semaphore = |permits| Arc::new(Semaphore::new(permits));
        let threads = settings.threads.clamp(1, MAX_THREADS);
        let for_small_layers = usize::from(threads > STAGES);
        Self(Arc::new(Budget {
            settings,
            layers: semaphore(MAX_LAYERS - for_small_layers),
            threads: semaphore(threads - for_small_layers),
            small_layers: semaphore(for_small_layers),
            windows: semaphore((WINDOWS / MIB) as usize),
        }))
    }

    /// Waits for room to extract a layer of `size` compressed bytes. Callers are served in order.
    pub async fn permit(&self, size: u64) -> ExtractorPermit {
        if size >= SMALL_LAYER {
            return self.shared_permit(STAGES).await;
        }
        tokio::select! {
            biased;
            slot = self.shared_permit(1) => slot,
            Ok(permit) = self.0.small_layers.clone().acquire_owned() => {
                ExtractorPermit { extractor: self.clone(), threads: 1, permits: vec![permit], extras: Extras::default() }
            }
        }
    }

    /// Waits for one thread, and takes as many more as are wanted and free.
    async fn shared_permit(&self, wanted: usize) -> ExtractorPermit {
        // The semaphores are never closed, so acquiring cannot fail.
        let layer = self.0.layers.clone().acquire_owned().await;
        let mut permits = Permits::from_iter(self.0.threads.clone().acquire_owned().await);
        permits.extend((1..wanted).map_while(|_| self.0.threads.clone().try_acquire_owned().ok()));
        let threads = permits.len();
        permits.extend(layer);
        ExtractorPermit { extractor: self.clone(), threads, permits, extras: Extras::default() }
    }

    /// Waits for memory for a zstd window. Whoever holds some waits for nothing else, so this cannot deadlock.
    pub(crate) async fn window(&self, bytes: u64) -> Result<OwnedSemaphorePermit> {
        let permits = self.0.windows.clone().acquire_many_owned(bytes.min(WINDOWS).div_ceil(MIB) as u32);
        permits.await.map_err(|error| Reason::Failed.because(error))
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }
}

/// The threads and memory for one layer.
pub struct ExtractorPermit {
    pub(crate) extractor: Extractor,
    pub(crate) threads: usize,
    pub(crate) permits: Permits,
    pub(crate) extras: Extras,
}

/// What an extraction does beside making the files.
#[derive(Default)]
pub struct Extras {
    /// The stream is written to this too, as it is read.
    pub copy: Option<std::fs::File>,
    /// So that the layer is [`Rebuildable`](crate::Rebuildable).
    pub writes_recipe: bool,
    /// Large files go to the disk as they are written.
    pub keeps_pace_with_disk: bool,
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Poll, Waker};

    use super::*;

    fn with_threads(threads: usize) -> Extractor {
        Extractor::new(Settings { threads, ..Settings::default() })
    }

    /// Every slot that is to be had without waiting.
    fn take_all(extractor: &Extractor, size: u64) -> Vec<ExtractorPermit> {
        let take =
            || match std::pin::pin!(extractor.permit(size)).poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(slot) => Some(slot),
                Poll::Pending => None,
            };
        std::iter::from_fn(take).collect()
    }

    #[test]
    fn no_setting_exceeds_its_threads_or_the_number_of_layers() {
        for threads in 1..=MAX_THREADS + 1 {
            for first in [1, SMALL_LAYER] {
                let extractor = with_threads(threads);
                let mut slots = take_all(&extractor, first);
                slots.extend(take_all(&extractor, 1));
                assert!((1..=MAX_LAYERS).contains(&slots.len()), "{threads}");
                assert!(slots.iter().map(|slot| slot.threads).sum::<usize>() <= threads, "{threads}");
            }
        }
    }

    #[test]
    fn a_small_layer_does_not_wait_for_large_ones() {
        let extractor = with_threads(2 * STAGES + 1);
        let large = take_all(&extractor, SMALL_LAYER);
        assert_eq!(large.iter().map(|slot| slot.threads).collect::<Vec<_>>(), [STAGES, STAGES]);
        assert_eq!(take_all(&extractor, SMALL_LAYER - 1).len(), 1);
        drop(large);
        assert_eq!(take_all(&extractor, SMALL_LAYER).len(), 2);
    }
}
