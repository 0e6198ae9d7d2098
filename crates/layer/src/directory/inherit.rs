//! Completes the parents that an archive does not list, once the lower layers exist.
//!
//! containerd copies such a directory's attributes from below at the moment when it creates it. A later entry may
//! list the directory after all, and a directory made within it may inherit its group. Going through the journal in
//! order reproduces both.

use std::{
    fs::File,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::Ordering::Relaxed,
};

use rustix::{
    fs::{self, Mode, RawDir, Stat, Timespec, Timestamps, UTIME_OMIT, XattrFlags},
    io::Errno,
    process::{getegid, geteuid},
};

use super::{
    DEFAULT_MODE,
    attributes::{Node, is_trusted},
    cursor::{Cursor, Found},
    journal::{self, Record},
    path,
};
use crate::{
    Reason,
    archive::Attributes,
    counters::Counters,
    declined::{Attempt, Result},
};

/// Linux's limit for the value of an extended attribute, and for the list of their names.
const MAX_XATTR: usize = 64 << 10;

/// `lower` are the roots of the layers below, the nearest first.
pub fn inherit(root: BorrowedFd<'_>, journal: &File, lower: &[OwnedFd], counters: &Counters) -> Result<()> {
    let mut cursor = Cursor::new(root);
    for record in journal::read(journal)? {
        match record? {
            Record::Listed { path, attributes, .. } => {
                let directory = Node::Open(cursor.revisit(&path)?);
                directory.set_all_but_times(&attributes)?;
                directory.set_times(&attributes)?;
            }
            Record::Unlisted { path } => {
                complete(&mut cursor, &path, lower).map_err(|declined| declined.at(&path))?;
            }
        }
        counters.entries.fetch_add(1, Relaxed);
    }
    Ok(())
}

fn complete(cursor: &mut Cursor<'_>, path: &[u8], lower: &[OwnedFd]) -> Result<()> {
    // Like containerd, this takes no notice of opaque directories, and stops at anything that is not a directory.
    for layer in lower {
        let mut below = Cursor::new(layer.as_fd());
        match below.walk(path)? {
            Found::Directory => return copy(below.directory(), cursor.revisit(path)?),
            Found::Other => break,
            Found::Missing(_) => {}
        }
    }
    let parent = stat(cursor.revisit(path::split(path).0)?)?;
    let passes_on_group = Mode::from_raw_mode(parent.st_mode).contains(Mode::SGID);
    let gid = if passes_on_group { parent.st_gid } else { getegid().as_raw() };
    let attributes = Attributes { uid: geteuid().as_raw(), gid, mode: DEFAULT_MODE, ..Attributes::default() };
    Node::Open(cursor.revisit(path)?).set_all_but_times(&attributes)
}

fn copy(from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> Result<()> {
    let source = stat(from)?;
    let (uid, gid, mode) = (source.st_uid, source.st_gid, source.st_mode & 0o7777);
    Node::Open(to).set_all_but_times(&Attributes { uid, gid, mode, ..Attributes::default() })?;
    copy_xattrs(from, to)?;
    // Under containerd, the first entry in the directory replaced the time of modification that was copied.
    let modified_nanos = if is_empty(to)? { source.st_mtime_nsec as _ } else { UTIME_OMIT };
    let times = Timestamps {
        last_access: Timespec { tv_sec: source.st_atime, tv_nsec: source.st_atime_nsec as _ },
        last_modification: Timespec { tv_sec: source.st_mtime, tv_nsec: modified_nanos },
    };
    fs::futimens(to, &times).or_cannot("set a time")
}

fn copy_xattrs(from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> Result<()> {
    let mut names = [MaybeUninit::uninit(); MAX_XATTR];
    let names = match fs::flistxattr(from, &mut names) {
        Err(Errno::NOTSUP) => return Ok(()),
        other => other.or_cannot("list extended attributes")?.0,
    };
    for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty() && !is_trusted(name)) {
        // The entries within the directory would have inherited it, and they exist already.
        if name.starts_with(b"system.") {
            return Err(Reason::Unsupported.because("an unlisted parent has an access control list below"));
        }
        let mut value = [MaybeUninit::uninit(); MAX_XATTR];
        let (value, _) = fs::fgetxattr(from, name, &mut value).or_cannot("read an extended attribute")?;
        match fs::fsetxattr(to, name, value, XattrFlags::CREATE) {
            Err(Errno::EXIST | Errno::NOTSUP) => {}
            other => other.or_cannot("copy an extended attribute")?,
        }
    }
    Ok(())
}

fn is_empty(directory: BorrowedFd<'_>) -> Result<bool> {
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut entries = RawDir::new(directory, &mut buffer);
    while let Some(entry) = entries.next() {
        if !matches!(entry.or_cannot("read a directory")?.file_name().to_bytes(), b"." | b"..") {
            return Ok(false);
        }
    }
    Ok(true)
}

fn stat(directory: BorrowedFd<'_>) -> Result<Stat> {
    fs::fstat(directory).or_cannot("examine a directory")
}
