use std::{
    fmt::{self, Write},
    hash::{Hash, Hasher},
    path::{Path, PathBuf},
};

use nearpull_oci::{Digest, Name, Registry};
use nearpull_policy::RecordKey;
use serde::{Deserialize, Serialize};

/// What a stored file is. Each kind has a directory of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Blob,
    /// Of the blob with the same digest.
    Checksums,
    Manifest,
    BlobLink,
    ManifestLink,
    Tag,
    Public,
    #[serde(rename = "statements")]
    RecordList,
    Verifiers,
}

impl Kind {
    pub const ALL: [Self; 9] = [
        Self::Blob,
        Self::Checksums,
        Self::Manifest,
        Self::BlobLink,
        Self::ManifestLink,
        Self::Tag,
        Self::Public,
        Self::RecordList,
        Self::Verifiers,
    ];

    pub fn directory(self) -> &'static str {
        match self {
            Self::Blob => "blobs",
            Self::Checksums => "checksums",
            Self::Manifest => "manifests",
            Self::BlobLink => "blob-links",
            Self::ManifestLink => "manifest-links",
            Self::Tag => "tags",
            Self::Public => "public",
            Self::RecordList => "statements",
            Self::Verifiers => "verifiers",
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

/// A hit looks up several keys, and a part of the digest tells them apart as well as the whole.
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

    pub(crate) fn checksums(&self) -> Self {
        Self { kind: Kind::Checksums, ..self.clone() }
    }

    /// The file of the node's own confirmation.
    pub fn confirmation(name: &Name, key: &RecordKey) -> Self {
        let repository = &name.repository;
        match key {
            RecordKey::Repository => Self::hashed(Kind::Public, name, format_args!("{repository}")),
            RecordKey::Manifest(it) => {
                Self::hashed(Kind::ManifestLink, name, format_args!("{repository}@{it}"))
            }
            RecordKey::Blob(it) => Self::hashed(Kind::BlobLink, name, format_args!("{repository}@{it}")),
            RecordKey::Tag { tag, accept } => {
                Self::hashed(Kind::Tag, name, format_args!("{repository}:{tag} {accept}"))
            }
        }
    }

    pub(crate) fn record_list(name: &Name, key: &RecordKey) -> Self {
        Self::hashed(Kind::RecordList, name, format_args!("{} {key}", name.repository))
    }

    pub(crate) fn verifiers(name: &Name) -> Self {
        Self::hashed(Kind::Verifiers, name, format_args!("{}", name.repository))
    }

    /// A record is filed under the hash of what it is about, which no name can outgrow or escape from.
    fn hashed(kind: Kind, name: &Name, subject: fmt::Arguments) -> Self {
        let mut text = String::with_capacity(256);
        let _ = text.write_fmt(subject);
        Self { kind, registry: name.registry.clone(), digest: Digest::sha256(text.as_bytes()) }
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
        Path::new(self.kind.directory()).join(self.registry.as_str().replace(':', "_")).join(file)
    }

    pub(crate) fn registry_of(directory: &str) -> Option<Registry> {
        directory.replace('_', ":").parse().ok()
    }

    pub(crate) fn digest_of(file: &str) -> Option<Digest> {
        file.replacen('-', ":", 1).parse().ok()
    }
}
