//! A CRC-32 of each chunk of a blob, taken while the blob is hashed. With them, damage on the disk is found before
//! any of it is sent. They follow from the digest, so they hold for every copy of the blob.

use std::ops::Range;

use bytes::Bytes;

pub const CHUNK: u64 = 256 << 10;

#[derive(Debug, PartialEq, Eq)]
pub struct Checksums(Vec<u32>);

/// Takes a blob's bytes in order.
#[derive(Default)]
pub struct Summer {
    done: Vec<u32>,
    current: crc32fast::Hasher,
    filled: u64,
}

/// The chunks that hold `span`, which is not empty.
pub fn chunks_of(span: &Range<u64>) -> Range<usize> {
    (span.start / CHUNK) as usize..span.end.div_ceil(CHUNK) as usize
}

impl Summer {
    pub fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min((CHUNK - self.filled) as usize));
            self.current.update(part);
            self.filled = (self.filled + part.len() as u64) % CHUNK;
            if self.filled == 0 {
                self.done.push(std::mem::take(&mut self.current).finalize());
            }
            bytes = rest;
        }
    }

    pub fn finish(mut self) -> Checksums {
        self.done.extend((self.filled > 0).then(|| self.current.finalize()));
        Checksums(self.done)
    }
}

impl Checksums {
    pub fn are_for(&self, size: u64) -> bool {
        self.0.len() as u64 == size.div_ceil(CHUNK)
    }

    pub fn matches(&self, chunk: usize, bytes: &[u8]) -> bool {
        self.0.get(chunk) == Some(&crc32fast::hash(bytes))
    }

    /// Each sum in little-endian order, and then the sum of those bytes.
    pub fn encode(&self) -> Vec<u8> {
        let mut file = Vec::from_iter(self.0.iter().flat_map(|sum| sum.to_le_bytes()));
        file.extend(crc32fast::hash(&file).to_le_bytes());
        file
    }

    pub fn decode(file: &Bytes) -> Option<Self> {
        let (sums, own) = file.split_last_chunk()?;
        let parse = || Self(sums.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect());
        (crc32fast::hash(sums) == u32::from_le_bytes(*own)).then(parse)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_do_not_depend_on_how_the_bytes_arrive_and_notice_their_own_damage() {
        let blob = Vec::from_iter((0..2 * CHUNK + 5).map(|index| (index % 251) as u8));
        let [whole, pieces] = [blob.len(), 1000].map(|piece| {
            let mut summer = Summer::default();
            blob.chunks(piece).for_each(|bytes| summer.update(bytes));
            summer.finish()
        });
        assert!(whole == pieces && whole.are_for(blob.len() as u64));
        assert!(blob.chunks(CHUNK as usize).enumerate().all(|(index, bytes)| whole.matches(index, bytes)));

        let mut file = whole.encode();
        assert_eq!(Checksums::decode(&file.clone().into()), Some(whole));
        file[3] ^= 1;
        assert_eq!(Checksums::decode(&file.into()), None);
    }
}
