//! What the parent and its child say to each other, as lines of JSON on a socket that is the child's standard
//! output. The layer's stream is the child's standard input.

use std::{
    collections::BTreeSet,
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
    /// The archive as a peer has rebuilt it, which runs to the stream's end and not to the blob's size.
    Rebuilt,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

/// Whose result is to be matched.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rules {
    /// In an image's first layer, its `base`, containerd deletes files instead of making whiteouts.
    Containerd { base: bool },
    /// The library of CRI-O, podman and skopeo.
    ContainersStorage,
}

/// The files that the child writes beside the layer's root.
pub const JOURNAL: &str = "journal";
pub const RECIPE: &str = "recipe";
pub const TAR_SPLIT: &str = "tar-split";

/// The parent's first line.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub root: PathBuf,
    pub task: Task,
}

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Try every privileged operation once.
    Check,
    Extract(Extract),
    /// Complete the unlisted parents from these layers, the nearest first.
    Inherit(Vec<PathBuf>),
    /// Standard input is then the recipe, and standard error takes the archive.
    Rebuild(Rebuild),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Rebuild {
    pub offset: u64,
    pub follows: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Extract {
    pub size: u64,
    pub format: Format,
    pub rules: Rules,
    pub min_free: u64,
    pub threads: usize,
    /// Without this, only the diffID is computed.
    pub creates_files: bool,
    /// The stream is also written to standard error, which is then a file.
    pub copies: bool,
    pub writes_recipe: bool,
    pub keeps_pace_with_disk: bool,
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
    pub has_recipe: bool,
    pub facts: StorageFacts,
}

/// What containers/storage needs to know of a layer. It is empty under containerd's rules.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StorageFacts {
    /// The owners of its entries.
    pub uids: BTreeSet<u32>,
    pub gids: BTreeSet<u32>,
    /// If the archive describes its root.
    pub root: Option<RootAttributes>,
    /// The digest of what was read, and its kind. Absent for an archive from a peer.
    pub blob: Option<(Digest, Compression)>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct RootAttributes {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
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
