//! How objects have lately reached this node, which decides whose job it is to upload them.

use std::time::Duration;

use nearpull_bucket::Content;
use nearpull_upstream::ExpiringMap;
use tokio::time::Instant;

const REMEMBERED: usize = 4096;
const REMEMBERED_FOR: Duration = Duration::from_secs(6 * 3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UploadState {
    /// The bucket did not supply it, so this node is the one that fetches it for the cluster.
    Missing,
    /// The same, and what the bucket holds must be replaced.
    Damaged,
    /// It was one of those, and this node has seen to it.
    Uploaded,
    /// Some other node has fetched it, and is expected to upload it.
    FromPeer {
        came: Instant,
        /// That node was still downloading it, so its upload is yet to come. Otherwise it may never have meant to.
        was_relayed: bool,
    },
}

pub struct UploadStates(ExpiringMap<Content, UploadState>);

impl Default for UploadStates {
    fn default() -> Self {
        Self(ExpiringMap::new(REMEMBERED))
    }
}

impl UploadStates {
    pub fn get(&self, content: &Content) -> Option<UploadState> {
        self.0.get(content)
    }

    /// Whether the bucket may lack it even where it says that it has the image.
    pub fn is_lacking(&self, content: &Content) -> bool {
        matches!(self.get(content), Some(UploadState::Missing | UploadState::Damaged))
    }

    /// Damage stays on record until an upload mends it.
    pub fn note(&self, content: &Content, arrival: UploadState) {
        if arrival == UploadState::Uploaded || self.get(content) != Some(UploadState::Damaged) {
            self.0.insert(content.clone(), arrival, REMEMBERED_FOR);
        }
    }
}
