//! Fetching an image that the runtime has yet to pull, in steps, so that the agent can stop after any of them.
//!
//! A prefetch is an ordinary caller of the request path. Its [`Prefetch`] decides its identity and its priority, and a
//! pull that comes for the same blob joins the download and raises that priority.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::future::BoxFuture;
use nearpull_cache::{BlobAnswer, BlobContent, Cache, Caller, Error, Need, Origin, Prefetch, Query, Rights};
use nearpull_oci::{Accept, Descriptor, Digest, Manifest, Name, Platform, Reference};
use nearpull_policy::RecordKey;

use crate::fetch::{Fetch, FetchError, Progress};

pub struct Prefetcher<'a> {
    cache: &'a Cache,
    name: &'a Name,
    caller: Caller,
}

impl<'a> Prefetcher<'a> {
    pub(crate) fn new(cache: &'a Cache, name: &'a Name, caller: Caller) -> Self {
        Self { cache, name, caller }
    }

    fn fetch(&self) -> Fetch<'_> {
        Fetch { cache: self.cache, caller: &self.caller, name: self.name }
    }

    /// What `reference` means now. This is a HEAD, which registries do not count against a quota.
    pub async fn resolve(&self, reference: &Reference) -> Result<Digest, Error> {
        if self.caller.is_hint() {
            let hint =
                self.cache.records().hint(self.name, &RecordKey::of(reference, &Accept::anything())).await;
            return hint.ok_or_else(|| Error::Forbidden("no peer and no bucket knows the tag".into()));
        }
        Ok(self.cache.manifest(&self.caller, self.name, reference, Accept::anything(), false).await?.digest)
    }

    /// The manifest for this node's platform.
    pub fn manifest<'b>(
        &'b self,
        reference: &'b Reference,
    ) -> BoxFuture<'b, Result<Arc<Manifest>, FetchError>> {
        Box::pin(async move {
            let (_, mut chain) = self.fetch().manifests(reference, &Platform::host(), 1).await?;
            Ok(chain.pop().ok_or_else(|| Error::broken("no manifest came"))?)
        })
    }

    /// Stores a small blob and returns it.
    pub async fn read(&self, blob: &Descriptor) -> Result<Bytes, FetchError> {
        self.store(std::slice::from_ref(blob), &Progress::default()).await?;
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

    pub fn store<'b>(
        &'b self,
        blobs: &'b [Descriptor],
        progress: &'b Progress,
    ) -> BoxFuture<'b, Result<(), FetchError>> {
        Box::pin(async move { self.fetch().store_blobs(blobs.to_vec(), progress).await })
    }

    async fn open(&self, digest: &Digest) -> Result<BlobAnswer, Error> {
        self.cache.blob(&Query::blob(&self.caller, self.name, digest), &[]).await
    }

    pub async fn is_public(&self) -> bool {
        self.cache.records().was_public(self.name).await
    }

    /// Whether the runtime would be served the repository if it brought no credential.
    pub async fn is_open_to_unpacking(&self) -> bool {
        let unpacking =
            Caller::anonymous(Origin::Prefetch(Prefetch { need: Need::Bound, rights: Rights::AnyPod }));
        // What took a login or a hint was not open, whatever is on record.
        let took_more = self.caller.credential.is_some() || self.caller.is_hint();
        !took_more && (self.cache.may_use_node(&unpacking, self.name) || self.is_public().await)
    }
}
