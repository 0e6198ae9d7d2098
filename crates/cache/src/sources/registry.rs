//! The registry, which judges the caller as it answers.

use std::sync::Arc;

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_upstream::{Endpoint, Error, Request, Response, Url};
use parking_lot::Mutex;

use super::{Extent, Host, Miss, OpenRequest, Opened, Source, stall::Reopen};
use crate::{
    SourceKind,
    access::{Answer, Authorities, Authority, Mode},
};

pub struct RegistrySource {
    authorities: Arc<Authorities>,
    server: Arc<Endpoint>,
    redirect: LastRedirect,
}

/// Where a server last redirected to for this object. Later ranges go straight there, until that fails.
#[derive(Default)]
pub(super) struct LastRedirect(Mutex<Option<Url>>);

impl LastRedirect {
    /// Only for a transfer that is authorized already: a signed URL proves nothing about who asks.
    pub fn request(&self, wanted: &OpenRequest<'_>) -> Request {
        Request { shortcut: wanted.grant.and_then(|_| self.0.lock().clone()), ..wanted.request() }
    }

    pub fn note(&self, response: &Response) {
        *self.0.lock() = response.was_redirected.then(|| response.url.clone());
    }
}

/// Opens the object at a server whose answer is itself the evidence that the caller may read it.
pub(super) async fn open_at(
    authorities: &Authorities,
    authority: Authority<'_>,
    redirect: &LastRedirect,
    kind: SourceKind,
    wanted: &OpenRequest<'_>,
) -> Result<Opened, Error> {
    let (query, request) = (wanted.query, redirect.request(wanted));
    let Answer { response, requester } =
        authorities.send(authority, &query.caller, &query.name, &request).await?;
    redirect.note(&response);
    let size = authority.server().blob_size(&request, requester.identity(), &response).await;
    // A client that asks for a range checks no digest, so it must not be given a slice of a gateway's page.
    if !wanted.ranges.is_empty() && wanted.grant.is_none() && response.looks_like_page() {
        return Err(Error::wrong_content(&response.url));
    }
    let (extent, identity) = (Extent::of(&response, size, wanted.ranges)?, requester.identity().clone());
    let grant = wanted
        .authorize(Mode::Evidence(requester.saw_headers(query, size).into()))
        .await
        .map_err(Miss::into_error)?;
    let from = kind.as_str().into();
    Ok(match (authority, extent) {
        (Authority::Registry(server), Extent::Span { start, .. }) if !query.is_manifest() => {
            let (repository, digest, replaced) =
                (query.name.repository.clone(), query.digest().clone(), Arc::default());
            let reopen = Reopen {
                server: server.clone(),
                repository,
                identity,
                digest,
                extent,
                replaced: Arc::clone(&replaced),
            };
            Opened {
                replaced,
                ..Opened::with_body(grant, from, extent, response, |response| reopen.body(response, start))
            }
        }
        _ => Opened::new(grant, from, extent, response),
    })
}

impl RegistrySource {
    pub fn new(authorities: Arc<Authorities>, server: Arc<Endpoint>) -> Self {
        Self { authorities, server, redirect: LastRedirect::default() }
    }
}

impl Source for RegistrySource {
    fn kind(&self) -> SourceKind {
        SourceKind::Registry
    }

    fn host(&self) -> Host {
        Host::new(self.server.origin(), self.server.tuning())
    }

    fn open<'a>(&'a self, wanted: &'a OpenRequest<'a>) -> BoxFuture<'a, Result<Opened, Miss>> {
        let opened = open_at(
            &self.authorities,
            Authority::Registry(&self.server),
            &self.redirect,
            self.kind(),
            wanted,
        );
        opened.map(|opened| opened.map_err(Miss::Final)).boxed()
    }

    fn note_failure(&self, _: &Error) -> bool {
        *self.redirect.0.lock() = None;
        true
    }
}
