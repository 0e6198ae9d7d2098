use std::{
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{KIB, MIB};

/// Time that a sender may make up after oversleeping, so that a busy machine still reaches the rate.
const SLACK: Duration = Duration::from_millis(10);

/// A rate that its senders share, in the order in which they ask.
pub(super) struct Throttle {
    bytes_a_second: u64,
    free_at: Mutex<Instant>,
}

impl Throttle {
    pub(super) fn new(bytes_a_second: u64) -> Self {
        Self { bytes_a_second, free_at: Mutex::new(Instant::now()) }
    }

    /// When that many more bytes will have crossed.
    fn reserve(&self, bytes: usize) -> Instant {
        let mut free_at = self.free_at.lock();
        *free_at = (*free_at).max(Instant::now() - SLACK)
            + Duration::from_secs_f64(bytes as f64 / self.bytes_a_second as f64);
        *free_at
    }
}

/// How many bytes to send at a time, so that a slow rate is a steady flow and not a series of bursts.
pub(super) fn step(throttles: &[&Throttle]) -> u64 {
    throttles.iter().map(|throttle| (throttle.bytes_a_second / 50).clamp(1, 64 * KIB)).min().unwrap_or(MIB)
}

/// Sleeps until the bytes have crossed the slowest of the throttles.
pub(super) fn carry(throttles: &[&Throttle], bytes: usize) {
    if let Some(done) = throttles.iter().map(|throttle| throttle.reserve(bytes)).max() {
        thread::sleep(done.saturating_duration_since(Instant::now()));
    }
}
