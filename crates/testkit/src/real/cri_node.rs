//! containerd as a Kubernetes node runs it, driven over CRI.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use tempfile::TempDir;

use super::{
    cri::{CriCall, image_request},
    sandbox::{Sandbox, command, lab_path},
};
use crate::{Finish, PATIENCE, Process, Setup, eventually};

/// The versions of containerd that `tests/lab/install.sh` installs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    V1_6,
    V1_7,
    V2,
    /// Not one of them, but the program that the variable `CONTAINERD` names.
    Given,
}

impl Release {
    pub fn program(self, name: &str) -> PathBuf {
        match self {
            Self::V1_6 => name.into(),
            Self::V1_7 => lab_path("containerd/trixie/usr/bin").join(name),
            Self::V2 => lab_path("containerd/forky/usr/bin").join(name),
            Self::Given => PathBuf::from(
                std::env::var_os("CONTAINERD").expect("CONTAINERD must be the path of containerd"),
            )
            .with_file_name(name),
        }
    }
}

pub struct CriNode {
    pub process: Process,
    release: Release,
    /// Where the packages of `igzip` are unpacked. Without it containerd inflates by itself, as on most nodes.
    igzip: Option<PathBuf>,
    dir: TempDir,
}

impl CriNode {
    /// Its state goes under `parent`. `settings` continues the table of the CRI plug-in, and may add others.
    pub fn start(_: &Sandbox, release: Release, parent: &Path, settings: &str) -> Self {
        Self::new(release, parent, &Self::with_own_hosts(settings), None)
    }

    /// With the default `config_path`, so [`Self::route`] has no effect.
    pub fn start_stock(_: &Sandbox, release: Release) -> Self {
        // Before 2.2 it is no default, but is read in the same way.
        let list = "registry.config_path = '/etc/containerd/certs.d:/etc/docker/certs.d'";
        Self::new(release, &std::env::temp_dir(), if release == Release::Given { "" } else { list }, None)
    }

    /// Like [`Self::start`], and containerd 2 inflates with the `igzip` that is unpacked in `packages`.
    pub fn start_with_igzip(_: &Sandbox, parent: &Path, settings: &str, packages: &Path) -> Self {
        assert!(packages.join("usr/bin/igzip").exists());
        Self::new(Release::V2, parent, &Self::with_own_hosts(settings), Some(packages.into()))
    }

    fn with_own_hosts(settings: &str) -> String {
        format!("registry.config_path = '{{at}}/certs.d'\n{settings}")
    }

    fn new(release: Release, parent: &Path, settings: &str, igzip: Option<PathBuf>) -> Self {
        let dir = TempDir::new_in(parent).unwrap();
        let at = dir.path().display();
        let settings = settings.replace("{at}", &at.to_string());
        let config = format!(
            "version = 2\nroot = '{at}/root'\nstate = '{at}/state'\ngrpc.address = '{at}/socket'\n\
             disabled_plugins = ['io.containerd.internal.v1.opt', 'io.containerd.snapshotter.v1.aufs']\n\
             [plugins.'io.containerd.grpc.v1.cri']\n\
             cni.conf_dir = '{at}/cni'\n{settings}\n"
        );
        fs::write(dir.path().join("config.toml"), config).unwrap();
        let node = Self { process: Self::spawn(release, igzip.as_deref(), dir.path()), release, igzip, dir };
        node.wait_until_ready();
        node
    }

    fn spawn(release: Release, igzip: Option<&Path>, dir: &Path) -> Process {
        let mut containerd = command(release.program("containerd"));
        match igzip {
            None => containerd.env("CONTAINERD_DISABLE_IGZIP", "1").env("CONTAINERD_DISABLE_PIGZ", "1"),
            Some(packages) => {
                containerd.env("PATH", format!("{}/usr/bin:/usr/bin:/usr/sbin", packages.display())).env(
                    "LD_LIBRARY_PATH",
                    packages.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH)),
                )
            }
        };
        Process::spawn(containerd.arg("--config").arg(dir.join("config.toml")))
    }

    fn wait_until_ready(&self) {
        eventually("containerd serves CRI", || self.call("ListImages", &[], PATIENCE).wait().is_ok());
    }

    /// Kills containerd and starts it again.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Self::spawn(self.release, self.igzip.as_deref(), self.dir.path());
        self.wait_until_ready();
    }

    /// Writes the `hosts.toml` of `name`: the mirror, if any, and then the server.
    pub fn route(&self, name: &str, mirror: Option<SocketAddr>, server: &str) {
        super::containerd::write_hosts(self.dir.path(), name, mirror, server);
    }

    /// Where containerd has a blob, if it does.
    pub fn content_file(&self, digest: &str) -> PathBuf {
        self.dir.path().join("root/io.containerd.content.v1.content/blobs").join(digest.replace(':', "/"))
    }

    pub fn hosts_dir(&self) -> PathBuf {
        self.dir.path().join("certs.d")
    }

    pub fn socket(&self) -> PathBuf {
        self.dir.path().join("socket")
    }

    /// Has the agent of `setup` unpack for this containerd, and leave its mirrors to [`Self::route`].
    pub fn with_unpacking(&self, setup: Setup) -> Setup {
        setup
            .set("runtime.kind", "external")
            .set("runtime.containerd_config", self.dir.path().join("config.toml"))
            .set("unpack.socket", self.dir.path().join("socket"))
    }

    pub fn pull(&self, image: &str) -> Result<(), String> {
        self.start_pull(image, None, PATIENCE).wait().map(drop)
    }

    pub fn start_pull(&self, image: &str, login: Option<(&str, &str)>, deadline: Duration) -> CriCall {
        self.call("PullImage", &image_request(image, login), deadline)
    }

    pub fn has_image(&self, image: &str) -> bool {
        !self.call("ImageStatus", &image_request(image, None), PATIENCE).wait().unwrap().is_empty()
    }

    /// As the kubelet's image collection does it.
    pub fn remove(&self, image: &str) {
        self.call("RemoveImage", &image_request(image, None), PATIENCE).wait().unwrap();
    }

    fn call(&self, method: &str, message: &[u8], deadline: Duration) -> CriCall {
        CriCall::start(&self.dir.path().join("socket"), method, message, deadline)
    }

    /// Runs `ctr` in the kubelet's namespace. It must succeed.
    #[track_caller]
    pub fn ctr(&self, arguments: &[&str]) -> String {
        let mut ctr = command(self.release.program("ctr"));
        ctr.arg("--address").arg(self.dir.path().join("socket")).args(["--namespace", "k8s.io"]);
        let output = ctr.args(arguments).finish();
        assert!(output.status.success(), "ctr {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into()
    }

    /// The directory of each snapshot on the disk, whether or not containerd still lists it.
    pub fn snapshot_directories(&self) -> Vec<PathBuf> {
        let snapshots = self.dir.path().join("root/io.containerd.snapshotter.v1.overlayfs/snapshots");
        fs::read_dir(snapshots).unwrap().map(|entry| entry.unwrap().path().join("fs")).collect()
    }

    pub fn nearpull_leases(&self) -> usize {
        self.ctr(&["leases", "list", "--quiet"]).lines().filter(|id| id.starts_with("nearpull")).count()
    }
}
