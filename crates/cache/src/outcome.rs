//! How an answer came about, for `Cache-Status`, the metrics and the log.

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum SourceKind {
    Registry,
    Mirror,
    Peer,
    Bucket,
}

impl SourceKind {
    pub const ALL: [Self; 4] = [Self::Registry, Self::Mirror, Self::Peer, Self::Bucket];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Registry => "registry",
            Self::Mirror => "mirror",
            Self::Peer => "peer",
            Self::Bucket => "bucket",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Outcome {
    Hit,
    /// A hit on a tag that the registry has just confirmed.
    Revalidated,
    /// The last known answer for a tag or a manifest, since the registry gives none or has deleted a kept image.
    Stale,
    /// This request started a download that is kept.
    Stored(SourceKind),
    /// It joined a running one.
    Collapsed,
    /// It was passed through and not kept.
    Passed,
    /// It is of a kind that is never cached.
    Bypassed,
}

impl Outcome {
    pub const ALL: [Self; 10] = [
        Self::Hit,
        Self::Revalidated,
        Self::Stale,
        Self::Stored(SourceKind::Registry),
        Self::Stored(SourceKind::Mirror),
        Self::Stored(SourceKind::Peer),
        Self::Stored(SourceKind::Bucket),
        Self::Collapsed,
        Self::Passed,
        Self::Bypassed,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Hit => "hit",
            Self::Revalidated => "revalidated",
            Self::Stale => "stale",
            Self::Stored(source) => source.as_str(),
            Self::Collapsed => "collapsed",
            Self::Passed => "passed",
            Self::Bypassed => "bypassed",
        }
    }

    pub fn is_hit(self) -> bool {
        matches!(self, Self::Hit | Self::Revalidated | Self::Stale)
    }
}
