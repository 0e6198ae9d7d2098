//! PAX extended headers: records of the form `LENGTH KEY=VALUE\n` that replace fields of the next header.

use std::collections::BTreeMap;

use super::{
    corrupt,
    header::{Header, NANOS_PER_SECOND},
};
use crate::{Reason, declined::Result};

/// Attributes wait in memory until their file is written.
const MAX_XATTRS: usize = 128;

#[derive(Default)]
pub struct Records<'a> {
    /// Of several records with one key, the last counts.
    values: BTreeMap<&'a [u8], &'a [u8]>,
    /// The offsets and lengths, in turn, that version 0.0 of the sparse format lists under repeated keys.
    pub sparse_numbers: Vec<&'a [u8]>,
}

impl<'a> Records<'a> {
    pub fn parse(mut content: &'a [u8]) -> Result<Self> {
        let mut records = Self::default();
        while !content.is_empty() {
            let record = split_record(&mut content).and_then(|(key, value)| records.insert(key, value));
            record.ok_or_else(|| corrupt("a PAX record is malformed"))?;
        }
        Ok(records)
    }

    fn insert(&mut self, key: &'a [u8], value: &'a [u8]) -> Option<()> {
        let offset_is_next = self.sparse_numbers.len().is_multiple_of(2);
        match key {
            b"path" | b"linkpath" | b"uname" | b"gname" if value.contains(&0) => return None,
            b"GNU.sparse.offset" | b"GNU.sparse.numbytes" => {
                if offset_is_next != (key == b"GNU.sparse.offset") || value.contains(&b',') {
                    return None;
                }
                self.sparse_numbers.push(value);
            }
            _ if key.is_empty() || key.contains(&0) => return None,
            _ => drop(self.values.insert(key, value)),
        }
        Some(())
    }

    /// An empty value counts as none.
    pub fn get(&self, key: &str) -> Option<&'a [u8]> {
        self.values.get(key.as_bytes()).copied().filter(|value| !value.is_empty())
    }

    pub fn apply(&self, header: &mut Header) -> Result<()> {
        for (&key, &value) in self.values.iter().filter(|(_, value)| !value.is_empty()) {
            match key {
                b"path" => header.name = value.to_vec(),
                b"linkpath" => header.link = value.to_vec(),
                b"uid" => header.uid = decimal(value)?,
                b"gid" => header.gid = decimal(value)?,
                b"size" => header.size = decimal(value)?,
                b"mtime" => header.modified = time(value)?,
                b"atime" => header.accessed = Some(time(value)?),
                b"ctime" => drop(time(value)?),
                _ => {}
            }
        }
        Ok(())
    }

    /// The names and values of the extended attributes. Here an empty value is a value.
    pub fn xattrs(&self) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let xattrs = self.values.iter().filter_map(|(key, value)| {
            key.strip_prefix(b"SCHILY.xattr.").map(|name| (name.to_vec(), value.to_vec()))
        });
        let xattrs: Vec<_> = xattrs.take(MAX_XATTRS + 1).collect();
        if xattrs.len() > MAX_XATTRS {
            return Err(Reason::TooLarge.because(format!("a file has over {MAX_XATTRS} extended attributes")));
        }
        Ok(xattrs)
    }
}

/// Takes the first record from `content`. Its length counts the whole record, so a value may hold newlines.
fn split_record<'a>(content: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let (digits, _) = split_once(content, b' ')?;
    let record = content.split_off(..usize::try_from(decimal(digits).ok()?).ok()?)?;
    split_once(record.get(digits.len() + 1..)?.strip_suffix(b"\n")?, b'=')
}

fn split_once(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

pub fn decimal(digits: &[u8]) -> Result<i64> {
    let number = str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok());
    number.ok_or_else(|| corrupt("a PAX record has an invalid number"))
}

/// Seconds with an optional fraction, as nanoseconds.
fn time(value: &[u8]) -> Result<i128> {
    let (seconds, fraction) = split_once(value, b'.').unwrap_or((value, b""));
    if !fraction.iter().all(u8::is_ascii_digit) {
        return Err(corrupt("a PAX record has an invalid time"));
    }
    let digits = fraction.iter().chain(&[b'0'; 9]).take(9);
    let nanos = digits.fold(0, |nanos, digit| nanos * 10 + i128::from(digit - b'0'));
    Ok(i128::from(decimal(seconds)?) * NANOS_PER_SECOND
        + if value.starts_with(b"-") { -nanos } else { nanos })
}
