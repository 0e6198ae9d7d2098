//! Which logins open kept private images: hashing them, recording the registry's answers, and checking them.
//!
//! Hashing is slow on purpose. One hash runs at a time, off the runtime's threads, and repositories take turns. So
//! guessing is slow, and holds up only the first check of another login.

use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroU32,
    sync::Arc,
    time::Duration,
};

use aws_lc_rs::{pbkdf2, rand};
use futures_util::future::join_all;
use nearpull_oci::{Digest, Name};
use nearpull_policy::{LOGIN_LASTS, RENEW_LOGIN_AFTER, RecordKey, Verifier, Verifiers};
use nearpull_store::Store;
use nearpull_upstream::{Credential, ExpiringMap, Identity, Login, SingleFlight};
use tokio::{
    sync::{Mutex, Semaphore},
    time::Instant,
};

use super::{clock, logins::Holder, records::Records};

/// OWASP's advice for PBKDF2 with SHA-256.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(600_000).unwrap();
const REMEMBERED: usize = 4096;
/// A token has no verifier. It only sees its own pull through.
const TOKEN_LASTS: Duration = Duration::from_secs(3600);
/// One round of questions serves the several requests of one pull.
const ANSWERS_LAST: Duration = Duration::from_secs(2);
/// Of acceptances, and as many of refusals.
const MOST_WRITES: u32 = 32;

pub struct LoginVerifiers {
    store: Arc<Store>,
    records: Arc<Records>,
    /// Whether the registry last accepted each, and when that was written down. It holds before the write has ended.
    answers: ExpiringMap<(Holder, Name), (bool, Instant)>,
    /// By the login's fingerprint and the salt.
    hashes: ExpiringMap<(Digest, Digest), Digest>,
    rounds: SingleFlight<(Name, RecordKey), ()>,
    /// Each is shared by the repositories whose names hash to it.
    turns: [Mutex<()>; 16],
    hasher: RandomState,
    hashing: Arc<Semaphore>,
    editing: Mutex<()>,
    /// For refusals, and for acceptances.
    writes: [Arc<Semaphore>; 2],
}

impl LoginVerifiers {
    pub fn new(store: Arc<Store>, records: Arc<Records>) -> Arc<Self> {
        Arc::new(Self {
            store,
            records,
            answers: ExpiringMap::new(REMEMBERED),
            hashes: ExpiringMap::new(REMEMBERED),
            rounds: SingleFlight::default(),
            turns: Default::default(),
            hasher: RandomState::new(),
            hashing: Arc::new(Semaphore::new(1)),
            editing: Mutex::default(),
            writes: [(); 2].map(|()| Arc::new(Semaphore::new(MOST_WRITES as usize))),
        })
    }

    /// Whether the registry accepted `holder` when it last answered this process.
    pub(super) fn last_answer(&self, holder: &Holder, name: &Name) -> Option<bool> {
        self.answers.get(&(holder.clone(), name.clone())).map(|(is_accepted, _)| is_accepted)
    }

    /// The registry has answered a request for `key`. No pull waits for this to be written down.
    pub(super) fn note(
        self: &Arc<Self>,
        identity: &Identity,
        name: &Name,
        key: RecordKey,
        is_accepted: bool,
    ) {
        let Some(holder) = Holder::of(identity).filter(|_| self.records.keeps_private(name)) else { return };
        let subject = (holder, name.clone());
        if self
            .answers
            .get(&subject)
            .is_some_and(|(was, at)| was == is_accepted && at.elapsed() < RENEW_LOGIN_AFTER)
        {
            return;
        }
        let remember =
            |lifetime| self.answers.insert(subject.clone(), (is_accepted, Instant::now()), lifetime);
        let login = match identity {
            Identity::Caller { credential: Credential::Header(_), .. } => return remember(TOKEN_LASTS),
            Identity::Caller { credential: Credential::Login(login), .. } => Some(login.clone()),
            _ => None,
        };
        remember(LOGIN_LASTS);
        let Ok(permit) = self.writes[usize::from(is_accepted)].clone().try_acquire_owned() else { return };
        let this = self.clone();
        tokio::spawn(async move {
            this.write(login.as_ref(), &subject, &key).await;
            drop(permit);
        });
    }

    /// Whether a credential, or with none the node's identity, opens the repository's kept private images.
    pub(super) async fn opens(
        self: &Arc<Self>,
        credential: Option<&Credential>,
        name: &Name,
        key: &RecordKey,
    ) -> bool {
        let last_answer = self.last_answer(&credential.map_or(Holder::Node, Into::into), name);
        let login = match credential {
            _ if last_answer == Some(false) => return false,
            Some(Credential::Header(_)) => return last_answer.is_some(),
            Some(Credential::Login(login)) => Some(login),
            None => None,
        };
        self.gather(name, key).await;
        let list = self.store.verifiers(name).await;
        let verifiers = self.verifiers_of(login, name, list.salts()).await;
        list.opens(&verifiers, clock::now()).or(last_answer).unwrap_or(false)
    }

    /// Waits for the answers that are being written down.
    pub async fn settle(&self) {
        join_all(self.writes.iter().map(|writes| writes.acquire_many(MOST_WRITES))).await;
    }

    async fn write(
        self: &Arc<Self>,
        login: Option<&Arc<Login>>,
        (holder, name): &(Holder, Name),
        key: &RecordKey,
    ) {
        self.gather(name, key).await;
        let mut salts = self.store.verifiers(name).await.salts();
        if salts.is_empty() {
            let mut random = [0; 32];
            salts.extend(rand::fill(&mut random).ok().map(|()| Digest::sha256(&random)));
        }
        let verifiers = self.verifiers_of(login, name, salts).await;
        // Another answer may have come meanwhile, and its write may have ended first.
        let list = self.edit(name, |list| {
            if let Some(is_accepted) = self.last_answer(holder, name) {
                list.note(&verifiers, is_accepted, clock::now());
            }
        });
        let relayed = list.await.to_relay();
        join_all(self.records.private_sources().map(|source| source.add_verifiers(name, &relayed))).await;
    }

    /// Asks the peers and the bucket. A pull asks for its manifest before any blob.
    async fn gather(self: &Arc<Self>, name: &Name, key: &RecordKey) {
        if key.is_blob() {
            return;
        }
        let (this, subject) = (self.clone(), (name.clone(), key.clone()));
        let (name, key) = subject.clone();
        let round = || async move {
            let heard = join_all(this.records.private_sources().map(|it| it.verifiers(&name, &key))).await;
            this.edit(&name, |list| heard.iter().flatten().for_each(|it| list.merge(it, clock::now()))).await;
            Ok(((), ANSWERS_LAST))
        };
        let _ = self.rounds.get(subject, round).await;
    }

    async fn edit(&self, name: &Name, change: impl FnOnce(&mut Verifiers)) -> Verifiers {
        let _editing = self.editing.lock().await;
        let before = self.store.verifiers(name).await;
        let mut list = before.clone();
        change(&mut list);
        if list != before {
            self.store.put_verifiers(name, list.clone());
        }
        list
    }

    async fn verifiers_of(
        &self,
        login: Option<&Arc<Login>>,
        name: &Name,
        salts: Vec<Digest>,
    ) -> Vec<Verifier> {
        let Some(login) = login else { return vec![Verifier::Node] };
        let mut verifiers = Vec::new();
        for salt in salts {
            // With one missing, a refusal might be overlooked.
            let Some(hash) = self.hash(login, name, &salt).await else { return Vec::new() };
            verifiers.push(Verifier::Login { salt, hash });
        }
        verifiers
    }

    async fn hash(&self, login: &Login, name: &Name, salt: &Digest) -> Option<Digest> {
        let known = (login.fingerprint(), salt.clone());
        if let Some(hash) = self.hashes.get(&known) {
            return Some(hash);
        }
        let _turn = self.turns[self.hasher.hash_one(name) as usize % self.turns.len()].lock().await;
        if let Some(hash) = self.hashes.get(&known) {
            return Some(hash);
        }
        // The thread has the permit, since it goes on when the request is given up.
        let permit = self.hashing.clone().acquire_owned().await.ok()?;
        let (secret, salt) = known.clone();
        let derive = move || {
            let (_permit, mut hash) = (permit, [0; 32]);
            pbkdf2::derive(
                pbkdf2::PBKDF2_HMAC_SHA256,
                ITERATIONS,
                salt.as_bytes(),
                secret.as_bytes(),
                &mut hash,
            );
            Digest::sha256(&hash)
        };
        let hash = tokio::task::spawn_blocking(derive).await.ok()?;
        self.hashes.insert(known, hash.clone(), LOGIN_LASTS);
        Some(hash)
    }
}
