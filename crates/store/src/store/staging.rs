use std::{io, io::IoSlice, num::NonZeroU64, ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::fs::Advice;
use tempfile::TempPath;

use crate::{
    Blob, Key, Room, Verified, Verifier, checksums::Summer, directory::STAGING, off_thread::DropOffThread,
    space::Reservation, store::Shared,
};

const WRITE_BACK_TIMEOUT: Duration = Duration::from_secs(30);

/// A blob on its way in: a locked, sparse file of its full size. Dropping it deletes the file; readers finish.
///
/// It takes room, and so evicts, only as its bytes are written. A size is no more than a claim until then.
pub struct Staging {
    shared: Arc<Shared>,
    key: Key,
    blob: Arc<Blob>,
    path: DropOffThread<TempPath>,
    room: Arc<Reservation>,
    summer: Arc<Mutex<Summer>>,
}

impl Staging {
    /// Blocks.
    pub(crate) fn create(shared: Arc<Shared>, key: Key, size: u64, room: Room) -> io::Result<Self> {
        let room = Arc::new(match room {
            Room::Cache => shared.space.admit(size)?,
            Room::Runtime => shared.space.lend(size)?,
        });
        let (file, path) = shared.directory.create_locked(STAGING)?.into_parts();
        file.set_len(size)?;
        let blob = Blob::new(file, size, shared.reads.clone(), None);
        Ok(Self { shared, key, blob, path: DropOffThread::new(path), room, summer: Arc::default() })
    }

    pub fn blob(&self) -> &Arc<Blob> {
        &self.blob
    }

    /// Writes `chunks` one after another from `offset`.
    pub fn write(&self, mut offset: u64, chunks: Vec<Bytes>) -> impl Future<Output = io::Result<()>> + use<> {
        let (blob, room, pool) = (self.blob.clone(), self.room.clone(), self.shared.writes.clone());
        let write = move || {
            room.fill(chunks.iter().map(|chunk| chunk.len() as u64).sum())?;
            let mut slices: Vec<IoSlice<'_>> = chunks.iter().map(|chunk| IoSlice::new(chunk)).collect();
            let mut slices = &mut slices[..];
            while !slices.is_empty() {
                let written = rustix::io::retry_on_intr(|| rustix::io::pwritev(&*blob.file, slices, offset))?;
                offset += written as u64;
                IoSlice::advance_slices(&mut slices, written);
            }
            Ok(())
        };
        async move { pool.run(write).await }
    }

    /// Carries `verifier` on through the file, up to `end`. What is hashed is thus what readers will get.
    pub fn hash(
        &self,
        mut verifier: Verifier,
        end: u64,
    ) -> impl Future<Output = io::Result<Verifier>> + use<> {
        let (blob, pool, summer) = (self.blob.clone(), self.shared.hashes.clone(), self.summer.clone());
        async move {
            pool.run(move || verifier.read_to(&blob.file, end, &mut summer.lock()).map(|()| verifier)).await
        }
    }

    /// Waits until the disk has all that was written, and then takes `unneeded` out of the page cache.
    pub async fn write_back(&self, unneeded: Range<u64>) -> io::Result<()> {
        let blob = self.blob.clone();
        let write_back = move || {
            blob.file.sync_data()?;
            if let Some(length) = NonZeroU64::new(unneeded.end - unneeded.start) {
                let _ = rustix::fs::fadvise(&*blob.file, unneeded.start, Some(length), Advice::DontNeed);
            }
            Ok(())
        };
        tokio::time::timeout(WRITE_BACK_TIMEOUT, tokio::task::spawn_blocking(write_back)).await??
    }

    /// Makes this a stored blob. It is synced later: see [`super::sealer`].
    pub async fn commit(self, proof: Verified) -> io::Result<()> {
        if proof.0 != self.key.digest {
            return Err(io::Error::other("the proof is for another blob"));
        }
        let pool = self.shared.writes.clone();
        let place = move || {
            let sums = std::mem::take(&mut *self.summer.lock()).finish();
            self.shared.keep_checksums(&self.key, self.blob.size(), &Arc::new(sums));
            self.shared.sealer.seal_later(self.key.clone());
            self.room.place(self.path.into_inner(), &self.key)
        };
        pool.run(place).await
    }
}
