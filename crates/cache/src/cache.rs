//! The parts of the request path, wired together, and its entry points.
//!
//! The entry points return boxed futures, or their code would be generated again in every crate that awaits them.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::HeaderMap;
use nearpull_oci::{
    Accept, ByteRange, Digest, MAX_MANIFEST_SIZE, Manifest, Name, Reference, Repositories, Resource,
};
use nearpull_peers::Peers;
use nearpull_store::{Blob, Key, Store};
use nearpull_upstream::{Error, Request, Upstreams};

use crate::{
    access::{Access, Authorities, Authority, Keep, RecordSource, Recorder, Records, SendOptions, Ttls},
    bandwidth::{Bandwidth, Rate},
    budget::Budget,
    download::{DownloadHandle, DownloadStatus, Downloads, Limits, Purpose},
    fetch::{Demand, Fetcher, Priority, Unpacked},
    lookup::{BlobAnswer, Blobs, Digests, ManifestAnswer, Manifests, ReadAhead, Tags},
    outcome::Outcome,
    query::{Caller, Origin, Query},
    sharing::{PeerRecords, Sharing},
    sources::SharedBucket,
    stats::Stats,
};

type Answer<'a, T> = BoxFuture<'a, Result<T, Error>>;

#[derive(Debug, Clone)]
pub struct Settings {
    /// If absent, any.
    pub allowed_registries: Option<Repositories>,
    pub keep: Keep,
    pub read_ahead: bool,
    /// Downloads at once, for the node and for pods.
    pub fills: usize,
    pub pod_fills: usize,
    /// For all that comes from registries, mirrors and the bucket.
    pub bandwidth: Option<Rate>,
    pub public_ttl: Duration,
    pub credential_ttl: Duration,
}

pub struct Cache {
    allowed_registries: Option<Repositories>,
    bandwidth: Option<Rate>,
    store: Arc<Store>,
    upstreams: Arc<Upstreams>,
    stats: Arc<Stats>,
    records: Arc<Records>,
    authorities: Arc<Authorities>,
    access: Arc<Access>,
    fetcher: Arc<Fetcher>,
    downloads: Arc<Downloads>,
    read_ahead: Arc<ReadAhead>,
    manifests: Manifests,
    blobs: Blobs,
    sharing: Option<Sharing>,
}

/// Keeps some downloads at the runtime's priority.
#[derive(Default)]
pub struct PriorityBoost {
    _handles: Vec<DownloadHandle>,
}

impl Cache {
    /// A `bucket` comes as a source of content and a source of records.
    pub fn new(
        settings: Settings,
        store: Store,
        upstreams: Arc<Upstreams>,
        peers: Option<Arc<Peers>>,
        bucket: Option<(Arc<SharedBucket>, Arc<dyn RecordSource>)>,
    ) -> Arc<Self> {
        let Settings {
            allowed_registries,
            keep,
            read_ahead,
            fills,
            pod_fills,
            bandwidth,
            public_ttl,
            credential_ttl,
        } = settings;
        let (store, stats) = (Arc::new(store), Arc::new(Stats::default()));
        let (bucket, bucket_records) = bucket.unzip();
        let peer_records = peers.clone().map(PeerRecords::new);
        let sources = peer_records.iter().map(|it| it.clone() as Arc<dyn RecordSource>).chain(bucket_records);

        let records = Records::new(store.clone(), keep, sources.collect());
        let ttls = Ttls { public: public_ttl, credential: credential_ttl };
        let recorder = Arc::new(Recorder::new(ttls, store.clone(), records.clone()));
        let authorities = Arc::new(Authorities::new(upstreams.clone(), recorder.clone()));
        let shares_private = peers.as_ref().is_some_and(|peers| peers.shares_private());
        let access = Access::new(
            shares_private,
            store.clone(),
            upstreams.clone(),
            records.clone(),
            recorder,
            authorities.clone(),
        );
        let access = Arc::new(access);

        let fetcher = Arc::new(Fetcher::new(
            access.clone(),
            authorities.clone(),
            peers,
            bucket,
            stats.clone(),
            bandwidth.map(Bandwidth::new),
        ));
        let limits = Limits { node: fills, pods: pod_fills };
        let downloads = Arc::new(Downloads::new(limits, store.clone(), access.clone(), fetcher.clone()));
        let read_ahead =
            ReadAhead::new(read_ahead, store.clone(), upstreams.clone(), access.clone(), downloads.clone());
        let read_ahead = Arc::new(read_ahead);
        let digests = Arc::new(Digests::new(store.clone(), access.clone(), fetcher.clone(), stats.clone()));
        let manifests = Manifests {
            upstreams: upstreams.clone(),
            access: access.clone(),
            authorities: authorities.clone(),
            blob_downloads: downloads.clone(),
            tags: Arc::new(Tags::new(upstreams.clone(), access.clone(), fetcher.clone(), digests.clone())),
            digests,
        };
        let blobs = Blobs::new(
            store.clone(),
            upstreams.clone(),
            access.clone(),
            authorities.clone(),
            fetcher.clone(),
            downloads.clone(),
            read_ahead.clone(),
        );
        let stall_timeout = upstreams.settings().defaults.tuning.stall_timeout;
        let sharing = peer_records.map(|peers| {
            Sharing::new(
                peers,
                store.clone(),
                access.clone(),
                records.clone(),
                downloads.clone(),
                stall_timeout,
            )
        });
        Arc::new(Self {
            allowed_registries,
            bandwidth,
            store,
            upstreams,
            stats,
            records,
            authorities,
            access,
            fetcher,
            downloads,
            read_ahead,
            manifests,
            blobs,
            sharing,
        })
    }

    pub fn manifest<'a>(
        &'a self,
        caller: &'a Caller,
        name: &'a Name,
        reference: &'a Reference,
        accept: Accept,
        with_body: bool,
    ) -> Answer<'a, ManifestAnswer> {
        async move {
            self.check_allowed(name)?;
            self.access.ask_for_login(caller, name).await?;
            let answer = self.manifests.get(caller, name, reference, accept, with_body).await?;
            if matches!(caller.origin, Origin::Node | Origin::Remote | Origin::Pod) {
                answer.manifest.iter().for_each(|manifest| self.read_ahead.note_manifest(name, manifest));
            }
            Ok(answer)
        }
        .boxed()
    }

    /// With no `ranges`, the whole blob.
    pub fn blob<'a>(&'a self, query: &'a Query, ranges: &'a [ByteRange]) -> Answer<'a, BlobAnswer> {
        async move {
            self.check_allowed(&query.name)?;
            self.access.ask_for_login(&query.caller, &query.name).await?;
            self.blobs.get(query, ranges).await
        }
        .boxed()
    }

    /// The whole of a blob that no client waits for, and so may queue for long.
    pub fn blob_in_background<'a>(
        &'a self,
        query: &'a Query,
        claimed_size: u64,
        purpose: Purpose,
    ) -> Answer<'a, BlobAnswer> {
        async move {
            self.check_allowed(&query.name)?;
            self.blobs.get_in_background(query, claimed_size, purpose).await
        }
        .boxed()
    }

    /// Looks among the peers for the archive that a blob inflates to. `None` if there are none, or the blob is here.
    pub fn unpacked<'a>(&'a self, query: &'a Query, diff_id: &'a Digest) -> BoxFuture<'a, Option<Unpacked>> {
        async move {
            let sharing = self.sharing().filter(|_| self.check_allowed(&query.name).is_ok())?;
            let is_here = self.downloads.get(&query.key()).is_some_and(|it| !it.is_through_window())
                || self.store.has_blob(&query.key()).await;
            if is_here || !sharing.peers().any_reachable().await {
                return None;
            }
            let sources = self.fetcher.sources_of_unpacked(query, diff_id).await.ok()?;
            let tuning = self.upstreams.settings().of(&query.name.registry).tuning;
            let unpacked = Unpacked::open(self.access.clone(), sources, query.clone(), tuning).await;
            unpacked.grant().into_iter().for_each(|grant| sharing.note_receiving(grant));
            Some(unpacked)
        }
        .boxed()
    }

    /// For a HEAD, which starts no download.
    pub fn blob_size<'a>(&'a self, query: &'a Query) -> Answer<'a, (Outcome, Option<u64>)> {
        async move {
            self.check_allowed(&query.name)?;
            self.access.ask_for_login(&query.caller, &query.name).await?;
            self.blobs.size(query).await
        }
        .boxed()
    }

    pub fn stored_blob<'a>(&'a self, query: &'a Query) -> Answer<'a, Option<Arc<Blob>>> {
        async move {
            let budget = self.blobs.budget(query);
            let stored = budget.within(&query.name.registry, self.blobs.stored(query, &budget)).await?;
            Ok(stored.map(|(blob, _)| blob))
        }
        .boxed()
    }

    /// Forwards a request for a tag list or for referrers. The registry judges each one itself, and since a list may
    /// be open where the images are not, its answer is evidence of nothing. A mirror would list only what it holds.
    pub fn list<'a>(
        &'a self,
        caller: &'a Caller,
        name: &'a Name,
        resource: Resource,
        query: &'a str,
    ) -> Answer<'a, (HeaderMap, Bytes)> {
        async move {
            self.check_allowed(name)?;
            let request = &Request { query: query.into(), ..Request::get(&name.repository, resource) };
            let budget = Budget::for_lookup(&self.upstreams.settings().of(&name.registry).tuning);
            let forward = |options: SendOptions| async move {
                let (upstream, request) =
                    (self.upstreams.get(&name.registry).await?, options.apply(request.clone()));
                let registry = Authority::Registry(&upstream.registry);
                let mut response = self.authorities.send(registry, caller, name, &request).await?.response;
                let body = response.bytes(MAX_MANIFEST_SIZE).await?;
                Ok((response.headers, body))
            };
            budget.within(&name.registry, self.fetcher.retrying(name, &budget, forward)).await
        }
        .boxed()
    }

    /// Asks the registry about a tag or a manifest, only to have its answer on record.
    pub fn check_reference<'a>(
        &'a self,
        caller: &'a Caller,
        name: &'a Name,
        reference: &'a Reference,
        accept: Accept,
    ) -> Answer<'a, ()> {
        self.manifests.check(caller, name, reference, accept).boxed()
    }

    /// The same for any object.
    pub fn check<'a>(&'a self, query: &'a Query) -> Answer<'a, ()> {
        self.access.check(query, self.blobs.budget(query).first_options()).boxed()
    }

    /// Whether this manifest was public when the registry last answered, or is kept from a time when it was.
    pub fn is_public<'a>(&'a self, name: &'a Name, manifest: &'a Digest) -> BoxFuture<'a, bool> {
        self.access.is_public(name, manifest).boxed()
    }

    /// Whether the node's identity may open private content to this caller.
    pub fn may_use_node(&self, caller: &Caller, name: &Name) -> bool {
        self.authorities.may_use_node(caller, name)
    }

    /// For a pull that waits for prefetched layers to be unpacked, and so does not ask for them itself. It starts no
    /// download.
    pub fn boost(&self, name: &Name, manifest: &Manifest) -> PriorityBoost {
        let layers = manifest.contents().layers.iter();
        let running = layers.filter_map(|it| self.downloads.get(&Key::blob(&name.registry, &it.digest)));
        // Others are wanted by a client already, or are read-ahead, which must stay within its allowance.
        let prefetched = running.filter(|download| download.is_prefetched());
        let demand = Demand { priority: Priority::Runtime, until: u64::MAX };
        PriorityBoost { _handles: prefetched.map(|download| download.want(demand)).collect() }
    }

    /// Lets a running download do without its file, should the runtime have to wait for that.
    pub fn make_copy_optional(&self, blob: &Key) {
        self.downloads.get(blob).iter().for_each(|download| download.make_copy_optional());
    }

    /// Whether a blob is on disk, once its download has ended if there is one.
    pub async fn is_stored(&self, blob: &Key) -> bool {
        if let Some(download) = self.downloads.get(blob) {
            self.downloads.ended(&download).await;
        }
        self.store.has_blob(blob).await
    }

    /// Whether the blob is stored, and the registry is known to have it in that repository. It authorizes nobody.
    pub async fn has_linked_blob(&self, query: &Query) -> bool {
        self.is_stored(&query.key()).await
            && self.store.confirmation(&query.name, &query.record_key()).await.is_some()
    }

    /// Waits until nothing is being downloaded for the repository.
    pub async fn idle(&self, name: &Name) {
        self.downloads.idle(name).await;
    }

    /// Waits for the blobs that have arrived whole to be committed, and for the disk to have them.
    pub async fn settle(&self) {
        tokio::join!(self.downloads.committed(), self.access.settle());
        let _ = self.store.flush().await;
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn upstreams(&self) -> &Upstreams {
        &self.upstreams
    }

    pub fn bandwidth(&self) -> Option<Rate> {
        self.bandwidth
    }

    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    pub fn records(&self) -> &Records {
        &self.records
    }

    pub fn sharing(&self) -> Option<&Sharing> {
        self.sharing.as_ref()
    }

    pub fn peers(&self) -> Option<&Arc<Peers>> {
        self.sharing().map(Sharing::peers)
    }

    /// Oldest first.
    pub fn downloads(&self) -> Vec<DownloadStatus> {
        self.downloads.status()
    }

    pub fn check_allowed(&self, name: &Name) -> Result<(), Error> {
        match self.allowed_registries.as_ref().is_none_or(|allowed| allowed.contains(name)) {
            true => Ok(()),
            false => Err(Error::Forbidden(format!("{name} is not in allowed_registries").into())),
        }
    }
}
