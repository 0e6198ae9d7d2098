//! What a request for a blob is answered with.

use std::ops::Range;

use nearpull_oci::ByteRange;

use super::BlobBody;
use crate::Outcome;

pub struct BlobAnswer {
    pub outcome: Outcome,
    /// Absent only where the registry does not tell it.
    pub size: Option<u64>,
    pub content: BlobContent,
}

pub enum BlobContent {
    Whole(BlobBody),
    /// Those of the ranges asked for that lie in the blob. With none, the answer is a 416.
    Ranges(Vec<(Range<u64>, BlobBody)>),
    /// The source's own answer to several ranges.
    Multipart {
        content_type: String,
        length: Option<u64>,
        body: BlobBody,
    },
}

/// The one place where ranges meet a size, so that the answer is the same cold, mid-download and warm. `None` is the
/// whole blob, which is also the answer to ranges that overlap to more than that.
pub fn select(ranges: &[ByteRange], size: u64) -> Option<Vec<Range<u64>>> {
    let spans: Vec<_> = ranges.iter().filter_map(|range| range.within(size)).collect();
    let total = spans.iter().fold(0, |total: u64, span| total.saturating_add(span.end - span.start));
    (!ranges.is_empty() && total <= size).then_some(spans)
}
