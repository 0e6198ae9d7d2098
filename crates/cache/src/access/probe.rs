//! The cheapest requests that show whether a caller may read an object, and what their answers prove.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, StatusCode};
use nearpull_oci::{Accept, ByteRange, MAX_MANIFEST_SIZE, Manifest, Name, Reference, Resource, TagList};
use nearpull_policy::Visibility;
use nearpull_store::{Key, Store};
use nearpull_upstream::{Attempt, Error, Request, Response};
use tokio::time::Instant;

use super::{
    authority::{Answer, Authorities, Authority},
    evidence::{Description, Evidence},
    recorder::Recorder,
};
use crate::query::{Caller, Query};

/// How much of an answer is compared with a stored blob, where the server ignores `Range`.
const COMPARED: u64 = 4096;
/// How many entries of an index are looked for in the store.
const LOOKED_AT: usize = 64;

/// How a request to an upstream server is to be sent.
#[derive(Debug, Clone, Copy)]
pub struct SendOptions {
    pub attempt: Attempt,
    pub deadline: Instant,
}

impl SendOptions {
    pub fn apply(self, request: Request) -> Request {
        Request { attempt: self.attempt, deadline: Some(self.deadline), ..request }
    }
}

pub struct Prober {
    store: Arc<Store>,
    recorder: Arc<Recorder>,
    authorities: Arc<Authorities>,
}

impl Prober {
    pub fn new(store: Arc<Store>, recorder: Arc<Recorder>, authorities: Arc<Authorities>) -> Self {
        Self { store, recorder, authorities }
    }

    pub async fn object(&self, query: &Query, options: SendOptions) -> Result<Evidence, Error> {
        let Query { caller, name, .. } = query;
        let was_public = self.recorder.was_public(name).await;
        let was_open = was_public
            || caller.credential.as_ref().is_some_and(|it| self.recorder.is_accepted(it.into(), name));
        // A stranger's 404 says nothing of what others may read.
        let was_readable = was_open && self.store.confirmation(name, &query.record_key()).await.is_some();
        let result = if query.is_manifest() {
            let reference = Reference::Digest(query.digest().clone());
            self.manifest(caller, name, &reference, &Accept::anything(), false, options).await
        } else {
            // Not a HEAD, which some registries refuse for blobs.
            let request = Request::blob(&name.repository, query.digest(), &[ByteRange::of(0..1)]);
            self.ask(caller, name, &options.apply(request), Some(query)).await
        };
        if let Some(error) = result.as_ref().err().filter(|_| was_readable) {
            self.recorder.note_failed_check(query, error, was_public && caller.credential.is_none()).await;
        }
        result
    }

    /// Whether an identity of the caller of `query` opens its repository now. The proof
    /// is a blob of the missing manifest, since registries collect those later, or else any tag that is left.
    pub async fn reads_repository(&self, query: &Query, options: SendOptions) -> bool {
        let Query { caller, name, .. } = query;
        let by_blob = async {
            let mut manifest =
                self.store.peek_manifest(&Key::manifest(&name.registry, query.digest())).await?;
            for child in manifest.contents().manifests.clone().iter().take(LOOKED_AT) {
                if let Some(child) =
                    self.store.peek_manifest(&Key::manifest(&name.registry, &child.digest)).await
                {
                    manifest = child;
                    break;
                }
            }
            let blob = Query::blob(caller, name, &manifest.contents().blobs().next()?.digest);
            self.object(&blob, options).await.ok().filter(Evidence::is_proof)
        };
        let by_tag = async {
            let request = Request { query: "n=1".into(), ..Request::get(&name.repository, Resource::Tags) };
            let (upstream, request) = (self.authorities.upstream(name).await.ok()?, options.apply(request));
            let registry = Authority::Registry(&upstream.registry);
            let mut list = self.authorities.send(registry, caller, name, &request).await.ok()?.response;
            let list = TagList::parse("", &list.bytes(MAX_MANIFEST_SIZE).await.ok()?)?;
            let tag = Reference::Tag(list.tags.into_iter().next()?);
            self.manifest(caller, name, &tag, &Accept::anything(), false, options).await.ok()
        };
        let evidence = match Box::pin(by_blob).await {
            None => Box::pin(by_tag).await,
            evidence => evidence,
        };
        let Some(evidence) = evidence.filter(|it| it.visibility() != Visibility::Anyone) else {
            return false;
        };
        self.recorder.verifiers().note(evidence.identity(), name, query.record_key(), true);
        true
    }

    pub async fn manifest(
        &self,
        caller: &Caller,
        name: &Name,
        reference: &Reference,
        accept: &Accept,
        by_get: bool,
        options: SendOptions,
    ) -> Result<Evidence, Error> {
        let method = if by_get { Method::GET } else { Method::HEAD };
        let request = Request::manifest(method, &name.repository, reference.clone(), accept);
        self.ask(caller, name, &options.apply(request), None).await
    }

    /// Asks the mirrors that stand in for the registry, then the registry, and records what the answer proves.
    async fn ask(
        &self,
        caller: &Caller,
        name: &Name,
        request: &Request,
        blob: Option<&Query>,
    ) -> Result<Evidence, Error> {
        let (upstream, backoff) = (self.authorities.upstream(name).await?, self.authorities.mirrors());
        let mut result = Err(Error::Busy);
        for authority in Authority::all(&upstream) {
            let ask = async {
                match blob {
                    Some(query) => self.blob_at(authority, query, request).await,
                    None => self.manifest_at(authority, caller, name, request).await,
                }
            };
            let Authority::Mirror(mirror) = authority else {
                result = ask.await;
                break;
            };
            result = match backoff.check(&mirror.endpoint, name) {
                // The runtime's own mirror is asked for a tag even if it lacked something else a moment ago.
                Err(skipped) if skipped.is_outage() || !mirror.is_runtimes => Err(skipped),
                _ => ask.await.inspect_err(|error| {
                    // With the node's identity it may still be a source of bytes.
                    if error.is_outage()
                        || !(mirror.endpoint.has_client_auth() || matches!(error, Error::Refused(_)))
                    {
                        backoff.note(&mirror.endpoint, name, &request.resource, error);
                    }
                }),
            };
            let Err(error) = &result else { break };
            self.authorities.step_aside(mirror, caller, request, error).map_or(Ok(()), Err)?;
        }
        let evidence = result?;
        self.recorder.note_evidence(&evidence).await;
        Ok(evidence)
    }

    async fn manifest_at(
        &self,
        authority: Authority<'_>,
        caller: &Caller,
        name: &Name,
        request: &Request,
    ) -> Result<Evidence, Error> {
        let Resource::Manifest(reference) = &request.resource else {
            return Err(Error::broken("the request is not for a manifest"));
        };
        if request.method == Method::HEAD {
            match self.authorities.send(authority, caller, name, request).await {
                Ok(Answer { response, requester }) => {
                    let media_type = response.content_type().map(Into::into);
                    let description = Description { size: response.length(), media_type, manifest: None };
                    if let Some(evidence) =
                        requester.saw_manifest_head(reference, response.digest(), description)
                    {
                        return Ok(evidence);
                    }
                }
                // Nexus and a cold Harbor proxy project answer a HEAD with 404, and then serve the GET.
                Err(error)
                    if matches!(error.status().map(|status| status.as_u16()), Some(404 | 405 | 501)) => {}
                Err(error) => return Err(error),
            }
        }
        let get = Request { method: Method::GET, ..request.clone() };
        let Answer { mut response, requester } = self.authorities.send(authority, caller, name, &get).await?;
        let expected =
            if let Reference::Digest(digest) = reference { Some(digest.clone()) } else { response.digest() };
        let bytes = response.bytes(MAX_MANIFEST_SIZE).await?;
        let manifest = Manifest::new(bytes, response.content_type(), expected.as_ref());
        Ok(requester.saw_manifest(
            manifest.map_err(|error| Error::WrongContent(format!("{}: {error}", response.url).into()))?,
        ))
    }

    /// The answer is proof if it agrees with the stored blob. Without one, it must be borne out by a download.
    async fn blob_at(
        &self,
        authority: Authority<'_>,
        query: &Query,
        request: &Request,
    ) -> Result<Evidence, Error> {
        let Answer { mut response, requester } =
            self.authorities.send(authority, &query.caller, &query.name, request).await?;
        let size = authority.server().blob_size(request, requester.identity(), &response).await;
        let evidence = requester.saw_headers(query, size);
        let stored = self.store.blob(&query.key(), None).await;
        let start = first_bytes(&mut response, stored.as_ref().map_or(0, |blob| blob.size())).await?;
        // A copy that turns out to be damaged is no copy.
        if let Some(blob) = stored.filter(|blob| size.is_none_or(|size| size == blob.size()))
            && let Ok(own) = blob.read(0..blob.size().min(start.len() as u64)).await
        {
            let is_enough = start.len() as u64 >= blob.size().min(if size.is_some() { 1 } else { COMPARED });
            return evidence
                .borne_out_by(blob.size())
                .filter(|_| is_enough && own == start)
                .ok_or_else(|| Error::wrong_content(&response.url));
        }
        let proven_size =
            self.store.confirmation(&query.name, &query.record_key()).await.and_then(|link| link.size);
        if response.looks_like_page() || proven_size.is_some_and(|proven| size != Some(proven)) {
            return Err(Error::wrong_content(&response.url));
        }
        Ok(evidence)
    }
}

/// The one byte that was asked for, or the start of the blob if the server sends all of it.
async fn first_bytes(response: &mut Response, stored_size: u64) -> Result<Bytes, Error> {
    let mut bytes = Vec::new();
    match response.status {
        StatusCode::PARTIAL_CONTENT => return Ok(response.drain().await),
        StatusCode::OK => {
            while (bytes.len() as u64) < stored_size.min(COMPARED)
                && let Some(chunk) = response.chunk().await?
            {
                bytes.extend_from_slice(&chunk);
            }
        }
        _ => {}
    }
    Ok(bytes.into())
}
