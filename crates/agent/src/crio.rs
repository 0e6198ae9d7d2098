//! Writes an image's layers into containers/storage while CRI-O waits for the image's config. CRI-O then finds every
//! layer by its blob's digest, and neither downloads nor unpacks any.
//!
//! - It is another program's store. Nothing is written to one whose driver, options or records are not recognized.
//! - The store has no leases, so layers enter it only during CRI-O's own pull. A prefetch stages them.

mod daemon;
mod prefetch;
mod records;
mod site;
mod store;
mod target;
mod unpacker;

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_admin::{Client, DeclineReason, Declined, ImageDescription};
use nearpull_oci::Digest;
use nearpull_store::Amount;
use tokio_util::sync::CancellationToken;

pub use self::unpacker::Crio;
use self::{prefetch::Staged, target::Chain};
use crate::{
    runtime::{Backend, Layers},
    unpack::{
        Held, Image, Purpose, Shared, Unsupported,
        watch::{self, Watched},
    },
};

impl Backend for Crio {
    fn unpack_pulls(&self, proxy: Client, stopping: CancellationToken) -> BoxFuture<'_, ()> {
        watch::run(self, proxy, stopping).boxed()
    }

    fn has_manifest<'a>(&'a self, digest: &'a Digest) -> BoxFuture<'a, bool> {
        async move {
            let (Ok((_, store)), digest) = (self.connect().await, digest.clone()) else { return false };
            store.run(move |store| store.has_manifest(&digest)).await.unwrap_or(false)
        }
        .boxed()
    }

    fn inspect<'a>(
        &'a self,
        image: ImageDescription,
        min_free: Amount,
    ) -> BoxFuture<'a, Result<Box<dyn Layers + 'a>, Declined>> {
        async move { Ok(Box::new(Staged::inspect(self, &image, min_free).await?) as Box<dyn Layers>) }.boxed()
    }
}

impl Watched for Crio {
    fn name(&self) -> &'static str {
        "CRI-O"
    }

    fn shared(&self) -> &Shared {
        &self.shared
    }

    fn inspect(&self) -> BoxFuture<'_, Result<bool, Unsupported>> {
        async {
            let (daemon, store) = self.connect().await?;
            daemon.check_visible().await?;
            store.check_records().await.map(|()| self.syncs())
        }
        .boxed()
    }

    fn self_test(&self) -> BoxFuture<'_, Result<(), Unsupported>> {
        async { self.shared.self_test(self.sites.create(&self.connect().await?.1)).await }.boxed()
    }

    fn sweep(&self) -> BoxFuture<'_, Result<(), Unsupported>> {
        async {
            let (_, store) = self.connect().await?;
            self.shared.offers.refresh(store.layers_dir(), "diff").await;
            self.sites.sweep(&store).await;
            // What fails here fails a pull too, and is reported there.
            let _ = store.run(|store| store.abandon_unclaimed()).await;
            Ok(())
        }
        .boxed()
    }

    fn unpack<'a>(&'a self, held: Held<'a>) -> BoxFuture<'a, ()> {
        async move {
            let confirm = async {
                let (daemon, store) = self.connect().await?;
                if !daemon.is_client(held.pull.client).await {
                    return Err(DeclineReason::OtherClient.because("the request did not come from CRI-O"));
                }
                Ok((store, Image::parse(&held.pull.manifest, &held.pull.config)?))
            };
            let Some((store, image)) = held.confirm(confirm).await else { return };
            let staged = self.shared.staged.of(&held.pull.name, &held.pull.manifest, image.layers.len());
            let work = async {
                Chain::new(self, &store, &image)?.unpack(Purpose::Pull(&staged), &held, &held.stats).await
            };
            held.hold_for(&image, true, work).await;
        }
        .boxed()
    }
}
