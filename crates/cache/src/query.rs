//! What a request asks: who wants which object, under which repository's name.

use nearpull_bucket::Content;
use nearpull_oci::{Digest, Name};
use nearpull_peers::wire::Subject;
use nearpull_policy::RecordKey;
use nearpull_store::Key;
use nearpull_upstream::Credential;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Query {
    pub caller: Caller,
    pub name: Name,
    pub object: Object,
}

/// Who is asking.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Caller {
    pub origin: Origin,
    pub credential: Option<Credential>,
    /// Whether it goes on to its next host when nearpull refuses.
    pub has_fallback: bool,
    /// Present if it is on this node and has yet to be asked for a login.
    pub unasked: Option<Unasked>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Origin {
    /// A process on this node, over loopback.
    Node,
    /// Another machine, where the operator has opened the main listener to it.
    Remote,
    /// The listener for pods.
    Pod,
    /// The admin socket: `nearpull warm`, or a warm list.
    Operator,
    /// Another node, which has shown the cluster's certificate.
    Peer,
    /// The agent, for a pod whose image the runtime has yet to pull.
    Prefetch(Prefetch),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Prefetch {
    pub need: Need,
    pub rights: Rights,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Need {
    /// The pod is on this node.
    Bound,
    /// The pod will come when its turn in a rollout does. It gets only spare capacity.
    Rollout,
    /// The pod may never come. It spends no quota either.
    Guess,
}

/// What a prefetch may read, which follows from where the bytes go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Rights {
    /// What the runtime could with no credential. They go into its store, where any pod can use them.
    AnyPod,
    /// What its credential or the node's identity opens. They go into the cache or into staging, where every reader is
    /// authorized again.
    Identity,
    /// What the cache, the peers and the bucket have, to the same places. No registry is asked, so nothing is recorded.
    Hint,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Unasked {
    /// It gives a pod's login to a mirror that asks, and comes back with none if the pod has none.
    Containerd,
    /// A challenge may make it give up.
    OtherClient,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Object {
    Blob(Digest),
    Manifest(Digest),
}

impl Caller {
    pub const fn anonymous(origin: Origin) -> Self {
        Self { origin, credential: None, has_fallback: false, unasked: None }
    }

    pub fn is_hint(&self) -> bool {
        matches!(self.origin, Origin::Prefetch(Prefetch { rights: Rights::Hint, .. }))
    }

    pub(crate) fn is_guess(&self) -> bool {
        matches!(self.origin, Origin::Prefetch(Prefetch { need: Need::Guess, .. }))
    }
}

impl Query {
    pub fn blob(caller: &Caller, name: &Name, digest: &Digest) -> Self {
        Self { caller: caller.clone(), name: name.clone(), object: Object::Blob(digest.clone()) }
    }

    pub fn manifest(caller: &Caller, name: &Name, digest: &Digest) -> Self {
        Self { caller: caller.clone(), name: name.clone(), object: Object::Manifest(digest.clone()) }
    }

    pub fn digest(&self) -> &Digest {
        let (Object::Blob(digest) | Object::Manifest(digest)) = &self.object;
        digest
    }

    pub fn is_manifest(&self) -> bool {
        matches!(self.object, Object::Manifest(_))
    }

    /// The object's name in the store.
    pub fn key(&self) -> Key {
        let key = if self.is_manifest() { Key::manifest } else { Key::blob };
        key(&self.name.registry, self.digest())
    }

    /// The object's name in a bucket.
    pub fn content(&self) -> Content {
        let content = if self.is_manifest() { Content::Manifest } else { Content::Blob };
        content(self.name.registry.clone(), self.digest().clone())
    }

    /// The object's name in records.
    pub fn record_key(&self) -> RecordKey {
        match self.object.clone() {
            Object::Blob(digest) => RecordKey::Blob(digest),
            Object::Manifest(digest) => RecordKey::Manifest(digest),
        }
    }

    /// The object's name among peers.
    pub fn subject(&self) -> Subject {
        Subject {
            registry: self.name.registry.clone(),
            digest: self.digest().clone(),
            is_manifest: self.is_manifest(),
        }
    }
}
