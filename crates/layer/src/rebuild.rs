//! Puts a layer's archive together again from its files and its [recipe](crate::recipe).
//!
//! Each piece is checked before it leaves, so a file that has changed ends the stream and spoils nothing. The stream is in
//! the chunks of HTTP/1.1, so that one which ends early cannot pass for whole.

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, ErrorKind, Read, Write},
    os::{fd::BorrowedFd, unix::fs::FileExt},
    sync::atomic::Ordering::Relaxed,
    thread,
    time::Duration,
};

use crate::{
    KIB, Reason,
    counters::Counters,
    declined::{Attempt, Result},
    directory::Files,
    protocol::Rebuild,
    recipe::Step,
};

const CHUNK: usize = 256 * KIB as usize;
const LOOK_EVERY: Duration = Duration::from_millis(10);

pub fn rebuild(
    task: Rebuild,
    root: BorrowedFd<'_>,
    recipe: &File,
    out: &File,
    counters: &Counters,
) -> Result<()> {
    let changed =
        |error: io::Error| Reason::Corrupt.because(format_args!("the layer's files have changed: {error}"));
    let cut = |error: io::Error| Reason::Stream.because(format_args!("cannot send the archive: {error}"));
    let mut steps = BufReader::new(Tail { file: recipe, offset: 0, waits: task.follows });
    let mut out = BufWriter::with_capacity(CHUNK, Chunked { out, counters });
    let (mut files, mut file) = (Files::new(root), None);
    let (mut skip, mut buffer, mut piece) = (task.offset, Vec::new(), Vec::new());
    loop {
        if steps.buffer().is_empty() {
            out.flush().map_err(cut)?;
        }
        let bytes = match Step::decode(&mut steps, &mut buffer).map_err(changed)? {
            Step::Literal(bytes) => bytes,
            Step::File(path) => {
                file = Some(files.open(path).map_err(|declined| Reason::Corrupt.because(declined))?);
                continue;
            }
            Step::Piece { length, .. } if skip >= length.into() => {
                skip -= u64::from(length);
                continue;
            }
            Step::Piece { offset, length, crc } => {
                piece.resize(length as usize, 0);
                let file = file.as_ref().ok_or_else(|| changed(ErrorKind::NotFound.into()))?;
                file.read_exact_at(&mut piece, offset).map_err(changed)?;
                if crc32fast::hash(&piece) != crc {
                    return Err(changed(ErrorKind::InvalidData.into()));
                }
                &piece
            }
            Step::Abandoned => return Err(Reason::Unsupported.because("the layer cannot be rebuilt")),
            Step::End => {
                let mut out = out.into_inner().or_cannot("send the archive")?.out;
                return out.write_all(b"0\r\n\r\n").map_err(cut);
            }
        };
        let skipped = skip.min(bytes.len() as u64);
        skip -= skipped;
        out.write_all(&bytes[skipped as usize..]).map_err(cut)?;
    }
}

/// A file that others read too, and that may still be growing. The parent ends a wait that lasts.
struct Tail<'a> {
    file: &'a File,
    offset: u64,
    waits: bool,
}

impl Read for Tail<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.file.read_at(buffer, self.offset)?;
            self.offset += length as u64;
            if length > 0 || !self.waits || buffer.is_empty() {
                return Ok(length);
            }
            thread::park_timeout(LOOK_EVERY);
        }
    }
}

struct Chunked<'a> {
    out: &'a File,
    counters: &'a Counters,
}

impl Write for Chunked<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK)];
        if !chunk.is_empty() {
            [format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"]
                .iter()
                .try_for_each(|part| self.out.write_all(part))?;
        }
        self.counters.unpacked.fetch_add(chunk.len() as u64, Relaxed);
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
