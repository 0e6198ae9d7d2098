//! Manifests and records are answered from memory and written behind, so they cost a pull no disk time and work for a
//! while with no disk at all.

use std::{any::Any, sync::Arc};

use bytes::Bytes;
use lru::LruCache;
use nearpull_oci::Manifest;

use crate::Key;

const MEMORY: usize = 4 << 20;
/// About what an entry takes beside its bytes.
const OVERHEAD: usize = 256;

/// A manifest's file is its media type, a line feed, and its bytes.
pub fn encode_manifest(manifest: &Manifest) -> Vec<u8> {
    [manifest.media_type().as_bytes(), b"\n", manifest.bytes()].concat()
}

pub fn decode_manifest(key: &Key, file: Bytes) -> Option<Manifest> {
    let line = file.iter().position(|byte| *byte == b'\n')?;
    Manifest::new(file.slice(line + 1..), Some(str::from_utf8(&file[..line]).ok()?), Some(&key.digest)).ok()
}

/// `None` says that the file is to be taken as gone, even if it could not be deleted.
pub type Entry = Option<Arc<dyn Any + Send + Sync>>;

/// The small files used last, parsed.
pub struct Recent {
    entries: LruCache<Key, (Entry, usize)>,
    weight: usize,
}

impl Recent {
    pub fn new() -> Self {
        Self { entries: LruCache::unbounded(), weight: 0 }
    }

    pub fn get(&mut self, key: &Key) -> Option<Entry> {
        self.entries.get(key).map(|(entry, _)| entry.clone())
    }

    pub fn put(&mut self, key: Key, entry: Entry, length: usize) {
        let weight = 2 * length + OVERHEAD;
        self.weight += weight;
        self.weight -= self.entries.put(key, (entry, weight)).map_or(0, |(_, weight)| weight);
        while self.weight > MEMORY && self.entries.len() > 1 {
            self.weight -= self.entries.pop_lru().map_or(0, |(_, (_, weight))| weight);
        }
    }

    pub fn remove(&mut self, key: &Key) {
        self.weight -= self.entries.pop(key).map_or(0, |(_, weight)| weight);
    }
}
