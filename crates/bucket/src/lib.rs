//! Images in an object store, which outlives every node. `layout` names the objects.
//!
//! - Nothing read from a bucket is trusted. Callers verify content, and judge records.
//! - A manifest is confirmed only once all that it names is stored, and a tag only once its manifest is confirmed.
//! - There is no lock. An [`Upload`] and a prune each write a notice and then look for the other's, so at least one
//!   of them sees the other: the prune then spares the image, or the upload confirms nothing and is tried again.
//! - No error holds a credential or a signed URL.

mod bucket;
mod connect;
mod error;
mod http_proxy;
mod images;
mod layout;
mod prune;
mod records;
mod settings;
mod upload;
mod verifiers;

pub use bucket::{Bucket, Health, Reading};
pub use error::{Error, Problem};
pub use layout::Content;
pub use prune::{Pruned, Retention};
pub use settings::{BucketUrl, Endpoint, Settings};
pub use upload::Upload;
