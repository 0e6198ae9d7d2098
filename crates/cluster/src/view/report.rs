//! What the guard is asked, and what it answers. With `--json` the commands print most of these types as they are.
//!
//! The command and the guard may be of different versions, so a field added later needs a default.

use std::time::Duration;

use nearpull_admin::{Finding, PullPeriods, PullQuery, PullRecord, PullTotals, inspect::Attention};
use nearpull_oci::{Digest, ImageRef};
use serde::{Deserialize, Serialize};

pub const LONGEST_TIMEOUT: Duration = Duration::from_secs(60);
/// The most pulls in one answer.
pub const MOST_PULLS: usize = 1000;

/// The routes. The role allows only GET, so the [`Query`] is in a header.
pub(super) mod route {
    pub const STATUS: &str = "/v1/status";
    pub const DOCTOR: &str = "/v1/doctor";
    pub const IMAGES: &str = "/v1/images";
    pub const PULLS: &str = "/v1/pulls";
}

/// Not in the URL, which would put image names in the API server's audit log.
pub(super) const QUERY_HEADER: &str = "nearpull-query";
/// Not `Authorization`, which the API server reads as the user's own credential and does not pass on.
pub(super) const TOKEN_HEADER: &str = "nearpull-token";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Query {
    /// How long each node has to answer.
    pub timeout_ms: u64,
    #[serde(flatten)]
    pub filter: PullQuery,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterStatus {
    /// The version that every node should have.
    pub version: String,
    /// Why the nodes were not asked, if they were not. The rest is then what the API server knows.
    pub limited: Option<String>,
    pub totals: Option<Totals>,
    /// Every Node, by name.
    pub nodes: Vec<NodeStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub pulls: PullPeriods,
    /// How many nodes that have left the cluster are counted.
    pub gone_nodes: u64,
    /// Nodes that left before this time are not counted. In seconds since the Unix epoch.
    pub gone_since: u64,
    /// Whether the nodes that are gone stay counted when the guard restarts.
    pub persistent: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub name: String,
    pub answered: bool,
    pub version: Option<String>,
    pub attention: Vec<Attention>,
    /// The bytes in its cache.
    pub cached: Option<u64>,
    pub last_day: Option<PullTotals>,
}

/// A node that is missing from an answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unanswered {
    pub name: String,
    #[serde(flatten)]
    pub why: Attention,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterFindings {
    /// How many Nodes the cluster has.
    pub node_count: usize,
    /// The worst last.
    pub findings: Vec<SharedFinding>,
}

/// A finding that is the same on some nodes, apart from its figures.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedFinding {
    /// As the first of the nodes has it.
    #[serde(flatten)]
    pub finding: Finding,
    /// By name. Empty for a finding about the cluster as a whole.
    pub nodes: Vec<String>,
    /// Whether the other nodes have other figures in their message.
    #[serde(default)]
    pub figures_differ: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterImages {
    /// The nodes that answered.
    pub answered: Vec<String>,
    pub images: Vec<HeldImage<usize>>,
    pub unanswered: Vec<Unanswered>,
    pub bucket: Option<ClusterBucket>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterBucket {
    pub url: String,
    /// Why it could not be listed, if it could not.
    pub problem: Option<String>,
}

/// An image at one digest. The guard gives each node as its index in [`ClusterImages::answered`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldImage<Node> {
    pub image: ImageRef,
    pub digest: Digest,
    /// The most that any node stores of it.
    pub size: u64,
    pub last_use: Option<u64>,
    /// The nodes that have every layer.
    pub nodes: Vec<Node>,
    /// The nodes that lack some layers.
    pub partly: Vec<Node>,
    /// Absent if there is no bucket, or it could not be listed.
    pub in_bucket: Option<bool>,
    /// It is kept, and its registry has told a node that it no longer has it.
    #[serde(default)]
    pub deleted_upstream: bool,
}

impl ClusterImages {
    /// The images, with their nodes by name.
    pub fn named(&self) -> Vec<HeldImage<&str>> {
        let names = |indexes: &[usize]| {
            let mut names = Vec::from_iter(indexes.iter().filter_map(|it| Some(&**self.answered.get(*it)?)));
            names.sort_unstable();
            names
        };
        let named = |held: &HeldImage<usize>| HeldImage {
            image: held.image.clone(),
            digest: held.digest.clone(),
            size: held.size,
            last_use: held.last_use,
            nodes: names(&held.nodes),
            partly: names(&held.partly),
            in_bucket: held.in_bucket,
            deleted_upstream: held.deleted_upstream,
        };
        self.images.iter().map(named).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterPulls {
    /// Oldest first.
    pub pulls: Vec<NodePull>,
    pub unanswered: Vec<Unanswered>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodePull {
    pub node: String,
    #[serde(flatten)]
    pub pull: PullRecord,
}
