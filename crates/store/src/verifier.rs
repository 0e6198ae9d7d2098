use std::{fs::File, io, os::unix::fs::FileExt};

use aws_lc_rs::digest::{Context, SHA256, SHA512};
use nearpull_oci::{Algorithm, Digest};

use crate::checksums::Summer;

/// Small enough to stay in the CPU's cache between the copy and the hash.
const BUFFER: u64 = 128 << 10;

/// Hashes a blob from its first byte on, to compare it with its digest.
#[derive(Clone)]
pub struct Verifier {
    expected: Digest,
    // aws-lc is nearly twice as fast as sha2 on a CPU without SHA instructions.
    context: Context,
    length: u64,
}

/// Proof that the bytes hashed had this digest.
pub struct Verified(pub(crate) Digest);

#[derive(Debug, Clone, thiserror::Error)]
#[error("the bytes received do not have the digest {0}")]
pub struct Mismatch(Digest);

impl Verifier {
    pub fn new(expected: &Digest) -> Self {
        let algorithm = match expected.algorithm() {
            Algorithm::Sha256 => &SHA256,
            Algorithm::Sha512 => &SHA512,
        };
        Self { expected: expected.clone(), context: Context::new(algorithm), length: 0 }
    }

    /// How many bytes have been hashed.
    pub fn position(&self) -> u64 {
        self.length
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.context.update(bytes);
        self.length += bytes.len() as u64;
    }

    /// Hashes `file` from the present position up to `end`, and gives `summer` the same bytes. Blocks.
    pub(crate) fn read_to(&mut self, file: &File, end: u64, summer: &mut Summer) -> io::Result<()> {
        let mut buffer = vec![0; end.saturating_sub(self.length).min(BUFFER) as usize];
        while self.length < end {
            let piece = &mut buffer[..(end - self.length).min(BUFFER) as usize];
            file.read_exact_at(piece, self.length)?;
            self.update(piece);
            summer.update(piece);
        }
        Ok(())
    }

    /// Hashes a whole file. Blocks.
    pub fn check_file(expected: &Digest, file: &File) -> io::Result<()> {
        let mut verifier = Self::new(expected);
        verifier.read_to(file, file.metadata()?.len(), &mut Summer::default())?;
        verifier.finish().map(drop).map_err(|mismatch| io::Error::new(io::ErrorKind::InvalidData, mismatch))
    }

    pub fn finish(self) -> Result<Verified, Mismatch> {
        let matches = self.context.finish().as_ref() == self.expected.as_bytes();
        if matches { Ok(Verified(self.expected)) } else { Err(Mismatch(self.expected)) }
    }
}
