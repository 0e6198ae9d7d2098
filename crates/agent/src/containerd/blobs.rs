//! Giving containerd the blobs of layers that it did not download, so that its images are whole.
//!
//! containerd gives any blob that it has to any manifest that names it, and an image can name anything. So a blob is
//! handed over only for an image whose own repository has it, and only if it inflates to that image's diffID.

use std::{
    fs::File,
    io::{self, Seek},
    os::fd::OwnedFd,
    path::PathBuf,
    sync::Arc,
};

use nearpull_admin::{BlobPlace, Client, DeclineReason, Declined, FailureKind, LayerReader, LayerRequest};
use nearpull_layer::{Extras, Job, Rules};
use nearpull_oci::{Digest, Name};
use nearpull_policy::RecordKey;
use nearpull_store::{Key, Store, Verifier};
use tracing::{debug, info};

use super::{
    client::{Containerd, Labels},
    content_dir::open_cached,
    setup::Setup,
    unpacker::Unpacker,
};
use crate::unpack::{Blobs, Image, Layer, Stats, of_layer};

/// Where blobs come from.
#[derive(Clone, Copy)]
pub enum Supply<'a> {
    Proxy(&'a Client),
    /// The cache as it is, when there is no proxy any more.
    Cache(&'a Store),
}

/// A blob on this node, which has yet to be hashed.
enum Found {
    Cached(File),
    /// Only this process has it.
    Own(File),
}

pub struct Handover<'a> {
    pub unpacker: &'a Unpacker,
    pub containerd: &'a Containerd,
    pub setup: &'a Setup,
    pub supply: Supply<'a>,
    pub name: &'a Name,
}

fn of_disk(error: io::Error) -> Declined {
    DeclineReason::Disk.because(error)
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Whether containerd would keep a layer of the manifest with these labels. With `discard_unpacked_layers` it keeps none.
pub fn is_kept(manifest_labels: &Labels, layer: &Digest) -> bool {
    let layer = layer.to_string();
    manifest_labels
        .iter()
        .any(|(key, value)| key.starts_with("containerd.io/gc.ref.content") && *value == layer)
}

impl Handover<'_> {
    /// Supplies what `image` lacks, and replaces those of the `suspect` blobs that are damaged. It goes on after a failure.
    pub async fn complete(
        &self,
        manifest: &Digest,
        image: &Image,
        stats: &Stats,
        suspect: &[Digest],
    ) -> Result<(), Declined> {
        let (labels, mut outcome) =
            (self.containerd.content_labels(manifest).await?.unwrap_or_default(), Ok(()));
        for layer in image.layers.iter().filter(|layer| is_kept(&labels, &layer.digest)) {
            let _only_one = self.unpacker.blobs.lock(&layer.digest).await;
            let is_there = self.containerd.content_labels(&layer.digest).await?.is_some();
            if !is_there || (suspect.contains(&layer.digest) && self.is_damaged(layer).await) {
                let given = self.give(layer, stats.take_copy(&layer.digest)).await;
                outcome =
                    outcome.and(given.map_err(|cause| {
                        cause.reason.because(format_args!("layer {}: {cause}", layer.digest))
                    }));
            }
        }
        outcome
    }

    async fn is_damaged(&self, layer: &Layer) -> bool {
        let Some(path) = self.setup.content.as_ref().map(|it| it.file_of(&layer.digest)) else {
            return false;
        };
        let digest = layer.digest.clone();
        blocking(move || Verifier::check_file(&digest, &File::open(path)?)).await.is_err()
    }

    async fn give(&self, layer: &Layer, copy: Option<File>) -> Result<(), Declined> {
        let found = match copy {
            Some(file) => Found::Own(file),
            None => self.find(layer).await?,
        };
        let (is_own, file) = match found {
            Found::Own(file) => (true, Arc::new(file)),
            Found::Cached(file) => (false, Arc::new(file)),
        };
        let labels = Labels::from([
            ("containerd.io/uncompressed".into(), layer.diff_id.to_string()),
            (
                format!("containerd.io/distribution.source.{}", self.name.registry.host()),
                self.name.repository.to_string(),
            ),
        ]);
        if let Some(content) = self.setup.content.clone() {
            let (file, digest) = (file.clone(), layer.digest.clone());
            let place = move || {
                if is_own { content.place_own(&file, &digest) } else { content.place_cached(&file, &digest) }
            };
            match blocking(place).await {
                // containerd's collector may take the file first, and one that isolates its namespaces overlooks it.
                Ok(()) if self.containerd.adopt(&layer.digest, layer.size, labels.clone()).await.is_ok() => {
                    debug!(image = %self.name, digest = %layer.digest, "shared a blob with containerd");
                    return Ok(());
                }
                Ok(()) => {}
                Err(error) => {
                    info!(image = %self.name, digest = %layer.digest, %error, "copying a blob that cannot be shared")
                }
            }
        }
        if self
            .setup
            .free_space()
            .await
            .is_some_and(|free| free < self.setup.min_free.saturating_add(layer.size))
        {
            return Err(DeclineReason::Disk.because("the disk has no room for a copy"));
        }
        Ok(self.containerd.write(&layer.digest, layer.size, labels, file).await?)
    }

    /// The blob as the image's repository has it, once it is known to inflate to the diffID.
    async fn find(&self, layer: &Layer) -> Result<Found, Declined> {
        let request = LayerRequest {
            reader: LayerReader::Image(self.name.clone()),
            digest: layer.digest.clone(),
            size: Some(layer.size),
            blob: if self.setup.blobs == Blobs::Shares { BlobPlace::Runtime } else { BlobPlace::Cache },
        };
        let unavailable = |error| DeclineReason::Download.because(error);
        let proxy = match self.supply {
            Supply::Proxy(proxy) => proxy,
            Supply::Cache(store) => {
                let link = store.confirmation(self.name, &RecordKey::Blob(layer.digest.clone())).await;
                link.ok_or_else(|| DeclineReason::Download.because("it is not in the cache"))?;
                return self
                    .cached(layer, store.offer_file(&Key::blob(&self.name.registry, &layer.digest)))
                    .await;
            }
        };
        match proxy.layer_file(&request).await {
            Ok(path) => match self.cached(layer, path).await {
                Err(declined) if declined.reason == DeclineReason::Disk => {}
                found => return found,
            },
            Err(nearpull_admin::Error::Failed(failure)) if failure.kind == FailureKind::NoRoom => {}
            Err(error) => return Err(unavailable(error)),
        }
        if self
            .setup
            .free_space()
            .await
            .is_some_and(|free| free < self.setup.min_free.saturating_add(layer.size))
        {
            return Err(DeclineReason::Disk.because("the disk has no room for it"));
        }
        let copy = self.setup.temporary_file().await.map_err(of_disk)?;
        let stream = proxy.open_layer(&request).await.map_err(unavailable)?;
        self.check_diff_id(layer, stream.bytes, Some(copy.try_clone().map_err(of_disk)?)).await?;
        Ok(Found::Own(copy))
    }

    async fn cached(&self, layer: &Layer, path: PathBuf) -> Result<Found, Declined> {
        let cache_dir = self.unpacker.cache_dir.clone();
        let mut file = blocking(move || open_cached(&cache_dir, &path)).await.map_err(of_disk)?;
        if !self.containerd.is_made_from(&layer.chain_id, &layer.digest).await? {
            self.check_diff_id(layer, file.try_clone().map_err(of_disk)?.into(), None).await?;
            file.rewind().map_err(of_disk)?;
        }
        Ok(Found::Cached(file))
    }

    async fn check_diff_id(
        &self,
        layer: &Layer,
        stream: OwnedFd,
        copy: Option<File>,
    ) -> Result<(), Declined> {
        let lease = self.unpacker.leases.reserve(self.containerd);
        let check = async {
            lease.create().await?;
            let staging = self.setup.locate(&lease.create_staging().await?)?;
            let job = Job {
                staging,
                size: layer.size,
                diff_id: layer.diff_id.clone(),
                format: layer.format,
                rules: Rules::Containerd { base: false },
                min_free: 0,
            };
            self.unpacker
                .checker
                .permit(0)
                .await
                .with(Extras { copy, ..Extras::default() })
                .verify(job, stream)
                .await
                .map_err(of_layer)
        };
        let checked = check.await;
        lease.delete().await;
        checked
    }
}
