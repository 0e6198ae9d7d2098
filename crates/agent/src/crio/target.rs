//! One image's layers on their way into the store.

use std::ops::Range;

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_admin::{DeclineReason, Declined};
use nearpull_layer::Rules;
use nearpull_oci::Algorithm;
use parking_lot::Mutex;

use super::{
    records::{Record, ids_of},
    site::OpenSite,
    store::Store,
    unpacker::Crio,
};
use crate::{
    runtime::LayerSource,
    unpack::{Blobs, Image, Purpose, Site, StagedLayer, Stats, Target, Unpacking, of_layer, room_to_leave},
};

/// CRI-O copies a layer that it has on another parent, and downloads nothing. From this size on, that is left to it.
const WORTH_COPYING: u64 = 8 << 20;

pub struct Chain<'a> {
    crio: &'a Crio,
    store: &'a Store,
    image: &'a Image,
    ids: Vec<String>,
    /// Those that its layers lie in.
    sites: Mutex<Vec<OpenSite>>,
}

impl<'a> Chain<'a> {
    pub fn new(crio: &'a Crio, store: &'a Store, image: &'a Image) -> Result<Self, Declined> {
        if image.has_docker_zstd
            || image.layers.iter().any(|layer| layer.digest.algorithm() != Algorithm::Sha256)
        {
            return Err(DeclineReason::Image
                .because("a layer has Docker's media type for zstd, or a digest that is not SHA-256"));
        }
        Ok(Self { crio, store, image, ids: ids_of(image), sites: Mutex::default() })
    }

    /// The layers to unpack. The store has all below them.
    pub async fn missing(&self) -> Result<Range<usize>, Declined> {
        let records = self.store.run(|store| store.records()).await?;
        let present = self.ids.iter().take_while(|id| records.has(id)).count();
        let is_elsewhere = |index: &usize| {
            let layer = &self.image.layers[*index];
            layer.size >= WORTH_COPYING
                && records.0.iter().any(|record| record.is_from(&layer.digest) && record.is_usable())
        };
        Ok(present..(present..self.ids.len()).find(is_elsewhere).unwrap_or(self.ids.len()))
    }

    pub fn into_sites(self) -> Vec<OpenSite> {
        self.sites.into_inner()
    }

    pub async fn unpack(
        &self,
        purpose: Purpose<'_>,
        source: &dyn LayerSource,
        stats: &Stats,
    ) -> Result<(), Declined> {
        let Self { crio, store, image, ids, sites } = self;
        let (unpacking, missing) =
            (Unpacking::begin(&crio.shared, image, purpose, source, stats), self.missing().await?);
        stats.add_reused(missing.start as u64);
        if let Some(top) = missing.start.checked_sub(1) {
            self.keep(top).await?;
        }
        if !missing.is_empty() {
            let open = crio.sites.create(store).await?;
            let min_free = crio.shared.settings.min_free.of(store.disk_size);
            let min_free = room_to_leave(open.as_ref(), min_free, image.size_above(missing.start)).await?;
            let site = Site {
                directory: open.as_ref().into(),
                key: open.key().into(),
                min_free,
                blobs: Blobs::Discards,
            };
            sites.lock().push(open);
            unpacking.run(self, site, missing.clone()).await?;
        }
        match missing.end < ids.len() {
            true => Err(DeclineReason::Image
                .because(format_args!("CRI-O has layer {} in another image", missing.end + 1))),
            false => Ok(()),
        }
    }
}

impl Target for Chain<'_> {
    fn rules(&self, _: usize) -> Rules {
        Rules::ContainersStorage
    }

    fn keep(&self, index: usize) -> BoxFuture<'_, Result<bool, Declined>> {
        let id = self.ids[index].clone();
        let keep = move |store: Store| {
            store.rely_on(&id);
            Ok(store.records()?.has(&id))
        };
        self.store.run(keep).boxed()
    }

    fn keep_site<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<bool, Declined>> {
        let site = self.crio.sites.find(key).filter(OpenSite::is_intact);
        let is_there = site.is_some();
        self.sites.lock().extend(site);
        async move { Ok(is_there) }.boxed()
    }

    fn commit(&self, index: usize, staged: StagedLayer) -> BoxFuture<'_, Result<bool, Declined>> {
        async move {
            // CRI-O takes a layer for whatever blob its record names.
            if staged
                .extracted
                .report()
                .facts
                .blob
                .as_ref()
                .is_some_and(|(digest, _)| *digest != self.image.layers[index].digest)
            {
                return Err(
                    DeclineReason::Layer.because("its blob does not have the digest that the manifest gives")
                );
            }
            let finished = staged.extracted.finish(&[], self.crio.syncs()).await.map_err(of_layer)?;
            let parent = index.checked_sub(1).map(|below| self.ids[below].as_str());
            let record = Record::new(&self.ids[index], parent, &self.image.layers[index], finished.report());
            let site = self.crio.sites.find(&staged.site);
            let add = move |store: Store| {
                let home = store.add(record, &finished, || site.as_ref().is_some_and(OpenSite::is_intact))?;
                staged
                    .offered
                    .into_iter()
                    .zip(&home)
                    .for_each(|(offered, home)| offered.settle_in(home, &finished));
                Ok(home.is_some())
            };
            self.store.run(add).await
        }
        .boxed()
    }
}
