//! Measuring the rate at which a host's connections deliver.

use std::time::Duration;

use tokio::time::Instant;

/// Bytes arrive in bursts, so a sample needs a few of them from each connection.
const BYTES_EACH: u64 = 96 << 10;
const LEAST_BYTES: u64 = 256 << 10;

/// What the connections to one host delivered over a stretch of time. Rates are in bytes a second.
#[derive(Debug, Clone, Copy)]
pub struct Sample {
    /// How many were delivering, on average.
    pub connections: f64,
    /// Of one connection.
    pub rate: f64,
    /// Of all other hosts together, which may be on the same link.
    pub elsewhere: f64,
    pub length: Duration,
}

impl Sample {
    pub fn total(&self) -> f64 {
        self.connections * self.rate
    }
}

/// Counts only the time in which a connection is delivering, so that waiting for headers does not look like a slow link.
#[derive(Debug)]
pub struct RateMeter {
    delivering: usize,
    /// The time and the node's count of bytes from all hosts, at the last event.
    last: (Instant, u64),
    so_far: Totals,
}

#[derive(Debug, Default)]
struct Totals {
    began_with: usize,
    seconds: f64,
    connection_seconds: f64,
    bytes: u64,
    unmeasured_bytes: u64,
    node_bytes: u64,
}

impl RateMeter {
    pub fn new(now: Instant) -> Self {
        Self { delivering: 0, last: (now, 0), so_far: Totals::default() }
    }

    pub fn delivering(&self) -> usize {
        self.delivering
    }

    pub fn advance(&mut self, now: Instant, node_bytes: u64) {
        let (then, bytes_then) = std::mem::replace(&mut self.last, (now, node_bytes));
        if self.delivering > 0 {
            let seconds = now.saturating_duration_since(then).as_secs_f64();
            self.so_far.seconds += seconds;
            self.so_far.connection_seconds += seconds * self.delivering as f64;
            self.so_far.node_bytes += node_bytes - bytes_then;
        }
    }

    pub fn connection_began(&mut self) {
        self.delivering += 1;
        // An average over few connections and then many would describe neither.
        if self.delivering * 2 > self.so_far.began_with * 3 {
            self.restart();
        }
    }

    pub fn connection_ended(&mut self) {
        self.delivering -= 1;
    }

    pub fn add_bytes(&mut self, bytes: u64) {
        self.so_far.bytes += bytes;
    }

    /// For an answer too short to be measured, which takes its share of the link all the same.
    pub fn add_unmeasured_bytes(&mut self, bytes: u64) {
        self.so_far.unmeasured_bytes += bytes;
    }

    pub fn restart(&mut self) {
        self.so_far = Totals { began_with: self.delivering, ..Totals::default() };
    }

    /// The rate of one connection in the sample that is being taken.
    pub fn rate_so_far(&self) -> Option<f64> {
        (self.so_far.bytes > 0 && self.so_far.connection_seconds > 0.0)
            .then(|| self.so_far.bytes as f64 / self.so_far.connection_seconds)
    }

    /// Ends the sample, if it has enough bytes and is at least that long. One that was taken beside many
    /// unmeasured bytes would understate the link, and is dropped.
    pub fn take_sample(&mut self, shortest: Duration) -> Option<Sample> {
        let Totals { seconds, connection_seconds, bytes, unmeasured_bytes, node_bytes, .. } = self.so_far;
        if bytes < LEAST_BYTES.max(BYTES_EACH * self.delivering as u64) || seconds < shortest.as_secs_f64() {
            return None;
        }
        self.restart();
        (unmeasured_bytes <= bytes / 8).then(|| Sample {
            connections: connection_seconds / seconds,
            rate: bytes as f64 / connection_seconds,
            elsewhere: node_bytes.saturating_sub(bytes) as f64 / seconds,
            length: Duration::from_secs_f64(seconds),
        })
    }
}
