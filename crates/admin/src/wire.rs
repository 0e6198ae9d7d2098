//! The bodies of requests and answers.

use std::{net::SocketAddr, time::Duration};

use nearpull_oci::{Digest, ImageRef, Platform};
use serde::{Deserialize, Serialize};

/// The longest that a running warm stays silent.
pub const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hello {
    pub version: String,
    /// Differs for every process. A new one has forgotten the members and the agent's report.
    pub instance: String,
    /// The bound addresses of the runtime's listener.
    pub listen: Vec<SocketAddr>,
    /// The bound address of the peer listener, if there is one.
    pub peer_listen: Option<SocketAddr>,
    /// It has a peer listener, and has not loaded a certificate for it.
    pub lacks_peer_certificate: bool,
    /// It asks for a [`Membership`] with nothing unlisted.
    pub wants_everyone: bool,
    /// When a pull request last came, in seconds since the Unix epoch.
    pub last_request: Option<u64>,
    pub bypass: bool,
    /// How many pinned files this process has evicted. When it grows, an image that was warm no longer is.
    pub evicted_pinned_files: u64,
    pub agent: Option<AgentReport>,
}

/// Who holds a pin. Each owner's pins come and go without touching the other's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    /// `nearpull pin`.
    Cli,
    /// A warm list.
    Agent,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WarmRequest {
    pub image: ImageRef,
    /// By default, the proxy's own.
    pub platform: Option<Platform>,
    pub pin: Option<Owner>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum WarmEvent {
    Progress(Progress),
    Done(Warmed),
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// How much of the image is on the node, counting what was there before.
    pub bytes: u64,
    /// Zero until the manifest is known.
    pub total: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warmed {
    /// What the name resolved to: the index, for a multi-platform image.
    pub digest: Digest,
    /// The config and layers of the chosen platform, in bytes.
    pub size: u64,
    /// The registry serves it to anyone.
    pub public: bool,
    /// nearpull serves it to a caller with no credential: it is public, or `share_private` is set.
    pub anonymous: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    /// The cause, for people. It need not repeat the image's name.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// The request is malformed, or the name is not that of an image.
    Invalid,
    /// The registry has no such image.
    NotFound,
    /// The image is not built for the platform.
    NoPlatform,
    /// The registry refuses the node's credentials, or the configuration forbids the registry.
    Denied,
    /// Only for a prefetch: another login may open it.
    NeedsLogin,
    /// The cache cannot hold it beside what is pinned.
    NoRoom,
    /// An outage, a throttle or a timeout.
    #[serde(other)]
    Unavailable,
}

impl FailureKind {
    /// Whether trying again is futile until someone changes something.
    pub fn is_permanent(self) -> bool {
        self != Self::Unavailable
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    pub image: ImageRef,
    pub platform: Platform,
    pub owner: Owner,
    pub digest: Digest,
    pub size: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnpinRequest {
    pub image: ImageRef,
    pub owner: Owner,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unpinned {
    /// Whether the owner had a pin of that name.
    pub found: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoveRequest {
    pub image: ImageRef,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removed {
    /// Whether the cache knew the name.
    pub found: bool,
    /// Bytes deleted.
    pub freed: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemovedEverywhere {
    /// Whether any place had it.
    pub found: bool,
    /// Bytes deleted, in all places together.
    pub freed: u64,
    /// The places that may still have it, each with the cause.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// This node's zone. Each node tells the others its own.
    pub zone: Option<String>,
    /// The nodes that coordinate downloads: all of a small cluster, and the same sample everywhere in a large one.
    /// Sorted, each address once.
    pub members: Vec<SocketAddr>,
    /// The other nodes, while the proxy asks for them.
    #[serde(default)]
    pub others: Vec<SocketAddr>,
    /// How many nodes there may be besides.
    #[serde(default)]
    pub unlisted: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bypass {
    pub on: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AgentReport {
    /// The warm lists that select this node, as `namespace/name`.
    pub lists: Vec<String>,
    pub images: Vec<ListedImage>,
    /// The runtime's files name nearpull as a mirror, or the platform owns them.
    pub mirror_in_place: bool,
    /// The runtime does not read those files. `problems` says why.
    pub mirror_ignored: bool,
    /// What an operator should mend: a list that does not parse, a mirror config that cannot take effect.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedImage {
    pub image: ImageRef,
    #[serde(flatten)]
    pub state: ImageState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum ImageState {
    Warming,
    Warm,
    /// The last try failed, and another will follow.
    Failing(Failure),
}
