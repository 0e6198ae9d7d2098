//! The parts of the request path, wired together, and the entry points that the server calls.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::HeaderMap;
use nearpull_bucket::Bucket;
use nearpull_oci::{
    Accept, ByteRange, Digest, ImageRef, MAX_MANIFEST_SIZE, Manifest, Name, Platform, Reference,
    Repositories, Resource,
};
use nearpull_peers::Peers;
use nearpull_store::Store;
use nearpull_upstream::{Catalog, Error, Request};

use crate::{
    BlobAnswer, Caller, DownloadStatus, Images, Keep, Keeper, ManifestAnswer, Outcome, Sharing, Stats,
    WarmError, WarmProgress, Warmed,
    access::{self, Access, Authority, Sending, StandIn, Statements},
    budget::Budget,
    download::{Downloads, Limits},
    fetch::Fetcher,
    lookup::{Blobs, Manifests, ReadAhead},
    prefetch::{self, Expedited, Prefetcher},
    query::{Origin, Prefetch, Query},
    sharing::PeerStandIn,
    sources::SharedBucket,
    uploads::{self, BucketStandIn, Queue, Uploads},
    warm::{OPERATOR, Warmer},
};

#[derive(Debug, Clone)]
pub struct Settings {
    /// If absent, any.
    pub allowed_registries: Option<Repositories>,
    pub keep: Keep,
    pub read_ahead: bool,
    /// Downloads at once, for the node and for pods.
    pub fills: usize,
    pub pod_fills: usize,
    pub public_ttl: Duration,
    pub credential_ttl: Duration,
}

pub struct Cache {
    allowed_registries: Option<Repositories>,
    store: Arc<Store>,
    catalog: Arc<Catalog>,
    stats: Arc<Stats>,
    access: Arc<Access>,
    fetcher: Arc<Fetcher>,
    downloads: Arc<Downloads>,
    read_ahead: Arc<ReadAhead>,
    manifests: Arc<Manifests>,
    blobs: Arc<Blobs>,
    warmer: Arc<Warmer>,
    keeper: Keeper,
    images: Images,
    sharing: Option<Sharing>,
    uploads: Option<Arc<Uploads>>,
}

impl Cache {
    pub fn new(
        settings: Settings,
        store: Store,
        catalog: Arc<Catalog>,
        peers: Option<Arc<Peers>>,
        bucket: Option<Arc<Bucket>>,
    ) -> Arc<Self> {
        let Settings { allowed_registries, keep, read_ahead, fills, pod_fills, public_ttl, credential_ttl } =
            settings;
        let share_with_peers = peers.as_ref().is_some_and(|peers| peers.shares_private());
        let (store, stats) = (Arc::new(store), Arc::new(Stats::default()));

        let peer_stand_in = peers.clone().map(PeerStandIn::new);
        let mut stand_ins: Vec<Arc<dyn StandIn>> = Vec::new();
        stand_ins.extend(peer_stand_in.clone().map(|peers| peers as Arc<dyn StandIn>));
        let bucket =
            bucket.map(|bucket| BucketStandIn { shared: SharedBucket::new(bucket), queue: Queue::new() });
        stand_ins.extend(bucket.clone().map(|bucket| Arc::new(bucket) as Arc<dyn StandIn>));
        let statements = Statements::new(store.clone(), keep, stand_ins);

        let access = Access::new(
            access::Settings { public_ttl, credential_ttl, share_with_peers },
            store.clone(),
            catalog.clone(),
            statements.clone(),
        );
        let access = Arc::new(access);
        let shared_bucket = bucket.as_ref().map(|bucket| bucket.shared.clone());
        let fetcher = Arc::new(Fetcher::new(access.clone(), peers.clone(), shared_bucket, stats.clone()));
        let limits = Limits { node: fills, pods: pod_fills };
        let downloads = Arc::new(Downloads::new(limits, store.clone(), access.clone(), fetcher.clone()));
        let read_ahead = Arc::new(ReadAhead::new(
            read_ahead,
            store.clone(),
            catalog.clone(),
            access.clone(),
            downloads.clone(),
        ));
        let manifests = Arc::new(Manifests::new(
            store.clone(),
            catalog.clone(),
            access.clone(),
            fetcher.clone(),
            downloads.clone(),
            stats.clone(),
        ));
        let blobs = Arc::new(Blobs::new(
            store.clone(),
            catalog.clone(),
            access.clone(),
            fetcher.clone(),
            downloads.clone(),
            read_ahead.clone(),
        ));
        let stall_timeout = catalog.settings().defaults.tuning.stall_timeout;
        let warmer =
            Warmer::new(store.clone(), access.clone(), downloads.clone(), manifests.clone(), blobs.clone());
        let warmer = Arc::new(warmer);
        let uploads = bucket.map(|BucketStandIn { shared, queue }| {
            let (store, access, downloads) = (store.clone(), access.clone(), downloads.clone());
            let (blobs, warmer) = (blobs.clone(), warmer.clone());
            Uploads::new(queue, uploads::Parts { shared, store, access, downloads, blobs, warmer })
        });
        Arc::new(Self {
            uploads,
            keeper: Keeper::new(access.clone(), manifests.clone(), warmer.clone()),
            warmer,
            images: Images::new(store.clone(), statements),
            sharing: peer_stand_in.map(|peers| {
                Sharing::new(peers, store.clone(), access.clone(), downloads.clone(), stall_timeout)
            }),
            allowed_registries,
            store,
            catalog,
            stats,
            access,
            fetcher,
            downloads,
            read_ahead,
            manifests,
            blobs,
        })
    }

    pub async fn manifest(
        &self,
        caller: &Caller,
        name: &Name,
        reference: &Reference,
        accept: Accept,
        with_body: bool,
    ) -> Result<ManifestAnswer, Error> {
        self.check_allowed(name)?;
        let answer = self.manifests.get(caller, name, reference, accept.clone(), with_body).await?;
        self.note_answer(caller, (name, reference, &accept), &answer).await;
        answer.manifest.iter().for_each(|manifest| self.read_ahead.note_manifest(name, manifest));
        Ok(answer)
    }

    /// With no `ranges`, the whole blob.
    pub async fn blob(
        &self,
        caller: &Caller,
        name: &Name,
        digest: &Digest,
        ranges: &[ByteRange],
    ) -> Result<BlobAnswer, Error> {
        self.check_allowed(name)?;
        let answer = self.blobs.get(&Query::blob(caller, name, digest), ranges).await?;
        if let Some(uploads) = self.uploads.as_ref().filter(|_| ranges.is_empty()) {
            uploads.note_blob(caller, name, digest);
        }
        Ok(answer)
    }

    /// For a HEAD, which starts no download.
    pub async fn blob_size(
        &self,
        caller: &Caller,
        name: &Name,
        digest: &Digest,
    ) -> Result<(Outcome, Option<u64>), Error> {
        self.check_allowed(name)?;
        self.blobs.size(&Query::blob(caller, name, digest)).await
    }

    /// Forwards a request for a tag list or for referrers. The registry judges each one itself, and since a list may
    /// be open where the images are not, its answer is evidence of nothing. A mirror would list only what it holds.
    pub async fn list(
        &self,
        caller: &Caller,
        name: &Name,
        resource: Resource,
        query: &str,
    ) -> Result<(HeaderMap, Bytes), Error> {
        self.check_allowed(name)?;
        let request = &Request { query: query.into(), ..Request::get(&name.repository, resource) };
        let budget = Budget::for_lookup(&self.catalog.settings().of(&name.registry).tuning);
        let forward = |sending: Sending| async move {
            let (upstream, request) = (self.catalog.get(&name.registry).await?, sending.of(request.clone()));
            let registry = Authority::Registry(&upstream.registry);
            let mut response =
                self.access.authorities().send(registry, caller, name, &request).await?.response;
            let body = response.bytes(MAX_MANIFEST_SIZE).await?;
            Ok((response.headers, body))
        };
        budget.within(&name.registry, self.fetcher.retrying(name, &budget, forward)).await
    }

    /// Stores `image`, whose repository is really `name`. With an `owner` it is pinned, once it is whole.
    pub async fn warm(
        &self,
        image: &ImageRef,
        name: &Name,
        platform: Platform,
        owner: Option<&str>,
        progress: &WarmProgress,
    ) -> Result<Warmed, WarmError> {
        self.check_allowed(name)?;
        let warmed = self.warmer.warm(image, name, platform, owner, progress).await?;
        self.note_answer(&OPERATOR, (name, &image.reference, &Accept::anything()), &warmed.root).await;
        Ok(warmed)
    }

    pub fn prefetcher<'a>(&'a self, name: &'a Name, prefetch: Prefetch) -> Result<Prefetcher<'a>, Error> {
        self.check_allowed(name)?;
        let Self { access, manifests, blobs, warmer, .. } = self;
        let caller = Caller::anonymous(Origin::Prefetch(prefetch));
        Ok(Prefetcher { access, manifests, blobs, warmer, name, caller })
    }

    /// For a pull that waits for prefetched layers to be unpacked, and so does not ask for them itself.
    pub fn expedite(&self, name: &Name, manifest: &Manifest) -> Expedited {
        prefetch::expedite(&self.downloads, name, manifest)
    }

    /// Waits for the blobs that have arrived whole to be committed, and for the disk to have them.
    pub async fn settle(&self) {
        self.downloads.committed().await;
        let _ = self.store.flush().await;
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    pub fn images(&self) -> &Images {
        &self.images
    }

    pub fn keeper(&self) -> &Keeper {
        &self.keeper
    }

    pub fn sharing(&self) -> Option<&Sharing> {
        self.sharing.as_ref()
    }

    /// Present if there is a bucket.
    pub fn uploads(&self) -> Option<&Arc<Uploads>> {
        self.uploads.as_ref()
    }

    pub fn peers(&self) -> Option<&Arc<Peers>> {
        self.sharing().map(Sharing::peers)
    }

    /// Oldest first.
    pub fn downloads(&self) -> Vec<DownloadStatus> {
        self.downloads.status()
    }

    /// Starts what follows an answer about a manifest in the background.
    async fn note_answer(
        &self,
        caller: &Caller,
        asked: (&Name, &Reference, &Accept),
        answer: &ManifestAnswer,
    ) {
        self.keeper.note_answer(caller, asked, answer).await;
        let (name, reference, accept) = asked;
        if let Some(uploads) = &self.uploads {
            uploads.note_manifest(caller, name, (reference, accept), &answer.digest);
        }
    }

    fn check_allowed(&self, name: &Name) -> Result<(), Error> {
        match self.allowed_registries.as_ref().is_none_or(|allowed| allowed.contains(name)) {
            true => Ok(()),
            false => Err(Error::Forbidden(format!("{name} is not in allowed_registries").into())),
        }
    }
}
