//! A client's request, from its arrival to its body: authorize it, find the object, and start a download if need be.

mod blobs;
mod body;
mod manifest_locks;
mod manifests;
mod pass_through;
mod read_ahead;
mod tags;

pub use blobs::{BlobAnswer, BlobContent, Blobs, demand_of};
pub use body::{BlobBody, Piece};
pub use manifests::{ManifestAnswer, Manifests};
pub use read_ahead::ReadAhead;
