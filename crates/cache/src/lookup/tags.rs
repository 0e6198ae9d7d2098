//! A tag is checked with the registry every time, by HEAD, which Docker Hub does not count.
//!
//! Its last known meaning is served only while the registry has said nothing. Once it has named a digest, that is the
//! answer, however long the manifest then takes.

use std::sync::Arc;

use http::StatusCode;
use nearpull_oci::{Accept, Name, Tag};
use nearpull_store::{Note, Store, Tagged};
use nearpull_upstream::{Attempt, Catalog, Error, Memo};
use tokio::time::timeout;
use tracing::debug;

use super::{
    ManifestAnswer,
    manifests::{ByDigest, Form},
};
use crate::{
    Outcome,
    access::{Access, Basis, Grant, Sending, withdraws_object},
    fetch::Fetcher,
    query::{Caller, Origin, Query},
};

pub struct Tags {
    store: Arc<Store>,
    catalog: Arc<Catalog>,
    access: Arc<Access>,
    fetcher: Arc<Fetcher>,
    manifests: Arc<ByDigest>,
    checks: Memo<Check, Grant>,
}

/// A question to the registry, which equal requests share.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Check {
    caller: Caller,
    name: Name,
    tag: Tag,
    accept: Accept,
    by_get: bool,
}

impl Tags {
    pub fn new(
        store: Arc<Store>,
        catalog: Arc<Catalog>,
        access: Arc<Access>,
        fetcher: Arc<Fetcher>,
        manifests: Arc<ByDigest>,
    ) -> Self {
        Self { store, catalog, access, fetcher, manifests, checks: Memo::default() }
    }

    pub async fn get(
        self: &Arc<Self>,
        caller: &Caller,
        name: &Name,
        tag: &Tag,
        form: &Form,
    ) -> Result<ManifestAnswer, Error> {
        let check = Check {
            caller: caller.clone(),
            name: name.clone(),
            tag: tag.clone(),
            accept: form.accept.clone(),
            by_get: false,
        };
        let mut checked = std::pin::pin!(self.check(&check, form));
        // If this gives up, the check goes on behind it, and the next request has the result.
        let early =
            timeout(self.catalog.settings().of(&name.registry).tuning.stale_after, &mut checked).await.ok();
        if early.as_ref().is_none_or(|result| result.as_ref().is_err_and(Error::is_outage))
            && let Some(stale) = self.stale(&check, form).await
        {
            debug!(image = %name, %tag, "serving a tag stale");
            return Ok(stale);
        }
        let grant = match early {
            Some(result) => result?,
            None => checked.await?,
        };
        let answer = match self.manifests.serve(&grant, Outcome::Revalidated, form).await {
            // Quay knows a manifest that it has converted by its tag only.
            Err(error)
                if matches!(error.status(), Some(StatusCode::NOT_FOUND | StatusCode::UNAUTHORIZED)) =>
            {
                let grant = self.check(&Check { by_get: true, ..check.clone() }, form).await?;
                self.manifests.serve(&grant, Outcome::Revalidated, form).await?
            }
            answer => answer?,
        };
        if grant.description().is_some_and(|it| it.size.is_none() || it.media_type.is_none()) {
            self.remember(&check, form, &answer).await;
        }
        Ok(answer)
    }

    pub async fn known(&self, name: &Name, tag: &Tag, form: &Form) -> Option<Arc<Tagged>> {
        self.store.note(&Tagged::key_of(name, tag, &form.accept.class())).await
    }

    /// The last known answer. A private one is never given: only the registry knows who may have it now.
    async fn stale(&self, check: &Check, form: &Form) -> Option<ManifestAnswer> {
        let known = self.known(&check.name, &check.tag, form).await?;
        let query = Query::manifest(&check.caller, &check.name, &known.digest);
        let grant = self.access.authorize(&query, Basis::Outage).await.ok()?;
        let Tagged { digest, media_type, size, .. } = (*known).clone();
        let manifest = self.access.stored_manifest(&grant).await;
        // A HEAD is enough for a runtime that has the image.
        (manifest.is_some() || !form.with_body).then_some(ManifestAnswer {
            outcome: Outcome::Stale,
            digest,
            media_type,
            size,
            manifest,
        })
    }

    /// Resolves a tag and records the result, whether or not a client still waits for it.
    async fn check(self: &Arc<Self>, check: &Check, form: &Form) -> Result<Grant, Error> {
        let (tags, own, form) = (self.clone(), check.clone(), form.clone());
        let resolve =
            || async move { form.budget.within(&own.name.registry, tags.resolve(&own, &form)).await };
        self.checks.share(check.clone(), resolve).await
    }

    async fn resolve(&self, check: &Check, form: &Form) -> Result<Grant, Error> {
        let Check { caller, name, tag, accept, by_get } = check;
        let was_open = self.access.was_public(name).await || self.access.is_open(caller, name).await;
        let resolve = |sending| self.access.resolve(caller, name, (tag, accept), *by_get, sending);
        let evidence = self.fetcher.retrying(name, &form.budget, resolve).await;
        let known = self.known(name, tag, form).await;
        let has_changed = |known: &Arc<Tagged>| match &evidence {
            Ok(evidence) => *evidence.query().digest() != known.digest,
            Err(error) => was_open && withdraws_object(error, caller),
        };
        if let Some(known) = known.filter(has_changed) {
            self.store.withdraw_note(&known.key());
            // A policy blocks the image, and not just its tag.
            if evidence.as_ref().is_err_and(
                |error| matches!(error, Error::Status { status, .. } if *status != StatusCode::NOT_FOUND),
            ) {
                self.access.withdraw(&Query::manifest(caller, name, &known.digest));
            }
        }

        let query = evidence.as_ref().map_err(Clone::clone)?.query().clone();
        let grant = self.access.authorize(&query, Basis::Evidence(evidence?.into())).await?;
        if let Some((size, media_type)) =
            grant.description().and_then(|it| it.size.zip(it.media_type.clone()))
        {
            let digest = query.digest().clone();
            self.remember(
                check,
                form,
                &ManifestAnswer { outcome: Outcome::Passed, digest, media_type, size, manifest: None },
            )
            .await;
        }
        // A caller with a login shows nothing of whether others need one, which an outage would have to know.
        if caller.credential.is_some() && self.catalog.settings().of(&name.registry).challenge_first {
            let (access, deadline) = (self.access.clone(), form.budget.deadline());
            let query = Query { caller: Caller::anonymous(Origin::Remote), ..query };
            let sending = Sending { attempt: Attempt::First, deadline };
            tokio::spawn(async move { access.authorize(&query, Basis::Records(&[], sending)).await });
        }
        Ok(grant)
    }

    async fn remember(&self, check: &Check, form: &Form, answer: &ManifestAnswer) {
        let ManifestAnswer { digest, media_type, size, .. } = answer.clone();
        let (name, tag, accept) = (check.name.clone(), check.tag.clone(), check.accept.class());
        let tagged = Tagged { name, tag, accept, digest, media_type, size };
        if self.known(&check.name, &check.tag, form).await.as_deref() != Some(&tagged) {
            self.store.put_note(tagged);
        }
    }
}
