//! Applies an archive's entries to the layer's directory, by the rules of containerd's `pkg/archive` or of containers/storage's.
//!
//! One rule is ours: a directory is never removed, and an archive that replaces one is declined. A directory's path
//! and descriptor therefore stay valid, which the cursor and the journal rely on.

mod attributes;
mod contents;
mod cursor;
mod files;
mod inherit;
mod journal;
mod path;
mod removals;
mod storage_rules;
mod write_back;

use std::{fs::File, os::fd::BorrowedFd, sync::atomic::Ordering::Relaxed};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, XattrFlags},
    io::Errno,
};

use self::{
    attributes::Node,
    contents::Contents,
    cursor::{Cursor, Found},
    journal::{Journal, Record},
    path::{OPAQUE, WHITEOUT},
    removals::Removals,
    storage_rules::{StorageRules, listed_twice},
    write_back::WriteBack,
};
pub use self::{
    contents::MAX_OPEN_FILES,
    files::{Files, READ_FILE},
    inherit::inherit,
};
use crate::{
    Reason,
    archive::{Archive, Attributes, Entry, Kind},
    counters::Counters,
    declined::{Attempt, Result},
    limits::Quota,
    protocol::{Extract, Rules, StorageFacts},
};

/// The mode of a parent that neither the archive nor a lower layer describes.
const DEFAULT_MODE: u32 = 0o755;

/// The only way in which a file is opened while a layer is extracted. The child's seccomp filter insists on it.
pub const CREATE_FILE: OFlags = OFlags::WRONLY.union(OFlags::CREATE).union(OFlags::EXCL);

/// Extracts all entries into `root`, and returns whether some have parents that the archive does not list.
pub fn fill(
    root: BorrowedFd<'_>,
    journal: &File,
    archive: &mut Archive,
    job: Extract,
    with_writer_thread: bool,
    counters: &Counters,
) -> Result<(bool, StorageFacts)> {
    let mut directory = Directory {
        cursor: Cursor::new(root),
        link_cursor: Cursor::new(root),
        contents: Contents::new(
            with_writer_thread,
            job.keeps_pace_with_disk.then(|| WriteBack::new(job.size)),
            counters,
        )?,
        removals: Removals::new(&job),
        journal: Journal::new(journal),
        quota: Quota::new(root, job.size, job.min_free),
        base: job.rules == Rules::Containerd { base: true },
        storage: (job.rules == Rules::ContainersStorage).then(StorageRules::default),
        has_unlisted_parents: false,
    };
    while let Some(mut entry) = archive.next_entry()? {
        directory.apply(&mut entry, archive).map_err(|declined| declined.at(&entry.name))?;
        if directory.removals.any() {
            archive.notes.recipe.iter_mut().for_each(|recipe| recipe.abandon());
        }
        directory.contents.publish(archive)?;
        counters.entries.fetch_add(1, Relaxed);
    }
    directory.contents.settle()?;
    directory.journal.close()?;
    set_directory_times(&mut directory.cursor, journal)?;
    Ok((directory.has_unlisted_parents, directory.storage.unwrap_or_default().facts))
}

/// Tries, in the empty directory `root`, what needs privileges or the file system's support.
pub fn check(root: BorrowedFd<'_>) -> Result<()> {
    make_opaque(root)?;
    make_whiteout(root, b"whiteout", &Attributes { uid: 1, gid: 1, ..Attributes::default() })?;
    let null = fs::makedev(1, 3);
    fs::mknodat(root, "device", FileType::CharacterDevice, Mode::empty(), null).or_cannot("create a device")
}

struct Directory<'a> {
    /// At the parent of the current entry.
    cursor: Cursor<'a>,
    /// At the parent of the latest hard link's target.
    link_cursor: Cursor<'a>,
    contents: Contents<'a>,
    removals: Removals,
    journal: Journal<'a>,
    quota: Quota<'a>,
    base: bool,
    /// Present under the rules of containers/storage.
    storage: Option<StorageRules>,
    has_unlisted_parents: bool,
}

impl Directory<'_> {
    fn apply(&mut self, entry: &mut Entry, archive: &mut Archive) -> Result<()> {
        self.quota.admit(entry.size)?;
        let path = path::clean(&entry.name);
        let (parent, name) = path::split(&path);
        self.storage.as_mut().map_or(Ok(()), |rules| rules.admit(entry, &path))?;
        // containerd ignores an entry for the root itself.
        if name.is_empty() {
            return Ok(());
        }
        let had_unlisted_parents = self.has_unlisted_parents;
        self.enter(parent)?;
        if self.storage.is_some() && self.cursor.path() != parent {
            return Err(Reason::Unsupported.because("a path leads through a symlink"));
        }
        path::check_length(self.cursor.path().len() + name.len())?;
        let here = self.cursor.directory();
        match name.strip_prefix(WHITEOUT) {
            None => self.create(entry, &path, archive),
            Some(b"" | b"." | b"..") => Err(Reason::Unsupported.because("a whiteout names no file")),
            Some(_) if entry.kind == Kind::GlobalHeader => {
                Err(Reason::Unsupported.because("a global PAX header is named like a whiteout"))
            }
            // In the first layer containerd deletes whatever the archive has not listed below an opaque directory.
            Some(_) if self.base && name == OPAQUE && had_unlisted_parents => {
                Err(Reason::Unsupported
                    .because("the first layer has unlisted parents and an opaque directory"))
            }
            Some(_) if self.base && name == OPAQUE => Ok(()),
            Some(hidden) if self.base => self.removals.remove(here, hidden),
            Some(_) if name == OPAQUE => make_opaque(here),
            Some(hidden) => make_whiteout(here, hidden, &entry.attributes),
        }
    }

    /// Moves the cursor to `parent`, and creates the directories that are missing on the way.
    fn enter(&mut self, parent: &[u8]) -> Result<()> {
        let missing = match self.cursor.walk(parent)? {
            Found::Directory => return Ok(()),
            Found::Missing(rest) => rest,
            Found::Other => return Err(cursor::not_a_directory()),
        };
        for name in path::names(&missing) {
            self.quota.admit(0)?;
            let mode = Mode::from_raw_mode(DEFAULT_MODE);
            fs::mkdirat(self.cursor.directory(), name, mode).or_cannot_apply("create a parent")?;
            self.cursor.descend(name).or_cannot("open a parent")?;
            match &mut self.storage {
                None => fs::fchmod(self.cursor.directory(), mode).or_cannot("set the mode of a parent")?,
                // It keeps the setgid bit that it has inherited, but not the group.
                Some(rules) => {
                    Node::Open(self.cursor.directory()).set_owner(0, 0)?;
                    rules.note_unlisted(self.cursor.path());
                }
            }
            self.journal.append(&Record::Unlisted { path: self.cursor.path().to_vec() })?;
            self.has_unlisted_parents = true;
        }
        Ok(())
    }

    fn create(&mut self, entry: &Entry, path: &[u8], archive: &mut Archive) -> Result<()> {
        let (here, (_, name), attributes) = (self.cursor.directory(), path::split(path), &entry.attributes);
        // The setuid and setgid bits come last, since a write or a change of owner clears them.
        let mode = Mode::from_raw_mode(attributes.mode & 0o777);
        let (removals, actual) = (&self.removals, || path::join(self.cursor.path(), name));
        let special = |kind, device| {
            if device != 0 {
                removals.admit_device()?;
            }
            removals.replacing(here, name, || fs::mknodat(here, name, kind, mode, device))
        };
        let node = Node::Named(here, name);
        match &entry.kind {
            Kind::File => {
                let file = removals.replacing(here, name, || fs::openat(here, name, CREATE_FILE, mode))?;
                archive
                    .notes
                    .recipe
                    .iter_mut()
                    .filter(|_| entry.size > 0)
                    .for_each(|recipe| recipe.file(&actual()));
                return self.contents.write(file.into(), attributes.clone(), archive, &mut self.quota);
            }
            Kind::Directory => {
                let is_new = removals.replacing(here, name, || match fs::mkdirat(here, name, mode) {
                    Err(Errno::EXIST) if is_directory(here, name) => Ok(false),
                    other => other.map(|()| true),
                })?;
                if !is_new && self.storage.as_mut().is_some_and(|rules| !rules.was_unlisted(path)) {
                    return Err(listed_twice());
                }
                node.set_all_but_times(attributes)?;
                let actual = actual();
                let listed_as = (actual != path).then(|| path.to_vec());
                let attributes = attributes.clone();
                return self.journal.append(&Record::Listed { path: actual, listed_as, attributes });
            }
            Kind::GlobalHeader => return removals.remove(here, name),
            Kind::Symlink(target) => {
                removals.replacing(here, name, || fs::symlinkat(&target[..], here, name))?
            }
            Kind::CharacterDevice(device) => special(FileType::CharacterDevice, *device)?,
            Kind::BlockDevice(device) => special(FileType::BlockDevice, *device)?,
            Kind::Fifo => special(FileType::Fifo, 0)?,
            Kind::HardLink(target) => {
                // The link's attributes replace the target's, so those must have been set.
                self.contents.settle()?;
                removals.remove(here, name)?;
                hard_link(&mut self.link_cursor, target, here, name)?;
                if self.storage.is_none() {
                    // Even when it changes nothing, containerd's `chown` takes away the target's capabilities.
                    node.set_owner(attributes.uid, attributes.gid)?;
                } else if !kind_of(here, name).is_some_and(FileType::is_file) {
                    return Err(Reason::Unsupported.because("a hard link's target is no regular file"));
                }
            }
        }
        node.set_all_but_times(attributes)?;
        node.set_times(attributes)
    }
}

fn kind_of(directory: BorrowedFd<'_>, name: &[u8]) -> Option<FileType> {
    fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)
        .ok()
        .map(|stat| FileType::from_raw_mode(stat.st_mode))
}

fn is_directory(directory: BorrowedFd<'_>, name: &[u8]) -> bool {
    kind_of(directory, name).is_some_and(FileType::is_dir)
}

fn hard_link(cursor: &mut Cursor<'_>, target: &[u8], directory: BorrowedFd<'_>, name: &[u8]) -> Result<()> {
    path::check_link_target(target)?;
    let cleaned = path::clean(target);
    let (parent, target_name) = path::split(&cleaned);
    let is_file_name = !target_name.is_empty() && path::split(target).1 == target_name;
    if !is_file_name
        || cursor.walk(parent)? != Found::Directory
        || is_directory(cursor.directory(), target_name)
    {
        return Err(Reason::Unsupported.because("a hard link's target is not a file of the same layer"));
    }
    fs::linkat(cursor.directory(), target_name, directory, name, AtFlags::empty())
        .or_cannot_apply("link to a file of the same layer")
}

fn make_opaque(directory: BorrowedFd<'_>) -> Result<()> {
    fs::fsetxattr(directory, "trusted.overlay.opaque", b"y", XattrFlags::empty())
        .or_cannot("make a directory opaque")
}

/// Unlike other entries, a whiteout replaces nothing, and takes only its owner from the archive.
fn make_whiteout(directory: BorrowedFd<'_>, name: &[u8], attributes: &Attributes) -> Result<()> {
    fs::mknodat(directory, name, FileType::CharacterDevice, Mode::empty(), 0)
        .or_cannot_apply("create a whiteout")?;
    Node::Named(directory, name).set_owner(attributes.uid, attributes.gid)
}

/// Comes last, since every entry changes the time of its parent.
fn set_directory_times(cursor: &mut Cursor<'_>, journal: &File) -> Result<()> {
    for record in journal::read(journal)? {
        let Record::Listed { path, listed_as, attributes } = record? else { continue };
        // containerd follows the listed name again at this point, through symlinks that may have changed.
        if let Some(listed_as) = listed_as
            && (cursor.walk(&listed_as)? != Found::Directory || cursor.path() != path)
        {
            return Err(Reason::Unsupported
                .because("a symlink to a listed directory was replaced")
                .at(&path));
        }
        let (parent, name) = path::split(&path);
        Node::Named(cursor.revisit(parent)?, name).set_times(&attributes)?;
    }
    Ok(())
}
