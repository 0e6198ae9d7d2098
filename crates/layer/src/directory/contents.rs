//! Writes the contents of files that have been created, and then their attributes.
//!
//! Names must be created in the archive's order, but contents can be written in any. They are gathered in batches
//! for a second thread. When that thread is behind, or there is none, the caller writes the batch itself.

use std::{
    fs::File,
    os::{fd::AsFd, unix::fs::FileExt},
    sync::{
        Arc,
        atomic::Ordering::Relaxed,
        mpsc::{Receiver, SyncSender, TrySendError, sync_channel},
    },
    thread,
};

use bytes::Bytes;

use super::{
    attributes::Node,
    write_back::{self, WriteBack},
};
use crate::{
    Reason,
    archive::{Archive, Attributes},
    counters::Counters,
    declined::{Attempt, Result},
    limits::Quota,
};

const BATCH_LENGTH: usize = 32;

/// How many batches the thread may have, the one that it is writing included.
const IN_FLIGHT: usize = 3;

pub const MAX_OPEN_FILES: usize = (IN_FLIGHT + 1) * BATCH_LENGTH + write_back::KEPT;

/// Whoever writes its last piece sets its attributes.
struct OpenFile {
    file: Arc<File>,
    attributes: Attributes,
}

struct Piece {
    file: Arc<OpenFile>,
    offset: u64,
    bytes: Bytes,
}

type Batch = Vec<Piece>;

pub struct Contents<'a> {
    counters: &'a Counters,
    write_back: Option<WriteBack>,
    batch: Batch,
    /// A batch has pieces of only one chunk, which bounds the memory that batches hold on to.
    chunk: u64,
    writer: Option<Writer>,
}

impl<'a> Contents<'a> {
    pub fn new(with_thread: bool, write_back: Option<WriteBack>, counters: &'a Counters) -> Result<Self> {
        Ok(Self {
            counters,
            write_back,
            batch: Batch::new(),
            chunk: 0,
            writer: with_thread.then(Writer::start).transpose()?,
        })
    }

    /// Has the archive's current entry written to `file`, now or later.
    pub fn write(
        &mut self,
        file: File,
        attributes: Attributes,
        archive: &mut Archive,
        quota: &mut Quota<'_>,
    ) -> Result<()> {
        // Extended attributes can be large, so few files that have them may wait.
        let is_heavy =
            attributes.xattrs.iter().map(|(name, value)| 64 + name.len() + value.len()).sum::<usize>() > 1024;
        let (file, mut written_back) = (Arc::new(OpenFile { file: file.into(), attributes }), 0);
        while let Some((offset, bytes)) = archive.next_piece()? {
            quota.write(bytes.len() as u64)?;
            if self.batch.len() == BATCH_LENGTH || self.chunk != archive.current_chunk() {
                self.dispatch()?;
                self.chunk = archive.current_chunk();
            }
            let end = offset + bytes.len() as u64;
            self.batch.push(Piece { file: file.clone(), offset, bytes });
            // Whole pages only, or the next piece would have to wait for the last one.
            let span = written_back..end - end % write_back::STEP;
            if self.write_back.is_some() && !span.is_empty() {
                self.settle()?;
                written_back = span.end;
                self.write_back
                    .iter_mut()
                    .for_each(|it| it.add(&file.file, span.clone(), self.counters.read.load(Relaxed)));
            }
            self.publish(archive)?;
        }
        release(file)?;
        if is_heavy { self.settle() } else { Ok(()) }
    }

    /// Lets those who follow the layer's recipe see how far it has come, if that is due.
    pub fn publish(&mut self, archive: &mut Archive) -> Result<()> {
        if let Some(recipe) = archive.notes.recipe.as_mut().filter(|recipe| recipe.is_due()) {
            self.settle()?;
            recipe.publish();
        }
        Ok(())
    }

    /// Returns when every file so far is complete.
    pub fn settle(&mut self) -> Result<()> {
        write(std::mem::take(&mut self.batch))?;
        self.writer.as_mut().map_or(Ok(()), Writer::wait)
    }

    fn dispatch(&mut self) -> Result<()> {
        let batch = std::mem::replace(&mut self.batch, Batch::with_capacity(BATCH_LENGTH));
        match &mut self.writer {
            Some(writer) => writer.offer(batch)?.map_or(Ok(()), write),
            None => write(batch),
        }
    }
}

fn write(batch: Batch) -> Result<()> {
    batch.into_iter().try_for_each(|Piece { file, offset, bytes }| {
        file.file.write_all_at(&bytes, offset).or_cannot("write a file")?;
        release(file)
    })
}

fn release(file: Arc<OpenFile>) -> Result<()> {
    let Some(OpenFile { file, attributes }) = Arc::into_inner(file) else { return Ok(()) };
    Node::Open(file.as_fd()).set_all_but_times(&attributes)?;
    Node::Open(file.as_fd()).set_times(&attributes)
}

struct Writer {
    batches: SyncSender<Batch>,
    results: Receiver<Result<()>>,
    in_flight: usize,
}

impl Writer {
    fn start() -> Result<Self> {
        let (batches, inbox) = sync_channel(IN_FLIGHT);
        let (outbox, results) = sync_channel(IN_FLIGHT);
        let work = move || inbox.into_iter().try_for_each(|batch| outbox.send(write(batch)));
        thread::Builder::new().spawn(work).or_cannot("start a thread")?;
        Ok(Self { batches, results, in_flight: 0 })
    }

    /// Gives the batch back if the thread has enough to do.
    fn offer(&mut self, batch: Batch) -> Result<Option<Batch>> {
        for result in self.results.try_iter() {
            self.in_flight -= 1;
            result?;
        }
        if self.in_flight == IN_FLIGHT {
            return Ok(Some(batch));
        }
        if let Err(TrySendError::Full(batch) | TrySendError::Disconnected(batch)) =
            self.batches.try_send(batch)
        {
            return Ok(Some(batch));
        }
        self.in_flight += 1;
        Ok(None)
    }

    fn wait(&mut self) -> Result<()> {
        let died = |_| Reason::Failed.because("a thread of the extractor died");
        (0..std::mem::take(&mut self.in_flight)).try_for_each(|_| self.results.recv().map_err(died)?)
    }
}
