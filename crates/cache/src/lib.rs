//! The request path: who may read, when a tag is fresh, what is downloaded, from where and how fast.
//!
//! Each module owns its state and imports only from those after it:
//!
//! ```text
//! cache ─▶ prefetch, keeper, uploads ─▶ warm, sharing, images ─▶ lookup ─▶ download ─▶ fetch ─▶ sources ─▶ access
//! ```
//!
//! - Content is handed out only against a grant for that caller, repository and object, which only
//!   `Access::authorize` makes.
//! - Only an answer that is provably the object asked for is recorded as the registry's word, and only for the
//!   identity that got it.
//! - What peers and the bucket say that a registry said is weighed only after the registry has failed to say yes, and
//!   is stored apart from its own word.
//! - A request has one deadline and one allowance of retries. A transfer gets a new one whenever it makes progress.
//! - No response that holds a whole blob completes before the digest matches, unless the blob was stored already.

mod access;
mod budget;
mod cache;
mod download;
mod fetch;
mod images;
mod keeper;
mod lookup;
mod outcome;
mod prefetch;
mod query;
mod sharing;
mod sources;
mod stats;
mod transfers;
mod uploads;
mod warm;

pub use access::{Keep, Removal};
pub use cache::{Cache, Settings};
pub use download::DownloadStatus;
pub use images::{Images, StoredImage};
pub use keeper::Keeper;
pub use lookup::{BlobAnswer, BlobBody, BlobContent, ManifestAnswer, Piece};
pub use nearpull_upstream::Error;
pub use outcome::{Outcome, SourceKind};
pub use prefetch::{Expedited, Prefetcher};
pub use query::{Caller, Origin, Prefetch};
pub use sharing::{RemovalOrder, Shared, Sharing};
pub use stats::{Counters, Stats};
pub use transfers::{Activity, TransferReport, Transfers};
pub use uploads::{UploadTally, Uploads};
pub use warm::{WarmError, WarmProgress, Warmed};
