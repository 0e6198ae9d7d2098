//! What registries have said, to whom, and when.
//!
//! That a repository is public and that it has an object are notes in the store. That a credential was accepted is
//! kept in memory only.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use nearpull_oci::{Digest, Name};
use nearpull_store::{BlobLink, Key, ManifestLink, Public, PublicProof, Said, Seen, SeenBy, Store, Topic};
use nearpull_upstream::{Credential, Error, ExpiringMap, Identity};

use super::{
    Evidence, Settings, Statements,
    decision::{Known, Link, Publicity},
    last_known::{is_policy_block, said_by},
};
use crate::query::{Caller, Object, Query};

const REMEMBERED: usize = 4096;
/// How long one unanswered check stands for the next ones, so that in an outage not every layer waits.
const OUTAGE_GRACE: Duration = Duration::from_secs(10);
const LONGEST_DOWNLOAD: Duration = Duration::from_secs(24 * 3600);
const READERS_LAST: Duration = Duration::from_secs(365 * 24 * 3600);

/// An identity that a registry has accepted.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Holder {
    /// By its fingerprint.
    Credential(Digest),
    Node,
}

impl Holder {
    fn of(identity: &Identity) -> Option<Self> {
        match identity {
            Identity::Anonymous => None,
            Identity::Caller { credential, .. } => Some(Self::Credential(credential.fingerprint())),
            Identity::ClientAuth | Identity::Node => Some(Self::Node),
        }
    }
}

pub struct Records {
    settings: Settings,
    store: Arc<Store>,
    statements: Arc<Statements>,
    /// Those that have read a kept private repository, long after that has ceased to open anything.
    readers: ExpiringMap<(Holder, Name), ()>,
    /// For a whole repository, or for one blob of it.
    accepted: ExpiringMap<(Holder, Name, Option<Digest>), ()>,
    outages: ExpiringMap<Name, ()>,
    /// When an anonymous request was last refused. A download that began before may end after.
    closed: ExpiringMap<Name, SystemTime>,
}

/// A time in the future counts as long ago.
fn age(time: SystemTime) -> Duration {
    time.elapsed().unwrap_or(Duration::MAX)
}

impl Records {
    pub fn new(settings: Settings, store: Arc<Store>, statements: Arc<Statements>) -> Self {
        let (accepted, outages, closed) =
            (ExpiringMap::new(REMEMBERED), ExpiringMap::new(REMEMBERED), ExpiringMap::new(REMEMBERED));
        Self { settings, store, statements, readers: ExpiringMap::new(REMEMBERED), accepted, outages, closed }
    }

    /// `second_hand` is a link that is not on record here, and is used if the one on record says less and the
    /// registry has never denied the object to this node.
    pub async fn known(&self, query: &Query, may_use_node: bool, second_hand: Option<SeenBy>) -> Known {
        let Query { caller, name, .. } = query;
        let (seen, mut link) = self.stored_link(query).await.unzip();
        if second_hand > link.and_then(|link| link.seen_by)
            && !self.statements.has_denied(name, &query.topic()).await
        {
            let must_be_fresh = query.is_manifest();
            link = Some(Link {
                seen_by: second_hand,
                is_fresh: false,
                must_be_fresh,
                is_second_hand: true,
                size: None,
            });
        }
        let public = self.public(name).await.and_then(|note| match note.proof {
            None => Some(Publicity::Unproven),
            Some(PublicProof::Manifest) if age(note.checked) < self.settings.public_ttl => {
                Some(Publicity::Fresh)
            }
            Some(PublicProof::Manifest) => Some(Publicity::Lapsed),
            Some(PublicProof::Blobs) => {
                let is_this_one = |seen: &Seen| seen.by == SeenBy::Anyone && seen.at >= note.checked;
                seen.flatten().filter(is_this_one).map(|_| Publicity::Lapsed)
            }
        });
        let accepts = |holder: Holder| {
            [None, Some(query.digest().clone())]
                .into_iter()
                .any(|blob| self.accepted.contains(&(holder.clone(), name.clone(), blob)))
        };
        Known {
            public,
            credential: caller
                .credential
                .as_ref()
                .is_some_and(|it| accepts(Holder::Credential(it.fingerprint()))),
            node: may_use_node && accepts(Holder::Node),
            link,
            is_in_outage: self.outages.contains(name),
        }
    }

    pub async fn is_open(&self, caller: &Caller, name: &Name, may_use_node: bool) -> bool {
        let accepts = |holder| self.accepted.contains(&(holder, name.clone(), None));
        let is_fresh = |note: Arc<Public>| {
            note.proof == Some(PublicProof::Manifest) && age(note.checked) < self.settings.public_ttl
        };
        self.public(name).await.is_some_and(is_fresh)
            || caller.credential.as_ref().is_some_and(|it| accepts(Holder::Credential(it.fingerprint())))
            || (may_use_node && accepts(Holder::Node))
    }

    pub fn accepts_node(&self, name: &Name) -> bool {
        self.accepted.contains(&(Holder::Node, name.clone(), None))
    }

    /// Whether the registry has let this credential, or with none the node's identity, read the repository.
    pub fn has_read(&self, credential: Option<&Credential>, name: &Name) -> bool {
        let holder = credential.map_or(Holder::Node, |it| Holder::Credential(it.fingerprint()));
        self.is_reader(holder, name)
    }

    fn is_reader(&self, holder: Holder, name: &Name) -> bool {
        self.accepted.contains(&(holder.clone(), name.clone(), None))
            || self.readers.contains(&(holder, name.clone()))
    }

    pub async fn public(&self, name: &Name) -> Option<Arc<Public>> {
        self.store.note(&Public::key_of(name)).await
    }

    pub async fn link(&self, query: &Query) -> Option<Link> {
        self.stored_link(query).await.map(|(_, link)| link)
    }

    /// Whether what was `known` still opens the object, now that checking it has ended in `error`.
    pub async fn holds_through(&self, query: &Query, known: &Known, error: &Error) -> bool {
        // The check may have got as far as a refusal of the anonymous request.
        if !error.is_outage() || self.public(&query.name).await.is_none() {
            return false;
        } else if matches!(error, Error::WrongContent(_)) {
            // This may be the very page that misled 0.1.0.
            return known.public != Some(Publicity::Unproven)
                && known.link.is_some_and(|it| it.seen_by.is_some());
        }
        self.outages.insert(query.name.clone(), (), OUTAGE_GRACE.min(self.settings.public_ttl));
        true
    }

    /// Records what `evidence` proves, if anything.
    ///
    /// A manifest opens its repository. A blob opens only itself, since anyone who has seen a gateway's page can ask
    /// for it by its digest, and then the page is the object asked for.
    pub async fn note(&self, evidence: &Evidence) {
        if !evidence.is_proof() {
            return;
        }
        let (query, at) = (evidence.query(), SystemTime::now() - evidence.age());
        self.outages.remove(&query.name);
        match Holder::of(evidence.identity()) {
            Some(holder) => {
                if query.is_manifest() && self.statements.keeps_private(&query.name) {
                    self.readers.insert((holder.clone(), query.name.clone()), (), READERS_LAST);
                }
                let blob = (!query.is_manifest()).then(|| query.digest().clone());
                let lifetime = self.settings.credential_ttl.saturating_sub(evidence.age());
                self.accepted.insert((holder, query.name.clone(), blob), (), lifetime);
            }
            None if self.closed.get(&query.name).is_some_and(|closed| at < closed) => {}
            None => self.note_public(query, at).await,
        }
        let size = evidence.description().size.unwrap_or_default();
        self.put_link(query, Seen { by: evidence.seen_by(), at }, size).await;
    }

    /// Records a link that a peer or a download has vouched for. It has no date, and so is never fresh.
    pub async fn note_link(&self, query: &Query, by: SeenBy, size: u64) {
        self.put_link(query, Seen { by, at: SystemTime::UNIX_EPOCH }, size).await;
    }

    /// The registry has refused `identity`.
    pub async fn note_refusal(&self, name: &Name, identity: &Identity) {
        match Holder::of(identity) {
            Some(holder) => {
                self.accepted.retain(|(known, repository, _)| (known, repository) != (&holder, name));
                self.readers.remove(&(holder, name.clone()));
            }
            None => {
                self.closed.insert(name.clone(), SystemTime::now(), LONGEST_DOWNLOAD);
                self.statements.note_denial(name, &Topic::Repository, Said::Refused, SeenBy::Anyone).await;
                if self.public(name).await.is_some() {
                    self.store.withdraw_note(&Public::key_of(name));
                }
            }
        }
    }

    /// The registry has told `identity` that a tag or an object is missing or blocked. What it tells a stranger says
    /// nothing of what others may read.
    pub async fn note_denial(&self, name: &Name, topic: &Topic, error: &Error, identity: &Identity) {
        let Some(said) = said_by(error).filter(|_| self.statements.matter_for(name)) else { return };
        let to = match Holder::of(identity) {
            None => SeenBy::Anyone,
            Some(holder) if !self.is_reader(holder.clone(), name) && !is_policy_block(error) => return,
            Some(Holder::Credential(_)) => SeenBy::Credential,
            Some(Holder::Node) => SeenBy::Node,
        };
        let link = match topic {
            Topic::Manifest(digest) => Some(ManifestLink::key_of(name, digest)),
            Topic::Blob(digest) => Some(BlobLink::key_of(name, digest)),
            Topic::Repository | Topic::Tag { .. } => None,
        };
        let is_final = said == Said::Refused || !self.statements.is_kept(name);
        self.statements.note_denial(name, topic, said, to).await;
        if let Some(link) = link.filter(|_| is_final)
            && (to != SeenBy::Anyone || self.statements.was_shown_to_anyone(name, topic).await)
        {
            self.store.withdraw_note(&link);
        }
    }

    pub fn withdraw_link(&self, query: &Query) {
        self.store.withdraw_note(&link_key(query));
    }

    async fn note_public(&self, query: &Query, checked: SystemTime) {
        let (before, name) = (self.public(&query.name).await, query.name.clone());
        let is_recent = |note: &Public| {
            note.proof == Some(PublicProof::Manifest) && age(note.checked) < self.settings.public_ttl / 10
        };
        match (query.is_manifest(), before) {
            // Not a write for every request.
            (true, Some(note)) if is_recent(&note) => {}
            (true, _) => self.store.put_note(Public { name, checked, proof: Some(PublicProof::Manifest) }),
            // Downloads end out of order, and the note dates from the first that was asked for.
            (false, Some(note)) if note.proof != Some(PublicProof::Blobs) || note.checked <= checked => {}
            (false, _) => self.store.put_note(Public { name, checked, proof: Some(PublicProof::Blobs) }),
        }
    }

    async fn put_link(&self, query: &Query, seen: Seen, size: u64) {
        let says_as_much = |old: Seen| {
            let is_recent =
                old.at >= seen.at || (query.is_manifest() && age(old.at) < self.settings.public_ttl / 10);
            old.by > seen.by || (old.by == seen.by && is_recent)
        };
        if self.stored_link(query).await.and_then(|(seen, _)| seen).is_some_and(says_as_much) {
            return;
        }
        let (name, seen) = (query.name.clone(), Some(seen));
        match query.object.clone() {
            Object::Blob(digest) => self.store.put_note(BlobLink { name, digest, size, seen }),
            Object::Manifest(digest) => self.store.put_note(ManifestLink { name, digest, seen }),
        }
    }

    async fn stored_link(&self, query: &Query) -> Option<(Option<Seen>, Link)> {
        let key = link_key(query);
        let (seen, size) = match query.object {
            Object::Blob(_) => {
                let note = self.store.note::<BlobLink>(&key).await?;
                (note.seen, note.seen.map(|_| note.size))
            }
            Object::Manifest(_) => (self.store.note::<ManifestLink>(&key).await?.seen, None),
        };
        let link = Link {
            seen_by: seen.map(|seen| seen.by),
            is_fresh: seen.is_some_and(|seen| age(seen.at) < self.settings.public_ttl),
            must_be_fresh: query.is_manifest(),
            is_second_hand: false,
            size,
        };
        Some((seen, link))
    }
}

fn link_key(query: &Query) -> Key {
    match &query.object {
        Object::Blob(digest) => BlobLink::key_of(&query.name, digest),
        Object::Manifest(digest) => ManifestLink::key_of(&query.name, digest),
    }
}
