//! Stops a layer before it fills the disk or keeps the processor for long.

use std::os::fd::BorrowedFd;

use bytesize::ByteSize;

use crate::{
    KIB, MIB, Reason,
    declined::{Attempt, Result},
};

/// Any layer may grow to this size, plus [`MAX_RATIO`] times its compressed size. Real layers grow 2 to 10 times.
const FREE_GROWTH: u64 = 256 * MIB;
const MAX_RATIO: u64 = 100;

/// What each file, directory or link counts as, beside its content: a block of the disk.
const ENTRY_SIZE: u64 = 4 * KIB;

/// The kubelet starts to evict pods below this share of free inodes.
const MIN_FREE_INODES_PERCENT: u64 = 5;

/// How much may be written between two looks at the disk, which others are filling too.
const CHECK_INTERVAL: u64 = 4 * MIB;

/// Refuses `unpacked` bytes that came from only `compressed` bytes.
pub fn check_growth(compressed: u64, unpacked: u64) -> Result<()> {
    let limit = compressed.saturating_mul(MAX_RATIO).saturating_add(FREE_GROWTH);
    if unpacked <= limit {
        return Ok(());
    }
    let (limit, free) = (ByteSize(limit), ByteSize(FREE_GROWTH));
    Err(Reason::TooLarge.because(format_args!(
        "the layer unpacks to more than {limit}, which is {free} plus {MAX_RATIO} times its compressed size"
    )))
}

/// Counts what a layer puts on the disk.
pub struct Quota<'a> {
    root: BorrowedFd<'a>,
    compressed: u64,
    min_free: u64,
    used: u64,
    next_check: u64,
}

impl<'a> Quota<'a> {
    pub fn new(root: BorrowedFd<'a>, compressed: u64, min_free: u64) -> Self {
        Self { root, compressed, min_free, used: 0, next_check: 0 }
    }

    /// Admits an entry with `size` bytes of content, before any of it is written.
    pub fn admit(&mut self, size: u64) -> Result<()> {
        self.used += ENTRY_SIZE;
        let total = self.used.saturating_add(size);
        check_growth(self.compressed, total)?;
        if total >= self.next_check { self.check_disk(size) } else { Ok(()) }
    }

    /// Counts content that is about to be written.
    pub fn write(&mut self, size: u64) -> Result<()> {
        self.used += size;
        if self.used >= self.next_check { self.check_disk(size) } else { Ok(()) }
    }

    fn check_disk(&mut self, needed: u64) -> Result<()> {
        self.next_check = self.used + CHECK_INTERVAL;
        let disk = rustix::fs::fstatvfs(self.root).or_cannot("measure the free space")?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        if free < self.min_free.saturating_add(needed) {
            let (free, needed, floor) = (ByteSize(free), ByteSize(needed), ByteSize(self.min_free));
            let detail = format!("the disk has {free} free, {floor} must stay free, and {needed} are needed");
            return Err(Reason::DiskFull.because(detail));
        }
        if disk.f_favail < disk.f_files / 100 * MIN_FREE_INODES_PERCENT {
            let detail = format!("less than {MIN_FREE_INODES_PERCENT}% of the disk's inodes are free");
            return Err(Reason::DiskFull.because(detail));
        }
        Ok(())
    }
}
