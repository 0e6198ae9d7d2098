//! A client's request, from its arrival to its body: authorize it, find the object, and start a download if need be.

mod blobs;
mod body;
mod digests;
mod manifest_locks;
mod manifests;
mod pass_through;
mod read_ahead;
mod tags;

pub use blobs::{BlobAnswer, BlobContent, Blobs, LONGEST_QUEUE};
pub use body::{BlobBody, Piece};
pub use digests::{Digests, ManifestAnswer};
pub use manifests::Manifests;
pub use read_ahead::ReadAhead;
pub use tags::Tags;
