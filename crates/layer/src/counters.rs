use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use aws_lc_rs::digest::Context;
use parking_lot::Mutex;

use crate::protocol::Progress;

/// What the stages have done so far.
#[derive(Default)]
pub struct Counters {
    pub read: AtomicU64,
    pub entries: AtomicU64,
    pub unpacked: AtomicU64,
    /// Of the stream as it arrives, where the runtime will trust the blob's digest.
    pub blob_hash: Mutex<Option<Context>>,
    pub inflating: Mutex<Duration>,
    pub hashing: Mutex<Duration>,
}

impl Counters {
    pub fn progress(&self) -> Progress {
        let [read, unpacked, entries] = [&self.read, &self.unpacked, &self.entries].map(|n| n.load(Relaxed));
        Progress { read, unpacked, entries }
    }
}
