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
pub enum Prefetch {
    /// Into the cache, where every reader is authorized again. It may use the node's identity.
    Cache,
    /// Into the runtime, where any pod can use it. It may read only what the runtime could with no credential.
    Unpack,
    /// For a pod that may never come. It uses no identity.
    Guess,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Object {
    Blob(Digest),
    Manifest(Digest),
}

impl Caller {
    pub const fn anonymous(origin: Origin) -> Self {
        Self { origin, credential: None, has_fallback: false }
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
