//! A client's request, from its arrival to its body: authorize it, find the object, and start a download if need be.

mod blobs;
mod body;
mod digests;
mod manifest_locks;
mod manifests;
mod read_ahead;
mod tags;

pub use blobs::{Blobs, LONGEST_QUEUE};
pub use body::{
    BlobBody, Piece,
    answer::{BlobAnswer, BlobContent},
};
pub use digests::{Digests, ManifestAnswer};
pub use manifests::Manifests;
pub use read_ahead::ReadAhead;
pub use tags::Tags;
