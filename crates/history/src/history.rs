use std::{sync::Arc, time::SystemTime};

use nearpull_cache::Cache;

use crate::{
    prefetch::PrefetchHistory, pulls::PullHistory, requests::RequestMetrics, unpacking::UnpackHistory,
};

pub struct History {
    /// When this process started, in seconds since the Unix epoch.
    pub started: u64,
    pub requests: RequestMetrics,
    pub pulls: PullHistory,
    pub prefetch: PrefetchHistory,
    pub unpacking: UnpackHistory,
}

impl History {
    /// `instance` differs for every process, and so keeps their records apart.
    pub fn new(cache: Arc<Cache>, instance: &str) -> Self {
        Self {
            started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            requests: RequestMetrics::default(),
            pulls: PullHistory::new(cache, instance),
            prefetch: PrefetchHistory::default(),
            unpacking: UnpackHistory::default(),
        }
    }
}
