//! Unpacking one image: every missing layer is extracted at once, and they are committed from the bottom up.

use std::{
    cmp::Reverse,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::{StreamExt, TryFutureExt, future::abortable, stream::FuturesUnordered};
use nearpull_admin::{DeclineReason, Declined, UnpackWork};
use nearpull_layer::{Extracted, Extractor, Job, Reason};
use nearpull_oci::Digest;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tonic::Code;

use crate::{
    Settings,
    chain_locks::ChainLocks,
    containerd::Containerd,
    image::Image,
    lease::{Lease, Leases},
    setup::{Setup, Unable, unable},
    slots::Slots,
};

const REMOVAL_DEADLINE: Duration = Duration::from_secs(10);

/// What all images share.
pub struct Unpacker {
    settings: Settings,
    runtime: nearpull_node::Settings,
    extractor: Extractor,
    chains: ChainLocks,
    pub leases: Leases,
}

/// What has been done for an image so far. It outlives a call of [`Unpacker::unpack`] that is cancelled.
#[derive(Default)]
pub struct Tally(Mutex<UnpackWork>);

impl Tally {
    fn add_time(&self, stage: &str, time: Duration) {
        *self.0.lock().stages.entry(stage.into()).or_default() += time.as_secs_f64();
    }

    async fn timed<T>(&self, stage: &str, work: impl Future<Output = T>) -> T {
        let start = Instant::now();
        let result = work.await;
        self.add_time(stage, start.elapsed());
        result
    }

    pub fn into_work(self) -> UnpackWork {
        self.0.into_inner()
    }
}

impl Unpacker {
    pub fn new(settings: Settings, runtime: nearpull_node::Settings) -> Self {
        let defaults = nearpull_layer::Settings::default();
        let threads = settings.threads.unwrap_or(defaults.threads);
        // The running program, even if an upgrade has replaced its file.
        let extractor = nearpull_layer::Settings { program: "/proc/self/exe".into(), threads, ..defaults };
        Self {
            settings,
            runtime,
            extractor: Extractor::new(extractor),
            chains: ChainLocks::default(),
            leases: Leases::default(),
        }
    }

    pub async fn connect(&self) -> Result<Containerd, Unable> {
        Ok(Containerd::connect(&self.settings.socket).await?)
    }

    pub async fn setup(&self, containerd: &Containerd) -> Result<Setup, Unable> {
        Setup::read(containerd, &self.settings, &self.runtime).await
    }

    /// Extracts a built-in layer, which shows that the agent has the privileges and the mounts that it needs.
    pub async fn self_test(&self, containerd: &Containerd, setup: &Setup) -> Result<(), Unable> {
        let lease = self.leases.reserve(containerd);
        let result = async {
            lease.create().await?;
            let staging = setup.locate(&lease.create_staging().await?)?;
            self.extractor.check(&staging).await.map_err(of_layer)
        };
        let result = result.await;
        lease.delete().await;
        let fix =
            "give the agent containerd's snapshot folder and the capabilities that docs/unpacking.md lists";
        result.map_err(|cause| unable(format_args!("a trial layer could not be unpacked: {cause}"), fix))
    }

    /// Makes containerd have a snapshot of every layer of `image`, all kept by `lease`, which this creates.
    /// `open` gives a layer's bytes. After a failure, or if this is cancelled, the committed layers stay.
    pub async fn unpack(
        &self,
        containerd: &Containerd,
        lease: &Lease,
        image: &Image,
        open: impl AsyncFn(&Digest) -> Result<OwnedFd, Declined>,
        tally: &Tally,
    ) -> Result<(), Declined> {
        let start = Instant::now();
        let setup = self.setup(containerd).await?;
        lease.create().await?;
        let present = keep_present_layers(containerd, lease, image).await?;
        tally.0.lock().reused_layers += present as u64;
        let mut missing: Vec<usize> = (present..image.layers.len()).collect();
        // The largest layer takes longest, so it starts first. The others start in the order of their commits.
        let Some(largest) = missing.iter().copied().min_by_key(|index| Reverse(image.layers[*index].size))
        else {
            return Ok(());
        };
        missing.sort_by_key(|index| *index != largest);
        let size = missing.iter().fold(0, |sum, index| image.layers[*index].size.saturating_add(sum));
        let staging = setup.locate(&lease.create_staging().await?)?;
        tally.add_time("prepare", start.elapsed());

        let (slots, committed) = (Slots::new(&self.extractor, size), watch::Sender::new(present));
        let unpacking =
            Unpacking { unpacker: self, containerd, lease, image, tally, setup, staging, slots, committed };
        let outcome = unpacking.provide_all(missing, &open).await;
        if outcome.as_ref().is_err_and(|declined| declined.reason == DeclineReason::Disk) {
            // containerd is about to need the space that the abandoned layers take up.
            let _ = timeout(REMOVAL_DEADLINE, until_empty(&unpacking.staging)).await;
        }
        outcome
    }
}

/// Returns how many of the lowest layers containerd has. The lease keeps them, should their own image be removed.
async fn keep_present_layers(
    containerd: &Containerd,
    lease: &Lease,
    image: &Image,
) -> Result<usize, Declined> {
    let mut present = 0;
    while let Some(layer) = image.layers.get(present)
        && containerd.has_snapshot(&layer.chain_id.to_string()).await?
    {
        present += 1;
    }
    while present > 0 && !lease.keep(&image.layers[present - 1].chain_id).await? {
        present -= 1;
    }
    Ok(present)
}

/// Layers that are dropped remove their folders in the background.
async fn until_empty(staging: &Path) {
    while let Ok(mut entries) = tokio::fs::read_dir(staging).await
        && let Ok(Some(_)) = entries.next_entry().await
    {
        sleep(Duration::from_millis(20)).await;
    }
}

/// One image on its way.
struct Unpacking<'a> {
    unpacker: &'a Unpacker,
    containerd: &'a Containerd,
    lease: &'a Lease,
    image: &'a Image,
    tally: &'a Tally,
    setup: Setup,
    staging: PathBuf,
    slots: Slots<'a>,
    /// How many of the lowest layers have their snapshots.
    committed: watch::Sender<usize>,
}

impl Unpacking<'_> {
    /// Starts on the layers in the order given.
    async fn provide_all(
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
        let guard = self.unpacker.chains.lock(&layer.chain_id).await;
        let is_there = guard.has_waited && self.lease.keep(&layer.chain_id).await?;
        let named = |cause: Declined| cause.reason.because(format_args!("layer {}: {cause}", index + 1));
        let extracted = if is_there { None } else { Some(self.extract(index, open).await.map_err(named)?) };
        let _ = self.committed.subscribe().wait_for(|count| *count == index).await;
        match extracted {
            Some(extracted) => self.commit(index, extracted).await.map_err(named)?,
            None => self.tally.0.lock().reused_layers += 1,
        }
        self.committed.send_replace(index + 1);
        Ok(())
    }

    async fn extract(
        &self,
        index: usize,
        open: &impl AsyncFn(&Digest) -> Result<OwnedFd, Declined>,
    ) -> Result<Extracted, Declined> {
        let layer = &self.image.layers[index];
        let (slot, _permit) = self.tally.timed("queue", self.slots.take(layer.size)).await?;
        let stream = self.tally.timed("first_byte", open(&layer.digest)).await?;
        let job = Job {
            staging: self.staging.clone(),
            size: layer.size,
            diff_id: layer.diff_id.clone(),
            format: layer.format,
            base: index == 0,
            min_free: self.setup.min_free,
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
                self.tally.0.lock().reused_layers += 1;
            }
            Err(error) => return Err(error.into()),
            Ok(()) => self.tally.0.lock().add(&UnpackWork { layers: 1, files, bytes, ..Default::default() }),
        }
        self.tally.add_time("commit", start.elapsed());
        Ok(())
    }
}

fn of_layer(declined: nearpull_layer::Declined) -> Declined {
    let reason = match declined.reason {
        Reason::Corrupt | Reason::Unsupported | Reason::WrongDiffId | Reason::TooLarge => {
            DeclineReason::Layer
        }
        Reason::DiskFull => DeclineReason::Disk,
        Reason::Stream | Reason::Stalled => DeclineReason::Download,
        Reason::Failed => DeclineReason::Agent,
    };
    reason.because(declined)
}
