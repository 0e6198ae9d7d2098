//! Room for one staging file. It is admitted for its full size, and takes that room as its bytes arrive.

use std::{io, sync::Arc};

use parking_lot::Mutex;

use super::Space;
use crate::{Key, scan::on_disk};

/// Taking room looks at the disk and the pins, which is too much for every write.
const LARGEST_STEP: u64 = 8 << 20;

/// Dropping it gives the room back.
pub struct Reservation {
    space: Arc<Space>,
    size: u64,
    /// It takes the runtime's room, and so evicts nothing.
    is_lent: bool,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    written: u64,
    taken: u64,
}

impl Space {
    /// Admits a file if eviction could make room for it, beside the pins and the other downloads. Evicts nothing.
    pub fn admit(self: &Arc<Self>, length: u64) -> io::Result<Reservation> {
        let (size, usage) = (on_disk(length), self.measure()?);
        let mut disk_usage = self.disk_usage.lock();
        let admitted = disk_usage.admitted.saturating_add(size);
        let is_free = (disk_usage.usage.stored + disk_usage.foreign).saturating_add(admitted) <= usage.limit;
        if !is_free && !usage.can_evict_for(admitted) {
            return Err(no_room());
        }
        disk_usage.admitted = admitted;
        Ok(Reservation { space: self.clone(), size, is_lent: false, progress: Mutex::default() })
    }

    /// Admits a file that the runtime is going to share, if the disk has room for it. Otherwise it needs the cache's room.
    pub fn lend(self: &Arc<Self>, length: u64) -> io::Result<Reservation> {
        match self.has_spare(length)? {
            true => Ok(Reservation {
                space: self.clone(),
                size: on_disk(length),
                is_lent: true,
                progress: Mutex::default(),
            }),
            false => self.admit(length),
        }
    }

    fn has_spare(&self, length: u64) -> io::Result<bool> {
        self.measure().map(|_| self.disk_usage.lock().spare >= length)
    }

    /// Makes room for a whole file at once.
    pub fn reserve(self: &Arc<Self>, length: u64) -> io::Result<Reservation> {
        let room = self.admit(length)?;
        room.fill(length)?;
        Ok(room)
    }
}

pub(super) fn no_room() -> io::Error {
    io::Error::new(io::ErrorKind::StorageFull, "the cache has no room for it")
}

impl Reservation {
    /// Takes room for `length` more bytes, evicting what it must. It never takes more than twice what has arrived.
    pub fn fill(&self, length: u64) -> io::Result<()> {
        let mut progress = self.progress.lock();
        let written = progress.written + length;
        if on_disk(written).min(self.size) > progress.taken {
            let taken = on_disk(written + written.min(LARGEST_STEP)).min(self.size);
            if !self.is_lent {
                self.space.make_room(taken - progress.taken)?;
            } else if !self.space.has_spare(taken - progress.taken)? {
                return Err(no_room());
            }
            progress.taken = taken;
        }
        progress.written = written;
        Ok(())
    }

    /// Moves `staged` to its place, and its room with it.
    pub fn place(&self, staged: tempfile::TempPath, key: &Key) -> io::Result<()> {
        let replaced = self.space.stat(key).ok();
        if self.is_lent {
            self.space.loans.add(key, self.size);
        }
        self.space.directory.place(staged, &key.path())?;
        self.space.touch(key);
        let taken = std::mem::take(&mut self.progress.lock().taken);
        let mut disk_usage = self.space.disk_usage.lock();
        disk_usage.usage.files += u64::from(replaced.is_none());
        if self.is_lent {
            disk_usage.usage.shared += self.size;
            return Ok(());
        }
        disk_usage.added += self.size;
        disk_usage.usage.staged -= taken;
        disk_usage.usage.stored =
            (disk_usage.usage.stored + self.size).saturating_sub(replaced.map_or(0, |f| on_disk(f.len())));
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if !self.is_lent {
            let mut disk_usage = self.space.disk_usage.lock();
            disk_usage.admitted -= self.size;
            disk_usage.usage.staged -= self.progress.get_mut().taken;
        }
    }
}
