//! One task for each image in the plan, from its first attempt until no pod waits for it.

use std::{collections::BTreeMap, future::pending, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use nearpull_admin::{PrefetchKind, PrefetchOutcome};
use nearpull_cluster::agent::{Plan, Wanted};
use nearpull_oci::ImageRef;
use nearpull_unpack::Rank;
use tokio::{
    sync::{Notify, Semaphore, SemaphorePermit, watch},
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{Prefetcher, attempt::Attempt};

/// Images that are downloaded at once. Guesses go one by one, so that the most wanted is whole first.
const BOUND_AT_ONCE: usize = 16;
const GUESSES_AT_ONCE: usize = 1;
/// A pod that is bound here leaves one watch and enters the other, in either order. A guess outlasts the gap.
const GUESS_LINGERS: Duration = Duration::from_secs(3);
/// How long stopped tasks may take to delete their leases. The next agent deletes the rest.
const WIND_DOWN: Duration = Duration::from_secs(3);

/// The images that are being downloaded.
struct Slots {
    bound: Semaphore,
    guesses: Semaphore,
    freed: Notify,
}

pub struct Slot<'a> {
    _permit: SemaphorePermit<'a>,
    freed: &'a Notify,
}

impl Slots {
    fn try_take(&self, kind: PrefetchKind) -> Option<Slot<'_>> {
        let slots = match kind {
            PrefetchKind::Bound => &self.bound,
            PrefetchKind::Guess => &self.guesses,
        };
        Some(Slot { _permit: slots.try_acquire().ok()?, freed: &self.freed })
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.freed.notify_one();
    }
}

/// The loop's hold on a task.
struct Handle {
    rank: watch::Sender<Rank>,
    stop: CancellationToken,
    /// For a guess that has left the plan.
    stops_at: Option<Instant>,
}

impl Handle {
    /// Tells the task how it is wanted now, and returns whether it goes on.
    fn update(&mut self, wanted: Option<PrefetchKind>, now: Instant) -> bool {
        let kind = self.rank.borrow().kind;
        let goes_on = match (kind, wanted) {
            (PrefetchKind::Guess, None) => now < *self.stops_at.get_or_insert(now + GUESS_LINGERS),
            (PrefetchKind::Bound, None | Some(PrefetchKind::Guess)) => false,
            (_, Some(wanted)) => {
                self.stops_at = None;
                self.rank.send_if_modified(|rank| std::mem::replace(&mut rank.kind, wanted) != wanted);
                true
            }
        };
        if !goes_on {
            self.stop.cancel();
        }
        goes_on
    }
}

pub async fn run(prefetcher: &Prefetcher<'_>, stopping: &CancellationToken) {
    let (bound, guesses) = (Semaphore::new(BOUND_AT_ONCE), Semaphore::new(GUESSES_AT_ONCE));
    let slots = Slots { bound, guesses, freed: Notify::new() };
    let (mut plans, mut handles) = (prefetcher.plan.clone(), BTreeMap::<ImageRef, Handle>::new());
    let mut running = FuturesUnordered::new();
    let (mut order, mut last_begun) = (0, None);
    loop {
        let (Plan { wanted, daemon, .. }, now) = (plans.borrow_and_update().clone(), Instant::now());
        handles.retain(|image, it| {
            it.update(wanted.iter().find(|it| it.image == *image).map(|it| it.kind), now)
        });
        for wanted in wanted.into_iter().filter(|_| daemon.is_some()) {
            if !handles.contains_key(&wanted.image)
                && let Some(slot) = slots.try_take(wanted.kind)
            {
                order += 1;
                let (rank, stop) =
                    (watch::Sender::new(Rank { kind: wanted.kind, order }), stopping.child_token());
                let (ranks, begun) = (rank.subscribe(), CancellationToken::new());
                handles.insert(wanted.image.clone(), Handle { rank, stop: stop.clone(), stops_at: None });
                let after = last_begun.replace(begun.clone());
                running.push(Task { prefetcher, wanted, rank: ranks, after, begun, stop }.run(slot));
            }
        }
        let next_stop = handles.values().filter_map(|handle| handle.stops_at).min();
        tokio::select! {
            () = stopping.cancelled() => break,
            Ok(()) = plans.changed() => {}
            () = slots.freed.notified() => {}
            () = sleep_until(next_stop.unwrap_or(now)), if next_stop.is_some() => {}
            Some(()) = running.next() => {}
        }
    }
    let _ = timeout(WIND_DOWN, running.count()).await;
}

pub struct Task<'a> {
    pub prefetcher: &'a Prefetcher<'a>,
    /// As it was first wanted. `rank` has the kind that it has now.
    pub wanted: Wanted,
    pub rank: watch::Receiver<Rank>,
    /// These are cancelled when the previous image, and this one, have begun to download or have given up.
    pub after: Option<CancellationToken>,
    pub begun: CancellationToken,
    stop: CancellationToken,
}

impl Task<'_> {
    async fn run(self, slot: Slot<'_>) {
        let mut slot = Some(slot);
        loop {
            let daemon = self.prefetcher.plan.borrow().daemon.clone();
            let mut attempt = Attempt::new(&self);
            let ended = self.stop.run_until_cancelled(attempt.run(slot.take())).await;
            self.begun.cancel();
            let (kind, outcome) = (attempt.kind(), attempt.report(ended).await);

            let is_worth_another = async {
                if matches!(outcome, PrefetchOutcome::Unpacked | PrefetchOutcome::Present) {
                    pending::<()>().await;
                }
                let is_new_daemon = |plan: &Plan| plan.daemon.is_some() && plan.daemon != daemon;
                tokio::select! {
                    // A bound pod's image may use the node's credentials and its pull's quota, and needs no budget.
                    () = self.until_bound(), if kind == PrefetchKind::Guess => {}
                    () = self.prefetcher.until(is_new_daemon), if outcome == PrefetchOutcome::Failed => {}
                    else => pending().await,
                }
            };
            let tries_again = tokio::select! {
                biased;
                () = self.stop.cancelled() => false,
                () = is_worth_another => true,
                never = attempt.keep() => match never {},
            };
            attempt.release().await;
            if !tries_again {
                return;
            }
        }
    }

    pub async fn until_bound(&self) {
        if self.rank.clone().wait_for(|rank| rank.kind == PrefetchKind::Bound).await.is_err() {
            pending::<()>().await;
        }
    }
}
