//! The records that this node holds: its own, and those that it takes from the peers and the bucket.

use std::{
    mem::discriminant,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use nearpull_oci::{Digest, ImageRef, Name, Repositories};
use nearpull_policy::{self as policy, Record, RecordKey, Status, Visibility};
use nearpull_store::{Confirmation, Store};
use nearpull_upstream::{ExpiringMap, SingleFlight};
use tokio::sync::Mutex;

use super::{
    clock,
    record_source::{RecordSource, Removal},
};

/// One round of questions serves the several requests of one pull.
const ANSWERS_LAST: Duration = Duration::from_secs(2);
const SILENCE_LASTS: Duration = Duration::from_millis(500);
/// A denial that is only repeated is written down this often.
const REPEAT_DENIAL: Duration = Duration::from_secs(60);

/// The images that are served after their registry has deleted them.
#[derive(Debug, Clone, Default)]
pub struct Keep {
    pub images: Repositories,
    /// Whether that includes private ones, for callers on this node with a login that the registry has accepted.
    pub private: bool,
}

const HOT_KEYS: usize = 256;
/// The store must see records read now and then, or it would evict them as unused.
const HOT_FOR: Duration = Duration::from_secs(1);

/// All that is on record on one key and on its repository.
#[derive(Default)]
pub(super) struct Held {
    pub records: Vec<Record>,
    /// The blob's verified size.
    pub size: Option<u64>,
}

pub struct Records {
    store: Arc<Store>,
    keep: Keep,
    sources: Vec<Arc<dyn RecordSource>>,
    /// The key includes the count of removals, so that no answer from before one is used after it.
    rounds: SingleFlight<(Name, RecordKey, u64), ()>,
    removals: AtomicU64,
    editing: Mutex<()>,
    /// What has lately allowed a hit, with the version of the store that it was read from.
    hot: ExpiringMap<(Name, RecordKey), (u64, Arc<Held>)>,
}

impl Records {
    pub(crate) fn new(store: Arc<Store>, keep: Keep, sources: Vec<Arc<dyn RecordSource>>) -> Arc<Self> {
        let (rounds, removals, editing) = Default::default();
        Arc::new(Self { store, keep, sources, rounds, removals, editing, hot: ExpiringMap::new(HOT_KEYS) })
    }

    pub fn is_kept(&self, name: &Name) -> bool {
        self.keep.images.contains(name)
    }

    pub fn keeps_any(&self) -> bool {
        !self.keep.images.is_empty()
    }

    pub fn keeps_private(&self, name: &Name) -> bool {
        self.keep.private && self.is_kept(name)
    }

    /// Whether this image would be served after its deletion. A private one takes more than its name on the list.
    pub async fn keeps_image(&self, name: &Name, manifest: &Digest) -> bool {
        self.keeps_private(name)
            || (self.is_kept(name)
                && (self.was_public(name).await
                    || self.was_shown_to_anyone(name, &RecordKey::Manifest(manifest.clone())).await))
    }

    /// Whether private images go to peers or to a bucket, and come from there.
    pub fn shares_private(&self) -> bool {
        self.private_sources().next().is_some()
    }

    pub(super) fn private_sources(&self) -> impl Iterator<Item = &Arc<dyn RecordSource>> {
        self.sources.iter().filter(|source| source.shares_private())
    }

    /// What a private tag last resolved to, here or elsewhere. It is only a hint of what to fetch, and is not stored.
    pub async fn hint(&self, name: &Name, key: &RecordKey) -> Option<Digest> {
        let heard = join_all(self.private_sources().map(|source| source.records(name, key))).await;
        let heard = heard
            .into_iter()
            .flatten()
            .filter(|it| policy::is_admissible(it, name, key, self.is_kept(name), clock::now()));
        match heard
            .chain(self.on_key(name, key).await)
            .filter(|it| it.key == *key && it.is_confirmation())
            .max_by_key(|it| it.at)?
            .status
        {
            Status::ResolvesTo { digest, .. } => Some(digest),
            _ => None,
        }
    }

    /// Whether the repository was open to anonymous requests when the registry last answered this node.
    pub async fn was_public(&self, name: &Name) -> bool {
        self.store.confirmation(name, &RecordKey::Repository).await.is_some()
    }

    /// Whether this is kept, and the registry has told this node that it no longer has it.
    pub async fn is_deleted(&self, name: &Name, key: &RecordKey) -> bool {
        self.is_kept(name) && policy::deletions(&self.on_key(name, key).await, key).any(|it| !it.is_relayed)
    }

    /// What a peer or the bucket may have from this node on `key` and on the repository.
    pub async fn to_relay(&self, name: &Name, key: &RecordKey, with_private: bool) -> Vec<Record> {
        let mut records = self.held(name, key).await.records;
        records.retain(|it| {
            let is_private = it.is_confirmation() && it.visibility != Visibility::Anyone;
            (with_private || !is_private) && policy::may_relay(it, self.is_kept(name))
        });
        records
    }

    /// Drops the relayed records on something that is being removed. The node's own denials stay.
    pub async fn forget(&self, name: &Name, key: &RecordKey) {
        self.removals.fetch_add(1, Relaxed);
        self.edit(name, key, |list| list.retain(|it| !it.is_relayed)).await;
    }

    /// Removes an image from the peers and the bucket. Each is told what its tag resolved to at those before it.
    pub async fn remove_elsewhere(&self, image: &ImageRef, digests: Vec<Digest>) -> Removal {
        let mut all = Removal { digests, ..Removal::default() };
        for source in &self.sources {
            let removal = source.remove(image, &all.digests).await;
            all.add(removal);
        }
        all
    }

    pub(super) async fn held(&self, name: &Name, key: &RecordKey) -> Held {
        let mut held = Held::default();
        self.load(name, key, &mut held).await;
        if *key != RecordKey::Repository {
            self.load(name, &RecordKey::Repository, &mut held).await;
        }
        held
    }

    /// Whether the registry once gave this to an anonymous request, from this node or from another.
    pub(super) async fn was_shown_to_anyone(&self, name: &Name, key: &RecordKey) -> bool {
        self.on_key(name, key)
            .await
            .iter()
            .any(|it| it.is_confirmation() && it.visibility == Visibility::Anyone)
    }

    /// Asks the peers and the bucket, and stores what they have as relayed.
    pub(super) async fn gather(self: &Arc<Self>, name: &Name, key: &RecordKey) {
        let round_key = (name.clone(), key.clone(), self.removals.load(Relaxed));
        let (this, (name, key, _)) = (self.clone(), round_key.clone());
        let round = || async move {
            let answers = join_all(this.trusted_with(&key).map(|source| source.records(&name, &key))).await;
            let (is_kept, now) = (this.is_kept(&name), clock::now());
            let heard = answers.into_iter().flatten();
            let heard = heard.filter(|it| policy::is_admissible(it, &name, &key, is_kept, now));
            let (on_key, on_repository): (Vec<_>, Vec<_>) =
                heard.map(|it| Record { is_relayed: true, ..it }).partition(|it| it.key == key);
            let is_known = on_key.iter().chain(&this.on_key(&name, &key).await).any(Record::is_confirmation);
            if is_known {
                this.edit(&name, &key, |list| merge(list, on_key)).await;
                this.edit(&name, &RecordKey::Repository, |list| merge(list, on_repository)).await;
            }
            Ok(((), if is_known { ANSWERS_LAST } else { SILENCE_LASTS }))
        };
        let _ = self.rounds.get(round_key, round).await;
    }

    /// The registry has just said no to this node.
    pub(super) async fn deny(&self, name: &Name, key: &RecordKey, status: Status, visibility: Visibility) {
        let now = clock::now();
        let denial = Record::own(name, key.clone(), status, visibility, now);
        let known = self.on_key(name, key).await;
        let is_repeated = known.iter().any(|old| {
            is_same_kind(old, &denial)
                && old.at.is_some_and(|at| now.duration_since(at).is_ok_and(|age| age < REPEAT_DENIAL))
                && !policy::is_overtaken(old, &known)
        });
        if !is_repeated {
            self.sources.iter().for_each(|source| source.note_denial(&denial));
            self.edit(name, key, |list| {
                list.retain(|old| !is_same_kind(old, &denial));
                list.push(denial);
            })
            .await;
        }
    }

    fn trusted_with(&self, key: &RecordKey) -> impl Iterator<Item = &Arc<dyn RecordSource>> {
        self.sources.iter().filter(move |source| !key.is_tag() || source.resolves_tags())
    }

    async fn on_key(&self, name: &Name, key: &RecordKey) -> Vec<Record> {
        let mut held = Held::default();
        self.load(name, key, &mut held).await;
        held.records
    }

    /// Gives `decide` what is held. While that leads to a result and no record changes, it is not read again.
    pub(super) async fn with_held<T>(
        &self,
        name: &Name,
        key: &RecordKey,
        decide: impl Fn(&Held) -> Option<T>,
    ) -> Option<T> {
        let (subject, version) = ((name.clone(), key.clone()), self.store.records_version());
        let hot = self.hot.get(&subject).filter(|(read_from, _)| *read_from == version);
        if let Some(result) = hot.and_then(|(_, held)| decide(&held)) {
            return Some(result);
        }
        let held = Box::pin(self.held(name, key)).await;
        decide(&held).inspect(|_| self.hot.insert(subject, (version, Arc::new(held)), HOT_FOR))
    }

    async fn load(&self, name: &Name, key: &RecordKey, held: &mut Held) {
        // A source may have been trusted when its records were taken, and have been turned off since.
        let counts = |it: &Record| {
            !it.is_relayed || self.trusted_with(key).next().is_some() || (!key.is_tag() && self.is_kept(name))
        };
        held.records.extend(self.store.record_list(name, key).await.into_iter().filter(counts));
        if let Some(Confirmation { mut record, size }) = self.store.confirmation(name, key).await {
            // Dated by a clock that has since been set back, it would outrank every later resolution.
            record.at.take_if(|at| key.is_tag() && *at > clock::now());
            held.records.push(record);
            held.size = held.size.or(size);
        }
    }

    async fn edit(&self, name: &Name, key: &RecordKey, change: impl FnOnce(&mut Vec<Record>)) {
        let _editing = self.editing.lock().await;
        let before = self.store.record_list(name, key).await;
        let mut list = before.clone();
        change(&mut list);
        if list != before {
            self.store.put_record_list(name, key, list);
        }
    }
}

fn is_same_kind(a: &Record, b: &Record) -> bool {
    let kind = |it: &Record| (it.is_relayed, it.visibility, discriminant(&it.status));
    kind(a) == kind(b)
}

/// Keeps the newest record of each kind, which bounds the list.
fn merge(list: &mut Vec<Record>, heard: Vec<Record>) {
    for new in heard {
        match list.iter_mut().find(|old| is_same_kind(old, &new)) {
            Some(old) if old.at < new.at => *old = new,
            Some(_) => {}
            None => list.push(new),
        }
    }
}
