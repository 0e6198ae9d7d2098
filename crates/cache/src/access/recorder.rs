//! Turns a registry's answers into records.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::StatusCode;
use nearpull_oci::Name;
use nearpull_policy::{Login, Record, RecordKey, Status, Visibility};
use nearpull_store::{Confirmation, Store};
use nearpull_upstream::{Error, ExpiringMap, Identity};

use super::{
    clock,
    errors::{is_policy_block, status_of, withdraws_object},
    evidence::{Evidence, visibility_of},
    logins::{Holder, Logins},
    records::Records,
    verifiers::LoginVerifiers,
};
use crate::query::Query;

const REMEMBERED: usize = 4096;
const LONGEST_DOWNLOAD: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Clone, Copy)]
pub struct Ttls {
    pub public: Duration,
    pub credential: Duration,
}

pub struct Recorder {
    ttls: Ttls,
    store: Arc<Store>,
    records: Arc<Records>,
    logins: Logins,
    verifiers: Arc<LoginVerifiers>,
    /// When an anonymous request was last refused. A download that began before may end after.
    closed: ExpiringMap<Name, SystemTime>,
}

impl Recorder {
    pub fn new(ttls: Ttls, store: Arc<Store>, records: Arc<Records>) -> Self {
        let verifiers = LoginVerifiers::new(store.clone(), records.clone());
        Self { ttls, store, records, verifiers, logins: Logins::new(), closed: ExpiringMap::new(REMEMBERED) }
    }

    pub(super) fn ttls(&self) -> Ttls {
        self.ttls
    }

    pub fn verifiers(&self) -> &Arc<LoginVerifiers> {
        &self.verifiers
    }

    pub(super) fn login(&self, holder: Holder, name: &Name, key: &RecordKey) -> Login {
        self.logins.get(holder, name, if let RecordKey::Blob(digest) = key { Some(digest) } else { None })
    }

    /// Whether the registry has lately accepted `holder` for the whole repository.
    pub(super) fn is_accepted(&self, holder: Holder, name: &Name) -> bool {
        self.logins.get(holder, name, None).accepted.is_some()
    }

    pub(super) async fn was_public(&self, name: &Name) -> bool {
        self.records.was_public(name).await
    }

    /// Records what `evidence` proves, if anything. A manifest opens its repository, and a blob only itself.
    pub(super) async fn note_evidence(&self, evidence: &Evidence) {
        if !evidence.is_proof() {
            return;
        }
        let (query, at) = (evidence.query(), clock::now() - evidence.age());
        let name = &query.name;
        match Holder::of(evidence.identity()) {
            Some(holder) => {
                // A public repository accepts logins that it would not once it is private.
                if query.is_manifest() && self.records.keeps_private(name) && !self.was_public(name).await {
                    self.verifiers.note(evidence.identity(), name, query.record_key(), true);
                }
                let blob = (!query.is_manifest()).then(|| query.digest());
                self.logins.accept(
                    holder,
                    name,
                    blob,
                    at,
                    self.ttls.credential.saturating_sub(evidence.age()),
                );
            }
            None if self.closed.get(name).is_some_and(|closed| at < closed) => {}
            None => self.note_public(query, at).await,
        }
        let link = Record::own(name, query.record_key(), Status::Present, evidence.visibility(), at);
        self.note_link(link, evidence.description().size.unwrap_or_default()).await;
    }

    /// Stores that a repository has an object of `size` bytes, unless the stored record says as much.
    pub(super) async fn note_link(&self, record: Record, size: u64) {
        let says_as_much = |Confirmation { record: old, .. }| {
            let is_recent = old.at >= record.at || (!record.key.is_blob() && self.is_recent(&old));
            old.visibility > record.visibility || (old.visibility == record.visibility && is_recent)
        };
        if !self.store.confirmation(&record.name, &record.key).await.is_some_and(says_as_much) {
            self.store.put_confirmation(Confirmation { record, size: Some(size) });
        }
    }

    /// The registry has refused `identity`.
    pub(super) async fn note_refusal(&self, name: &Name, identity: &Identity) {
        if let Some(holder) = Holder::of(identity) {
            return self.logins.refuse(holder, name);
        }
        self.closed.insert(name.clone(), clock::now(), LONGEST_DOWNLOAD);
        self.records.deny(name, &RecordKey::Repository, Status::Refused, Visibility::Anyone).await;
        if self.was_public(name).await {
            self.store.withdraw_confirmation(name, &RecordKey::Repository);
        }
    }

    /// The registry has told `identity` that a tag or an object is missing or blocked. What it tells a stranger says
    /// nothing of what others may read.
    pub(super) async fn note_denial(&self, name: &Name, key: &RecordKey, error: &Error, identity: &Identity) {
        let Some(status) = status_of(error) else { return };
        let has_read =
            |it: Holder| self.verifiers.last_answer(&it, name) == Some(true) || self.is_accepted(it, name);
        let is_stranger = Holder::of(identity).is_some_and(|it| !has_read(it));
        if is_stranger && !is_policy_block(error) {
            return;
        }
        let (visibility, is_final) =
            (visibility_of(identity), status == Status::Refused || !self.records.is_kept(name));
        self.records.deny(name, key, status, visibility).await;
        if is_final
            && !key.is_tag()
            && (visibility != Visibility::Anyone || self.records.was_shown_to_anyone(name, key).await)
        {
            self.store.withdraw_confirmation(name, key);
        }
    }

    /// A check of an object that was on record has failed, for a caller to whom its repository was open.
    pub(super) async fn note_failed_check(&self, query: &Query, error: &Error, was_public: bool) {
        if withdraws_object(error, &query.caller, self.records.is_kept(&query.name)) {
            self.store.withdraw_confirmation(&query.name, &query.record_key());
        }
        // The repository may have turned private at a registry that hides those behind 404.
        if was_public && error.status() == Some(StatusCode::NOT_FOUND) {
            self.note_refusal(&query.name, &Identity::Anonymous).await;
        }
    }

    async fn note_public(&self, query: &Query, at: SystemTime) {
        let status = if query.is_manifest() { Status::Present } else { Status::ServesBlobs };
        let says_as_much = |Confirmation { record: old, .. }| match status {
            Status::Present => old.status == Status::Present && self.is_recent(&old),
            // Downloads end out of order, and the record dates from the first that was asked for.
            _ => old.status == Status::Present || old.at <= Some(at),
        };
        if !self.store.confirmation(&query.name, &RecordKey::Repository).await.is_some_and(says_as_much) {
            let record = Record::own(&query.name, RecordKey::Repository, status, Visibility::Anyone, at);
            self.store.put_confirmation(Confirmation { record, size: None });
        }
    }

    /// Such a record is not written again, or every request would be a write.
    fn is_recent(&self, record: &Record) -> bool {
        let age = record.at.and_then(|at| clock::now().duration_since(at).ok());
        age.is_some_and(|age| age < self.ttls.public / 10)
    }
}
