//! The peers as a source of records.
//!
//! A node asks all of its members. In a large cluster those are only some of the nodes, so each other node tells two
//! members what it has records on, and these refer the asker to it.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_oci::{Digest, ImageRef, Name};
use nearpull_peers::{AllNodes, Peers, wire};
use nearpull_policy::{Record, RecordKey, Verifiers};
use nearpull_store::Store;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::access::{RecordSource, Removal};

/// How many nodes a member refers an asker to, and how many the asker follows up.
const REFERRED: usize = 8;
const FOLLOWED: usize = 32;
const RECORDS_OF_ONE_NODE: usize = 32;
const ANNOUNCED_KEYS: usize = 4096;
const ANNOUNCING_NODES: usize = 256;
const LOOK_FOR_CHANGES: Duration = Duration::from_secs(15);
const ANNOUNCE_AGAIN: Duration = Duration::from_secs(300);
const REMOVAL_DEADLINE: Duration = Duration::from_secs(30);

/// The body of [`wire::RECORDS`].
#[derive(Serialize, Deserialize)]
pub struct Question {
    pub name: Name,
    #[serde(rename = "topic")]
    pub key: RecordKey,
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    /// A later version may add kinds, which must not spoil the others.
    #[serde(rename = "statements")]
    records: Vec<serde_json::Value>,
    /// Nodes that have announced the key.
    others: Vec<SocketAddr>,
    #[serde(default)]
    verifiers: Verifiers,
}

/// The body of [`wire::ANNOUNCE`]. It replaces the node's last one.
#[derive(Serialize, Deserialize)]
pub struct Announcement {
    from: SocketAddr,
    /// By [`fingerprint`].
    #[serde(rename = "topics")]
    keys: Vec<u64>,
}

/// The body of [`wire::REMOVE`].
#[derive(Serialize, Deserialize)]
pub struct RemovalOrder {
    pub image: ImageRef,
    pub digests: Vec<Digest>,
}

pub struct PeerRecords {
    peers: Arc<Peers>,
    announced: Mutex<HashMap<SocketAddr, (Instant, Vec<u64>)>>,
}

fn fingerprint(name: &Name, key: &RecordKey) -> u64 {
    let digest = Digest::sha256(format!("{name} {key}").as_bytes());
    digest.as_bytes().first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

impl PeerRecords {
    pub fn new(peers: Arc<Peers>) -> Arc<Self> {
        Arc::new(Self { peers, announced: Mutex::default() })
    }

    pub(super) fn peers(&self) -> &Arc<Peers> {
        &self.peers
    }

    pub(super) fn reply(&self, question: &Question, records: &[Record], verifiers: Verifiers) -> Reply {
        let (wanted, announced) = (fingerprint(&question.name, &question.key), self.announced.lock());
        let mut others: Vec<_> =
            announced.iter().filter(|(_, (_, keys))| keys.binary_search(&wanted).is_ok()).collect();
        others.sort_by_key(|(_, (at, _))| at.elapsed());
        Reply {
            verifiers,
            records: records.iter().filter_map(|it| serde_json::to_value(it).ok()).collect(),
            others: others.into_iter().take(REFERRED).map(|(address, _)| *address).collect(),
        }
    }

    pub(super) fn note_announcement(&self, Announcement { from, keys }: Announcement) {
        let mut keys: Vec<u64> = keys.into_iter().take(ANNOUNCED_KEYS).collect();
        keys.sort_unstable();
        let mut announced = self.announced.lock();
        announced.retain(|address, (at, _)| *address != from && at.elapsed() < 2 * ANNOUNCE_AGAIN);
        if announced.len() < ANNOUNCING_NODES {
            announced.insert(from, (Instant::now(), keys));
        }
    }

    /// Keeps this node's tags and manifests announced, if it is no member itself. It never ends.
    pub(super) async fn keep_announcing(&self, store: &Store) {
        let (mut last, mut due) = (None, Instant::now());
        loop {
            let (usage, to) = (store.usage(), self.peers.representatives());
            let state = Some((usage.files, usage.stored, to.clone()));
            if !to.is_empty() && (state != last || due <= Instant::now()) {
                let announcement = Announcement { from: self.peers.address(), keys: keys_in(store).await };
                let replies = self.peers.ask_each::<()>(to, wire::ANNOUNCE, &announcement, None).await;
                last = state.filter(|_| replies.iter().all(|(_, reply)| reply.is_ok()));
                due = Instant::now() + ANNOUNCE_AGAIN;
            }
            let pause = if last.is_some() { LOOK_FOR_CHANGES } else { LOOK_FOR_CHANGES / 5 };
            sleep(pause).await;
        }
    }

    async fn ask_around(&self, question: &Question) -> Vec<(SocketAddr, Reply)> {
        if !self.peers.any_reachable().await {
            return Vec::new();
        }
        let ask = async |nodes| {
            let replies = self.peers.ask_each::<Reply>(nodes, wire::RECORDS, question, None).await;
            Vec::from_iter(replies.into_iter().filter_map(|(node, reply)| Some((node, reply.ok()?))))
        };
        let members = self.peers.trusted_members();
        let mut replies = ask(members.clone()).await;
        let mut others = Vec::new();
        for other in replies.iter().flat_map(|(_, reply)| reply.others.iter().take(REFERRED)) {
            if others.len() < FOLLOWED && !others.contains(other) && !members.contains(other) {
                others.extend(self.peers.is_trusted(*other).then_some(*other));
            }
        }
        replies.extend(ask(others).await);
        replies
    }

    async fn survey(&self, question: Question) -> Vec<Record> {
        let mut heard: Vec<(SocketAddr, Record)> = Vec::new();
        for (node, reply) in self.ask_around(&question).await {
            let records = reply.records.into_iter().take(RECORDS_OF_ONE_NODE);
            heard.extend(records.filter_map(|it| Some((node, serde_json::from_value(it).ok()?))));
        }
        heard.sort_by_key(|(_, record)| std::cmp::Reverse(record.at));
        let holders = heard.iter().filter(|(_, it)| it.key == question.key && it.is_confirmation());
        self.peers.note_likely_holders(&question.name, holders.map(|(node, _)| *node));
        heard.into_iter().map(|(_, record)| record).collect()
    }

    async fn remove_on(&self, nodes: &[SocketAddr], order: &RemovalOrder) -> Removal {
        let mut all = Removal { digests: order.digests.clone(), ..Removal::default() };
        let replies =
            self.peers.ask_each::<Removal>(nodes.to_vec(), wire::REMOVE, order, Some(REMOVAL_DEADLINE));
        for (node, reply) in replies.await {
            match reply {
                Ok(removal) => all.add(removal),
                Err(error) => all.problems.push(format!("the node at {node}: {error}")),
            }
        }
        all
    }

    async fn remove_everywhere(&self, image: &ImageRef, digests: &[Digest]) -> Removal {
        let AllNodes { addresses: mut nodes, is_complete } = self.peers.all_nodes().await;
        nodes.retain(|node| *node != self.peers.address());
        let order = RemovalOrder { image: image.clone(), digests: digests.to_vec() };
        let mut all = self.remove_on(&nodes, &order).await;
        // A node may hold by its digest what only another knew by its tag.
        if all.digests.iter().any(|digest| !digests.contains(digest)) {
            let again = self.remove_on(&nodes, &RemovalOrder { digests: all.digests.clone(), ..order }).await;
            all.problems.clear();
            all.add(again);
        }
        if !is_complete {
            all.problems.push("some nodes: the agent did not list them in time".into());
        }
        all
    }
}

/// The most recently confirmed first.
async fn keys_in(store: &Store) -> Vec<u64> {
    let names = store.known_names().await.unwrap_or_default();
    let mut keys = Vec::from_iter(names.iter().map(|it| (it.confirmed, fingerprint(&it.name, &it.key))));
    keys.sort_unstable();
    keys.into_iter().rev().take(ANNOUNCED_KEYS).map(|(_, key)| key).collect()
}

impl RecordSource for PeerRecords {
    fn resolves_tags(&self) -> bool {
        self.peers.decides_tags()
    }

    fn records<'a>(&'a self, name: &'a Name, key: &'a RecordKey) -> BoxFuture<'a, Vec<Record>> {
        self.survey(Question { name: name.clone(), key: key.clone() }).boxed()
    }

    fn shares_private(&self) -> bool {
        self.peers.shares_private()
    }

    fn verifiers<'a>(&'a self, name: &'a Name, key: &'a RecordKey) -> BoxFuture<'a, Vec<Verifiers>> {
        async move {
            let replies = self.ask_around(&Question { name: name.clone(), key: key.clone() }).await;
            replies.into_iter().map(|(_, reply)| reply.verifiers).collect()
        }
        .boxed()
    }

    fn remove<'a>(&'a self, image: &'a ImageRef, digests: &'a [Digest]) -> BoxFuture<'a, Removal> {
        self.remove_everywhere(image, digests).boxed()
    }
}
