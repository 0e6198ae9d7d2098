//! A request for a blob that is answered from its source with nothing kept: ranges, or a blob of unknown size.

use std::{ops::Range, sync::Arc};

use nearpull_oci::{Accept, ByteRange};
use nearpull_store::Verifier;
use nearpull_upstream::{Error, Tuning, Upstreams};

use super::{
    BlobBody,
    answer::{BlobAnswer, BlobContent, select},
};
use crate::{
    Outcome,
    access::Grant,
    budget::Budget,
    download::Permit,
    fetch::{Failover, Fetcher, Part, PassThrough},
    query::Query,
    sources::Extent,
};

#[derive(Clone)]
pub struct PassThroughs {
    fetcher: Arc<Fetcher>,
    upstreams: Arc<Upstreams>,
}

impl PassThroughs {
    pub fn new(fetcher: Arc<Fetcher>, upstreams: Arc<Upstreams>) -> Self {
        Self { fetcher, upstreams }
    }

    pub async fn open(
        &self,
        query: &Query,
        ranges: &[ByteRange],
        permit: Permit,
        budget: &Budget,
    ) -> Result<BlobAnswer, Error> {
        let (sources, accept) = (self.fetcher.sources(query, false).await?, Accept::anything());
        let open = |options| sources.open(query, None, (ranges, &accept), options);
        let part = self.fetcher.retrying(&query.name, budget, open).await?;
        self.answer(Arc::new(sources), part, ranges, permit).await
    }

    /// Makes the response from a source's first answer.
    pub async fn answer(
        &self,
        sources: Arc<Failover>,
        part: Part,
        ranges: &[ByteRange],
        permit: Permit,
    ) -> Result<BlobAnswer, Error> {
        let (grant, size, permit) = (part.opened.grant.clone(), part.opened.extent.size(), Arc::new(permit));
        let answer = |content| Ok(BlobAnswer { outcome: Outcome::Passed, size, content });
        if let Extent::Multipart(length) = part.opened.extent {
            let content_type = part.opened.media_type.clone().unwrap_or_default();
            return answer(BlobContent::Multipart {
                content_type,
                length,
                body: BlobBody::relayed(part, permit),
            });
        }
        let whole = 0..size.unwrap_or(u64::MAX);
        let stream = |span: Range<u64>| {
            let verifier = (span == whole).then(|| Verifier::new(grant.query().digest()));
            PassThrough::new(self.fetcher.clone(), sources.clone(), grant.clone(), self.tuning(&grant), span)
                .verified_by(verifier)
        };
        // With no size there is no telling what a range means, and the whole is always a right answer.
        let Some(spans) = size.and_then(|size| select(ranges, size)) else {
            return answer(BlobContent::Whole(BlobBody::streamed(
                stream(whole.clone()).starting_with(part),
                permit,
            )));
        };
        // Many registries answer several ranges with the whole blob. Each range is then asked for by itself.
        let is_whole_for_several =
            spans.len() > 1 && part.opened.extent == Extent::Span { start: 0, end: size, size };
        let (mut first, mut parts) = (Some(part).filter(|_| !is_whole_for_several), Vec::new());
        for span in spans {
            let stream = match first.take() {
                Some(part) => stream(span.clone()).starting_with(part).primed().await?,
                None => stream(span.clone()),
            };
            parts.push((span, BlobBody::streamed(stream, permit.clone())));
        }
        answer(BlobContent::Ranges(parts))
    }

    /// The rest of a response whose file has failed. In an outage a peer may be the only source.
    pub async fn resume(&self, grant: Grant, span: Range<u64>) -> Result<PassThrough, Error> {
        let (sources, tuning) = (self.fetcher.sources(grant.query(), true).await?, self.tuning(&grant));
        Ok(PassThrough::new(self.fetcher.clone(), Arc::new(sources), grant, tuning, span))
    }

    fn tuning(&self, grant: &Grant) -> Tuning {
        self.upstreams.settings().of(&grant.query().name.registry).tuning
    }
}
