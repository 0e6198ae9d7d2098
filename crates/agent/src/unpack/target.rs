//! One image's way into a runtime's store.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use futures_util::future::BoxFuture;
use nearpull_admin::{DeclineReason, Declined};
use nearpull_layer::Rules;

use super::{image::Layer, staged::StagedLayer};

/// If the agent is killed, what it has staged stays until the next one starts, and the runtime must fit beside it. That
/// takes this many times the compressed size, but no more than a disk can write in the meantime.
const RUNTIME_NEEDS_TIMES: u64 = 4;
const RUNTIME_NEEDS_AT_MOST: u64 = 16 << 30;

pub trait Target: Sync {
    fn rules(&self, index: usize) -> Rules;

    /// Whether the runtime has the layer. If so, it stays until the pull refers to it.
    fn keep(&self, index: usize) -> BoxFuture<'_, Result<bool, Declined>>;

    /// The same for another [`Site`], in which a prefetch has extracted a layer.
    fn keep_site<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<bool, Declined>>;

    /// Puts the layer on top of the one below it. Returns false if the runtime has got it by itself meanwhile.
    fn commit(&self, index: usize, layer: StagedLayer) -> BoxFuture<'_, Result<bool, Declined>>;

    /// The runtime's own file of the blob, if it has one.
    fn stored_blob<'a>(&'a self, _layer: &'a Layer) -> BoxFuture<'a, Option<File>> {
        Box::pin(async { None })
    }

    /// A file from which the runtime can be given a blob that the cache does not keep.
    fn file_for_copy(&self) -> BoxFuture<'_, Option<File>> {
        Box::pin(async { None })
    }
}

/// Where an image's layers are extracted.
pub struct Site {
    pub directory: PathBuf,
    pub key: String,
    /// The free space to leave, in bytes.
    pub min_free: u64,
    pub blobs: Blobs,
}

/// What the runtime does with a layer's blob.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Blobs {
    Discards,
    /// It keeps it, as the same file that the cache has.
    Shares,
    Copies,
}

/// As the kubelet counts it.
pub async fn free_space(directory: &Path) -> Option<u64> {
    let directory = directory.to_owned();
    let disk = tokio::task::spawn_blocking(move || rustix::fs::statvfs(directory)).await.ok()?.ok()?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// The free space that unpacking `size` compressed bytes must leave, unless it plainly cannot.
pub async fn room_to_leave(directory: &Path, min_free: u64, size: u64) -> Result<u64, Declined> {
    let min_free = min_free.max(size.saturating_mul(RUNTIME_NEEDS_TIMES).min(RUNTIME_NEEDS_AT_MOST));
    match free_space(directory).await {
        Some(free) if free < min_free.saturating_add(size) => Err(DeclineReason::Disk
            .because("the snapshots' disk is too full for the runtime to take over halfway")),
        _ => Ok(min_free),
    }
}
