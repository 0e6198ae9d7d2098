//! A walk over the stored files.

use std::{
    fs::{self, Metadata},
    io,
    os::unix::fs::MetadataExt,
    time::SystemTime,
};

use crate::{Key, directory::Directory, key::Kind};

/// What a file of `length` bytes takes of the disk.
pub fn on_disk(length: u64) -> u64 {
    length.max(1).div_ceil(4096).saturating_mul(4096)
}

/// Whether the runtime has a link to the file too. It then takes no room of its own, and evicting it frees none.
pub fn is_shared(file: &Metadata) -> bool {
    file.nlink() > 1
}

/// A file's last use is its access time, which the store sets itself. That leaves the modification time to
/// show whether someone else has written to it.
pub fn last_use(file: &Metadata) -> SystemTime {
    file.accessed().unwrap_or(SystemTime::UNIX_EPOCH)
}

/// Visits each stored file of one kind. Names that the store did not write are passed over.
pub fn visit(directory: &Directory, kind: Kind, mut visit: impl FnMut(Key, Metadata)) -> io::Result<()> {
    for dir in entries(fs::read_dir(directory.path(kind.directory())?))? {
        let Some(registry) = dir.file_name().to_str().and_then(Key::registry_of) else { continue };
        for file in entries(fs::read_dir(dir.path()))? {
            let digest = file.file_name().to_str().and_then(Key::digest_of);
            if let Some((digest, metadata)) = digest.zip(file.metadata().ok().filter(Metadata::is_file)) {
                visit(Key { kind, registry: registry.clone(), digest }, metadata);
            }
        }
    }
    Ok(())
}

/// A directory that does not exist is empty. Any other failure must not pass for an empty cache.
pub fn entries(dir: io::Result<fs::ReadDir>) -> io::Result<impl Iterator<Item = fs::DirEntry>> {
    match dir {
        Err(error) if !matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Err(error)
        }
        dir => Ok(dir.into_iter().flatten().flatten()),
    }
}
