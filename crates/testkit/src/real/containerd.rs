use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use super::sandbox::{Sandbox, command};
use crate::{Finish, PATIENCE, Process, eventually};

/// containerd with an empty store, driven by `ctr`.
pub struct Containerd {
    pub process: Process,
    programs: PathBuf,
    dir: TempDir,
}

impl Containerd {
    /// The one on `PATH`.
    pub fn start(sandbox: &Sandbox) -> Self {
        Self::start_with(sandbox, Path::new(""), &std::env::temp_dir(), "")
    }

    /// The 2.x that `tests/lab/install.sh` unpacks, with its state under `parent` and more tables in its config.
    pub fn start_newest(sandbox: &Sandbox, parent: &Path, tables: &str) -> Self {
        Self::start_with(sandbox, &Self::programs_of("forky"), parent, tables)
    }

    /// The one that `tests/lab/install.sh` unpacks from this Debian suite.
    pub fn start_from(sandbox: &Sandbox, suite: &str) -> Self {
        Self::start_with(sandbox, &Self::programs_of(suite), &std::env::temp_dir(), "")
    }

    /// Where the containerd of a Debian suite is. That of bookworm is the machine's own.
    pub fn programs_of(suite: &str) -> PathBuf {
        let prefix = std::env::var_os("LAB_PREFIX").unwrap_or("/opt/lab".into());
        let root =
            if suite == "bookworm" { "/".into() } else { Path::new(&prefix).join("containerd").join(suite) };
        root.join("usr/bin")
    }

    /// The hosts directory that pulls use.
    pub fn hosts_dir(&self) -> PathBuf {
        self.dir.path().join("certs.d")
    }

    fn start_with(_: &Sandbox, programs: &Path, parent: &Path, tables: &str) -> Self {
        let dir = TempDir::new_in(parent).unwrap();
        let at = dir.path().display();
        let config = format!(
            "version = 2\nroot = '{at}/root'\nstate = '{at}/state'\ngrpc.address = '{at}/socket'\n\
             disabled_plugins = ['io.containerd.grpc.v1.cri', 'io.containerd.internal.v1.opt',\n\
             'io.containerd.snapshotter.v1.aufs']\n{tables}"
        );
        fs::write(dir.path().join("config.toml"), config).unwrap();
        let process = Process::spawn(
            command(programs.join("containerd")).arg("--config").arg(dir.path().join("config.toml")),
        );
        process.wait_for_log("containerd successfully booted");
        eventually("containerd listens", || dir.path().join("socket").exists());
        Self { process, programs: programs.into(), dir }
    }

    /// Writes the `hosts.toml` of `name`: the mirror, if any, and then the server.
    pub fn route(&self, name: &str, mirror: Option<SocketAddr>, server: &str) {
        write_hosts(self.dir.path(), name, mirror, server);
    }

    /// Downloads, verifies and unpacks. The error is what `ctr` said.
    pub fn pull(&self, image: &str, flags: &[&str]) -> Result<(), String> {
        let mut ctr = self.ctr();
        ctr.arg(format!("--timeout={}s", PATIENCE.as_secs())).args(["images", "pull", "--hosts-dir"]);
        let output = ctr.arg(self.dir.path().join("certs.d")).args(flags).arg(image).output().unwrap();
        if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
    }

    /// Removes the image with its content and snapshots.
    pub fn remove(&self, image: &str) {
        assert!(self.ctr().args(["images", "remove", "--sync", image]).finish().status.success());
    }

    /// The table of images, with their digests.
    pub fn images(&self) -> String {
        String::from_utf8_lossy(&self.ctr().args(["images", "list"]).finish().stdout).into()
    }

    /// Such as `1.7.24~ds1`.
    pub fn version(&self) -> String {
        let output = command(self.programs.join("containerd")).arg("--version").finish().stdout;
        String::from_utf8_lossy(&output).split(' ').nth(2).unwrap().trim_start_matches('v').into()
    }

    /// The directories of the overlayfs snapshots that were made last, the oldest of them first.
    pub fn newest_snapshots(&self, count: usize) -> Vec<PathBuf> {
        let snapshots = self.dir.path().join("root/io.containerd.snapshotter.v1.overlayfs/snapshots");
        let id = |entry: fs::DirEntry| entry.file_name().to_str()?.parse::<u64>().ok();
        let mut ids: Vec<_> =
            fs::read_dir(&snapshots).unwrap().filter_map(|entry| id(entry.unwrap())).collect();
        ids.sort_unstable();
        ids[ids.len() - count..].iter().map(|id| snapshots.join(format!("{id}/fs"))).collect()
    }

    fn ctr(&self) -> Command {
        let mut ctr = command(self.programs.join("ctr"));
        ctr.arg("--address").arg(self.dir.path().join("socket"));
        ctr
    }
}

pub(super) fn write_hosts(dir: &Path, name: &str, mirror: Option<SocketAddr>, server: &str) {
    let host = |url: &str| format!("[host.'{url}']\ncapabilities = ['pull', 'resolve']\n");
    // Before 2.0, a file with only `server` is ignored.
    let first = mirror.map_or(host(server), |mirror| host(&format!("http://{mirror}")));
    let directory = dir.join("certs.d").join(name);
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join("hosts.toml"), format!("server = '{server}'\n{first}")).unwrap();
}
