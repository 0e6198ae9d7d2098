//! A tag is checked with the registry every time, by HEAD, which Docker Hub does not count.
//!
//! Its last known meaning is served only while the registry has said nothing, or for a kept image that it has deleted.
//! Once it has named a digest, that is the answer, however long the manifest then takes.

use std::{future::pending, sync::Arc, time::SystemTime};

use http::StatusCode;
use nearpull_oci::{Accept, Name, Tag};
use nearpull_store::{Note, Said, SeenBy, Statement, Store, Tagged, Topic};
use nearpull_upstream::{Attempt, Catalog, Error, Memo};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::debug;

use super::{
    ManifestAnswer,
    manifests::{ByDigest, Form},
};
use crate::{
    Outcome,
    access::{Access, Basis, Cause, Grant, Sending, Silence, is_policy_block, withdraws_object},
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

impl Check {
    fn new(caller: &Caller, name: &Name, tag: &Tag, form: &Form) -> Self {
        let (caller, name, tag, accept) = (caller.clone(), name.clone(), tag.clone(), form.accept.clone());
        Self { caller, name, tag, accept, by_get: false }
    }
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
        let check = Check::new(caller, name, tag, form);
        let in_silence = async {
            let (began, silences) = (Instant::now(), self.access.silences());
            let tuning = &self.catalog.settings().of(&name.registry).tuning;
            sleep(tuning.stale_after).await;
            let silence = Box::pin(self.silence_needed(name, tag, form)).await;
            sleep_until(began + silences.wait_for(silence, name, tuning)).await;
            silences.note(silence, name);
            match Box::pin(self.stale(&check, form, Cause::Outage)).await {
                Some(stale) => stale,
                None => pending().await,
            }
        };
        // If this gives up, the check goes on behind it, and the next request has the result.
        let checked = tokio::select! {
            biased;
            checked = self.check(&check, form) => checked,
            stale = in_silence => return Ok(stale),
        };
        if !checked.as_ref().is_err_and(Error::is_outage) {
            self.access.silences().end(name);
        }
        let grant = match checked {
            Ok(grant) => grant,
            Err(error) => {
                let Some(cause) = Cause::of(&error, caller) else { return Err(error) };
                return Box::pin(self.stale(&check, form, cause)).await.ok_or(error);
            }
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

    /// Asks the registry about a tag, only to have its answer on record.
    pub async fn refresh(
        self: &Arc<Self>,
        caller: &Caller,
        name: &Name,
        tag: &Tag,
        form: &Form,
    ) -> Result<(), Error> {
        self.check(&Check::new(caller, name, tag, form), form).await.map(drop)
    }

    async fn silence_needed(&self, name: &Name, tag: &Tag, form: &Form) -> Silence {
        let is_private = self.access.statements().keeps_private(name) && !self.access.was_public(name).await;
        if is_private || self.known(name, tag, form).await.is_none() { Silence::Long } else { Silence::Brief }
    }

    /// The last known answer, if the caller may have the manifest that it names.
    async fn stale(&self, check: &Check, form: &Form, cause: Cause) -> Option<ManifestAnswer> {
        let Check { caller, name, tag, accept, .. } = check;
        let topic = Topic::Tag { tag: tag.clone(), accept: accept.class() };
        let has_identity =
            caller.credential.is_some() || self.access.authorities().may_use_node(caller, name);
        let mut meanings = self.access.last_meanings(name, &topic, cause).await;
        meanings.retain(|meaning| match cause {
            Cause::Outage => true,
            Cause::Missing => meaning.to == SeenBy::Anyone || has_identity,
            Cause::Unauthorized => meaning.to == SeenBy::Anyone,
        });
        for (index, meaning) in meanings.iter().enumerate() {
            // A newer meaning takes the place of this node's own only if its manifest can be had.
            let form = Form { with_body: form.with_body || index + 1 < meanings.len(), ..form.clone() };
            if let Some(answer) = self.meant_by(meaning, caller, &form, cause).await {
                if cause != Cause::Outage {
                    self.access.note_deleted_tag(meaning).await;
                }
                debug!(image = %name, %tag, second_hand = meaning.is_second_hand, "serving a tag stale");
                return Some(answer);
            }
        }
        None
    }

    async fn meant_by(
        &self,
        meaning: &Statement,
        caller: &Caller,
        form: &Form,
        cause: Cause,
    ) -> Option<ManifestAnswer> {
        let Said::Means { digest, media_type, size } = meaning.said.clone() else { return None };
        let query = Query::manifest(caller, &meaning.name, &digest);
        // A registry that has only lost the tag still decides about the manifest.
        let basis = match cause {
            Cause::Outage => Basis::Outage,
            _ => Basis::Records(&[], Sending { attempt: Attempt::First, deadline: form.budget.deadline() }),
        };
        let grant = self.access.authorize(&query, basis).await.ok()?;
        let mut manifest = self.access.stored_manifest(&grant).await;
        // A HEAD is enough for a runtime that has the image.
        if manifest.is_none() && form.with_body {
            if !self.access.statements().matter_for(&query.name) {
                return None;
            }
            manifest = self.manifests.serve(&grant, Outcome::Stale, form).await.ok()?.manifest;
        }
        let described = ManifestAnswer { outcome: Outcome::Stale, digest, media_type, size, manifest: None };
        Some(manifest.map_or(described, |manifest| ManifestAnswer::of(Outcome::Stale, manifest)))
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
        let is_kept = self.access.statements().is_kept(name);
        let topic = Topic::Tag { tag: tag.clone(), accept: accept.class() };
        let was_open = self.access.was_public(name).await
            || self.access.is_open(caller, name).await
            || (is_kept && self.access.statements().was_shown_to_anyone(name, &topic).await);
        let resolve = |sending| self.access.resolve(caller, name, (tag, accept), *by_get, sending);
        let evidence = self.fetcher.retrying(name, &form.budget, resolve).await;
        let known = self.known(name, tag, form).await;
        let has_changed = |known: &Arc<Tagged>| match &evidence {
            Ok(evidence) => *evidence.query().digest() != known.digest,
            Err(error) => is_policy_block(error) || (was_open && withdraws_object(error, caller, is_kept)),
        };
        if let Some(known) = known.filter(has_changed) {
            self.store.withdraw_note(&known.key());
            // A policy blocks the image, and not just its tag.
            if evidence
                .as_ref()
                .is_err_and(|error| error.status().is_some_and(|it| it != StatusCode::NOT_FOUND))
            {
                self.access.withdraw(&Query::manifest(caller, name, &known.digest)).await;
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
        let tagged = Tagged { name, tag, accept, digest, media_type, size, checked: Some(SystemTime::now()) };
        let is_same = |known: Arc<Tagged>| {
            known.checked.is_some() && *known == Tagged { checked: known.checked, ..tagged.clone() }
        };
        // Among nodes the newest confirmation wins, so then each one is dated.
        if self.access.statements().matter_for(&check.name)
            || !self.known(&check.name, &check.tag, form).await.is_some_and(is_same)
        {
            self.store.put_note(tagged);
        }
    }
}
