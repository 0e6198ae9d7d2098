//! Unpacks an image's layers side by side as they arrive, and commits them as containerd's own overlayfs snapshots.
//! containerd then finds every layer present, and neither downloads nor unpacks any.
//!
//! `watch` does this for each pull that the proxy holds, and `snapshots` for an image that the runtime has yet to pull.
//!
//! - containerd trusts a snapshot by its name. So a layer is committed only once its diffID has been computed from
//!   the extracted bytes, and only onto the chain that its name stands for.
//! - All that is made here, staging directories included, belongs to a containerd lease that expires. containerd's
//!   garbage collector therefore cleans up after any crash, even if the agent never runs again.
//! - Every failure ends the same way: the pull is released, and containerd goes on from the committed layers.

mod chain_locks;
mod client;
mod image;
mod lease;
mod pull;
mod setup;
mod snapshots;
mod stats;
mod unpacker;
mod watch;

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_admin::{Client, Declined, ImageDescription};
use nearpull_oci::Digest;
use nearpull_store::Amount;
use tokio_util::sync::CancellationToken;

use self::snapshots::Snapshots;
pub use self::unpacker::Unpacker;
use crate::runtime::{Backend, Layers};

impl Backend for Unpacker {
    fn unpack_pulls(&self, proxy: Client, stopping: CancellationToken) -> BoxFuture<'_, ()> {
        watch::run(self, proxy, stopping).boxed()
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
