//! Trust in stored blobs: hashing them again, and syncing them.
//!
//! A blob is renamed into place unsynced, since a sync during a pull would compete with the runtime's own
//! writes. Until the machine restarts, the page cache keeps such a file right. It is synced once the pull is
//! over and then *sealed*, that is made read-only. An unsealed blob from before the last boot is discarded.

use std::{
    collections::VecDeque,
    fs::{File, Metadata, Permissions},
    io,
    num::NonZeroUsize,
    os::unix::fs::{MetadataExt, PermissionsExt},
    sync::LazyLock,
    time::{Duration, Instant, SystemTime},
};

use lru::LruCache;
use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use tracing::warn;

use crate::{Key, Verifier, key::Kind, scan, store::Shared};

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
const QUEUED: usize = 4096;
/// By then the kernel has written most of the file of its own accord.
const SEAL_AFTER: Duration = Duration::from_secs(35);

/// Changes when anyone writes to a file or replaces it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp(u64, u64, i64, i64);

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self(file.ino(), file.len(), file.mtime(), file.mtime_nsec())
    }
}

/// What this process knows of one version of a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// It matched its digest as it was written, and has not been read back since.
    Written,
    /// It is waiting to be read back, and was `written` by this process or not.
    Queued {
        written: bool,
    },
    Right,
    /// Remembered, since a read-only disk cannot delete it.
    Wrong,
}

#[derive(Default)]
struct Queues {
    to_hash: VecDeque<Key>,
    to_seal: VecDeque<(Instant, Key)>,
    stopped: bool,
}

pub struct Checker {
    known: Mutex<LruCache<Key, (Stamp, Verdict)>>,
    queues: Mutex<Queues>,
    wake: Condvar,
    hashed: Notify,
}

fn is_sealed(file: &Metadata) -> bool {
    file.permissions().readonly()
}

/// Whether a power loss may have left holes in the file.
pub fn may_be_torn(file: &Metadata) -> bool {
    static BOOT: LazyLock<Option<SystemTime>> = LazyLock::new(|| {
        let uptime = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        SystemTime::now().checked_sub(uptime.try_into().ok()?)
    });
    !is_sealed(file) && file.modified().ok() < *BOOT
}

impl Checker {
    pub fn new() -> Self {
        Self {
            known: Mutex::new(LruCache::new(REMEMBERED)),
            queues: Mutex::default(),
            wake: Condvar::new(),
            hashed: Notify::new(),
        }
    }

    pub fn note_committed(&self, key: &Key, file: &Metadata) {
        self.known.lock().put(key.clone(), (Stamp::of(file), Verdict::Written));
        self.seal_later(key.clone());
    }

    pub fn verdict(&self, key: &Key, stamp: Stamp) -> Option<Verdict> {
        self.known.lock().get(key).filter(|known| known.0 == stamp).map(|known| known.1)
    }

    pub fn hash_later(&self, key: &Key, stamp: Stamp, written: bool) {
        let mut queues = self.queues.lock();
        if queues.to_hash.len() < QUEUED {
            self.known.lock().put(key.clone(), (stamp, Verdict::Queued { written }));
            queues.to_hash.push_back(key.clone());
            self.wake.notify_one();
        }
    }

    /// Whether the file is right, once that is known.
    pub async fn outcome(&self, key: &Key, stamp: Stamp) -> bool {
        if self.verdict(key, stamp).is_none() {
            self.hash_later(key, stamp, false);
        }
        loop {
            let hashed = self.hashed.notified();
            match self.verdict(key, stamp) {
                Some(Verdict::Written | Verdict::Queued { written: true } | Verdict::Right) => return true,
                Some(Verdict::Wrong) | None => return false,
                Some(Verdict::Queued { written: false }) => hashed.await,
            }
        }
    }

    fn seal_later(&self, key: Key) {
        let mut queues = self.queues.lock();
        if queues.to_seal.len() < QUEUED {
            queues.to_seal.push_back((Instant::now() + SEAL_AFTER, key));
            self.wake.notify_one();
        }
    }

    pub fn stop(&self) {
        self.queues.lock().stopped = true;
        self.wake.notify_one();
    }
}

/// Hashes a stored blob, and deletes it if it is wrong or unreadable. Blocks.
pub fn verify(shared: &Shared, key: &Key, file: &File) -> io::Result<bool> {
    let stamp = Stamp::of(&file.metadata()?);
    let mut verifier = Verifier::new(&key.digest);
    let is_right = verifier.read_to(file, stamp.1).is_ok() && verifier.finish().is_ok();
    shared
        .checker
        .known
        .lock()
        .put(key.clone(), (stamp, if is_right { Verdict::Right } else { Verdict::Wrong }));
    if !is_right {
        warn!(registry = %key.registry, digest = %key.digest, "a stored blob is damaged; it will be fetched again");
        shared.discard_damaged(key, stamp);
    }
    Ok(is_right)
}

fn seal(shared: &Shared, key: &Key) -> io::Result<()> {
    let file = shared.directory.open(key)?;
    file.sync_data()?;
    file.set_permissions(Permissions::from_mode(0o400))
}

/// Seals what is waiting, as before an exit. Blocks.
pub fn seal_now(shared: &Shared) {
    let waiting = std::mem::take(&mut shared.checker.queues.lock().to_seal);
    waiting.iter().for_each(|(_, key)| drop(seal(shared, key)));
}

/// Takes on the blobs that an earlier process left unsealed. Blocks.
pub fn adopt_unsealed(shared: &Shared) -> io::Result<()> {
    scan::visit(&shared.directory, Kind::Blob, |key, file| {
        if !is_sealed(&file) && !may_be_torn(&file) {
            shared.checker.seal_later(key);
        }
    })
}

/// The checker's thread.
pub fn run(shared: &Shared) {
    // On Linux this is the priority of the calling thread alone.
    let _ = rustix::process::nice(10);
    let checker = &shared.checker;
    loop {
        let mut queues = checker.queues.lock();
        if queues.stopped {
            return;
        } else if let Some(key) = queues.to_hash.pop_front() {
            drop(queues);
            if shared.directory.open(&key).and_then(|file| verify(shared, &key, &file)).is_err() {
                checker.known.lock().pop(&key);
            }
            checker.hashed.notify_waiters();
        } else if let Some((_, key)) = queues.to_seal.pop_front_if(|(due, _)| *due <= Instant::now()) {
            drop(queues);
            let _ = seal(shared, &key);
        } else {
            let due = queues.to_seal.front().map_or(Instant::now() + SEAL_AFTER, |(due, _)| *due);
            checker.wake.wait_until(&mut queues, due);
        }
    }
}
