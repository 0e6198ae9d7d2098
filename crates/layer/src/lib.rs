//! Turns a layer's stream into a directory for overlayfs, exactly as containerd or containers/storage would, and back.
//!
//! A layer passes through four types. An [`Extractor`] grants an [`ExtractorPermit`] of threads and memory, which starts
//! an [`Extraction`], which is a child process. That yields [`Extracted`] files, which become [`Finished`] once
//! the layers below them are known.
//!
//! - A layer is `Extracted` only if the bytes that its files were made from have the expected diffID.
//! - Wherever the result could differ from the runtime's, the layer is [`Declined`].
//! - Archives are parsed only in the child, which can reach nothing outside the layer's directory.
//! - Memory does not depend on a layer's size or on its number of files.

// The parent's side.
mod extraction;
mod extractor;
mod process;
mod rebuildable;
mod staging;

// What both sides share.
mod declined;
mod protocol;
mod recipe;

// The child's side.
mod archive;
mod child;
mod counters;
mod decompress;
mod directory;
mod limits;
mod notes;
mod pipeline;
mod rebuild;

pub use child::{run_child, unpack_unconfined};
pub use declined::{Declined, Reason};
pub use extraction::{Extracted, Extraction, Finished, Job, Report};
pub use extractor::{Extractor, ExtractorPermit, Extras, MAX_THREADS, Settings};
pub use protocol::{Compression, Format, Progress, RootAttributes, Rules, Stages, StorageFacts};
pub use rebuildable::Rebuildable;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
