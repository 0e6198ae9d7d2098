//! Extracting an image that CRI-O has yet to pull, and keeping its layers staged until it does.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_admin::{DeclineReason, Declined, ImageDescription, UnpackWork};
use nearpull_oci::Digest;
use nearpull_store::Amount;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{records::ids_of, site::OpenSite, store::Store, target::Chain, unpacker::Crio};
use crate::{
    layer_queue::Rank,
    runtime::{LayerSource, Layers},
    unpack::{Ahead, Image, Purpose, StagedImage, Stats, free_space, longest_hold},
};

/// The kubelet looks at the disk every ten seconds.
const LOOK_EVERY: Duration = Duration::from_secs(2);

pub struct Staged<'a> {
    crio: &'a Crio,
    store: Store,
    image: Image,
    present: usize,
    /// The free space to leave, in bytes.
    min_free: u64,
    layers: Arc<StagedImage>,
    sites: Vec<OpenSite>,
    stats: Stats,
}

impl<'a> Staged<'a> {
    pub async fn inspect(
        crio: &'a Crio,
        description: &ImageDescription,
        min_free: Amount,
    ) -> Result<Self, Declined> {
        crio.shared.require_ready().await?;
        let (image, (_, store)) =
            (Image::parse(&description.manifest, &description.config)?, crio.connect().await?);
        Ok(Self {
            crio,
            present: Chain::new(crio, &store, &image)?.missing().await?.start,
            min_free: min_free.of(store.disk_size),
            layers: crio.shared.staged.of(&description.name, &description.manifest, image.layers.len()),
            sites: Vec::new(),
            stats: Stats::default(),
            store,
            image,
        })
    }

    async fn has_room_for(&self, size: u64) -> bool {
        free_space(&self.store.layers_dir())
            .await
            .is_some_and(|free| free >= self.min_free.saturating_add(size))
    }
}

impl Layers for Staged<'_> {
    fn present(&self) -> usize {
        self.present
    }

    fn stored(&self) -> &[Digest] {
        &[]
    }

    fn spares_the_cache(&self) -> bool {
        true
    }

    fn unpack<'a>(
        &'a mut self,
        rank: watch::Receiver<Rank>,
        source: &'a dyn LayerSource,
    ) -> BoxFuture<'a, Result<(), Declined>> {
        async move {
            if !self.has_room_for(self.image.size_above(self.present)).await {
                return Err(DeclineReason::Disk.because("the store's disk has less than prefetch.min_free"));
            }
            let (chain, ahead) =
                (Chain::new(self.crio, &self.store, &self.image)?, Ahead { rank, min_free: self.min_free });
            let unpack = chain.unpack(Purpose::Stage(ahead, &self.layers), source, &self.stats);
            let late = |_| Err(DeclineReason::Download.because("the image took too long to arrive"));
            let outcome = timeout(longest_hold(&self.image), unpack).await.unwrap_or_else(late);
            self.sites = chain.into_sites();
            outcome
        }
        .boxed()
    }

    fn work(&self) -> UnpackWork {
        self.stats.work()
    }

    fn until_unneeded(&mut self) -> BoxFuture<'_, ()> {
        async move {
            let top = self.store.layers_dir().join(ids_of(&self.image).pop().unwrap_or_default());
            while self.has_room_for(0).await && !tokio::fs::try_exists(&top).await.unwrap_or(false) {
                sleep(LOOK_EVERY).await;
            }
        }
        .boxed()
    }

    fn release(&mut self) -> BoxFuture<'_, ()> {
        (self.layers, self.sites) = (Arc::new(StagedImage::taken(self.image.layers.len())), Vec::new());
        async {}.boxed()
    }
}
