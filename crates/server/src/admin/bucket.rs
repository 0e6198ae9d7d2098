//! The bucket's part of `status` and of `ls --cluster`.

use std::time::Duration;

use nearpull_admin::{
    BucketProblem, BucketStatus,
    inspect::{BucketListing, BucketRequest},
};
use nearpull_bucket::Error;
use nearpull_images::BucketUploads;
use tokio::time::timeout;

pub fn status(uploads: &BucketUploads) -> BucketStatus {
    let problem = |error: Error| BucketProblem { cause: error.to_string(), fix: error.problem.fix().into() };
    let (health, stats) = (uploads.bucket().health(), uploads.stats());
    BucketStatus {
        url: uploads.bucket().url().to_string(),
        read_problem: health.reading.map(problem),
        write_problem: health.writing.map(problem),
        waiting: stats.waiting,
        images: stats.images,
        skipped: stats.skipped,
        uploaded: health.uploaded_bytes,
        damaged: health.damaged,
    }
}

pub async fn list(uploads: &BucketUploads, request: BucketRequest) -> BucketListing {
    let (bucket, limit) = (uploads.bucket(), Duration::from_millis(request.timeout_ms));
    let (images, problem) = match timeout(limit, bucket.images(request.name.as_ref())).await {
        Ok(Ok(images)) => (Vec::from_iter(images), None),
        Ok(Err(error)) => (Vec::new(), Some(error.to_string())),
        Err(_) => {
            (Vec::new(), Some("it was not listed in time; name an image, or allow a longer --timeout".into()))
        }
    };
    BucketListing { url: bucket.url().to_string(), images, problem }
}
