//! Takes from the child everything that extracting does not need, before it reads the first byte of a layer.
//!
//! The extractor's own path handling stays within the layer. Should an archive take over the process, it still
//! could not leave: its root is the layer's directory, and it can open no socket, no device and no existing file.
//! The lower layers are open only in the later process that completes unlisted parents, which reads no archive.
//! The process that rebuilds an archive has the same root, and can read the files there and change nothing.

use std::os::fd::BorrowedFd;

use rustix::{
    fs::Mode,
    process::{self, Resource, Rlimit},
    thread::{self, CapabilitySet, CapabilitySets},
};

use super::seccomp::{self, Access};
use crate::{
    Reason,
    declined::{Attempt, Result},
    directory::MAX_OPEN_FILES,
};

/// `SYS_ADMIN` is for `trusted.overlay.opaque`. The seccomp filter denies the other calls that it would allow.
const KEPT: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SYS_ADMIN);

/// Closes whatever the parent itself inherited without close-on-exec. Linux before 5.9 lacks the call.
#[allow(unsafe_code, reason = "close_range has no safe form")]
pub fn close_other_descriptors() {
    // SAFETY: this is the first thing that the child does, so no value owns a descriptor above 2.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

pub fn require_all_capabilities() -> Result<()> {
    require(KEPT | CapabilitySet::SYS_CHROOT)
}

fn require(needed: CapabilitySet) -> Result<()> {
    let missing: Vec<_> = (needed - held()?).iter_names().map(|(name, _)| name).collect();
    if missing.is_empty() {
        return Ok(());
    }
    Err(Reason::Failed.because(format_args!("unpacking needs the capabilities {}", missing.join(", "))))
}

fn held() -> Result<CapabilitySet> {
    Ok(thread::capabilities(None).or_cannot("read the capabilities")?.effective)
}

/// Must be called while the process has one thread.
pub fn enter(root: BorrowedFd<'_>, access: Access) -> Result<()> {
    process::umask(Mode::empty());
    process::fchdir(root).or_cannot("enter the layer's directory")?;
    // A core dump would land in the layer.
    process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })
        .or_cannot("turn off core dumps")?;
    // Growing the table of descriptors takes milliseconds once threads share it, so it is grown now.
    drop(rustix::io::fcntl_dupfd_cloexec(root, MAX_OPEN_FILES as i32));

    // The first reading of a clock looks up the process's auxiliary vector, which the filter would deny.
    let _ = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);

    // An ordinary user, as in tests, cannot change root, and has no privileges to confine.
    if process::geteuid().is_root() || !held()?.is_empty() {
        // Without `FSETID` the kernel would drop setgid bits in silence. Any other lack shows as an error.
        require(CapabilitySet::SYS_CHROOT | CapabilitySet::FSETID)?;
        process::chroot(".").or_cannot("change root to the layer's directory")?;
        let kept = held()? & if access == Access::Read { CapabilitySet::DAC_OVERRIDE } else { KEPT };
        let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
        thread::set_capabilities(None, sets).or_cannot("drop capabilities")?;
    }
    seccomp::install(access)
        .map_err(|error| Reason::Failed.because(format!("cannot filter system calls: {error}")))
}
