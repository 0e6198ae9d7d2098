use std::{
    hash::{Hash, Hasher},
    path::{Path, PathBuf},
};

use nearpull_oci::{Digest, Registry};
use serde::{Deserialize, Serialize};

/// What a stored file is. Each kind has a folder of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Blob,
    Manifest,
    BlobLink,
    ManifestLink,
    Tag,
    Public,
    Statements,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::Blob,
        Self::Manifest,
        Self::BlobLink,
        Self::ManifestLink,
        Self::Tag,
        Self::Public,
        Self::Statements,
    ];

    pub fn folder(self) -> &'static str {
        match self {
            Self::Blob => "blobs",
            Self::Manifest => "manifests",
            Self::BlobLink => "blob-links",
            Self::ManifestLink => "manifest-links",
            Self::Tag => "tags",
            Self::Public => "public",
            Self::Statements => "statements",
        }
    }
}

/// The name of one stored file. The registry is part of it, so that no registry can spoil or read another's.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub(crate) kind: Kind,
    pub(crate) registry: Registry,
    pub(crate) digest: Digest,
}

/// A hit looks up six keys, and a part of the digest tells them apart as well as the whole.
impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.digest.as_bytes()[..8]);
    }
}

impl Key {
    pub fn blob(registry: &Registry, digest: &Digest) -> Self {
        Self { kind: Kind::Blob, registry: registry.clone(), digest: digest.clone() }
    }

    pub fn manifest(registry: &Registry, digest: &Digest) -> Self {
        Self { kind: Kind::Manifest, ..Self::blob(registry, digest) }
    }

    /// A note is filed under the hash of what it is about, which no name can outgrow or escape from.
    pub(crate) fn note(kind: Kind, registry: &Registry, subject: &str) -> Self {
        Self { kind, registry: registry.clone(), digest: Digest::sha256(subject.as_bytes()) }
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    pub fn digest(&self) -> &Digest {
        &self.digest
    }

    /// `blobs/registry.example_5000/sha256-<hex>`
    pub(crate) fn path(&self) -> PathBuf {
        let file = format!("{}-{}", self.digest.algorithm().as_str(), self.digest.hex());
        Path::new(self.kind.folder()).join(self.registry.as_str().replace(':', "_")).join(file)
    }

    pub(crate) fn registry_of(folder: &str) -> Option<Registry> {
        folder.replace('_', ":").parse().ok()
    }

    pub(crate) fn digest_of(file: &str) -> Option<Digest> {
        file.replacen('-', ":", 1).parse().ok()
    }
}
