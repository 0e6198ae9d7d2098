use http::{HeaderMap, HeaderValue, Method, header};
use nearpull_oci::{Accept, ByteRange, Digest, Reference, Repository, Resource};
use tokio::time::Instant;

use crate::Url;

/// A request of the pull API, for whichever server is asked.
#[derive(Debug, Clone)]
pub struct Request {
    pub method: Method,
    pub repository: Repository,
    pub resource: Resource,
    /// Already encoded.
    pub query: String,
    pub headers: HeaderMap,
    /// Where the same request was redirected to before. If that no longer works, the server is asked again.
    pub shortcut: Option<Url>,
    pub attempt: Attempt,
    /// When to stop waiting for the answer's headers. By default, after `answer_timeout`.
    pub deadline: Option<Instant>,
}

/// What depends on a request, which decides how its failure is taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    /// A client's request. It fails at once while the server is known to be unreachable or has asked to be left
    /// alone, so that the runtime can fall back.
    First,
    /// It continues a transfer or repeats a request, and is sent whatever is known of the server.
    Retry,
    /// An extra range or read-ahead. A server may refuse it just for being one too many, so its failure is no
    /// evidence about the server or about access.
    Optional,
}

impl Request {
    pub fn get(repository: &Repository, resource: Resource) -> Self {
        let (query, headers) = Default::default();
        Self {
            method: Method::GET,
            repository: repository.clone(),
            resource,
            query,
            headers,
            shortcut: None,
            attempt: Attempt::First,
            deadline: None,
        }
    }

    pub fn manifest(method: Method, repository: &Repository, reference: Reference, accept: &Accept) -> Self {
        let mut request = Self { method, ..Self::get(repository, Resource::Manifest(reference)) };
        request
            .headers
            .extend(HeaderValue::from_str(accept.as_str()).ok().map(|value| (header::ACCEPT, value)));
        request
    }

    /// With no `ranges`, the whole blob.
    pub fn blob(repository: &Repository, digest: &Digest, ranges: &[ByteRange]) -> Self {
        let mut request = Self::get(repository, Resource::Blob(digest.clone()));
        let range = ByteRange::header(ranges).and_then(|header| HeaderValue::try_from(header).ok());
        request.headers.extend(range.map(|value| (header::RANGE, value)));
        request
    }

    /// The part of the URL after `/v2`.
    pub(crate) fn path(&self) -> String {
        let repository = &self.repository;
        match &self.resource {
            Resource::Manifest(reference) => format!("/{repository}/manifests/{reference}"),
            Resource::Blob(digest) => format!("/{repository}/blobs/{digest}"),
            Resource::Tags => format!("/{repository}/tags/list"),
            Resource::Referrers(digest) => format!("/{repository}/referrers/{digest}"),
        }
    }
}
