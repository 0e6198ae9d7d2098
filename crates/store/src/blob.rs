use std::{
    fs::File,
    io::{self, ErrorKind, IoSliceMut},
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

use crate::{
    checksums::{CHUNK, Checksums, chunks_of},
    off_thread::DropOffThread,
    pool::DiskPool,
};

/// Pages that have just been read are the last that the kernel reclaims.
const STAYS_RESIDENT: Duration = Duration::from_millis(100);
/// A chunk is checked again after this long. Its pages may have left memory, and another reader brought them back.
const STAYS_CHECKED: Duration = Duration::from_secs(2);

/// What a stored blob is checked against. A staged one has just been hashed.
pub(crate) struct Integrity {
    sums: Arc<Checksums>,
    /// When each chunk last matched.
    checked: Mutex<Vec<Option<Instant>>>,
    /// When the kernel was last asked to read ahead. What it brought has not been checked.
    read_ahead: Mutex<Option<Instant>>,
    on_damage: Box<dyn Fn() + Send + Sync>,
}

impl Integrity {
    pub fn new(sums: Arc<Checksums>, size: u64, on_damage: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            sums,
            checked: Mutex::new(vec![None; size.div_ceil(CHUNK) as usize]),
            read_ahead: Mutex::default(),
            on_damage: Box::new(on_damage),
        }
    }

    fn has_checked(&self, chunks: Range<usize>, now: Instant) -> bool {
        let read_ahead = *self.read_ahead.lock();
        let is_recent = |time: &Option<Instant>| {
            *time > read_ahead && time.is_some_and(|time| now < time + STAYS_CHECKED)
        };
        self.checked.lock().get(chunks).is_some_and(|times| times.iter().all(is_recent))
    }
}

/// An open blob, stored or still being staged. It stays readable after it is evicted.
pub struct Blob {
    size: u64,
    /// Declared before the file, and so dropped before it: the last reference to a deleted file frees its blocks.
    mapping: OnceLock<Option<Bytes>>,
    pub(crate) file: DropOffThread<File>,
    reads: DiskPool,
    /// When all of it was last found in memory, if it is small enough to be sent in one piece.
    resident: Mutex<Option<Instant>>,
    integrity: Option<Integrity>,
}

impl Blob {
    pub(crate) fn new(file: File, size: u64, reads: DiskPool, integrity: Option<Integrity>) -> Arc<Self> {
        Arc::new(Self {
            file: DropOffThread::new(file),
            size,
            mapping: OnceLock::new(),
            reads,
            resident: Mutex::default(),
            integrity,
        })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// A copy of `span`.
    pub async fn read(self: &Arc<Self>, span: Range<u64>) -> io::Result<Bytes> {
        if !span.is_empty() {
            self.load(span.clone()).await?;
        }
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
    /// It fails if the span is damaged, and the blob has then left the store.
    pub async fn load(self: &Arc<Self>, span: Range<u64>) -> io::Result<()> {
        let (is_whole, now) = (span == (0..self.size), Instant::now());
        if is_whole && self.resident.lock().is_some_and(|seen| now < seen + STAYS_RESIDENT) {
            return Ok(());
        }
        let is_resident =
            [span.start, span.end - 1].into_iter().all(|offset| self.read_from_memory(&mut [0], offset));
        if is_resident && self.integrity.as_ref().is_none_or(|it| it.has_checked(chunks_of(&span), now)) {
            *self.resident.lock() = is_whole.then_some(now);
            return Ok(());
        }
        let blob = self.clone();
        self.reads.run(move || blob.page_in(span, is_resident)).await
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

    fn page_in(&self, span: Range<u64>, is_resident: bool) -> io::Result<()> {
        if !is_resident {
            // Twice the span, so that the disk reads the next one while this one is sent.
            let ahead = NonZeroU64::new((span.end - span.start) * 2);
            let _ = rustix::fs::fadvise(&*self.file, span.start, ahead, Advice::WillNeed);
            self.integrity.iter().for_each(|it| *it.read_ahead.lock() = Some(Instant::now()));
        }
        let mut buffer = vec![0; self.size.min(CHUNK) as usize];
        for chunk in chunks_of(&span) {
            let start = chunk as u64 * CHUNK;
            let bytes = &mut buffer[..(self.size - start).min(CHUNK) as usize];
            let read = self.file.read_exact_at(bytes, start);
            match &self.integrity {
                None => read?,
                Some(it) if read.is_ok() && it.sums.matches(chunk, bytes) => {
                    it.checked.lock()[chunk] = Some(Instant::now())
                }
                Some(it) => {
                    (it.on_damage)();
                    return read.and(Err(io::Error::new(ErrorKind::InvalidData, "it is damaged")));
                }
            }
        }
        Ok(())
    }
}

impl AsFd for Blob {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
