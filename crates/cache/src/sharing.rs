//! What peers get from this node: only what it has or is already fetching, and only by digest. A peer's
//! request starts no download. Each node authorizes its own callers, in an outage on the statements of others.

mod stand_in;

use std::{sync::Arc, time::Duration};

use nearpull_oci::{ByteRange, Digest, Name};
use nearpull_peers::{
    Peers,
    wire::{self, Subject, Time},
};
use nearpull_store::{Blob, Key, SeenBy, Store};
pub use stand_in::{Announcement, PeerStandIn, Question, RemovalOrder, Reply};
use tokio::time::{sleep, timeout};

use crate::{
    BlobAnswer, ManifestAnswer, Outcome,
    access::{Access, Basis, Grant},
    download::{Downloads, State},
    fetch::{Demand, Priority},
    query::{Caller, Origin, Query},
};

const LOOK_AGAIN: Duration = Duration::from_millis(20);
const PEER: Caller = Caller::anonymous(Origin::Peer);

/// An answer for a peer.
pub struct Shared<T> {
    pub answer: T,
    /// The value of [`wire::LINKED`], if the registry is known to have the object in the repository that the peer named.
    pub linked: Option<&'static str>,
}

impl<T> Shared<T> {
    fn new(answer: T, grant: &Grant) -> Self {
        let linked = match grant.seen_by() {
            SeenBy::Anyone => Some(wire::LINKED_FOR_ANYONE),
            SeenBy::Credential => Some(wire::LINKED_FOR_CALLERS),
            // The peer's callers may not be entitled to this node's identity.
            SeenBy::Node => None,
        };
        Self { answer, linked }
    }
}

pub struct Sharing {
    peers: Arc<Peers>,
    stand_in: Arc<PeerStandIn>,
    store: Arc<Store>,
    access: Arc<Access>,
    downloads: Arc<Downloads>,
    stall_timeout: Duration,
}

impl Sharing {
    pub(crate) fn new(
        stand_in: Arc<PeerStandIn>,
        store: Arc<Store>,
        access: Arc<Access>,
        downloads: Arc<Downloads>,
        stall_timeout: Duration,
    ) -> Self {
        Self { peers: stand_in.peers().clone(), stand_in, store, access, downloads, stall_timeout }
    }

    pub fn peers(&self) -> &Arc<Peers> {
        &self.peers
    }

    pub async fn statements(&self, question: &Question) -> Reply {
        let Question { name, topic } = question;
        let statements = self.access.statements().to_pass_on(name, topic, self.peers.shares_private()).await;
        self.stand_in.reply(question, &statements)
    }

    pub fn note_announcement(&self, announcement: Announcement) {
        self.stand_in.note_announcement(announcement);
    }

    /// Lets the nodes of a large cluster find this one's statements. It never ends.
    pub async fn keep_announcing(&self) {
        self.stand_in.keep_announcing(&self.store).await;
    }

    pub async fn stores(&self, subject: &Subject) -> bool {
        let key = if subject.is_manifest { Key::manifest } else { Key::blob };
        self.store.last_use(&key(&subject.registry, &subject.digest)).await.is_some()
    }

    pub async fn manifest(
        &self,
        name: &Name,
        digest: &Digest,
        ticket: Time,
    ) -> Option<Shared<ManifestAnswer>> {
        let query = Query::manifest(&PEER, name, digest);
        if self.store.peek_manifest(&query.key()).await.is_none()
            && self.peers.may_follow(&query.subject(), ticket).await
        {
            self.peers.outcome(&query.subject()).await;
        }
        let grant = self.access.authorize(&query, Basis::Peer(&[])).await.ok()?;
        Some(Shared::new(
            ManifestAnswer::of(Outcome::Hit, self.access.stored_manifest(&grant).await?),
            &grant,
        ))
    }

    pub async fn blob(
        &self,
        name: &Name,
        digest: &Digest,
        ranges: &[ByteRange],
        ticket: Time,
    ) -> Option<Shared<BlobAnswer>> {
        let query = Query::blob(&PEER, name, digest);
        if let Some(download) = self.downloads.get(&query.key())
            && self.peers.may_follow(&query.subject(), ticket).await
            // Read-ahead may have stopped part of the way.
            && let _interest = download.want(Demand { priority: Priority::Runtime, until: u64::MAX })
            && let State::Running { .. } | State::Verified = download.opened().await
        {
            let grant = self.access.authorize(&query, Basis::Peer(&download.grants())).await.ok()?;
            return Some(Shared::new(
                BlobAnswer::following(Outcome::Collapsed, &download, &grant, ranges, None)?,
                &grant,
            ));
        }
        let grant = self.access.authorize(&query, Basis::Peer(&[])).await.ok()?;
        let blob = timeout(self.stall_timeout, self.hashed_blob(&grant)).await.ok()??;
        Some(Shared::new(BlobAnswer::stored(blob, ranges), &grant))
    }

    /// A damaged file must not spread, so a peer waits until this process has hashed it.
    async fn hashed_blob(&self, grant: &Grant) -> Option<Arc<Blob>> {
        loop {
            let blob = self.access.stored_blob(grant).await?;
            if self.store.has_hashed(&grant.query().key(), &blob) {
                return Some(blob);
            }
            sleep(LOOK_AGAIN).await;
        }
    }
}
