//! Small files: manifests, and notes of what registries have said. They are answered from memory and written
//! behind, so they cost a pull no disk time and work for a while with no disk at all.

use std::{any::Any, sync::Arc, time::SystemTime};

use bytes::Bytes;
use lru::LruCache;
use nearpull_oci::{Digest, Manifest, Name, Tag};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Key, Statement, Topic, key::Kind};

const MEMORY: usize = 4 << 20;
/// About what an entry takes beside its bytes.
const OVERHEAD: usize = 256;

/// Something that a registry has said, stored as JSON.
pub trait Note: Serialize + DeserializeOwned + Send + Sync + 'static {
    const KIND: Kind;

    fn key(&self) -> Key;
}

/// The registry served this repository to a request with no identity.
#[derive(Debug, Serialize, Deserialize)]
pub struct Public {
    pub name: Name,
    pub checked: SystemTime,
    /// Absent in the notes of 0.1.0, which took any successful answer for proof.
    pub proof: Option<PublicProof>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PublicProof {
    /// A manifest, which shows that the whole repository is public.
    Manifest,
    /// Only blobs, each of which shows no more than that it is public itself. The note's time is that of the first.
    Blobs,
}

/// The registry has this blob in this repository.
#[derive(Debug, Serialize, Deserialize)]
pub struct BlobLink {
    pub name: Name,
    pub digest: Digest,
    pub size: u64,
    /// Absent in the notes of 0.1.0.
    pub seen: Option<Seen>,
}

/// The registry has this manifest in this repository.
#[derive(Debug, Serialize, Deserialize)]
pub struct ManifestLink {
    pub name: Name,
    pub digest: Digest,
    /// Absent in the notes of 0.1.0.
    pub seen: Option<Seen>,
}

/// To whom the registry last showed an object, and when.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seen {
    pub by: SeenBy,
    pub at: SystemTime,
}

/// In order of how many callers it speaks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SeenBy {
    /// A request with the node's login, certificate or headers.
    Node,
    /// A request with a caller's credential.
    Credential,
    /// A request with no identity.
    Anyone,
}

/// What a tag last meant to clients of one [`nearpull_oci::Accept::class`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tagged {
    pub name: Name,
    pub tag: Tag,
    pub accept: u8,
    pub digest: Digest,
    pub media_type: String,
    pub size: u64,
    /// When the registry confirmed it. Absent in the notes of 0.1.0.
    pub checked: Option<SystemTime>,
}

/// The registry's denials to this node, and the second-hand word that the node has taken, on one topic.
#[derive(Debug, Serialize, Deserialize)]
pub struct StatementList {
    pub name: Name,
    pub topic: Topic,
    pub statements: Vec<Statement>,
}

macro_rules! notes {
    ($($note:ident in $kind:ident about ($($field:ident: $type:ty),*) as $subject:literal;)+) => {$(
        impl $note {
            pub fn key_of(name: &Name, $($field: &$type),*) -> Key {
                Key::note(Kind::$kind, &name.registry, &format!($subject, name.repository, $($field),*))
            }
        }

        impl Note for $note {
            const KIND: Kind = Kind::$kind;

            fn key(&self) -> Key {
                Self::key_of(&self.name, $(&self.$field),*)
            }
        }
    )+};
}

notes! {
    Public in Public about () as "{}";
    BlobLink in BlobLink about (digest: Digest) as "{}@{}";
    ManifestLink in ManifestLink about (digest: Digest) as "{}@{}";
    Tagged in Tag about (tag: Tag, accept: u8) as "{}:{} {}";
    StatementList in Statements about (topic: Topic) as "{} {}";
}

/// A manifest's file is its media type, a line feed, and its bytes.
pub fn encode_manifest(manifest: &Manifest) -> Vec<u8> {
    [manifest.media_type().as_bytes(), b"\n", manifest.bytes()].concat()
}

pub fn decode_manifest(key: &Key, file: Bytes) -> Option<Manifest> {
    let line = file.iter().position(|byte| *byte == b'\n')?;
    Manifest::new(file.slice(line + 1..), Some(str::from_utf8(&file[..line]).ok()?), Some(&key.digest)).ok()
}

pub fn decode_note<N: Note>(key: &Key, file: Bytes) -> Option<N> {
    serde_json::from_slice(&file).ok().filter(|note: &N| note.key() == *key)
}

/// `None` says that the file is to be taken as gone, even if it could not be deleted.
pub type Entry = Option<Arc<dyn Any + Send + Sync>>;

/// The small files used last, parsed.
pub struct Recent {
    entries: LruCache<Key, (Entry, usize)>,
    weight: usize,
}

impl Recent {
    pub fn new() -> Self {
        Self { entries: LruCache::unbounded(), weight: 0 }
    }

    pub fn get(&mut self, key: &Key) -> Option<Entry> {
        self.entries.get(key).map(|(entry, _)| entry.clone())
    }

    pub fn put(&mut self, key: Key, entry: Entry, length: usize) {
        let weight = 2 * length + OVERHEAD;
        self.weight += weight;
        self.weight -= self.entries.put(key, (entry, weight)).map_or(0, |(_, weight)| weight);
        while self.weight > MEMORY && self.entries.len() > 1 {
            self.weight -= self.entries.pop_lru().map_or(0, |(_, (_, weight))| weight);
        }
    }

    pub fn remove(&mut self, key: &Key) {
        self.weight -= self.entries.pop(key).map_or(0, |(_, weight)| weight);
    }
}
