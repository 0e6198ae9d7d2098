//! Whole images: warming, prefetch, retention, uploads to the bucket, listing and removal.
//!
//! All of these are ordinary callers of the request path in `cache`. None can read what its caller could not pull.

mod fetch;
mod images;
mod inventory;
mod prefetch;
mod retention;
mod uploads;
mod warm;

pub use fetch::{FetchError, Progress};
pub use images::Images;
pub use inventory::{Inventory, StoredImage};
pub use prefetch::Prefetcher;
pub use retention::Retention;
pub use uploads::{BucketUploads, UploadStats};
pub use warm::Warmed;
