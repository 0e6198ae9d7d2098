//! Opening stored blobs, each with the checksums against which it is read.

use std::{
    fs::{File, Metadata},
    io,
    os::unix::fs::MetadataExt,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use tracing::warn;

use super::{Shared, Store, sealer};
use crate::{
    Blob, Key, Verifier,
    blob::Integrity,
    checksums::{Checksums, Summer},
};

/// A blob up to this size is hashed whenever it is opened, which takes about a millisecond. Larger ones have a file
/// of checksums.
const HASHED_AT_ONCE: u64 = 1 << 20;

/// Changes when anyone writes to a file or replaces it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self { inode: file.ino(), size: file.len(), modified: (file.mtime(), file.mtime_nsec()) }
    }
}

impl Shared {
    pub(super) fn keep_checksums(&self, blob: &Key, size: u64, sums: &Arc<Checksums>) {
        if size > HASHED_AT_ONCE {
            self.write_small(blob.checksums(), sums.clone(), sums.encode());
        }
    }

    /// Deletes a blob unless it has been replaced since `stamp`. Blocks.
    fn discard_damaged(&self, key: &Key, stamp: Stamp) {
        if self.wrong.lock().put(key.clone(), stamp) != Some(stamp) {
            warn!(registry = %key.registry, digest = %key.digest, "a stored blob is damaged; it will be fetched again");
            self.damaged.fetch_add(1, Relaxed);
        }
        let _closed_after_the_lock = self.memory.open.lock().pop(key);
        if self.space.stat(key).is_ok_and(|file| Stamp::of(&file) == stamp) {
            self.space.remove(key);
        }
    }

    /// Blocks.
    fn open_file(&self, key: &Key, size: Option<u64>) -> io::Result<Option<(File, Stamp)>> {
        let file = self.directory.open(key)?;
        let metadata = file.metadata()?;
        let stamp = Stamp::of(&metadata);
        if size.is_some_and(|size| size != stamp.size)
            || sealer::may_be_torn(&metadata)
            || self.wrong.lock().peek(key) == Some(&stamp)
        {
            self.discard_damaged(key, stamp);
            return Ok(None);
        }
        Ok(Some((file, stamp)))
    }

    /// The checksums of a file that matches its digest. Blocks.
    fn hash(&self, key: &Key, file: &File, stamp: Stamp) -> Option<Arc<Checksums>> {
        let (mut verifier, mut summer) = (Verifier::new(&key.digest), Summer::default());
        if verifier.read_to(file, stamp.size, &mut summer).is_err() || verifier.finish().is_err() {
            self.discard_damaged(key, stamp);
            return None;
        }
        Some(Arc::new(summer.finish())).inspect(|sums| self.keep_checksums(key, stamp.size, sums))
    }
}

impl Store {
    /// Opens a blob, unless it is not of the `size` expected. One that has no checksums is hashed first, which takes as
    /// long as reading it, so the caller sets the deadline.
    pub async fn blob(&self, key: &Key, size: Option<u64>) -> Option<Arc<Blob>> {
        let open = self.0.memory.open.lock().get(key).cloned();
        // The inode of an open file is in memory, so looking at it cannot wait for the disk.
        let is_intact = |(blob, stamp): &(Arc<Blob>, Stamp)| {
            size.is_none_or(|size| size == blob.size())
                && blob.file.metadata().is_ok_and(|file| file.nlink() > 0 && Stamp::of(&file) == *stamp)
        };
        let blob = match open.filter(is_intact) {
            Some((blob, _)) => blob,
            None => Box::pin(self.open_blob(key, size)).await?,
        };
        self.0.space.touch(key);
        if blob.size() > HASHED_AT_ONCE {
            self.0.space.touch(&key.checksums());
        }
        Some(blob)
    }

    async fn open_blob(&self, key: &Key, size: Option<u64>) -> Option<Arc<Blob>> {
        let (shared, own) = (self.0.clone(), key.clone());
        let (file, stamp) = self.0.reads.run(move || shared.open_file(&own, size)).await.ok()??;
        let (file, sums) = self.checksums(key, file, stamp).await?;

        let (shared, own) = (Arc::downgrade(&self.0), key.clone());
        let on_damage =
            move || shared.upgrade().iter().for_each(|shared| shared.discard_damaged(&own, stamp));
        let integrity = Integrity::new(sums, stamp.size, on_damage);
        let blob = Blob::new(file, stamp.size, self.0.reads.clone(), Some(integrity));
        let _closed_after_the_lock = self.0.memory.open.lock().push(key.clone(), (blob.clone(), stamp));
        Some(blob)
    }

    async fn checksums(&self, key: &Key, file: File, stamp: Stamp) -> Option<(File, Arc<Checksums>)> {
        let (shared, own) = (self.0.clone(), key.clone());
        let hash = move |file: File| shared.hash(&own, &file, stamp).map(|sums| (file, sums));
        if stamp.size <= HASHED_AT_ONCE {
            return self.0.reads.run(move || Ok(hash(file))).await.ok()?;
        }
        let sums_key = key.checksums();
        let stored = || async {
            let sums = self.read_small(&sums_key, |_, file| Checksums::decode(&file)).await;
            sums.filter(|sums| sums.are_for(stamp.size))
        };
        if let Some(sums) = stored().await {
            return Some((file, sums));
        }
        let permit = self.0.long_hashes.clone().acquire_owned().await.ok()?;
        if let Some(sums) = stored().await {
            return Some((file, sums));
        }
        // It goes on if the caller leaves, so that a later request finds the result.
        tokio::task::spawn_blocking(move || (hash(file), permit).0).await.ok()?
    }
}
