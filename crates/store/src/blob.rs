use std::{
    fs::File,
    io::{self, IoSliceMut},
    num::NonZeroU64,
    ops::Range,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::FileExt,
    },
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use memmap2::MmapOptions;
use parking_lot::Mutex;
use rustix::{fs::Advice, io::ReadWriteFlags};

use crate::{off_thread::DropOffThread, pool::DiskPool};

/// Pages that have just been read are the last that the kernel reclaims.
const STAYS_RESIDENT: Duration = Duration::from_millis(100);

/// An open blob, stored or still being staged. It stays readable after it is evicted.
pub struct Blob {
    size: u64,
    /// Declared before the file, and so dropped before it: the last reference to a deleted file frees its blocks.
    mapping: OnceLock<Option<Bytes>>,
    pub(crate) file: DropOffThread<File>,
    reads: DiskPool,
    /// When all of it was last found in memory, if it is small enough to be sent in one piece.
    resident: Mutex<Option<Instant>>,
}

impl Blob {
    pub(crate) fn new(file: File, size: u64, reads: DiskPool) -> Arc<Self> {
        Arc::new(Self {
            file: DropOffThread::new(file),
            size,
            mapping: OnceLock::new(),
            reads,
            resident: Mutex::default(),
        })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// A copy of `span`.
    pub async fn read(self: &Arc<Self>, span: Range<u64>) -> io::Result<Bytes> {
        let mut bytes = vec![0; (span.end - span.start) as usize];
        if self.read_from_memory(&mut bytes, span.start) {
            return Ok(bytes.into());
        }
        let blob = self.clone();
        let read = move || {
            blob.file.read_exact_at(&mut bytes, span.start)?;
            Ok(bytes.into())
        };
        self.reads.run(read).await
    }

    /// Brings `span`, which is not empty, into the page cache, so that a `sendfile` of it does not wait for the disk.
    pub async fn load(self: &Arc<Self>, span: Range<u64>) -> io::Result<()> {
        let (is_whole, now) = (span == (0..self.size), Instant::now());
        if is_whole && self.resident.lock().is_some_and(|seen| now < seen + STAYS_RESIDENT) {
            return Ok(());
        }
        if [span.start, span.end - 1].into_iter().all(|offset| self.read_from_memory(&mut [0], offset)) {
            *self.resident.lock() = is_whole.then_some(now);
            return Ok(());
        }
        let blob = self.clone();
        self.reads.run(move || blob.page_in(span)).await
    }

    /// `span` as a slice of the file's mapping, for a socket that will [`Self::locate`] it and call `sendfile`.
    ///
    /// # Safety
    ///
    /// The slice must never be read. The file may still be written to, and if someone truncates it, reading the
    /// slice kills the process.
    #[expect(unsafe_code, reason = "a file cannot be mapped without it")]
    pub unsafe fn map(&self, span: Range<u64>) -> Option<Bytes> {
        let map = || {
            // SAFETY: the caller uses only the addresses of the mapping, never its content.
            let mapping = unsafe { MmapOptions::new().len(self.size.try_into().ok()?).map(&*self.file) };
            mapping.ok().map(Bytes::from_owner)
        };
        Some(self.mapping.get_or_init(map).as_ref()?.slice(span.start as usize..span.end as usize))
    }

    /// The file offset of a slice that [`Self::map`] gave.
    pub fn locate(&self, slice: &[u8]) -> Option<u64> {
        let mapping = self.mapping.get()?.as_ref()?;
        let offset = slice.as_ptr().addr().checked_sub(mapping.as_ptr().addr())?;
        (offset < mapping.len()).then_some(offset as u64)
    }

    /// Fills `buffer` if that takes no wait for the disk.
    fn read_from_memory(&self, buffer: &mut [u8], offset: u64) -> bool {
        let length = buffer.len();
        rustix::io::preadv2(&*self.file, &mut [IoSliceMut::new(buffer)], offset, ReadWriteFlags::NOWAIT)
            == Ok(length)
    }

    fn page_in(&self, span: Range<u64>) -> io::Result<()> {
        // Twice the span, so that the disk reads the next one while this one is sent.
        let _ = rustix::fs::fadvise(
            &*self.file,
            span.start,
            NonZeroU64::new((span.end - span.start) * 2),
            Advice::WillNeed,
        );
        // The advice does not wait, and the kernel may cut it short.
        let mut probes = span.clone().step_by(128 << 10).chain([span.end - 1]);
        probes.try_for_each(|offset| self.file.read_exact_at(&mut [0], offset))
    }
}

impl AsFd for Blob {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
