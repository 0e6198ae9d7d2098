//! The parts of this crate, wired to a cache.

use std::sync::Arc;

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_bucket::Bucket;
use nearpull_cache::{Cache, Caller, Error, ManifestAnswer, Query, RecordSource, Settings, SharedBucket};
use nearpull_oci::{Accept, Descriptor, ImageRef, Name, Platform, Reference};
use nearpull_peers::Peers;
use nearpull_store::{Room, Store};
use nearpull_upstream::Upstreams;

use crate::{
    fetch::{Fetch, FetchError, OPERATOR, Progress},
    inventory::Inventory,
    prefetch::Prefetcher,
    retention::Retention,
    uploads::{BucketRecords, BucketUploads, Queue},
    warm::{self, Warmed},
};

pub struct Images {
    cache: Arc<Cache>,
    retention: Retention,
    uploads: Option<Arc<BucketUploads>>,
}

impl Images {
    /// It makes the cache too, which tells the uploads of each denial that it records.
    pub fn new(
        settings: Settings,
        store: Store,
        upstreams: Arc<Upstreams>,
        peers: Option<Arc<Peers>>,
        bucket: Option<Arc<Bucket>>,
    ) -> Self {
        let bucket =
            bucket.map(|bucket| BucketRecords { shared: SharedBucket::new(bucket), queue: Queue::new() });
        let sources = bucket.clone().map(|it| (it.shared.clone(), Arc::new(it) as Arc<dyn RecordSource>));
        let cache = Cache::new(settings, store, upstreams, peers, sources);
        let uploads =
            bucket.map(|BucketRecords { shared, queue }| BucketUploads::new(cache.clone(), shared, queue));
        Self { retention: Retention::new(cache.clone()), uploads, cache }
    }

    pub fn cache(&self) -> &Arc<Cache> {
        &self.cache
    }

    pub fn inventory(&self) -> Inventory<'_> {
        Inventory::new(&self.cache)
    }

    pub fn retention(&self) -> &Retention {
        &self.retention
    }

    /// Present if there is a bucket.
    pub fn uploads(&self) -> Option<&Arc<BucketUploads>> {
        self.uploads.as_ref()
    }

    pub fn prefetcher<'a>(&'a self, name: &'a Name, caller: Caller) -> Result<Prefetcher<'a>, Error> {
        self.cache.check_allowed(name)?;
        Ok(Prefetcher::new(&self.cache, name, caller))
    }

    /// Stores `image`, whose repository is really `name`. With an `owner` it is pinned, once it is whole.
    pub fn warm<'a>(
        &'a self,
        image: &'a ImageRef,
        name: &'a Name,
        platform: Platform,
        owner: Option<&'a str>,
        progress: &'a Progress,
    ) -> BoxFuture<'a, Result<Warmed, FetchError>> {
        async move {
            let warmed = warm::warm(&self.cache, image, name, platform, owner, progress).await?;
            self.note_manifest(&OPERATOR, (name, &image.reference, &Accept::anything()), &warmed.root).await;
            Ok(warmed)
        }
        .boxed()
    }

    /// Waits until the blob is in the cache.
    pub fn store_blob<'a>(
        &'a self,
        query: &'a Query,
        size: u64,
        room: Room,
    ) -> BoxFuture<'a, Result<(), FetchError>> {
        async move {
            let blob = Descriptor { digest: query.digest().clone(), size, platform: None, foreign: false };
            Fetch { cache: &self.cache, caller: &query.caller, name: &query.name }
                .store_blob(&blob, room, &Progress::default())
                .await
        }
        .boxed()
    }

    /// Whether a layer's blob is wanted for more than the pull: it is pinned, kept or bound for the bucket.
    pub async fn needs_blob(&self, query: &Query) -> bool {
        let records = self.cache.records();
        let was_public = records.was_public(&query.name).await;
        records.is_kept(&query.name)
            || self.uploads.as_ref().is_some_and(|uploads| uploads.takes(&query.caller, was_public))
            || self.cache.store().is_pinned(&query.key()).await
    }

    /// `caller` has been answered about a manifest. What follows from that runs in the background.
    pub async fn note_manifest(
        &self,
        caller: &Caller,
        asked: (&Name, &Reference, &Accept),
        answer: &ManifestAnswer,
    ) {
        self.retention.note_answer(caller, asked, answer).await;
        let (name, reference, accept) = asked;
        if let Some(uploads) = &self.uploads {
            uploads.note_manifest(caller, name, (reference, accept), &answer.digest);
        }
    }

    /// A client is being sent a whole blob.
    pub fn note_blob(&self, query: &Query) {
        if let Some(uploads) = &self.uploads {
            uploads.note_blob(&query.caller, &query.name, query.digest());
        }
    }
}
