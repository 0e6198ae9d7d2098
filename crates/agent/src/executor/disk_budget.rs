//! How much may be prefetched. An image that is evicted before its pull has been downloaded for nothing.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nearpull_admin::{Failure, FailureKind};
use tokio::sync::watch;

pub struct DiskBudget {
    guess_budget: u64,
    /// It is never given back, so a stream of pods that go elsewhere costs no more than the budget.
    guessed: AtomicU64,
    /// The bytes that are, or will be, waiting in the cache for bound pods' pulls.
    waiting: watch::Sender<u64>,
}

pub struct Reservation<'a> {
    budget: &'a DiskBudget,
    size: u64,
}

impl DiskBudget {
    pub fn new(guess_budget: u64) -> Self {
        Self { guess_budget, guessed: AtomicU64::new(0), waiting: watch::Sender::new(0) }
    }

    /// Guesses get at most half of the cache.
    pub fn spend_on_guess(&self, size: u64, cache_room: u64) -> Result<(), Failure> {
        let left = self.guess_budget.min(cache_room / 2).saturating_sub(self.guessed.load(Relaxed));
        if size > left {
            return Err(no_room(format!("it needs {size} bytes, and {left} are left for guesses")));
        }
        self.guessed.fetch_add(size, Relaxed);
        Ok(())
    }

    /// Waits until the image fits in half of the cache beside the others, or is the only one.
    pub async fn reserve(&self, size: u64, cache_room: u64) -> Result<Reservation<'_>, Failure> {
        if size > cache_room {
            return Err(no_room(format!("it needs {size} bytes, and the cache can hold {cache_room}")));
        }
        let fits = |waiting: &u64| *waiting == 0 || waiting.saturating_add(size) <= cache_room / 2;
        let _ = self.waiting.subscribe().wait_for(fits).await;
        self.waiting.send_modify(|waiting| *waiting += size);
        Ok(Reservation { budget: self, size })
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.budget.waiting.send_modify(|waiting| *waiting -= self.size);
    }
}

fn no_room(message: String) -> Failure {
    Failure { kind: FailureKind::NoRoom, message }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_guess_that_does_not_fit_leaves_the_budget_to_smaller_ones() {
        let budget = DiskBudget::new(100);
        assert_eq!(
            [60, 60, u64::MAX, 40, 1].map(|size| budget.spend_on_guess(size, 1000).is_ok()),
            [true, false, false, true, false]
        );
        assert!(DiskBudget::new(100).spend_on_guess(60, 100).is_err());
    }

    #[test]
    fn bound_images_wait_for_earlier_ones_to_be_pulled() {
        let budget = DiskBudget::new(0);
        assert!(budget.reserve(101, 100).now_or_never().unwrap().is_err());
        let first = budget.reserve(30, 100).now_or_never().unwrap();
        let mut large = pin!(budget.reserve(80, 100));
        assert!(large.as_mut().now_or_never().is_none());
        assert!(budget.reserve(20, 100).now_or_never().unwrap().is_ok());
        drop(first);
        assert!(large.now_or_never().unwrap().is_ok());
    }
}
