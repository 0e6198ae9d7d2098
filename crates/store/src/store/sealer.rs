//! Syncing stored blobs.
//!
//! A blob is renamed into place unsynced, since a sync during a pull would compete with the runtime's own
//! writes. Until the machine restarts, the page cache keeps such a file right. It is synced once the pull is
//! over and then *sealed*, that is made read-only. An unsealed blob from before the last boot is discarded.

use std::{
    collections::VecDeque,
    fs::{Metadata, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    sync::LazyLock,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::{Condvar, Mutex};

use crate::{Key, key::Kind, scan, store::Shared};

const QUEUED: usize = 4096;
/// By then the kernel has written most of the file of its own accord.
const SEAL_AFTER: Duration = Duration::from_secs(35);

#[derive(Default)]
struct Queue {
    to_seal: VecDeque<(Instant, Key)>,
    stopped: bool,
}

#[derive(Default)]
pub struct Sealer {
    queue: Mutex<Queue>,
    wake: Condvar,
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

impl Sealer {
    pub fn seal_later(&self, key: Key) {
        let mut queue = self.queue.lock();
        if queue.to_seal.len() < QUEUED {
            queue.to_seal.push_back((Instant::now() + SEAL_AFTER, key));
            self.wake.notify_one();
        }
    }

    pub fn stop(&self) {
        self.queue.lock().stopped = true;
        self.wake.notify_one();
    }
}

fn seal(shared: &Shared, key: &Key) -> io::Result<()> {
    let file = shared.directory.open(key)?;
    file.sync_data()?;
    file.set_permissions(Permissions::from_mode(0o400))
}

/// Seals what is waiting, as before an exit. Blocks.
pub fn seal_now(shared: &Shared) {
    let waiting = std::mem::take(&mut shared.sealer.queue.lock().to_seal);
    waiting.iter().for_each(|(_, key)| drop(seal(shared, key)));
}

/// Takes on the blobs that an earlier process left unsealed. Blocks.
pub fn adopt_unsealed(shared: &Shared) -> io::Result<()> {
    scan::visit(&shared.directory, Kind::Blob, |key, file| {
        if !is_sealed(&file) && !may_be_torn(&file) {
            shared.sealer.seal_later(key);
        }
    })
}

/// The sealer's thread.
pub fn run(shared: &Shared) {
    let sealer = &shared.sealer;
    loop {
        let mut queue = sealer.queue.lock();
        if queue.stopped {
            return;
        } else if let Some((_, key)) = queue.to_seal.pop_front_if(|(due, _)| *due <= Instant::now()) {
            drop(queue);
            let _ = seal(shared, &key);
        } else {
            let due = queue.to_seal.front().map_or(Instant::now() + SEAL_AFTER, |(due, _)| *due);
            sealer.wake.wait_until(&mut queue, due);
        }
    }
}
