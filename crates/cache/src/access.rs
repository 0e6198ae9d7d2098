//! Authorization. The registry decides who may read. This asks it, records its answers, and applies the policy to them.
//!
//! Only [`Access`] makes a [`Grant`], and content is read only through one.

mod authority;
mod clock;
mod errors;
mod evidence;
mod grant;
mod kept_private;
mod logins;
mod mirror_backoff;
mod probe;
mod quota;
mod race;
mod record_source;
mod recorder;
mod records;
mod tags;
mod verifiers;

use std::{sync::Arc, time::Duration};

pub use authority::{Answer, Authorities, Authority};
pub use evidence::{Description, Evidence};
pub use grant::Grant;
use logins::Holder;
use nearpull_oci::{Digest, Name};
use nearpull_policy::{self as policy, Decision, Health, Record, RecordKey, Role, Status, Visibility};
use nearpull_store::Store;
use nearpull_upstream::{Attempt, Error, HostHealth, SingleFlight, Upstreams};
use probe::Prober;
pub use probe::SendOptions;
use race::Race;
pub use race::Winner;
pub use record_source::{RecordSource, Removal};
pub use recorder::{Recorder, Ttls};
use records::Held;
pub use records::{Keep, Records};
pub use tags::TagQuery;

use crate::query::{Caller, Origin, Query};

const SILENCE_REMEMBERED: Duration = Duration::from_secs(10);

/// How a request is authorized.
pub enum Mode<'a> {
    /// By the records, and by the registry's answer now if they are too little. The grants of a running download of
    /// the object may be offered: they show which repositories have it.
    Records(&'a [Grant], SendOptions),
    /// The same, where a peer vouches that the repository has the object.
    PeerLink(Visibility, SendOptions),
    /// By the records alone, as if the registry were down. This is also how a peer's request is judged.
    Offline(&'a [Grant]),
    /// By the registry's answer now. For a manifest, by the records if it gives none.
    Probe(SendOptions),
    /// By an answer that has just come.
    Evidence(Box<Evidence>),
}

pub struct Access {
    shares_private_with_peers: bool,
    store: Arc<Store>,
    upstreams: Arc<Upstreams>,
    records: Arc<Records>,
    recorder: Arc<Recorder>,
    authorities: Arc<Authorities>,
    prober: Arc<Prober>,
    probes: SingleFlight<Query, Evidence>,
}

/// One question to the policy.
struct Inquiry<'a> {
    name: &'a Name,
    key: RecordKey,
    caller: policy::Caller,
    settings: policy::Settings,
    /// A link that a peer or a running download vouches for.
    vouched: Option<Visibility>,
}

impl Inquiry<'_> {
    fn decide<'a>(&self, records: &'a [Record], health: Health) -> Decision<'a> {
        policy::decide((&self.caller, &self.key), records, health, &self.settings, clock::now())
    }
}

impl Access {
    pub fn new(
        shares_private_with_peers: bool,
        store: Arc<Store>,
        upstreams: Arc<Upstreams>,
        records: Arc<Records>,
        recorder: Arc<Recorder>,
        authorities: Arc<Authorities>,
    ) -> Self {
        let prober = Arc::new(Prober::new(store.clone(), recorder.clone(), authorities.clone()));
        let probes = SingleFlight::default();
        Self { shares_private_with_peers, store, upstreams, records, recorder, authorities, prober, probes }
    }

    /// Decides whether the caller of `query` may read its object under its name.
    pub async fn authorize(&self, query: &Query, mode: Mode<'_>) -> Result<Grant, Error> {
        if query.caller.is_hint() {
            return Ok(Grant::from_record(query, None, None, false));
        }
        let vouched_by = |grants: &[Grant]| {
            // A hint shows nothing about any repository.
            let grants = grants.iter().filter(|it| !it.query().caller.is_hint());
            let is_here = |it: &&Grant| it.query().name == query.name && it.query().object == query.object;
            grants.filter(is_here).map(Grant::visibility).max()
        };
        let (vouched, options) = match mode {
            Mode::Evidence(evidence) if evidence.query() == query => {
                return Ok(Grant::from_evidence(*evidence));
            }
            Mode::Evidence(_) => return Err(Error::broken("the registry's answer is about another request")),
            Mode::Probe(options) if query.is_manifest() => {
                return Box::pin(self.ask(query, None, options)).await;
            }
            Mode::Probe(options) => return self.probe(query, options).await.map(Grant::from_evidence),
            Mode::Offline(earlier) => {
                let grant = Box::pin(self.without_yes(query, vouched_by(earlier), Health::Down, None)).await;
                return grant.ok_or_else(|| {
                    Error::Forbidden(format!("{} is not known to be public", query.name).into())
                });
            }
            Mode::Records(earlier, options) => {
                let Ttls { public, credential } = self.recorder.ttls();
                let is_own =
                    |it: &&Grant| it.query() == query && it.is_answered_within(public.min(credential));
                if let Some(own) = earlier.iter().find(is_own) {
                    return Ok(own.clone());
                }
                (vouched_by(earlier), options)
            }
            Mode::PeerLink(visibility, options) => (Some(visibility), options),
        };
        let inquiry = self.inquiry(&query.caller, &query.name, query.record_key(), vouched);
        let allow = |held: &Held| match inquiry.decide(&held.records, Health::Up) {
            Decision::Allow(link) => Some(Grant::from_record(query, link, held.size, false)),
            _ => None,
        };
        let grant = match vouched {
            None => self.records.with_held(&query.name, &inquiry.key, allow).await,
            Some(_) => allow(&Box::pin(self.held(&inquiry)).await),
        };
        match grant {
            Some(grant) => Ok(grant),
            None => Box::pin(self.ask(query, vouched, options)).await,
        }
    }

    /// Asks the registry about an object, only to have its answer on record.
    pub async fn check(&self, query: &Query, options: SendOptions) -> Result<(), Error> {
        self.probe(query, options).await.map(drop)
    }

    /// Records what `grant` rests on, now that an object of `size` bytes has matched the digest.
    pub async fn confirm(&self, grant: &Grant, size: u64) {
        if let Some(proof) = grant.evidence().and_then(|evidence| evidence.borne_out_by(size)) {
            self.recorder.note_evidence(&proof).await;
        } else if grant.is_relayed() {
            let query = grant.query();
            self.recorder
                .note_link(Record::vouched(&query.name, query.record_key(), grant.visibility()), size)
                .await;
        }
    }

    /// Whether the whole repository is known to be open to this caller.
    pub async fn is_open(&self, caller: &Caller, name: &Name) -> bool {
        let inquiry = self.inquiry(caller, name, RecordKey::Repository, None);
        matches!(inquiry.decide(&self.held(&inquiry).await.records, Health::Up), Decision::Allow(_))
    }

    /// Whether the repository was public when the registry last answered.
    pub async fn was_public(&self, name: &Name) -> bool {
        self.records.was_public(name).await
    }

    /// Whether this manifest was public when the registry last answered, or is kept from a time when it was.
    pub async fn is_public(&self, name: &Name, manifest: &Digest) -> bool {
        let key = RecordKey::Manifest(manifest.clone());
        let inquiry = self.inquiry(&Caller::anonymous(Origin::Remote), name, key, None);
        self.was_public(name).await
            || inquiry.decide(&self.held(&inquiry).await.records, Health::Down) != Decision::Deny
    }

    /// Races `ask`, a request to the registry, against what `from_records` makes of its silence or its failure.
    pub async fn race<T, U, F: Future<Output = Option<U>>>(
        &self,
        (caller, name, key): (&Caller, &Name, &RecordKey),
        ask: impl Future<Output = Result<T, Error>>,
        from_records: impl Fn(Health) -> F,
    ) -> Result<Winner<T, U>, Error> {
        // If the upstream cannot be set up, `ask` fails for the same cause.
        let host = self.upstreams.get(&name.registry).await.map(|it| it.registry.health().clone());
        let host: Arc<HostHealth> = host.unwrap_or_default();
        let race = Race {
            host: &host,
            repository: &name.repository,
            caller,
            tuning: &self.upstreams.settings().of(&name.registry).tuning,
            is_tag: key.is_tag(),
            memory: SILENCE_REMEMBERED.min(self.recorder.ttls().public),
        };
        let or_login = |health| {
            let answer = from_records(health);
            async move {
                match answer.await {
                    Some(answer) => Some(Ok(answer)),
                    None => Box::pin(self.login_instead((caller, name, key), false)).await.map(Err),
                }
            }
        };
        match race.run(ask, or_login).await {
            Ok(Winner::Registry(answer)) => Ok(Winner::Registry(answer)),
            Ok(Winner::Records(answer)) => answer.map(Winner::Records),
            Err(error @ Error::Refused(_)) => {
                Err(Box::pin(self.login_instead((caller, name, key), true)).await.unwrap_or(error))
            }
            Err(error) => Err(error),
        }
    }

    async fn ask(
        &self,
        query: &Query,
        vouched: Option<Visibility>,
        options: SendOptions,
    ) -> Result<Grant, Error> {
        let from_records = |health| Box::pin(self.without_yes(query, vouched, health, Some(options)));
        let subject = (&query.caller, &query.name, &query.record_key());
        Ok(match self.race(subject, self.probe(query, options), from_records).await? {
            Winner::Registry(evidence) => Grant::from_evidence(evidence),
            Winner::Records(grant) => grant,
        })
    }

    /// What the records allow, now that the registry has not said yes. With `options`, it may be asked more.
    async fn without_yes(
        &self,
        query: &Query,
        vouched: Option<Visibility>,
        health: Health,
        options: Option<SendOptions>,
    ) -> Option<Grant> {
        let mut inquiry = self.inquiry(&query.caller, &query.name, query.record_key(), vouched);
        // What no client waits for is not worth a round of questions, nor serving stale.
        let is_optional = options.is_some_and(|it| it.attempt == Attempt::Optional);
        let held =
            if is_optional { self.held(&inquiry).await } else { self.gathered(&inquiry, health).await };
        // Checking a login is slow, so it is done only where that alone stands in the way.
        inquiry.caller.is_verified =
            matches!(inquiry.decide(&held.records, health), Decision::Ask | Decision::Deny);
        match inquiry.decide(&held.records, health) {
            Decision::Allow(link) => Some(Grant::from_record(query, link, held.size, false)),
            Decision::Stale { record, deleted_for } if !is_optional => {
                if inquiry.caller.is_verified && !Box::pin(self.is_verified(query, health, options)).await {
                    return None;
                }
                if let Some(identity) = deleted_for.filter(|_| query.is_manifest()) {
                    self.records.deny(&query.name, &inquiry.key, Status::Missing, identity).await;
                }
                Some(Grant::from_record(query, Some(record), held.size, true))
            }
            _ => None,
        }
    }

    fn inquiry<'a>(
        &self,
        caller: &Caller,
        name: &'a Name,
        key: RecordKey,
        vouched: Option<Visibility>,
    ) -> Inquiry<'a> {
        let login = |holder| self.recorder.login(holder, name, &key);
        let caller = policy::Caller {
            role: match caller.origin {
                Origin::Node | Origin::Operator => Role::Local,
                Origin::Peer => Role::Peer,
                Origin::Remote | Origin::Pod | Origin::Prefetch(_) => Role::Other,
            },
            credential: caller.credential.as_ref().map(|credential| login(credential.into())),
            node: self.authorities.may_use_node(caller, name).then(|| login(Holder::Node)),
            is_verified: false,
        };
        let settings = policy::Settings {
            public_ttl: self.recorder.ttls().public,
            credential_ttl: self.recorder.ttls().credential,
            challenge_first: self.upstreams.settings().of(&name.registry).challenge_first,
            is_kept: self.records.is_kept(name),
            keeps_private: self.records.keeps_private(name),
            shares_private_with_peers: self.shares_private_with_peers,
        };
        Inquiry { name, key, caller, settings, vouched }
    }

    async fn held(&self, Inquiry { name, key, vouched, .. }: &Inquiry<'_>) -> Held {
        let mut held = self.records.held(name, key).await;
        held.records.extend(vouched.map(|visibility| Record::vouched(name, key.clone(), visibility)));
        held
    }

    /// The records, with those of the peers and the bucket if the policy wants them.
    async fn gathered(&self, inquiry: &Inquiry<'_>, health: Health) -> Held {
        let held = self.held(inquiry).await;
        if !policy::needs_relayed((&inquiry.caller, &inquiry.key), &held.records, health, &inquiry.settings) {
            return held;
        }
        self.records.gather(inquiry.name, &inquiry.key).await;
        self.held(inquiry).await
    }

    async fn probe(&self, query: &Query, options: SendOptions) -> Result<Evidence, Error> {
        let (prober, own) = (self.prober.clone(), query.clone());
        Box::pin(self.probes.share(query.clone(), move || async move { prober.object(&own, options).await }))
            .await
    }
}
