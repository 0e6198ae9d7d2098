//! Authorization. The registry decides who may read; this asks it, and remembers the answer for a short while.
//!
//! [`Access::authorize`] is the only maker of a [`Grant`], and content is read only through one.

mod authority;
mod decision;
mod evidence;
mod mirror_backoff;
mod probe;
mod quota;
mod records;

use std::{sync::Arc, time::Duration};

pub use authority::{Answer, Authorities, Authority};
use decision::Decision;
pub use evidence::{Description, Evidence, Witness};
use http::StatusCode;
use nearpull_oci::{Accept, Manifest, Name, Reference, Tag};
use nearpull_store::{Blob, SeenBy, Store};
use nearpull_upstream::{Attempt, Catalog, Error, Memo, Request, Side};
use probe::Prober;
use records::Records;
use tokio::time::{Instant, timeout};

use crate::query::{Caller, Origin, Query};

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub public_ttl: Duration,
    pub credential_ttl: Duration,
    /// Whether private images cross between nodes.
    pub share_with_peers: bool,
}

/// How a request to an upstream server is to be sent.
#[derive(Debug, Clone, Copy)]
pub struct Sending {
    pub attempt: Attempt,
    pub deadline: Instant,
}

impl Sending {
    pub fn of(self, request: Request) -> Request {
        Request { attempt: self.attempt, deadline: Some(self.deadline), ..request }
    }
}

/// What a request for a grant rests on.
pub enum Basis<'a> {
    /// What is on record, and the registry's answer now if that is too little. Grants that a running download of the
    /// object holds may be offered: they show which repositories have it.
    Records(&'a [Grant], Sending),
    /// The same, with a peer's word that the repository has the object.
    PeerLink(SeenBy, Sending),
    /// What is on record, for a request from a peer. Nobody is asked.
    Peer(&'a [Grant]),
    /// The registry's answer now, whatever is on record.
    Probe(Sending),
    /// An answer that has just come.
    Evidence(Box<Evidence>),
    /// What was public when the registry last answered. Nobody is asked.
    Outage,
}

/// Permission for one caller to read one object under one repository's name.
#[derive(Debug, Clone)]
pub struct Grant {
    query: Query,
    seen_by: SeenBy,
    /// The registry's answer, if it was asked for this grant.
    evidence: Option<Arc<Evidence>>,
    /// The size of the blob, where that is on record.
    size: Option<u64>,
    /// It rests on the word of a peer or of a running download, and not on a stored link.
    is_second_hand: bool,
}

impl Grant {
    pub fn query(&self) -> &Query {
        &self.query
    }

    /// To whom the registry has shown the object in this repository.
    pub fn seen_by(&self) -> SeenBy {
        self.seen_by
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
}

pub struct Access {
    settings: Settings,
    store: Arc<Store>,
    catalog: Arc<Catalog>,
    records: Arc<Records>,
    authorities: Arc<Authorities>,
    prober: Arc<Prober>,
    probes: Memo<Query, Evidence>,
}

impl Access {
    pub fn new(settings: Settings, store: Arc<Store>, catalog: Arc<Catalog>) -> Self {
        let records = Arc::new(Records::new(settings, store.clone()));
        let authorities = Arc::new(Authorities::new(settings, catalog.clone(), records.clone()));
        let prober = Arc::new(Prober::new(store.clone(), records.clone(), authorities.clone()));
        Self { settings, store, catalog, records, authorities, prober, probes: Memo::default() }
    }

    pub fn authorities(&self) -> &Authorities {
        &self.authorities
    }

    /// Decides whether the caller of `query` may read its object under its name.
    pub async fn authorize(&self, query: &Query, basis: Basis<'_>) -> Result<Grant, Error> {
        let from_evidence = |evidence: Evidence| match evidence.query() == query {
            true => Ok(Grant {
                query: query.clone(),
                seen_by: evidence.seen_by(),
                evidence: Some(Arc::new(evidence)),
                size: None,
                is_second_hand: false,
            }),
            false => Err(Error::broken("the registry's answer is about another request")),
        };
        let link_among = |grants: &[Grant]| {
            let here =
                grants.iter().filter(|it| it.query.name == query.name && it.query.object == query.object);
            here.map(Grant::seen_by).max()
        };
        let (second_hand, sending) = match basis {
            Basis::Evidence(evidence) => return from_evidence(*evidence),
            Basis::Probe(sending) => return from_evidence(self.probe(query, sending).await?),
            Basis::Records(earlier, sending) => {
                if let Some(own) = earlier.iter().find(|grant| grant.query == *query && self.is_fresh(grant))
                {
                    return Ok(own.clone());
                }
                (link_among(earlier), Some(sending))
            }
            Basis::Peer(earlier) => (link_among(earlier), None),
            Basis::PeerLink(seen_by, sending) => (Some(seen_by), Some(sending)),
            Basis::Outage => (None, None),
        };

        let known = self
            .records
            .known(query, self.authorities.may_use_node(&query.caller, &query.name), second_hand)
            .await;
        let settings = self.catalog.settings().of(&query.name.registry);
        let from_records = || Grant {
            query: query.clone(),
            seen_by: known.link.map_or(SeenBy::Node, |link| link.seen_by.unwrap_or(SeenBy::Node)),
            evidence: None,
            size: known.link.and_then(|link| link.size),
            is_second_hand: known.link.is_some_and(|link| link.is_second_hand),
        };
        let decision = match query.caller.origin {
            Origin::Peer => decision::for_peer(&known, self.settings.share_with_peers),
            _ if sending.is_none() => decision::in_outage(&known, settings.challenge_first),
            _ => decision::for_caller(&known, settings.challenge_first),
        };
        match (decision, sending) {
            (Decision::Allow, _) => Ok(from_records()),
            (_, None) => Err(Error::Forbidden(format!("{} is not known to be public", query.name).into())),
            (Decision::Ask, Some(sending)) => from_evidence(self.probe(query, sending).await?),
            (Decision::Recheck, Some(sending)) => {
                let patience = settings.tuning.stale_after;
                let probe = timeout(patience, self.probe(query, sending)).await;
                match probe.unwrap_or_else(|_| Err(Error::timeout(&query.name.registry, patience))) {
                    Ok(evidence) => from_evidence(evidence),
                    Err(error) if self.records.holds_through(query, &known, &error).await => {
                        Ok(from_records())
                    }
                    Err(error) => Err(error),
                }
            }
        }
    }

    /// Asks the registry what `tag` means to this caller, by HEAD unless that says too little or `by_get` is set.
    pub async fn resolve(
        &self,
        caller: &Caller,
        name: &Name,
        (tag, accept): (&Tag, &Accept),
        by_get: bool,
        sending: Sending,
    ) -> Result<Evidence, Error> {
        self.prober.manifest(caller, name, &Reference::Tag(tag.clone()), accept, by_get, sending).await
    }

    /// The stored blob that `grant` is for.
    pub async fn stored_blob(&self, grant: &Grant) -> Option<Arc<Blob>> {
        // The store discards a file of another size than it is told, so only a proven size is passed on.
        let blob = self.store.blob(&grant.query.key(), grant.size).await?;
        grant.covers(blob.size()).then_some(blob)
    }

    /// The stored manifest that `grant` is for.
    pub async fn stored_manifest(&self, grant: &Grant) -> Option<Arc<Manifest>> {
        let is_proven = grant.evidence.as_ref().is_none_or(|evidence| evidence.is_proof());
        self.store.manifest(&grant.query.key()).await.filter(|_| is_proven)
    }

    /// Records what `grant` rests on, now that an object of `size` bytes has matched the digest.
    pub async fn confirm(&self, grant: &Grant, size: u64) {
        match &grant.evidence {
            Some(evidence) => {
                if let Some(proof) = evidence.borne_out_by(size) {
                    self.records.note(&proof).await;
                }
            }
            None if grant.is_second_hand => self.records.note_link(&grant.query, grant.seen_by, size).await,
            None => {}
        }
    }

    /// Whether the whole repository is known to be open to this caller.
    pub async fn is_open(&self, caller: &Caller, name: &Name) -> bool {
        self.records.is_open(caller, name, self.authorities.may_use_node(caller, name)).await
    }

    /// Whether the repository was public when the registry last answered.
    pub async fn was_public(&self, name: &Name) -> bool {
        self.records.public(name).await.is_some()
    }

    /// The registry has blocked the object, so it is not served again until the registry has been asked.
    pub fn withdraw(&self, query: &Query) {
        self.records.withdraw_link(query);
    }

    /// Whether the registry has answered for this repository just now, and so is at worst slow.
    pub fn has_answered(&self, name: &Name) -> bool {
        self.authorities.has_answered(name)
    }

    async fn probe(&self, query: &Query, sending: Sending) -> Result<Evidence, Error> {
        let (prober, own) = (self.prober.clone(), query.clone());
        Box::pin(self.probes.share(query.clone(), || async move { prober.object(&own, sending).await })).await
    }

    fn is_fresh(&self, grant: &Grant) -> bool {
        let lifetime = self.settings.credential_ttl.min(self.settings.public_ttl);
        grant.evidence.as_ref().is_some_and(|evidence| evidence.age() < lifetime)
    }
}

/// Whether `error` says that the object is gone or blocked, rather than something about this caller's login.
pub fn withdraws_object(error: &Error, caller: &Caller) -> bool {
    match error {
        Error::Refused(refusal) => refusal.status == StatusCode::FORBIDDEN && caller.credential.is_none(),
        _ => error.side() == Side::Caller,
    }
}
