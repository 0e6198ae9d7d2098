//! A request for a manifest. What a digest names never changes, so a stored one needs only a grant.

use std::sync::Arc;

use bytes::BytesMut;
use http::Method;
use nearpull_oci::{Accept, Digest, MAX_MANIFEST_SIZE, Manifest, Name, Reference};
use nearpull_store::Store;
use nearpull_upstream::{Catalog, Error, Memo, Request};

use super::{manifest_locks::ManifestLocks, tags::Tags};
use crate::{
    Outcome, SourceKind, Stats,
    access::{Access, Basis, Description, Grant, Sending},
    budget::Budget,
    download::Downloads,
    fetch::{Failover, Fetcher, Part},
    query::{Caller, Query},
};

#[derive(Clone)]
pub struct ManifestAnswer {
    pub outcome: Outcome,
    pub digest: Digest,
    pub media_type: String,
    pub size: u64,
    /// It may be absent for a HEAD: a runtime that already has the image must cost no download.
    pub manifest: Option<Arc<Manifest>>,
}

impl ManifestAnswer {
    pub(crate) fn of(outcome: Outcome, manifest: Arc<Manifest>) -> Self {
        let (digest, media_type) = (manifest.digest().clone(), manifest.media_type().to_owned());
        Self { outcome, digest, media_type, size: manifest.bytes().len() as u64, manifest: Some(manifest) }
    }
}

/// What a client wants of a manifest, beside its name.
#[derive(Clone)]
pub struct Form {
    pub accept: Accept,
    pub with_body: bool,
    pub budget: Budget,
}

/// Manifests by digest.
pub struct ByDigest {
    store: Arc<Store>,
    access: Arc<Access>,
    fetcher: Arc<Fetcher>,
    stats: Arc<Stats>,
    downloads: Memo<Query, ManifestAnswer>,
    locks: ManifestLocks,
}

pub struct Manifests {
    catalog: Arc<Catalog>,
    store: Arc<Store>,
    access: Arc<Access>,
    blob_downloads: Arc<Downloads>,
    by_digest: Arc<ByDigest>,
    tags: Arc<Tags>,
}

impl Manifests {
    pub fn new(
        store: Arc<Store>,
        catalog: Arc<Catalog>,
        access: Arc<Access>,
        fetcher: Arc<Fetcher>,
        blob_downloads: Arc<Downloads>,
        stats: Arc<Stats>,
    ) -> Self {
        let by_digest = Arc::new(ByDigest {
            store: store.clone(),
            access: access.clone(),
            fetcher: fetcher.clone(),
            stats,
            downloads: Memo::default(),
            locks: ManifestLocks::default(),
        });
        let tags =
            Arc::new(Tags::new(store.clone(), catalog.clone(), access.clone(), fetcher, by_digest.clone()));
        Self { catalog, store, access, blob_downloads, by_digest, tags }
    }

    pub async fn get(
        &self,
        caller: &Caller,
        name: &Name,
        reference: &Reference,
        accept: Accept,
        with_body: bool,
    ) -> Result<ManifestAnswer, Error> {
        let budget = Budget::for_lookup(&self.catalog.settings().of(&name.registry).tuning);
        let form = Form { accept, with_body, budget };
        let get = async {
            let head = || Request::manifest(Method::HEAD, &name.repository, reference.clone(), &form.accept);
            self.access.authorities().challenge_first(caller, name, head).await?;
            // Under load a new pull is better turned away at its manifest, where every client falls back.
            let check_load =
                || if self.blob_downloads.is_full(caller.origin) { Err(Error::Busy) } else { Ok(()) };
            match reference {
                Reference::Tag(tag) => {
                    if self.tags.known(name, tag, &form).await.is_none() {
                        check_load()?;
                    }
                    Box::pin(self.tags.get(caller, name, tag, &form)).await
                }
                Reference::Digest(digest) => {
                    let query = Query::manifest(caller, name, digest);
                    if self.store.peek_manifest(&query.key()).await.is_none() {
                        check_load()?;
                        return Box::pin(self.by_digest.miss(&query, &form)).await;
                    }
                    let grant = self
                        .by_digest
                        .authorize(&query, &form, |sending| Basis::Records(&[], sending))
                        .await?;
                    self.by_digest.serve(&grant, Outcome::Hit, &form).await
                }
            }
        };
        let answer = form.budget.within(&name.registry, get).await?;
        if let Some(manifest) = answer.manifest.as_ref().filter(|_| answer.outcome == Outcome::Stale) {
            self.access.note_last_known(name, manifest);
        }
        Ok(answer)
    }

    /// Asks the registry about a tag or a manifest, only to have its answer on record.
    pub async fn check(
        &self,
        caller: &Caller,
        name: &Name,
        reference: &Reference,
        accept: Accept,
    ) -> Result<(), Error> {
        let budget = Budget::for_lookup(&self.catalog.settings().of(&name.registry).tuning);
        match reference {
            Reference::Tag(tag) => {
                self.tags.refresh(caller, name, tag, &Form { accept, with_body: false, budget }).await
            }
            Reference::Digest(digest) => {
                let sending = Sending { attempt: budget.first_attempt(), deadline: budget.deadline() };
                self.access.check(&Query::manifest(caller, name, digest), sending).await
            }
        }
    }
}

impl ByDigest {
    async fn authorize(
        &self,
        query: &Query,
        form: &Form,
        basis: fn(Sending) -> Basis<'static>,
    ) -> Result<Grant, Error> {
        self.fetcher
            .retrying(&query.name, &form.budget, |sending| self.access.authorize(query, basis(sending)))
            .await
    }

    async fn miss(self: &Arc<Self>, query: &Query, form: &Form) -> Result<ManifestAnswer, Error> {
        // A HEAD first also shows whether the repository is public, and so whose quota the GET may use.
        if !form.with_body || !self.access.is_open(&query.caller, &query.name).await {
            match self.authorize(query, form, Basis::Probe).await {
                Ok(grant) => return self.serve(&grant, Outcome::Hit, form).await,
                // Through an outage a mirror or a peer may still have it.
                Err(error) if error.is_outage() && self.fetcher.sources(query, true).await?.has_several() => {
                }
                Err(error) => return Err(error),
            }
        }
        self.download(query, None, form).await
    }

    /// The manifest that `grant` is for. `hit` is the outcome if it is stored.
    pub async fn serve(
        self: &Arc<Self>,
        grant: &Grant,
        hit: Outcome,
        form: &Form,
    ) -> Result<ManifestAnswer, Error> {
        match self.at_hand(grant, hit).await {
            Some(answer) if answer.manifest.is_some() || !form.with_body => Ok(answer),
            _ => Box::pin(self.download(grant.query(), Some(grant.clone()), form)).await,
        }
    }

    /// What can be said of the manifest with no further request.
    pub async fn at_hand(&self, grant: &Grant, hit: Outcome) -> Option<ManifestAnswer> {
        if let Some(manifest) = self.access.stored_manifest(grant).await {
            return Some(ManifestAnswer::of(outcome_of(grant, hit), manifest));
        }
        let Query { name, .. } = grant.query();
        match grant.description()?.clone() {
            Description { manifest: Some(manifest), .. } => {
                self.stats.of(&name.registry).add_fetched(SourceKind::Registry, manifest.bytes().len());
                self.store.put_manifest(&name.registry, &manifest);
                Some(ManifestAnswer::of(Outcome::Stored(SourceKind::Registry), manifest))
            }
            Description { size, media_type, .. } => {
                let digest = grant.query().digest().clone();
                Some(ManifestAnswer {
                    outcome: Outcome::Passed,
                    digest,
                    media_type: media_type?,
                    size: size?,
                    manifest: None,
                })
            }
        }
    }

    /// Equal requests share one download.
    async fn download(
        self: &Arc<Self>,
        query: &Query,
        grant: Option<Grant>,
        form: &Form,
    ) -> Result<ManifestAnswer, Error> {
        let (this, own, form) = (self.clone(), query.clone(), form.clone());
        let download = || async move {
            form.budget.within(&own.name.registry, this.download_alone(&own, grant, &form)).await
        };
        self.downloads.share(query.clone(), download).await
    }

    async fn download_alone(
        &self,
        query: &Query,
        grant: Option<Grant>,
        form: &Form,
    ) -> Result<ManifestAnswer, Error> {
        let _guard = self.locks.lock(query).await;
        // The download that this request would have shared may have ended just now.
        if self.store.peek_manifest(&query.key()).await.is_some() {
            let grant = self.authorize(query, form, |sending| Basis::Records(&[], sending)).await?;
            if let Some(manifest) = self.access.stored_manifest(&grant).await {
                return Ok(ManifestAnswer::of(outcome_of(&grant, Outcome::Hit), manifest));
            }
        }
        // Whatever this client takes: a digest has one form, and a registry may hide or convert what is not named.
        let accept = Accept::from_headers([Accept::anything().as_str(), form.accept.as_str()]);
        let sources = self.fetcher.sources(query, true).await?;
        let fetch = |sending| self.fetch(&sources, query, grant.as_ref(), &accept, sending);
        let (part, manifest) = self.fetcher.retrying(&query.name, &form.budget, fetch).await?;
        self.store.put_manifest(&query.name.registry, &manifest);
        self.access.confirm(&part.opened.grant, manifest.bytes().len() as u64).await;
        sources.note_complete();
        Ok(ManifestAnswer::of(outcome_of(&part.opened.grant, Outcome::Stored(part.kind)), manifest))
    }

    /// From the first source that sends it whole and right.
    async fn fetch(
        &self,
        sources: &Failover,
        query: &Query,
        grant: Option<&Grant>,
        accept: &Accept,
        sending: Sending,
    ) -> Result<(Part, Arc<Manifest>), Error> {
        loop {
            let mut part = sources.open(query, grant, (&[], accept), sending).await?;
            let manifest = read_all(&mut part).await.and_then(|bytes| {
                let manifest =
                    Manifest::new(bytes.freeze(), part.opened.media_type.as_deref(), Some(query.digest()));
                let wrong = |error| Error::WrongContent(format!("the {}: {error}", part.opened.from).into());
                manifest.map_err(wrong).inspect_err(|error| sources.note_mismatch(error))
            });
            match manifest {
                Ok(manifest) => return Ok((part, Arc::new(manifest))),
                Err(error) if !sources.note_failure(&part, &error) => return Err(error),
                Err(_) => {}
            }
        }
    }
}

fn outcome_of(grant: &Grant, usually: Outcome) -> Outcome {
    if grant.is_last_known() { Outcome::Stale } else { usually }
}

async fn read_all(part: &mut Part) -> Result<BytesMut, Error> {
    let mut all =
        BytesMut::with_capacity(part.opened.extent.size().map_or(0, |size| size.min(64 << 10) as usize));
    while let Some(chunk) = part.next().await? {
        if all.len() + chunk.len() > MAX_MANIFEST_SIZE {
            let message =
                format!("the {} sent more than the limit of {MAX_MANIFEST_SIZE} bytes", part.opened.from);
            return Err(Error::WrongContent(message.into()));
        }
        all.extend_from_slice(&chunk);
    }
    Ok(all)
}
