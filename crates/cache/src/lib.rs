//! The request path: who may read, when a tag is fresh, what is downloaded, from where and how fast.
//!
//! Each module owns its state and imports only from those after it:
//!
//! ```text
//! cache ─▶ sharing ─▶ lookup ─▶ download ─▶ fetch ─▶ sources ─▶ access
//! ```
//!
//! - Content is handed out only against a grant for that caller, repository and object, which only
//!   `access` makes.
//! - Only an answer that is provably the object asked for is recorded, and only for the
//!   identity that got it.
//! - What peers and the bucket say that a registry said is weighed only after the registry has failed to say yes, and
//!   is stored apart from the node's own records.
//! - A request has one deadline and one allowance of retries. A transfer gets a new one whenever it makes progress.
//! - No response that holds a whole blob completes before the digest matches, unless the blob was stored already.

mod access;
mod bandwidth;
mod budget;
mod cache;
mod download;
mod fetch;
mod lookup;
mod outcome;
mod query;
mod sharing;
mod sources;
mod stats;
mod transfers;

pub use access::{Keep, RecordSource, Records, Removal};
pub use bandwidth::{Bandwidth, Precedence, Rate};
pub use cache::{Cache, PriorityBoost, Settings};
pub use download::{DownloadStatus, Purpose};
pub use fetch::{FAST_ENOUGH, Unpacked};
pub use lookup::{BlobAnswer, BlobBody, BlobContent, LONGEST_QUEUE, ManifestAnswer, Piece};
pub use nearpull_upstream::Error;
pub use outcome::{Outcome, SourceKind};
pub use query::{Caller, Need, Origin, Prefetch, Query, Rights, Unasked};
pub use sharing::{RemovalOrder, Shared, Sharing};
pub use sources::{SharedBucket, UploadState};
pub use stats::{Counters, Stats};
pub use transfers::{Activity, Connections, TransferReport, Transfers};
