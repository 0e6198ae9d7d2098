pub mod platform;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::{Deserialize, de::IgnoredAny};

use crate::{Algorithm, Digest, Platform};

/// Twice what containerd and containers/image accept.
pub const MAX_MANIFEST_SIZE: usize = 8 << 20;

pub mod media_type {
    pub const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
    pub const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
    pub const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
    pub const DOCKER_LIST: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
}

#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error("the body is not a manifest")]
    NotAManifest,
    #[error("the manifest's digest is {actual}, not {expected}")]
    WrongDigest { expected: Digest, actual: Digest },
}

/// A manifest exactly as its registry sent it. It is parsed to be looked at, and never written anew.
#[derive(Debug, Clone)]
pub struct Manifest {
    digest: Digest,
    media_type: String,
    bytes: Bytes,
    contents: Contents,
}

/// What a manifest refers to. Entries that nearpull could not fetch anyway are left out.
#[derive(Debug, Clone, Default)]
pub struct Contents {
    pub config: Option<Descriptor>,
    /// The config itself, if its descriptor has it as `data`.
    pub embedded_config: Option<Bytes>,
    pub layers: Vec<Descriptor>,
    pub manifests: Vec<Descriptor>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    /// It has `urls`, so clients fetch it from there and not from the registry.
    pub foreign: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    schema_version: Option<u32>,
    media_type: Option<String>,
    config: Option<Entry>,
    #[serde(alias = "blobs")]
    layers: Option<Vec<Entry>>,
    manifests: Option<Vec<Entry>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    digest: String,
    size: i64,
    platform: Option<EntryPlatform>,
    urls: Option<Vec<IgnoredAny>>,
    data: Option<serde_json::Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EntryPlatform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Entry {
    fn descriptor(self) -> Option<Descriptor> {
        Some(Descriptor {
            digest: self.digest.parse().ok()?,
            size: self.size.try_into().ok()?,
            platform: self.platform.map(|p| Platform::new(&p.os, &p.architecture, p.variant.as_deref())),
            foreign: self.urls.is_some_and(|urls| !urls.is_empty()),
        })
    }
}

impl Manifest {
    /// Checks that `bytes` are a manifest, and that they have the `expected` digest if one is known.
    pub fn new(
        bytes: Bytes,
        content_type: Option<&str>,
        expected: Option<&Digest>,
    ) -> Result<Self, ManifestError> {
        // serde would also read a struct from a JSON array.
        let is_object = bytes.trim_ascii_start().starts_with(b"{");
        let document = serde_json::from_slice::<Document>(&bytes)
            .ok()
            .filter(|document| {
                is_object && (document.schema_version.is_some() || document.media_type.is_some())
            })
            .ok_or(ManifestError::NotAManifest)?;
        let digest = Digest::of(expected.map_or(Algorithm::Sha256, Digest::algorithm), &bytes);
        if let Some(expected) = expected.filter(|expected| **expected != digest) {
            return Err(ManifestError::WrongDigest { expected: expected.clone(), actual: digest });
        }

        let by_shape =
            if document.manifests.is_some() { media_type::OCI_INDEX } else { media_type::OCI_MANIFEST };
        let fits_a_header =
            |text: &&str| text.len() < 256 && text.bytes().all(|b| (b' '..=b'~').contains(&b));
        let mut declared = [content_type, document.media_type.as_deref()].into_iter().flatten();
        let media_type =
            declared.find(|text| !text.is_empty() && fits_a_header(text)).unwrap_or(by_shape).to_owned();

        let descriptors =
            |list: Option<Vec<Entry>>| list.into_iter().flatten().filter_map(Entry::descriptor).collect();
        let contents = Contents {
            embedded_config: document
                .config
                .as_ref()
                .and_then(|it| BASE64_STANDARD.decode(it.data.as_ref()?.as_str()?).ok())
                .map(Bytes::from),
            config: document.config.and_then(Entry::descriptor),
            layers: descriptors(document.layers),
            manifests: descriptors(document.manifests),
        };
        Ok(Self { digest, media_type, bytes, contents })
    }

    pub fn digest(&self) -> &Digest {
        &self.digest
    }

    /// Printable ASCII, so it is a valid header value.
    pub fn media_type(&self) -> &str {
        &self.media_type
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn contents(&self) -> &Contents {
        &self.contents
    }
}

impl Contents {
    /// The config and the layers that the registry itself serves, in the order that clients ask for them.
    pub fn blobs(&self) -> impl Iterator<Item = &Descriptor> {
        self.config.iter().chain(&self.layers).filter(|blob| !blob.foreign)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str, content_type: Option<&str>) -> Result<Manifest, ManifestError> {
        Manifest::new(Bytes::copy_from_slice(text.as_bytes()), content_type, None)
    }

    #[test]
    fn the_media_type_is_the_header_else_the_field_else_the_shape() {
        let typed = r#"{"schemaVersion": 2, "mediaType": "a/b"}"#;
        assert_eq!(parse(typed, Some("c/d")).unwrap().media_type(), "c/d");
        assert_eq!(parse(typed, None).unwrap().media_type(), "a/b");
        let injected = r#"{"schemaVersion": 2, "mediaType": "a\r\nb: c", "manifests": []}"#;
        assert_eq!(parse(injected, None).unwrap().media_type(), media_type::OCI_INDEX);
    }

    #[test]
    fn other_bodies_are_not_manifests() {
        for text in ["", "<html>", "{}", "[2,null,null,null,null]", r#"{"errors":[]}"#, &"[".repeat(100_000)]
        {
            assert!(matches!(parse(text, None), Err(ManifestError::NotAManifest)), "{text:.20}");
        }
    }

    #[test]
    fn the_digest_is_checked_with_its_own_algorithm() {
        let bytes = Bytes::from_static(br#"{"schemaVersion":2}"#);
        let long = Digest::of(Algorithm::Sha512, &bytes);
        assert_eq!(Manifest::new(bytes.clone(), None, Some(&long)).unwrap().digest(), &long);
        let wrong = Manifest::new(bytes, None, Some(&Digest::sha256(b"other")));
        assert!(matches!(wrong, Err(ManifestError::WrongDigest { .. })));
    }

    #[test]
    fn blobs_leave_out_what_the_registry_does_not_serve() {
        let digest = Digest::sha256(b"");
        let text = format!(
            r#"{{"schemaVersion":2,"layers":[{{"digest":"{digest}","size":1,"urls":["https://example.com"]}},
                {{"digest":"blake3:00","size":2}},{{"digest":"{digest}","size":3}}]}}"#
        );
        let manifest = parse(&text, None).unwrap();
        assert_eq!(manifest.contents().blobs().map(|blob| blob.size).collect::<Vec<_>>(), [3]);
    }
}
