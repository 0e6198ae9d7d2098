//! A request for a manifest, by tag or by digest.

use std::sync::Arc;

use http::Method;
use nearpull_oci::{Accept, Name, Reference, Tag};
use nearpull_upstream::{Error, Request, Upstreams};

use super::{
    digests::{Digests, ManifestAnswer, ManifestRequest},
    tags::Tags,
};
use crate::{
    access::{Access, Authorities, TagQuery},
    budget::Budget,
    download::Downloads,
    query::{Caller, Query},
};

pub struct Manifests {
    pub upstreams: Arc<Upstreams>,
    pub access: Arc<Access>,
    pub authorities: Arc<Authorities>,
    pub blob_downloads: Arc<Downloads>,
    pub digests: Arc<Digests>,
    pub tags: Arc<Tags>,
}

impl Manifests {
    pub async fn get(
        &self,
        caller: &Caller,
        name: &Name,
        reference: &Reference,
        accept: Accept,
        with_body: bool,
    ) -> Result<ManifestAnswer, Error> {
        let request = self.request(name, accept, with_body);
        let get = async {
            let head =
                || Request::manifest(Method::HEAD, &name.repository, reference.clone(), &request.accept);
            self.authorities.challenge_first(caller, name, head).await?;
            // Under load a new pull is better turned away at its manifest, where every client falls back.
            let check_load =
                || if self.blob_downloads.is_full(caller.origin) { Err(Error::Busy) } else { Ok(()) };
            match reference {
                Reference::Tag(tag) => {
                    let query = tag_query(caller, name, tag, &request);
                    if self.access.last_resolution(&query).await.is_none() {
                        check_load()?;
                    }
                    Box::pin(self.tags.get(&query, &request)).await
                }
                Reference::Digest(digest) => {
                    let query = Query::manifest(caller, name, digest);
                    if self.digests.has(&query).await {
                        return self.digests.hit(&query, &request).await;
                    }
                    check_load()?;
                    Box::pin(self.digests.miss(&query, &request)).await
                }
            }
        };
        request.budget.within(&name.registry, get).await
    }

    /// Asks the registry about a tag or a manifest, only to have its answer on record.
    pub async fn check(
        &self,
        caller: &Caller,
        name: &Name,
        reference: &Reference,
        accept: Accept,
    ) -> Result<(), Error> {
        let request = self.request(name, accept, false);
        match reference {
            Reference::Tag(tag) => {
                self.tags.check(&tag_query(caller, name, tag, &request), &request).await.map(drop)
            }
            Reference::Digest(digest) => {
                self.access
                    .check(&Query::manifest(caller, name, digest), request.budget.first_options())
                    .await
            }
        }
    }

    fn request(&self, name: &Name, accept: Accept, with_body: bool) -> ManifestRequest {
        let budget = Budget::for_lookup(&self.upstreams.settings().of(&name.registry).tuning);
        ManifestRequest { accept, with_body, budget }
    }
}

fn tag_query(caller: &Caller, name: &Name, tag: &Tag, request: &ManifestRequest) -> TagQuery {
    let (caller, name, tag, accept) = (caller.clone(), name.clone(), tag.clone(), request.accept.clone());
    TagQuery { caller, name, tag, accept, by_get: false }
}
