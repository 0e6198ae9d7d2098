//! The block that opens each entry, in the V7, USTAR, STAR and GNU formats.

use std::ops::Range;

use super::{Attributes, BLOCK, Kind, Time, corrupt};
use crate::{Reason, declined::Result};

const CHECKSUM: Range<usize> = 148..156;

pub const NANOS_PER_SECOND: i128 = 1_000_000_000;

/// The fields as the archive states them, which extended headers may still replace.
pub struct Header {
    pub flag: u8,
    pub name: Vec<u8>,
    pub link: Vec<u8>,
    pub size: i64,
    pub uid: i64,
    pub gid: i64,
    /// In nanoseconds since 1970.
    pub modified: i128,
    pub accessed: Option<i128>,
    mode: i64,
    device: (i64, i64),
}

impl Header {
    pub fn parse(block: &[u8; BLOCK]) -> Result<Self> {
        verify_checksum(block)?;
        let field = |range: Range<usize>| number(&block[range]);
        let time = |range| field(range).map(|seconds| i128::from(seconds) * NANOS_PER_SECOND);
        let mut header = Self {
            flag: block[156],
            name: text(&block[..100]).to_vec(),
            link: text(&block[157..257]).to_vec(),
            mode: field(100..108)?,
            uid: field(108..116)?,
            gid: field(116..124)?,
            size: field(124..136)?,
            modified: time(136..148)?,
            accessed: None,
            device: (0, 0),
        };
        // The time of the last change cannot be set, but it must be valid.
        let prefix = match (&block[257..263], &block[263..265], &block[508..]) {
            (b"ustar\0", _, b"tar\0") => {
                header.accessed = Some(time(476..488)?);
                time(488..500)?;
                text(&block[345..476])
            }
            (b"ustar\0", _, _) => text(&block[345..500]),
            (b"ustar ", b" \0", _) => {
                // Where these are not numbers, Go guesses that they are the start of a name. We decline.
                header.accessed = (block[345] != 0).then(|| time(345..357)).transpose()?;
                (block[357] != 0).then(|| time(357..369)).transpose()?;
                &[]
            }
            _ => return Ok(header),
        };
        header.device = (field(329..337)?, field(337..345)?);
        if !prefix.is_empty() {
            header.name = [prefix, b"/", &header.name].concat();
        }
        Ok(header)
    }

    /// How many bytes follow the header. Links, devices and directories have none, whatever their size says.
    pub fn stored_size(&self) -> Result<u64> {
        match self.flag {
            b'1'..=b'6' => Ok(0),
            _ => u64::try_from(self.size).map_err(|_| corrupt("an entry has a negative size")),
        }
    }

    pub fn kind(&self) -> Result<Kind> {
        Ok(match self.flag {
            b'0' => Kind::File,
            b'1' => Kind::HardLink(self.link.clone()),
            b'2' => Kind::Symlink(self.link.clone()),
            b'3' => Kind::CharacterDevice(self.device()?),
            b'4' => Kind::BlockDevice(self.device()?),
            b'5' => Kind::Directory,
            b'6' => Kind::Fifo,
            // These include GNU's old sparse files.
            flag => {
                let detail = format!("containerd does not extract entries of type '{}'", flag.escape_ascii());
                return Err(Reason::Unsupported.because(detail));
            }
        })
    }

    pub fn attributes(&self, xattrs: Vec<(Vec<u8>, Vec<u8>)>) -> Result<Attributes> {
        // To `chown`, the largest ID means "unchanged".
        let id = |id: i64| {
            let valid = u32::try_from(id).ok().filter(|&id| id != u32::MAX);
            valid.ok_or_else(|| Reason::Unsupported.because(format_args!("{id} is not a user or group ID")))
        };
        let accessed = self.accessed.map_or(self.modified, |accessed| accessed.max(self.modified));
        Ok(Attributes {
            uid: id(self.uid)?,
            gid: id(self.gid)?,
            mode: (self.mode & 0o7777) as u32,
            accessed: bounded(accessed)?,
            modified: bounded(self.modified)?,
            xattrs,
        })
    }

    /// Linux has 12 bits for the major number and 20 for the minor. containerd's versions differ on larger ones.
    fn device(&self) -> Result<u64> {
        match self.device {
            (major @ 0..0x1000, minor @ 0..0x10_0000) => Ok(rustix::fs::makedev(major as u32, minor as u32)),
            (major, minor) => {
                Err(Reason::Unsupported.because(format_args!("{major}:{minor} is not a device")))
            }
        }
    }
}

/// containerd turns a time before 1970 or after 2262 into 1970.
fn bounded(time: i128) -> Result<Time> {
    // Go's own arithmetic overflows near the ends of 64 bits of seconds.
    if (time / NANOS_PER_SECOND).abs() > 1 << 62 {
        return Err(Reason::Unsupported.because("a time is out of range"));
    }
    Ok(Time::try_from(time).map_or(0, |time| time.max(0)))
}

/// The sum of the block's bytes, with spaces in place of the checksum. Some old programs summed signed bytes.
fn verify_checksum(block: &[u8; BLOCK]) -> Result<()> {
    let sum = |value: fn(u8) -> i32| {
        let of = |bytes: &[u8]| bytes.iter().map(|&byte| value(byte)).sum::<i32>();
        Some(i64::from(of(block) - of(&block[CHECKSUM]) + of(b"        ")))
    };
    let stated = octal(&block[CHECKSUM]);
    if stated == sum(i32::from) || stated == sum(|byte| byte.cast_signed().into()) {
        return Ok(());
    }
    Err(corrupt("a header has a wrong checksum"))
}

/// The bytes before the first zero.
pub fn text(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Octal digits or, if the top bit is set, a big-endian number in two's complement.
fn number(field: &[u8]) -> Result<i64> {
    let number = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            let top = i128::from((first << 1).cast_signed() >> 1);
            rest.iter().fold(top, |number, &byte| number << 8 | i128::from(byte)).try_into().ok()
        }
        _ => octal(field),
    };
    number.ok_or_else(|| corrupt("a header has an invalid number"))
}

fn octal(mut field: &[u8]) -> Option<i64> {
    while let [b' ' | 0, rest @ ..] | [rest @ .., b' ' | 0] = field {
        field = rest;
    }
    text(field).iter().try_fold(0, |number, digit| match digit {
        b'0'..=b'7' => Some(number << 3 | i64::from(digit - b'0')),
        _ => None,
    })
}
