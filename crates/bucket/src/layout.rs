//! The names of objects. No I/O.
//!
//! ```text
//! v1/blobs/REGISTRY/sha256-HEX
//! v1/manifests/REGISTRY/sha256-HEX
//! v1/confirmed/REGISTRY/REPOSITORY/{_public, _manifests/sha256-HEX, _blobs/sha256-HEX, _tags/TAG/CLASS}
//! v1/denied/…                         the same
//! v1/verifiers/REGISTRY/REPOSITORY/_logins
//! v1/uploads/ID, v1/prunes/ID
//! ```
//!
//! No part of a repository's name starts with `_`, so none can be taken for one of those directories. `REGISTRY` spells a
//! colon as `_`. `CLASS` stands for the manifest types that a client accepts, and is 15 for container runtimes. A
//! manifest's Content-Type is its media type. The objects under `confirmed` and `denied` are the policy's records as JSON,
//! and a manifest is confirmed only once the bucket has its whole image. The time of that is its last use.
//!
//! A later format gets a directory of its own, and objects with unknown names are left alone.

use std::fmt;

use nearpull_oci::{Digest, Name, Registry};
use nearpull_policy::{Record, RecordKey};

/// The version of the layout. Another one gets a directory beside this, so that old and new nodes can share a bucket.
pub const VERSION: &str = "v1";
pub const UPLOADS: &str = "uploads";
pub const PRUNES: &str = "prunes";

/// A blob or a manifest. As on disk, no registry can spoil or read another's.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Content {
    Blob(Registry, Digest),
    Manifest(Registry, Digest),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Key {
    Content(Content),
    /// The registry's last yes.
    Confirmed(Name, RecordKey),
    /// Its last no.
    Denied(Name, RecordKey),
    /// Of the logins that open the repository's kept private images.
    Verifiers(Name),
    /// The notice of an upload in progress.
    Upload(String),
    /// The notice of a prune in progress.
    Prune(String),
}

impl Key {
    pub fn of(record: &Record) -> Self {
        let key = if record.is_confirmation() { Self::Confirmed } else { Self::Denied };
        key(record.name.clone(), record.key.clone())
    }

    /// `None` for an object that is not nearpull's.
    pub fn parse(text: &str) -> Option<Self> {
        let registry = |text: &str| text.replace('_', ":").parse::<Registry>().ok();
        let digest = |text: &str| text.replacen('-', ":", 1).parse::<Digest>().ok();
        let subject = |text: &str| {
            let (host, rest) = text.split_once('/')?;
            let (repository, record_key) = rest.split_once("/_")?;
            let record_key = match record_key.split('/').collect::<Vec<_>>()[..] {
                ["public"] => RecordKey::Repository,
                ["manifests", file] => RecordKey::Manifest(digest(file)?),
                ["blobs", file] => RecordKey::Blob(digest(file)?),
                ["tags", tag, class] => {
                    RecordKey::Tag { tag: tag.parse().ok()?, accept: class.parse().ok()? }
                }
                _ => return None,
            };
            Some((Name::new(registry(host)?, repository.parse().ok()?), record_key))
        };
        let content = |kind: fn(Registry, Digest) -> Content, text: &str| {
            let (host, file) = text.split_once('/')?;
            Some(Self::Content(kind(registry(host)?, digest(file)?)))
        };
        let key = match text.strip_prefix(VERSION)?.strip_prefix('/')?.split_once('/')? {
            ("blobs", rest) => content(Content::Blob, rest),
            ("manifests", rest) => content(Content::Manifest, rest),
            ("confirmed", rest) => subject(rest).map(|(name, record_key)| Self::Confirmed(name, record_key)),
            ("denied", rest) => subject(rest).map(|(name, record_key)| Self::Denied(name, record_key)),
            ("verifiers", rest) => {
                let (host, repository) = rest.strip_suffix("/_logins")?.split_once('/')?;
                Some(Self::Verifiers(Name::new(registry(host)?, repository.parse().ok()?)))
            }
            (UPLOADS, id) => Some(Self::Upload(id.into())),
            (PRUNES, id) => Some(Self::Prune(id.into())),
            _ => None,
        };
        // Another spelling of the same name is another object.
        key.filter(|key| key.to_string() == text)
    }
}

fn host(registry: &Registry) -> String {
    registry.as_str().replace(':', "_")
}

/// The directories that hold the confirmed tags and manifests of one repository, or of all.
pub fn image_directories(name: Option<&Name>) -> Vec<String> {
    let Some(Name { registry, repository }) = name else { return vec!["confirmed".into()] };
    ["tags", "manifests"].map(|kind| format!("confirmed/{}/{repository}/_{kind}", host(registry))).into()
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = |digest: &Digest| format!("{}-{}", digest.algorithm().as_str(), digest.hex());
        let subject = |name: &Name, record_key: &RecordKey| {
            let record_key = match record_key {
                RecordKey::Repository => "public".into(),
                RecordKey::Manifest(digest) => format!("manifests/{}", file(digest)),
                RecordKey::Blob(digest) => format!("blobs/{}", file(digest)),
                RecordKey::Tag { tag, accept } => format!("tags/{tag}/{accept}"),
            };
            format!("{}/{}/_{record_key}", host(&name.registry), name.repository)
        };
        let (directory, rest) = match self {
            Self::Content(Content::Blob(from, digest)) => {
                ("blobs", format!("{}/{}", host(from), file(digest)))
            }
            Self::Content(Content::Manifest(from, digest)) => {
                ("manifests", format!("{}/{}", host(from), file(digest)))
            }
            Self::Confirmed(name, record_key) => ("confirmed", subject(name, record_key)),
            Self::Denied(name, record_key) => ("denied", subject(name, record_key)),
            Self::Verifiers(name) => {
                ("verifiers", format!("{}/{}/_logins", host(&name.registry), name.repository))
            }
            Self::Upload(id) => (UPLOADS, id.clone()),
            Self::Prune(id) => (PRUNES, id.clone()),
        };
        write!(f, "{VERSION}/{directory}/{rest}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_documented_names_read_back() {
        let file = format!("sha256-{}", Digest::sha256(b"").hex());
        for text in [
            format!("v1/blobs/registry.example_5000/{file}"),
            format!("v1/manifests/[__1]_5000/{file}"),
            format!("v1/confirmed/docker.io/library/nginx/_manifests/{file}"),
            format!("v1/confirmed/ghcr.io/a__b/blobs/_blobs/{file}"),
            "v1/confirmed/ghcr.io/a/_tags/_public/15".into(),
            "v1/denied/ghcr.io/a/b/_public".into(),
            "v1/uploads/1f".into(),
            "v1/prunes/1f".into(),
        ] {
            assert_eq!(Key::parse(&text).map(|key| key.to_string()), Some(text));
        }
    }

    #[test]
    fn other_names_are_not_nearpulls() {
        for text in
            ["v2/uploads/a", "v1/notes", "v1/blobs/a/b", "v1/denied/GHCR.io/a/_public", "v1/denied/a/_public"]
        {
            assert_eq!(Key::parse(text), None, "{text}");
        }
    }
}
