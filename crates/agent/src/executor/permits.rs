//! How many images are downloaded at once. The proxy spreads each over many connections.

use nearpull_admin::PrefetchKind;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

const LISTED: usize = 4;
const BOUND: usize = 16;
const ROLLOUTS: usize = 4;
/// Guesses go one by one, so that the most wanted is whole first.
const GUESSES: usize = 1;

pub struct Permits {
    listed: Semaphore,
    bound: Semaphore,
    rollouts: Semaphore,
    guesses: Semaphore,
    freed: Notify,
}

pub struct Permit<'a> {
    _permit: SemaphorePermit<'a>,
    freed: &'a Notify,
}

impl Default for Permits {
    fn default() -> Self {
        let [listed, bound, rollouts, guesses] = [LISTED, BOUND, ROLLOUTS, GUESSES].map(Semaphore::new);
        Self { listed, bound, rollouts, guesses, freed: Notify::new() }
    }
}

impl Permits {
    pub async fn for_listed(&self) -> Option<Permit<'_>> {
        Some(Permit { _permit: self.listed.acquire().await.ok()?, freed: &self.freed })
    }

    /// Prefetches do not queue to begin, since the plan may rank them anew while they wait.
    pub fn try_prefetch(&self, kind: PrefetchKind) -> Option<Permit<'_>> {
        Some(Permit { _permit: self.of(kind).try_acquire().ok()?, freed: &self.freed })
    }

    /// For a prefetch that has given its permit back.
    pub async fn for_prefetch(&self, kind: PrefetchKind) -> Option<Permit<'_>> {
        Some(Permit { _permit: self.of(kind).acquire().await.ok()?, freed: &self.freed })
    }

    fn of(&self, kind: PrefetchKind) -> &Semaphore {
        match kind {
            PrefetchKind::Bound => &self.bound,
            PrefetchKind::Rollout => &self.rollouts,
            PrefetchKind::Guess => &self.guesses,
        }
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
