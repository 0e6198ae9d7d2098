//! Where a download's bytes go, and how far ahead they may be written.

use std::{io, sync::Arc};

use bytes::Bytes;
use nearpull_store::{Blob, Staging, Verifier, exceeds_memory};
use tokio::sync::watch;

use super::window::Window;

/// A file that is too large for the page cache is written at most this far ahead of the disk, in steps of the second.
const AHEAD_OF_DISK: u64 = 128 << 20;
const WRITE_BACK_STEP: u64 = 32 << 20;
/// This much of it stays in memory behind that, for its readers.
const STAYS_IN_MEMORY: u64 = 128 << 20;

pub enum Sink {
    /// With how far it may be written.
    File(Staging, watch::Sender<u64>),
    Window(Arc<Window>),
}

/// What readers read.
#[derive(Clone)]
pub enum Content {
    File(Arc<Blob>),
    Window(Arc<Window>),
}

impl Sink {
    pub fn file(staging: Staging) -> Self {
        let limit = if exceeds_memory(staging.blob().size()) { AHEAD_OF_DISK } else { u64::MAX };
        Self::File(staging, watch::Sender::new(limit))
    }

    pub fn content(&self) -> Content {
        match self {
            Self::File(staging, _) => Content::File(staging.blob().clone()),
            Self::Window(window) => Content::Window(window.clone()),
        }
    }

    /// How far it may be written for now.
    pub fn limit(&self) -> watch::Receiver<u64> {
        match self {
            Self::File(_, limit) => limit.subscribe(),
            Self::Window(window) => window.limit.subscribe(),
        }
    }

    pub async fn write(&self, offset: u64, chunks: Vec<Bytes>) -> io::Result<()> {
        match self {
            Self::File(staging, _) => return staging.write(offset, chunks).await,
            // A copy, since each chunk keeps a whole buffer of its connection.
            Self::Window(window) => window.write(offset, chunks.concat().into()),
        }
        Ok(())
    }

    /// Carries `verifier` on to `end`, or a little further.
    pub async fn hash(&self, mut verifier: Verifier, end: u64) -> io::Result<Verifier> {
        match self {
            Self::File(staging, _) => staging.hash(verifier, end).await,
            Self::Window(window) => {
                let window = window.clone();
                let hash = move || {
                    window.hash(&mut verifier, end);
                    verifier
                };
                Ok(tokio::task::spawn_blocking(hash).await?)
            }
        }
    }

    /// Keeps a file that is too large for the page cache from filling it, and so from stalling the node's other writes.
    /// It returns only if the disk fails.
    pub async fn write_back(&self, mut hashed: watch::Receiver<u64>) -> io::Error {
        let (mut written, mut unneeded) = (0, 0..0);
        if let Self::File(staging, limit) = self {
            while *limit.borrow() < staging.blob().size() {
                written = hashed
                    .wait_for(|end| *end >= written + WRITE_BACK_STEP)
                    .await
                    .map_or(written, |end| *end);
                unneeded = unneeded.end..written.saturating_sub(STAYS_IN_MEMORY);
                if let Err(error) = staging.write_back(unneeded.clone()).await {
                    return error;
                }
                limit.send_replace(written + AHEAD_OF_DISK);
            }
        }
        std::future::pending().await
    }
}
