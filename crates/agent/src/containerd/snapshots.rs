//! Unpacking an image that the runtime has yet to pull, and keeping its snapshots until it does.
//!
//! No image refers to these snapshots, so the kubelet cannot collect them. Their lease is therefore short, and they
//! get only disk space that is to spare.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use nearpull_admin::{DeclineReason, Declined, ImageDescription, UnpackWork, time_to_move};
use nearpull_oci::Digest;
use nearpull_store::Amount;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use super::{
    client::Containerd,
    lease::Lease,
    setup::Setup,
    target::{Chain, count_present_layers},
    unpacker::Unpacker,
};
use crate::{
    layer_queue::Rank,
    runtime::{LayerSource, Layers},
    unpack::{Ahead, Blobs, Image, Purpose, StagedImage, Stats, Unpacking},
};

/// A lease lasts this long, and the time that its bytes may take.
const SHORTEST_LEASE: Duration = Duration::from_secs(15 * 60);
/// The work ends this long before the lease does.
const LEASE_MARGIN: Duration = Duration::from_secs(60);
/// The kubelet looks at the disk every ten seconds.
const LOOK_EVERY: Duration = Duration::from_secs(2);

/// The snapshots of one prefetched image. If it is dropped rather than released, the next sweep deletes its lease.
pub struct Snapshots<'a> {
    unpacker: &'a Unpacker,
    containerd: Containerd,
    setup: Setup,
    image: Image,
    present: usize,
    stored: Vec<Digest>,
    /// The free space to leave, in bytes.
    min_free: u64,
    lease: Option<Lease>,
    /// The snapshot in which the layers were extracted.
    staging: Option<String>,
    /// Present if the image is private.
    staged: Option<Arc<StagedImage>>,
    deadline: Instant,
    stats: Stats,
}

impl<'a> Snapshots<'a> {
    pub async fn inspect(
        unpacker: &'a Unpacker,
        description: &ImageDescription,
        min_free: Amount,
    ) -> Result<Self, Declined> {
        unpacker.shared.require_ready().await?;
        let (image, containerd) =
            (Image::parse(&description.manifest, &description.config)?, unpacker.connect().await?);
        let setup = unpacker.setup(&containerd).await?;
        let mut stored = Vec::new();
        for layer in &image.layers {
            stored.extend(setup.stored_blob(&layer.digest, layer.size).await.map(|_| layer.digest.clone()));
        }
        Ok(Snapshots {
            unpacker,
            staged: (!description.anonymous).then(|| {
                unpacker.shared.staged.of(&description.name, &description.manifest, image.layers.len())
            }),
            stored,
            present: count_present_layers(&containerd, &image, 0).await?,
            min_free: setup.min_free.max(min_free.of(setup.disk_size)),
            containerd,
            setup,
            image,
            lease: None,
            staging: None,
            deadline: Instant::now(),
            stats: Stats::default(),
        })
    }

    /// A rollout may take hours to reach this node. A lease cannot be extended, so a new one takes its snapshots over.
    async fn renew(&mut self) -> bool {
        let Some(staging) = self.staging.clone().filter(|_| self.lease.is_some()) else { return false };
        let next = self.unpacker.leases.reserve_for(&self.containerd, SHORTEST_LEASE);
        let mut is_renewed = next.create().await.is_ok();
        for snapshot in self.image.layers.iter().map(|it| it.chain_id.to_string()).chain([staging]) {
            is_renewed = is_renewed && next.keep(&snapshot).await.is_ok();
        }
        if is_renewed {
            self.deadline = Instant::now() + SHORTEST_LEASE - LEASE_MARGIN;
            OptionFuture::from(self.lease.replace(next).map(Lease::delete)).await;
        }
        is_renewed
    }

    async fn has_room_for(&self, size: u64) -> bool {
        self.setup.free_space().await.is_some_and(|free| free >= self.min_free.saturating_add(size))
    }
}

impl Layers for Snapshots<'_> {
    fn present(&self) -> usize {
        self.present
    }

    fn stored(&self) -> &[Digest] {
        &self.stored
    }

    fn spares_the_cache(&self) -> bool {
        self.setup.blobs != Blobs::Copies
    }

    fn unpack<'a>(
        &'a mut self,
        rank: watch::Receiver<Rank>,
        source: &'a dyn LayerSource,
    ) -> BoxFuture<'a, Result<(), Declined>> {
        async move {
            let size = self.image.size_above(self.present);
            if !self.has_room_for(size).await {
                return Err(
                    DeclineReason::Disk.because("the snapshots' disk has less than prefetch.min_free")
                );
            }
            let lifetime = SHORTEST_LEASE + time_to_move(size);
            self.deadline = Instant::now() + lifetime - LEASE_MARGIN;
            let lease = self.lease.insert(self.unpacker.leases.reserve_for(&self.containerd, lifetime));
            self.staging = Some(lease.staging_key());
            let ahead = Ahead { rank, min_free: self.min_free };
            let purpose = match &self.staged {
                Some(staged) => Purpose::Stage(ahead, staged),
                None => Purpose::Prefetch(ahead),
            };
            let unpacking =
                Unpacking::begin(&self.unpacker.shared, &self.image, purpose, source, &self.stats);
            let chain = Chain { containerd: &self.containerd, setup: &self.setup, lease, image: &self.image };
            let unpack = chain.unpack(unpacking, &self.stats);
            let late = |_| Err(DeclineReason::Download.because("the image took too long to arrive"));
            timeout_at(self.deadline, unpack).await.unwrap_or_else(late)
        }
        .boxed()
    }

    fn work(&self) -> UnpackWork {
        self.stats.work()
    }

    fn until_unneeded(&mut self) -> BoxFuture<'_, ()> {
        async move {
            while self.has_room_for(0).await
                && !matches!(self.containerd.refers_to_snapshots(&self.image.config).await, Ok(true))
                && (Instant::now() < self.deadline || self.renew().await)
            {
                sleep(LOOK_EVERY).await;
            }
        }
        .boxed()
    }

    fn release(&mut self) -> BoxFuture<'_, ()> {
        // It stays private, and lets go of its layers.
        self.staged = self.staged.take().map(|_| Arc::new(StagedImage::taken(self.image.layers.len())));
        OptionFuture::from(self.lease.take().map(Lease::delete)).map(drop).boxed()
    }
}
