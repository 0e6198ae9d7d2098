use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fmt::Debug,
    fs::{self, File, Permissions},
    net::SocketAddr,
    ops::{Deref, DerefMut},
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use tempfile::TempDir;

use crate::{Authority, Blob, Bucket, Call, Client, Port, Process, Registry, eventually};

/// How to run `nearpull serve`. Clones share one directory, so starting twice is a restart or an upgrade.
#[derive(Clone)]
pub struct Setup {
    program: PathBuf,
    dir: Arc<TempDir>,
    cache_dir: PathBuf,
    listen: Vec<String>,
    settings: BTreeMap<String, String>,
    tables: String,
    env: BTreeMap<String, OsString>,
    _no_docker_hub: Arc<Port>,
}

impl Setup {
    /// The defaults, except that nothing of the machine is read, and that `docker.io` is a closed port.
    pub fn new(program: impl Into<PathBuf>) -> Self {
        let (dir, closed) = (Arc::new(TempDir::new().unwrap()), Arc::new(Port::reserve()));
        Self {
            program: program.into(),
            cache_dir: dir.path().join("cache"),
            dir,
            listen: vec!["127.0.0.1:0".into()],
            settings: BTreeMap::new(),
            tables: String::new(),
            env: BTreeMap::new(),
            _no_docker_hub: closed.clone(),
        }
        .set("upstream.hosts_dirs", [""; 0])
        .set_for("docker.io", "url", closed.url())
    }

    /// Sets a dotted key to a string, path, number, boolean or list, whose `Debug` forms are TOML.
    pub fn set(mut self, key: &str, value: impl Debug) -> Self {
        self.settings.insert(key.into(), format!("{value:?}"));
        self
    }

    /// Leaves a key at its default.
    pub fn unset(mut self, key: &str) -> Self {
        self.settings.remove(key);
        self
    }

    /// Sets a key of `[registry."name"]`.
    pub fn set_for(self, name: &str, key: &str, value: impl Debug) -> Self {
        self.set(&format!("registry.{name:?}.{key}"), value)
    }

    /// Has `registry` serve the images of `name`.
    pub fn registry(self, name: &str, registry: &Registry) -> Self {
        self.set_for(name, "url", registry.url())
    }

    /// Uses `s3://images/cluster` at that server. With keys and an endpoint, no cloud is ever asked for anything.
    pub fn bucket_at(self, endpoint: &str) -> Self {
        self.set("bucket.url", "s3://images/cluster")
            .set("bucket.endpoint", endpoint)
            .set("bucket.timeout", "10m")
            .env("AWS_ACCESS_KEY_ID", Bucket::KEY_ID)
            .env("AWS_SECRET_ACCESS_KEY", Bucket::SECRET)
    }

    pub fn bucket(self, bucket: &Bucket) -> Self {
        self.bucket_at(&bucket.url())
    }

    /// Makes it the one of `members` that listens at `own`.
    pub fn peer(self, authority: &Authority, own: SocketAddr, members: &[SocketAddr]) -> Self {
        let identity = authority.issue("nearpull-peer");
        for (name, file) in
            [("ca.crt", authority.file()), ("tls.crt", identity.cert), ("tls.key", identity.key)]
        {
            self.write(&format!("peer/{name}"), fs::read(file).unwrap());
        }
        let members = Vec::from_iter(members.iter().map(ToString::to_string));
        self.set("peers.listen", own.to_string()).set("peers.members", members).set("peers.tls_dir", "peer")
    }

    /// Appends whole TOML tables.
    pub fn tables(mut self, toml: &str) -> Self {
        self.tables += &format!("{toml}\n");
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.insert(name.into(), value.as_ref().into());
        self
    }

    pub fn listen(self, addresses: &[impl ToString]) -> Self {
        Self { listen: addresses.iter().map(ToString::to_string).collect(), ..self }
    }

    pub fn cache_in(self, dir: impl Into<PathBuf>) -> Self {
        Self { cache_dir: dir.into(), ..self }
    }

    /// The directory of the configuration file, where relative paths start.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn cache_dir(&self) -> &Path {
        &self.cache_dir
    }

    /// Replaces a file under [`Self::dir`] in one step.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let (path, draft) = (self.dir().join(name), self.dir().join("draft"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, content).unwrap();
        fs::rename(draft, &path).unwrap();
        path
    }

    pub fn config_file(&self) -> PathBuf {
        let keys: String = self.settings.iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
        self.write("nearpull.toml", keys + &self.tables)
    }

    /// The program with no arguments, in an environment of only what [`Self::env`] gave.
    pub fn program(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.env_clear().env("HOME", self.dir()).env("PATH", "/usr/bin:/bin").envs(&self.env);
        command.stdin(Stdio::null());
        command
    }

    pub fn command(&self) -> Command {
        let mut command = self.program();
        command.arg("serve").arg("--config").arg(self.config_file()).arg("--cache-dir").arg(&self.cache_dir);
        command.args(self.listen.iter().flat_map(|address| ["--listen", address]));
        command
    }

    #[track_caller]
    pub fn start(&self) -> Daemon {
        self.start_as(&mut self.command())
    }

    /// Runs `nearpull agent` with the same configuration and cache.
    pub fn start_agent(&self) -> Process {
        let mut command = self.program();
        command.arg("agent").arg("--config").arg(self.config_file()).arg("--cache-dir").arg(&self.cache_dir);
        Process::spawn(&mut command)
    }

    /// Runs `command` in place of the usual one, and waits until it listens.
    #[track_caller]
    pub fn start_as(&self, command: &mut Command) -> Daemon {
        let mut process = Process::spawn(command);
        let mut address = None;
        eventually("nearpull listens", || {
            assert!(process.is_running(), "nearpull exited");
            address = listening(&process.log()).first().copied();
            address.is_some()
        });
        Daemon { process, address: address.unwrap(), setup: self.clone() }
    }
}

fn listening(log: &str) -> Vec<SocketAddr> {
    let addresses = log.split("listening address=").skip(1);
    addresses.filter_map(|rest| rest.split_once(char::is_whitespace)?.0.parse().ok()).collect()
}

/// A running `nearpull serve`.
pub struct Daemon {
    process: Process,
    address: SocketAddr,
    pub setup: Setup,
}

impl Daemon {
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Every address that it has announced so far.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        listening(&self.log())
    }

    /// A client that names the registry by `?ns=`, as containerd does.
    pub fn client(&self, registry: &str, repository: &str) -> Client {
        Client::new(self.address, repository).ns(registry)
    }

    #[track_caller]
    pub fn wait_for_peers(&self, count: usize) {
        let line = format!("nearpull_peers{{state=\"up\"}} {count}\n");
        eventually("the peers are up", || Call::new(self.address, "/metrics").get().text().contains(&line));
    }

    /// Stops it with SIGTERM, and starts another on the same cache.
    #[track_caller]
    pub fn restart(mut self) -> Self {
        assert!(self.stop().success());
        self.setup.start()
    }

    /// Where the blob is once it is committed.
    pub fn blob_file(&self, registry: &str, blob: &Blob) -> PathBuf {
        let blobs = self.setup.cache_dir.join("v1/blobs");
        blobs.join(registry.replace(':', "_")).join(blob.digest().replace(':', "-"))
    }

    /// Opens a stored blob for writing, though the proxy may have made it read-only.
    pub fn tamper_with(&self, registry: &str, blob: &Blob) -> File {
        let path = self.blob_file(registry, blob);
        let before = path.metadata().unwrap().permissions();
        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        let file = File::options().write(true).open(&path).unwrap();
        file.set_permissions(before).unwrap();
        file
    }

    /// Flips one bit of a stored blob as a failing disk would: its times stay, and none of it is in memory.
    pub fn rot(&self, registry: &str, blob: &Blob, offset: u64) {
        let file = self.tamper_with(registry, blob);
        let modified = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(&[blob.slice(offset..offset + 1)[0] ^ 1], offset).unwrap();
        file.set_modified(modified).unwrap();
        file.sync_all().unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    }

    /// A blob is committed a little after its last byte is served.
    #[track_caller]
    pub fn wait_until_stored<'a>(&self, registry: &str, blobs: impl IntoIterator<Item = &'a Blob>) {
        for blob in blobs {
            eventually(&format!("{blob:?} is stored"), || self.blob_file(registry, blob).exists());
        }
    }

    /// The files at or under a path of the cache directory.
    pub fn files(&self, under: &str) -> Vec<PathBuf> {
        let (mut files, mut pending) = (Vec::new(), vec![self.setup.cache_dir.join(under)]);
        while let Some(path) = pending.pop() {
            match fs::read_dir(&path) {
                Ok(entries) => pending.extend(entries.flatten().map(|entry| entry.path())),
                Err(_) if path.is_file() => files.push(path),
                Err(_) => {}
            }
        }
        files
    }
}

impl Deref for Daemon {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Daemon {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
