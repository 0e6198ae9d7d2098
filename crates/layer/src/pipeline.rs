//! Runs the stages of an extraction side by side: inflating, hashing, creating files and writing them.
//!
//! The stages pass on the same immutable chunks, so the files are made from the very bytes that were hashed.
//! With fewer threads than stages, neighbouring stages share a thread.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::BorrowedFd,
    sync::{Arc, atomic::Ordering::Relaxed, mpsc::sync_channel},
    thread,
    time::Duration,
};

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use nearpull_oci::Digest;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

use crate::{
    MIB, Reason, Stages,
    archive::{Archive, Chunks},
    counters::Counters,
    declined::{Attempt, Result},
    decompress, directory, limits,
    notes::Notes,
    protocol::{Compression, Extract, Format, Rules, StorageFacts, Summary},
};

pub const STAGES: usize = 4;

/// Large, since each hand-over may wake a thread. At most eleven chunks exist: one in each of the first three
/// stages, four in the queues below, and four that are waiting to be written.
const CHUNK: usize = MIB as usize;

/// How many chunks may wait for the hash, and how many for their files. The time that files take varies most.
const INFLATED_QUEUE: usize = 1;
const HASHED_QUEUE: usize = 3;

/// Extracts `stream` into `root`. After an error, a thread may still be waiting for the stream.
pub fn extract(
    job: Extract,
    stream: impl Read + Send + 'static,
    root: BorrowedFd<'_>,
    (journal, notes): (&File, Notes),
    counters: &Arc<Counters>,
    reserve: impl FnOnce(u64) -> Result<()>,
) -> Result<Summary> {
    *counters.blob_hash.lock() = (job.rules == Rules::ContainersStorage).then(|| Context::new(&SHA256));
    let (archive, compression) = decompress::open(stream, job.size, job.format, counters.clone(), reserve)?;
    if job.rules == Rules::ContainersStorage && job.format != Format::Rebuilt && compression.is_none() {
        return Err(Reason::Unsupported
            .because("containers/storage does not know zstd that starts with a skippable frame"));
    }
    counters.blob_hash.lock().take_if(|_| compression.is_none_or(|it| it == Compression::None));
    let hash = Arc::new(Mutex::new(Context::new(&SHA256)));
    let chunks =
        on_own_thread(job.threads >= 3, INFLATED_QUEUE, inflate(archive, job.size, counters.clone()))?;
    let chunks =
        on_own_thread(job.threads >= 2, HASHED_QUEUE, hashed(chunks, hash.clone(), counters.clone()))?;

    let mut archive = Archive::new(chunks, notes);
    let (has_unlisted_parents, facts) = match job.creates_files {
        true => directory::fill(root, journal, &mut archive, job, job.threads >= 4, counters)?,
        false => Default::default(),
    };
    // The diffID also covers whatever follows the archive's end.
    let has_recipe = archive.drain()?;

    let finish = |hash: Context| {
        format!("sha256:{}", hex::encode(hash.finish()))
            .parse()
            .map_err(|error| Reason::Failed.because(error))
    };
    let diff_id: Digest = finish(hash.lock().clone())?;
    let compressed = counters.blob_hash.lock().take().map(finish).transpose()?;
    let blob = compression.map(|compression| (compressed.unwrap_or(diff_id.clone()), compression));
    let (inflate, hash) = (*counters.inflating.lock(), *counters.hashing.lock());
    let create = cpu_time(ClockId::ProcessCPUTime).saturating_sub(inflate + hash);
    Ok(Summary {
        diff_id,
        totals: counters.progress(),
        cpu: Stages { inflate, hash, create },
        has_unlisted_parents,
        has_recipe,
        facts: StorageFacts { blob: blob.filter(|_| job.rules == Rules::ContainersStorage), ..facts },
    })
}

fn inflate(mut archive: Box<dyn Read + Send>, size: u64, counters: Arc<Counters>) -> Chunks {
    let pool = Pool::default();
    let mut next = move || {
        let mut buffer = Buffer::from(&pool);
        let length = timed(&counters.inflating, || fill(&mut archive, &mut buffer.bytes));
        let length = length.map_err(decompress::read_failure)?;
        let unpacked = counters.unpacked.fetch_add(length as u64, Relaxed) + length as u64;
        limits::check_growth(size, unpacked)?;
        Ok((length > 0).then(|| Bytes::from_owner(buffer).slice(..length)))
    };
    Box::new(std::iter::from_fn(move || next().transpose()).fuse())
}

/// Reads until the buffer is full or the reader ends.
fn fill(reader: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut length = 0;
    while length < buffer.len() {
        match reader.read(&mut buffer[length..]) {
            Ok(0) => break,
            Ok(more) => length += more,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(length)
}

fn hashed(chunks: Chunks, hash: Arc<Mutex<Context>>, counters: Arc<Counters>) -> Chunks {
    Box::new(chunks.inspect(move |chunk| {
        if let Ok(chunk) = chunk {
            timed(&counters.hashing, || hash.lock().update(chunk));
        }
    }))
}

/// If `wanted`, has a new thread produce the chunks ahead of their use.
fn on_own_thread(wanted: bool, queue: usize, mut chunks: Chunks) -> Result<Chunks> {
    if !wanted {
        return Ok(chunks);
    }
    let (sender, receiver) = sync_channel(queue);
    let produce = move || {
        loop {
            let next = chunks.next();
            let more = matches!(next, Some(Ok(_)));
            if sender.send(next).is_err() || !more {
                break;
            }
        }
    };
    thread::Builder::new().spawn(produce).or_cannot("start a thread")?;
    // The end is a message of its own, so that a thread's death cannot pass for it.
    let died = |_| Some(Err(Reason::Failed.because("a thread of the extractor died")));
    Ok(Box::new(std::iter::from_fn(move || receiver.recv().unwrap_or_else(died)).fuse()))
}

fn timed<T>(total: &Mutex<Duration>, work: impl FnOnce() -> T) -> T {
    let start = cpu_time(ClockId::ThreadCPUTime);
    let result = work();
    *total.lock() += cpu_time(ClockId::ThreadCPUTime).saturating_sub(start);
    result
}

fn cpu_time(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}

/// Buffers that no stage needs any longer. The queues between the stages bound how many there are.
type Pool = Arc<Mutex<Vec<Vec<u8>>>>;

/// Returns to its pool when dropped, which saves faulting in new pages for every chunk.
struct Buffer {
    bytes: Vec<u8>,
    pool: Pool,
}

impl From<&Pool> for Buffer {
    fn from(pool: &Pool) -> Self {
        let used = pool.lock().pop();
        Self { bytes: used.unwrap_or_else(|| vec![0; CHUNK]), pool: pool.clone() }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.lock().push(std::mem::take(&mut self.bytes));
    }
}
