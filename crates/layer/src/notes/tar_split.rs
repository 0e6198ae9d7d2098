//! The tar-split file from which containers/storage puts a layer's archive together: gzipped lines of JSON, in which
//! stretches of the archive alternate with the names of its entries.

use std::{fs::File, io::BufWriter};

use base64::{Engine, prelude::BASE64_STANDARD};
use crc_fast::{CrcAlgorithm, Digest};
use flate2::{Compression, write::GzEncoder};
use serde::Serialize;

use crate::{
    MIB,
    declined::{Attempt, Result},
    protocol,
};

const WRITE: &str = "write the tar-split file";
const FILE: u8 = 1;
const SEGMENT: u8 = 2;

#[derive(Default, Serialize)]
struct Line<'a> {
    #[serde(rename = "type")]
    kind: u8,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    /// For a name that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    name_raw: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<u64>,
    /// A segment's bytes, or the checksum of a file that has any.
    payload: Option<String>,
    position: u64,
}

pub struct TarSplit {
    out: BufWriter<GzEncoder<File>>,
    lines: u64,
    segment: Vec<u8>,
    /// The name of the entry whose content is being read, and of that content the size and the checksum so far.
    entry: Option<Vec<u8>>,
    size: u64,
    crc: Digest,
}

impl TarSplit {
    pub fn new(file: File) -> Self {
        let (out, crc) = (
            BufWriter::new(GzEncoder::new(file, Compression::fast())),
            Digest::new(CrcAlgorithm::Crc64GoIso),
        );
        Self { out, lines: 0, segment: Vec::new(), entry: None, size: 0, crc }
    }

    pub fn literal(&mut self, bytes: &[u8]) -> Result<()> {
        self.end_entry()?;
        self.segment.extend(bytes);
        if self.segment.len() as u64 >= MIB { self.end_segment() } else { Ok(()) }
    }

    pub fn entry(&mut self, name: &[u8]) -> Result<()> {
        self.entry = Some(name.into());
        self.end_segment()
    }

    pub fn content(&mut self, bytes: &[u8]) {
        self.size += bytes.len() as u64;
        self.crc.update(bytes);
    }

    pub fn finish(mut self) -> Result<()> {
        self.end_entry()?;
        self.end_segment()?;
        self.out.into_inner().or_cannot(WRITE)?.finish().map(drop).or_cannot(WRITE)
    }

    fn end_entry(&mut self) -> Result<()> {
        let Some(name) = self.entry.take() else { return Ok(()) };
        let (size, crc) =
            (Some(std::mem::take(&mut self.size)).filter(|size| *size > 0), self.crc.finalize_reset());
        let text = str::from_utf8(&name).ok();
        self.write(Line {
            kind: FILE,
            name: text,
            name_raw: text.is_none().then(|| BASE64_STANDARD.encode(&name)),
            size,
            payload: size.map(|_| BASE64_STANDARD.encode(crc.to_be_bytes())),
            ..Line::default()
        })
    }

    fn end_segment(&mut self) -> Result<()> {
        if self.segment.is_empty() {
            return Ok(());
        }
        let payload = Some(BASE64_STANDARD.encode(std::mem::take(&mut self.segment)));
        self.write(Line { kind: SEGMENT, payload, ..Line::default() })
    }

    fn write(&mut self, line: Line<'_>) -> Result<()> {
        self.lines += 1;
        protocol::send(&mut self.out, &Line { position: self.lines - 1, ..line }).or_cannot(WRITE)
    }
}
