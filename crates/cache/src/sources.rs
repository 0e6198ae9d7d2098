//! Where bytes come from. Peers, the bucket, mirrors and the registry all open an object at a range through [`Source`].
//!
//! A source gets only the identity that is meant for it, and cannot hand out bytes without a [`Grant`]: from the
//! registry's own answer to the caller, or from [`OpenRequest::authorize`].

mod bucket;
mod mirror;
mod opened;
mod peer;
mod registry;
mod stall;
mod upload_states;

use std::{sync::Arc, time::Duration};

use bucket::BucketSource;
pub use bucket::SharedBucket;
use futures_util::future::BoxFuture;
use http::Method;
use mirror::MirrorSource;
use nearpull_oci::{Accept, ByteRange, Reference};
use nearpull_peers::Peers;
use nearpull_upstream::{Error, Request, Tuning};
pub use opened::{Extent, Opened, Relay};
pub use peer::PeerSource;
use registry::RegistrySource;
pub use upload_states::{UploadState, UploadStates};

use crate::{
    SourceKind,
    access::{Access, Authorities, Grant, Mode, SendOptions},
    query::{Object, Query},
};

/// One place that may have one object. It is made for that object, and may keep state about it.
pub trait Source: Send + Sync {
    fn kind(&self) -> SourceKind;

    fn host(&self) -> Host;

    fn open<'a>(&'a self, wanted: &'a OpenRequest<'a>) -> BoxFuture<'a, Result<Opened, Miss>>;

    /// What it sent has broken off or made no sense. Returns whether it is worth asking again.
    fn note_failure(&self, error: &Error) -> bool;

    /// It had a part in bytes with the wrong digest. Only if it `sent_all` of them is it known to be at fault.
    fn note_mismatch(&self, error: &Error, _sent_all: bool) {
        self.note_failure(error);
    }

    /// A later source has proved faster, and takes over.
    fn note_outpaced(&self) {}

    /// The object has arrived whole and right, from whichever source. If it `was_relayed`, a peer was downloading it too.
    fn note_complete(&self, _was_relayed: bool) {}
}

/// Why a source opened nothing.
#[derive(Debug)]
pub enum Miss {
    /// The next source may do better.
    Unavailable(Error),
    /// The caller may not read it, or no other source may be tried.
    Final(Error),
}

impl Miss {
    pub fn into_error(self) -> Error {
        let (Self::Unavailable(error) | Self::Final(error)) = self;
        error
    }
}

/// A server as the scheduler knows it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Host {
    pub name: Arc<str>,
    /// The most connections that may be added to those that clients would have had themselves.
    pub extra_connections: usize,
    pub connections_per_blob: usize,
    /// After this without a byte, it is suspected of being slow.
    pub long_silence: Duration,
}

impl Host {
    fn new(name: impl ToString, tuning: &Tuning) -> Self {
        Self {
            name: name.to_string().into(),
            extra_connections: tuning.connections,
            connections_per_blob: tuning.connections_per_blob,
            long_silence: tuning.stall_timeout / 10,
        }
    }
}

/// What a source is asked for.
pub struct OpenRequest<'a> {
    pub access: &'a Access,
    pub query: &'a Query,
    /// Present once the transfer that this is part of has been authorized.
    pub grant: Option<&'a Grant>,
    /// With none, the whole object.
    pub ranges: &'a [ByteRange],
    pub accept: &'a Accept,
    pub options: SendOptions,
}

impl OpenRequest<'_> {
    fn request(&self) -> Request {
        let repository = &self.query.name.repository;
        self.options.apply(match &self.query.object {
            Object::Blob(digest) => Request::blob(repository, digest, self.ranges),
            Object::Manifest(digest) => {
                Request::manifest(Method::GET, repository, Reference::Digest(digest.clone()), self.accept)
            }
        })
    }

    async fn authorize(&self, mode: Mode<'_>) -> Result<Grant, Miss> {
        match self.grant {
            Some(grant) => Ok(grant.clone()),
            None => self.access.authorize(self.query, mode).await.map_err(Miss::Final),
        }
    }
}

/// Which sources an object may come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Choice {
    All,
    /// For what will not be kept, since a node that takes from its peers is expected to give.
    NoPeers,
    RegistryOnly,
    /// A layer's archive, which only peers have. The blob's sources cannot go on from them.
    Unpacked,
}

/// The sources for `query`, in the order in which they are tried. The registry is always the last.
pub async fn list(
    authorities: &Arc<Authorities>,
    peers: Option<&Arc<Peers>>,
    bucket: Option<&Arc<SharedBucket>>,
    query: &Query,
    choice: Choice,
) -> Result<Vec<Box<dyn Source>>, Error> {
    let upstream = authorities.upstream(&query.name).await?;
    let mut sources: Vec<Box<dyn Source>> = Vec::new();
    if let Some(peers) = peers.filter(|_| choice == Choice::All)
        && peers.any_reachable().await
    {
        sources.push(Box::new(PeerSource::new(peers.clone(), upstream.registry.tuning(), None)));
    }
    if let Some(bucket) = bucket.filter(|_| choice != Choice::RegistryOnly) {
        sources.push(Box::new(BucketSource::new(bucket.clone(), upstream.clone(), query)));
    }
    for mirror in upstream.mirrors.iter().filter(|_| choice != Choice::RegistryOnly) {
        sources.push(Box::new(MirrorSource::new(authorities.clone(), mirror.clone(), query.name.clone())));
    }
    sources.push(Box::new(RegistrySource::new(authorities.clone(), upstream.registry.clone())));
    Ok(sources)
}
