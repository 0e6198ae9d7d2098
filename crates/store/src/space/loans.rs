//! Blobs that are stored for the runtime to share. It would have written the same bytes itself, so they take none of the
//! cache's room while they wait for it. One that it does not come for becomes an ordinary blob.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::Key;

/// The runtime gets a blob once its image is unpacked. That may take this long, and a second for each of these bytes.
const SHORTEST: Duration = Duration::from_secs(20 * 60);
const BYTES_PER_SECOND: u64 = 4 << 20;

/// Whose room a blob takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Room {
    Cache,
    /// It may exceed the cache's size, though not `min_free`.
    Runtime,
}

/// When each loan ends.
#[derive(Default)]
pub struct Loans(Mutex<HashMap<Key, Instant>>);

impl Loans {
    pub fn add(&self, key: &Key, size: u64) {
        self.0
            .lock()
            .insert(key.clone(), Instant::now() + SHORTEST + Duration::from_secs(size / BYTES_PER_SECOND));
    }

    pub fn has(&self, key: &Key) -> bool {
        self.0.lock().contains_key(key)
    }

    /// Returns whether there was one.
    pub fn end(&self, key: &Key) -> bool {
        self.0.lock().remove(key).is_some()
    }

    /// Ends those that are over, or all if the disk `is_short`. Returns whether there were any.
    pub fn recall(&self, is_short: bool) -> bool {
        self.0.lock().extract_if(|_, end| is_short || *end < Instant::now()).count() > 0
    }
}
