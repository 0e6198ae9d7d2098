//! A layer's uncompressed archive, from peers that rebuild it from their snapshots.
//!
//! Nothing here checks it: whoever extracts it hashes it against the diffID. It is never stored, nor served as the blob.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use bytes::Bytes;
use nearpull_oci::{Accept, ByteRange};
use nearpull_upstream::{Error, Tuning};
use tracing::debug;

use super::{Failover, Part};
use crate::{
    access::{Access, Grant},
    budget::Budget,
    query::Query,
};

/// This node's place among those that want the archive. If no peer offers it, the others follow this node.
pub struct Unpacked {
    access: Arc<Access>,
    sources: Failover,
    query: Query,
    tuning: Tuning,
    part: Option<Part>,
    offset: u64,
}

impl Unpacked {
    pub(crate) async fn open(access: Arc<Access>, sources: Failover, query: Query, tuning: Tuning) -> Self {
        let mut unpacked = Self { access, sources, query, tuning, part: None, offset: 0 };
        unpacked.part = unpacked.ask(None).await.ok();
        unpacked
    }

    pub(crate) fn grant(&self) -> Option<&Grant> {
        self.part.as_ref().map(|part| &part.opened.grant)
    }

    /// If a peer is sending it: the size of the blob, and about how many times as large the archive is.
    pub fn form(&self) -> Option<(u64, f64)> {
        self.part.as_ref().and_then(|part| part.opened.extent.size().zip(part.opened.expansion))
    }

    /// A stream that breaks off goes on from another peer. With none left, the caller must start again with the blob.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            let Some(part) = &mut self.part else { return Ok(None) };
            let error = match part.next().await {
                Ok(bytes) => {
                    self.offset += bytes.as_ref().map_or(0, |bytes| bytes.len() as u64);
                    return Ok(bytes);
                }
                Err(error) => error,
            };
            debug!(digest = %self.query.digest(), offset = self.offset, %error, "resuming an archive");
            self.sources.note_failure(part, &error);
            if part.is_outpaced() {
                return Err(error);
            }
            let grant = part.opened.grant.clone();
            self.sources.counters().resumes.fetch_add(1, Relaxed);
            self.part = Some(self.ask(Some(&grant)).await?);
        }
    }

    /// The layer has come whole, in either form, and this node is about to offer it.
    pub async fn finish(&mut self) {
        if let Some((grant, (size, _))) = self.grant().cloned().zip(self.form()) {
            self.access.confirm(&grant, size).await;
        }
        self.sources.note_complete_at_peers();
    }

    async fn ask(&mut self, grant: Option<&Grant>) -> Result<Part, Error> {
        let (budget, ranges) = (Budget::for_blob(&self.tuning, true), [ByteRange::From(self.offset)]);
        let (wanted, options) = ((&ranges[..], &Accept::anything()), budget.first_options());
        budget.within("the peers", self.sources.open(&self.query, grant, wanted, options)).await
    }
}
