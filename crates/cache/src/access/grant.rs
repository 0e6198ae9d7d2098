//! Permission for one caller to read one object under one repository's name. Only `access` makes one.

use std::{sync::Arc, time::Duration};

use nearpull_oci::Manifest;
use nearpull_policy::{Record, Visibility};
use nearpull_store::{Blob, Store};

use super::evidence::{Description, Evidence};
use crate::query::Query;

#[derive(Debug, Clone)]
pub struct Grant {
    query: Query,
    visibility: Visibility,
    /// The registry's answer, if it was asked for this grant.
    evidence: Option<Arc<Evidence>>,
    /// The size of the blob, where that is on record.
    size: Option<u64>,
    is_relayed: bool,
    is_stale: bool,
}

impl Grant {
    pub(super) fn from_evidence(evidence: Evidence) -> Self {
        let (query, visibility) = (evidence.query().clone(), evidence.visibility());
        Self {
            query,
            visibility,
            evidence: Some(Arc::new(evidence)),
            size: None,
            is_relayed: false,
            is_stale: false,
        }
    }

    pub(super) fn from_record(
        query: &Query,
        record: Option<&Record>,
        size: Option<u64>,
        is_stale: bool,
    ) -> Self {
        let (visibility, is_relayed) =
            record.map_or((Visibility::Node, false), |it| (it.visibility, it.is_relayed));
        Self { query: query.clone(), visibility, evidence: None, size, is_relayed, is_stale }
    }

    pub fn query(&self) -> &Query {
        &self.query
    }

    /// To whom the registry has given the object in this repository.
    pub fn visibility(&self) -> Visibility {
        self.visibility
    }

    /// The registry has given no answer now, or has deleted a kept image.
    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    pub fn description(&self) -> Option<&Description> {
        self.evidence.as_ref().map(|evidence| evidence.description())
    }

    pub fn size(&self) -> Option<u64> {
        self.description().and_then(|description| description.size).or(self.size)
    }

    /// Whether this opens a copy of that size, which did not come in the registry's own answer to this caller. Until
    /// its digest is checked, an answer about a blob may be about a gateway's page, and only the size tells.
    pub fn covers(&self, size: u64) -> bool {
        match &self.evidence {
            Some(evidence) if !evidence.is_proof() => evidence.description().size == Some(size),
            _ => self.size().is_none_or(|known| known == size),
        }
    }

    pub async fn stored_blob(&self, store: &Store) -> Option<Arc<Blob>> {
        // The store discards a file of another size than it is told, so only a proven size is passed on.
        let blob = store.blob(&self.query.key(), self.size).await?;
        self.covers(blob.size()).then_some(blob)
    }

    pub async fn stored_manifest(&self, store: &Store) -> Option<Arc<Manifest>> {
        let is_proven = self.evidence.as_ref().is_none_or(|evidence| evidence.is_proof());
        store.manifest(&self.query.key()).await.filter(|_| is_proven)
    }

    pub(super) fn evidence(&self) -> Option<&Evidence> {
        self.evidence.as_deref()
    }

    /// It rests on what a peer, the bucket or a running download has said.
    pub(super) fn is_relayed(&self) -> bool {
        self.is_relayed
    }

    pub(super) fn is_answered_within(&self, time: Duration) -> bool {
        self.evidence.as_ref().is_some_and(|evidence| evidence.age() < time)
    }
}
