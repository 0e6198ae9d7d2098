//! Manifests by digest. What a digest names never changes, so a stored one needs only a grant.

use std::sync::Arc;

use bytes::BytesMut;
use nearpull_oci::{Accept, Digest, MAX_MANIFEST_SIZE, Manifest};
use nearpull_store::Store;
use nearpull_upstream::{Error, SingleFlight};

use super::manifest_locks::ManifestLocks;
use crate::{
    access::{Access, Description, Grant, Mode, SendOptions},
    budget::Budget,
    fetch::{Failover, Fetcher, Part},
    outcome::{Outcome, SourceKind},
    query::Query,
    stats::Stats,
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
pub struct ManifestRequest {
    pub accept: Accept,
    pub with_body: bool,
    pub budget: Budget,
}

pub struct Digests {
    store: Arc<Store>,
    access: Arc<Access>,
    fetcher: Arc<Fetcher>,
    stats: Arc<Stats>,
    downloads: SingleFlight<Query, ManifestAnswer>,
    locks: ManifestLocks,
}

impl Digests {
    pub fn new(store: Arc<Store>, access: Arc<Access>, fetcher: Arc<Fetcher>, stats: Arc<Stats>) -> Self {
        Self {
            store,
            access,
            fetcher,
            stats,
            downloads: SingleFlight::default(),
            locks: ManifestLocks::default(),
        }
    }

    pub async fn has(&self, query: &Query) -> bool {
        self.store.peek_manifest(&query.key()).await.is_some()
    }

    pub async fn hit(
        self: &Arc<Self>,
        query: &Query,
        request: &ManifestRequest,
    ) -> Result<ManifestAnswer, Error> {
        let grant = self.authorize(query, request, |options| Mode::Records(&[], options)).await?;
        self.serve(&grant, Outcome::Hit, request).await
    }

    async fn authorize(
        &self,
        query: &Query,
        request: &ManifestRequest,
        mode: fn(SendOptions) -> Mode<'static>,
    ) -> Result<Grant, Error> {
        self.fetcher
            .retrying(&query.name, &request.budget, |options| self.access.authorize(query, mode(options)))
            .await
    }

    pub async fn miss(
        self: &Arc<Self>,
        query: &Query,
        request: &ManifestRequest,
    ) -> Result<ManifestAnswer, Error> {
        // A HEAD first also shows whether the repository is public, and so whose quota the GET may use.
        if !request.with_body || !self.access.is_open(&query.caller, &query.name).await {
            match self.authorize(query, request, Mode::Probe).await {
                Ok(grant) => return self.serve(&grant, Outcome::Hit, request).await,
                // Through an outage a mirror or a peer may still have it.
                Err(error) if error.is_outage() && self.fetcher.sources(query, true).await?.has_several() => {
                }
                Err(error) => return Err(error),
            }
        }
        self.download(query, None, request).await
    }

    /// The manifest that `grant` is for. `hit` is the outcome if it is stored.
    pub async fn serve(
        self: &Arc<Self>,
        grant: &Grant,
        hit: Outcome,
        request: &ManifestRequest,
    ) -> Result<ManifestAnswer, Error> {
        match self.at_hand(grant, hit).await {
            Some(answer) if answer.manifest.is_some() || !request.with_body => Ok(answer),
            _ => Box::pin(self.download(grant.query(), Some(grant.clone()), request)).await,
        }
    }

    /// What can be said of the manifest with no further request.
    pub async fn at_hand(&self, grant: &Grant, hit: Outcome) -> Option<ManifestAnswer> {
        if let Some(manifest) = grant.stored_manifest(&self.store).await {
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
        request: &ManifestRequest,
    ) -> Result<ManifestAnswer, Error> {
        let (this, own, request) = (self.clone(), query.clone(), request.clone());
        let download = || async move {
            request.budget.within(&own.name.registry, this.download_alone(&own, grant, &request)).await
        };
        self.downloads.share(query.clone(), download).await
    }

    async fn download_alone(
        &self,
        query: &Query,
        grant: Option<Grant>,
        request: &ManifestRequest,
    ) -> Result<ManifestAnswer, Error> {
        let _guard = self.locks.lock(query).await;
        // The download that this request would have shared may have ended just now.
        if self.has(query).await {
            let grant = self.authorize(query, request, |options| Mode::Records(&[], options)).await?;
            if let Some(manifest) = grant.stored_manifest(&self.store).await {
                return Ok(ManifestAnswer::of(outcome_of(&grant, Outcome::Hit), manifest));
            }
        }
        // Whatever this client takes: a digest has one form, and a registry may hide or convert what is not named.
        let accept = Accept::from_headers([Accept::anything().as_str(), request.accept.as_str()]);
        let sources = self.fetcher.sources(query, true).await?;
        let fetch = |options| self.fetch(&sources, query, grant.as_ref(), &accept, options);
        let (part, manifest) = self.fetcher.retrying(&query.name, &request.budget, fetch).await?;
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
        options: SendOptions,
    ) -> Result<(Part, Arc<Manifest>), Error> {
        loop {
            let mut part = sources.open(query, grant, (&[], accept), options).await?;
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
    if grant.is_stale() { Outcome::Stale } else { usually }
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
