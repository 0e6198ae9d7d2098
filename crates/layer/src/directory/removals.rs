//! Entries that take the place of earlier ones.

use std::{cell::Cell, os::fd::BorrowedFd};

use rustix::{
    fs::{self, AtFlags},
    io::Errno,
};

use super::storage_rules::listed_twice;
use crate::{
    Reason,
    declined::{Attempt, Result},
    protocol::{Extract, Rules},
};

pub struct Removals {
    are_refused: bool,
    /// The layer's files are read by name meanwhile, so none of those names may come to stand for a device.
    is_being_read: bool,
    has_devices: Cell<bool>,
    any: Cell<bool>,
}

impl Removals {
    pub fn new(job: &Extract) -> Self {
        let (has_devices, any) = Default::default();
        Self {
            are_refused: job.rules == Rules::ContainersStorage,
            is_being_read: job.writes_recipe,
            has_devices,
            any,
        }
    }

    /// If so, the files no longer hold all of the archive.
    pub fn any(&self) -> bool {
        self.any.get()
    }

    /// To be called before a device is created.
    pub fn admit_device(&self) -> Result<()> {
        self.has_devices.set(true);
        self.check()
    }

    /// Creates something under a name that an earlier entry may have taken.
    pub fn replacing<T>(
        &self,
        directory: BorrowedFd<'_>,
        name: &[u8],
        create: impl Fn() -> rustix::io::Result<T>,
    ) -> Result<T> {
        match create() {
            Err(Errno::EXIST) => {
                self.remove(directory, name).and_then(|()| create().or_cannot_apply("replace an entry"))
            }
            other => other.or_cannot_apply("create an entry"),
        }
    }

    pub fn remove(&self, directory: BorrowedFd<'_>, name: &[u8]) -> Result<()> {
        match fs::unlinkat(directory, name, AtFlags::empty()) {
            Err(Errno::NOENT) => return Ok(()),
            _ if self.are_refused => return Err(listed_twice()),
            Err(Errno::ISDIR) => {
                return Err(Reason::Unsupported.because("the layer replaces one of its own directories"));
            }
            other => other.or_cannot_apply("remove an earlier entry")?,
        }
        self.any.set(true);
        self.check()
    }

    fn check(&self) -> Result<()> {
        if self.is_being_read && self.any() && self.has_devices.get() {
            return Err(
                Reason::Unsupported.because("a huge layer both has devices and replaces its own entries")
            );
        }
        Ok(())
    }
}
