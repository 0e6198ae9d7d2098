//! The JSON files that hold records.
//!
//! A file of 0.1.0 lacks `proof`, `seen` or `checked`. That version took any successful answer for the registry's, so
//! such a file still names an image but is no record.

use std::time::SystemTime;

use bytes::Bytes;
use nearpull_oci::{Digest, Name, Tag};
use nearpull_policy::{Record, RecordKey, Verifiers, Visibility, optional_time};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Key, key::Kind};

pub trait RecordFile: Serialize + DeserializeOwned + Send + Sync + 'static {
    const KIND: Kind;

    fn key(&self) -> Key;

    fn decode(key: &Key, file: Bytes) -> Option<Self> {
        serde_json::from_slice(&file).ok().filter(|decoded: &Self| decoded.key() == *key)
    }
}

/// The registry served this repository to a request with no identity.
#[derive(Serialize, Deserialize)]
pub struct Public {
    pub name: Name,
    pub checked: SystemTime,
    pub proof: Option<Proof>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Proof {
    Manifest,
    Blobs,
}

/// The registry has this blob in this repository.
#[derive(Serialize, Deserialize)]
pub struct BlobLink {
    pub name: Name,
    pub digest: Digest,
    pub size: u64,
    pub seen: Option<Seen>,
}

/// The registry has this manifest in this repository.
#[derive(Serialize, Deserialize)]
pub struct ManifestLink {
    pub name: Name,
    pub digest: Digest,
    pub seen: Option<Seen>,
}

/// To whom the registry last gave an object, and when.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Seen {
    pub by: Visibility,
    #[serde(with = "optional_time")]
    pub at: Option<SystemTime>,
}

/// What a tag last resolved to for clients of one [`nearpull_oci::Accept::class`].
#[derive(Serialize, Deserialize)]
pub struct Tagged {
    pub name: Name,
    pub tag: Tag,
    pub accept: u8,
    pub digest: Digest,
    pub media_type: String,
    pub size: u64,
    pub checked: Option<SystemTime>,
}

/// The registry's denials to this node and the relayed records, on one key.
#[derive(Serialize, Deserialize)]
pub struct RecordList {
    pub name: Name,
    #[serde(rename = "topic")]
    pub key: RecordKey,
    #[serde(rename = "statements")]
    pub records: Vec<Record>,
}

/// Of the logins that open a repository's kept private images.
#[derive(Serialize, Deserialize)]
pub struct VerifierList {
    pub name: Name,
    pub verifiers: Verifiers,
}

impl RecordFile for Public {
    const KIND: Kind = Kind::Public;

    fn key(&self) -> Key {
        Key::confirmation(&self.name, &RecordKey::Repository)
    }
}

impl RecordFile for BlobLink {
    const KIND: Kind = Kind::BlobLink;

    fn key(&self) -> Key {
        Key::confirmation(&self.name, &RecordKey::Blob(self.digest.clone()))
    }
}

impl RecordFile for ManifestLink {
    const KIND: Kind = Kind::ManifestLink;

    fn key(&self) -> Key {
        Key::confirmation(&self.name, &RecordKey::Manifest(self.digest.clone()))
    }
}

impl RecordFile for Tagged {
    const KIND: Kind = Kind::Tag;

    fn key(&self) -> Key {
        Key::confirmation(&self.name, &RecordKey::Tag { tag: self.tag.clone(), accept: self.accept })
    }
}

impl RecordFile for RecordList {
    const KIND: Kind = Kind::RecordList;

    fn key(&self) -> Key {
        Key::record_list(&self.name, &self.key)
    }
}

impl RecordFile for VerifierList {
    const KIND: Kind = Kind::Verifiers;

    fn key(&self) -> Key {
        Key::verifiers(&self.name)
    }
}
