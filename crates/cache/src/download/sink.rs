//! Where a download's bytes go, and how far ahead they may be written.

use std::{
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use nearpull_store::{Staging, Verifier};
use tokio::sync::watch;

use super::window::{Memory, Window};
use crate::fetch::Allowance;

/// A file, a window, or a file that has been given up and a window for the rest.
pub struct Sink<'a> {
    pub file: Option<Staging>,
    window: &'a OnceLock<Arc<Window>>,
    pub allowance: watch::Sender<Allowance>,
    /// The end of the write that has gone furthest.
    furthest: AtomicU64,
}

impl<'a> Sink<'a> {
    pub fn new(file: Option<Staging>, window: &'a OnceLock<Arc<Window>>) -> Self {
        Self { file, window, allowance: watch::Sender::new(Allowance::ALL), furthest: AtomicU64::new(0) }
    }

    pub fn furthest(&self) -> u64 {
        self.furthest.load(Relaxed)
    }

    /// All from `first` on passes through a window. No write may have gone beyond that, nor cross it later.
    pub fn open_window(&self, first: u64, memory: Memory) {
        self.window.get_or_init(|| Window::new(first, memory, self.allowance.clone()));
    }

    /// The file, if all of the blob has gone there.
    pub fn into_file(self) -> Option<Staging> {
        self.file.filter(|_| self.window.get().is_none())
    }

    pub async fn write(&self, offset: u64, chunks: Vec<Bytes>) -> io::Result<()> {
        self.furthest.fetch_max(offset + chunks.iter().map(|it| it.len() as u64).sum::<u64>(), Relaxed);
        let Some(window) = self.window_at(offset) else { return self.staging()?.write(offset, chunks).await };
        // A copy, since each chunk keeps a whole buffer of its connection.
        window.write(offset, chunks.concat().into());
        Ok(())
    }

    /// Carries `verifier` on toward `end`. In a window it may go a little further.
    pub async fn hash(&self, mut verifier: Verifier, end: u64) -> io::Result<Verifier> {
        let Some(window) = self.window_at(verifier.position()).cloned() else {
            let end = self.window.get().map_or(end, |window| end.min(window.first));
            return self.staging()?.hash(verifier, end).await;
        };
        let hash = move || {
            window.hash(&mut verifier, end);
            verifier
        };
        Ok(tokio::task::spawn_blocking(hash).await?)
    }

    fn window_at(&self, offset: u64) -> Option<&Arc<Window>> {
        self.window.get().filter(|window| offset >= window.first)
    }

    fn staging(&self) -> io::Result<&Staging> {
        self.file.as_ref().ok_or_else(|| io::Error::other("the download has no file"))
    }
}
