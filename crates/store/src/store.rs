mod blobs;
mod inventory;
pub(crate) mod janitor;
mod records;
mod sealer;
pub(crate) mod staging;

use std::{
    any::Any,
    io,
    num::NonZeroUsize,
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering},
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use lru::LruCache;
use nearpull_oci::{Digest, MAX_MANIFEST_SIZE, Manifest, Registry, Repositories};
use parking_lot::Mutex;
pub use records::{Confirmation, KnownName};
use tokio::sync::Semaphore;

use crate::{
    Amount, Blob, Key, Room, Staging, Usage,
    directory::Directory,
    key::Kind,
    pool::DiskPool,
    small_files::{self, Entry, Recent},
    space::Space,
    store::blobs::Stamp,
    store::janitor::{Task, Tasks},
    store::sealer::Sealer,
};

const OPEN_BLOBS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const REMEMBERED_WRONG: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const SHARING_TAKES: Duration = Duration::from_secs(20);
const LONG_HASHES: usize = 3;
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
    pub sealer: Sealer,
    pub tasks: Tasks,
    pub reads: DiskPool,
    pub writes: DiskPool,
    pub hashes: DiskPool,
    memory: Arc<Memory>,
    damaged: AtomicU64,
    /// Until when the runtime may come to share a blob, which only a scan shows.
    sharing_until: Mutex<Option<Instant>>,
    /// The files that were found damaged, since a read-only disk cannot delete them.
    wrong: Mutex<LruCache<Key, Stamp>>,
    /// For large blobs that have no checksums.
    long_hashes: Arc<Semaphore>,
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

    fn write_small(&self, key: Key, value: Arc<dyn Any + Send + Sync>, bytes: Vec<u8>) {
        self.memory.change_small(|small| small.put(key.clone(), Some(value), bytes.len()));
        self.tasks.send(Task::Write(key, bytes));
    }
}

/// The cache directory. A read that fails for any reason is a miss.
pub struct Store(Arc<Shared>);

impl Drop for Store {
    fn drop(&mut self) {
        self.0.sealer.stop();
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
            sealer: Sealer::default(),
            tasks,
            reads: DiskPool::new(16),
            writes: DiskPool::new(8),
            hashes: DiskPool::new(thread::available_parallelism().map_or(2, usize::from).clamp(2, 16)),
            memory,
            damaged: AtomicU64::new(0),
            sharing_until: Mutex::default(),
            wrong: Mutex::new(LruCache::new(REMEMBERED_WRONG)),
            long_hashes: Arc::new(Semaphore::new(LONG_HASHES)),
        });
        let (writer, janitor, sealer) = (Arc::downgrade(&shared), Arc::downgrade(&shared), shared.clone());
        thread::Builder::new().name("writer".into()).spawn(move || janitor::write(writer, receiver))?;
        thread::Builder::new().name("janitor".into()).spawn(move || janitor::tidy(janitor))?;
        thread::Builder::new().name("sealer".into()).spawn(move || sealer::run(&sealer))?;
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

    /// The latest of them.
    pub fn damaged_digests(&self) -> Vec<Digest> {
        self.0.wrong.lock().iter().map(|(key, _)| key.digest.clone()).collect()
    }

    /// Where a blob lies below the cache directory, for the agent, which may then share it with the runtime.
    pub fn offer_file(&self, key: &Key) -> PathBuf {
        *self.0.sharing_until.lock() = Some(Instant::now() + SHARING_TAKES);
        PathBuf::from("v1").join(key.path())
    }

    /// Whether a blob's file is there. For a blob in use this takes no other thread.
    pub async fn has_blob(&self, key: &Key) -> bool {
        let is_open = self.0.memory.open.lock().contains(key);
        is_open || self.last_use(key).await.is_some()
    }

    /// When a file was last used, if it is stored. Asking is not a use.
    pub async fn last_use(&self, key: &Key) -> Option<SystemTime> {
        let (shared, key) = (self.0.clone(), key.clone());
        self.0.reads.run(move || Ok(shared.space.last_use(&key, &shared.space.stat(&key)?))).await.ok()
    }

    pub async fn stage(&self, key: &Key, size: u64, room: Room) -> io::Result<Staging> {
        let (shared, key) = (self.0.clone(), key.clone());
        self.0.writes.run(move || Staging::create(shared, key, size, room)).await
    }

    pub async fn manifest(&self, key: &Key) -> Option<Arc<Manifest>> {
        self.read_small(key, small_files::decode_manifest).await.inspect(|_| self.0.space.touch(key))
    }

    /// Like [`Self::manifest`], but not a use.
    pub async fn peek_manifest(&self, key: &Key) -> Option<Arc<Manifest>> {
        self.read_small(key, small_files::decode_manifest).await
    }

    pub fn put_manifest(&self, registry: &Registry, manifest: &Arc<Manifest>) {
        self.0.write_small(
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
}

#[cfg(test)]
mod tests;
