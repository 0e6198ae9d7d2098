//! A blob, or a range of one, that goes from its source to one client without touching the disk.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::{Buf, Bytes};
use nearpull_oci::{Accept, ByteRange};
use nearpull_store::Verifier;
use nearpull_upstream::{Error, Tuning};
use tokio::time::sleep;
use tracing::debug;

use super::{Failover, Fetcher, Part};
use crate::{access::Grant, budget::Budget, sources::Extent};

/// It takes as many requests and sources as it needs.
pub struct PassThrough {
    fetcher: Arc<Fetcher>,
    sources: Arc<Failover>,
    grant: Grant,
    tuning: Tuning,
    /// What is still to come. It ends at `u64::MAX` if the size is unknown.
    span: Range<u64>,
    /// The answer that is being read, and the offset in the blob of its next byte.
    part: Option<(Part, u64)>,
    /// Present from a failure until the next byte.
    budget: Option<Budget>,
    /// Present if the stream runs to the blob's end and all before it has been hashed.
    verifier: Option<Verifier>,
    /// Bytes that have come and have not gone out. While verifying, this is at least the latest one.
    held: Bytes,
}

impl PassThrough {
    pub fn new(
        fetcher: Arc<Fetcher>,
        sources: Arc<Failover>,
        grant: Grant,
        tuning: Tuning,
        span: Range<u64>,
    ) -> Self {
        Self {
            fetcher,
            sources,
            grant,
            tuning,
            span,
            part: None,
            budget: None,
            verifier: None,
            held: Bytes::new(),
        }
    }

    /// Begins with an answer that is open already, if that holds the first byte.
    pub fn starting_with(mut self, part: Part) -> Self {
        if let Extent::Span { start, end, .. } = part.opened.extent
            && (start..end.unwrap_or(u64::MAX)).contains(&self.span.start)
        {
            self.part = Some((part, start));
        }
        self
    }

    pub fn verified_by(self, verifier: Option<Verifier>) -> Self {
        Self { verifier, ..self }
    }

    /// Waits for the first bytes. A source that answers and then sends nothing thus makes an error status, on
    /// which the runtime falls back, and not one more empty response, of which it takes only a few.
    pub async fn primed(mut self) -> Result<Self, Error> {
        self.held = self.receive().await?.unwrap_or_default();
        Ok(self)
    }

    pub fn is_finished(&self) -> bool {
        self.span.is_empty() && self.held.is_empty()
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            // Where more is sure to come, no byte can be the last.
            let may_end_here = self.verifier.is_some() && (self.span.is_empty() || self.span.end == u64::MAX);
            let free = self.held.len().saturating_sub(usize::from(may_end_here));
            if free > 0 {
                return Ok(Some(self.held.split_to(free)));
            }
            let Some(bytes) = self.receive().await? else { return self.finish() };
            let earlier = std::mem::replace(&mut self.held, bytes);
            if !earlier.is_empty() {
                return Ok(Some(earlier));
            }
        }
    }

    fn finish(&mut self) -> Result<Option<Bytes>, Error> {
        if let Some(Err(mismatch)) = self.verifier.take().map(Verifier::finish) {
            let error = Error::broken(mismatch);
            self.sources.note_mismatch(&error);
            return Err(error);
        }
        Ok(Some(std::mem::take(&mut self.held)).filter(|last| !last.is_empty()))
    }

    async fn receive(&mut self) -> Result<Option<Bytes>, Error> {
        while !self.span.is_empty() {
            let (mut part, offset) = match self.part.take() {
                Some(part) => part,
                None => Box::pin(self.open()).await?,
            };
            let is_at_end = matches!(part.opened.extent, Extent::Span { end, .. } if end == Some(offset));
            let error = match part.next().await {
                Ok(Some(mut bytes)) => {
                    let end = offset + bytes.len() as u64;
                    self.part = Some((part, end));
                    if end <= self.span.start {
                        continue;
                    }
                    bytes.advance((self.span.start - offset) as usize);
                    bytes.truncate((self.span.end - self.span.start).try_into().unwrap_or(usize::MAX));
                    self.span.start += bytes.len() as u64;
                    self.budget = None;
                    self.verifier.iter_mut().for_each(|verifier| verifier.update(&bytes));
                    return Ok(Some(bytes));
                }
                Ok(None) if offset == self.span.start && self.span.end == u64::MAX => break,
                // A server may send less than it was asked for.
                Ok(None) if offset == self.span.start && is_at_end && self.budget.is_none() => continue,
                Ok(None) => Error::broken(format_args!("the {} ended its answer early", part.opened.from)),
                Err(error) => error,
            };
            debug!(digest = %self.grant.query().digest(), offset = self.span.start, %error, "resuming");
            let is_another_next = self.sources.note_failure(&part, &error);
            if let Some(budget) = self.budget.as_ref().filter(|_| !is_another_next) {
                sleep(budget.retry(&error).ok_or(error)?).await;
            }
            self.sources.counters().resumes.fetch_add(1, Relaxed);
        }
        self.span.end = self.span.start;
        Ok(None)
    }

    async fn open(&mut self) -> Result<(Part, u64), Error> {
        let budget = self.budget.get_or_insert_with(|| Budget::for_resume(&self.tuning)).clone();
        let (query, ranges, accept) =
            (self.grant.query(), [ByteRange::of(self.span.clone())], Accept::anything());
        let (sources, grant) = (&self.sources, &self.grant);
        let open = |options| sources.open(query, Some(grant), (&ranges, &accept), options);
        let part = self.fetcher.retrying(&query.name, &budget, open).await?;
        match part.opened.extent {
            Extent::Span { start, .. } => Ok((part, start)),
            Extent::Multipart(_) => Err(Error::broken("several ranges came where one was asked for")),
        }
    }
}
