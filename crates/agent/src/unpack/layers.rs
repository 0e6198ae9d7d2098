//! The layers of one image on their way: all are extracted at once, and each is committed after the one below it.

use std::{cmp::Reverse, ops::Range, time::Duration};

use futures_util::{StreamExt, TryFutureExt, future::abortable, stream::FuturesUnordered};
use nearpull_admin::{DeclineReason, Declined};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::{
    chain_locks::ChainGuard,
    extract::Extracting,
    image::Image,
    shared::Shared,
    staged::{Slot, StagedImage, StagedLayer},
    stats::Stats,
    target::{Site, Target},
};
use crate::{
    layer_queue::{ImageQueue, Rank, Ticket},
    runtime::LayerSource,
};

const REMOVAL_DEADLINE: Duration = Duration::from_secs(10);

/// What differs for an image that is unpacked ahead of its pull.
pub struct Ahead {
    pub rank: watch::Receiver<Rank>,
    /// The free space to leave, in bytes.
    pub min_free: u64,
}

pub enum Purpose<'a> {
    /// The runtime is waiting. What a prefetch has staged for this very image is taken.
    Pull(&'a StagedImage),
    /// Any pod may have the image.
    Prefetch(Ahead),
    /// Nothing is committed.
    Stage(Ahead, &'a StagedImage),
}

impl Purpose<'_> {
    fn ahead(&self) -> Option<&Ahead> {
        match self {
            Self::Pull(_) => None,
            Self::Prefetch(ahead) | Self::Stage(ahead, _) => Some(ahead),
        }
    }
}

pub struct Unpacking<'a> {
    shared: &'a Shared,
    image: &'a Image,
    purpose: Purpose<'a>,
    source: &'a dyn LayerSource,
    stats: &'a Stats,
    queue: ImageQueue<'a>,
    started: Instant,
}

/// An [`Unpacking`] whose back end is ready for it.
struct Run<'a> {
    of: &'a Unpacking<'a>,
    target: &'a dyn Target,
    extracting: Extracting<'a>,
    /// How many of the lowest layers the runtime has.
    committed: watch::Sender<usize>,
}

impl<'a> Unpacking<'a> {
    /// From now on a pull holds prefetches back.
    pub fn begin(
        shared: &'a Shared,
        image: &'a Image,
        purpose: Purpose<'a>,
        source: &'a dyn LayerSource,
        stats: &'a Stats,
    ) -> Self {
        let queue = shared.queue.add_image(purpose.ahead().map(|it| it.rank.clone()));
        Self { shared, image, purpose, source, stats, queue, started: Instant::now() }
    }

    /// Provides the layers in `missing`, below which the runtime has all. After a failure, or if this is cancelled, the
    /// committed layers stay.
    pub async fn run(
        &self,
        target: &dyn Target,
        mut site: Site,
        missing: Range<usize>,
    ) -> Result<(), Declined> {
        let Self { shared, image, purpose, source, stats, started, .. } = self;
        stats.add_time("prepare", started.elapsed());
        site.min_free = site.min_free.max(purpose.ahead().map_or(0, |ahead| ahead.min_free));
        let (size, committed) = (image.size_above(missing.start), watch::Sender::new(missing.start));
        let extracting = Extracting { shared, target, site: &site, source: *source, stats, size };
        // In a pull the largest layer starts first, since it takes longest. The others start in the order of their commits.
        let largest = missing.clone().min_by_key(|index| Reverse(image.layers[*index].size));
        let mut order = Vec::from_iter(missing);
        order.sort_by_key(|index| purpose.ahead().is_some() || Some(*index) != largest);

        let outcome = Run { of: self, target, extracting, committed }.provide_all(order).await;
        if purpose.ahead().is_none()
            && outcome.as_ref().is_err_and(|declined| declined.reason == DeclineReason::Disk)
        {
            // The runtime is about to need the space that the abandoned layers take up.
            let _ = timeout(REMOVAL_DEADLINE, until_empty(&site)).await;
        }
        outcome
    }
}

impl Run<'_> {
    async fn provide_all(&self, order: Vec<usize>) -> Result<(), Declined> {
        let (mut layers, mut handles, mut outcome) = (FuturesUnordered::new(), Vec::new(), Ok(()));
        for index in order {
            let (layer, handle) = abortable(self.provide(index).map_err(move |cause| (index, cause)));
            layers.push(layer);
            handles.push((index, handle));
        }
        while let Some(result) = layers.next().await {
            let Ok(Err((failed, declined))) = result else { continue };
            if declined.reason != DeclineReason::Layer {
                return Err(declined);
            }
            // The fault lies in this layer alone. Those below it are finished sooner here than by the runtime.
            handles.iter().filter(|(index, _)| *index > failed).for_each(|(_, handle)| handle.abort());
            outcome = Err(declined);
        }
        outcome
    }

    async fn provide(&self, index: usize) -> Result<(), Declined> {
        let done = match self.of.purpose {
            Purpose::Stage(_, staged) => self.stage(index, staged).await,
            _ => self.extract_and_commit(index).await,
        };
        done.map_err(|cause| cause.reason.because(format_args!("layer {}: {cause}", index + 1)))
    }

    async fn extract(&self, index: usize, ticket: &Ticket<'_>) -> Result<StagedLayer, Declined> {
        self.extracting.extract(&self.of.image.layers[index], self.target.rules(index), ticket).await
    }

    /// It takes no lock on the chain, so the pull of another image neither waits for it nor gains from it.
    async fn stage(&self, index: usize, staged: &StagedImage) -> Result<(), Declined> {
        let ticket = self.of.queue.join_behind_pulls();
        ticket.admitted().await;
        if let Ok(mut slot) = staged.0[index].try_lock()
            && matches!(*slot, Slot::Empty)
        {
            let layer = self.extract(index, &ticket).await?;
            self.of.stats.add_unpacked(layer.extracted.report().entries, layer.extracted.report().unpacked);
            *slot = Slot::Ready(Box::new(layer));
        }
        Ok(())
    }

    async fn extract_and_commit(&self, index: usize) -> Result<(), Declined> {
        let (guard, ticket) = self.claim(index).await;
        // A prefetch's layer has queued without the lock.
        let may_be_there = guard.has_waited || self.of.purpose.ahead().is_some();
        let ready = if may_be_there && self.target.keep(index).await? {
            drop(ticket);
            None
        } else {
            Some(self.obtain(index, ticket).await?)
        };
        let _ = self.committed.subscribe().wait_for(|count| *count == index).await;
        let (stats, mut made) = (self.of.stats, None);
        if let Some(ready) = ready {
            // A prefetch has reported the work that it has done.
            let (report, is_own) = (ready.extracted.report(), ready.site == self.extracting.site.key);
            let work = (report.entries, report.unpacked);
            made = (stats.timed("commit", self.target.commit(index, ready)).await? && is_own).then_some(work);
        }
        match made {
            Some((files, bytes)) => stats.add_unpacked(files, bytes),
            None => stats.add_reused(1),
        }
        self.committed.send_replace(index + 1);
        Ok(())
    }

    /// The layer's files: as a prefetch has staged them, or else extracted now.
    async fn obtain<'t>(&'t self, index: usize, mut ticket: Ticket<'t>) -> Result<StagedLayer, Declined> {
        let layer = &self.of.image.layers[index];
        if let Purpose::Pull(staged) = self.of.purpose
            && staged.is_begun(index)
        {
            // The layers behind it need not wait.
            drop(ticket);
            if let Some(ready) = staged.take(index).await
                && self.target.keep_site(&ready.site).await?
                && self.of.source.may_read(&layer.digest, layer.size).await
            {
                return Ok(ready);
            }
            ticket = self.of.queue.join();
        }
        self.extract(index, &ticket).await
    }

    /// Waits until no other image is at work on the layer.
    ///
    /// A prefetch starts its layers from the bottom up, and locks each only when it has been admitted. So a pull waits
    /// only for layers that are under way, and takes the others itself.
    async fn claim(&self, index: usize) -> (ChainGuard, Ticket<'_>) {
        let Unpacking { shared, image, purpose, queue, .. } = self.of;
        let chain_id = &image.layers[index].chain_id;
        if purpose.ahead().is_some() {
            let ticket = queue.join_behind_pulls();
            ticket.admitted().await;
            if let Some(guard) = shared.chains.try_lock(chain_id) {
                return (guard, ticket);
            }
        }
        // A pull may come to wait for this lock, so its holder must not wait for pulls.
        (shared.chains.lock(chain_id).await, queue.join())
    }
}

/// Layers that are dropped remove their directories in the background.
async fn until_empty(site: &Site) {
    while let Ok(mut entries) = tokio::fs::read_dir(&site.directory).await
        && let Ok(Some(_)) = entries.next_entry().await
    {
        sleep(Duration::from_millis(20)).await;
    }
}
