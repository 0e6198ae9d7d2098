//! A layer's recipe: all that it takes, beside the layer's files, to rebuild its archive byte for byte.
//!
//! It is a series of steps, each a tag and its fields, with numbers in little-endian order. It grows while the layer is
//! extracted, and names only what is in the files by then, so a layer can be rebuilt as it arrives.

use std::io::{self, ErrorKind, Read};

use crate::MIB;

pub const LONGEST_STEP: usize = MIB as usize;

#[derive(Debug, PartialEq, Eq)]
pub enum Step<'a> {
    /// Headers, padding, and whatever else is in no file.
    Literal(&'a [u8]),
    /// The path of the file that the next pieces are from.
    File(&'a [u8]),
    Piece {
        offset: u64,
        length: u32,
        crc: u32,
    },
    /// The archive was whole, and had its diffID.
    End,
    /// The rest cannot be rebuilt.
    Abandoned,
}

impl<'a> Step<'a> {
    pub fn encode(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Literal(bytes) | Self::File(bytes) => {
                out.push(if matches!(self, Self::File(_)) { b'F' } else { b'L' });
                out.extend((bytes.len() as u32).to_le_bytes());
                out.extend(bytes);
            }
            Self::Piece { offset, length, crc } => {
                out.push(b'P');
                out.extend(
                    offset.to_le_bytes().into_iter().chain(length.to_le_bytes()).chain(crc.to_le_bytes()),
                );
            }
            Self::End => out.push(b'E'),
            Self::Abandoned => out.push(b'A'),
        }
    }

    pub fn decode(input: &mut impl Read, buffer: &'a mut Vec<u8>) -> io::Result<Self> {
        let length = |input: &mut _| match u32::from_le_bytes(field(input)?) {
            length if length as usize <= LONGEST_STEP => Ok(length),
            _ => Err(io::Error::from(ErrorKind::InvalidData)),
        };
        match field(input)? {
            [tag @ (b'L' | b'F')] => {
                buffer.resize(length(input)? as usize, 0);
                input.read_exact(buffer)?;
                Ok(if tag == b'F' { Self::File(buffer) } else { Self::Literal(buffer) })
            }
            [b'P'] => Ok(Self::Piece {
                offset: u64::from_le_bytes(field(input)?),
                length: length(input)?,
                crc: u32::from_le_bytes(field(input)?),
            }),
            [b'E'] => Ok(Self::End),
            [b'A'] => Ok(Self::Abandoned),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }
}

fn field<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}
