//! An object that a source has begun to send.

use std::sync::{Arc, atomic::AtomicU64};

use bytes::Bytes;
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::StatusCode;
use nearpull_oci::ByteRange;
use nearpull_upstream::{Backlog, Error, Response};

use crate::access::Grant;

pub struct Opened {
    pub grant: Grant,
    /// Who is sending it, for the log.
    pub from: String,
    pub extent: Extent,
    pub media_type: Option<String>,
    pub backlog: Backlog,
    pub relay: Relay,
    /// If the source has a cap on its bandwidth: the least that this leaves for one answer, in bytes a second.
    pub least_share: Option<u64>,
    /// Present if these are the bytes of the layer's archive, with about how many there are for each of the blob's.
    pub expansion: Option<f64>,
    /// How often a new request has taken the place of a silent one, since this was last reset.
    pub replaced: Arc<AtomicU64>,
    /// Its pieces are never empty, and each comes within a deadline.
    pub body: BoxStream<'static, Result<Bytes, Error>>,
}

/// From where the source is itself still downloading the object.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Relay {
    None,
    FromOutside,
    FromPeer,
}

/// Which bytes an answer holds. It may start before the range asked for and end anywhere: servers may ignore a range.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    /// `end` and `size` are absent where the source does not state a length.
    Span { start: u64, end: Option<u64>, size: Option<u64> },
    /// `multipart/byteranges`, of that length if it is stated.
    Multipart(Option<u64>),
}

impl Extent {
    /// The size of the whole object.
    pub fn size(self) -> Option<u64> {
        if let Self::Span { size, .. } = self { size } else { None }
    }

    /// Checks an answer against the `ranges` that were asked for.
    pub(super) fn of(response: &Response, size: Option<u64>, ranges: &[ByteRange]) -> Result<Self, Error> {
        let is_multipart = response.content_type().is_some_and(|it| it.starts_with("multipart/byteranges"));
        let first = size.and_then(|size| match ranges {
            [] => Some(0..size),
            _ => ranges.iter().find_map(|range| range.within(size)),
        });
        let (start, end) =
            match (response.status, response.content_range().and_then(|range| range.span), first) {
                (StatusCode::OK, ..) => (0, size),
                (StatusCode::PARTIAL_CONTENT, ..) if is_multipart && ranges.len() > 1 => {
                    return Ok(Self::Multipart(response.length()));
                }
                (StatusCode::PARTIAL_CONTENT, Some(got), Some(wanted)) if got.contains(&wanted.start) => {
                    (got.start, Some(got.end))
                }
                (StatusCode::RANGE_NOT_SATISFIABLE, _, None) if !ranges.is_empty() && size.is_some() => {
                    (0, Some(0))
                }
                (status, ..) => {
                    return Err(Error::WrongRange(
                        format!("{} answered {status} with the wrong range", response.url).into(),
                    ));
                }
            };
        Ok(Self::Span { start, end, size })
    }
}

impl Opened {
    pub(super) fn new(grant: Grant, from: String, extent: Extent, response: Response) -> Self {
        let next =
            |mut response: Response| async { Ok(response.chunk().await?.map(|chunk| (chunk, response))) };
        Self::with_body(grant, from, extent, response, |response| stream::try_unfold(response, next).boxed())
    }

    pub(super) fn with_body(
        grant: Grant,
        from: String,
        extent: Extent,
        response: Response,
        body: impl FnOnce(Response) -> BoxStream<'static, Result<Bytes, Error>>,
    ) -> Self {
        let (media_type, backlog) = (response.content_type().map(Into::into), response.backlog.clone());
        Self {
            grant,
            from,
            extent,
            media_type,
            backlog,
            relay: Relay::None,
            least_share: None,
            expansion: None,
            replaced: Arc::default(),
            body: body(response),
        }
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        self.body.try_next().await
    }

    /// For a copy, which the registry did not send to this caller itself.
    pub(super) fn if_covered(self) -> Result<Self, Error> {
        let is_covered = match self.extent.size() {
            Some(size) => self.grant.covers(size),
            // A manifest's grant always rests on proof.
            None => self.grant.query().is_manifest(),
        };
        let other =
            || Error::broken(format_args!("{} does not state the size that the registry does", self.from));
        if is_covered { Ok(self) } else { Err(other()) }
    }
}
