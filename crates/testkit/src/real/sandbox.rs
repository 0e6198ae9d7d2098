use std::{
    ffi::OsStr,
    fs::{self, File},
    marker::PhantomData,
    net::IpAddr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::TempDir;

/// Proof that this thread, and all that it starts from now on, has a network of only its own loopback and
/// mounts of its own. No fallback to a real registry can leave it, and any port is free.
pub struct Sandbox(PhantomData<*const ()>);

impl Sandbox {
    #[allow(unsafe_code, reason = "unshare has no safe form")]
    pub fn enter() -> Self {
        // SAFETY: the call is unsafe for `FILES`, which would part this thread's descriptors from the others'.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWNS) }.expect("namespaces need root");
        run("mount --make-rprivate /");
        run("mount -t tmpfs tmpfs /run");
        run("ip link set lo up");
        Self(PhantomData)
    }

    pub fn disable_ipv6(&self) {
        fs::write("/proc/sys/net/ipv6/conf/lo/disable_ipv6", "1").unwrap();
    }

    /// Where the machine's default is BBR, its pacing costs a sender on loopback as much as copying the bytes does.
    pub fn stop_pacing(&self) {
        fs::write("/proc/sys/net/ipv4/tcp_congestion_control", "reno").unwrap();
    }

    /// Gives the sandbox an address that is not loopback, names it, and makes `authority` the system's only CA.
    pub fn add_host(&self, name: &str, authority: &Path) -> IpAddr {
        let address = IpAddr::from([198, 51, 100, 1]);
        run(&format!("ip address add {address}/32 dev lo"));
        fs::write("/run/hosts", format!("127.0.0.1 localhost\n{address} {name}\n")).unwrap();
        run("mount --bind /run/hosts /etc/hosts");
        run(&format!("mount --bind {} /etc/ssl/certs/ca-certificates.crt", authority.display()));
        address
    }

    /// A new ext4 file system, on a loop device that goes away with it.
    pub fn disk(&self, size: u64) -> Disk {
        let dir = TempDir::new().unwrap();
        let (file, path) = (dir.path().join("image"), dir.path().join("mount"));
        File::create(&file).unwrap().set_len(size).unwrap();
        fs::create_dir(&path).unwrap();
        run(&format!("mkfs.ext4 -q -m 0 -E lazy_itable_init=0 {}", file.display()));
        run(&format!("mount -o loop {} {}", file.display(), path.display()));
        Disk { path, _dir: dir }
    }
}

pub struct Disk {
    path: PathBuf,
    _dir: TempDir,
}

impl Disk {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Has its writes pass the page cache of the file system beneath it, as those of a real disk do.
    pub fn uncached(self) -> Self {
        run(&format!(
            "losetup --direct-io=on {}",
            run(&format!("findmnt -n -o SOURCE {}", self.path.display()))
        ));
        self
    }

    pub fn free(&self) -> u64 {
        let disk = rustix::fs::statvfs(&self.path).unwrap();
        disk.f_bavail * disk.f_frsize
    }

    /// Has a stranger's file take all but `free` bytes. It first gives up what it took before.
    pub fn fill(&self, free: u64) {
        let file = File::create(self.path.join("stranger")).unwrap();
        let _ = rustix::fs::fallocate(
            file,
            rustix::fs::FallocateFlags::empty(),
            0,
            self.free().saturating_sub(free),
        );
    }

    /// Blocks every write until the guard is dropped.
    pub fn freeze(&self) -> impl Drop {
        struct Frozen<'a>(&'a Path);
        impl Drop for Frozen<'_> {
            fn drop(&mut self) {
                let _ = command("fsfreeze").arg("--unfreeze").arg(self.0).status();
            }
        }
        run(&format!("fsfreeze --freeze {}", self.path.display()));
        Frozen(&self.path)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = command("umount").arg("--lazy").arg(&self.path).status();
    }
}

/// A command that inherits nothing but `PATH`: no proxy, no login, no runtime's address.
pub(super) fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    command.env_clear().env("PATH", path).stdin(Stdio::null());
    command
}

/// Runs a line of words, with no shell, and returns its output. It must succeed.
#[track_caller]
pub fn run(line: &str) -> String {
    let mut words = line.split_whitespace();
    let output = command(words.next().unwrap()).args(words).output();
    let output = output.unwrap_or_else(|error| panic!("{line}: {error}"));
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// A path under the prefix of `tests/lab/install.sh`.
pub fn lab_path(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("LAB_PREFIX").unwrap_or("/opt/lab".into())).join(path)
}
