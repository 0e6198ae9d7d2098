//! The blobs that are being sent to peers.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use http_body_util::BodyExt;
use nearpull_cache::{Bandwidth, FAST_ENOUGH, Precedence, Rate};
use nearpull_oci::Digest;
use nearpull_peers::{FANOUT, wire};
use parking_lot::Mutex;

use crate::body::{self, Response};

/// Coordinators send [`FANOUT`]. One more is for a peer that is leaving as its replacement comes.
const MAX_PER_BLOB: usize = FANOUT + 1;
const MAX_IN_ALL: usize = 128;

pub struct PeerUploads {
    bandwidth: Option<Arc<Bandwidth>>,
    /// The cap on downloads, which also holds back a blob that is passed on as it arrives.
    download_rate: Option<Rate>,
    /// To how many peers each.
    running: Mutex<HashMap<Digest, usize>>,
    bytes: AtomicU64,
}

/// Counts against the limits until it is dropped.
pub struct PeerUpload(Arc<PeerUploads>, Digest);

impl PeerUploads {
    pub fn new(rate: Option<Rate>, download_rate: Option<Rate>) -> Arc<Self> {
        let (running, bytes) = Default::default();
        Arc::new(Self { bandwidth: rate.map(Bandwidth::new), download_rate, running, bytes })
    }

    /// Holds a blob's response to the cap, and tells the peer how slow that may make it.
    pub fn limit(&self, mut response: Response, is_relayed: bool) -> Response {
        let caps = [self.bandwidth.as_ref().map(|it| it.rate()), self.download_rate.filter(|_| is_relayed)];
        if let Some(cap) = caps.into_iter().flatten().min() {
            body::set(&mut response, wire::LEAST_SHARE, cap.get() / MAX_IN_ALL as u64);
        }
        let Some(bandwidth) = self.bandwidth.clone() else { return response };
        // A peer does not say why it wants a blob, so all take equal turns.
        response
            .map(|blob| body::streamed(bandwidth.pace(blob.into_data_stream(), || Precedence::WaitingPod)))
    }

    /// Whether the cap is below what a runtime can unpack.
    pub fn is_slow(&self) -> bool {
        self.bandwidth.as_ref().is_some_and(|it| (it.rate().get() as f64) < FAST_ENOUGH)
    }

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
