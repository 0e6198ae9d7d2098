//! Reads tar archives the way Go's `archive/tar` does, since that is what containerd uses.
//!
//! Readers of tar disagree about which extended header wins, about the size of entries that have no content, and
//! about where an archive ends. An archive that two readers see differently would put different files under one
//! diffID, so no general tar library will do here. This one accepts a subset of what Go accepts.

mod header;
mod pax;
mod sparse;

use std::{collections::VecDeque, ops::Range};

use bytes::{Buf, Bytes};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use self::{header::Header, pax::Records};
use crate::{Declined, KIB, Reason, declined::Result, notes::Notes};

/// Consecutive parts of the archive, none of them empty. The first error ends it.
pub type Chunks = Box<dyn Iterator<Item = Result<Bytes>> + Send>;

const BLOCK: usize = 512;

/// The limit for a PAX header, a long name or a sparse map, each of which is held in memory.
const MAX_METADATA: u64 = 128 * KIB;

/// How many bytes of a sparse file's hole are returned at a time.
const HOLE_PIECE: u64 = 64 * KIB;

pub struct Entry {
    pub name: Vec<u8>,
    pub kind: Kind,
    /// The length of a file's content, holes included.
    pub size: u64,
    pub attributes: Attributes,
    /// The size that its header gives is not what follows it: it is sparse, or has a size and is no file.
    pub has_odd_size: bool,
    /// Its header has a time before 1970 or after 2262, for which `attributes` has zero.
    pub has_odd_time: bool,
}

#[derive(PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    CharacterDevice(u64),
    BlockDevice(u64),
    Fifo,
    /// Go returns a global PAX header as an entry, and applies none of its records to later ones.
    GlobalHeader,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Attributes {
    pub uid: u32,
    pub gid: u32,
    /// Permissions, with the setuid, setgid and sticky bits.
    pub mode: u32,
    pub accessed: Time,
    pub modified: Time,
    #[serde(skip)]
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// Nanoseconds since 1970.
pub type Time = i64;

pub struct Archive {
    pub notes: Notes,
    chunks: Chunks,
    chunk: Bytes,
    chunks_taken: u64,
    /// How much of the current entry's stored content is unread, and the padding after it.
    stored: u64,
    padding: u64,
    /// The unread part of the current file, and the parts of it that are stored. The rest are holes.
    unread: Range<u64>,
    fragments: VecDeque<Range<u64>>,
    zeros: Bytes,
}

impl Archive {
    pub fn new(chunks: Chunks, notes: Notes) -> Self {
        Self {
            notes,
            chunks,
            chunk: Bytes::new(),
            chunks_taken: 0,
            stored: 0,
            padding: 0,
            unread: 0..0,
            fragments: VecDeque::new(),
            zeros: vec![0; HOLE_PIECE as usize].into(),
        }
    }

    /// Skips what is left of the current entry, and returns the next one.
    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        let (mut extended, mut long_name, mut long_link) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(mut header) = self.next_header()? {
            self.expect_content(header.stored_size()?);
            match header.flag {
                b'x' => {
                    extended = self.metadata()?;
                    // Go refuses a malformed header even if the next one replaces it.
                    Records::parse(&extended)?;
                }
                b'L' => long_name = header::text(&self.metadata()?).to_vec(),
                b'K' => long_link = header::text(&self.metadata()?).to_vec(),
                b'g' => return self.global_header(header).map(Some),
                _ => {
                    let records = Records::parse(&extended)?;
                    records.apply(&mut header)?;
                    for (long, field) in [(long_name, &mut header.name), (long_link, &mut header.link)] {
                        if !long.is_empty() {
                            *field = long;
                        }
                    }
                    return self.entry(header, &records).map(Some);
                }
            }
        }
        Ok(None)
    }

    /// The next piece of the current file, and its offset.
    pub fn next_piece(&mut self) -> Result<Option<(u64, Bytes)>> {
        let Range { start, end } = self.unread;
        if start == end {
            return Ok(None);
        }
        while self.fragments.pop_front_if(|fragment| fragment.end <= start).is_some() {}
        let fragment = self.fragments.front().cloned().unwrap_or(end..end);
        let piece = if start < fragment.start {
            self.zeros.slice(..(fragment.start - start).min(HOLE_PIECE) as usize)
        } else {
            let piece = self.take_stored(fragment.end - start)?;
            self.notes.content(start, &piece);
            piece
        };
        self.unread.start += piece.len() as u64;
        Ok(Some((start, piece)))
    }

    /// Identifies the chunk that the latest piece keeps in memory.
    pub fn current_chunk(&self) -> u64 {
        self.chunks_taken
    }

    /// Reads the stream to its end, and returns whether there is a whole recipe.
    pub fn drain(mut self) -> Result<bool> {
        self.notes.literal(&self.chunk)?;
        self.chunks.try_for_each(|chunk| self.notes.literal(&chunk?))?;
        self.notes.finish()
    }

    fn entry(&mut self, mut header: Header, records: &Records<'_>) -> Result<Entry> {
        // Archives older than POSIX mark a directory by its name alone.
        if header.flag == 0 {
            header.flag = if header.name.ends_with(b"/") { b'5' } else { b'0' };
        }
        let mut size = header.stored_size()?;
        self.expect_content(size);
        let sparse = sparse::read(self, records, &mut header)?;
        let has_odd_size = sparse.is_some() || u64::try_from(header.size) != Ok(size);
        match sparse {
            Some(file) => (size, self.fragments) = file,
            None => {
                self.fragments.clear();
                self.fragments.push_back(0..size);
            }
        }
        self.unread = 0..size;
        let described = header.kind().and_then(|kind| Ok((kind, header.attributes(records.xattrs()?)?)));
        let (kind, attributes) = described.map_err(|declined| declined.at(&header.name))?;
        self.notes.entry(&header.name)?;
        let mut times = header.accessed.into_iter().chain([header.modified]);
        let has_odd_time = times.any(|time| !Time::try_from(time).is_ok_and(|time| time >= 0));
        Ok(Entry { name: header.name, kind, size, attributes, has_odd_size, has_odd_time })
    }

    fn global_header(&mut self, header: Header) -> Result<Entry> {
        // Whether Go renames the entry depends on the order in which it happens to visit the records.
        if Records::parse(&self.metadata()?)?.get("path").is_some() {
            return Err(Reason::Unsupported.because("a global PAX header has a path"));
        }
        self.unread = 0..0;
        Ok(Entry {
            name: header.name,
            kind: Kind::GlobalHeader,
            size: 0,
            attributes: Attributes::default(),
            has_odd_size: true,
            has_odd_time: false,
        })
    }

    /// Go lets an archive end after two blocks of zeros, after one or none, and within an entry's padding.
    fn next_header(&mut self) -> Result<Option<Header>> {
        while self.stored > 0 {
            self.take_literal(self.stored)?;
        }
        let mut block = [0; BLOCK];
        let padding = std::mem::take(&mut self.padding) as usize;
        if self.copy(&mut block[..padding])? < padding || !self.read_block(&mut block)? {
            return Ok(None);
        }
        if block != [0; BLOCK] {
            return Header::parse(&block).map(Some);
        }
        if self.read_block(&mut block)? && block != [0; BLOCK] {
            return Err(corrupt("a header follows a block of zeros"));
        }
        Ok(None)
    }

    fn expect_content(&mut self, size: u64) {
        self.stored = size;
        self.padding = size.wrapping_neg() % BLOCK as u64;
    }

    /// The whole content of an entry that describes another.
    fn metadata(&mut self) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        self.append_metadata(&mut content, self.stored)?;
        Ok(content)
    }

    fn append_metadata(&mut self, content: &mut Vec<u8>, length: u64) -> Result<()> {
        let end = content.len() as u64 + length;
        if end > MAX_METADATA {
            let limit = ByteSize(MAX_METADATA);
            return Err(Reason::TooLarge.because(format_args!("an extended tar header exceeds {limit}")));
        }
        while (content.len() as u64) < end {
            content.extend_from_slice(&self.take_literal(end - content.len() as u64)?);
        }
        Ok(())
    }

    /// Like [`Self::take_stored`], for bytes that go into no file.
    fn take_literal(&mut self, most: u64) -> Result<Bytes> {
        let bytes = self.take_stored(most)?;
        self.notes.literal(&bytes).map(|()| bytes)
    }

    /// Between one and `most` bytes of the current entry's stored content.
    fn take_stored(&mut self, most: u64) -> Result<Bytes> {
        if self.stored == 0 || !self.refill()? {
            return Err(corrupt("an entry ends early"));
        }
        let length = most.min(self.stored).min(self.chunk.len() as u64);
        self.stored -= length;
        Ok(self.chunk.split_to(length as usize))
    }

    /// Returns false if the stream has ended.
    fn read_block(&mut self, block: &mut [u8; BLOCK]) -> Result<bool> {
        match self.copy(block)? {
            0 => Ok(false),
            BLOCK => Ok(true),
            _ => Err(corrupt("it ends within a header")),
        }
    }

    /// Fills `buffer` unless the stream ends first, and returns the number of bytes.
    fn copy(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut length = 0;
        while length < buffer.len() && self.refill()? {
            let more = self.chunk.len().min(buffer.len() - length);
            self.chunk.copy_to_slice(&mut buffer[length..length + more]);
            length += more;
        }
        if length > 0 {
            self.notes.literal(&buffer[..length])?;
        }
        Ok(length)
    }

    /// Returns false if the stream has ended.
    fn refill(&mut self) -> Result<bool> {
        if self.chunk.is_empty() {
            self.chunk = self.chunks.next().transpose()?.unwrap_or_default();
            self.chunks_taken += 1;
        }
        Ok(!self.chunk.is_empty())
    }
}

fn corrupt(detail: &str) -> Declined {
    Reason::Corrupt.because(format_args!("the layer is not a valid tar archive: {detail}"))
}
