//! Opens a layer's files to read them.

use std::{fs::File, os::fd::BorrowedFd};

use rustix::fs::{self, FileType, Mode, OFlags};

use super::{cursor::Cursor, path};
use crate::{
    Reason,
    declined::{Attempt, Result},
};

/// The only way in which a file is opened to be read. The child's seccomp filter insists on it.
pub const READ_FILE: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY);

pub struct Files<'a>(Cursor<'a>);

impl<'a> Files<'a> {
    pub fn new(root: BorrowedFd<'a>) -> Self {
        Self(Cursor::new(root))
    }

    pub fn open(&mut self, path: &[u8]) -> Result<File> {
        let path = path::clean(path);
        let (parent, name) = path::split(&path);
        let directory = self.0.revisit(parent)?;
        let is_file = |stat: fs::Stat| FileType::from_raw_mode(stat.st_mode).is_file();
        if !fs::statat(directory, name, fs::AtFlags::SYMLINK_NOFOLLOW).is_ok_and(is_file) {
            return Err(Reason::Corrupt.because("a file is gone").at(&path));
        }
        Ok(fs::openat(directory, name, READ_FILE, Mode::empty()).or_cannot("open a file")?.into())
    }
}
