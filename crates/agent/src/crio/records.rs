//! `layers.json`, in which containers/storage lists its layers.

use std::time::SystemTime;

use nearpull_layer::{Compression, Report};
use nearpull_oci::Digest;
use serde_json::{Map, Value, json};

use crate::unpack::{Image, Layer};

const KNOWN_FIELDS: [&str; 18] = [
    "big-data-names",
    "compressed-diff-digest",
    "compressed-size",
    "compression",
    "created",
    "diff-digest",
    "diff-size",
    "flags",
    "gidmap",
    "gidset",
    "id",
    "metadata",
    "mountlabel",
    "names",
    "parent",
    "toc-digest",
    "uidmap",
    "uidset",
];
/// Whoever next opens the store deletes a layer that has this flag, and whatever there is of its files.
const INCOMPLETE: &str = "incomplete";

#[derive(Clone)]
pub struct Record(Map<String, Value>);

pub struct Records(pub Vec<Record>);

/// The IDs of an image's layers, the lowest first.
pub fn ids_of(image: &Image) -> Vec<String> {
    let mut ids = Vec::<String>::new();
    for own in image.layers.iter().map(|layer| layer.diff_id.hex()) {
        ids.push(
            ids.last()
                .map_or(own.clone(), |parent| Digest::sha256(format!("{parent}+{own}").as_bytes()).hex()),
        );
    }
    ids
}

impl Record {
    pub fn new(id: &str, parent: Option<&str>, layer: &Layer, report: &Report) -> Self {
        let compression =
            match report.facts.blob.as_ref().map_or(layer.compression, |(_, compression)| *compression) {
                Compression::None => 0,
                Compression::Gzip => 2,
                Compression::Zstd => 4,
            };
        let fields = [
            ("id", json!(id)),
            ("parent", json!(parent)),
            ("created", json!(humantime::format_rfc3339_nanos(SystemTime::now()).to_string())),
            ("compressed-diff-digest", json!(layer.digest)),
            ("compressed-size", json!(layer.size)),
            ("diff-digest", json!(layer.diff_id)),
            ("diff-size", json!(report.unpacked)),
            ("compression", json!(compression)),
            ("uidset", json!(report.facts.uids)),
            ("gidset", json!(report.facts.gids)),
        ];
        let is_empty = |value: &Value| value.is_null() || *value == 0 || *value == json!([]);
        Self(
            fields
                .into_iter()
                .filter(|(_, value)| !is_empty(value))
                .map(|(key, value)| (key.into(), value))
                .collect(),
        )
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.as_str()
    }

    pub fn id(&self) -> &str {
        self.text("id").unwrap_or_default()
    }

    pub fn parent(&self) -> Option<&str> {
        self.text("parent")
    }

    pub fn is_from(&self, blob: &Digest) -> bool {
        self.text("compressed-diff-digest").is_some_and(|digest| digest.parse().as_ref() == Ok(blob))
    }

    /// Whether it is whole, and another layer can lie on it as it is.
    pub fn is_usable(&self) -> bool {
        !self.0.get("flags").is_some_and(|flags| flags[INCOMPLETE] == true)
            && !self.0.contains_key("uidmap")
            && !self.0.contains_key("gidmap")
    }

    pub fn mark_incomplete(&mut self) {
        self.0.insert("flags".into(), json!({ INCOMPLETE: true }));
    }
}

impl Records {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let records: Option<Vec<Map<String, Value>>> = match bytes {
            [] => None,
            _ => serde_json::from_slice(bytes)
                .map_err(|error| format!("its list of layers is not understood: {error}"))?,
        };
        match records.iter().flatten().flat_map(Map::keys).find(|key| !KNOWN_FIELDS.contains(&key.as_str())) {
            Some(key) => Err(format!("its list of layers has the unknown field {key:?}")),
            None => Ok(Self(records.into_iter().flatten().map(Record).collect())),
        }
    }

    pub fn encode(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&Vec::from_iter(self.0.iter().map(|record| &record.0)))
    }

    pub fn get(&self, id: &str) -> Option<&Record> {
        self.0.iter().find(|record| record.id() == id)
    }

    pub fn has(&self, id: &str) -> bool {
        self.get(id).is_some_and(Record::is_usable)
    }
}
