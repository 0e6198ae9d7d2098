//! containerd's content directory: reading it, and putting a blob's file there without copying it. Every function blocks.
//!
//! containerd takes whatever lies there for the blob that its name says. So a file gets there only after this process
//! has hashed it, at a time when nobody but root could change it any more.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::fs::{MetadataExt, PermissionsExt, fchown},
    },
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use nearpull_oci::{Digest, Manifest};
use nearpull_store::Verifier;
use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags},
    io::Errno,
};

/// The proxy closes a download's file when its last reader has finished.
const WRITER_CLOSES_WITHIN: Duration = Duration::from_secs(10);

/// Of a manifest or a config that is read from here.
const LARGEST_DOCUMENT: u64 = 1 << 20;

#[derive(Clone)]
pub struct ContentDir(PathBuf);

/// A file with no name, which leaves nothing behind if this process is killed.
pub fn temporary_file(directory: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(
        directory,
        OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC,
        Mode::from_raw_mode(0o444),
    )?
    .into())
}

/// Opens a file that the proxy has named. The proxy owns these directories, so no link in them is followed.
pub fn open_cached(cache_dir: &Path, relative: &Path) -> io::Result<File> {
    let (cache, flags) = (File::open(cache_dir)?, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC);
    let file = File::from(rustix::fs::openat2(
        &cache,
        relative,
        flags,
        Mode::empty(),
        ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
    )?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(ErrorKind::InvalidInput.into()) }
}

impl ContentDir {
    /// `None` unless this process finds containerd's directory there.
    pub fn at(path: PathBuf) -> Option<Self> {
        path.join("ingest").is_dir().then_some(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn file_of(&self, digest: &Digest) -> PathBuf {
        self.0.join("blobs").join(digest.algorithm().as_str()).join(digest.hex())
    }

    pub fn document(&self, digest: &Digest) -> Option<Vec<u8>> {
        read_document(&self.file_of(digest), Duration::MAX)
    }

    /// A blob's file, or that of a download which containerd takes for it.
    pub fn open_growing(&self, digest: &Digest) -> Option<File> {
        let is_for_it = |download: &PathBuf| {
            fs::read_to_string(download.join("ref")).is_ok_and(|name| name.ends_with(&digest.to_string()))
        };
        File::open(self.file_of(digest)).ok().or_else(|| {
            let downloads = fs::read_dir(self.0.join("ingest")).ok()?.flatten().map(|entry| entry.path());
            downloads.filter(is_for_it).find_map(|download| File::open(download.join("data")).ok())
        })
    }

    /// The manifests that were stored within that time, in any namespace.
    pub fn manifests_within(&self, age: Duration) -> Vec<Manifest> {
        let files = fs::read_dir(self.0.join("blobs/sha256")).into_iter().flatten().flatten();
        let documents = files.filter_map(|file| read_document(&file.path(), age));
        documents.filter_map(|bytes| Manifest::new(bytes.into(), None, None).ok()).collect()
    }

    /// For a [`temporary_file`] in this directory, which nothing writes to any more.
    pub fn place_own(&self, file: &File, digest: &Digest) -> io::Result<()> {
        Verifier::check_file(digest, file)?;
        file.sync_all()?;
        let source = format!("/proc/self/fd/{}", file.as_raw_fd());
        self.link(digest, |target| rustix::fs::linkat(CWD, &source, CWD, target, AtFlags::SYMLINK_FOLLOW))
    }

    /// For a file of the cache: by a reflink, or else as a second name of the same file.
    pub fn place_cached(&self, file: &File, digest: &Digest) -> io::Result<()> {
        let clone = temporary_file(&self.0)?;
        if rustix::fs::ioctl_ficlone(&clone, file).is_ok() {
            return self.place_own(&clone, digest);
        }
        let (before, directory) = (file.metadata()?, File::open(&self.0)?);
        if before.dev() != directory.metadata()?.dev() {
            return Err(Errno::XDEV.into());
        } else if before.nlink() != 1 && before.uid() != 0 {
            return Err(Errno::MLINK.into());
        }
        // In a container the two directories are separate mounts, between which there is no linking by path.
        let here = reopen_on(&directory, file)?;
        fchown(&here, Some(0), Some(0))?;
        here.set_permissions(Permissions::from_mode(0o444))?;
        wait_until_unwritable(&here)?;
        Verifier::check_file(digest, &here)?;
        here.sync_all()?;
        self.link(digest, |target| rustix::fs::linkat(&here, "", CWD, target, AtFlags::EMPTY_PATH))
    }

    /// A file that is there already is not recorded, or is damaged.
    fn link(&self, digest: &Digest, link: impl Fn(&Path) -> rustix::io::Result<()>) -> io::Result<()> {
        let target = self.file_of(digest);
        target.parent().map_or(Ok(()), fs::create_dir_all)?;
        match link(&target) {
            Err(Errno::EXIST) if Verifier::check_file(digest, &File::open(&target)?).is_ok() => Ok(()),
            Err(Errno::EXIST) => fs::remove_file(&target).and_then(|()| Ok(link(&target)?)),
            linked => Ok(linked?),
        }
    }
}

fn read_document(path: &Path, age: Duration) -> Option<Vec<u8>> {
    let file = path.metadata().ok()?;
    let is_recent = file.modified().ok()?.elapsed().unwrap_or_default() <= age;
    (is_recent && file.len() <= LARGEST_DOCUMENT).then(|| fs::read(path).ok())?
}

/// The same file, as seen through the mount that `directory` is on.
#[expect(unsafe_code, reason = "file handles have no safe form")]
fn reopen_on(directory: &File, file: &File) -> io::Result<File> {
    #[repr(C)]
    struct Handle {
        length: u32,
        kind: i32,
        bytes: [u8; 128],
    }
    let (mut handle, mut mount) = (Handle { length: 128, kind: 0, bytes: [0; 128] }, 0_i32);
    // SAFETY: `handle` is laid out as the kernel's `file_handle` with the room that it states, and all pointers outlive
    // the calls. A descriptor that the second returns is new, so nothing else owns it.
    unsafe {
        if libc::syscall(
            libc::SYS_name_to_handle_at,
            file.as_raw_fd(),
            c"".as_ptr(),
            &raw mut handle,
            &raw mut mount,
            libc::AT_EMPTY_PATH,
        ) != 0
        {
            return Err(io::Error::last_os_error());
        }
        match libc::syscall(
            libc::SYS_open_by_handle_at,
            directory.as_raw_fd(),
            &raw const handle,
            libc::O_RDONLY | libc::O_CLOEXEC,
        ) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32).into()),
        }
    }
}

/// The kernel grants a read lease only on a file that nobody has open or mapped for writing.
#[expect(unsafe_code, reason = "leases have no safe form")]
fn wait_until_unwritable(file: &File) -> io::Result<()> {
    const F_SETSIG: i32 = 10;
    // SAFETY: these commands take a number, and the descriptor is open.
    let control = |command, value: i32| match unsafe { libc::fcntl(file.as_raw_fd(), command, value) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    };
    // The usual signal for a broken lease would end this process.
    control(F_SETSIG, libc::SIGURG)?;
    let started = Instant::now();
    loop {
        match control(libc::F_SETLEASE, libc::F_RDLCK) {
            Err(error)
                if error.kind() == ErrorKind::WouldBlock && started.elapsed() < WRITER_CLOSES_WITHIN =>
            {
                thread::sleep(Duration::from_millis(50))
            }
            leased => return leased.and_then(|()| control(libc::F_SETLEASE, libc::F_UNLCK)),
        }
    }
}
