//! What the proxy and the agent tell each other about images that are fetched before the runtime pulls them.

use std::collections::BTreeMap;

use nearpull_oci::ImageRef;
use serde::{Deserialize, Serialize};

use crate::UnpackWork;

/// Why an image is prefetched. The more urgent comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PrefetchKind {
    /// A pod on this node names it, so the runtime is going to pull it.
    Bound,
    /// A pod that may come to this node names it. It gets no credentials, no quota and only spare capacity.
    Guess,
}

impl PrefetchKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Bound => "bound",
            Self::Guess => "guess",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrefetchRequest {
    pub image: ImageRef,
    pub kind: PrefetchKind,
}

/// An image for this node's platform.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageDescription {
    pub manifest: String,
    pub config: String,
    /// The compressed size of each layer, the lowest first.
    pub layer_sizes: Vec<u64>,
    /// nearpull serves it to a caller on loopback that has no credential: it is public, or `share_private` covers it.
    pub anonymous: bool,
    /// How much the cache can hold beside what is pinned.
    pub cache_room: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrefetchLayersRequest {
    #[serde(flatten)]
    pub of: PrefetchRequest,
    /// How many of the lowest layers the runtime has already.
    pub skip: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PrefetchOutcome {
    /// The runtime has a snapshot of every layer.
    Unpacked,
    /// It is in the cache.
    Cached,
    /// The runtime has it, or is pulling it already.
    Present,
    /// The registry or the configuration does not allow it, or it would have cost quota.
    Denied,
    NotFound,
    /// It does not fit the cache, or the budget for guesses.
    NoRoom,
    /// No pod was waiting for it any longer.
    Stopped,
    #[serde(other)]
    Failed,
}

impl PrefetchOutcome {
    pub const ALL: [Self; 8] = [
        Self::Unpacked,
        Self::Cached,
        Self::Present,
        Self::Denied,
        Self::NotFound,
        Self::NoRoom,
        Self::Stopped,
        Self::Failed,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unpacked => "unpacked",
            Self::Cached => "cached",
            Self::Present => "present",
            Self::Denied => "denied",
            Self::NotFound => "not_found",
            Self::NoRoom => "no_room",
            Self::Stopped => "stopped",
            Self::Failed => "failed",
        }
    }
}

/// What became of one prefetch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PrefetchRecord {
    pub image: ImageRef,
    pub kind: PrefetchKind,
    pub outcome: PrefetchOutcome,
    /// Why it got no further.
    pub cause: Option<String>,
    /// The compressed size of the layers that it made ready, counting those that the cache had.
    pub bytes: u64,
    pub seconds: f64,
    #[serde(default)]
    pub unpacking: UnpackWork,
}

/// The part of [`Status`](crate::Status) about prefetch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Prefetching {
    pub bound: PrefetchTotals,
    pub guess: PrefetchTotals,
    /// The last few, oldest first, without those that the runtime had.
    pub recent: Vec<PrefetchRecord>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PrefetchTotals {
    pub images: BTreeMap<PrefetchOutcome, u64>,
    pub bytes: u64,
}

impl PrefetchTotals {
    pub fn count(&self, outcome: PrefetchOutcome) -> u64 {
        self.images.get(&outcome).copied().unwrap_or(0)
    }
}
