//! Making room, least recently used first, and the files of kept images after all others.
//!
//! Memory does not grow with the cache: a scan keeps only the total and the least recently used few
//! thousand files, and the next scan comes when those run out.

use std::{collections::BinaryHeap, fs::Metadata, io, time::SystemTime};

use super::{Space, Usage, kept, least_limit, reservation::no_room};
use crate::{
    Key,
    key::Kind,
    scan::{self, is_shared, on_disk},
};

const CANDIDATES: usize = 8192;

/// The result of a scan.
#[derive(Default)]
pub(super) struct Candidates {
    /// Whether each is kept, and its last use. The next to go is last.
    files: Vec<(bool, SystemTime, Key)>,
    /// The count of added bytes when the scan began.
    added: u64,
}

impl Usage {
    /// Pinned blobs are evicted last, and only to keep min_free or to meet a cap that has been lowered. They also
    /// give way to small files, within what min_free always leaves.
    fn pins_yield_to(&self, downloads: u64) -> bool {
        (self.limit < self.cap || self.pinned > self.cap) && downloads <= least_limit(self.cap)
    }

    /// Whether eviction can make room for downloads of that many bytes in all.
    pub(super) fn can_evict_for(&self, downloads: u64) -> bool {
        let kept = if self.pins_yield_to(downloads) { 0 } else { self.pinned };
        self.scanned && downloads.saturating_add(kept) <= self.limit
    }
}

impl Space {
    /// Evicts down to the limit, and returns whether it got there.
    pub fn trim(&self) -> bool {
        self.make_room(0).is_ok()
    }

    pub(super) fn make_room(&self, size: u64) -> io::Result<()> {
        let mut candidates = self.candidates.lock();
        let usage = self.measure()?;
        let take = || {
            let mut disk_usage = self.disk_usage.lock();
            let fits = disk_usage.total().saturating_add(size) <= usage.limit;
            disk_usage.usage.staged += if fits { size } else { 0 };
            fits
        };
        if take() {
            return Ok(());
        }

        let downloads = if size == 0 { 0 } else { usage.staged.saturating_add(size) };
        if !usage.scanned || (size > 0 && !usage.can_evict_for(downloads)) {
            return Err(no_room());
        }

        self.write_uses();
        let pins = self.pins.current()?;
        for is_fresh in [false, true] {
            if is_fresh {
                *candidates = self.count()?;
            }
            // What has arrived since the scan may have to go before a kept file.
            let may_evict_kept = is_fresh || candidates.added == self.disk_usage.lock().added;
            while let Some((_, used, key)) =
                candidates.files.pop_if(|(is_kept, ..)| may_evict_kept || !*is_kept)
            {
                if !pins.protects(&key)
                    && self
                        .stat(&key)
                        .is_ok_and(|file| !is_shared(&file) && self.rank(&key, &file, usage.cap) <= used)
                {
                    self.evict(&key);
                }
                if take() {
                    return Ok(());
                }
            }
        }
        if usage.pins_yield_to(downloads) {
            let pinned = pins.keys().filter(|key| key.kind == Kind::Blob);
            let mut pinned: Vec<_> = pinned
                .filter_map(|key| {
                    Some((self.last_use(key, &self.stat(key).ok().filter(|it| !is_shared(it))?), key))
                })
                .collect();
            pinned.sort_unstable();
            for (_, key) in pinned {
                if take() {
                    return Ok(());
                }
                self.evict(key);
                self.disk_usage.lock().usage.evicted_pinned_files += 1;
            }
        }
        if take() { Ok(()) } else { Err(no_room()) }
    }

    /// Its last use. But one that exceeds the cap goes first, since it would have to go after all the others anyway.
    fn rank(&self, key: &Key, file: &Metadata, cap: u64) -> SystemTime {
        if file.len() > cap { SystemTime::UNIX_EPOCH } else { self.last_use(key, file) }
    }

    fn evict(&self, key: &Key) {
        if let Some(size) = self.remove(key) {
            let usage = &mut self.disk_usage.lock().usage;
            usage.evicted_files += 1;
            usage.evicted_bytes += size;
        }
    }

    /// Ends the loans that are due, and returns whether there were any. The next scan counts their blobs.
    pub fn recall_loans(&self) -> bool {
        self.loans.recall(self.disk_usage.lock().spare == 0)
    }

    /// Whether a large cache is about to use up its candidates, so that a download would have to scan.
    pub fn wants_scan(&self) -> bool {
        let usage = self.usage();
        let unpinned =
            usage.files.saturating_sub(self.pins.current().map_or(0, |pins| pins.keys().count() as u64));
        !usage.scanned
            || (unpinned > CANDIDATES as u64 && self.candidates.lock().files.len() < CANDIDATES / 4)
    }

    pub fn scan(&self) -> io::Result<()> {
        self.write_uses();
        let candidates = self.count()?;
        *self.candidates.lock() = candidates;
        Ok(())
    }

    /// Sets the disk usage from the files, and returns the next ones to evict.
    fn count(&self) -> io::Result<Candidates> {
        let pins = self.pins.current()?;
        let cap = self.measure()?.cap;
        let added_before = self.disk_usage.lock().added;
        let kept = kept::files(&self.directory, &self.kept)?;
        let (mut stored, mut shared, mut files, mut oldest) = (0, 0, 0, BinaryHeap::new());
        for kind in Kind::ALL {
            scan::visit(&self.directory, kind, |key, file| {
                if is_shared(&file) {
                    self.loans.end(&key);
                }
                let is_runtimes = is_shared(&file) || self.loans.has(&key);
                *if is_runtimes { &mut shared } else { &mut stored } += on_disk(file.len());
                files += 1;
                // Checksums leave with their blob.
                let has_blob = || self.stat(&Key::blob(&key.registry, &key.digest)).is_ok();
                let stays = pins.protects(&key) || is_runtimes || (key.kind == Kind::Checksums && has_blob());
                if !stays {
                    oldest.push((kept.contains(&key) && file.len() <= cap, self.rank(&key, &file, cap), key));
                }
                if oldest.len() > CANDIDATES {
                    oldest.pop();
                }
            })?;
        }
        let mut disk_usage = self.disk_usage.lock();
        // What arrived meanwhile may be counted twice until the next scan, which errs on the safe side.
        disk_usage.usage = Usage {
            stored: stored + (disk_usage.added - added_before),
            files,
            shared,
            scanned: true,
            ..disk_usage.usage
        };
        Ok(Candidates { files: oldest.into_sorted_vec().into_iter().rev().collect(), added: added_before })
    }
}
