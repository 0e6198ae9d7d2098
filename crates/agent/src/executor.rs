//! Carries out the [`Plan`], with one task for each image in it: has the proxy fetch the image, and gets it into the
//! runtime.
//!
//! - No pull depends on this. Whatever is not there in time, for any reason, is left to the pull.
//! - What may be read, with which credentials and on whose quota is the proxy's decision.

mod access;
mod attempt;
mod context;
mod disk_budget;
mod download;
mod listed;
mod permits;
mod prefetch;

use std::{collections::BTreeMap, time::Duration};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use nearpull_admin::{Client, PrefetchKind};
use nearpull_cluster::Cluster;
use nearpull_oci::ImageRef;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use self::{
    context::{Context, Task},
    disk_budget::DiskBudget,
    listed::Listed,
    permits::Permits,
};
use crate::{facts::SharedFacts, layer_queue::Rank, plan::Plan, runtime::Runtime, settings::Settings};

/// A pod that is bound here leaves one watch and enters the other, in either order. A guess outlasts the gap.
const GUESS_LINGERS: Duration = Duration::from_secs(3);
/// The same for the gap between a workload's old pod and its new one, which a busy controller widens.
const ROLLOUT_LINGERS: Duration = Duration::from_secs(10);
/// How long stopped tasks may take to delete their leases. The next agent deletes the rest.
const WIND_DOWN: Duration = Duration::from_secs(3);

/// The loop's hold on a prefetch.
struct Handle {
    rank: watch::Sender<Rank>,
    stop: CancellationToken,
    lingers: Duration,
    /// For an image that has left the plan before a pod was bound.
    stops_at: Option<Instant>,
}

impl Handle {
    /// Tells the task how it is wanted now, and returns whether it goes on.
    fn update(&mut self, wanted: Option<PrefetchKind>, now: Instant) -> bool {
        let kind = self.rank.borrow().kind;
        let goes_on = match (kind, wanted) {
            (PrefetchKind::Bound, _) => wanted == Some(PrefetchKind::Bound),
            (_, None) => now < *self.stops_at.get_or_insert(now + self.lingers),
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

pub struct Executor<'a>(Context<'a>);

impl<'a> Executor<'a> {
    pub fn new(
        settings: &'a Settings,
        proxy: &'a Client,
        runtime: &'a Runtime,
        cluster: Option<&'a Cluster>,
        facts: &'a SharedFacts,
        plan: watch::Receiver<Plan>,
    ) -> Self {
        let (budget, guess_for) =
            settings.prefetch.as_ref().map(|it| (it.guess_budget, it.guess_for)).unwrap_or_default();
        let disk = DiskBudget::new(budget, Instant::now() + guess_for);
        Self(Context { settings, proxy, runtime, cluster, facts, plan, permits: Permits::default(), disk })
    }

    /// Follows the plan until `stopping` is cancelled.
    pub async fn run(&self, stopping: &CancellationToken) {
        let (context, mut plans) = (&self.0, self.0.plan.clone());
        let (mut keeping, mut prefetching) = (BTreeMap::new(), BTreeMap::<ImageRef, Handle>::new());
        let mut running = FuturesUnordered::new();
        let (mut order, mut last_begun) = (0, None);
        loop {
            let (Plan { listed, wanted, proxy, .. }, now) =
                (plans.borrow_and_update().clone(), Instant::now());
            keeping.retain(|image, _| listed.contains(image));
            prefetching.retain(|image, it| {
                it.update(wanted.iter().find(|it| it.image == *image).map(|it| it.kind), now)
            });
            for image in listed {
                keeping.entry(image).or_insert_with_key(|image| {
                    let (stop, keep) = (stopping.child_token(), Listed::new(context, image.clone()).keep());
                    running.push(stop.clone().run_until_cancelled_owned(keep).map(drop).boxed());
                    stop.drop_guard()
                });
            }
            for wanted in wanted.into_iter().filter(|_| proxy.is_some()) {
                if !prefetching.contains_key(&wanted.image)
                    && let Some(permit) = context.permits.try_prefetch(wanted.kind)
                {
                    order += 1;
                    let (rank, stop) =
                        (watch::Sender::new(Rank { kind: wanted.kind, order }), stopping.child_token());
                    let (ranks, begun) = (rank.subscribe(), CancellationToken::new());
                    let lingers = if wanted.rollout.is_some() { ROLLOUT_LINGERS } else { GUESS_LINGERS };
                    prefetching.insert(
                        wanted.image.clone(),
                        Handle { rank, stop: stop.clone(), lingers, stops_at: None },
                    );
                    let after = last_begun.replace(begun.clone());
                    running.push(
                        prefetch::run(
                            Task { context, wanted, rank: ranks, after, begun, refused: Default::default() },
                            permit,
                            stop,
                        )
                        .boxed(),
                    );
                }
            }
            let next_stop = prefetching.values().filter_map(|handle| handle.stops_at).min();
            tokio::select! {
                () = stopping.cancelled() => break,
                Ok(()) = plans.changed() => {}
                () = context.permits.freed() => {}
                () = sleep_until(next_stop.unwrap_or(now)), if next_stop.is_some() => {}
                Some(()) = running.next() => {}
            }
        }
        let _ = timeout(WIND_DOWN, running.count()).await;
    }
}
