//! What the scheduler has found: how fast one connection is, how many a blob has had, and why not more.

use tokio::time::Instant;

use super::{JobId, Scheduler};
use crate::transfers::Connections;

impl Scheduler {
    pub fn connection_rate(&self, id: JobId) -> Option<f64> {
        self.hosts.get(&self.jobs.get(&id)?.host.name)?.limit.lone_rate()
    }

    pub fn connections_of(&self, id: JobId, now: Instant) -> Option<Connections> {
        let job = self.jobs.get(&id)?;
        let limit = &self.hosts.get(&job.host.name)?.limit;
        let limited_by = if job.host.connections_per_blob == 1 {
            "the source gets one for a layer"
        } else if !job.takes_ranges {
            "the source does not serve ranges"
        } else if job.most_connections >= job.host.connections_per_blob {
            "connections_per_blob"
        } else if limit.ceiling(now).is_some() {
            "the source refused more"
        } else if self.is_capped {
            "limits.bandwidth"
        } else if self.has_backlog(&job.host, now) || job.is_held_back() {
            "this node was the bottleneck"
        } else if limit.is_link_full() {
            "more were no faster"
        } else if self.connections_to(&job.host.name).count() >= job.host.extra_connections {
            "upstream.connections"
        } else {
            "it ended before more could help"
        };
        Some(Connections { most: job.most_connections, limited_by })
    }
}
