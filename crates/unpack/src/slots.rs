//! How one image's layers queue for the extractor, which all images share.

use std::time::Duration;

use nearpull_admin::{DeclineReason, Declined};
use nearpull_layer::{Extractor, Slot};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

use crate::tally::Tally;

/// Fewer than the extractor has by default, so that another image can start at once.
const SLOTS_PER_IMAGE: u32 = 3;
/// An image waits for other images this long, and a second more for each [`BYTES_PER_SECOND_OF_WAIT`] of its layers.
/// That is a small part of what containerd would need to unpack it.
const SHORTEST_WAIT: Duration = Duration::from_millis(250);
const BYTES_PER_SECOND_OF_WAIT: u64 = 50 << 20;

pub struct Slots<'a> {
    extractor: &'a Extractor,
    running: Semaphore,
    /// An image has one layer at a time in the extractor's queue, so that images take turns.
    turn: Mutex<()>,
    longest_wait: Duration,
}

impl<'a> Slots<'a> {
    pub fn new(extractor: &'a Extractor, image_size: u64) -> Self {
        let for_size = Duration::from_millis(image_size / (BYTES_PER_SECOND_OF_WAIT / 1000));
        Self {
            extractor,
            running: Semaphore::new(SLOTS_PER_IMAGE as usize),
            turn: Mutex::new(()),
            longest_wait: SHORTEST_WAIT + for_size,
        }
    }

    /// Waits without limit while the image's own layers are running. The caller keeps the permit as long as the slot.
    pub async fn take(
        &self,
        layer_size: u64,
        tally: &Tally,
    ) -> Result<(Slot, SemaphorePermit<'_>), Declined> {
        let _turn = self.turn.lock().await;
        let permit = self.running.acquire().await.map_err(|error| DeclineReason::Agent.because(error))?;
        let kept_waiting = async {
            let _none_running = self.running.acquire_many(SLOTS_PER_IMAGE - 1).await;
            tokio::time::sleep(self.longest_wait).await;
        };
        tokio::select! {
            biased;
            slot = tally.timed("queue", self.extractor.slot(layer_size)) => Ok((slot, permit)),
            () = kept_waiting => Err(DeclineReason::Busy.because("other images are using every extractor")),
        }
    }
}
