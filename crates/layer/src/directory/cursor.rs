//! Finds directories within a layer.
//!
//! The kernel is only ever given a directory's descriptor and a single name, which is never `..`, and it is never
//! allowed to follow a symlink. So no path that an archive can spell leads out of the root.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::{
    fs::{self, Mode, OFlags},
    io::Errno,
};

use super::path;
use crate::{
    Declined, Reason,
    declined::{Attempt, Result},
};

const MAX_SYMLINKS: usize = 40;

#[derive(PartialEq, Eq)]
pub enum Found {
    /// The cursor is at it.
    Directory,
    /// The cursor is at the last directory that exists. This is the rest of the path.
    Missing(Vec<u8>),
    /// Something other than a directory.
    Other,
}

/// A position in a layer. It keeps the directories above it open, since an archive's next entry is usually near.
pub struct Cursor<'a> {
    root: BorrowedFd<'a>,
    path: Vec<u8>,
    open: Vec<OwnedFd>,
}

impl<'a> Cursor<'a> {
    pub fn new(root: BorrowedFd<'a>) -> Self {
        Self { root, path: Vec::new(), open: Vec::new() }
    }

    pub fn directory(&self) -> BorrowedFd<'_> {
        self.open.last().map_or(self.root, AsFd::as_fd)
    }

    /// The directory's clean path, which has no symlink in it.
    pub fn path(&self) -> &[u8] {
        &self.path
    }

    pub fn descend(&mut self, name: &[u8]) -> rustix::io::Result<()> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW;
        self.open.push(fs::openat(self.directory(), name, flags, Mode::empty())?);
        path::push(&mut self.path, name);
        Ok(())
    }

    /// Follows a path as containerd's `RootPath` does: symlinks are resolved as if the layer were the root.
    pub fn walk(&mut self, path: &[u8]) -> Result<Found> {
        if path == self.path {
            return Ok(Found::Directory);
        }
        let mut wanted = path::clean(path);
        // How many of the leading names came from the latest symlink.
        let mut from_symlink = 0;
        for _ in 0..=MAX_SYMLINKS {
            path::check_length(wanted.len())?;
            let names: Vec<_> = path::names(&wanted).collect();
            path::check_depth(names.len())?;
            let stopped = self.follow_directories(&names);
            let depth = self.open.len();
            match stopped {
                Ok(()) => return Ok(Found::Directory),
                Err(Errno::NOENT) => return Ok(Found::Missing(names[depth..].join(&b'/'))),
                Err(Errno::NOTDIR | Errno::LOOP) => {}
                Err(error) => return Err(error).or_cannot_apply("open a directory"),
            }
            let rest = names[depth + 1..].join(&b'/');
            let target = match fs::readlinkat(self.directory(), names[depth], Vec::new()) {
                Err(Errno::INVAL) if rest.is_empty() => return Ok(Found::Other),
                Err(Errno::INVAL) => return Err(not_a_directory()),
                other => other.or_cannot("read a symlink")?.into_bytes(),
            };
            // containerd leaves such a second symlink to the kernel, which resolves it against the node's root.
            if depth < from_symlink && !rest.is_empty() {
                return Err(Reason::Unsupported.because("a path leads through a symlink to a symlink"));
            }
            path::check_link_target(&target)?;
            let start = if target.starts_with(b"/") { &[][..] } else { &self.path };
            wanted = path::clean(&path::join(start, &target));
            from_symlink = path::names(&wanted).count();
            path::push(&mut wanted, &rest);
        }
        Err(Reason::Unsupported.because(format_args!("a path leads through over {MAX_SYMLINKS} symlinks")))
    }

    /// Returns to a directory that the journal names.
    pub fn revisit(&mut self, path: &[u8]) -> Result<BorrowedFd<'_>> {
        match self.walk(path)? {
            Found::Directory => Ok(self.directory()),
            _ => Err(Reason::Failed.because("a directory of the layer has disappeared").at(path)),
        }
    }

    /// Goes as far along `names`, from the root, as they are real directories.
    fn follow_directories(&mut self, names: &[&[u8]]) -> rustix::io::Result<()> {
        let shared = path::names(&self.path).zip(names).take_while(|(ours, theirs)| ours == *theirs).count();
        while self.open.len() > shared {
            self.open.pop();
            path::pop(&mut self.path);
        }
        names[shared..].iter().try_for_each(|name| self.descend(name))
    }
}

pub fn not_a_directory() -> Declined {
    Reason::Unsupported.because("a path leads through something that is not a directory")
}
