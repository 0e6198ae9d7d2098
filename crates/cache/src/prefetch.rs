//! Fetching an image that the runtime has yet to pull, in steps, so that the agent can stop after any of them.
//!
//! A prefetch is an ordinary caller of the request path. Its [`Prefetch`] decides its identity and its priority, and a
//! pull that comes for the same blob joins the download and raises that priority.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use nearpull_oci::{Accept, Descriptor, Digest, Manifest, Name, Platform, Reference};
use nearpull_store::Key;
use nearpull_upstream::Error;

use crate::{
    BlobAnswer, BlobContent, WarmError, WarmProgress,
    access::Access,
    download::{Downloads, Interest},
    fetch::{Demand, Priority},
    lookup::{Blobs, Manifests},
    query::{Caller, Origin, Prefetch, Query},
    warm::Warmer,
};

pub struct Prefetcher<'a> {
    pub(crate) access: &'a Access,
    pub(crate) manifests: &'a Manifests,
    pub(crate) blobs: &'a Blobs,
    pub(crate) warmer: &'a Warmer,
    pub(crate) name: &'a Name,
    pub(crate) caller: Caller,
}

impl Prefetcher<'_> {
    /// What `reference` means now. This is a HEAD, which registries do not count against a quota.
    pub async fn resolve(&self, reference: &Reference) -> Result<Digest, Error> {
        Ok(self.manifests.get(&self.caller, self.name, reference, Accept::anything(), false).await?.digest)
    }

    /// The manifest for this node's platform.
    pub async fn manifest(&self, reference: &Reference) -> Result<Arc<Manifest>, WarmError> {
        let (_, mut chain) =
            self.warmer.resolve(&self.caller, self.name, reference, &Platform::host()).await?;
        Ok(chain.pop().ok_or_else(|| Error::broken("no manifest came"))?)
    }

    /// Stores a small blob and returns it.
    pub async fn read(&self, blob: &Descriptor) -> Result<Bytes, WarmError> {
        self.store(std::slice::from_ref(blob), &WarmProgress::default()).await?;
        let answer = self.open(&blob.digest).await?;
        let (BlobContent::Whole(mut body), true) = (answer.content, answer.size == Some(blob.size)) else {
            return Err(Error::broken(format_args!(
                "{} is not the size that its manifest gives",
                blob.digest
            ))
            .into());
        };
        let mut bytes = BytesMut::new();
        while let Some(piece) = body.next().await? {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes.freeze())
    }

    pub async fn store(&self, blobs: &[Descriptor], progress: &WarmProgress) -> Result<(), WarmError> {
        self.warmer.keep_blobs(&self.caller, self.name, blobs, progress).await
    }

    pub async fn open(&self, digest: &Digest) -> Result<BlobAnswer, Error> {
        self.blobs.get(&Query::blob(&self.caller, self.name, digest), &[]).await
    }

    pub async fn is_public(&self) -> bool {
        self.access.was_public(self.name).await
    }

    /// Whether the runtime would be served the repository if it brought no credential.
    pub async fn is_open_to_unpacking(&self) -> bool {
        let unpacking = Caller::anonymous(Origin::Prefetch(Prefetch::Unpack));
        self.access.authorities().may_use_node(&unpacking, self.name) || self.is_public().await
    }
}

/// Keeps some downloads at the runtime's priority.
#[derive(Default)]
pub struct Expedited {
    _interests: Vec<Interest>,
}

/// Gives the runtime's priority to those layers of `manifest` that are being downloaded. It starts no download.
pub(crate) fn expedite(downloads: &Downloads, name: &Name, manifest: &Manifest) -> Expedited {
    let layers = manifest.contents().layers.iter();
    let running = layers.filter_map(|it| downloads.get(&Key::blob(&name.registry, &it.digest)));
    // Others are wanted by a client already, or are read-ahead, which must stay within its allowance.
    let prefetched = running.filter(|download| download.is_prefetched());
    let demand = Demand { priority: Priority::Runtime, until: u64::MAX };
    Expedited { _interests: prefetched.map(|download| download.want(demand)).collect() }
}
