//! What a registry has answered. This form is stored and goes to peers and the bucket. It holds no credential.

use std::{fmt, time::SystemTime};

use nearpull_oci::{Accept, Digest, Name, Reference, Tag};
use serde::{Deserialize, Serialize};

/// One answer of a registry: about what, to which kind of caller, and when.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub name: Name,
    #[serde(rename = "topic")]
    pub key: RecordKey,
    #[serde(rename = "said")]
    pub status: Status,
    #[serde(rename = "to")]
    pub visibility: Visibility,
    /// By the clock of the node that asked. Relaying never changes it. It is absent where a peer, the bucket or a
    /// running download vouched for an object as it handed it over.
    #[serde(with = "optional_time")]
    pub at: Option<SystemTime>,
    /// The node that holds it did not get it from the registry itself.
    #[serde(rename = "is_second_hand", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_relayed: bool,
}

/// What a record is about, within its repository.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RecordKey {
    /// Whether the repository is public.
    Repository,
    Manifest(Digest),
    Blob(Digest),
    /// For clients of one [`Accept::class`].
    Tag {
        tag: Tag,
        accept: u8,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    /// The repository has the manifest or the blob. For a repository: it has served a manifest anonymously.
    #[serde(rename = "yes")]
    Present,
    /// The repository has served only blobs anonymously, the first of them at the record's time. It is never relayed.
    #[serde(skip)]
    ServesBlobs,
    /// The tag names this manifest.
    #[serde(rename = "means")]
    ResolvesTo { digest: Digest, media_type: String, size: u64 },
    /// A 404 or a 410.
    Missing,
    /// The repository is closed to anonymous callers, or a policy blocks the tag or the object.
    Refused,
}

/// The identity to which the registry gave an answer, in order of how many callers it speaks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Visibility {
    /// The node's login, certificate or headers.
    Node,
    /// A caller's credential.
    Credential,
    /// No identity.
    Anyone,
}

impl Record {
    /// An answer that this node got from the registry.
    pub fn own(name: &Name, key: RecordKey, status: Status, visibility: Visibility, at: SystemTime) -> Self {
        Self { name: name.clone(), key, status, visibility, at: Some(at), is_relayed: false }
    }

    /// That the repository has an object, according to whoever handed it over.
    pub fn vouched(name: &Name, key: RecordKey, visibility: Visibility) -> Self {
        Self { name: name.clone(), key, status: Status::Present, visibility, at: None, is_relayed: true }
    }

    pub fn is_confirmation(&self) -> bool {
        !matches!(self.status, Status::Missing | Status::Refused)
    }
}

impl RecordKey {
    pub fn of(reference: &Reference, accept: &Accept) -> Self {
        match reference {
            Reference::Tag(tag) => Self::tag(tag, accept),
            Reference::Digest(digest) => Self::Manifest(digest.clone()),
        }
    }

    pub fn tag(tag: &Tag, accept: &Accept) -> Self {
        Self::Tag { tag: tag.clone(), accept: accept.class() }
    }

    pub fn is_tag(&self) -> bool {
        matches!(self, Self::Tag { .. })
    }

    pub fn is_blob(&self) -> bool {
        matches!(self, Self::Blob(_))
    }
}

/// The names of stored files are made from this.
impl fmt::Display for RecordKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Repository => f.write_str("repository"),
            Self::Manifest(digest) => write!(f, "manifest {digest}"),
            Self::Blob(digest) => write!(f, "blob {digest}"),
            Self::Tag { tag, accept } => write!(f, "tag {tag} {accept}"),
        }
    }
}

/// An absent time is stored as zero.
pub mod optional_time {
    use std::time::{SystemTime, UNIX_EPOCH};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(time: &Option<SystemTime>, to: S) -> Result<S::Ok, S::Error> {
        time.unwrap_or(UNIX_EPOCH).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SystemTime>, D::Error> {
        Ok(Some(SystemTime::deserialize(from)?).filter(|time| *time != UNIX_EPOCH))
    }
}
