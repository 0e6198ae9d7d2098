//! How a node's dealings with the bucket have gone since it started.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BucketStatus {
    pub url: String,
    /// Present if the latest read failed.
    pub read_problem: Option<BucketProblem>,
    /// Present if the latest upload failed.
    pub write_problem: Option<BucketProblem>,
    /// Repositories with an upload waiting or under way.
    pub waiting: u64,
    /// The images that this node has put there.
    pub images: u64,
    /// The images that it could not make whole, or had no room to queue.
    pub skipped: u64,
    /// In bytes.
    pub uploaded: u64,
    /// Objects that were not what their names say.
    pub damaged: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BucketProblem {
    pub cause: String,
    pub fix: String,
}
