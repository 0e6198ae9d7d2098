//! Real containerd 2.x: download, verify and unpack.

use std::{
    fmt::{self, Display},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nearpull_testkit::{
    Daemon, GIB, Image, MIB, Process, Registry,
    real::{Containerd, Disk},
};

use crate::{
    APP, Bench, HOST,
    cold::{self, LARGE},
    costs::bytes_written,
    machine::mib,
    table::{Table, seconds},
};

enum Way {
    Defaults,
    Nearpull,
    /// containerd's own parallel fetch: so many downloads, of so many MiB each.
    Parallel(u64, u64),
}

impl Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Defaults => write!(f, "defaults"),
            Self::Nearpull => write!(f, "nearpull, defaults"),
            Self::Parallel(downloads, chunk) => write!(f, "{downloads} downloads of {chunk} MiB"),
        }
    }
}

struct Node {
    containerd: Containerd,
    daemon: Option<Daemon>,
}

impl Node {
    fn start(bench: &Bench, way: &Way, registry: &Registry, disk: Option<&Disk>) -> Self {
        let tables = match way {
            Way::Parallel(downloads, chunk) => format!(
                "[plugins.'io.containerd.transfer.v1.local']\n\
                 max_concurrent_downloads = {downloads}\nconcurrent_layer_fetch_buffer = {}",
                chunk * MIB
            ),
            _ => String::new(),
        };
        let parent = disk.map_or_else(std::env::temp_dir, |disk| disk.path().into());
        let containerd = Containerd::start_newest(&bench.sandbox, &parent, &tables);
        let daemon = matches!(way, Way::Nearpull).then(|| match disk {
            Some(disk) => bench.nearpull(registry).cache_in(disk.path().join("cache")).start(),
            None => bench.nearpull(registry).start(),
        });
        containerd.route(HOST, daemon.as_ref().map(Daemon::address), &registry.url());
        registry.forget();
        Self { containerd, daemon }
    }

    fn processes(&self) -> impl Iterator<Item = &Process> {
        self.daemon.as_deref().into_iter().chain([&self.containerd.process])
    }

    fn pull(&self) -> f64 {
        seconds(|| self.containerd.pull(&format!("{HOST}/{APP}:v1"), &[]).unwrap())
    }
}

pub fn distant_registry(bench: &Bench) -> Vec<Table> {
    let (registry, image) = (cold::distant_registry(), Image::unpackable(&LARGE));
    registry.push(APP, "v1", &image);
    let ways = [Way::Defaults, Way::Nearpull, Way::Parallel(8, 8), Way::Parallel(32, 4)];
    let table = bench.measure("containerd, cold", ["Seconds", "Peak MiB, with nearpull's"], &ways, |way| {
        let node = Node::start(bench, way, &registry, None);
        [node.pull(), mib(node.processes().map(Process::peak_memory).sum())]
    });
    vec![table.with_speed_up()]
}

pub fn slow_disk(bench: &Bench) -> Vec<Table> {
    let (registry, image) = (Registry::start(), Image::unpackable(&LARGE));
    registry.push(APP, "v1", &image);
    let columns = ["Seconds", "MiB written by its end", "MiB on the disk by its end"];
    let table =
        bench.measure("containerd, cold, 125 MiB/s disk", columns, &[Way::Defaults, Way::Nearpull], |way| {
            let disk = bench.sandbox.disk(8 * GIB);
            let throttle = Throttle::new(&disk, 125 * MIB);
            let node = Node::start(bench, way, &registry, Some(&disk));
            node.processes().for_each(|process| throttle.hold(process));
            let before = bytes_written(&disk);
            let seconds = node.pull();
            [
                seconds,
                mib(node.processes().map(Process::bytes_written).sum()),
                mib(bytes_written(&disk) - before),
            ]
        });
    vec![table.with_speed_up()]
}

/// A control group whose processes share a write rate on one device.
struct Throttle {
    group: PathBuf,
}

impl Throttle {
    fn new(disk: &Disk, rate: u64) -> Self {
        let device = disk.path().metadata().unwrap().dev();
        let device = format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
        let (root, file, rule) = match fs::exists("/sys/fs/cgroup/blkio").unwrap() {
            true => ("/sys/fs/cgroup/blkio", "blkio.throttle.write_bps_device", format!("{device} {rate}")),
            false => ("/sys/fs/cgroup", "io.max", format!("{device} wbps={rate}")),
        };
        let throttle = Self { group: Path::new(root).join(format!("nearpull-bench-{}", std::process::id())) };
        fs::create_dir(&throttle.group).unwrap();
        fs::write(throttle.group.join(file), rule).expect("the disk cannot be throttled");
        throttle
    }

    fn hold(&self, process: &Process) {
        fs::write(self.group.join("cgroup.procs"), process.id().to_string()).unwrap();
    }
}

impl Drop for Throttle {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.group);
    }
}
