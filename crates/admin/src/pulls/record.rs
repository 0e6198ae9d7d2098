//! What `pulls` shows. With `--json` it prints these types as they are.

use std::collections::BTreeMap;

use nearpull_oci::{Digest, Name, Tag};
use serde::{Deserialize, Serialize};

use super::PodName;

/// One pull of one image, from the client's first request until the image was there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PullRecord {
    /// Unique among all nodes.
    pub id: String,
    pub image: Name,
    /// Absent for a pull by digest.
    pub tag: Option<Tag>,
    /// What the name resolved to: the index, for a multi-platform image.
    pub digest: Option<Digest>,
    /// The pods that were waiting for the image, where the agent could tell.
    #[serde(default)]
    pub pods: Vec<PodName>,
    /// When those of them that were still starting had been bound to the node, in seconds since the Unix epoch.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub bound: BTreeMap<PodName, f64>,
    /// Only in the answer about one pod: how long that pod had waited when the pull began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait: Option<Wait>,
    /// The workload for whose rollout the image was fetched ahead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<String>,
    #[serde(default)]
    pub client: Puller,
    /// In seconds since the Unix epoch.
    pub started: f64,
    #[serde(default)]
    pub seconds: f64,
    pub result: PullResult,
    /// Why it has this result, if that is neither `complete` nor `checked`.
    pub cause: Option<String>,
    /// Where the bytes came from. What was downloaded ahead of the pull counts under its source, not as `cache`.
    #[serde(default)]
    pub bytes: BySource,
    /// How many layers the image has.
    #[serde(default)]
    pub layers: u64,
    /// The layers that the runtime had already, and their size.
    #[serde(default)]
    pub layers_present: u64,
    #[serde(default)]
    pub bytes_present: u64,
    /// Requests and transfers that failed and were tried again.
    #[serde(default)]
    pub retries: u64,
    /// Where the time went. Each moment counts once, so the values add up to `seconds`.
    #[serde(default)]
    pub time: BTreeMap<Phase, f64>,
    /// The rows of the waterfall, in the order in which they began.
    #[serde(default)]
    pub steps: Vec<Step>,
}

impl PullRecord {
    /// A pull of which nothing more is known yet.
    pub fn new(id: String, image: Name, started: f64, result: PullResult) -> Self {
        Self {
            id,
            image,
            tag: None,
            digest: None,
            pods: Vec::new(),
            bound: BTreeMap::new(),
            wait: None,
            rollout: None,
            client: Puller::Node,
            started,
            seconds: 0.0,
            result,
            cause: None,
            bytes: BySource::default(),
            layers: 0,
            layers_present: 0,
            bytes_present: 0,
            retries: 0,
            time: BTreeMap::new(),
            steps: Vec::new(),
        }
    }

    /// In seconds since the Unix epoch: the last that nearpull saw of it.
    pub fn ended(&self) -> f64 {
        self.started + self.seconds
    }

    /// Whether the runtime was seen to have the image at that time.
    pub fn has_known_end(&self) -> bool {
        self.result == PullResult::Checked
            || self.result == PullResult::Complete && self.steps.iter().any(|it| it.kind == StepKind::Runtime)
    }

    /// The image as it was asked for.
    pub fn reference(&self) -> String {
        match (&self.tag, &self.digest) {
            (Some(tag), _) => format!("{}:{tag}", self.image),
            (None, Some(digest)) => format!("{}@{digest}", self.image),
            (None, None) => self.image.to_string(),
        }
    }
}

/// The time before a pull: from the pod's binding to the node, or from the end of its previous pull.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub seconds: f64,
    /// Present if its last part was spent in the kubelet's queue.
    pub queue: Option<Queue>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Queue {
    pub seconds: f64,
    /// The pulls of other pods that went first, the longest first.
    pub behind: Vec<EarlierPull>,
    /// No two of the node's pulls at that time overlap.
    pub is_serial: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EarlierPull {
    pub id: String,
    pub image: String,
    pub pod: PodName,
}

/// Who pulled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Puller {
    /// A pod, through the listener for pods.
    Pod,
    /// Another machine.
    Remote,
    /// The container runtime, or another process on the node.
    #[default]
    #[serde(other)]
    Node,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PullResult {
    Running,
    Complete,
    /// The client asked only for manifests, as a runtime does that has the image already.
    Checked,
    /// nearpull could not serve it. The runtime may still have got the image from the registry.
    Failed,
    /// The image reached the node without passing through nearpull.
    Bypassed,
    /// The runtime got what it asked for, but was not seen to finish.
    Unconfirmed,
    /// The client hung up, or nearpull stopped, before the end.
    #[serde(other)]
    Interrupted,
}

impl PullResult {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Complete => "complete",
            Self::Checked => "checked",
            Self::Failed => "failed",
            Self::Bypassed => "bypassed",
            Self::Unconfirmed => "unconfirmed",
            Self::Interrupted => "interrupted",
        }
    }
}

/// Bytes by where they came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BySource {
    pub cache: u64,
    pub peer: u64,
    pub bucket: u64,
    pub mirror: u64,
    pub registry: u64,
}

impl BySource {
    /// Nearest first.
    pub fn named(&self) -> [(&'static str, u64); 5] {
        let Self { cache, peer, bucket, mirror, registry } = *self;
        [("cache", cache), ("peer", peer), ("bucket", bucket), ("mirror", mirror), ("registry", registry)]
    }

    pub fn total(&self) -> u64 {
        self.named().into_iter().fold(0, |total, (_, bytes)| total.saturating_add(bytes))
    }

    pub fn add(&mut self, other: &Self) {
        *self = self.combine(other, u64::saturating_add);
    }

    /// What has been added since the counts were `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    fn combine(&self, other: &Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            cache: with(self.cache, other.cache),
            peer: with(self.peer, other.peer),
            bucket: with(self.bucket, other.bucket),
            mirror: with(self.mirror, other.mirror),
            registry: with(self.registry, other.registry),
        }
    }
}

/// What a pull is doing. Where steps overlap, the moment counts for the phase that is listed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Bytes are moving.
    Download,
    /// A request has failed, and the next has not been answered yet.
    Retries,
    /// An answer is awaited: to a tag, a manifest or an access check, or a layer's first byte.
    Registry,
    /// Layers are being unpacked, by nearpull or by the runtime.
    Unpacking,
    /// A layer is queued behind other downloads, or the client has not sent its next request.
    #[serde(other)]
    Waiting,
}

impl Phase {
    /// In the order in which a pull usually meets them.
    pub const ALL: [Self; 5] =
        [Self::Registry, Self::Waiting, Self::Download, Self::Unpacking, Self::Retries];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Registry => "registry",
            Self::Waiting => "waiting",
            Self::Download => "download",
            Self::Unpacking => "unpacking",
            Self::Retries => "retries",
        }
    }
}

/// All of a pull's requests for one object, or one stage of unpacking.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub kind: StepKind,
    pub digest: Option<Digest>,
    #[serde(default)]
    pub bytes: u64,
    /// Where most of the bytes came from: one of the names in [`BySource`].
    pub source: Option<String>,
    /// The download began before the pull did, by prefetch or warming.
    #[serde(default)]
    pub prefetched: bool,
    /// For a download, the most connections that it had at once, and why not more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connections: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connections_limited_by: Option<String>,
    #[serde(default)]
    pub spans: Vec<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepKind {
    Tag,
    Manifest,
    Config,
    Layer,
    /// The pull waited while nearpull unpacked the layers.
    Unpack,
    /// From the last byte until the runtime reported the image.
    Runtime,
    #[serde(other)]
    Other,
}

/// In seconds since the start of the pull.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub phase: Phase,
    pub start: f64,
    pub end: f64,
}
