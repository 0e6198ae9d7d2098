//! All that the executor knows of the container runtime.

use futures_util::future::BoxFuture;
use nearpull_admin::{BlobPlace, Client, Declined, ImageDescription, LayerRequest, LayerStream, UnpackWork};
use nearpull_node::cri;
use nearpull_oci::{Digest, ImageRef, Reference};
use nearpull_store::Amount;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::layer_queue::Rank;

pub struct Runtime {
    /// Present if warming or unpacking has given the agent the runtime's socket.
    pub cri: Option<cri::Runtime>,
    /// Present if the agent unpacks.
    pub backend: Option<Box<dyn Backend>>,
}

impl Runtime {
    /// Whether the runtime has the image, if the agent can ask it.
    pub async fn has(&self, image: &ImageRef) -> Option<bool> {
        if let (Some(backend), Reference::Digest(digest)) = (&self.backend, &image.reference) {
            return Some(backend.has_manifest(digest).await);
        }
        Some(self.cri.as_ref()?.image_digests(image).await.ok()?.is_some())
    }
}

/// Puts unpacked layers into one kind of runtime's store.
pub trait Backend: Send + Sync {
    /// Unpacks the pulls that the proxy holds, until `stopping` is cancelled.
    fn unpack_pulls(&self, proxy: Client, stopping: CancellationToken) -> BoxFuture<'_, ()>;

    /// Whether the runtime has pulled this manifest or is pulling it, from whatever host.
    fn has_manifest<'a>(&'a self, digest: &'a Digest) -> BoxFuture<'a, bool>;

    /// Looks at what the runtime has of an image, and changes nothing. Unpacking it will leave `min_free` on the disk.
    fn inspect<'a>(
        &'a self,
        image: ImageDescription,
        min_free: Amount,
    ) -> BoxFuture<'a, Result<Box<dyn Layers + 'a>, Declined>>;
}

/// One image's layers in the runtime's store, ahead of its pull.
pub trait Layers: Send + Sync {
    /// How many of the lowest the runtime had.
    fn present(&self) -> usize;

    /// The other layers whose blobs it has, and which need no download.
    fn stored(&self) -> &[Digest];

    /// Whether huge layers are unpacked without taking any of the cache's room.
    fn spares_the_cache(&self) -> bool;

    /// Commits them, which it may only if the image is open to any pod, or stages them for a pull that is allowed.
    fn unpack<'a>(
        &'a mut self,
        rank: watch::Receiver<Rank>,
        source: &'a dyn LayerSource,
    ) -> BoxFuture<'a, Result<(), Declined>>;

    fn work(&self) -> UnpackWork;

    /// Returns once they should be released: a pull has taken them over, or the disk is filling.
    fn until_unneeded(&mut self) -> BoxFuture<'_, ()>;

    /// Has the runtime remove those that no image and no pull uses.
    fn release(&mut self) -> BoxFuture<'_, ()>;
}

/// The proxy, and with whose rights it is asked for layers.
pub trait LayerSource: Sync {
    /// From this size on, a layer is huge.
    fn huge(&self) -> Option<u64>;

    /// Whether the runtime is waiting, and so can be given a copy of a blob as soon as this ends.
    fn is_for_pull(&self) -> bool;

    fn open<'a>(
        &'a self,
        digest: &'a Digest,
        size: u64,
        blob: BlobPlace,
    ) -> BoxFuture<'a, Result<LayerStream, Declined>>;

    /// Returns once the layer is in the cache, or will not get there.
    fn arrived<'a>(&'a self, digest: &'a Digest, size: u64, blob: BlobPlace) -> BoxFuture<'a, ()>;

    /// Has the cache fetch the blob in the background.
    fn store_later(&self, digest: &Digest, size: u64);

    /// Whether it could be opened, which starts no download. Only a pull ever has to show that.
    fn may_read<'a>(&'a self, _digest: &'a Digest, _size: u64) -> BoxFuture<'a, bool> {
        Box::pin(async { false })
    }
}

/// The call has a deadline, and nothing depends on it.
pub fn store_later(proxy: &Client, request: LayerRequest) {
    let proxy = proxy.clone();
    tokio::spawn(async move { proxy.layer_file(&request).await });
}
