//! What peers get from this node: only what it has or is already fetching, and only by digest. A peer's
//! request starts no download. Each node authorizes its own callers, in an outage on the records of others.

mod peer_records;

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use nearpull_oci::{ByteRange, Digest, Name};
use nearpull_peers::{
    Peers,
    wire::{self, Subject, Time},
};
use nearpull_policy::Visibility;
use nearpull_store::{Key, Store};
use nearpull_upstream::ExpiringMap;
pub use peer_records::{Announcement, PeerRecords, Question, RemovalOrder, Reply};
use tokio::time::timeout;

use crate::{
    BlobAnswer, ManifestAnswer, Outcome, SourceKind,
    access::{Access, Grant, Mode, Records},
    download::{Downloads, State},
    fetch::{Demand, Priority},
    query::{Caller, Origin, Query},
};

const PEER: Caller = Caller::anonymous(Origin::Peer);
const RECEIVING: usize = 64;
const RECEIVING_TAKES: Duration = Duration::from_secs(3600);

/// An answer for a peer.
pub struct Shared<T> {
    pub answer: T,
    /// The value of [`wire::LINKED`], if the registry is known to have the object in the repository that the peer named.
    pub linked: Option<&'static str>,
    /// The value of [`wire::RELAYED`].
    pub relayed: Option<&'static str>,
}

impl<T> Shared<T> {
    fn new(answer: T, grant: &Grant) -> Self {
        let linked = match grant.visibility() {
            Visibility::Anyone => Some(wire::LINKED_FOR_ANYONE),
            Visibility::Credential => Some(wire::LINKED_FOR_CALLERS),
            // The peer's callers may not be entitled to this node's identity.
            Visibility::Node => None,
        };
        Self { answer, linked, relayed: None }
    }
}

pub struct Sharing {
    peers: Arc<Peers>,
    peer_records: Arc<PeerRecords>,
    store: Arc<Store>,
    access: Arc<Access>,
    records: Arc<Records>,
    downloads: Arc<Downloads>,
    stall_timeout: Duration,
    /// For the layers whose archives are coming from peers. No record shows yet that their repositories have them.
    receiving: ExpiringMap<Key, Grant>,
}

impl Sharing {
    pub(crate) fn new(
        peer_records: Arc<PeerRecords>,
        store: Arc<Store>,
        access: Arc<Access>,
        records: Arc<Records>,
        downloads: Arc<Downloads>,
        stall_timeout: Duration,
    ) -> Self {
        Self {
            peers: peer_records.peers().clone(),
            peer_records,
            store,
            access,
            records,
            downloads,
            stall_timeout,
            receiving: ExpiringMap::new(RECEIVING),
        }
    }

    pub fn peers(&self) -> &Arc<Peers> {
        &self.peers
    }

    pub async fn records(&self, question: &Question) -> Reply {
        let Question { name, key } = question;
        let records = self.records.to_relay(name, key, self.peers.shares_private()).await;
        let has_verifiers = self.peers.shares_private() && self.records.keeps_private(name) && !key.is_blob();
        let verifiers =
            if has_verifiers { self.store.verifiers(name).await.to_relay() } else { Default::default() };
        self.peer_records.reply(question, &records, verifiers)
    }

    pub fn note_announcement(&self, announcement: Announcement) {
        self.peer_records.note_announcement(announcement);
    }

    /// Lets the nodes of a large cluster find this one's records. It never ends.
    pub async fn keep_announcing(&self) {
        self.peer_records.keep_announcing(&self.store).await;
    }

    pub async fn stores(&self, subject: &Subject) -> bool {
        let key = if subject.is_manifest { Key::manifest } else { Key::blob };
        self.store.last_use(&key(&subject.registry, &subject.digest)).await.is_some()
    }

    pub fn manifest<'a>(
        &'a self,
        name: &'a Name,
        digest: &'a Digest,
        ticket: Time,
    ) -> BoxFuture<'a, Option<Shared<ManifestAnswer>>> {
        Box::pin(async move {
            let query = Query::manifest(&PEER, name, digest);
            if self.store.peek_manifest(&query.key()).await.is_none()
                && self.peers.may_follow(&query.subject(), ticket).await
            {
                self.peers.outcome(&query.subject()).await;
            }
            let grant = self.access.authorize(&query, Mode::Offline(&[])).await.ok()?;
            Some(Shared::new(
                ManifestAnswer::of(Outcome::Hit, grant.stored_manifest(&self.store).await?),
                &grant,
            ))
        })
    }

    pub(crate) fn note_receiving(&self, grant: &Grant) {
        self.receiving.insert(grant.query().key(), grant.clone(), RECEIVING_TAKES);
    }

    /// Whether a peer may have the archive that a blob inflates to, which takes the same permission as the blob. `offer` is
    /// asked for that pairing, and is told how long to wait for a layer that this node is only beginning on.
    pub async fn unpacked<T, F: Future<Output = Option<T>>>(
        &self,
        name: &Name,
        (digest, diff_id): (&Digest, &Digest),
        ticket: Time,
        offer: impl FnOnce(Digest, Duration) -> F,
    ) -> Option<Shared<T>> {
        let query = Query::blob(&PEER, name, digest);
        let subject = query.subject().unpacked(diff_id);
        let is_arriving = self.peers.is_downloading(&subject);
        if is_arriving && !self.peers.may_follow(&subject, ticket).await {
            return None;
        }
        let offer =
            offer(subject.digest, if is_arriving { self.stall_timeout } else { Duration::ZERO }).await?;
        let download = self.downloads.get(&query.key());
        let mut grants = download.as_ref().map(|it| it.grants()).unwrap_or_default();
        grants.extend(self.receiving.get(&query.key()));
        let grant = self.access.authorize(&query, Mode::Offline(&grants)).await.ok()?;
        let source = download.and_then(|it| it.target().map(|it| it.source)).unwrap_or(SourceKind::Peer);
        Some(Shared { relayed: is_arriving.then(|| source.as_str()), ..Shared::new(offer, &grant) })
    }

    pub fn blob<'a>(
        &'a self,
        name: &'a Name,
        digest: &'a Digest,
        ranges: &'a [ByteRange],
        ticket: Time,
    ) -> BoxFuture<'a, Option<Shared<BlobAnswer>>> {
        Box::pin(async move {
            let query = Query::blob(&PEER, name, digest);
            if let Some(download) = self.downloads.get(&query.key())
            && self.peers.may_follow(&query.subject(), ticket).await
            // Read-ahead may have stopped part of the way.
            && let _interest = download.want(Demand { priority: Priority::Peer, until: u64::MAX })
            && let State::Running { .. } | State::Verified = download.opened().await
            {
                let grant = self.access.authorize(&query, Mode::Offline(&download.grants())).await.ok()?;
                let answer = BlobAnswer::following(Outcome::Collapsed, &download, &grant, ranges, None)?;
                return Some(Shared {
                    relayed: download.target().map(|it| it.source.as_str()),
                    ..Shared::new(answer, &grant)
                });
            }
            let grant = self.access.authorize(&query, Mode::Offline(&[])).await.ok()?;
            let blob = timeout(self.stall_timeout, grant.stored_blob(&self.store)).await.ok()??;
            Some(Shared::new(BlobAnswer::stored(blob, ranges, None), &grant))
        })
    }
}
