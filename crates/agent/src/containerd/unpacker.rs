//! Unpacking one image: every missing layer is extracted at once, and they are committed from the bottom up.

mod layers;

use std::{
    cmp::Reverse,
    path::{Path, PathBuf},
    time::Duration,
};

use nearpull_admin::{DeclineReason, Declined};
use nearpull_layer::{Extractor, Reason};
use nearpull_node::Version;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};

use self::layers::Unpacking;
use super::{
    chain_locks::ChainLocks,
    client::Containerd,
    image::Image,
    lease::{Lease, Leases},
    setup::{Setup, Unsupported, unsupported},
    staged::{StagedImage, StagedImages},
    stats::Stats,
};
use crate::{
    layer_queue::{LayerQueue, Rank},
    runtime::LayerSource,
    settings::UnpackSettings,
};

const REMOVAL_DEADLINE: Duration = Duration::from_secs(10);
/// If the agent is killed, what it has staged stays until the next one starts, and containerd must fit beside it. That
/// takes this many times the compressed size, but no more than a disk can write in the meantime.
const RUNTIME_NEEDS_TIMES: u64 = 4;
const RUNTIME_NEEDS_AT_MOST: u64 = 16 << 30;

/// What differs for an image that is unpacked ahead of its pull.
pub(crate) struct Ahead {
    pub rank: watch::Receiver<Rank>,
    /// The free space to leave, in bytes.
    pub min_free: u64,
}

pub(crate) enum Purpose<'a> {
    /// The runtime is waiting. What a prefetch has staged for this very image is taken.
    Pull(&'a StagedImage),
    /// Any pod may have the image.
    Prefetch(Ahead),
    /// It is private, so nothing is committed.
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

/// What all images share.
pub struct Unpacker {
    pub(crate) settings: UnpackSettings,
    runtime: nearpull_node::Settings,
    pub(crate) cache_dir: PathBuf,
    chains: ChainLocks,
    /// The same for blobs that are being handed over, and for the manifests of held pulls.
    pub(crate) blobs: ChainLocks,
    pub(crate) pulls: ChainLocks,
    /// Checks the diffIDs of those blobs, one at a time, and so is never in a pull's way.
    pub(crate) checker: Extractor,
    pub(crate) pull_ended: Notify,
    queue: LayerQueue,
    pub(crate) leases: Leases,
    pub(crate) staged: StagedImages,
    /// Whether this node can unpack, once that has been tested.
    pub(crate) is_ready: watch::Sender<Option<bool>>,
}

impl Unpacker {
    pub fn new(settings: UnpackSettings, runtime: nearpull_node::Settings, cache_dir: PathBuf) -> Self {
        let defaults = nearpull_layer::Settings::default();
        let threads = settings.threads.unwrap_or(defaults.threads);
        // The running program, even if an upgrade has replaced its file.
        let extractor = nearpull_layer::Settings { program: "/proc/self/exe".into(), threads, ..defaults };
        Self {
            settings,
            runtime,
            cache_dir,
            blobs: ChainLocks::default(),
            pulls: ChainLocks::default(),
            pull_ended: Notify::new(),
            checker: Extractor::new(nearpull_layer::Settings { threads: 1, ..extractor.clone() }),
            queue: LayerQueue::new(extractor),
            chains: ChainLocks::default(),
            leases: Leases::default(),
            staged: StagedImages::default(),
            is_ready: watch::Sender::new(None),
        }
    }

    pub(crate) async fn connect(&self) -> Result<Containerd, Unsupported> {
        Ok(Containerd::connect(&self.settings.socket).await?)
    }

    pub(crate) async fn setup(&self, containerd: &Containerd) -> Result<Setup, Unsupported> {
        let setup = self.any_setup(containerd).await?;
        setup.ruled_out.clone().map_or(Ok(setup), Err)
    }

    /// Also one that rules unpacking out.
    pub(crate) async fn any_setup(&self, containerd: &Containerd) -> Result<Setup, Unsupported> {
        Setup::read(containerd, &self.settings, &self.runtime).await
    }

    /// Extracts a built-in layer, which shows that the agent has the privileges and the mounts that it needs.
    pub(crate) async fn self_test(&self, containerd: &Containerd, setup: &Setup) -> Result<(), Unsupported> {
        let lease = self.leases.reserve(containerd);
        let result = async {
            lease.create().await?;
            let staging = setup.locate(&lease.create_staging().await?)?;
            self.queue.extractor().check(&staging).await.map_err(of_layer)
        };
        let result = result.await;
        lease.delete().await;
        let fix = "give the agent containerd's snapshot directory and the capabilities that docs/unpacking.md lists";
        result.map_err(|cause| unsupported(format_args!("a trial layer could not be unpacked: {cause}"), fix))
    }

    /// Makes containerd have a snapshot of every layer of `image`, all kept by `lease`, which this creates.
    /// After a failure, or if this is cancelled, the committed layers stay.
    pub(crate) async fn unpack(
        &self,
        containerd: &Containerd,
        lease: &Lease,
        image: &Image,
        purpose: Purpose<'_>,
        source: &dyn LayerSource,
        stats: &Stats,
    ) -> Result<(), Declined> {
        let start = Instant::now();
        let queue = self.queue.add_image(purpose.ahead().map(|it| it.rank.clone()));
        let mut setup = self.setup(containerd).await?;
        if image.has_docker_zstd && setup.version < Some(Version(2, 1)) {
            return Err(
                DeclineReason::Image.because("this containerd may not know Docker's media type for zstd")
            );
        }
        lease.create().await?;
        let present = keep_present_layers(containerd, lease, image, 0).await?;
        stats.add_reused(present as u64);
        if present == image.layers.len() {
            return Ok(());
        }
        let staging = setup.locate(&lease.create_staging().await?)?;
        // A prefetch of this image may have committed more while the staging directory was made.
        let (before, present) = (present, keep_present_layers(containerd, lease, image, present).await?);
        stats.add_reused((present - before) as u64);
        let mut missing: Vec<usize> = (present..image.layers.len()).collect();
        // In a pull the largest layer starts first, since it takes longest. The others start in the order of their commits.
        let largest = missing.iter().copied().min_by_key(|index| Reverse(image.layers[*index].size));
        missing.sort_by_key(|index| purpose.ahead().is_some() || Some(*index) != largest);
        let size = missing.iter().fold(0, |sum, index| image.layers[*index].size.saturating_add(sum));
        setup.min_free =
            setup.min_free.max(size.saturating_mul(RUNTIME_NEEDS_TIMES).min(RUNTIME_NEEDS_AT_MOST));
        if setup.free_space().await.is_some_and(|free| free < setup.min_free.saturating_add(size)) {
            return Err(DeclineReason::Disk
                .because("the snapshots' disk is too full for the runtime to take over halfway"));
        }
        stats.add_time("prepare", start.elapsed());

        let unpacking = Unpacking {
            unpacker: self,
            containerd,
            lease,
            image,
            stats,
            setup,
            staging,
            queue,
            size,
            source,
            committed: watch::Sender::new(present),
            purpose,
        };
        let outcome = unpacking.provide_all(missing).await;
        if unpacking.purpose.ahead().is_none()
            && outcome.as_ref().is_err_and(|declined| declined.reason == DeclineReason::Disk)
        {
            // containerd is about to need the space that the abandoned layers take up.
            let _ = timeout(REMOVAL_DEADLINE, until_empty(&unpacking.staging)).await;
        }
        outcome
    }
}

/// Returns how many of the lowest layers containerd has, given that it has the lowest `known`.
pub(crate) async fn count_present_layers(
    containerd: &Containerd,
    image: &Image,
    known: usize,
) -> Result<usize, Declined> {
    let mut present = known;
    while let Some(layer) = image.layers.get(present)
        && containerd.has_snapshot(&layer.chain_id.to_string()).await?
    {
        present += 1;
    }
    Ok(present)
}

/// The same, where the lease has the lowest `kept`. It keeps the others too, should their own image be removed.
async fn keep_present_layers(
    containerd: &Containerd,
    lease: &Lease,
    image: &Image,
    kept: usize,
) -> Result<usize, Declined> {
    let mut present = count_present_layers(containerd, image, kept).await?;
    while present > kept && !lease.keep(&image.layers[present - 1].chain_id).await? {
        present -= 1;
    }
    Ok(present)
}

/// Layers that are dropped remove their directories in the background.
async fn until_empty(staging: &Path) {
    while let Ok(mut entries) = tokio::fs::read_dir(staging).await
        && let Ok(Some(_)) = entries.next_entry().await
    {
        sleep(Duration::from_millis(20)).await;
    }
}

pub(super) fn of_layer(declined: nearpull_layer::Declined) -> Declined {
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
