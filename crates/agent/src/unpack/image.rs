//! An image's layers, and the names that containerd gives their snapshots.

use std::collections::BTreeMap;

use nearpull_admin::{DeclineReason, Declined};
use nearpull_layer::{Compression, Format};
use nearpull_oci::{Algorithm, Digest, Platform};
use serde::{Deserialize, de::IgnoredAny};

/// overlayfs mounts no more.
const MOST_LAYERS: usize = 500;
const CONFIG_TYPES: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];
/// containerd passes these from a layer's annotations to the snapshotter, which then remaps the files' owners.
const REMAPPING: [&str; 2] = ["containerd.io/snapshot/uidmapping", "containerd.io/snapshot/gidmapping"];

#[derive(Clone, Debug)]
pub struct Image {
    pub config: Digest,
    /// The lowest first.
    pub layers: Vec<Layer>,
    /// A layer has the media type that BuildKit gives zstd in a Docker manifest.
    pub has_docker_zstd: bool,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub digest: Digest,
    pub size: u64,
    pub format: Format,
    /// As its media type has it.
    pub compression: Compression,
    /// The digest that the uncompressed archive must have.
    pub diff_id: Digest,
    /// The digest of this layer's diffID and of all below it, which is the snapshot's name.
    pub chain_id: Digest,
}

#[derive(Deserialize)]
struct Manifest {
    config: Descriptor,
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    media_type: String,
    digest: Digest,
    size: u64,
    urls: Option<Vec<IgnoredAny>>,
    data: Option<IgnoredAny>,
    annotations: Option<BTreeMap<String, IgnoredAny>>,
}

#[derive(Deserialize)]
struct Config {
    os: String,
    architecture: String,
    rootfs: Rootfs,
}

#[derive(Deserialize)]
struct Rootfs {
    #[serde(rename = "type")]
    kind: String,
    diff_ids: Vec<Digest>,
}

impl Image {
    /// Of the layers above the lowest `present`, compressed.
    pub fn size_above(&self, present: usize) -> u64 {
        self.layers.iter().skip(present).fold(0, |sum, layer| layer.size.saturating_add(sum))
    }

    /// Declines all but an image for this machine that is made of ordinary layers.
    pub fn parse(manifest: &str, config: &str) -> Result<Self, Declined> {
        Self::read(manifest, config)
            .map_err(|cause| DeclineReason::Image.because(format_args!("{cause:.300}")))
    }

    fn read(manifest: &str, config: &str) -> Result<Self, String> {
        let manifest: Manifest =
            serde_json::from_str(manifest).map_err(|error| format!("the manifest is unusual: {error}"))?;
        if !CONFIG_TYPES.contains(&manifest.config.media_type.as_str()) {
            return Err(format!("the config has the type {:?}", manifest.config.media_type));
        } else if !manifest.config.digest.matches(config.as_bytes()) {
            return Err("the config does not match its digest".into());
        }
        let Config { os, architecture, rootfs } =
            serde_json::from_str(config).map_err(|error| format!("the config is unusual: {error}"))?;
        if format!("{os}/{architecture}").parse().ok() != Some(Platform::host()) {
            return Err(format!("the image is for {os:?} on {architecture:?}"));
        } else if rootfs.kind != "layers" || rootfs.diff_ids.len() != manifest.layers.len() {
            return Err("the config does not list the manifest's layers".into());
        } else if manifest.layers.len() > MOST_LAYERS {
            return Err(format!("the image has more than {MOST_LAYERS} layers"));
        }
        let has_docker_zstd = manifest.layers.iter().any(|it| it.media_type.ends_with(".diff.tar.zstd"));
        let mut layers = Vec::<Layer>::new();
        for (descriptor, diff_id) in manifest.layers.into_iter().zip(rootfs.diff_ids) {
            let layer = Layer::new(descriptor, diff_id, layers.last());
            layers.push(layer.map_err(|cause| format!("layer {} {cause}", layers.len() + 1))?);
        }
        Ok(Self { config: manifest.config.digest, layers, has_docker_zstd })
    }
}

impl Layer {
    fn new(descriptor: Descriptor, diff_id: Digest, parent: Option<&Self>) -> Result<Self, String> {
        let Descriptor { media_type, digest, size, urls, data, annotations } = descriptor;
        let format = Format::of(&media_type).ok_or_else(|| format!("has the type {media_type:?}"))?;
        if urls.is_some_and(|urls| !urls.is_empty()) {
            return Err("is stored outside the registry".into());
        } else if data.is_some() {
            return Err("is embedded in the manifest".into());
        } else if annotations.is_some_and(|it| REMAPPING.iter().any(|key| it.contains_key(*key))) {
            return Err("asks for its owners to be remapped".into());
        } else if diff_id.algorithm() != Algorithm::Sha256 {
            return Err("has a diffID that is not SHA-256".into());
        }
        let chain_id = match parent {
            Some(parent) => Digest::sha256(format!("{} {diff_id}", parent.chain_id).as_bytes()),
            None => diff_id.clone(),
        };
        let compression = match &media_type {
            it if it.ends_with("gzip") => Compression::Gzip,
            it if it.ends_with("zstd") => Compression::Zstd,
            _ => Compression::None,
        };
        Ok(Self { digest, size, format, compression, diff_id, chain_id })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse(edit: impl Fn(&mut Value, &mut Value)) -> Result<Image, Declined> {
        let ids = [b"a", b"b", b"c"].map(|content| Digest::sha256(content));
        let rootfs = json!({ "type": "layers", "diff_ids": ids });
        let architecture = std::env::consts::ARCH;
        let mut config = json!({ "os": "linux", "architecture": architecture, "rootfs": rootfs });
        let layer =
            |id| json!({ "mediaType": "application/vnd.oci.image.layer.v1.tar", "digest": id, "size": 1 });
        let mut manifest =
            json!({ "config": { "mediaType": CONFIG_TYPES[0], "size": 1 }, "layers": ids.map(layer) });
        edit(&mut manifest, &mut config);
        if manifest["config"]["digest"].is_null() {
            manifest["config"]["digest"] = json!(Digest::sha256(config.to_string().as_bytes()));
        }
        Image::parse(&manifest.to_string(), &config.to_string())
    }

    #[test]
    fn a_chain_id_covers_every_layer_below() {
        let layers = parse(|_, _| {}).unwrap().layers;
        let [a, b, c] = [b"a", b"b", b"c"].map(|content| Digest::sha256(content));
        let second = Digest::sha256(format!("{a} {b}").as_bytes());
        let third = Digest::sha256(format!("{second} {c}").as_bytes());
        assert_eq!(layers.into_iter().map(|layer| layer.chain_id).collect::<Vec<_>>(), [a, second, third]);
    }

    #[test]
    fn what_containerd_treats_differently_is_declined_with_the_cause() {
        type Edit = fn(&mut Value, &mut Value);
        let cases: [(Edit, &str); 9] = [
            (|it, _| it["config"]["mediaType"] = json!("application/vnd.cncf.helm.config.v1+json"), "helm"),
            (|it, _| it["config"]["digest"] = json!(Digest::sha256(b"")), "does not match"),
            (|_, it| it["os"] = json!("windows"), "windows"),
            (|_, it| it["rootfs"]["diff_ids"] = json!([]), "does not list"),
            (|_, it| it["rootfs"]["diff_ids"][0] = json!(Digest::of(Algorithm::Sha512, b"")), "not SHA-256"),
            (|it, _| it["layers"][1]["mediaType"] = json!("a/tar+gzip+encrypted"), "layer 2 has the type"),
            (|it, _| it["layers"][2]["urls"] = json!(["https://example.com"]), "layer 3 is stored outside"),
            (|it, _| it["layers"][0]["annotations"] = json!({ REMAPPING[0]: "0:1:1" }), "remapped"),
            (|it, _| it["layers"][0]["size"] = json!(-1), "unusual"),
        ];
        for (edit, cause) in cases {
            let declined = parse(edit).unwrap_err();
            assert!(
                declined.reason == DeclineReason::Image && declined.message.contains(cause),
                "{declined}"
            );
        }
    }
}
