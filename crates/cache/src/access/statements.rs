//! This node's statements, and those that it takes from its stand-ins.
//!
//! Its own confirmations are read from the notes that [`super::records`] keeps. Its denials and all second-hand word
//! are in notes of another kind, so that nothing can mistake them for a first-hand yes.

use std::{
    mem::discriminant,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use futures_util::future::join_all;
use nearpull_oci::{Digest, ImageRef, Name};
use nearpull_store::{
    BlobLink, ManifestLink, Public, PublicProof, Said, Seen, SeenBy, Statement, StatementList, Store, Tagged,
    Topic,
};
use nearpull_upstream::Memo;
use tokio::sync::Mutex;

use super::{Keep, Removal, StandIn, last_known};

/// One round of questions serves the several requests of one pull.
const ANSWERS_LAST: Duration = Duration::from_secs(2);
const SILENCE_LASTS: Duration = Duration::from_millis(500);
/// A denial that is only repeated is written down this often.
const REPEAT_DENIAL: Duration = Duration::from_secs(60);

pub struct Statements {
    store: Arc<Store>,
    keep: Keep,
    stand_ins: Vec<Arc<dyn StandIn>>,
    /// The key includes the count of removals, so that no answer from before one is used after it.
    rounds: Memo<(Name, Topic, u64), ()>,
    removals: AtomicU64,
    editing: Mutex<()>,
}

impl Statements {
    pub fn new(store: Arc<Store>, keep: Keep, stand_ins: Vec<Arc<dyn StandIn>>) -> Arc<Self> {
        let (rounds, removals, editing) = Default::default();
        Arc::new(Self { store, keep, stand_ins, rounds, removals, editing })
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

    pub fn has_stand_ins(&self) -> bool {
        !self.stand_ins.is_empty()
    }

    /// Whether anything can come of statements about this repository. If not, none are written.
    pub fn matter_for(&self, name: &Name) -> bool {
        self.has_stand_ins() || self.is_kept(name)
    }

    /// All that is on record on `topic` and on the repository.
    pub(super) async fn on_record(&self, name: &Name, topic: &Topic) -> Vec<Statement> {
        let mut all = self.on_topic(name, topic).await;
        if *topic != Topic::Repository {
            all.extend(self.on_topic(name, &Topic::Repository).await);
        }
        all
    }

    /// What a peer or the bucket may have from this node on `topic` and on the repository.
    pub async fn to_pass_on(&self, name: &Name, topic: &Topic, with_private: bool) -> Vec<Statement> {
        let mut all = self.on_record(name, topic).await;
        all.retain(|it| {
            // 0.1.0 noted no date, and took weaker evidence.
            let is_unchecked = it.at == UNIX_EPOCH && !it.is_second_hand;
            let is_private = it.is_confirmation() && it.to != SeenBy::Anyone;
            !is_unchecked && (with_private || !is_private) && last_known::may_travel(it, self.is_kept(name))
        });
        all
    }

    /// Asks the stand-ins, and puts what they say on record as second-hand.
    pub(super) async fn gather(self: &Arc<Self>, name: &Name, topic: &Topic) {
        if self.trusted_with(topic).next().is_none() {
            return;
        }
        let key = (name.clone(), topic.clone(), self.removals.load(Relaxed));
        let (this, (name, topic, _)) = (self.clone(), key.clone());
        let round = || async move {
            let answers = join_all(this.trusted_with(&topic).map(|it| it.ask(&name, &topic))).await;
            let (is_kept, now) = (this.is_kept(&name), SystemTime::now());
            let heard = answers.into_iter().flatten();
            let heard = heard.filter(|it| last_known::is_admissible(it, &name, &topic, is_kept, now));
            let (on_topic, on_repository): (Vec<_>, Vec<_>) =
                heard.map(|it| Statement { is_second_hand: true, ..it }).partition(|it| it.topic == topic);
            let is_known =
                on_topic.iter().chain(&this.on_topic(&name, &topic).await).any(Statement::is_confirmation);
            if is_known {
                this.edit(&name, &topic, |list| merge(list, on_topic)).await;
                this.edit(&name, &Topic::Repository, |list| merge(list, on_repository)).await;
            }
            Ok(((), if is_known { ANSWERS_LAST } else { SILENCE_LASTS }))
        };
        let _ = self.rounds.get(key, round).await;
    }

    /// Records that the registry has just said no to this node.
    pub(super) async fn note_denial(&self, name: &Name, topic: &Topic, said: Said, to: SeenBy) {
        if !self.matter_for(name) {
            return;
        }
        let at = SystemTime::now();
        let denial =
            Statement { name: name.clone(), topic: topic.clone(), said, to, at, is_second_hand: false };
        let known = self.on_topic(name, topic).await;
        let is_repeated = known.iter().any(|old| {
            is_same_kind(old, &denial)
                && old.at.elapsed().is_ok_and(|age| age < REPEAT_DENIAL)
                && !last_known::is_overtaken(old, &known)
        });
        if !is_repeated {
            self.stand_ins.iter().for_each(|stand_in| stand_in.note_denial(&denial));
            self.edit(name, topic, |list| {
                list.retain(|old| !is_same_kind(old, &denial));
                list.push(denial);
            })
            .await;
        }
    }

    pub(super) async fn has_denied(&self, name: &Name, topic: &Topic) -> bool {
        self.matter_for(name) && self.listed(name, topic).await.iter().any(|it| !it.is_second_hand)
    }

    /// Whether this is kept, and the registry has told this node that it no longer has it.
    pub async fn is_deleted(&self, name: &Name, topic: &Topic) -> bool {
        self.is_kept(name)
            && last_known::deletions(&self.on_topic(name, topic).await, topic).any(|it| !it.is_second_hand)
    }

    /// Whether the registry once showed this to an anonymous request, to this node or to another.
    pub async fn was_shown_to_anyone(&self, name: &Name, topic: &Topic) -> bool {
        self.on_topic(name, topic).await.iter().any(|it| it.is_confirmation() && it.to == SeenBy::Anyone)
    }

    /// Drops the second-hand word on something that is being removed. The node's own denials stay.
    pub async fn forget(&self, name: &Name, topic: &Topic) {
        self.removals.fetch_add(1, Relaxed);
        self.edit(name, topic, |list| list.retain(|it| !it.is_second_hand)).await;
    }

    /// Removes an image from all stand-ins. Each is told what its tag has meant to those before it.
    pub async fn remove_elsewhere(&self, image: &ImageRef, digests: Vec<Digest>) -> Removal {
        let mut all = Removal { digests, ..Removal::default() };
        for stand_in in &self.stand_ins {
            let removal = stand_in.remove(image, &all.digests).await;
            all.add(removal);
        }
        all
    }

    fn trusted_with(&self, topic: &Topic) -> impl Iterator<Item = &Arc<dyn StandIn>> {
        let is_tag = matches!(topic, Topic::Tag { .. });
        self.stand_ins.iter().filter(move |stand_in| !is_tag || stand_in.decides_tags())
    }

    async fn on_topic(&self, name: &Name, topic: &Topic) -> Vec<Statement> {
        let mut all = if self.matter_for(name) { self.listed(name, topic).await } else { Vec::new() };
        // The setting may have been on when the word was taken.
        if matches!(topic, Topic::Tag { .. }) && self.trusted_with(topic).next().is_none() {
            all.retain(|it| !it.is_second_hand);
        }
        all.extend(self.confirmation(name, topic).await);
        all
    }

    async fn listed(&self, name: &Name, topic: &Topic) -> Vec<Statement> {
        let note = self.store.note::<StatementList>(&StatementList::key_of(name, topic)).await;
        note.map(|note| note.statements.clone()).unwrap_or_default()
    }

    async fn edit(&self, name: &Name, topic: &Topic, change: impl FnOnce(&mut Vec<Statement>)) {
        let _editing = self.editing.lock().await;
        let before = self.listed(name, topic).await;
        let mut statements = before.clone();
        change(&mut statements);
        if statements == before {
            return;
        }
        match statements.is_empty() {
            true => self.store.withdraw_note(&StatementList::key_of(name, topic)),
            false => {
                self.store.put_note(StatementList { name: name.clone(), topic: topic.clone(), statements })
            }
        }
    }

    async fn confirmation(&self, name: &Name, topic: &Topic) -> Option<Statement> {
        // A link that a peer has vouched for has no date.
        let of_link = |seen: Seen| (Said::Yes, seen, seen.at == UNIX_EPOCH);
        let (said, Seen { by: to, at }, is_second_hand) = match topic {
            Topic::Repository => {
                let note = self.store.note::<Public>(&Public::key_of(name)).await?;
                note.proof.filter(|proof| *proof == PublicProof::Manifest)?;
                (Said::Yes, Seen { by: SeenBy::Anyone, at: note.checked }, false)
            }
            Topic::Manifest(digest) => of_link(self.manifest_link(name, digest).await?.seen?),
            Topic::Blob(digest) => {
                of_link(self.store.note::<BlobLink>(&BlobLink::key_of(name, digest)).await?.seen?)
            }
            Topic::Tag { tag, accept } => {
                let note = self.store.note::<Tagged>(&Tagged::key_of(name, tag, accept)).await?;
                let Tagged { digest, media_type, size, checked, .. } = (*note).clone();
                // A tag is as private as its manifest.
                let link = self.manifest_link(name, &digest).await;
                let by = link.map_or(SeenBy::Node, |link| link.seen.map_or(SeenBy::Anyone, |seen| seen.by));
                let at = checked.filter(|at| at.elapsed().is_ok()).unwrap_or(UNIX_EPOCH);
                (Said::Means { digest, media_type, size }, Seen { by, at }, false)
            }
        };
        Some(Statement { name: name.clone(), topic: topic.clone(), said, to, at, is_second_hand })
    }

    async fn manifest_link(&self, name: &Name, digest: &Digest) -> Option<Arc<ManifestLink>> {
        self.store.note(&ManifestLink::key_of(name, digest)).await
    }
}

fn is_same_kind(a: &Statement, b: &Statement) -> bool {
    (a.is_second_hand, a.to, discriminant(&a.said)) == (b.is_second_hand, b.to, discriminant(&b.said))
}

/// Keeps the newest statement of each kind, which bounds the list.
fn merge(list: &mut Vec<Statement>, heard: Vec<Statement>) {
    for new in heard {
        match list.iter_mut().find(|old| is_same_kind(old, &new)) {
            Some(old) if old.at < new.at => *old = new,
            Some(_) => {}
            None => list.push(new),
        }
    }
}
