//! GNU's three PAX formats for sparse files. containerd writes the holes out as zeros, and so do we.

use std::{collections::VecDeque, ops::Range};

use super::{
    Archive, BLOCK, corrupt,
    header::Header,
    pax::{Records, decimal},
};
use crate::{Declined, Reason, declined::Result};

/// A file's whole size, and the parts of it that the archive stores.
type SparseFile = (u64, VecDeque<Range<u64>>);

/// Returns `None` for an entry that is not sparse. A sparse one may get another name.
pub fn read(archive: &mut Archive, records: &Records<'_>, header: &mut Header) -> Result<Option<SparseFile>> {
    let numbers = match (records.get("GNU.sparse.major"), records.get("GNU.sparse.minor")) {
        (None, None) if records.sparse_numbers.is_empty() && records.get("GNU.sparse.map").is_none() => {
            return Ok(None);
        }
        (None, None) | (Some(b"0"), Some(b"0" | b"1")) => map_in_records(records)?,
        (Some(b"1"), Some(b"0")) => map_in_content(archive)?,
        _ => return Err(Reason::Unsupported.because("a sparse file has an unknown format")),
    };
    if let Some(name) = records.get("GNU.sparse.name") {
        header.name = name.to_vec();
    }
    let size = records.get("GNU.sparse.size").or(records.get("GNU.sparse.realsize"));
    let size = u64::try_from(size.map_or(Ok(header.size), decimal)?).map_err(|_| invalid())?;

    let (mut fragments, mut end, mut stored) = (VecDeque::new(), 0, 0);
    for &[offset, length] in numbers.as_chunks().0 {
        if offset < end || offset + length > size {
            return Err(invalid());
        }
        (end, stored) = (offset + length, stored + length);
        fragments.extend((length > 0).then_some(offset..end));
    }
    if header.flag != b'0' || stored != archive.stored {
        return Err(invalid());
    }
    Ok(Some((size, fragments)))
}

/// Versions 0.0 and 0.1.
fn map_in_records(records: &Records<'_>) -> Result<Vec<u64>> {
    let numbers: Vec<u64> = match records.get("GNU.sparse.map") {
        Some(map) if records.sparse_numbers.is_empty() => {
            map.split(|&byte| byte == b',').map(natural).collect::<Result<_>>()?
        }
        _ => records.sparse_numbers.iter().copied().map(natural).collect::<Result<_>>()?,
    };
    let count = natural(records.get("GNU.sparse.numblocks").unwrap_or_default())?;
    if numbers.len() as u64 == 2 * count { Ok(numbers) } else { Err(invalid()) }
}

/// Version 1.0 starts the content with whole blocks of lines: a count, and then so many pairs of numbers.
fn map_in_content(archive: &mut Archive) -> Result<Vec<u64>> {
    let (mut text, mut start) = (Vec::new(), 0);
    let mut next_line = || loop {
        if let Some(length) = text[start..].iter().position(|&byte| byte == b'\n') {
            start += length + 1;
            return natural(&text[start - length - 1..start - 1]);
        }
        if text.len() - start >= BLOCK {
            return Err(invalid());
        }
        archive.append_metadata(&mut text, BLOCK as u64)?;
    };
    (0..2 * next_line()?).map(|_| next_line()).collect()
}

/// Below 2^63, so that the sum of two cannot overflow.
fn natural(digits: &[u8]) -> Result<u64> {
    decimal(digits)?.try_into().map_err(|_| invalid())
}

fn invalid() -> Declined {
    corrupt("a sparse file has an invalid map")
}
