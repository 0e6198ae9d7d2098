//! All that the executor knows of the container runtime.

use std::os::fd::OwnedFd;

use futures_util::future::BoxFuture;
use nearpull_admin::{Client, Declined, ImageDescription, UnpackWork};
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

    /// The caller must be sure that any pod on the node may have them.
    fn unpack<'a>(
        &'a mut self,
        rank: watch::Receiver<Rank>,
        source: &'a dyn LayerSource,
    ) -> BoxFuture<'a, Result<(), Declined>>;

    fn work(&self) -> UnpackWork;

    /// Returns once they should be released: a pull has taken them over, the disk is filling, or time is up.
    fn until_unneeded(&self) -> BoxFuture<'_, ()>;

    /// Has the runtime remove those that no image and no pull uses.
    fn release(&mut self) -> BoxFuture<'_, ()>;
}

pub trait LayerSource: Sync {
    /// A stream of the layer's bytes.
    fn open<'a>(&'a self, digest: &'a Digest) -> BoxFuture<'a, Result<OwnedFd, Declined>>;
}
