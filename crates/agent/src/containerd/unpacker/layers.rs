//! The layers of one image on their way: each is opened, extracted, and committed after the one below it.

use std::{path::PathBuf, time::Duration};

use futures_util::{StreamExt, TryFutureExt, future::abortable, stream::FuturesUnordered};
use nearpull_admin::{DeclineReason, Declined};
use nearpull_layer::{Extracted, Job};
use tokio::{sync::watch, time::Instant};
use tonic::Code;

use super::{Ahead, Unpacker, of_layer};
use crate::{
    containerd::{
        chain_locks::ChainGuard, client::Containerd, image::Image, lease::Lease, setup::Setup, stats::Stats,
    },
    layer_queue::{ImageQueue, Ticket},
    runtime::LayerSource,
};

/// The proxy closes a stream that nobody reads, by default after two minutes. An older one than this is opened anew.
const LONGEST_UNREAD: Duration = Duration::from_secs(10);

pub struct Unpacking<'a> {
    pub unpacker: &'a Unpacker,
    pub containerd: &'a Containerd,
    pub lease: &'a Lease,
    pub image: &'a Image,
    pub stats: &'a Stats,
    pub setup: Setup,
    pub staging: PathBuf,
    pub queue: ImageQueue<'a>,
    /// Of the missing layers together.
    pub size: u64,
    pub source: &'a dyn LayerSource,
    /// How many of the lowest layers have their snapshots.
    pub committed: watch::Sender<usize>,
    pub ahead: Option<Ahead>,
}

impl Unpacking<'_> {
    /// Starts on the layers in the order given.
    pub async fn provide_all(&self, missing: Vec<usize>) -> Result<(), Declined> {
        let (mut layers, mut handles, mut outcome) = (FuturesUnordered::new(), Vec::new(), Ok(()));
        for index in missing {
            let (layer, handle) = abortable(self.provide(index).map_err(move |cause| (index, cause)));
            layers.push(layer);
            handles.push((index, handle));
        }
        while let Some(result) = layers.next().await {
            let Ok(Err((failed, declined))) = result else { continue };
            if declined.reason != DeclineReason::Layer {
                return Err(declined);
            }
            // The fault lies in this layer alone. Those below it are finished sooner here than by containerd.
            handles.iter().filter(|(index, _)| *index > failed).for_each(|(_, handle)| handle.abort());
            outcome = Err(declined);
        }
        outcome
    }

    async fn provide(&self, index: usize) -> Result<(), Declined> {
        let layer = &self.image.layers[index];
        let (guard, ticket) = self.claim(index).await;
        // A prefetch's layer has queued without the lock.
        let may_be_there = guard.has_waited
            || (self.ahead.is_some() && self.containerd.has_snapshot(&layer.chain_id.to_string()).await?);
        let is_there = may_be_there && self.lease.keep(&layer.chain_id).await?;
        let named = |cause: Declined| cause.reason.because(format_args!("layer {}: {cause}", index + 1));
        let extracted =
            if is_there { None } else { Some(self.extract(index, &ticket).await.map_err(named)?) };
        drop(ticket);
        let _ = self.committed.subscribe().wait_for(|count| *count == index).await;
        match extracted {
            Some(extracted) => self.commit(index, extracted).await.map_err(named)?,
            None => self.stats.add_reused(1),
        }
        self.committed.send_replace(index + 1);
        Ok(())
    }

    /// Waits until no other image is at work on the layer.
    ///
    /// A prefetch starts its layers from the bottom up, and locks each only when it has been admitted. So a pull waits
    /// only for layers that are under way, and takes the others itself.
    async fn claim(&self, index: usize) -> (ChainGuard, Ticket<'_>) {
        let (chains, chain_id) = (&self.unpacker.chains, &self.image.layers[index].chain_id);
        if self.ahead.is_some() {
            let ticket = self.queue.join_behind_pulls();
            ticket.admitted().await;
            if let Some(guard) = chains.try_lock(chain_id) {
                return (guard, ticket);
            }
        }
        // A pull may come to wait for this lock, so its holder must not wait for pulls.
        (chains.lock(chain_id).await, self.queue.join())
    }

    async fn extract(&self, index: usize, ticket: &Ticket<'_>) -> Result<Extracted, Declined> {
        let layer = &self.image.layers[index];
        let open_early = async {
            let Some(permit) = ticket.early_stream().await else { return Ok(None) };
            Ok(Some((
                self.stats.timed("first_byte", self.source.open(&layer.digest)).await?,
                Instant::now(),
                permit,
            )))
        };
        let permit = async {
            ticket.admitted().await;
            self.stats.timed("queue", ticket.extractor(layer.size, self.size)).await
        };
        let (permit, early) = tokio::try_join!(permit, open_early)?;
        let stream = match early.map(|(stream, opened, _permit)| (stream, opened.elapsed() < LONGEST_UNREAD))
        {
            Some((stream, true)) => stream,
            // An old stream is closed only once the new one is open, so the download goes on.
            _old => self.stats.timed("first_byte", self.source.open(&layer.digest)).await?,
        };
        let job = Job {
            staging: self.staging.clone(),
            size: layer.size,
            diff_id: layer.diff_id.clone(),
            format: layer.format,
            base: index == 0,
            min_free: self.ahead.as_ref().map_or(self.setup.min_free, |ahead| ahead.min_free),
        };
        let extracted = permit.start(job, stream).map_err(of_layer)?.wait().await.map_err(of_layer)?;
        let cpu = &extracted.report().cpu;
        for (stage, time) in [("inflate", cpu.inflate), ("hash", cpu.hash), ("create", cpu.create)] {
            self.stats.add_time(stage, time);
        }
        Ok(extracted)
    }

    async fn commit(&self, index: usize, extracted: Extracted) -> Result<(), Declined> {
        let (start, chain_id) = (Instant::now(), &self.image.layers[index].chain_id);
        let parent = index.checked_sub(1).map(|below| &self.image.layers[below].chain_id);
        let key = format!("{}-{index}", self.lease.id);
        let directories = self.containerd.prepare(&self.lease.id, &key, parent).await?;
        let lower = directories
            .lower
            .iter()
            .map(|directory| self.setup.locate(directory))
            .collect::<Result<Vec<_>, _>>()?;
        let finished = extracted.finish(&lower, self.setup.syncs).await.map_err(of_layer)?;
        let (files, bytes) = (finished.report().entries, finished.report().unpacked);
        finished.move_to(&self.setup.locate(&directories.upper)?).map_err(of_layer)?;
        // Had the staging snapshot been removed before the move, containerd might have deleted part of the layer.
        if !self.lease.has_staging().await? {
            return Err(DeclineReason::Runtime.because("something removed the staging snapshot"));
        }
        match self.containerd.commit(&self.lease.id, &key, chain_id).await {
            // containerd has unpacked the same layer meanwhile, for a pull that was left to it.
            Err(error) if error.is(Code::AlreadyExists) && self.lease.keep(chain_id).await? => {
                self.containerd.remove_snapshot(&key).await?;
                self.stats.add_reused(1);
            }
            Err(error) => return Err(error.into()),
            Ok(()) => self.stats.add_unpacked(files, bytes),
        }
        self.stats.add_time("commit", start.elapsed());
        Ok(())
    }
}
