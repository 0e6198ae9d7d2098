//! The read-only questions that a proxy answers on its peer port, for the `--cluster` commands: JSON, by POST.
//!
//! The answers name repositories, so only a holder of the peers' certificate can ask. A proxy that is older than a
//! route answers it with 404.

mod attention;

use nearpull_oci::{Digest, ImageRef, Name, Reference};
use serde::{Deserialize, Serialize};

pub use self::attention::{Attention, Reason};
use crate::{ImageFilter, PullTimeline, PullTotals};

pub const PREFIX: &str = "/peer/v1/inspect/";

/// [`SummaryRequest`] → [`Summary`]
pub const SUMMARY: &str = "/peer/v1/inspect/summary";
/// [`DoctorRequest`] → a list of [`Finding`](crate::Finding)
pub const DOCTOR: &str = "/peer/v1/inspect/doctor";
/// An [`ImageFilter`] or `null` → a list of [`CachedImage`](crate::CachedImage)
pub const IMAGES: &str = "/peer/v1/inspect/images";
/// [`BucketRequest`] → [`BucketListing`], or `null` if the node has no bucket
pub const BUCKET: &str = "/peer/v1/inspect/bucket";
/// [`PullQuery`](crate::PullQuery) → a list of [`PullRecord`](crate::PullRecord), oldest first
pub const PULLS: &str = "/peer/v1/inspect/pulls";
/// [`PullQuery`](crate::PullQuery) → when each of those pulls started. It is a hundredth of the size of [`PULLS`].
pub const PULL_TIMES: &str = "/peer/v1/inspect/pull-times";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SummaryRequest {
    /// The node's totals of all time, as the caller last saw them.
    pub known: Option<PullTotals>,
}

/// A node's status in brief. Its size does not grow with the cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub version: String,
    /// The bytes in its cache.
    pub cached: u64,
    pub attention: Vec<Attention>,
    /// Absent if the caller's totals are still right.
    pub pulls: Option<PullTimeline>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DoctorRequest {
    /// How long to wait for registries, so that the other findings still arrive in time.
    pub registry_timeout_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BucketRequest {
    /// If absent, every repository.
    pub name: Option<Name>,
    pub timeout_ms: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BucketListing {
    pub url: String,
    /// Every tag and every manifest, with its digest.
    pub images: Vec<(ImageRef, Digest)>,
    /// Why it could not be listed, if it could not.
    pub problem: Option<String>,
}

impl ImageFilter {
    /// A digest also finds an image that is listed under a tag.
    pub fn finds(&self, image: &ImageRef, digest: &Digest) -> bool {
        image.name == self.name
            && match &self.reference {
                None => true,
                Some(Reference::Digest(wanted)) => wanted == digest,
                Some(tag) => *tag == image.reference,
            }
    }
}
