//! Real containerd 2.x: download, verify and unpack.

use std::fmt::{self, Display};

use nearpull_testkit::{Daemon, Image, MIB, Process, Registry, real::Containerd};

use crate::{
    APP, Bench, HOST,
    cold::{self, LARGE},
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
    fn start(bench: &Bench, way: &Way, registry: &Registry) -> Self {
        let tables = match way {
            Way::Parallel(downloads, chunk) => format!(
                "[plugins.'io.containerd.transfer.v1.local']\n\
                 max_concurrent_downloads = {downloads}\nconcurrent_layer_fetch_buffer = {}",
                chunk * MIB
            ),
            _ => String::new(),
        };
        let containerd = Containerd::start_newest(&bench.sandbox, &std::env::temp_dir(), &tables);
        let daemon = matches!(way, Way::Nearpull).then(|| bench.nearpull(registry).start());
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
        let node = Node::start(bench, way, &registry);
        [node.pull(), mib(node.processes().map(Process::peak_memory).sum())]
    });
    vec![table.with_speed_up()]
}
