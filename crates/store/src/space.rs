//! Disk usage: what is stored and staged, against the cap and the free-space floor.

mod eviction;
mod kept;
mod loans;
mod reservation;

use std::{collections::HashMap, fs, io, mem, os::unix::fs::MetadataExt, sync::Arc, time::SystemTime};

use eviction::Candidates;
use loans::Loans;
pub use loans::Room;
use nearpull_oci::Repositories;
use parking_lot::Mutex;
pub use reservation::Reservation;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT};

use crate::{
    Key,
    directory::Directory,
    key::Kind,
    pins::Pins,
    scan::{self, on_disk},
};

const PENDING_USES: usize = 65_536;
/// The cache may take this much even where the disk is short of `min_free`, so that records and manifests are kept.
const LEAST_LIMIT: u64 = 4 << 20;

/// A size, or a share of the disk.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Amount {
    Bytes(u64),
    Percent(f64),
}

impl Amount {
    pub fn of(self, disk: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (disk as f64 * percent / 100.0) as u64,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Usage {
    /// Whether the first scan has ended. Until then `stored` and `files` are too low.
    pub scanned: bool,
    pub stored: u64,
    pub files: u64,
    /// Blobs that the runtime holds too, as the same files, or is about to. They are not part of `stored`.
    pub shared: u64,
    /// The room that downloads in progress in this process have taken so far.
    pub staged: u64,
    /// The room that the pins claim, whether or not their files are stored.
    pub pinned: u64,
    /// `max_size` in bytes.
    pub cap: u64,
    /// The cap, or less while the disk is short of `min_free`.
    pub limit: u64,
    pub disk_free: u64,
    pub evicted_files: u64,
    pub evicted_bytes: u64,
    /// Of the evicted files, those that were pinned.
    pub evicted_pinned_files: u64,
}

#[derive(Default)]
struct DiskUsage {
    usage: Usage,
    /// The full sizes of this process's downloads in progress.
    admitted: u64,
    /// Downloads in progress in another process.
    foreign: u64,
    /// What the disk has beyond `min_free`.
    spare: u64,
    /// All bytes ever added, so that a scan can count what arrived behind its back.
    added: u64,
}

impl DiskUsage {
    fn total(&self) -> u64 {
        self.usage.stored + self.usage.staged + self.foreign
    }
}

fn least_limit(cap: u64) -> u64 {
    LEAST_LIMIT.min(cap / 10)
}

pub struct Space {
    directory: Arc<Directory>,
    pub pins: Pins,
    max_size: Amount,
    min_free: Amount,
    kept: Repositories,
    disk_usage: Mutex<DiskUsage>,
    loans: Loans,
    /// Holding this lock is the right to evict.
    candidates: Mutex<Candidates>,
    /// Uses that are not yet in the files' access times.
    uses: Mutex<HashMap<Key, SystemTime>>,
    on_removal: Box<dyn Fn(&Key) + Send + Sync>,
}

impl Space {
    pub fn new(
        directory: Arc<Directory>,
        max_size: Amount,
        min_free: Amount,
        kept: Repositories,
        on_removal: impl Fn(&Key) + Send + Sync + 'static,
    ) -> Self {
        Self {
            pins: Pins::new(directory.clone()),
            directory,
            max_size,
            min_free,
            kept,
            disk_usage: Mutex::default(),
            loans: Loans::default(),
            candidates: Mutex::default(),
            uses: Mutex::default(),
            on_removal: Box::new(on_removal),
        }
    }

    pub fn usage(&self) -> Usage {
        self.disk_usage.lock().usage.clone()
    }

    /// Notes a use. This alone does no I/O; every other method blocks.
    pub fn touch(&self, key: &Key) {
        let mut uses = self.uses.lock();
        if let Some(time) = uses.get_mut(key) {
            *time = SystemTime::now();
        } else if uses.len() < PENDING_USES {
            uses.insert(key.clone(), SystemTime::now());
        }
    }

    pub fn write_uses(&self) {
        let uses = mem::take(&mut *self.uses.lock());
        for (key, time) in uses {
            let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            let times = Timestamps {
                last_access: Timespec { tv_sec: since.as_secs() as _, tv_nsec: since.subsec_nanos() as _ },
                last_modification: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
            };
            if let Ok(path) = self.directory.path(key.path()) {
                let _ = rustix::fs::utimensat(CWD, path, &times, AtFlags::empty());
            }
        }
    }

    pub fn stat(&self, key: &Key) -> io::Result<fs::Metadata> {
        fs::metadata(self.directory.path(key.path())?)
    }

    /// A blob that was shared belongs to root, so its uses show only on its checksums.
    pub fn last_use(&self, key: &Key, file: &fs::Metadata) -> SystemTime {
        let sums =
            (key.kind == Kind::Blob && file.uid() == 0).then(|| self.stat(&key.checksums()).ok()).flatten();
        sums.iter().map(scan::last_use).fold(scan::last_use(file), Ord::max)
    }

    /// Sets what all processes together have in staging.
    pub fn set_staging_total(&self, bytes: u64) {
        let mut disk_usage = self.disk_usage.lock();
        disk_usage.foreign = bytes.saturating_sub(disk_usage.usage.staged);
    }

    /// Looks at the disk and the pins, and returns what follows for the limit.
    pub fn measure(&self) -> io::Result<Usage> {
        self.directory.path("")?;
        // Whoever has deleted the directory has left its disk.
        let mut places = self.directory.root().ancestors().map(rustix::fs::statvfs);
        let disk = places.find_map(Result::ok).ok_or(io::ErrorKind::NotFound)?;
        let (size, free) =
            (disk.f_blocks.saturating_mul(disk.f_frsize), disk.f_bavail.saturating_mul(disk.f_frsize));
        let (cap, pinned) = (self.max_size.of(size), self.pins.current()?.bytes);
        let mut disk_usage = self.disk_usage.lock();

        let limit = disk_usage
            .total()
            .saturating_add(free)
            .saturating_sub(self.min_free.of(size))
            .clamp(least_limit(cap), cap);
        disk_usage.spare = free.saturating_sub(self.min_free.of(size));
        disk_usage.usage = Usage { cap, limit, pinned, disk_free: free, ..disk_usage.usage };
        Ok(disk_usage.usage.clone())
    }

    /// Deletes a file, and returns the room that it took.
    pub fn remove(&self, key: &Key) -> Option<u64> {
        if key.kind == Kind::Blob {
            self.remove(&key.checksums());
        }
        let file = self.stat(key).ok()?;
        let size = if self.loans.end(key) || scan::is_shared(&file) { 0 } else { on_disk(file.len()) };
        fs::remove_file(self.directory.path(key.path()).ok()?).ok()?;
        (self.on_removal)(key);
        let usage = &mut self.disk_usage.lock().usage;
        usage.stored = usage.stored.saturating_sub(size);
        usage.files = usage.files.saturating_sub(1);
        Some(size)
    }
}

#[cfg(test)]
mod tests;
