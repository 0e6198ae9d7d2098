//! The store's background work: one thread that writes small files in order, and one that tidies.

use std::{
    sync::{
        Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread,
    time::{Duration, Instant},
};

use tempfile::NamedTempFile;
use tokio::sync::oneshot;
use tracing::debug;

use crate::{
    Key,
    directory::{PROCESSES, STAGING},
    scan::on_disk,
    store::Shared,
    store::sealer,
};

const QUEUED_CHORES: usize = 4096;
const QUEUED_BYTES: usize = 16 << 20;
/// Each write counts as at least this much, which keeps half of the queue for removals: they must not be lost.
const LIGHTEST_WRITE: usize = 2 * QUEUED_BYTES / QUEUED_CHORES;
const TICK: Duration = Duration::from_millis(500);
/// In ticks. A scan corrects the disk usage for files that someone else has added or deleted.
const SCAN_ALONE: u64 = 1200;
const SCAN_IN_COMPANY: u64 = 10;
const SCAN_WHILE_SHARED: u64 = 60;
const TRIM_AGAIN: u64 = 10;
const CLOSE_BLOBS: u64 = 4;
/// With less than this free, the disk is looked at so many times a tick.
const TIGHT: u64 = 4 << 30;
const LOOKS_WHEN_TIGHT: u32 = 20;

pub enum Task {
    Write(Key, Vec<u8>),
    Remove(Key),
    /// Answers when all before it is done.
    Flush(oneshot::Sender<()>),
}

/// The queue to the writing thread. A write that does not fit is dropped, at the price of a later miss.
pub struct Tasks {
    queue: SyncSender<Task>,
    bytes: AtomicUsize,
}

impl Tasks {
    pub fn new() -> (Self, Receiver<Task>) {
        let (queue, receiver) = sync_channel(QUEUED_CHORES);
        (Self { queue, bytes: AtomicUsize::new(0) }, receiver)
    }

    pub fn send(&self, task: Task) {
        let length = if let Task::Write(_, bytes) = &task { bytes.len().max(LIGHTEST_WRITE) } else { 0 };
        let has_room = self.bytes.fetch_add(length, Relaxed) < QUEUED_BYTES || length == 0;
        if !has_room || self.queue.try_send(task).is_err() {
            self.bytes.fetch_sub(length, Relaxed);
        }
    }
}

/// The writing thread. It ends with the store.
pub fn write(shared: Weak<Shared>, tasks: Receiver<Task>) {
    for task in tasks {
        let Some(shared) = shared.upgrade() else { return };
        match task {
            Task::Write(key, bytes) => {
                // No sync: these files are checked whenever they are read.
                let written = shared.space.reserve(bytes.len() as u64).and_then(|room| {
                    let (_lock, staged) = shared.directory.stage_bytes(&bytes)?.into_parts();
                    room.place(staged, &key)
                });
                shared.tasks.bytes.fetch_sub(bytes.len().max(LIGHTEST_WRITE), Relaxed);
                if let Err(error) = written {
                    debug!(file = %key.path().display(), %error, "kept in memory only");
                }
            }
            Task::Remove(key) => drop(shared.space.remove(&key)),
            Task::Flush(done) => drop(done.send(())),
        }
    }
}

/// The tidying thread. It ends with the store.
pub fn tidy(shared: Weak<Shared>) {
    let mut janitor = Janitor::default();
    while let Some(strong) = shared.upgrade() {
        janitor.round(&strong);
        drop(strong);
        janitor.tick += 1;
        rest(&shared);
    }
}

/// Waits for the next tick. A runtime can fill the last of a disk well within one, so the cache then yields sooner.
fn rest(shared: &Weak<Shared>) {
    let is_tight = shared.upgrade().is_some_and(|shared| shared.space.usage().disk_free < TIGHT);
    let looks = if is_tight { LOOKS_WHEN_TIGHT } else { 1 };
    for _ in 0..looks {
        thread::sleep(TICK / looks);
        if let Some(shared) = shared.upgrade().filter(|_| is_tight)
            && shared.space.measure().is_ok_and(|it| it.stored > it.limit)
            && !shared.space.trim()
        {
            return thread::sleep(TICK);
        }
    }
}

#[derive(Default)]
struct Janitor {
    tick: u64,
    /// Shows other processes that this one is using the directory, until the kernel drops its lock.
    presence: Option<NamedTempFile>,
    has_company: bool,
    next_trim: u64,
}

impl Janitor {
    fn round(&mut self, shared: &Shared) {
        let was_emptied = self.presence.take_if(|file| !file.path().exists()).is_some();
        if was_emptied {
            shared.forget_small_files();
        }
        self.presence = self.presence.take().or_else(|| shared.directory.create_locked(PROCESSES).ok());

        let (staging, processes) = (shared.directory.sweep(STAGING), shared.directory.sweep(PROCESSES));
        let had_company = std::mem::replace(&mut self.has_company, processes.locked.len() > 1);
        let staged_by_all = staging.locked.into_iter().map(on_disk).sum();
        shared.space.set_staging_total(if self.has_company { staged_by_all } else { 0 });
        shared.space.write_uses();

        let is_outdated = was_emptied || processes.removed > 0 || (had_company && !self.has_company);
        // When the runtime removes an image, its shared blobs become the cache's, and must yield if the disk is short.
        let usage = shared.space.usage();
        let is_sharing = shared.sharing_until.lock().is_some_and(|until| Instant::now() < until);
        let period = match usage.shared {
            _ if self.has_company || is_sharing => SCAN_IN_COMPANY,
            0 => SCAN_ALONE,
            _ if usage.limit < usage.cap => SCAN_IN_COMPANY,
            _ => SCAN_WHILE_SHARED,
        };
        if (shared.space.recall_loans()
            || is_outdated
            || self.tick.is_multiple_of(period)
            || shared.space.wants_scan())
            && let Err(error) = shared.space.scan()
        {
            debug!(%error, "cannot scan the cache");
        }
        // A trim that fails has scanned, and on a read-only disk it will fail again.
        if self.tick >= self.next_trim && !shared.space.trim() {
            self.next_trim = self.tick + TRIM_AGAIN;
        }
        if is_outdated || self.tick.is_multiple_of(SCAN_ALONE) {
            let _ = sealer::adopt_unsealed(shared);
        }
        if self.tick.is_multiple_of(CLOSE_BLOBS) {
            shared.close_blobs();
        }
    }
}
