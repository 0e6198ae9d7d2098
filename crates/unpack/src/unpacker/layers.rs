//! The layers of one image on their way: each is opened, extracted, and committed after the one below it.

use std::{os::fd::OwnedFd, path::PathBuf, time::Duration};

use futures_util::{StreamExt, TryFutureExt, future::abortable, stream::FuturesUnordered};
use nearpull_admin::{DeclineReason, Declined};
use nearpull_layer::{Extracted, Job};
use nearpull_oci::Digest;
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};
use tonic::Code;

use super::{Ahead, Unpacker, of_layer};
use crate::{
    chain_locks::ChainGuard, containerd::Containerd, image::Image, lease::Lease, setup::Setup, slots::Slots,
    tally::Tally, turns::Entry,
};

/// The daemon closes a stream that nobody reads, by default after two minutes. An older one than this is opened anew.
const LONGEST_UNREAD: Duration = Duration::from_secs(10);

pub struct Unpacking<'a> {
    pub unpacker: &'a Unpacker,
    pub containerd: &'a Containerd,
    pub lease: &'a Lease,
    pub image: &'a Image,
    pub tally: &'a Tally,
    pub setup: Setup,
    pub staging: PathBuf,
    pub slots: Slots<'a>,
    pub open_streams: Semaphore,
    /// How many of the lowest layers have their snapshots.
    pub committed: watch::Sender<usize>,
    pub ahead: Option<Ahead>,
    /// In a prefetch, how many of the lowest layers have had their turns.
    pub started: watch::Sender<usize>,
}

impl Unpacking<'_> {
    /// Starts on the layers in the order given.
    pub async fn provide_all(
        &self,
        missing: Vec<usize>,
        open: &impl AsyncFn(&Digest) -> Result<OwnedFd, Declined>,
    ) -> Result<(), Declined> {
        let (mut layers, mut handles, mut outcome) = (FuturesUnordered::new(), Vec::new(), Ok(()));
        for index in missing {
            let (layer, handle) = abortable(self.provide(index, open).map_err(move |cause| (index, cause)));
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

    async fn provide(
        &self,
        index: usize,
        open: &impl AsyncFn(&Digest) -> Result<OwnedFd, Declined>,
    ) -> Result<(), Declined> {
        let layer = &self.image.layers[index];
        let (guard, turn) = self.claim(index).await;
        // A prefetch's layer has waited for its turn without the lock.
        let may_be_there = guard.has_waited
            || (self.ahead.is_some() && self.containerd.has_snapshot(&layer.chain_id.to_string()).await?);
        let is_there = may_be_there && self.lease.keep(&layer.chain_id).await?;
        let named = |cause: Declined| cause.reason.because(format_args!("layer {}: {cause}", index + 1));
        let extracted = if is_there { None } else { Some(self.extract(index, open).await.map_err(named)?) };
        drop(turn);
        let _ = self.committed.subscribe().wait_for(|count| *count == index).await;
        match extracted {
            Some(extracted) => self.commit(index, extracted).await.map_err(named)?,
            None => self.tally.add_reused(1),
        }
        self.committed.send_replace(index + 1);
        Ok(())
    }

    /// Waits until no other image is at work on the layer.
    ///
    /// A prefetch starts its layers from the bottom up, and locks each only when its turn has come. So a pull waits
    /// only for layers that are under way, and takes the others itself.
    async fn claim(&self, index: usize) -> (ChainGuard, Option<Entry<'_>>) {
        let (chains, chain_id) = (&self.unpacker.chains, &self.image.layers[index].chain_id);
        if let Some(ahead) = &self.ahead {
            let _ = self.started.subscribe().wait_for(|count| *count == index).await;
            let turn = self.unpacker.turns.take(ahead.rank.clone()).await;
            self.started.send_replace(index + 1);
            if let Some(guard) = chains.try_lock(chain_id) {
                return (guard, Some(turn));
            }
        }
        (chains.lock(chain_id).await, None)
    }

    async fn extract(
        &self,
        index: usize,
        open: &impl AsyncFn(&Digest) -> Result<OwnedFd, Declined>,
    ) -> Result<Extracted, Declined> {
        let layer = &self.image.layers[index];
        let open_early = async {
            let own = self.open_streams.acquire().await.ok();
            let stream = match self.unpacker.early_streams.try_acquire() {
                Ok(shared) => {
                    Some((self.tally.timed("first_byte", open(&layer.digest)).await?, Instant::now(), shared))
                }
                Err(_) => None,
            };
            Ok((own, stream))
        };
        let ((slot, _running), (_open, early)) =
            tokio::try_join!(self.slots.take(layer.size, self.tally), open_early)?;
        let stream = match early.map(|(stream, opened, _permit)| (stream, opened.elapsed() < LONGEST_UNREAD))
        {
            Some((stream, true)) => stream,
            // An old stream is closed only once the new one is open, so the download goes on.
            _old => self.tally.timed("first_byte", open(&layer.digest)).await?,
        };
        let job = Job {
            staging: self.staging.clone(),
            size: layer.size,
            diff_id: layer.diff_id.clone(),
            format: layer.format,
            base: index == 0,
            min_free: self.ahead.as_ref().map_or(self.setup.min_free, |ahead| ahead.min_free),
        };
        let extracted = slot.start(job, stream).map_err(of_layer)?.wait().await.map_err(of_layer)?;
        let cpu = &extracted.report().cpu;
        for (stage, time) in [("inflate", cpu.inflate), ("hash", cpu.hash), ("create", cpu.create)] {
            self.tally.add_time(stage, time);
        }
        Ok(extracted)
    }

    async fn commit(&self, index: usize, extracted: Extracted) -> Result<(), Declined> {
        let (start, chain_id) = (Instant::now(), &self.image.layers[index].chain_id);
        let parent = index.checked_sub(1).map(|below| &self.image.layers[below].chain_id);
        let key = format!("{}-{index}", self.lease.id);
        let folders = self.containerd.prepare(&self.lease.id, &key, parent).await?;
        let lower =
            folders.lower.iter().map(|folder| self.setup.locate(folder)).collect::<Result<Vec<_>, _>>()?;
        let finished = extracted.finish(&lower, self.setup.syncs).await.map_err(of_layer)?;
        let (files, bytes) = (finished.report().entries, finished.report().unpacked);
        finished.move_to(&self.setup.locate(&folders.upper)?).map_err(of_layer)?;
        // Had the staging snapshot been removed before the move, containerd might have deleted part of the layer.
        if !self.lease.has_staging().await? {
            return Err(DeclineReason::Runtime.because("something removed the staging snapshot"));
        }
        match self.containerd.commit(&self.lease.id, &key, chain_id).await {
            // containerd has unpacked the same layer meanwhile, for a pull that was left to it.
            Err(error) if error.is(Code::AlreadyExists) && self.lease.keep(chain_id).await? => {
                self.containerd.remove_snapshot(&key).await?;
                self.tally.add_reused(1);
            }
            Err(error) => return Err(error.into()),
            Ok(()) => self.tally.add_unpacked(files, bytes),
        }
        self.tally.add_time("commit", start.elapsed());
        Ok(())
    }
}
