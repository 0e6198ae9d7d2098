//! What a registry said, in the form in which it goes to peers and to a bucket. It never holds a credential.

use std::{fmt, time::SystemTime};

use nearpull_oci::{Digest, Name, Tag};
use serde::{Deserialize, Serialize};

use crate::SeenBy;

/// One answer of a registry: about what, to which kind of caller, and when.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statement {
    pub name: Name,
    pub topic: Topic,
    pub said: Said,
    pub to: SeenBy,
    /// By the clock of the node that asked. Passing a statement on never changes it.
    pub at: SystemTime,
    /// The node that gives it did not hear it from the registry itself.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_second_hand: bool,
}

/// What a statement is about, within its repository.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Topic {
    /// Whether the repository is public.
    Repository,
    Manifest(Digest),
    Blob(Digest),
    /// For clients of one [`nearpull_oci::Accept::class`].
    Tag {
        tag: Tag,
        accept: u8,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Said {
    /// The repository is public, or it has the manifest or the blob.
    Yes,
    /// The tag names this manifest.
    Means { digest: Digest, media_type: String, size: u64 },
    /// A 404 or a 410.
    Missing,
    /// The repository is closed to anonymous callers, or a policy blocks the tag or the object.
    Refused,
}

impl Statement {
    pub fn is_confirmation(&self) -> bool {
        matches!(self.said, Said::Yes | Said::Means { .. })
    }
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Repository => f.write_str("repository"),
            Self::Manifest(digest) => write!(f, "manifest {digest}"),
            Self::Blob(digest) => write!(f, "blob {digest}"),
            Self::Tag { tag, accept } => write!(f, "tag {tag} {accept}"),
        }
    }
}
