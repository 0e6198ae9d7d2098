//! What tags resolve to: by the registry's answer, or by the records when it gives none.

use http::StatusCode;
use nearpull_oci::{Accept, Digest, Name, Reference, Tag};
use nearpull_policy::{Decision, Health, Record, RecordKey, Status, Visibility};
use nearpull_store::Confirmation;
use nearpull_upstream::Error;

use super::{
    Access, Evidence, Grant, SendOptions, clock,
    errors::{is_policy_block, withdraws_object},
};
use crate::query::Caller;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TagQuery {
    pub caller: Caller,
    pub name: Name,
    pub tag: Tag,
    pub accept: Accept,
    /// A HEAD is not enough.
    pub by_get: bool,
}

impl TagQuery {
    pub fn key(&self) -> RecordKey {
        RecordKey::tag(&self.tag, &self.accept)
    }
}

impl Access {
    /// Asks the registry, and returns a grant for the manifest that it names.
    pub async fn resolve(&self, query: &TagQuery, options: SendOptions) -> Result<Grant, Error> {
        let TagQuery { caller, name, tag, accept, by_get } = query;
        let (key, is_kept) = (query.key(), self.records.is_kept(name));
        let was_open = self.was_public(name).await
            || self.is_open(caller, name).await
            || (is_kept && self.records.was_shown_to_anyone(name, &key).await);
        let evidence =
            self.prober.manifest(caller, name, &Reference::Tag(tag.clone()), accept, *by_get, options).await;

        let has_changed = |known: &Digest| match &evidence {
            Ok(evidence) => evidence.query().digest() != known,
            Err(error) => is_policy_block(error) || (was_open && withdraws_object(error, caller, is_kept)),
        };
        if let Some(known) = self.last_resolution(query).await.filter(has_changed) {
            self.store.withdraw_confirmation(name, &key);
            // A policy blocks the image, and not just its tag.
            if evidence
                .as_ref()
                .is_err_and(|error| error.status().is_some_and(|it| it != StatusCode::NOT_FOUND))
            {
                let manifest = RecordKey::Manifest(known);
                let identity =
                    if caller.credential.is_some() { Visibility::Credential } else { Visibility::Anyone };
                self.records.deny(name, &manifest, Status::Refused, identity).await;
                self.store.withdraw_confirmation(name, &manifest);
            }
        }
        let evidence: Evidence = evidence?;
        let described = evidence.description().size.zip(evidence.description().media_type.clone());
        let grant = Grant::from_evidence(evidence);
        if let Some((size, media_type)) = described {
            self.note_resolution(query, &grant, media_type, size);
        }
        Ok(grant)
    }

    /// Stores that the tag has resolved to the manifest of `grant`.
    pub fn note_resolution(&self, query: &TagQuery, grant: &Grant, media_type: String, size: u64) {
        let status = Status::ResolvesTo { digest: grant.query().digest().clone(), media_type, size };
        let record = Record::own(&query.name, query.key(), status, grant.visibility(), clock::now());
        self.store.put_confirmation(Confirmation { record, size: None });
    }

    /// What the registry last told this node that the tag resolves to.
    pub async fn last_resolution(&self, query: &TagQuery) -> Option<Digest> {
        match self.store.confirmation(&query.name, &query.key()).await?.record.status {
            Status::ResolvesTo { digest, .. } => Some(digest),
            _ => None,
        }
    }

    /// The resolutions that may be served stale: the newest, and then the node's own if that differs. The manifest of
    /// each needs a grant still.
    pub async fn stale_resolutions(&self, query: &TagQuery, health: Health) -> Vec<Record> {
        let inquiry = self.inquiry(&query.caller, &query.name, query.key(), None);
        let pick = |records: &[Record]| match inquiry.decide(records, health) {
            Decision::Stale { record, .. } => Some(record.clone()),
            _ => None,
        };
        let mut records = self.gathered(&inquiry, health).await.records;
        let newest = pick(&records);
        records.retain(|it| !(it.is_relayed && it.is_confirmation()));
        let mut resolutions = Vec::from_iter(newest.into_iter().chain(pick(&records)));
        resolutions.dedup_by(|a, b| a.status == b.status);
        resolutions
    }

    /// A kept tag has been served although the registry no longer has it.
    pub async fn note_deleted_tag(&self, resolution: &Record) {
        self.records.deny(&resolution.name, &resolution.key, Status::Missing, resolution.visibility).await;
    }
}
