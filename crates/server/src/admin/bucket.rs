//! The bucket's part of `status`.

use nearpull_admin::{BucketProblem, BucketStatus};
use nearpull_bucket::Error;
use nearpull_cache::Uploads;

pub fn status(uploads: &Uploads) -> BucketStatus {
    let problem = |error: Error| BucketProblem { cause: error.to_string(), fix: error.problem.fix().into() };
    let (health, tally) = (uploads.bucket().health(), uploads.tally());
    BucketStatus {
        url: uploads.bucket().url().to_string(),
        read_problem: health.reading.map(problem),
        write_problem: health.writing.map(problem),
        waiting: tally.waiting,
        images: tally.images,
        skipped: tally.skipped,
        uploaded: health.uploaded_bytes,
        damaged: health.damaged,
    }
}
