pub(crate) mod checker;
mod inventory;
pub(crate) mod janitor;
mod records;
pub(crate) mod staging;

use std::{
    any::Any,
    io,
    num::NonZeroUsize,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering},
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::SystemTime,
};

use bytes::Bytes;
use lru::LruCache;
use nearpull_oci::{MAX_MANIFEST_SIZE, Manifest, Registry, Repositories};
use parking_lot::Mutex;
pub use records::{Confirmation, KnownName};

use crate::{
    Amount, Blob, Key, Staging, Usage,
    directory::Directory,
    key::Kind,
    pool::DiskPool,
    scan,
    small_files::{self, Entry, Recent},
    space::Space,
    store::checker::{Checker, Stamp, Verdict},
    store::janitor::{Task, Tasks},
};

const OPEN_BLOBS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// A blob up to this size is hashed before it is first served, which takes about a millisecond.
const HASHED_AT_ONCE: u64 = 1 << 20;
const LONGEST_SMALL_FILE: usize = MAX_MANIFEST_SIZE + 512;

#[derive(Debug, Clone)]
pub struct Settings {
    pub dir: PathBuf,
    pub max_size: Amount,
    pub min_free: Amount,
    /// Their files are evicted last.
    pub kept: Repositories,
}

/// What is held in memory so that a hit needs no other thread.
struct Memory {
    small: Mutex<Recent>,
    /// Counts the calls of [`Self::change_small`].
    version: AtomicU64,
    open: Mutex<LruCache<Key, (Arc<Blob>, Stamp)>>,
}

impl Memory {
    fn change_small(&self, change: impl FnOnce(&mut Recent)) {
        let mut small = self.small.lock();
        change(&mut small);
        self.version.fetch_add(1, Ordering::Release);
    }
}

pub(crate) struct Shared {
    pub directory: Arc<Directory>,
    pub space: Arc<Space>,
    pub checker: Checker,
    pub tasks: Tasks,
    pub reads: DiskPool,
    pub writes: DiskPool,
    pub hashes: DiskPool,
    memory: Arc<Memory>,
    damaged: AtomicU64,
}

impl Shared {
    pub fn close_blobs(&self) {
        let closed = std::mem::replace(&mut *self.memory.open.lock(), LruCache::new(OPEN_BLOBS));
        // Outside the lock: closing a deleted file frees its blocks, which takes time.
        drop(closed);
    }

    /// So that they are fetched and written again.
    pub fn forget_small_files(&self) {
        self.memory.change_small(|small| *small = Recent::new());
    }

    /// Deletes a blob unless it has been replaced since `stamp`.
    pub fn discard_damaged(&self, key: &Key, stamp: Stamp) {
        self.damaged.fetch_add(1, Relaxed);
        self.memory.open.lock().pop(key);
        if self.space.stat(key).is_ok_and(|file| Stamp::of(&file) == stamp) {
            self.space.remove(key);
        }
    }

    fn open_blob(&self, key: &Key, size: Option<u64>) -> io::Result<Option<Arc<Blob>>> {
        let file = self.directory.open(key)?;
        let metadata = file.metadata()?;
        let stamp = Stamp::of(&metadata);
        let size = size.unwrap_or(metadata.len());
        if metadata.len() != size || checker::may_be_torn(&metadata) {
            self.discard_damaged(key, stamp);
            return Ok(None);
        }
        match self.checker.verdict(key, stamp) {
            Some(Verdict::Right | Verdict::Queued { .. }) => {}
            Some(Verdict::Wrong) => return Ok(None),
            verdict if size > HASHED_AT_ONCE => self.checker.hash_later(key, stamp, verdict.is_some()),
            _ if checker::verify(self, key, &file)? => {}
            _ => return Ok(None),
        }
        let blob = Blob::new(file, size, self.reads.clone());
        let _closed_after_the_lock = self.memory.open.lock().push(key.clone(), (blob.clone(), stamp));
        Ok(Some(blob))
    }
}

/// The cache directory. A read that fails for any reason is a miss.
pub struct Store(Arc<Shared>);

impl Drop for Store {
    fn drop(&mut self) {
        self.0.checker.stop();
    }
}

impl Store {
    /// Returns at once: the directory is first touched on other threads.
    pub fn open(settings: Settings) -> io::Result<Self> {
        let directory = Arc::new(Directory::new(settings.dir));
        let memory = Arc::new(Memory {
            small: Mutex::new(Recent::new()),
            version: AtomicU64::new(0),
            open: Mutex::new(LruCache::new(OPEN_BLOBS)),
        });
        let forget = {
            let memory = memory.clone();
            move |key: &Key| {
                memory.change_small(|small| small.remove(key));
                let _closed_after_the_lock = memory.open.lock().pop(key);
            }
        };
        let (tasks, receiver) = Tasks::new();
        let shared = Arc::new(Shared {
            space: Arc::new(Space::new(
                directory.clone(),
                settings.max_size,
                settings.min_free,
                settings.kept,
                forget,
            )),
            directory,
            checker: Checker::new(),
            tasks,
            reads: DiskPool::new(16),
            writes: DiskPool::new(8),
            hashes: DiskPool::new(thread::available_parallelism().map_or(2, usize::from).clamp(2, 16)),
            memory,
            damaged: AtomicU64::new(0),
        });
        let (writer, janitor, checker) = (Arc::downgrade(&shared), Arc::downgrade(&shared), shared.clone());
        thread::Builder::new().name("writer".into()).spawn(move || janitor::write(writer, receiver))?;
        thread::Builder::new().name("janitor".into()).spawn(move || janitor::tidy(janitor))?;
        thread::Builder::new().name("checker".into()).spawn(move || checker::run(&checker))?;
        Ok(Self(shared))
    }

    pub fn usage(&self) -> Usage {
        self.0.space.usage()
    }

    /// The place for the history of pulls, which the store neither counts nor evicts. It may not exist yet, and
    /// this call may block.
    pub fn history_dir(&self) -> io::Result<PathBuf> {
        self.0.directory.path("history")
    }

    /// How many stored blobs were found damaged.
    pub fn damaged(&self) -> u64 {
        self.0.damaged.load(Relaxed)
    }

    /// Opens a blob, unless it is not of the `size` expected. The first time, it is also hashed.
    pub async fn blob(&self, key: &Key, size: Option<u64>) -> Option<Arc<Blob>> {
        let open = self.0.memory.open.lock().get(key).cloned();
        // The inode of an open file is in memory, so looking at it cannot wait for the disk.
        let is_intact = |(blob, stamp): &(Arc<Blob>, Stamp)| {
            size.is_none_or(|size| size == blob.size())
                && blob.file.metadata().is_ok_and(|file| file.nlink() > 0 && Stamp::of(&file) == *stamp)
        };
        let blob = match open.filter(is_intact) {
            Some((blob, _)) => blob,
            None => {
                let (shared, key) = (self.0.clone(), key.clone());
                self.0.reads.run(move || shared.open_blob(&key, size)).await.ok()??
            }
        };
        self.0.space.touch(key);
        Some(blob)
    }

    /// Waits until this process has hashed `blob`, which [`Self::blob`] opened. Returns whether it matches its digest.
    pub async fn verify(&self, key: &Key, blob: &Blob) -> bool {
        let Ok(file) = blob.file.metadata() else { return false };
        self.0.checker.outcome(key, Stamp::of(&file)).await
    }

    /// Whether a blob's file is there. For a blob in use this takes no other thread.
    pub async fn has_blob(&self, key: &Key) -> bool {
        let is_open = self.0.memory.open.lock().contains(key);
        is_open || self.last_use(key).await.is_some()
    }

    /// When a file was last used, if it is stored. Asking is not a use.
    pub async fn last_use(&self, key: &Key) -> Option<SystemTime> {
        let (shared, key) = (self.0.clone(), key.clone());
        self.0.reads.run(move || shared.space.stat(&key)).await.ok().map(|file| scan::last_use(&file))
    }

    pub async fn stage(&self, key: &Key, size: u64) -> io::Result<Staging> {
        let (shared, key) = (self.0.clone(), key.clone());
        self.0.writes.run(move || Staging::create(shared, key, size)).await
    }

    pub async fn manifest(&self, key: &Key) -> Option<Arc<Manifest>> {
        self.read_small(key, small_files::decode_manifest).await.inspect(|_| self.0.space.touch(key))
    }

    /// Like [`Self::manifest`], but not a use.
    pub async fn peek_manifest(&self, key: &Key) -> Option<Arc<Manifest>> {
        self.read_small(key, small_files::decode_manifest).await
    }

    pub fn put_manifest(&self, registry: &Registry, manifest: &Arc<Manifest>) {
        self.write_small(
            Key::manifest(registry, manifest.digest()),
            manifest.clone(),
            small_files::encode_manifest(manifest),
        );
    }

    async fn read_small<T: Any + Send + Sync>(
        &self,
        key: &Key,
        decode: fn(&Key, Bytes) -> Option<T>,
    ) -> Option<Arc<T>> {
        if let Some(entry) = self.0.memory.small.lock().get(key) {
            return entry?.downcast().ok();
        }
        let (shared, key) = (self.0.clone(), key.clone());
        let load = move || {
            let (length, entry): (usize, Entry) = match shared.directory.read(&key, LONGEST_SMALL_FILE) {
                // Every hit looks for lists of denials, and nearly always there is none.
                Err(error) if error.kind() == io::ErrorKind::NotFound && key.kind == Kind::RecordList => {
                    (0, None)
                }
                read => {
                    let bytes = read?;
                    (
                        bytes.len(),
                        Some(Arc::new(decode(&key, bytes.into()).ok_or(io::ErrorKind::InvalidData)?)),
                    )
                }
            };
            let mut small = shared.memory.small.lock();
            // What was put or withdrawn during the read is newer.
            Ok(small.get(&key).unwrap_or_else(|| {
                small.put(key, entry.clone(), length);
                entry
            }))
        };
        self.0.reads.run(load).await.ok()??.downcast().ok()
    }

    fn write_small(&self, key: Key, value: Arc<dyn Any + Send + Sync>, bytes: Vec<u8>) {
        self.0.memory.change_small(|small| small.put(key.clone(), Some(value), bytes.len()));
        self.0.tasks.send(Task::Write(key, bytes));
    }
}

#[cfg(test)]
mod tests;
