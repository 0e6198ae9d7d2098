//! What the parent and its child say to each other, as lines of JSON on a socket that is the child's standard
//! output. The layer's stream is the child's standard input.

use std::{
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use nearpull_oci::Digest;
use serde::{Deserialize, Serialize};

use crate::Declined;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    /// A tar archive, whatever its first bytes look like.
    Tar,
    /// gzip, zstd or a plain archive. Like containerd, we go by the first bytes and not by the media type.
    Detect,
}

/// The parent's first line.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub root: PathBuf,
    pub journal: PathBuf,
    pub task: Task,
}

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Try every privileged operation once.
    Check,
    Extract(Extract),
    /// Complete the unlisted parents from these layers, the nearest first.
    Inherit(Vec<PathBuf>),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Extract {
    pub size: u64,
    pub format: Format,
    pub base: bool,
    pub min_free: u64,
    pub threads: usize,
    /// Without this, only the diffID is computed.
    pub creates_files: bool,
    /// The stream is also written to standard error, which is then a file.
    pub copies: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    Progress(Progress),
    /// The child needs so many bytes for a zstd window. It waits for an empty line.
    Reserve(u64),
    Extracted(Summary),
    /// A task other than an extraction has succeeded.
    Done,
    Declined(Declined),
}

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub diff_id: Digest,
    pub totals: Progress,
    pub cpu: Stages,
    pub has_unlisted_parents: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// Bytes of the stream as it arrives.
    pub read: u64,
    /// Bytes of the uncompressed archive.
    pub unpacked: u64,
    /// Files, directories, links and other entries of the archive.
    pub entries: u64,
}

/// Processor time, in the program and in the kernel. The stages run at the same time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stages {
    /// Reading and decompressing the stream.
    pub inflate: Duration,
    pub hash: Duration,
    /// Parsing the archive, and creating and writing its files.
    pub create: Duration,
}

pub fn line(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}

pub fn send(mut to: impl Write, value: &impl Serialize) -> io::Result<()> {
    to.write_all(&line(value)?)
}
