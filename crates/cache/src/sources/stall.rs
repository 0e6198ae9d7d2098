//! A registry's response that falls silent. It may be dead or only slow, and a direct client would wait for it. So it is
//! kept, and raced against a new request for the rest.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::{Buf, Bytes};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use nearpull_oci::{ByteRange, Digest, Repository};
use nearpull_upstream::{Attempt, Endpoint, Error, Identity, Request, Response};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::Extent;

/// What it takes to ask for the rest of a blob.
pub struct Reopen {
    pub server: Arc<Endpoint>,
    pub repository: Repository,
    pub identity: Identity,
    pub digest: Digest,
    pub extent: Extent,
    /// Counts the races that a new request has won.
    pub replaced: Arc<AtomicU64>,
}

impl Reopen {
    /// The body of `response`, which starts at `offset`.
    pub fn body(self, response: Response, offset: u64) -> BoxStream<'static, Result<Bytes, Error>> {
        let next = |(reopen, mut response, offset): (Self, Response, u64)| async move {
            let raced = tokio::select! {
                biased;
                chunk = response.chunk() => Ok(chunk?),
                rival = reopen.after_silence(offset) => Err(rival),
            };
            let (response, chunk) =
                raced.map_or_else(|rival| (rival.0, Some(rival.1)), |chunk| (response, chunk));
            Ok(chunk
                .map(|chunk| (chunk.len() as u64, chunk))
                .map(|(length, chunk)| (chunk, (reopen, response, offset + length))))
        };
        stream::try_unfold((self, response, offset), next).boxed()
    }

    /// Each new request is given twice as long as the one before it.
    async fn after_silence(&self, offset: u64) -> (Response, Bytes) {
        let mut patience = self.server.tuning().stall_timeout;
        let mut next = Instant::now() + patience;
        loop {
            sleep_until(next).await;
            next += patience;
            patience = Duration::from_secs(3600).min(patience * 2);
            if let Ok(Some(rival)) = timeout_at(next, Box::pin(self.open(offset))).await {
                self.replaced.fetch_add(1, Relaxed);
                return rival;
            }
        }
    }

    /// A response that has reached `offset`, and its bytes from there.
    async fn open(&self, offset: u64) -> Option<(Response, Bytes)> {
        let Extent::Span { end, size, .. } = self.extent else { return None };
        let ranges = [ByteRange::of(offset..end.filter(|end| Some(*end) != size).unwrap_or(u64::MAX))];
        let request =
            Request { attempt: Attempt::Optional, ..Request::blob(&self.repository, &self.digest, &ranges) };
        let mut response = self.server.send(&request, &self.identity).await.ok()?;
        let stated = response.content_range().map(|range| range.size).or(response.length());
        let extent = Extent::of(&response, stated, &ranges).ok().filter(|it| it.size() == size)?;
        let Extent::Span { start: mut at, .. } = extent else { return None };
        loop {
            let mut chunk = response.chunk().await.ok()??;
            if at + chunk.len() as u64 > offset {
                chunk.advance((offset - at) as usize);
                return Some((response, chunk));
            }
            at += chunk.len() as u64;
        }
    }
}
