//! The layers of one image on their way: each is opened, extracted, and committed after the one below it.

use std::{path::PathBuf, time::Duration};

use futures_util::{StreamExt, TryFutureExt, future::abortable, stream::FuturesUnordered};
use nearpull_admin::{DeclineReason, Declined, LayerStream};
use nearpull_layer::{Extracted, ExtractorPermit, Job};
use tokio::{
    sync::{SemaphorePermit, watch},
    time::Instant,
};
use tonic::Code;

use super::{Purpose, Unpacker, of_layer};
use crate::{
    containerd::{
        chain_locks::ChainGuard,
        client::Containerd,
        image::{Image, Layer},
        lease::Lease,
        setup::Setup,
        staged::{Slot, StagedImage, StagedLayer},
        stats::Stats,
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
    pub purpose: Purpose<'a>,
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
        let done = match self.purpose {
            Purpose::Stage(_, staged) => self.stage(index, staged).await,
            _ => self.extract_and_commit(index).await,
        };
        done.map_err(|cause| cause.reason.because(format_args!("layer {}: {cause}", index + 1)))
    }

    /// It takes no lock on the chain, so the pull of another image neither waits for it nor gains from it.
    async fn stage(&self, index: usize, staged: &StagedImage) -> Result<(), Declined> {
        let ticket = self.queue.join_behind_pulls();
        ticket.admitted().await;
        if let Ok(mut slot) = staged.0[index].try_lock()
            && matches!(*slot, Slot::Empty)
        {
            let extracted = self.extract(index, &ticket).await?;
            self.stats.add_unpacked(extracted.report().entries, extracted.report().unpacked);
            *slot = Slot::Ready(Box::new(StagedLayer { extracted, snapshot: self.lease.staging_key() }));
        }
        Ok(())
    }

    async fn extract_and_commit(&self, index: usize) -> Result<(), Declined> {
        let layer = &self.image.layers[index];
        let (guard, ticket) = self.claim(index).await;
        // A prefetch's layer has queued without the lock.
        let may_be_there = guard.has_waited
            || (self.purpose.ahead().is_some()
                && self.containerd.has_snapshot(&layer.chain_id.to_string()).await?);
        let is_there = may_be_there && self.lease.keep(&layer.chain_id).await?;
        let ready = if is_there {
            drop(ticket);
            None
        } else {
            Some(self.obtain(index, ticket).await?)
        };
        let _ = self.committed.subscribe().wait_for(|count| *count == index).await;
        match ready {
            Some(ready) => self.commit(index, ready).await?,
            None => self.stats.add_reused(1),
        }
        self.committed.send_replace(index + 1);
        Ok(())
    }

    /// The layer's files: as a prefetch has staged them, or else extracted now.
    async fn obtain<'t>(&'t self, index: usize, mut ticket: Ticket<'t>) -> Result<StagedLayer, Declined> {
        let layer = &self.image.layers[index];
        if let Purpose::Pull(staged) = self.purpose
            && staged.is_begun(index)
        {
            // The layers behind it need not wait.
            drop(ticket);
            if let Some(ready) = staged.take(index).await
                && self.lease.keep(&ready.snapshot).await?
                && self.source.may_read(&layer.digest, layer.size).await
            {
                return Ok(ready);
            }
            ticket = self.queue.join();
        }
        Ok(StagedLayer { extracted: self.extract(index, &ticket).await?, snapshot: self.lease.staging_key() })
    }

    /// Waits until no other image is at work on the layer.
    ///
    /// A prefetch starts its layers from the bottom up, and locks each only when it has been admitted. So a pull waits
    /// only for layers that are under way, and takes the others itself.
    async fn claim(&self, index: usize) -> (ChainGuard, Ticket<'_>) {
        let (chains, chain_id) = (&self.unpacker.chains, &self.image.layers[index].chain_id);
        if self.purpose.ahead().is_some() {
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
        let stored = self.setup.stored_blob(&layer.digest, layer.size).await;
        let (permit, stream, _arriving) = match stored {
            Some(file) => {
                ticket.admitted().await;
                (
                    self.extractor(layer, ticket).await?,
                    LayerStream { bytes: file.into(), is_only_copy: false },
                    None,
                )
            }
            None => self.download(layer, ticket).await?,
        };
        let is_copied = stream.is_only_copy && self.source.wants_blob(&layer.digest).await;
        let copy = if is_copied { self.setup.temporary_file().await.ok() } else { None };
        let (permit, stream) =
            (permit.copying_to(copy.as_ref().and_then(|file| file.try_clone().ok())), stream.bytes);
        let job = Job {
            staging: self.staging.clone(),
            size: layer.size,
            diff_id: layer.diff_id.clone(),
            format: layer.format,
            base: index == 0,
            min_free: self.purpose.ahead().map_or(0, |ahead| ahead.min_free).max(self.setup.min_free),
        };
        let extracted = permit.start(job, stream).map_err(of_layer)?.wait().await.map_err(of_layer)?;
        copy.into_iter().for_each(|copy| self.stats.keep_copy(&layer.digest, copy));
        let cpu = &extracted.report().cpu;
        for (stage, time) in [("inflate", cpu.inflate), ("hash", cpu.hash), ("create", cpu.create)] {
            self.stats.add_time(stage, time);
        }
        Ok(extracted)
    }

    async fn extractor(&self, layer: &Layer, ticket: &Ticket<'_>) -> Result<ExtractorPermit, Declined> {
        self.stats.timed("queue", ticket.extractor(layer.size, self.size)).await
    }

    async fn download<'t>(
        &self,
        layer: &Layer,
        ticket: &Ticket<'t>,
    ) -> Result<(ExtractorPermit, LayerStream, Option<SemaphorePermit<'t>>), Declined> {
        let open = || self.stats.timed("first_byte", self.source.open(&layer.digest, layer.size));
        let open_early = async {
            let Some(permit) = ticket.early_stream().await else { return Ok(None) };
            Ok(Some((open().await?, Instant::now(), permit)))
        };
        let permit = async {
            ticket.admitted().await;
            let arriving = ticket.while_arriving(self.source.arrived(&layer.digest, layer.size)).await;
            Ok::<_, Declined>((self.extractor(layer, ticket).await?, arriving))
        };
        let ((permit, arriving), early) = tokio::try_join!(permit, open_early)?;
        let stream = match early.map(|(stream, opened, _permit)| (stream, opened.elapsed() < LONGEST_UNREAD))
        {
            Some((stream, true)) => stream,
            // An old stream is closed only once the new one is open, so the download goes on.
            _old => open().await?,
        };
        Ok((permit, stream, arriving))
    }

    async fn commit(
        &self,
        index: usize,
        StagedLayer { extracted, snapshot }: StagedLayer,
    ) -> Result<(), Declined> {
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
        if !self.containerd.has_snapshot(&snapshot).await? {
            return Err(DeclineReason::Runtime.because("something removed the staging snapshot"));
        }
        match self.containerd.commit(&self.lease.id, &key, chain_id, &self.image.layers[index].digest).await {
            // containerd has unpacked the same layer meanwhile, for a pull that was left to it.
            Err(error) if error.is(Code::AlreadyExists) && self.lease.keep(chain_id).await? => {
                self.containerd.remove_snapshot(&key).await?;
                self.stats.add_reused(1);
            }
            Err(error) => return Err(error.into()),
            // The prefetch has reported that work.
            Ok(()) if snapshot != self.lease.staging_key() => self.stats.add_reused(1),
            Ok(()) => self.stats.add_unpacked(files, bytes),
        }
        self.stats.add_time("commit", start.elapsed());
        Ok(())
    }
}
