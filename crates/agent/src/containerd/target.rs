//! One image's layers on their way into snapshots.

use std::fs::File;

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_admin::{DeclineReason, Declined};
use nearpull_layer::Rules;
use nearpull_node::Version;
use tonic::Code;

use super::{client::Containerd, lease::Lease, setup::Setup};
use crate::unpack::{Image, Layer, Site, StagedLayer, Stats, Target, Unpacking, of_layer, room_to_leave};

pub struct Chain<'a> {
    pub containerd: &'a Containerd,
    pub setup: &'a Setup,
    pub lease: &'a Lease,
    pub image: &'a Image,
}

impl Chain<'_> {
    /// Makes containerd have a snapshot of every layer, all kept by the lease, which this creates.
    pub async fn unpack(&self, unpacking: Unpacking<'_>, stats: &Stats) -> Result<(), Declined> {
        let Self { setup, lease, image, .. } = self;
        if image.has_docker_zstd && setup.version < Some(Version(2, 1)) {
            return Err(
                DeclineReason::Image.because("this containerd may not know Docker's media type for zstd")
            );
        }
        lease.create().await?;
        let before = self.keep_present_layers(0).await?;
        stats.add_reused(before as u64);
        if before == image.layers.len() {
            return Ok(());
        }
        let directory = setup.locate(&lease.create_staging().await?)?;
        // A prefetch of this image may have committed more while the staging directory was made.
        let present = self.keep_present_layers(before).await?;
        stats.add_reused((present - before) as u64);
        let min_free = room_to_leave(&directory, setup.min_free, image.size_above(present)).await?;
        let site = Site { directory, key: lease.staging_key(), min_free, blobs: setup.blobs };
        unpacking.run(self, site, present..image.layers.len()).await
    }

    /// Counts the layers that containerd has, of which the lease has the lowest `kept`. It keeps the others too, should
    /// their own image be removed.
    async fn keep_present_layers(&self, kept: usize) -> Result<usize, Declined> {
        let mut present = count_present_layers(self.containerd, self.image, kept).await?;
        while present > kept && !self.lease.keep(&self.image.layers[present - 1].chain_id).await? {
            present -= 1;
        }
        Ok(present)
    }

    async fn commit(&self, index: usize, staged: StagedLayer) -> Result<bool, Declined> {
        let (Self { containerd, setup, lease, image }, layer) = (self, &self.image.layers[index]);
        let parent = index.checked_sub(1).map(|below| &image.layers[below].chain_id);
        let key = format!("{}-{index}", lease.id);
        let directories = containerd.prepare(&lease.id, &key, parent).await?;
        let lower = directories
            .lower
            .iter()
            .map(|directory| setup.locate(directory))
            .collect::<Result<Vec<_>, _>>()?;
        let finished = staged.extracted.finish(&lower, setup.syncs).await.map_err(of_layer)?;
        let upper = setup.locate(&directories.upper)?;
        finished.move_to(&upper).map_err(of_layer)?;
        // Had the staging snapshot been removed before the move, containerd might have deleted part of the layer.
        if !containerd.has_snapshot(&staged.site).await? {
            return Err(DeclineReason::Runtime.because("something removed the staging snapshot"));
        }
        match containerd
            .commit(&lease.id, &key, &layer.chain_id, staged.is_from_blob.then_some(&layer.digest))
            .await
        {
            // containerd has unpacked the same layer meanwhile, for a pull that was left to it.
            Err(error) if error.is(Code::AlreadyExists) && lease.keep(&layer.chain_id).await? => {
                containerd.remove_snapshot(&key).await?;
                Ok(false)
            }
            Err(error) => Err(error.into()),
            Ok(()) => {
                staged
                    .offered
                    .into_iter()
                    .zip(upper.parent())
                    .for_each(|(offered, home)| offered.settle_in(home, &finished));
                Ok(true)
            }
        }
    }
}

impl Target for Chain<'_> {
    fn rules(&self, index: usize) -> Rules {
        Rules::Containerd { base: index == 0 }
    }

    fn keep(&self, index: usize) -> BoxFuture<'_, Result<bool, Declined>> {
        let name = self.image.layers[index].chain_id.to_string();
        async move { Ok(self.containerd.has_snapshot(&name).await? && self.lease.keep(&name).await?) }.boxed()
    }

    fn keep_site<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<bool, Declined>> {
        async move { Ok(self.lease.keep(&key).await?) }.boxed()
    }

    fn commit(&self, index: usize, layer: StagedLayer) -> BoxFuture<'_, Result<bool, Declined>> {
        Chain::commit(self, index, layer).boxed()
    }

    fn stored_blob<'a>(&'a self, layer: &'a Layer) -> BoxFuture<'a, Option<File>> {
        self.setup.stored_blob(&layer.digest, layer.size).boxed()
    }

    fn file_for_copy(&self) -> BoxFuture<'_, Option<File>> {
        self.setup.temporary_file().map(Result::ok).boxed()
    }
}

/// Returns how many of the lowest layers containerd has, given that it has the lowest `known`.
pub async fn count_present_layers(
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
