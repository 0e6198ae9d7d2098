//! How much of the membership a node reads, and how often. Nothing here does I/O, so the peers' simulation runs it.
//!
//! Nodes need not know each other. They need only agree on some nodes to ask where a blob is. Those are the endpoints
//! of the oldest EndpointSlices, which every node picks alike, and which a growing cluster leaves alone once they are
//! full.

use std::time::Duration;

/// The most endpoints that Kubernetes puts in one EndpointSlice, by default.
pub const SLICE_CAPACITY: usize = 100;
/// A node reads one slice after another until it knows this many nodes.
pub const ENOUGH: usize = 50;

/// Sizes in JSON, rounded up: one endpoint, and the rest of a slice.
pub const ENDPOINT_BYTES: usize = 400;
pub const METADATA_BYTES: usize = 1200;

/// What all nodes together may read in a second, however fast the cluster changes.
const CLUSTER_BYTES_A_SECOND: f64 = (512 << 10) as f64;
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);

/// How much one reading of the slices covered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    pub nodes: usize,
    pub slices_read: usize,
    pub slices_unread: usize,
}

impl Coverage {
    /// How many nodes the unread slices can hold.
    pub fn unlisted(self) -> usize {
        self.slices_unread * SLICE_CAPACITY
    }

    /// Whether a change to any slice but the oldest can be ignored.
    pub fn needs_only_oldest(self) -> bool {
        self.slices_read == 1 && self.slices_unread > 0
    }

    /// What the reading cost the API server: every slice's metadata, the slices that were read, and then the metadata
    /// that the watch starts with and its one event.
    pub fn bytes(self) -> usize {
        let slices = self.slices_read + self.slices_unread;
        let watched = if self.needs_only_oldest() { 1 } else { slices };
        self.nodes * ENDPOINT_BYTES + (slices + self.slices_read + watched + 1) * METADATA_BYTES
    }

    /// How long to ignore changes after this reading.
    pub fn pause(self) -> Duration {
        let by_all_nodes = self.bytes() as f64 * (self.nodes + self.unlisted()) as f64;
        Duration::from_secs_f64(by_all_nodes / CLUSTER_BYTES_A_SECOND).max(SHORTEST_PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_cluster_follows_changes_at_once_and_a_large_one_within_minutes() {
        assert_eq!(Coverage { nodes: 10, slices_read: 1, slices_unread: 0 }.pause(), SHORTEST_PAUSE);
        let pause = Coverage { nodes: 100, slices_read: 1, slices_unread: 9 }.pause();
        assert!((60..120).contains(&pause.as_secs()), "{pause:?}");
    }
}
