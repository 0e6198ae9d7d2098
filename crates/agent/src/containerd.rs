//! Unpacks an image's layers side by side as they arrive, and commits them as containerd's own overlayfs snapshots.
//! containerd then finds every layer present, and neither downloads nor unpacks any. `blobs` gives it the compressed
//! layers afterwards, and `completion` sees to the images that still lack some.
//!
//! `watch` does this for each pull that the proxy holds, and `snapshots` for an image that the runtime has yet to pull.
//!
//! - containerd trusts a snapshot by its name. So a layer is committed only once its diffID has been computed from
//!   the extracted bytes, and only onto the chain that its name stands for.
//! - All that is made here, staging directories included, belongs to a containerd lease that expires. containerd's
//!   garbage collector therefore cleans up after any crash, even if the agent never runs again.
//! - Every failure ends the same way: the pull is released, and containerd goes on from the committed layers.

mod blobs;
mod chain_locks;
mod client;
mod completion;
mod content_dir;
mod image;
mod lease;
mod pull;
mod setup;
mod snapshots;
mod staged;
mod stats;
mod unpacker;
mod watch;

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_admin::{Client, Declined, ImageDescription, IncompleteImage};
use nearpull_oci::Digest;
use nearpull_store::{Amount, Store};
use tokio_util::sync::CancellationToken;

pub use self::unpacker::Unpacker;
use self::{blobs::Supply, completion::Completion, snapshots::Snapshots};
use crate::runtime::{Backend, Layers};

impl Unpacker {
    /// Gives containerd what its images lack and `cache` has, with no proxy. Returns those that are still incomplete.
    pub async fn complete_images(&self, cache: &Store) -> Result<Vec<IncompleteImage>, Declined> {
        Completion::new(self, Supply::Cache(cache)).round(&[]).await
    }
}

impl Backend for Unpacker {
    fn unpack_pulls(&self, proxy: Client, stopping: CancellationToken) -> BoxFuture<'_, ()> {
        async move {
            tokio::select! {
                () = watch::run(self, proxy.clone(), stopping) => {}
                never = completion::run(self, &proxy) => match never {},
            }
        }
        .boxed()
    }

    /// containerd stores the manifest early in a pull.
    fn has_manifest<'a>(&'a self, digest: &'a Digest) -> BoxFuture<'a, bool> {
        async move {
            let Ok(containerd) = self.connect().await else { return false };
            matches!(containerd.content_labels(digest).await, Ok(Some(_)))
        }
        .boxed()
    }

    fn inspect<'a>(
        &'a self,
        image: ImageDescription,
        min_free: Amount,
    ) -> BoxFuture<'a, Result<Box<dyn Layers + 'a>, Declined>> {
        async move { Ok(Box::new(Snapshots::inspect(self, &image, min_free).await?) as Box<dyn Layers>) }
            .boxed()
    }
}
