//! Fetching a whole image: on an operator's word with the node's credentials, or to complete one that was pulled.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use nearpull_oci::{Accept, Descriptor, Digest, ImageRef, Manifest, Name, Platform, Reference};
use nearpull_store::{Key, Pin, PinError, Public, Store, Tagged};
use nearpull_upstream::Error;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::{
    access::Access,
    download::{Download, Downloads, Start, State},
    images::files_of,
    lookup::{Blobs, ManifestAnswer, Manifests, demand_of},
    query::{Caller, Origin, Query},
};

const BLOBS_AT_ONCE: usize = 8;
const DEEPEST_INDEX: usize = 4;
/// A warm waits behind pulls, but not for ever.
const LONGEST_QUEUE: Duration = Duration::from_secs(600);
pub const OPERATOR: Caller = Caller::anonymous(Origin::Operator);

#[derive(Debug, thiserror::Error)]
pub enum WarmError {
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

pub struct Warmed {
    /// What the image's name has resolved to.
    pub root: ManifestAnswer,
    pub size: u64,
    pub is_public: bool,
}

/// A warm's blobs, each with its size.
#[derive(Default)]
pub struct WarmProgress(Mutex<BTreeMap<Digest, (u64, Stage)>>);

enum Stage {
    Waiting,
    Downloading(Arc<Download>),
    Stored,
}

impl WarmProgress {
    /// The bytes on the node, and the total.
    pub fn read(&self) -> (u64, u64) {
        let add = |(bytes, total): (u64, u64), (size, stage): &(u64, Stage)| {
            let here = match stage {
                Stage::Waiting => 0,
                Stage::Downloading(download) => download.written(),
                Stage::Stored => *size,
            };
            (bytes.saturating_add(here), total.saturating_add(*size))
        };
        self.0.lock().values().fold((0, 0), add)
    }

    fn set(&self, blob: &Descriptor, stage: Stage) {
        self.0.lock().insert(blob.digest.clone(), (blob.size, stage));
    }
}

pub struct Warmer {
    store: Arc<Store>,
    access: Arc<Access>,
    downloads: Arc<Downloads>,
    manifests: Arc<Manifests>,
    blobs: Arc<Blobs>,
}

impl Warmer {
    pub fn new(
        store: Arc<Store>,
        access: Arc<Access>,
        downloads: Arc<Downloads>,
        manifests: Arc<Manifests>,
        blobs: Arc<Blobs>,
    ) -> Self {
        Self { store, access, downloads, manifests, blobs }
    }

    pub async fn warm(
        &self,
        image: &ImageRef,
        name: &Name,
        platform: Platform,
        owner: Option<&str>,
        progress: &WarmProgress,
    ) -> Result<Warmed, WarmError> {
        let (root, manifests) = self.resolve(&OPERATOR, name, &image.reference, &platform).await?;
        let mut files: Vec<(Key, u64)> =
            manifests.iter().flat_map(|manifest| files_of(name, manifest)).collect();
        files.push((Public::key_of(name), 0));
        if let Reference::Tag(tag) = &image.reference {
            files.push((Tagged::key_of(name, tag, &Accept::anything().class()), 0));
        }
        let pin = Pin {
            image: image.clone(),
            platform,
            owner: owner.unwrap_or_default().into(),
            digest: root.digest.clone(),
            files,
        };
        self.store.check_pin(pin.clone()).await?;

        let blobs: Vec<_> =
            manifests.iter().flat_map(|manifest| manifest.contents().blobs()).cloned().collect();
        // The second time is for what other pulls have evicted meanwhile.
        for _ in 0..2 {
            self.keep_blobs(&OPERATOR, name, &blobs, progress).await?;
        }
        if owner.is_some() {
            self.store.pin(pin).await?;
        }
        Ok(Warmed {
            is_public: self.access.is_public(name, &root.digest).await,
            root,
            size: progress.read().1,
        })
    }

    /// Stores all of an image that `caller` has pulled, for this node's platform.
    pub async fn complete(
        &self,
        caller: &Caller,
        name: &Name,
        reference: &Reference,
    ) -> Result<(), WarmError> {
        // What is public is fetched with no credential, so that the records say that it is.
        let caller = if self.access.was_public(name).await { &OPERATOR } else { caller };
        let (_, manifests) = self.resolve(caller, name, reference, &Platform::host()).await?;
        let blobs: Vec<_> =
            manifests.iter().flat_map(|manifest| manifest.contents().blobs()).cloned().collect();
        self.keep_blobs(caller, name, &blobs, &WarmProgress::default()).await
    }

    pub async fn store_blob(&self, query: &Query, blob: &Descriptor) -> Result<(), WarmError> {
        self.keep_blob(query, blob, &WarmProgress::default()).await
    }

    /// What `reference` means, and the manifests from there to the one for `platform`.
    pub(crate) async fn resolve(
        &self,
        caller: &Caller,
        name: &Name,
        reference: &Reference,
        platform: &Platform,
    ) -> Result<(ManifestAnswer, Vec<Arc<Manifest>>), WarmError> {
        let (mut reference, mut root, mut chain) = (reference.clone(), None, Vec::new());
        while chain.len() <= DEEPEST_INDEX {
            let answer = self.manifests.get(caller, name, &reference, Accept::anything(), true).await?;
            let manifest = answer.manifest.clone().ok_or_else(|| Error::broken("no manifest came"))?;
            let root = root.get_or_insert(answer).clone();
            chain.push(manifest.clone());
            let entries = &manifest.contents().manifests;
            if entries.is_empty() {
                return Ok((root, chain));
            }
            let Some(entry) = platform.select(entries) else {
                let offered = entries.iter().filter_map(|entry| Some(entry.platform.as_ref()?.to_string()));
                let offered: Vec<String> =
                    offered.filter(|platform| platform != "unknown/unknown").take(32).collect();
                return Err(WarmError::NoPlatform { wanted: platform.clone(), offered: offered.join(", ") });
            };
            reference = Reference::Digest(entry.digest.clone());
        }
        Err(WarmError::TooDeep)
    }

    pub(crate) async fn keep_blobs(
        &self,
        caller: &Caller,
        name: &Name,
        blobs: &[Descriptor],
        progress: &WarmProgress,
    ) -> Result<(), WarmError> {
        for blob in blobs {
            progress.0.lock().entry(blob.digest.clone()).or_insert((blob.size, Stage::Waiting));
        }
        let fetch = |blob: Descriptor| async move {
            self.keep_blob(&Query::blob(caller, name, &blob.digest), &blob, progress).await?;
            progress.set(&blob, Stage::Stored);
            Ok(())
        };
        stream::iter(blobs.to_vec()).map(fetch).buffer_unordered(BLOBS_AT_ONCE).try_collect().await
    }

    async fn keep_blob(
        &self,
        query: &Query,
        blob: &Descriptor,
        progress: &WarmProgress,
    ) -> Result<(), WarmError> {
        let mut has_tried = false;
        loop {
            let (looked, budget) = (Instant::now(), self.blobs.budget(query));
            let (interest, is_own) = if let Some(download) = self.downloads.get(&query.key()) {
                (download.want(demand_of(query)), false)
            } else if budget.within(&query.name.registry, self.blobs.stored(query, &budget)).await?.is_some()
            {
                return Ok(());
            } else if has_tried {
                return Err(WarmError::NoRoom(blob.digest.clone()));
            } else {
                let start = Start {
                    query: query.clone(),
                    demand: demand_of(query),
                    claimed_size: Some(blob.size),
                    tuning: self.blobs.tuning(query),
                    budget: None,
                    looked,
                    slot: self.downloads.slot(query.caller.origin, LONGEST_QUEUE).await?,
                };
                let Some(interest) = self.downloads.start(start) else { continue };
                (interest, true)
            };
            let download = interest.download();
            progress.set(blob, Stage::Downloading(download.clone()));
            match (wait_while_it_advances(download).await?, is_own) {
                (State::Failed { error, .. } | State::Paused { refusal: error, .. }, true) => {
                    return Err(error.into());
                }
                _ => self.downloads.ended(download).await,
            }
            has_tried |= is_own;
        }
    }
}

async fn wait_while_it_advances(download: &Download) -> Result<State, Error> {
    loop {
        let before = download.written();
        let stopped = download.wait_for(|state| !matches!(state, State::Opening | State::Running { .. }));
        match timeout(LONGEST_QUEUE, stopped).await {
            Ok(state) => return Ok(state),
            Err(_) if download.written() == before => return Err(Error::Busy),
            Err(_) => {}
        }
    }
}
