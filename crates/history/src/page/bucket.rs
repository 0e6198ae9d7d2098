//! The metrics of the bucket. They exist only if there is one.

use super::{Page, Process, labels};

pub(super) fn add(page: &mut Page, process: &Process) {
    let Some(uploads) = process.images.uploads() else { return };
    let (health, stats) = (uploads.bucket().health(), uploads.stats());
    let by_operation = |read, write| {
        [("read", read), ("write", write)]
            .map(|(operation, value)| (labels([("operation", operation)]), value))
    };
    let up = by_operation(u64::from(health.reading.is_none()), u64::from(health.writing.is_none()));
    page.gauges("bucket_up", "Whether the latest read from the bucket, and the latest upload, worked", up);
    let errors = by_operation(health.failed_reads, health.failed_uploads);
    page.counters("bucket_errors", "Reads from the bucket, and tries at an upload, that failed", errors);
    page.counter("bucket_damaged_objects", "Objects in the bucket that were found damaged", health.damaged);
    page.counter("bucket_uploaded_bytes", "Bytes sent to the bucket", health.uploaded_bytes);
    let images = [("uploaded", stats.images), ("skipped", stats.skipped)];
    let images = images.map(|(outcome, count)| (labels([("outcome", outcome)]), count));
    page.counters("bucket_images", "Images that this node put in the bucket, or could not", images);
    page.gauge("bucket_uploads_waiting", "Repositories with an upload waiting or under way", stats.waiting);
}
