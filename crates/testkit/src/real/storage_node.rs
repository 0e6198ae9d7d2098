//! A node whose images lie in containers/storage, pulled by CRI-O or by a stand-in for it.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::SocketAddr,
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    cri::{CriCall, image_request},
    sandbox::{Sandbox, command, lab_path, run},
};
use crate::{Finish, PATIENCE, Process, Setup, eventually};

/// What pulls. For a skopeo, the test's own process answers on CRI-O's socket, and skopeo is its child.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Puller {
    OldSkopeo,
    NewSkopeo,
    /// The program that the variable `CRIO` names.
    Crio,
}

pub struct StorageNode {
    crio: Option<Process>,
    puller: Puller,
    dir: TempDir,
}

/// A pull in progress. Dropping it cancels the pull.
pub enum Pull {
    Skopeo(Process),
    Crio(CriCall),
}

impl Pull {
    pub fn wait(self) -> Result<(), String> {
        match self {
            Self::Skopeo(mut skopeo) => skopeo.wait().success().then_some(()).ok_or_else(|| skopeo.log()),
            Self::Crio(call) => call.wait().map(drop),
        }
    }
}

impl StorageNode {
    /// Its state goes under `parent`. It looks for the images of `name` at the mirror, if any, and then at the server.
    pub fn start(
        _: &Sandbox,
        puller: Puller,
        parent: &Path,
        name: &str,
        mirror: Option<SocketAddr>,
        server: SocketAddr,
    ) -> Self {
        // The libraries keep a cache and locks there, whatever they are told.
        for shared in ["/var/lib/containers", "/dev/shm"] {
            fs::create_dir_all(shared).unwrap();
            run(&format!("mount -t tmpfs tmpfs {shared}"));
        }
        let mut node = Self { crio: None, puller, dir: TempDir::new_in(parent).unwrap() };
        let at = node.dir.path().display().to_string();
        let mirror =
            mirror.map(|mirror| format!("mirror = [{{location = '{mirror}/{name}', insecure = true}}]"));
        node.write(
            "registries.conf",
            &format!(
                "[[registry]]\nprefix = '{name}'\nlocation = '{server}'\ninsecure = true\n{}",
                mirror.unwrap_or_default()
            ),
        );
        node.write(
            "storage.conf",
            &format!("[storage]\ndriver = 'overlay'\ngraphroot = '{at}/root'\nrunroot = '{at}/run'"),
        );
        node.write("policy.json", r#"{"default": [{"type": "insecureAcceptAnything"}]}"#);
        match puller {
            Puller::Crio => node.start_crio(),
            _ => node.stand_in(),
        }
        node
    }

    fn start_crio(&mut self) {
        let at = self.dir.path().display().to_string();
        let config = format!(
            "[crio]\nroot = '{at}/root'\nrunroot = '{at}/run'\nlog_dir = '{at}/log'\nversion_file_persist = '{at}/version'\n\
             clean_shutdown_file = '{at}/clean'\napi.listen = '{at}/crio.sock'\nnri.enable_nri = false\n\
             network = {{network_dir = '{at}/cni', plugin_dirs = ['{at}/cni']}}\n\
             image = {{signature_policy = '{at}/policy.json', signature_policy_dir = '{at}/policies', namespaced_auth_dir = '{at}/auth'}}\n\
             [crio.runtime]\ncgroup_manager = 'cgroupfs'\npinns_path = '/bin/true'\ndefault_runtime = 'runc'\n\
             runtimes.runc = {{monitor_cgroup = 'pod'}}\nruntimes.crun = {{runtime_path = '/usr/sbin/runc', monitor_cgroup = 'pod'}}\n"
        );
        self.write("crio.conf", &config);
        let mut crio = self.command(std::env::var_os("CRIO").expect("CRIO must be the path of crio").into());
        crio.args([
            "--config-dir=",
            &format!("--config={at}/crio.conf"),
            &format!("--registries-conf={at}/registries.conf"),
        ]);
        let crio = self.crio.insert(Process::spawn(&mut crio));
        let socket = PathBuf::from(format!("{at}/crio.sock"));
        eventually("CRI-O serves", || {
            assert!(crio.is_running());
            CriCall::start(&socket, "ListImages", &[], PATIENCE).wait().is_ok()
        });
    }

    fn stand_in(&self) {
        let same = json!([{ "container_id": 0, "host_id": 0, "size": u32::MAX }]);
        let info = json!({ "storage_driver": "overlay", "storage_root": self.root(), "default_id_mappings": { "uids": same, "gids": same } });
        self.write("info", &info.to_string());
        self.write("config", "[crio]");
        self.podman(&["images"]).unwrap();
        let (listener, dir) =
            (UnixListener::bind(self.path("crio.sock")).unwrap(), self.dir.path().to_owned());
        thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let head = Vec::from_iter(
                    BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
                );
                let file = head.first().and_then(|line| line.split([' ', '/']).nth(2)).unwrap_or_default();
                let _ = write!(
                    client,
                    "HTTP/1.0 200 OK\r\n\r\n{}",
                    fs::read_to_string(dir.join(file)).unwrap_or_default()
                );
            }
        });
    }

    /// A stand-in's files `info` and `config` are what it answers.
    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn root(&self) -> PathBuf {
        self.path("root")
    }

    fn command(&self, program: PathBuf) -> Command {
        let mut command = command(program);
        command
            .env("HOME", self.dir.path())
            .env("TMPDIR", self.dir.path())
            .env("CONTAINERS_STORAGE_CONF", self.path("storage.conf"));
        command.env("CONTAINERS_HELPER_BINARY_DIR", lab_path("containers/lib/podman"));
        command.env("CONTAINERS_REGISTRIES_CONF", self.path("registries.conf"));
        command
    }

    fn tool(&self, name: &str) -> PathBuf {
        if self.puller == Puller::OldSkopeo { name.into() } else { lab_path("containers/bin").join(name) }
    }

    /// Has the agent of `setup` unpack into this store.
    pub fn with_unpacking(&self, setup: Setup) -> Setup {
        setup.set("runtime.kind", "external").set("unpack.socket", self.path("crio.sock"))
    }

    pub fn pull(&self, image: &str) -> Result<(), String> {
        self.start_pull(image, PATIENCE).wait()
    }

    pub fn start_pull(&self, image: &str, deadline: Duration) -> Pull {
        match self.puller {
            Puller::Crio => Pull::Crio(CriCall::start(
                &self.path("crio.sock"),
                "PullImage",
                &image_request(image, None),
                deadline,
            )),
            _ => self.copy(self.command(self.tool("skopeo")), image),
        }
    }

    /// By a skopeo that is no child of the runtime, into the same store.
    pub fn pull_as_stranger(&self, image: &str) -> Result<(), String> {
        let mut timeout = self.command("timeout".into());
        timeout.arg("90").arg(self.tool("skopeo"));
        self.copy(timeout, image).wait()
    }

    fn copy(&self, mut skopeo: Command, image: &str) -> Pull {
        skopeo
            .arg("--registries.d=/etc/containers/registries.d")
            .arg("--policy")
            .arg(self.path("policy.json"))
            .arg("--registries-conf")
            .arg(self.path("registries.conf"));
        Pull::Skopeo(Process::spawn(skopeo.args([
            "copy",
            &format!("docker://{image}"),
            &format!("containers-storage:{image}"),
        ])))
    }

    pub fn remove(&self, image: &str) {
        match self.puller {
            Puller::Crio => drop(
                CriCall::start(&self.path("crio.sock"), "RemoveImage", &image_request(image, None), PATIENCE)
                    .wait()
                    .unwrap(),
            ),
            _ => drop(self.podman(&["rmi", image]).unwrap()),
        }
    }

    pub fn podman(&self, arguments: &[&str]) -> Result<String, String> {
        self.run_podman(self.tool("podman"), arguments)
    }

    /// `podman system check`, which only the new podman has.
    #[track_caller]
    pub fn assert_sound(&self) {
        assert_eq!(
            self.run_podman(lab_path("containers/bin/podman"), &["system", "check"]),
            Ok(String::new())
        );
    }

    fn run_podman(&self, program: PathBuf, arguments: &[&str]) -> Result<String, String> {
        let mut podman = self.command(program);
        podman
            .args(["--cgroup-manager=cgroupfs", "--events-backend=none", "--runtime=runc", "--tmpdir"])
            .arg(self.path("podman"));
        let output = podman.args(arguments).finish();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        if output.status.success() {
            Ok(text(&output.stdout))
        } else {
            Err(text(&output.stdout) + &text(&output.stderr))
        }
    }

    /// The entries of `layers.json`.
    pub fn layers(&self) -> Vec<Value> {
        let bytes = fs::read(self.root().join("overlay-layers/layers.json")).unwrap_or("[]".into());
        serde_json::from_slice::<Option<_>>(&bytes).unwrap().unwrap_or_default()
    }
}

impl Drop for StorageNode {
    fn drop(&mut self) {
        self.crio = None;
        let _ = command("umount").args(["--lazy", "--quiet"]).arg(self.root().join("overlay")).status();
    }
}
