//! Bringing an image's manifests and blobs into the cache, as one caller.

use std::{collections::BTreeMap, mem::take, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream};
use nearpull_cache::{
    BlobContent, Cache, Caller, Error, LONGEST_QUEUE, ManifestAnswer, Origin, Outcome, Purpose, Query,
};
use nearpull_oci::{Accept, Descriptor, Digest, Manifest, Name, Platform, Reference};
use nearpull_store::{PinError, Room};
use parking_lot::Mutex;
use tokio::time::timeout;

const BLOBS_AT_ONCE: usize = 8;
const DEEPEST_INDEX: usize = 4;
/// Far more images than any index has for one platform.
pub const EVERY_IMAGE: usize = 32;
pub const OPERATOR: Caller = Caller::anonymous(Origin::Operator);

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error(transparent)]
    Upstream(#[from] Error),
    #[error("it is not built for {wanted}, only for: {offered}")]
    NoPlatform { wanted: Platform, offered: String },
    #[error("its indexes are nested more than {DEEPEST_INDEX} deep")]
    TooDeep,
    #[error(transparent)]
    Pin(#[from] PinError),
    #[error("the cache's disk cannot take its layer {0}")]
    NoRoom(Digest),
}

impl FetchError {
    /// Whether a later try may succeed.
    pub(crate) fn may_pass(&self) -> bool {
        matches!(self, Self::Upstream(error) if error.is_outage() || matches!(error, Error::Busy))
    }
}

/// For each blob, the bytes on the node and its size.
#[derive(Default)]
pub struct Progress(Mutex<BTreeMap<Digest, (u64, u64)>>);

impl Progress {
    /// The bytes on the node, and the total.
    pub fn read(&self) -> (u64, u64) {
        let add =
            |sum: (u64, u64), blob: &(u64, u64)| (sum.0.saturating_add(blob.0), sum.1.saturating_add(blob.1));
        self.0.lock().values().fold((0, 0), add)
    }

    fn advance(&self, blob: &Descriptor, bytes: u64) {
        let mut blobs = self.0.lock();
        let (here, _) = blobs.entry(blob.digest.clone()).or_insert((0, blob.size));
        *here = bytes.min(blob.size).max(*here);
    }
}

#[derive(Clone, Copy)]
pub struct Fetch<'a> {
    pub cache: &'a Cache,
    pub caller: &'a Caller,
    pub name: &'a Name,
}

impl Fetch<'_> {
    /// What `reference` resolves to, and the manifests under it that a runtime on `platform` may ask for, up to `most` images.
    /// The image that it runs comes first of those.
    pub async fn manifests(
        self,
        reference: &Reference,
        platform: &Platform,
        most: usize,
    ) -> Result<(ManifestAnswer, Vec<Arc<Manifest>>), FetchError> {
        let get = async |reference: &Reference| {
            let answer =
                self.cache.manifest(self.caller, self.name, reference, Accept::anything(), true).await?;
            Ok::<_, Error>((
                answer.manifest.clone().ok_or_else(|| Error::broken("no manifest came"))?,
                answer,
            ))
        };
        let (mut manifest, root) = get(reference).await?;
        let (mut found, mut pending, mut depth, mut images) = (Vec::new(), Vec::new(), 0, 0);
        loop {
            let entries = &manifest.contents().manifests;
            let selected = platform.select(entries);
            if !entries.is_empty() && depth == DEEPEST_INDEX {
                return Err(FetchError::TooDeep);
            } else if !entries.is_empty() && selected.is_empty() && pending.is_empty() && images == 0 {
                let offered = entries.iter().filter_map(|entry| Some(entry.platform.as_ref()?.to_string()));
                let offered: Vec<String> =
                    offered.filter(|platform| platform != "unknown/unknown").take(32).collect();
                return Err(FetchError::NoPlatform { wanted: platform.clone(), offered: offered.join(", ") });
            }
            images += usize::from(entries.is_empty());
            pending
                .extend(selected.into_iter().take(most).rev().map(|entry| (entry.digest.clone(), depth + 1)));
            found.push(manifest);
            let is_enough = images >= most || found.len() > most * DEEPEST_INDEX;
            let Some((digest, below)) = pending.pop().filter(|_| !is_enough) else {
                return Ok((root, found));
            };
            (manifest, depth) = (get(&Reference::Digest(digest)).await?.0, below);
        }
    }

    pub async fn store_blobs(self, blobs: Vec<Descriptor>, progress: &Progress) -> Result<(), FetchError> {
        blobs.iter().for_each(|blob| progress.advance(blob, 0));
        let store = |blob: Descriptor| async move { self.store_blob(&blob, Room::Cache, progress).await };
        stream::iter(blobs).map(store).buffer_unordered(BLOBS_AT_ONCE).try_collect().await
    }

    /// Asks for the blob as a client would, and follows it to its end without reading it.
    pub async fn store_blob(
        self,
        blob: &Descriptor,
        room: Room,
        progress: &Progress,
    ) -> Result<(), FetchError> {
        let query = Query::blob(self.caller, self.name, &blob.digest);
        let no_room = || FetchError::NoRoom(blob.digest.clone());
        if room == Room::Cache
            && blob.size > self.cache.store().usage().cap
            && self.cache.store().usage().scanned
        {
            return Err(no_room());
        }
        let mut may_ask_again = true;
        'ask: loop {
            let answer = self.cache.blob_in_background(&query, blob.size, Purpose::Store(room)).await?;
            let BlobContent::Whole(mut body) = answer.content else { return Err(no_room()) };
            loop {
                match timeout(LONGEST_QUEUE, body.follow()).await.unwrap_or(Err(Error::Busy)) {
                    Ok(Some(bytes)) => progress.advance(blob, bytes),
                    Ok(None) => break,
                    // The failure of another caller's download says nothing about this one.
                    Err(_) if answer.outcome == Outcome::Collapsed && take(&mut may_ask_again) => {
                        continue 'ask;
                    }
                    Err(error) => return Err(error.into()),
                }
            }
            drop(body);
            if !self.cache.is_stored(&query.key()).await {
                return Err(no_room());
            }
            progress.advance(blob, blob.size);
            return Ok(());
        }
    }
}

pub fn blobs_of(manifests: &[Arc<Manifest>]) -> Vec<Descriptor> {
    manifests.iter().flat_map(|manifest| manifest.contents().blobs()).cloned().collect()
}
