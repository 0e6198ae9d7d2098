//! What the proxy and the agent tell each other about images that are fetched before the runtime pulls them.

use std::{collections::BTreeMap, fmt};

use nearpull_oci::{Digest, ImageRef, Name};
use serde::{Deserialize, Serialize};

use crate::{PodName, UnpackWork};

/// Why an image is prefetched. The more urgent comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PrefetchKind {
    /// A pod on this node names it, so the runtime is going to pull it.
    Bound,
    /// The pod that will replace one on this node names it. It gets only spare capacity.
    Rollout,
    /// A pod that may come to this node names it. It gets no quota and only spare capacity.
    Guess,
}

impl PrefetchKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Bound => "bound",
            Self::Rollout => "rollout",
            Self::Guess => "guess",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrefetchRequest {
    pub image: ImageRef,
    pub kind: PrefetchKind,
    pub access: PrefetchAccess,
}

/// What opens an image to its prefetch.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PrefetchAccess {
    /// It is public, or the node's credentials do.
    Node,
    /// A login from the pod's pull secret, as a token of nearpull's own realm.
    Secret(String),
    /// Nothing: the cache, the peers or the bucket have it, and the registry is not asked.
    Hint,
}

impl fmt::Debug for PrefetchAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Node => "Node",
            Self::Secret(_) => "Secret",
            Self::Hint => "Hint",
        })
    }
}

/// An image for this node's platform.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageDescription {
    /// At its registry, as a held pull gives it.
    pub name: Name,
    pub manifest: String,
    pub config: String,
    /// The compressed size of each layer, the lowest first.
    pub layer_sizes: Vec<u64>,
    /// nearpull serves it to a caller on loopback that has no credential: it is public, or `share_private` covers it.
    pub anonymous: bool,
    /// How much the cache can hold beside what is pinned.
    pub cache_room: u64,
    /// From this size on, a layer is huge.
    #[serde(default)]
    pub huge: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrefetchLayersRequest {
    #[serde(flatten)]
    pub of: PrefetchRequest,
    /// How many of the lowest layers the runtime has already.
    pub skip: usize,
    /// Other layers, whose blobs it has or that do not go through the cache.
    #[serde(default)]
    pub except: Vec<Digest>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PrefetchOutcome {
    /// The runtime has a snapshot of every layer.
    Unpacked,
    /// It is private. Its layers are extracted, and wait for a pull that the registry allows.
    Staged,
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
    pub const ALL: [Self; 9] = [
        Self::Unpacked,
        Self::Staged,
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
            Self::Staged => "staged",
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
    /// For a private image that nothing opened: what would.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    /// The first few that wait for it.
    #[serde(default)]
    pub pods: Vec<PodName>,
    /// The workload whose rollout it was fetched for, such as `DaemonSet apps/web`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<String>,
    /// The compressed size of the layers that it made ready, counting those that the cache had.
    pub bytes: u64,
    pub seconds: f64,
    #[serde(default)]
    pub unpacking: UnpackWork,
    /// Of the image for this platform, once that is known.
    #[serde(default)]
    pub manifest: Option<Digest>,
}

impl PrefetchRecord {
    pub fn pods_text(&self) -> String {
        Vec::from_iter(self.pods.iter().map(PodName::to_string)).join(", ")
    }
}

/// The part of [`Status`](crate::Status) about prefetch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Prefetching {
    pub bound: PrefetchTotals,
    pub rollout: PrefetchTotals,
    pub guess: PrefetchTotals,
    /// The last few, oldest first, without those that the runtime had.
    pub recent: Vec<PrefetchRecord>,
    /// The last few private images that nothing opened, and that have not been fetched ahead since.
    pub closed: Vec<PrefetchRecord>,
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
