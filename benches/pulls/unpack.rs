//! From the start of a CRI pull to its end, on images of real files: containerd 2.x alone, and with nearpull unpacking.

use std::{
    fmt::{self, Display},
    fs, thread,
    time::Duration,
};

use nearpull_testkit::{
    GIB, Image, KIB, Process, Registry,
    real::{CriNode, Release, run},
};

use crate::{
    APP, Bench, HOST, cold,
    images::{self, RealImage},
    machine::{self, mib},
    table::{Table, seconds},
};

const DISK: u64 = 16 * GIB;
const DEADLINE: Duration = Duration::from_secs(600);
/// containerd's own parallel fetch, as the `containerd` case finds it fastest.
const PARALLEL_FETCH: &str = "[plugins.'io.containerd.transfer.v1.local']\n\
                              max_concurrent_downloads = 32\nconcurrent_layer_fetch_buffer = 4194304";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Nearby,
    Warm,
    Distant,
}

impl Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nearby => "nearby registry",
            Self::Warm => "warm cache",
            Self::Distant => "distant registry",
        })
    }
}

pub fn run_on(bench: &Bench, real: RealImage) -> Vec<Table> {
    let (image, nearby, distant) = (real.image(), Registry::start(), cold::distant_registry());
    nearby.push(APP, "v1", &image);
    distant.push(APP, "v1", &image);
    let columns = [
        "containerd's defaults, s",
        "At its best, s",
        "nearpull, s",
        "Times the defaults",
        "Times its best",
        "Cores busy, %",
        "CPU seconds",
        "Peak MiB",
    ];
    // A warm cache is compared with the latest direct pulls from the nearby registry.
    let mut from_nearby = [0.0; 2];
    let sources = [Source::Nearby, Source::Warm, Source::Distant];
    vec![bench.measure(&format!("Image: {real}"), columns, &sources, |source| {
        let registry = if *source == Source::Distant { &distant } else { &nearby };
        if *source == Source::Nearby {
            from_nearby = direct(bench, registry, &image);
        }
        let [defaults, best] =
            if *source == Source::Distant { direct(bench, registry, &image) } else { from_nearby };
        let [own, busy, cpu, memory] = unpacked(bench, registry, &image, *source == Source::Warm);
        [defaults, best, own, defaults / own, best / own, busy, cpu, memory]
    })]
}

/// Seconds with containerd's defaults, and with `igzip` and its parallel fetch.
fn direct(bench: &Bench, registry: &Registry, image: &Image) -> [f64; 2] {
    [false, true].map(|is_tuned| {
        let (disk, igzip) = (bench.sandbox.disk(DISK), images::packages("inflaters"));
        let node = match is_tuned {
            false => CriNode::start(&bench.sandbox, Release::V2, disk.path(), ""),
            true => CriNode::start_with_igzip(&bench.sandbox, disk.path(), PARALLEL_FETCH, &igzip),
        };
        node.route(HOST, None, &registry.url());
        settle(image);
        pull(&node)
    })
}

/// Seconds, the share of them in which the cores were busy, the whole machine's CPU seconds, and the agent's MiB.
fn unpacked(bench: &Bench, registry: &Registry, image: &Image, is_warm: bool) -> [f64; 4] {
    let disk = bench.sandbox.disk(DISK);
    let node = CriNode::start(&bench.sandbox, Release::V2, disk.path(), "");
    let daemon = node.with_unpacking(bench.nearpull(registry)).cache_in(disk.path().join("cache")).start();
    let agent = daemon.setup.start_agent();
    node.route(HOST, Some(daemon.address()), &registry.url());
    if is_warm {
        let client = daemon.client(HOST, APP);
        image.blobs().for_each(|blob| drop(client.blob(blob).open().skip().unwrap()));
        daemon.wait_until_stored(HOST, image.blobs());
    }
    agent.wait_for_log("ready to unpack");
    settle(image);

    let (idle, mut memory) = (machine::idle_seconds(), 0);
    let (seconds, idle) = thread::scope(|scope| {
        let pull = scope.spawn(|| (pull(&node), machine::idle_seconds() - idle));
        while !pull.is_finished() {
            memory = memory.max(memory_with_children(&agent));
            thread::sleep(Duration::from_millis(50));
        }
        pull.join().unwrap()
    });
    agent.wait_for_log("unpacked an image");
    let available = seconds * thread::available_parallelism().unwrap().get() as f64;
    [seconds, 100.0 * (1.0 - idle / available), available - idle, mib(memory)]
}

/// Keeps the last run's writes, and the host's lending of memory, out of the next run's time.
pub fn settle(image: &Image) {
    run("sync");
    machine::reclaim_memory(6 * image.size());
}

pub fn pull(node: &CriNode) -> f64 {
    seconds(|| drop(node.start_pull(&format!("{HOST}/{APP}:v1"), None, DEADLINE).wait().unwrap()))
}

/// The children run the same program, so its code is counted once.
fn memory_with_children(agent: &Process) -> u64 {
    let read = |path: String| fs::read_to_string(path).unwrap_or_default();
    let own_memory = |child: &str| {
        let status = read(format!("/proc/{child}/status"));
        let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
        kib.map_or(0, |kib| kib.parse::<u64>().unwrap() * KIB)
    };
    let children = read(format!("/proc/{0}/task/{0}/children", agent.id()));
    agent.memory() + children.split_whitespace().map(own_memory).sum::<u64>()
}
