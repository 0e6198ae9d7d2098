//! What the proxy and the agent tell each other about unpacking.
//!
//! A runtime asks for an image's layers only once it has the image's config. The proxy therefore holds the
//! config's response open, and the agent uses that time to unpack the layers.

use std::{collections::BTreeMap, fmt, net::SocketAddr, os::fd::OwnedFd, time::Duration};

use nearpull_oci::{Digest, Name};
use serde::{Deserialize, Serialize};

use crate::prefetch::PrefetchRequest;

/// How long a pull waits for the agent to renew or release its hold for the first time.
pub const FIRST_RENEWAL: Duration = Duration::from_secs(5);
/// How long each renewal lasts.
pub const RENEWAL: Duration = Duration::from_secs(10);

/// From this size on, a layer is worth writing only once.
pub const HUGE_LAYER: u64 = 256 << 20;

/// What a time limit allows for that many bytes to be downloaded and written: seven hours for 100 GB.
pub fn time_to_move(bytes: u64) -> Duration {
    Duration::from_secs(bytes.min(1 << 42) / (4 << 20))
}

/// On a layer's stream: a [`StreamFacts`], as JSON.
pub const FACTS_HEADER: &str = "nearpull-stream";

pub struct LayerStream {
    /// A blocking socket or a file, whose next byte is the layer's first. Another process can read it.
    pub bytes: OwnedFd,
    pub facts: StreamFacts,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StreamFacts {
    /// Nothing else on the node will keep these bytes.
    pub is_only_copy: bool,
    /// Present if they are not the blob but its archive, from a peer: about how many times as large that is.
    pub expansion: Option<f64>,
    /// Present if peers may want the archive from this node: the name under which to offer it.
    pub offer_as: Option<Digest>,
}

/// A layer whose archive the agent can rebuild from its files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayerOffer {
    pub name: Digest,
    pub blob_size: u64,
    pub expansion: f64,
}

/// A peer wants the archive of an offered layer, from an offset.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArchiveRequest {
    pub number: u64,
    pub name: Digest,
    pub offset: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Renewal {
    #[serde(flatten)]
    pub id: HoldId,
    /// The runtime does not ask again for a response that is cut, and waits for one that stays open.
    #[serde(default)]
    pub stays_open: bool,
}

/// Names one held pull, and the process that holds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HoldId {
    pub instance: String,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum PullEvent {
    Held(HeldPull),
    Archive(ArchiveRequest),
    /// Shows that the proxy is alive.
    #[serde(other)]
    Idle,
}

/// A client on loopback is pulling this image. That does not prove that the client is the runtime.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldPull {
    pub id: HoldId,
    pub name: Name,
    pub manifest_digest: Digest,
    pub manifest: String,
    pub config: String,
    /// The manifest embeds its config, so it is the manifest's response that is held.
    #[serde(default)]
    pub is_at_manifest: bool,
    /// The client's end of its connection.
    #[serde(default)]
    pub client: Option<SocketAddr>,
    /// From this size on, a layer is huge.
    #[serde(default)]
    pub huge: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerRequest {
    pub reader: LayerReader,
    pub digest: Digest,
    /// As the manifest gives it. The runtime would refuse a blob of another.
    pub size: Option<u64>,
    #[serde(default)]
    pub blob: BlobPlace,
}

/// Where a layer's blob is to lie.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BlobPlace {
    /// In the cache, if that has room.
    #[default]
    Cache,
    /// In a file that the runtime is going to share, and that therefore takes none of the cache's room.
    Runtime,
    /// Nowhere, unless it is pinned, kept or bound for the bucket: the layer's files can stand in for it.
    Nowhere { diff_id: Digest, may_be_archive: bool },
}

/// With whose rights a layer is read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerReader {
    /// Those of the client whose pull is held.
    Hold(HoldId),
    /// Those of a caller on loopback with no credential.
    Prefetch(PrefetchRequest),
    /// Those of the prefetch itself. The bytes must go no further than staging.
    Staging(PrefetchRequest),
    /// Those of an image that the runtime has pulled: whatever its repository has.
    Image(Name),
}

/// Whether the agent can unpack on this node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum UnpackReadiness {
    Ready { syncs: bool },
    Unable { problem: String, fix: String },
}

/// What became of one image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnpackRecord {
    pub image: Name,
    pub manifest: Digest,
    pub seconds: f64,
    #[serde(flatten)]
    pub work: UnpackWork,
    /// Present if the runtime was left to unpack some or all of the layers.
    pub declined: Option<Declined>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UnpackWork {
    /// Layers that were unpacked and committed.
    pub layers: u64,
    /// Layers that the runtime had already, or got from another pull meanwhile.
    pub reused_layers: u64,
    pub files: u64,
    /// After decompression.
    pub bytes: u64,
    /// Seconds in each stage, added up over the layers. Layers overlap, so the sum can exceed the time taken.
    pub stages: BTreeMap<String, f64>,
}

impl UnpackWork {
    pub fn add(&mut self, other: &Self) {
        self.layers += other.layers;
        self.reused_layers += other.reused_layers;
        self.files += other.files;
        self.bytes += other.bytes;
        for (stage, seconds) in &other.stages {
            *self.stages.entry(stage.clone()).or_default() += seconds;
        }
    }

    /// The stages on one line, such as `commit 0.12s, inflate 2.50s`.
    pub fn stages_text(&self) -> String {
        let stages = self.stages.iter().map(|(stage, seconds)| format!("{stage} {seconds:.2}s"));
        stages.collect::<Vec<_>>().join(", ")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Declined {
    pub reason: DeclineReason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeclineReason {
    /// The client is not the kubelet's runtime.
    OtherClient,
    /// The runtime is set up in a way that rules unpacking out, or one of its calls failed.
    Runtime,
    /// The manifest or the config describes something other than ordinary layers for this platform.
    Image,
    Download,
    /// A layer is damaged, exceeds a limit, or has an entry that the runtime might treat differently.
    Layer,
    Disk,
    /// Other images were using every extractor.
    Busy,
    /// The runtime stopped waiting, or the off switch was turned on.
    Cancelled,
    /// The agent stopped, or could not run the extractor.
    #[serde(other)]
    Agent,
}

impl DeclineReason {
    pub const ALL: [Self; 9] = [
        Self::OtherClient,
        Self::Runtime,
        Self::Image,
        Self::Download,
        Self::Layer,
        Self::Disk,
        Self::Busy,
        Self::Cancelled,
        Self::Agent,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::OtherClient => "other_client",
            Self::Runtime => "runtime",
            Self::Image => "image",
            Self::Download => "download",
            Self::Layer => "layer",
            Self::Disk => "disk",
            Self::Busy => "busy",
            Self::Cancelled => "cancelled",
            Self::Agent => "agent",
        }
    }

    pub fn because(self, message: impl fmt::Display) -> Declined {
        Declined { reason: self, message: message.to_string() }
    }
}

/// The part of [`Status`](crate::Status) about unpacking.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Unpacking {
    /// Whether an agent is watching pulls now.
    pub active: bool,
    /// The agent's latest report.
    pub readiness: Option<UnpackReadiness>,
    /// Images of which the runtime had to unpack nothing.
    pub images: u64,
    pub declined: BTreeMap<DeclineReason, u64>,
    #[serde(flatten)]
    pub work: UnpackWork,
    /// The images whose pulls are held now.
    pub running: Vec<Name>,
    /// The last few, oldest first.
    pub recent: Vec<UnpackRecord>,
    pub incomplete: Vec<IncompleteImage>,
}

/// An image in the runtime that lacks a layer's blob, which the agent cannot supply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IncompleteImage {
    pub image: String,
    pub cause: String,
}
