//! How many images are downloaded at once. The proxy spreads each over many connections.

use nearpull_admin::PrefetchKind;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

const LISTED: usize = 4;
const BOUND: usize = 16;
/// Guesses go one by one, so that the most wanted is whole first.
const GUESSES: usize = 1;

pub struct Permits {
    listed: Semaphore,
    bound: Semaphore,
    guesses: Semaphore,
    freed: Notify,
}

pub struct Permit<'a> {
    _permit: SemaphorePermit<'a>,
    freed: &'a Notify,
}

impl Default for Permits {
    fn default() -> Self {
        let [listed, bound, guesses] = [LISTED, BOUND, GUESSES].map(Semaphore::new);
        Self { listed, bound, guesses, freed: Notify::new() }
    }
}

impl Permits {
    pub async fn for_listed(&self) -> Option<Permit<'_>> {
        Some(Permit { _permit: self.listed.acquire().await.ok()?, freed: &self.freed })
    }

    /// Prefetches do not queue, since the plan may rank them anew while they wait.
    pub fn try_prefetch(&self, kind: PrefetchKind) -> Option<Permit<'_>> {
        let permits = match kind {
            PrefetchKind::Bound => &self.bound,
            PrefetchKind::Guess => &self.guesses,
        };
        Some(Permit { _permit: permits.try_acquire().ok()?, freed: &self.freed })
    }

    pub async fn freed(&self) {
        self.freed.notified().await;
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.freed.notify_one();
    }
}
