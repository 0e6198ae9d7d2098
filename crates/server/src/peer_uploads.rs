//! The blobs that are being sent to peers.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use nearpull_oci::Digest;
use nearpull_peers::FANOUT;
use parking_lot::Mutex;

/// Coordinators send [`FANOUT`]. One more is for a peer that is leaving as its replacement comes.
const MAX_PER_BLOB: usize = FANOUT + 1;
const MAX_IN_ALL: usize = 128;

#[derive(Default)]
pub struct PeerUploads {
    /// To how many peers each.
    running: Mutex<HashMap<Digest, usize>>,
    bytes: AtomicU64,
}

/// Counts against the limits until it is dropped.
pub struct PeerUpload(Arc<PeerUploads>, Digest);

impl PeerUploads {
    pub fn start(self: &Arc<Self>, digest: &Digest) -> Option<PeerUpload> {
        let mut running = self.running.lock();
        if running.values().sum::<usize>() >= MAX_IN_ALL || running.get(digest) >= Some(&MAX_PER_BLOB) {
            return None;
        }
        *running.entry(digest.clone()).or_default() += 1;
        Some(PeerUpload(self.clone(), digest.clone()))
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }
}

impl PeerUpload {
    pub fn count(&self, length: usize) {
        self.0.bytes.fetch_add(length as u64, Relaxed);
    }
}

impl Drop for PeerUpload {
    fn drop(&mut self) {
        let mut running = self.0.running.lock();
        running.entry(self.1.clone()).and_modify(|count| *count -= 1);
        running.retain(|_, count| *count > 0);
    }
}
