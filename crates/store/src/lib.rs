//! The disk: staging, commit, eviction and pins.
//!
//! The files are the truth. There is no index to load or to go stale, so the store answers before it has been
//! scanned, survives a kill at any instant and is safe for two processes at once.
//!
//! - A blob enters only through [`Staging::commit`], which takes proof that its digest matched.
//! - A stored blob's bytes leave only after their chunk has matched its checksum.
//! - No caller waits on the disk without a deadline, and no disk failure is worse than a miss.
//! - Everything stored counts against one cap and leaves in order of last use, unless it is pinned. The files
//!   of kept images leave last.

mod blob;
mod checksums;
mod directory;
mod key;
pub mod loopback;
mod memory;
mod off_thread;
mod pins;
mod pool;
mod record_files;
mod scan;
mod small_files;
mod space;
mod store;
mod verifier;

pub use blob::Blob;
pub use directory::{FORMAT, TOP_LEVEL_NAMES, prepare_run_dir};
pub use key::Key;
pub use memory::{exceeds_dirty_allowance, exceeds_memory};
pub use pins::{Pin, PinError};
pub use space::{Amount, Room, Usage};
pub use store::staging::Staging;
pub use store::{Confirmation, KnownName, Settings, Store};
pub use verifier::{Mismatch, Verified, Verifier};
