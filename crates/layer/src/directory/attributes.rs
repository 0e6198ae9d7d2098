//! Sets an entry's owner, extended attributes, mode and times, in containerd's order.

use std::os::fd::BorrowedFd;

use rustix::{
    fs::{self, AtFlags, FileType, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags},
    io::Errno,
};

use crate::{
    archive::{Attributes, Time},
    declined::{Attempt, Result},
};

#[derive(Clone, Copy)]
pub enum Node<'a> {
    Open(BorrowedFd<'a>),
    /// A single name in a directory. If it is a symlink, the symlink itself is meant.
    Named(BorrowedFd<'a>, &'a [u8]),
}

impl Node<'_> {
    /// Most files are created with the right owner and mode, and looking costs far less than setting them.
    pub fn set_all_but_times(self, attributes: &Attributes) -> Result<()> {
        let stat = match self {
            Self::Open(file) => fs::fstat(file),
            Self::Named(directory, name) => fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW),
        };
        let stat = stat.or_cannot("examine an entry")?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        let new_owner = (stat.st_uid, stat.st_gid) != (attributes.uid, attributes.gid);
        if new_owner {
            self.set_owner(attributes.uid, attributes.gid)?;
        }
        for (name, value) in attributes.xattrs.iter().filter(|(name, _)| !is_trusted(name)) {
            match self.set_xattr(name, value) {
                // containerd ignores these two. Only files and directories can have a user's attributes.
                Err(Errno::NOTSUP) => {}
                Err(Errno::PERM) if name.starts_with(b"user.") && !kind.is_file() && !kind.is_dir() => {}
                other => other.or_cannot_apply("set an extended attribute")?,
            }
        }
        // A new owner clears the setuid and setgid bits, and an access control list changes the permissions.
        let disturbed = (new_owner && stat.st_mode & 0o6000 != 0) || !attributes.xattrs.is_empty();
        if !kind.is_symlink() && (disturbed || stat.st_mode & 0o7777 != attributes.mode) {
            let mode = Mode::from_raw_mode(attributes.mode);
            match self {
                Self::Open(file) => fs::fchmod(file, mode),
                Self::Named(directory, name) => fs::chmodat(directory, name, mode, AtFlags::empty()),
            }
            .or_cannot("set a mode")?;
        }
        Ok(())
    }

    pub fn set_owner(self, uid: u32, gid: u32) -> Result<()> {
        let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
        match self {
            Self::Open(file) => fs::fchown(file, uid, gid),
            Self::Named(directory, name) => fs::chownat(directory, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW),
        }
        .or_cannot("set an owner")
    }

    pub fn set_times(self, attributes: &Attributes) -> Result<()> {
        let timespec = |time: Time| Timespec { tv_sec: time / 1_000_000_000, tv_nsec: time % 1_000_000_000 };
        let times = Timestamps {
            last_access: timespec(attributes.accessed),
            last_modification: timespec(attributes.modified),
        };
        match self {
            Self::Open(file) => fs::futimens(file, &times),
            Self::Named(directory, name) => fs::utimensat(directory, name, &times, AtFlags::SYMLINK_NOFOLLOW),
        }
        .or_cannot("set a time")
    }

    fn set_xattr(self, key: &[u8], value: &[u8]) -> rustix::io::Result<()> {
        match self {
            Self::Open(file) => fs::fsetxattr(file, key, value, XattrFlags::empty()),
            // Before Linux 6.13 this call cannot start from a directory's descriptor. Nothing else in the child
            // uses the working directory, and only one thread handles named nodes.
            Self::Named(directory, name) => {
                rustix::process::fchdir(directory)?;
                fs::lsetxattr(name, key, value, XattrFlags::empty())
            }
        }
    }
}

/// overlayfs takes its instructions from these attributes, so containerd accepts none from an image.
pub fn is_trusted(xattr: &[u8]) -> bool {
    xattr.starts_with(b"trusted.")
}
