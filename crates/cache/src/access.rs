//! Authorization. The registry decides who may read; this asks it, and remembers the answer for a short while.
//!
//! [`Access::authorize`] is the only maker of a [`Grant`], and content is read only through one.

mod authority;
mod decision;
mod evidence;
mod fallback;
mod last_known;
mod mirror_backoff;
mod probe;
mod quota;
mod records;
mod silence;
mod stand_in;
mod statements;

use std::{future::pending, sync::Arc, time::Duration};

pub use authority::{Answer, Authorities, Authority};
use decision::Decision;
pub use evidence::{Description, Evidence, Witness};
use fallback::{Fallback, Occasion};
use http::StatusCode;
pub use last_known::{Cause, is_policy_block};
use nearpull_oci::{Accept, Digest, Manifest, Name, Reference, Tag};
use nearpull_store::{Blob, Said, SeenBy, Statement, Store, Topic};
use nearpull_upstream::{Attempt, Catalog, Error, Memo, Request, Side};
use probe::Prober;
use records::Records;
pub use silence::{Silence, Silences};
pub use stand_in::{Keep, Removal, StandIn};
pub use statements::Statements;
use tokio::time::{Instant, sleep, sleep_until, timeout};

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
    /// The registry's answer now, whatever is on record. For a manifest, its last known one if it gives none.
    Probe(Sending),
    /// An answer that has just come.
    Evidence(Box<Evidence>),
    /// What the registry last said, to this node or to a stand-in. The registry is not asked.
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
    /// It rests on a statement: the registry has given no answer now, or has deleted a kept image.
    is_last_known: bool,
}

impl Grant {
    pub fn query(&self) -> &Query {
        &self.query
    }

    /// To whom the registry has shown the object in this repository.
    pub fn seen_by(&self) -> SeenBy {
        self.seen_by
    }

    pub fn is_last_known(&self) -> bool {
        self.is_last_known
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

/// A registry's yes.
enum Answered {
    Now(Box<Evidence>),
    Earlier(Box<Statement>),
}

pub struct Access {
    settings: Settings,
    store: Arc<Store>,
    catalog: Arc<Catalog>,
    records: Arc<Records>,
    authorities: Arc<Authorities>,
    prober: Arc<Prober>,
    probes: Memo<Query, Evidence>,
    statements: Arc<Statements>,
    fallback: Fallback,
    silences: Silences,
}

impl Access {
    pub fn new(
        settings: Settings,
        store: Arc<Store>,
        catalog: Arc<Catalog>,
        statements: Arc<Statements>,
    ) -> Self {
        let records = Arc::new(Records::new(settings, store.clone(), statements.clone()));
        let authorities = Arc::new(Authorities::new(settings, catalog.clone(), records.clone()));
        let prober =
            Arc::new(Prober::new(store.clone(), records.clone(), authorities.clone(), statements.clone()));
        let fallback =
            Fallback::new(statements.clone(), records.clone(), authorities.clone(), prober.clone());
        let (probes, silences) = (Memo::default(), Silences::new(settings.public_ttl));
        Self {
            settings,
            store,
            catalog,
            records,
            authorities,
            prober,
            probes,
            statements,
            fallback,
            silences,
        }
    }

    pub fn statements(&self) -> &Statements {
        &self.statements
    }

    pub fn silences(&self) -> &Silences {
        &self.silences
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
                is_last_known: false,
            }),
            false => Err(Error::broken("the registry's answer is about another request")),
        };
        let from_answer = |answer: Answered, size| match answer {
            Answered::Now(evidence) => from_evidence(*evidence),
            Answered::Earlier(statement) => Ok(Grant {
                query: query.clone(),
                seen_by: statement.to,
                evidence: None,
                size,
                is_second_hand: statement.is_second_hand,
                is_last_known: true,
            }),
        };
        let link_among = |grants: &[Grant]| {
            let here =
                grants.iter().filter(|it| it.query.name == query.name && it.query.object == query.object);
            here.map(Grant::seen_by).max()
        };
        let (second_hand, sending) = match basis {
            Basis::Evidence(evidence) => return from_evidence(*evidence),
            Basis::Probe(sending) if query.is_manifest() => {
                return from_answer(Box::pin(self.ask(query, None, sending)).await?, None);
            }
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
        let size = known.link.and_then(|link| link.size);
        let from_records = || Grant {
            query: query.clone(),
            seen_by: known.link.map_or(SeenBy::Node, |link| link.seen_by.unwrap_or(SeenBy::Node)),
            evidence: None,
            size,
            is_second_hand: known.link.is_some_and(|link| link.is_second_hand),
            is_last_known: false,
        };
        let decision = match query.caller.origin {
            Origin::Peer => decision::for_peer(&known, self.settings.share_with_peers),
            _ if sending.is_none() => decision::in_outage(&known, settings.challenge_first),
            _ => decision::for_caller(&known, settings.challenge_first),
        };
        match (decision, sending) {
            (Decision::Allow, _) => Ok(from_records()),
            (_, None) => {
                let unknown = || Error::Forbidden(format!("{} is not known to be public", query.name).into());
                let earlier = self.earlier_answer(query, Some(Cause::Outage), second_hand, None).await;
                from_answer(Answered::Earlier(earlier.ok_or_else(unknown)?), size)
            }
            (Decision::Ask, Some(sending)) => {
                from_answer(Box::pin(self.ask(query, second_hand, sending)).await?, size)
            }
            (Decision::Recheck, Some(sending)) => {
                let patience = settings.tuning.stale_after;
                let probe = timeout(patience, self.probe(query, sending)).await;
                let is_only_slow = probe.is_err();
                match probe.unwrap_or_else(|_| Err(Error::timeout(&query.name.registry, patience))) {
                    Ok(evidence) => from_evidence(evidence),
                    Err(error) if self.records.holds_through(query, &known, &error).await => {
                        Ok(from_records())
                    }
                    Err(_) if is_only_slow && self.statements.matter_for(&query.name) => {
                        from_answer(Box::pin(self.ask(query, second_hand, sending)).await?, size)
                    }
                    Err(error) => {
                        let cause = Cause::of(&error, &query.caller);
                        let earlier = self.earlier_answer(query, cause, second_hand, Some(sending)).await;
                        from_answer(Answered::Earlier(earlier.ok_or(error)?), size)
                    }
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

    /// What a tag may be taken to mean, best first, now that the registry has not said. Each needs a grant still.
    pub async fn last_meanings(&self, name: &Name, topic: &Topic, cause: Cause) -> Vec<Statement> {
        let is_kept = self.statements.is_kept(name);
        if !is_kept && cause != Cause::Outage {
            return Vec::new();
        }
        let mut statements = self.statements.on_record(name, topic).await;
        // Every pull of a private image begins with a refusal, which is no reason to ask around.
        let is_own_private =
            |it: &Statement| it.is_confirmation() && !it.is_second_hand && it.to != SeenBy::Anyone;
        if cause == Cause::Outage || !statements.iter().any(is_own_private) {
            self.statements.gather(name, topic).await;
            statements = self.statements.on_record(name, topic).await;
        }
        last_known::for_tag(&statements, topic, cause, is_kept).into_iter().cloned().collect()
    }

    /// A kept tag has been served although the registry no longer has it.
    pub async fn note_deleted_tag(&self, meaning: &Statement) {
        self.statements.note_denial(&meaning.name, &meaning.topic, Said::Missing, meaning.to).await;
    }

    /// A manifest is being served on a last known answer, and its client will go on to ask for what it lists.
    pub fn note_last_known(&self, name: &Name, manifest: &Manifest) {
        self.fallback.extend_deletion(name, manifest);
    }

    /// Asks the registry about an object, only to have its answer on record.
    pub async fn check(&self, query: &Query, sending: Sending) -> Result<(), Error> {
        self.probe(query, sending).await.map(drop)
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

    /// Whether this manifest was public when the registry last answered, or is kept from a time when it was.
    pub async fn is_public(&self, name: &Name, manifest: &Digest) -> bool {
        let (topic, is_kept) = (Topic::Manifest(manifest.clone()), self.statements.is_kept(name));
        let case = last_known::Case { cause: Cause::Outage, is_kept, challenge_first: false, private: None };
        self.was_public(name).await
            || last_known::for_object(&self.statements.on_record(name, &topic).await, &topic, case).is_some()
    }

    /// The registry has blocked the object, so it is not served again until the registry has been asked.
    pub async fn withdraw(&self, query: &Query) {
        let to = if query.caller.credential.is_some() { SeenBy::Credential } else { SeenBy::Anyone };
        self.statements.note_denial(&query.name, &query.topic(), Said::Refused, to).await;
        self.records.withdraw_link(query);
    }

    /// Whether the registry has answered for this repository just now, and so is at worst slow.
    pub fn has_answered(&self, name: &Name) -> bool {
        self.authorities.has_answered(name)
    }

    /// Asks the registry, and takes its last known answer if it is silent for too long or does not say yes.
    async fn ask(&self, query: &Query, offered: Option<SeenBy>, sending: Sending) -> Result<Answered, Error> {
        let name = &query.name;
        if !self.statements.matter_for(name) || sending.attempt == Attempt::Optional {
            return Ok(Answered::Now(self.probe(query, sending).await?.into()));
        }
        let in_silence = async {
            let (began, tuning) = (Instant::now(), &self.catalog.settings().of(&name.registry).tuning);
            sleep(self.silences.wait_for(Silence::Brief, name, tuning)).await;
            let Some(earlier) = self.earlier_answer(query, Some(Cause::Outage), offered, None).await else {
                return pending().await;
            };
            let is_private = earlier.to != SeenBy::Anyone && self.statements.keeps_private(name);
            let silence = if is_private { Silence::Long } else { Silence::Brief };
            sleep_until(began + self.silences.wait_for(silence, name, tuning)).await;
            self.silences.note(silence, name);
            Answered::Earlier(earlier)
        };
        let probed = tokio::select! {
            biased;
            probed = self.probe(query, sending) => probed,
            earlier = in_silence => return Ok(earlier),
        };
        self.silences.end(name);
        match probed {
            Ok(evidence) => Ok(Answered::Now(evidence.into())),
            Err(error) => {
                let cause = Cause::of(&error, &query.caller);
                self.earlier_answer(query, cause, offered, Some(sending))
                    .await
                    .map(Answered::Earlier)
                    .ok_or(error)
            }
        }
    }

    async fn earlier_answer(
        &self,
        query: &Query,
        cause: Option<Cause>,
        offered: Option<SeenBy>,
        sending: Option<Sending>,
    ) -> Option<Box<Statement>> {
        let challenge_first = self.catalog.settings().of(&query.name.registry).challenge_first;
        let occasion = Occasion { cause: cause?, challenge_first, offered, sending };
        Box::pin(self.fallback.find(query, occasion)).await.map(Box::new)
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
/// Only a block withdraws what `is_kept`.
pub fn withdraws_object(error: &Error, caller: &Caller, is_kept: bool) -> bool {
    match error {
        _ if is_kept && last_known::said_by(error) != Some(Said::Refused) => false,
        Error::Refused(refusal) => refusal.status == StatusCode::FORBIDDEN && caller.credential.is_none(),
        _ => error.side() == Side::Caller,
    }
}
