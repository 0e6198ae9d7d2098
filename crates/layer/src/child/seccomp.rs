//! The system calls that the child may make.
//!
//! `openat2` is not among them: its flags lie in memory, where a filter cannot see them, so it could open a device
//! that the archive has just created.

use std::collections::BTreeMap;

use libc::c_long;
use rustix::fs::OFlags;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use crate::directory::{CREATE_FILE, READ_FILE};

/// What the child does with the layer's files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Create,
    Read,
}

const ALWAYS: &[c_long] = &[
    // Reading the stream and looking at the layer.
    libc::SYS_close,
    libc::SYS_fchdir,
    libc::SYS_fgetxattr,
    libc::SYS_flistxattr,
    libc::SYS_fstat,
    libc::SYS_fstatfs,
    libc::SYS_getdents64,
    libc::SYS_getegid,
    libc::SYS_geteuid,
    libc::SYS_lseek,
    libc::SYS_newfstatat,
    libc::SYS_pread64,
    libc::SYS_read,
    libc::SYS_readlinkat,
    // Memory, threads, clocks, and the seeds of hash tables.
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_getrandom,
    libc::SYS_gettid,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_restart_syscall,
    libc::SYS_rseq,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sched_getaffinity,
    libc::SYS_sched_yield,
    libc::SYS_set_robust_list,
    libc::SYS_sigaltstack,
    libc::SYS_sysinfo,
];

/// These change what lies under a path, which the changed root confines.
const CREATING: &[c_long] = &[
    libc::SYS_fchmodat,
    libc::SYS_lsetxattr,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_symlinkat,
    libc::SYS_unlinkat,
];

/// These change what a descriptor refers to. The first three descriptors lead outside the layer.
const ABOVE_STDERR: &[c_long] = &[
    libc::SYS_fadvise64,
    libc::SYS_fchmod,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_fsetxattr,
    libc::SYS_pwrite64,
    libc::SYS_sync_file_range,
    libc::SYS_utimensat,
];

/// Applies to this thread and to those that it starts.
pub fn install(access: Access) -> Result<(), seccompiler::Error> {
    let rule = |argument, comparison, value: u32| {
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value.into())?;
        SeccompRule::new(vec![condition])
    };
    let with = |argument, flags: u32| rule(argument, SeccompCmpOp::MaskedEq(flags.into()), flags);
    let without = |argument, flags: u32| rule(argument, SeccompCmpOp::MaskedEq(flags.into()), 0);

    let mut rules: BTreeMap<_, _> = ALWAYS.iter().map(|&call| (call, Vec::new())).collect();
    let opened_as = |flags: OFlags| {
        let mask = flags | OFlags::ACCMODE | OFlags::CREATE | OFlags::TRUNC | OFlags::PATH;
        rule(2, SeccompCmpOp::MaskedEq(mask.bits().into()), flags.bits())
    };
    if access == Access::Create {
        rules.extend(CREATING.iter().map(|&call| (call, Vec::new())));
        rules.insert(libc::SYS_linkat, vec![rule(4, SeccompCmpOp::Eq, 0)?]);
        for &call in ABOVE_STDERR {
            rules.insert(call, vec![rule(0, SeccompCmpOp::Gt, 2)?]);
        }
    }
    let file = opened_as(if access == Access::Create { CREATE_FILE } else { READ_FILE })?;
    rules.extend([
        // Standard error takes the copy of the stream, if there is one.
        (libc::SYS_write, vec![rule(0, SeccompCmpOp::Ge, 2)?]),
        (libc::SYS_openat, vec![file, opened_as(OFlags::DIRECTORY)?]),
        (libc::SYS_fcntl, vec![rule(1, SeccompCmpOp::Eq, libc::F_GETFD as u32)?]),
        (libc::SYS_clone, vec![with(0, libc::CLONE_THREAD as u32)?]),
        (libc::SYS_mmap, vec![with(3, libc::MAP_ANONYMOUS as u32)?]),
        (libc::SYS_mprotect, vec![without(2, libc::PROT_EXEC as u32)?]),
    ]);
    // With this error the C library falls back from `clone3`, whose flags a filter cannot see, to `clone`.
    let otherwise = SeccompAction::Errno(libc::ENOSYS as u32);
    let filter =
        SeccompFilter::new(rules, otherwise, SeccompAction::Allow, std::env::consts::ARCH.try_into()?)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::net::UnixDatagram, process::Command, thread};

    use super::*;

    #[test]
    fn new_files_can_be_made_but_no_socket_process_or_existing_file_opened() {
        let dir = tempfile::tempdir().unwrap();
        let (old, new) = (dir.path().join("old"), dir.path().join("new"));
        fs::write(&old, "secret").unwrap();
        let attempts = move || {
            install(super::Access::Create).unwrap();
            let refused = [
                fs::File::open(&old).err(),
                fs::File::create(&old).err(),
                fs::rename(&old, &new).err(),
                UnixDatagram::unbound().err(),
                Command::new("true").status().err(),
                rustix::io::write(std::io::stdin(), b"").err().map(Into::into),
            ];
            (
                refused.map(|error| error?.raw_os_error()),
                fs::File::options().write(true).create_new(true).open(&new).is_ok(),
            )
        };
        assert_eq!(thread::spawn(attempts).join().unwrap(), ([Some(libc::ENOSYS); 6], true));
    }
}
