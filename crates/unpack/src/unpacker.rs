//! Unpacking one image: every missing layer is extracted at once, and they are committed from the bottom up.

mod layers;

use std::{cmp::Reverse, os::fd::OwnedFd, path::Path, time::Duration};

use nearpull_admin::{DeclineReason, Declined};
use nearpull_layer::{Extractor, Reason};
use nearpull_oci::Digest;
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, sleep, timeout},
};

use self::layers::Unpacking;
use crate::{
    Settings,
    chain_locks::ChainLocks,
    containerd::Containerd,
    image::Image,
    lease::{Lease, Leases},
    setup::{Setup, Unable, unable},
    slots::Slots,
    tally::Tally,
};

/// The daemon downloads a layer while its stream is open, so streams are opened before their extractors are free.
/// These bound how many are open for one image, and how many are waiting in all.
const STREAMS_PER_IMAGE: usize = 12;
const EARLY_STREAMS: usize = 48;
const REMOVAL_DEADLINE: Duration = Duration::from_secs(10);

/// What all images share.
pub struct Unpacker {
    settings: Settings,
    runtime: nearpull_node::Settings,
    extractor: Extractor,
    chains: ChainLocks,
    early_streams: Semaphore,
    pub leases: Leases,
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
            early_streams: Semaphore::new(EARLY_STREAMS),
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
        tally.add_reused(present as u64);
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
        let unpacking = Unpacking {
            unpacker: self,
            containerd,
            lease,
            image,
            tally,
            setup,
            staging,
            slots,
            open_streams: Semaphore::new(STREAMS_PER_IMAGE),
            committed,
        };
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
