//! What only the agent can tell about pulls: the pods that wait, and the images that the runtime has.

use std::collections::BTreeMap;

use nearpull_oci::{Digest, ImageRef, Name};
use serde::{Deserialize, Serialize};

use super::PodName;

/// A pull by the runtime whose image has not been reported as arrived.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RuntimePull {
    pub number: u64,
    pub image: ImageRef,
    pub digest: Option<Digest>,
    /// How long none of its requests has been running. Absent while one is.
    pub silent_seconds: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PullNotes {
    /// The agent can ask the runtime, and so will report when each image has arrived.
    pub sees_runtime: bool,
    /// When the runtime last started, in seconds since the Unix epoch. It has forgotten the pulls before that.
    pub runtime_started: Option<f64>,
    pub notes: Vec<PullNote>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PullNote {
    pub number: u64,
    pub name: Name,
    pub pods: Vec<PodName>,
    /// When those of them that are still starting were bound to the node.
    #[serde(default)]
    pub bound: BTreeMap<PodName, f64>,
    /// The runtime has the image, unpacked.
    pub has_arrived: bool,
}

/// An image that the runtime did not have when the agent last looked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewImage {
    /// Its tags and digests.
    pub names: Vec<ImageRef>,
    /// The pods on the node that use it.
    pub pods: Vec<PodName>,
}
