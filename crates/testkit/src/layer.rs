//! Images made of given tar archives.

use std::io::{Read, Write};

use flate2::{bufread::MultiGzDecoder, write::GzEncoder};
use serde_json::{Value, json};

use crate::{Blob, Image, Manifest, media};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// At the level that image builders use by default.
    pub fn apply(self, archive: &[u8]) -> Vec<u8> {
        match self {
            Self::None => archive.into(),
            Self::Gzip => {
                let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::default());
                gzip.write_all(archive).unwrap();
                gzip.finish().unwrap()
            }
            Self::Zstd => zstd::encode_all(archive, zstd::DEFAULT_COMPRESSION_LEVEL).unwrap(),
        }
    }

    pub fn undo(self, blob: &[u8]) -> Box<dyn Read + '_> {
        match self {
            Self::None => Box::new(blob),
            Self::Gzip => Box::new(MultiGzDecoder::new(blob)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(blob).unwrap()),
        }
    }

    pub fn media_type(self) -> &'static str {
        match self {
            Self::None => "application/vnd.oci.image.layer.v1.tar",
            Self::Gzip => media::OCI_LAYER,
            Self::Zstd => "application/vnd.oci.image.layer.v1.tar+zstd",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub blob: Blob,
    pub compression: Compression,
    pub diff_id: String,
}

impl Layer {
    pub fn new(archive: Vec<u8>, compression: Compression) -> Self {
        let blob = Blob::of(compression.apply(&archive));
        Self { blob, compression, diff_id: Blob::of(archive).digest().into() }
    }
}

impl Image {
    /// An image for this machine whose containers run `command`.
    pub fn of_layers(layers: &[Layer], command: &[&str]) -> Self {
        let image = Self::of(layers.iter().map(|layer| layer.blob.clone()).collect());
        let parse = |blob: &Blob| serde_json::from_slice::<Value>(&blob.bytes()).unwrap();
        let (mut config, mut manifest) = (parse(&image.config), parse(&image.manifest.content));
        config["config"] = json!({ "Cmd": command, "Env": ["PATH=/usr/bin:/bin"] });
        for (index, layer) in layers.iter().enumerate() {
            config["rootfs"]["diff_ids"][index] = json!(layer.diff_id);
            manifest["layers"][index]["mediaType"] = json!(layer.compression.media_type());
        }
        let config = Blob::of(config.to_string());
        manifest["config"]["digest"] = json!(config.digest());
        manifest["config"]["size"] = json!(config.size());
        Self { manifest: Manifest::new(media::OCI_MANIFEST, manifest), config, ..image }
    }
}
