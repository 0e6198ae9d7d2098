//! How much may be prefetched. An image that is evicted before its pull has been downloaded for nothing.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nearpull_admin::{Failure, FailureKind, PrefetchKind};
use tokio::{sync::watch, time::Instant};

pub struct DiskBudget {
    guess_budget: u64,
    /// For unscheduled pods. It is not given back while the node guesses, so a stream of pods that go elsewhere costs
    /// no more than the budget.
    guessed: AtomicU64,
    guesses_end: Instant,
    /// For Deployments, as long as their rollouts last.
    deployments: watch::Sender<u64>,
    /// The bytes that are, or will be, waiting in the cache for pulls. Bound pods never wait for rollouts.
    bound: watch::Sender<u64>,
    rollouts: watch::Sender<u64>,
}

pub struct Reservation<'a> {
    total: &'a watch::Sender<u64>,
    size: u64,
}

impl DiskBudget {
    pub fn new(guess_budget: u64, guesses_end: Instant) -> Self {
        let (guessed, deployments, bound, rollouts) = Default::default();
        Self { guess_budget, guessed, guesses_end, deployments, bound, rollouts }
    }

    pub fn spend_on_guess(&self, size: u64, cached: u64, cache_room: u64) -> Result<(), Failure> {
        self.check_guess(size, cached, cache_room)?;
        self.guessed.fetch_add(size, Relaxed);
        Ok(())
    }

    pub fn lend_to_deployment(
        &self,
        size: u64,
        cached: u64,
        cache_room: u64,
    ) -> Result<Reservation<'_>, Failure> {
        self.check_guess(size, cached, cache_room).map(|()| Reservation::new(&self.deployments, size))
    }

    /// Guesses get at most half of the cache, where only the `cached` part of an image's `size` goes.
    fn check_guess(&self, size: u64, cached: u64, cache_room: u64) -> Result<(), Failure> {
        let guessed = if Instant::now() < self.guesses_end { self.guessed.load(Relaxed) } else { 0 };
        let left = self
            .guess_budget
            .min((cache_room / 2).saturating_add(size - cached))
            .saturating_sub(guessed + *self.deployments.borrow());
        if size > left {
            return Err(no_room(format!("it needs {size} bytes, and {left} are left for guesses")));
        }
        Ok(())
    }

    /// Waits until the image fits in half of the cache beside the others of its kind, or is the only one.
    pub async fn reserve(
        &self,
        kind: PrefetchKind,
        size: u64,
        cache_room: u64,
    ) -> Result<Reservation<'_>, Failure> {
        if size > cache_room {
            return Err(no_room(format!("it needs {size} bytes, and the cache can hold {cache_room}")));
        }
        let total = if kind == PrefetchKind::Bound { &self.bound } else { &self.rollouts };
        let fits = |waiting: &u64| *waiting == 0 || waiting.saturating_add(size) <= cache_room / 2;
        let _ = total.subscribe().wait_for(fits).await;
        Ok(Reservation::new(total, size))
    }
}

impl<'a> Reservation<'a> {
    fn new(total: &'a watch::Sender<u64>, size: u64) -> Self {
        total.send_modify(|total| *total += size);
        Self { total, size }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.total.send_modify(|total| *total -= self.size);
    }
}

fn no_room(message: String) -> Failure {
    Failure { kind: FailureKind::NoRoom, message }
}

#[cfg(test)]
mod tests {
    use std::{pin::pin, time::Duration};

    use futures_util::FutureExt;

    use super::*;

    fn budget_of(bytes: u64) -> DiskBudget {
        DiskBudget::new(bytes, Instant::now() + Duration::from_secs(300))
    }

    #[test]
    fn a_guess_that_does_not_fit_leaves_the_budget_to_smaller_ones() {
        let budget = budget_of(100);
        assert_eq!(
            [60, 60, u64::MAX, 40, 1].map(|size| budget.spend_on_guess(size, size, 1000).is_ok()),
            [true, false, false, true, false]
        );
        assert!(budget_of(100).spend_on_guess(60, 60, 100).is_err());
    }

    #[test]
    fn bound_images_wait_for_earlier_ones_to_be_pulled() {
        let budget = budget_of(0);
        assert!(budget.reserve(PrefetchKind::Bound, 101, 100).now_or_never().unwrap().is_err());
        let first = budget.reserve(PrefetchKind::Bound, 30, 100).now_or_never().unwrap();
        let mut large = pin!(budget.reserve(PrefetchKind::Bound, 80, 100));
        assert!(large.as_mut().now_or_never().is_none());
        assert!(budget.reserve(PrefetchKind::Bound, 20, 100).now_or_never().unwrap().is_ok());
        drop(first);
        assert!(large.now_or_never().unwrap().is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn deployments_share_the_budget_for_guesses_and_it_comes_back() {
        let budget = budget_of(100);
        budget.spend_on_guess(60, 60, 1000).unwrap();
        assert!(budget.lend_to_deployment(60, 60, 1000).is_err());
        tokio::time::advance(Duration::from_secs(301)).await;
        let first = budget.lend_to_deployment(60, 60, 1000).unwrap();
        assert!(budget.lend_to_deployment(60, 60, 1000).is_err());
        drop(first);
        assert!(budget.lend_to_deployment(60, 60, 1000).is_ok());
    }

    #[test]
    fn a_bound_image_does_not_wait_for_a_rollout() {
        let budget = budget_of(0);
        let _rollout = budget.reserve(PrefetchKind::Rollout, 80, 100).now_or_never().unwrap();
        assert!(budget.reserve(PrefetchKind::Bound, 80, 100).now_or_never().is_some());
    }
}
