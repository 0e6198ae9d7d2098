//! From a layer's stream to its tar archive.
//!
//! gzip goes through zlib-rs. ISA-L is slightly faster but needs an assembler to build, and libdeflate cannot stream.

use std::{
    io::{self, BufRead, BufReader, Cursor, Read},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytesize::ByteSize;
use flate2::bufread::MultiGzDecoder;

use crate::{
    Compression, Declined, Format, KIB, MIB, Reason,
    counters::Counters,
    declined::{Attempt, Result},
};

/// The window of zstd's level 20. Only the two levels above it and `--long` use larger ones.
const MAX_WINDOW: u64 = 32 * MIB;

/// The largest window of zstd's levels up to 19. Later frames may need it even if the first does not.
pub const USUAL_WINDOW: u64 = 8 * MIB;

const INPUT_BUFFER: usize = 128 * KIB as usize;

/// The length of the longest zstd frame header.
const HEAD: u64 = 18;

impl Format {
    /// `None` for a foreign, encrypted or unknown layer.
    pub fn of(media_type: &str) -> Option<Self> {
        match media_type {
            "application/vnd.oci.image.layer.v1.tar" => Some(Self::Tar),
            "application/vnd.oci.image.layer.v1.tar+gzip"
            | "application/vnd.oci.image.layer.v1.tar+zstd"
            | "application/vnd.docker.image.rootfs.diff.tar"
            | "application/vnd.docker.image.rootfs.diff.tar.zstd"
            | "application/vnd.docker.image.rootfs.diff.tar.gzip" => Some(Self::Detect),
            _ => None,
        }
    }
}

/// Exactly `left` more bytes of a stream. Its errors carry a [`Declined`] through the decompressor.
struct Input<R> {
    stream: R,
    left: u64,
    /// Or fewer.
    may_end_early: bool,
    counters: Arc<Counters>,
}

impl<R: Read> Read for Input<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let failed = |detail| Err(io::Error::other(Reason::Stream.because(detail)));
        if self.left == 0 || buffer.is_empty() {
            return Ok(0);
        }
        match self.stream.by_ref().take(self.left).read(buffer) {
            Ok(0) if self.may_end_early => Ok(0),
            Ok(0) => failed(format!("the layer's stream ended {} bytes early", self.left)),
            Ok(length) => {
                self.left -= length as u64;
                self.counters.blob_hash.lock().iter_mut().for_each(|hash| hash.update(&buffer[..length]));
                self.counters.read.fetch_add(length as u64, Relaxed);
                Ok(length)
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Err(error),
            Err(error) => failed(format!("cannot read the layer's stream: {error}")),
        }
    }
}

/// Go refuses a longer name or comment in a gzip header, and so does containerd.
const LONGEST_GZIP_TEXT: usize = 511;

struct Gzip<R>(MultiGzDecoder<R>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let mut texts =
            self.0.header().into_iter().flat_map(|header| [header.filename(), header.comment()]).flatten();
        match texts.any(|text| text.len() > LONGEST_GZIP_TEXT) {
            true => Err(io::Error::other("a gzip header has too long a name or comment")),
            false => Ok(length),
        }
    }
}

/// The uncompressed form of `size` bytes of `stream`, and what their first bytes say that they are, if that is plain.
/// `reserve` is asked for the memory of a zstd window.
pub fn open(
    stream: impl Read + Send + 'static,
    size: u64,
    format: Format,
    counters: Arc<Counters>,
    reserve: impl FnOnce(u64) -> Result<()>,
) -> Result<(Box<dyn Read + Send>, Option<Compression>)> {
    let may_end_early = format == Format::Rebuilt;
    let mut input =
        Input { stream, left: if may_end_early { u64::MAX } else { size }, may_end_early, counters };
    let mut head = Vec::new();
    input.by_ref().take(HEAD).read_to_end(&mut head).map_err(read_failure)?;
    let input = BufReader::with_capacity(INPUT_BUFFER, Cursor::new(head.clone()).chain(input));
    let window = match (format, &head[..]) {
        (Format::Detect, [0x1f, 0x8b, 0x08, ..]) => {
            return Ok((Box::new(Gzip(MultiGzDecoder::new(input))), Some(Compression::Gzip)));
        }
        (Format::Detect, [0x28, 0xb5, 0x2f, 0xfd, header @ ..]) => zstd_window(header).unwrap_or(0),
        // A skippable zstd frame.
        (Format::Detect, [0x50..=0x5f, 0x2a, 0x4d, 0x18, _, _, _, _, ..]) => 0,
        _ => return Ok((Box::new(input), (!may_end_early).then_some(Compression::None))),
    };
    if window > MAX_WINDOW {
        let (window, limit) = (ByteSize(window), ByteSize(MAX_WINDOW));
        return Err(Reason::TooLarge.because(format_args!("the zstd window of {window} exceeds {limit}")));
    }
    let window = window.max(USUAL_WINDOW).next_power_of_two();
    reserve(window)?;
    // The first frame says nothing of later ones: that of zstd:chunked is tiny.
    let mut decoder = zstd::Decoder::with_buffer(input).or_cannot("start zstd")?;
    decoder.window_log_max(MAX_WINDOW.ilog2()).or_cannot("limit zstd's window")?;
    Ok((Box::new(decoder), (head[0] == 0x28).then_some(Compression::Zstd)))
}

/// What an error from the reader that [`open`] returned means.
pub fn read_failure(error: io::Error) -> Declined {
    let corrupt = |error| Reason::Corrupt.because(format_args!("cannot decompress the layer: {error}"));
    error.downcast().unwrap_or_else(corrupt)
}

/// Reads the window's size from what follows a frame's magic number (RFC 8878, 3.1.1.1).
fn zstd_window(header: &[u8]) -> Option<u64> {
    let (&descriptor, rest) = header.split_first()?;
    let single_segment = descriptor & 0x20 != 0;
    if !single_segment {
        let (exponent, mantissa) = (rest.first()? >> 3, rest.first()? & 7);
        return Some((8 + u64::from(mantissa)) << (7 + exponent));
    }
    // The window is the whole content, whose size follows the dictionary's ID.
    let size = rest.get([0, 1, 2, 4][usize::from(descriptor & 3)]..)?.get(..1 << (descriptor >> 6))?;
    Some(size.iter().rev().fold(0, |size, &byte| size << 8 | u64::from(byte)))
}
