//! The cache directory's layout and format version.
//!
//! ```text
//! format                              "1". With any other value the directory is left untouched, and nothing is cached
//! run/                                sockets, locks, the loopback certificate, the off switch; unversioned, for rollbacks
//! v1/blobs/REGISTRY/sha256-HEX        the blob's bytes
//! v1/checksums/REGISTRY/sha256-HEX    a CRC-32 for each 256 KiB of that blob
//! v1/manifests/REGISTRY/sha256-HEX    the media type, a line feed, and the manifest's bytes
//! v1/public/REGISTRY/…                when a repository was last seen to be public, and what proved it
//! v1/tags/REGISTRY/…                  what a tag last resolved to, for one set of accepted media types
//! v1/blob-links/, v1/manifest-links/  that a repository has a digest, and to whom and when the registry served it
//! v1/statements/REGISTRY/…            the registry's refusals, and its answers as peers or the bucket relayed them
//! v1/verifiers/REGISTRY/…             slow hashes of the logins that open a repository's kept private images
//! v1/history/                         the records of pulls, and their totals
//! v1/pins/HASH.json                   a pinned image and its files
//! v1/staging/, v1/processes/          locked by the process that owns them; unlocked entries are deleted
//! ```
//!
//! `REGISTRY` spells a colon as `_`. A record is JSON, and is named by the SHA-256 of its subject. One without `proof`,
//! `seen` or `checked` is unconfirmed and opens nothing. A file's access time is its last use, or for a blob that is
//! shared with containerd, that of its checksums. The size limit counts each file rounded up to 4 KiB.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::OnceLock,
};

use rustix::fs::{Mode, OFlags};
use tempfile::NamedTempFile;
use tracing::{error, warn};

use crate::Key;

/// What the file `format` holds.
pub const FORMAT: &str = "1";
pub const STAGING: &str = "staging";
pub const PROCESSES: &str = "processes";
pub const PINS: &str = "pins";

/// All that nearpull puts directly in the cache directory.
pub const TOP_LEVEL_NAMES: [&str; 3] = ["format", "v1", "run"];

pub struct Directory {
    root: PathBuf,
    usable: OnceLock<bool>,
}

fn create_private(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

/// Creates `run/`, the place for sockets. It is outside the format version, so that a rollback can hand over.
pub fn prepare_run_dir(root: &Path) -> io::Result<PathBuf> {
    let run = root.join("run");
    create_private(&run)?;
    fs::set_permissions(&run, Permissions::from_mode(0o700))?;
    Ok(run)
}

impl Directory {
    pub fn new(root: PathBuf) -> Self {
        Self { root, usable: OnceLock::new() }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// A path within this format's files. The first call checks the format, and may block.
    pub fn path(&self, relative: impl AsRef<Path>) -> io::Result<PathBuf> {
        if *self.usable.get_or_init(|| self.check_format()) {
            return Ok(self.root.join("v1").join(relative));
        }
        Err(io::Error::new(ErrorKind::Unsupported, "the cache directory has a newer format"))
    }

    fn check_format(&self) -> bool {
        let dir = self.root.display();
        let format = fs::read(self.root.join("format")).unwrap_or_default();
        let format = String::from_utf8_lossy(&format);
        if !matches!(format.trim(), "" | FORMAT) {
            error!(
                %dir,
                format = ?format.trim(),
                "the cache directory has a newer format than this nearpull's ({FORMAT}). It is left untouched and \
                 pulls pass through uncached; upgrade nearpull, or empty the directory"
            );
            return false;
        }
        if let Err(error) = self.prepare() {
            warn!(%dir, %error, "cannot write to the cache directory; pulls pass through uncached until that changes");
        }
        true
    }

    fn prepare(&self) -> io::Result<()> {
        create_private(&self.root)?;
        // A directory that holds other things, /var/tmp say, is not ours to close. What is in it stays private.
        let is_ours = |entry: fs::DirEntry| {
            TOP_LEVEL_NAMES.iter().chain(&["lost+found"]).any(|n| entry.file_name() == *n)
        };
        if fs::read_dir(&self.root)?.flatten().all(is_ours) && fs::metadata(&self.root)?.mode() & 0o077 != 0 {
            let _ = fs::set_permissions(&self.root, Permissions::from_mode(0o700));
        }
        if !fs::metadata(self.root.join("format")).is_ok_and(|file| file.len() > 0) {
            fs::write(self.root.join("format"), format!("{FORMAT}\n"))?;
        }
        [STAGING, PROCESSES, PINS].iter().try_for_each(|dir| create_private(&self.root.join("v1").join(dir)))
    }

    /// Opens a stored file without counting that as a use.
    pub fn open(&self, key: &Key) -> io::Result<File> {
        let path = self.path(key.path())?;
        let open = |flags| rustix::fs::open(&path, flags | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty());
        // Only a file's owner may ask for NOATIME.
        let file = open(OFlags::NOATIME)
            .or_else(|e| if e == rustix::io::Errno::PERM { open(OFlags::RDONLY) } else { Err(e) });
        Ok(file?.into())
    }

    pub fn read(&self, key: &Key, limit: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(key)?.take(limit as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// A new file in `dir`, locked for as long as it is open so that [`Self::sweep`] leaves it alone.
    pub fn create_locked(&self, dir: &str) -> io::Result<NamedTempFile> {
        let dir = self.path(dir)?;
        for _ in 0..3 {
            match tempfile::Builder::new().prefix("").rand_bytes(16).tempfile_in(&dir) {
                // A sweep can take the file in the instant before it is locked.
                Ok(file) if file.as_file().try_lock().is_ok() && file.as_file().metadata()?.nlink() > 0 => {
                    return Ok(file);
                }
                Ok(_) => {}
                // Someone has emptied the directory.
                Err(error) if error.kind() == ErrorKind::NotFound => self.prepare()?,
                Err(error) => return Err(error),
            }
        }
        Err(io::Error::other("cannot lock a file in the cache directory"))
    }

    /// A staging file that holds `bytes`.
    pub fn stage_bytes(&self, bytes: &[u8]) -> io::Result<NamedTempFile> {
        let mut file = self.create_locked(STAGING)?;
        file.write_all(bytes)?;
        Ok(file)
    }

    /// Gives a staging file its final name, atomically.
    pub fn place(&self, staged: tempfile::TempPath, relative: &Path) -> io::Result<()> {
        let path = self.path(relative)?;
        path.parent().map_or(Ok(()), create_private)?;
        Ok(staged.persist(path)?)
    }

    /// Removes the files in `dir` whose process has gone.
    pub fn sweep(&self, dir: &str) -> Swept {
        let mut swept = Swept::default();
        for entry in self.path(dir).and_then(fs::read_dir).into_iter().flatten().flatten() {
            let Ok(file) = File::open(entry.path()) else { continue };
            if file.try_lock().is_ok() {
                swept.removed += usize::from(fs::remove_file(entry.path()).is_ok());
            } else {
                swept.locked.push(file.metadata().map_or(0, |file| file.len().min(file.blocks() * 512)));
            }
        }
        swept
    }
}

#[derive(Default)]
pub struct Swept {
    pub removed: usize,
    /// The room taken by the files that live processes hold, this one included.
    pub locked: Vec<u64>,
}
