//! Removing images, while nodes go on uploading.
//!
//! A prune writes its notice, then reads the uploads' notices, and only then lists. An upload that it does not see
//! has therefore either ended, and is in the listing, or sees the prune's notice and confirms nothing.

mod inventory;

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use inventory::{Inventory, Root};
use nearpull_oci::{Digest, ImageRef, Reference, Repositories};
use nearpull_policy::RecordKey;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    Bucket, Error, Problem,
    bucket::{Listed, unique_id},
    layout::Key,
    upload,
};

const RENEW_EVERY: Duration = Duration::from_secs(60);
/// S3 takes so many keys in a request.
const BATCH: usize = 1000;

/// What a prune keeps.
pub struct Retention {
    pub unused_for: Duration,
    pub keep: Repositories,
}

/// What was removed, or would be.
#[derive(Debug, Default)]
pub struct Pruned {
    /// Each with its last use. An image is listed by digest only if no removed tag or index leads to it.
    pub images: BTreeMap<ImageRef, SystemTime>,
    pub objects: u64,
    pub bytes: u64,
    /// The size of all that stays.
    pub kept_bytes: u64,
    /// The one image to remove stays, since an index names it or a node is uploading it.
    pub is_spared: bool,
}

enum Order<'a> {
    Prune(&'a Retention),
    /// One image, and the digests that its tag is known to have meant.
    Remove(&'a ImageRef, &'a [Digest]),
}

impl Bucket {
    /// Says what [`Self::prune`] would remove. It only reads.
    pub async fn plan_prune(&self, retention: &Retention) -> Result<Pruned, Error> {
        Ok(self.plan(&Order::Prune(retention), SystemTime::now()).await?.1)
    }

    /// Gives up with `None` once `interrupted` ends. What it has removed by then leaves every other image whole.
    pub async fn prune(
        &self,
        retention: &Retention,
        interrupted: impl Future<Output = ()>,
    ) -> Result<Option<Pruned>, Error> {
        self.carry_out(&Order::Prune(retention), interrupted).await
    }

    /// Removes one image, but not what another needs. `digests` are what its tag is known to have meant.
    pub async fn remove(&self, image: &ImageRef, digests: &[Digest]) -> Result<Pruned, Error> {
        Ok(self.carry_out(&Order::Remove(image, digests), std::future::pending()).await?.unwrap_or_default())
    }

    async fn carry_out(
        &self,
        order: &Order<'_>,
        interrupted: impl Future<Output = ()>,
    ) -> Result<Option<Pruned>, Error> {
        let (notice, began) = (Key::Prune(unique_id()), Instant::now());
        self.put_notice(&notice).await?;
        let is_deleting = AtomicBool::new(false);
        let work = async {
            let lost = || Error::new(Problem::Failing, "the bucket lost an object that it had just taken");
            let now = self.head(&notice).await?.ok_or_else(lost)?.last_modified.into();
            let (doomed, pruned) = self.plan(order, now).await?;
            for batch in doomed.chunk_by(|a, b| a.0 == b.0).flat_map(|step| step.chunks(BATCH)) {
                is_deleting.store(true, Relaxed);
                self.delete(&batch.iter().map(|(_, key)| key.clone()).collect::<Vec<_>>()).await?;
                is_deleting.store(false, Relaxed);
            }
            Ok(Some(pruned))
        };
        let result = tokio::select! {
            biased;
            error = self.renew_notice(&notice, began) => Err(error),
            () = interrupted => Ok(None),
            result = work => result,
        };
        // The store may yet carry out a deletion that went unanswered, so the notice is then left to expire.
        if !is_deleting.into_inner() {
            let _ = self.delete(&[notice]).await;
        }
        result
    }

    async fn put_notice(&self, notice: &Key) -> Result<(), Error> {
        self.put(notice, Bytes::from_static(b"{}"), "application/json").await
    }

    /// Returns once the notice cannot be relied on, well before uploads would disregard it.
    async fn renew_notice(&self, notice: &Key, mut written: Instant) -> Error {
        loop {
            let renew = async {
                sleep(RENEW_EVERY).await;
                let sent = Instant::now();
                self.put_notice(notice).await.map(|()| sent)
            };
            written = tokio::select! {
                biased;
                () = sleep_until(written + upload::PRUNE_NOTICE_LASTS / 2) => return Error::slow(upload::PRUNE_NOTICE_LASTS / 2),
                renewed = renew => renewed.unwrap_or(written),
            };
        }
    }

    /// The keys to delete, each with its step, in order.
    async fn plan(&self, order: &Order<'_>, now: SystemTime) -> Result<(Vec<(u8, Key)>, Pruned), Error> {
        let mut inventory = Inventory::take(self, now).await?;
        let is_older = |object: &Listed, age| now.duration_since(object.modified).is_ok_and(|it| it > age);
        let mut is_spared = false;
        let doomed: Vec<Listed> = match order {
            Order::Prune(Retention { unused_for, keep }) => {
                let live = inventory
                    .reach(self, |root| keep.contains(root.name) || !is_older(root.object, *unused_for))
                    .await?;
                let is_doomed = |object: &&Listed| match &object.key {
                    Key::Upload(_) => is_older(object, upload::NOTICE_LASTS),
                    Key::Prune(_) => is_older(object, upload::PRUNE_NOTICE_LASTS),
                    // It may be a part of an image whose other parts are yet to come from other nodes.
                    key => !live.has(key) && is_older(object, *unused_for),
                };
                inventory.objects().iter().filter(is_doomed).cloned().collect()
            }
            Order::Remove(image, digests) => {
                let is_named = |root: &Root<'_>| {
                    *root.name == image.name
                        && match (&image.reference, root.record_key) {
                            (Reference::Tag(wanted), RecordKey::Tag { tag, .. }) => tag == wanted,
                            (Reference::Tag(_), _) => digests.contains(root.digest),
                            (Reference::Digest(wanted), _) => root.digest == wanted,
                        }
                };
                let own = inventory.reach_alone(self, is_named).await?;
                let live = inventory.reach(self, |root| !own.has(&root.object.key)).await?;
                let is_the_image = |key: &Key| match (key, &image.reference) {
                    (Key::Confirmed(_, RecordKey::Tag { .. }), _) => true,
                    (Key::Confirmed(_, RecordKey::Manifest(digest)), Reference::Digest(wanted)) => {
                        digest == wanted
                    }
                    _ => false,
                };
                is_spared = inventory
                    .objects()
                    .iter()
                    .any(|it| is_the_image(&it.key) && own.has(&it.key) && live.has(&it.key));
                let is_doomed = |object: &&Listed| own.has(&object.key) && !live.has(&object.key);
                inventory.objects().iter().filter(is_doomed).cloned().collect()
            }
        };
        let size = |objects: &[Listed]| {
            let lasting = objects.iter().filter(|it| !matches!(it.key, Key::Upload(_) | Key::Prune(_)));
            lasting.fold(0, |sum: u64, it| sum.saturating_add(it.size))
        };
        let pruned = Pruned {
            images: inventory.images_among(self, &doomed).await?,
            objects: doomed.len() as u64,
            bytes: size(&doomed),
            kept_bytes: size(inventory.objects()).saturating_sub(size(&doomed)),
            is_spared,
        };
        let mut doomed: Vec<_> = doomed.into_iter().map(|it| (inventory.step(&it.key), it.key)).collect();
        doomed.sort_by_key(|(step, _)| *step);
        Ok((doomed, pruned))
    }
}
