//! A tag is checked with the registry every time, by HEAD, which Docker Hub does not count.
//!
//! It is served stale only while the registry has said nothing, or for a kept image that the registry has deleted.
//! Once the registry has named a digest, that is the answer, however long the manifest then takes.

use std::sync::Arc;

use http::StatusCode;
use nearpull_policy::{Health, Record, Status};
use nearpull_upstream::{Error, SingleFlight, Upstreams};
use tracing::debug;

use super::digests::{Digests, ManifestAnswer, ManifestRequest};
use crate::{
    access::{Access, Grant, Mode, TagQuery, Winner},
    fetch::Fetcher,
    outcome::Outcome,
    query::{Caller, Origin, Query, Unasked},
};

pub struct Tags {
    upstreams: Arc<Upstreams>,
    access: Arc<Access>,
    fetcher: Arc<Fetcher>,
    digests: Arc<Digests>,
    checks: SingleFlight<TagQuery, Grant>,
}

impl Tags {
    pub fn new(
        upstreams: Arc<Upstreams>,
        access: Arc<Access>,
        fetcher: Arc<Fetcher>,
        digests: Arc<Digests>,
    ) -> Self {
        Self { upstreams, access, fetcher, digests, checks: SingleFlight::default() }
    }

    pub async fn get(
        self: &Arc<Self>,
        query: &TagQuery,
        request: &ManifestRequest,
    ) -> Result<ManifestAnswer, Error> {
        let stale = |health| {
            Box::pin(async move {
                let answer = self.stale(query, request, health).await?;
                // The repository may have turned private, and then a pod with the right secret gets what the tag means now.
                let may_be_private =
                    health == Health::Unauthorized && query.caller.unasked == Some(Unasked::Containerd);
                Some(if may_be_private {
                    Err(Error::LoginWanted(format!("{} is no longer public", query.name).into()))
                } else {
                    Ok(answer)
                })
            })
        };
        // If the records win, the check goes on behind them, and the next request has its result.
        let subject = (&query.caller, &query.name, &query.key());
        let grant = match self.access.race(subject, self.check(query, request), stale).await? {
            Winner::Registry(grant) => grant,
            Winner::Records(answer) => return answer,
        };
        let answer = match self.digests.serve(&grant, Outcome::Revalidated, request).await {
            // Quay knows a manifest that it has converted by its tag only.
            Err(error)
                if matches!(error.status(), Some(StatusCode::NOT_FOUND | StatusCode::UNAUTHORIZED)) =>
            {
                let grant = self.check(&TagQuery { by_get: true, ..query.clone() }, request).await?;
                return self.digests.serve(&grant, Outcome::Revalidated, request).await;
            }
            answer => answer?,
        };
        if grant.description().is_some_and(|it| it.size.is_none() || it.media_type.is_none()) {
            self.access.note_resolution(query, &grant, answer.media_type.clone(), answer.size);
        }
        Ok(answer)
    }

    /// Resolves a tag and records the result, whether or not a client still waits for it. Equal requests share it.
    pub async fn check(
        self: &Arc<Self>,
        query: &TagQuery,
        request: &ManifestRequest,
    ) -> Result<Grant, Error> {
        let (tags, own, request) = (self.clone(), query.clone(), request.clone());
        let resolve =
            || async move { request.budget.within(&own.name.registry, tags.resolve(&own, &request)).await };
        self.checks.share(query.clone(), resolve).await
    }

    async fn resolve(&self, query: &TagQuery, request: &ManifestRequest) -> Result<Grant, Error> {
        let resolve = |options| self.access.resolve(query, options);
        let grant = self.fetcher.retrying(&query.name, &request.budget, resolve).await?;
        // A caller with a login shows nothing of whether others need one, which an outage would have to know.
        if query.caller.credential.is_some()
            && self.upstreams.settings().of(&query.name.registry).challenge_first
        {
            let (access, options) = (self.access.clone(), request.budget.first_options());
            let anonymous = Query { caller: Caller::anonymous(Origin::Remote), ..grant.query().clone() };
            tokio::spawn(async move { access.authorize(&anonymous, Mode::Records(&[], options)).await });
        }
        Ok(grant)
    }

    /// The last known answer, if the caller may have the manifest that it names.
    async fn stale(
        &self,
        query: &TagQuery,
        request: &ManifestRequest,
        health: Health,
    ) -> Option<ManifestAnswer> {
        let resolutions = self.access.stale_resolutions(query, health).await;
        let is_deleted = health.silence().is_none();
        for (index, resolution) in resolutions.iter().enumerate() {
            // A newer resolution takes the place of this node's own only if its manifest can be had.
            let with_body = request.with_body || index + 1 < resolutions.len();
            let request = ManifestRequest { with_body, ..request.clone() };
            if let Some(answer) = self.manifest_of(resolution, &query.caller, &request, is_deleted).await {
                if is_deleted {
                    self.access.note_deleted_tag(resolution).await;
                }
                debug!(image = %query.name, tag = %query.tag, relayed = resolution.is_relayed, "serving a tag stale");
                return Some(answer);
            }
        }
        None
    }

    async fn manifest_of(
        &self,
        resolution: &Record,
        caller: &Caller,
        request: &ManifestRequest,
        is_deleted: bool,
    ) -> Option<ManifestAnswer> {
        let Status::ResolvesTo { digest, media_type, size } = resolution.status.clone() else { return None };
        // A registry that has only lost the tag still decides about the manifest.
        let mode =
            if is_deleted { Mode::Records(&[], request.budget.first_options()) } else { Mode::Offline(&[]) };
        let grant =
            self.access.authorize(&Query::manifest(caller, &resolution.name, &digest), mode).await.ok()?;
        let answer = match self.digests.at_hand(&grant, Outcome::Stale).await {
            Some(answer) if answer.manifest.is_some() => answer,
            _ if request.with_body => self.digests.serve(&grant, Outcome::Stale, request).await.ok()?,
            // A HEAD is enough for a runtime that has the image.
            _ => ManifestAnswer { outcome: Outcome::Stale, digest, media_type, size, manifest: None },
        };
        Some(ManifestAnswer { outcome: Outcome::Stale, ..answer })
    }
}
