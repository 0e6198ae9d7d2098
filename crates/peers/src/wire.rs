//! What nodes say to each other beside the pull API: JSON, by POST. Two versions meet here during an upgrade,
//! so a field added later needs a default.

use std::{fmt, net::SocketAddr, str::FromStr};

use nearpull_oci::{Digest, Registry};
use serde::{Deserialize, Serialize};

/// Every probe and its answer carry it.
pub const PROTOCOL: u32 = 1;

/// [`Ping`] → [`Pong`]
pub const PING: &str = "/peer/v1/ping";
/// [`ReferralRequest`] → [`Referral`]
pub const REFER: &str = "/peer/v1/refer";
/// [`Report`] → `null`
pub const REPORT: &str = "/peer/v1/report";
/// [`Subject`] → a list of [`Holder`]: the node itself if it is one, and those that it knows of as coordinator.
pub const HOLDERS: &str = "/peer/v1/holders";
/// What a registry has said about a tag or an object. The bodies of this and the next two are the cache's own types.
pub const RECORDS: &str = "/peer/v1/statements";
/// A node that is no member tells a member what it has records on.
pub const ANNOUNCE: &str = "/peer/v1/announce";
/// Removes an image from the node's cache.
pub const REMOVE: &str = "/peer/v1/remove";

/// On a pull: the asker's ticket.
pub const TICKET: &str = "nearpull-ticket";
/// On a pull's answer: present if the registry is known to have the object in that very repository.
/// Its value is [`LINKED_FOR_ANYONE`] if the registry showed that to an anonymous request, else [`LINKED_FOR_CALLERS`].
pub const LINKED: &str = "nearpull-linked";
pub const LINKED_FOR_ANYONE: &str = "1";
pub const LINKED_FOR_CALLERS: &str = "credential";

/// On a pull's answer: present if the node is still downloading the blob, with the kind of source that it has.
pub const RELAYED: &str = "nearpull-relayed";
/// On a pull's answer: present if a cap on bandwidth holds the blob back, with the least that it leaves for one answer,
/// in bytes a second.
pub const LEAST_SHARE: &str = "nearpull-least-share";

/// On a pull of a blob: the asker wants the layer's archive, which has this digest, from the offset that `Range` gives.
pub const DIFF_ID: &str = "nearpull-diff-id";
/// On the answer to that: an [`Unpacked`].
pub const UNPACKED: &str = "nearpull-unpacked";
/// An archive of more than this many times its blob's size is not for a slow link.
pub const COMPRESSES_WELL: f64 = 1.25;

/// Microseconds since the Unix epoch, by somebody's clock. Only their order matters.
pub type Time = u64;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Subject {
    pub registry: Registry,
    pub digest: Digest,
    pub is_manifest: bool,
}

impl Subject {
    /// The archive that this blob inflates to. Its name takes both digests, so that either alone leads nowhere.
    pub fn unpacked(&self, diff_id: &Digest) -> Self {
        let digest = Digest::sha256(format!("{} {} {diff_id}", self.registry, self.digest).as_bytes());
        Self { digest, ..self.clone() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Unpacked {
    pub blob_size: u64,
    /// About how many times as large the archive is.
    pub expansion: f64,
}

impl fmt::Display for Unpacked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:.3}", self.blob_size, self.expansion)
    }
}

impl FromStr for Unpacked {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (size, expansion) = text.split_once(' ').ok_or(())?;
        Ok(Self {
            blob_size: size.parse().map_err(drop)?,
            expansion: expansion.parse::<f64>().map_err(drop)?.max(1.0),
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Ping {
    pub from: SocketAddr,
    pub protocol: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pong {
    pub started: Time,
    pub protocol: u32,
}

/// How far a node is with an object.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Complete,
    /// It is fetching from outside the cluster, and so waits for no peer.
    Root,
    /// It is fetching from a peer, with this ticket.
    Queued(Time),
}

impl Standing {
    /// Whether a node that stands here may be waited for by the holder of `ticket`.
    pub fn is_ahead_of(self, ticket: Time) -> bool {
        match self {
            Self::Complete | Self::Root => true,
            Self::Queued(own) => own < ticket,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub address: SocketAddr,
    pub zone: Option<String>,
    pub standing: Standing,
    /// Whom it is fetching from.
    #[serde(default)]
    pub parent: Option<SocketAddr>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReferralRequest {
    pub subject: Subject,
    pub from: SocketAddr,
    pub zone: Option<String>,
    /// From an earlier answer, perhaps of another coordinator.
    pub ticket: Option<Time>,
    /// Nodes that are no use to the asker.
    pub avoid: Vec<SocketAddr>,
    /// One of those that has died or lacks the object, and so is no use to others either.
    pub failed: Option<SocketAddr>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Referral {
    /// If absent, the registry.
    pub source: Option<SocketAddr>,
    pub ticket: Time,
}

/// The end of a node's download.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub subject: Subject,
    pub from: SocketAddr,
    pub has_it: bool,
}
