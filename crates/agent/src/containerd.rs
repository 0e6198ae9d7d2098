//! Unpacks an image's layers side by side as they arrive, and commits them as containerd's own overlayfs snapshots.
//! containerd then finds every layer present, and neither downloads nor unpacks any. `blobs` gives it the compressed
//! layers afterwards, and `completion` sees to the images that still lack some.
//!
//! `pull` does this for each pull that the proxy holds, and `snapshots` for an image that the runtime has yet to pull.
//! `direct` joins a pull that began without nearpull.
//!
//! All that is made here, staging directories included, belongs to a containerd lease that expires. containerd's
//! garbage collector therefore cleans up after any crash, even if the agent never runs again.

mod blobs;
mod client;
mod completion;
mod content_dir;
mod direct;
mod lease;
mod pull;
mod setup;
mod snapshots;
mod target;
mod unpacker;

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_admin::{Client, Declined, ImageDescription, IncompleteImage};
use nearpull_oci::Digest;
use nearpull_store::{Amount, Store};
use tokio_util::sync::CancellationToken;

pub use self::unpacker::Unpacker;
use self::{blobs::Supply, completion::Completion, snapshots::Snapshots};
use crate::{
    runtime::{Backend, Layers},
    unpack::{
        Held, Shared, Unsupported,
        watch::{self, Watched},
    },
};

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
                never = direct::run(self, &proxy) => match never {},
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

impl Watched for Unpacker {
    fn name(&self) -> &'static str {
        "containerd"
    }

    fn shared(&self) -> &Shared {
        &self.shared
    }

    fn inspect(&self) -> BoxFuture<'_, Result<bool, Unsupported>> {
        async { Ok(self.setup(&self.connect().await?).await?.syncs) }.boxed()
    }

    fn self_test(&self) -> BoxFuture<'_, Result<(), Unsupported>> {
        async {
            let containerd = self.connect().await?;
            let (setup, lease) = (self.setup(&containerd).await?, self.leases.reserve(&containerd));
            let staging = async {
                lease.create().await?;
                setup.locate(&lease.create_staging().await?)
            };
            let result = self.shared.self_test(staging).await;
            lease.delete().await;
            result
        }
        .boxed()
    }

    fn sweep(&self) -> BoxFuture<'_, Result<(), Unsupported>> {
        async {
            let containerd = self.connect().await?;
            self.shared.offers.refresh(self.setup(&containerd).await?.snapshots(), "fs").await;
            Ok(self.leases.sweep(&containerd).await?)
        }
        .boxed()
    }

    fn unpack<'a>(&'a self, held: Held<'a>) -> BoxFuture<'a, ()> {
        pull::Pull { unpacker: self, held }.run().boxed()
    }
}
