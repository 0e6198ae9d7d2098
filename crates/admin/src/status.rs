//! What `status` and `ls` show. With `--json` they print these types as they are.
//!
//! Sizes are in bytes, and times in seconds since the Unix epoch.

use std::net::SocketAddr;

use nearpull_oci::{Digest, ImageRef, Name, Registry};
use serde::{Deserialize, Serialize};

use crate::{AgentReport, BucketStatus, Owner, Prefetching, PullPeriods, Unpacking};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    pub commit: String,
    /// Every count but those in `pulls` is from this time on.
    pub started: u64,
    /// The bound addresses of the runtime's listener.
    pub listen: Vec<SocketAddr>,
    /// When a pull request last came there.
    pub last_request: Option<u64>,
    pub bypass: bool,
    /// Kept across restarts and upgrades.
    pub pulls: PullPeriods,
    /// Of all registries together.
    pub traffic: Traffic,
    pub disk: Disk,
    pub registries: Vec<RegistryStatus>,
    /// Oldest first.
    pub fills: Vec<Fill>,
    pub peers: Option<Peers>,
    pub bucket: Option<BucketStatus>,
    pub agent: Option<AgentReport>,
    /// Absent until an agent has reported a prefetch.
    pub prefetch: Option<Prefetching>,
    /// Absent until an agent that unpacks has reported.
    pub unpacking: Option<Unpacking>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    /// Those answered with content.
    pub requests: u64,
    /// Of those, the ones answered from the cache, stale ones included.
    pub hits: u64,
    /// From 0 to 1. Absent before the first request.
    pub hit_ratio: Option<f64>,
    pub stale: u64,
    pub served: u64,
    /// What was served and not downloaded from a registry.
    pub saved: u64,
    pub from_registry: u64,
    pub from_mirrors: u64,
    pub from_peers: u64,
    pub from_bucket: u64,
    pub resumes: u64,
    pub digest_mismatches: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Disk {
    /// Until the first scan has ended, `stored` is too low.
    pub scanned: bool,
    pub stored: u64,
    /// Held by downloads in progress.
    pub staged: u64,
    /// Blobs that are the runtime's files too. They take no room of their own, and are not part of `stored`.
    pub shared: u64,
    /// What is stored of the pinned images.
    pub pinned: u64,
    /// The pinned images that lack a layer, because it was evicted to keep `min_free` or has not arrived yet.
    pub incomplete_pins: Vec<ImageRef>,
    pub max_size: u64,
    /// `max_size`, or less while the disk is short of `min_free`.
    pub limit: u64,
    pub free: u64,
    pub evicted: u64,
    /// Blobs that were passed through because the disk could not take them.
    pub unkept_blobs: u64,
    pub damaged_blobs: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegistryStatus {
    pub name: Registry,
    #[serde(flatten)]
    pub server: Server,
    pub mirrors: Vec<Server>,
    /// Why nearpull has left this registry's pulls, or its tags, to the runtime.
    #[serde(default)]
    pub stepped_aside: Option<String>,
    pub traffic: Traffic,
}

/// A registry or one of its mirrors.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Server {
    /// Absent if this process has not needed it.
    pub url: Option<String>,
    /// Why the latest request got no answer, if it got none.
    pub problem: Option<String>,
    pub rate_limit: Option<RateLimit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RateLimit {
    pub limit: u64,
    pub remaining: u64,
}

/// A download in progress.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fill {
    pub image: Name,
    pub digest: Digest,
    pub bytes: u64,
    /// Absent until the first answer, as `source` is.
    pub size: Option<u64>,
    /// `registry`, `mirror` or `peer`.
    pub source: Option<String>,
    pub seconds: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Peers {
    /// The other nodes.
    pub members: Vec<Peer>,
    /// Bytes sent to them.
    pub uploaded: u64,
    pub certificate_expires: Option<u64>,
    /// Why there is no usable certificate, if there is none.
    pub certificate_problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub address: SocketAddr,
    /// Whether it answered its latest probe, and is trusted.
    pub up: bool,
    /// Absent also until its first probe has ended.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CachedImage {
    pub image: ImageRef,
    pub digest: Digest,
    /// What is stored of it. A layer that several images share counts for each.
    pub size: u64,
    pub last_use: Option<u64>,
    pub pinned_by: Vec<Owner>,
    /// For at least one platform, every layer is stored.
    pub complete: bool,
    /// `[keep]` names its repository.
    #[serde(default)]
    pub kept: bool,
    /// It is kept, and its registry has said that it no longer has it.
    #[serde(default)]
    pub deleted_upstream: bool,
}
