//! What a decision depends on, beside the records and the time.

use std::time::{Duration, SystemTime};

/// Who asks, and how its identities stand with the repository.
#[derive(Debug, Clone, Copy, Default)]
pub struct Caller {
    pub role: Role,
    /// Present if it brought a credential.
    pub credential: Option<Login>,
    /// Present if it may use the node's identity: it is the operator, or `share_private` covers it.
    pub node: Option<Login>,
    /// One of those two opens kept private images: see [`Verifiers`](crate::Verifiers).
    pub is_verified: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    /// The node's runtime, or the operator.
    Local,
    /// Another node, which authorizes its own callers.
    Peer,
    /// A pod, another machine, or a prefetch.
    #[default]
    Other,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Login {
    /// When the registry last accepted it for the repository, or for the blob that is asked for.
    pub accepted: Option<SystemTime>,
}

/// What has come of asking the registry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Health {
    /// It has not been asked yet.
    Up,
    /// It has not answered so far, and may only be slow.
    Silent(Silence),
    /// It is unreachable, failing or throttling.
    Down,
    /// It answered 404 or 410.
    Missing,
    /// It answered 401 to a caller with no credential, as Docker Hub does for a removed repository.
    Unauthorized,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Silence {
    /// This request has not waited, but another for the repository has just got no answer.
    Recent,
    /// It has lasted `stale_after`.
    Brief,
    /// It has lasted several times that.
    Long,
}

impl Health {
    /// How long the registry counts as having been silent, unless it has answered or has not been asked.
    pub fn silence(self) -> Option<Silence> {
        match self {
            Self::Silent(silence) => Some(silence),
            Self::Down => Some(Silence::Long),
            Self::Up | Self::Missing | Self::Unauthorized => None,
        }
    }
}

/// The settings as they apply to one repository.
#[derive(Debug, Clone, Copy, Default)]
pub struct Settings {
    pub public_ttl: Duration,
    pub credential_ttl: Duration,
    pub challenge_first: bool,
    /// `keep.images` covers it.
    pub is_kept: bool,
    /// It is kept, and `keep.private` is set.
    pub keeps_private: bool,
    /// `peers.private` is set.
    pub shares_private_with_peers: bool,
}
