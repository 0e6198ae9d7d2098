//! Images of gigabytes, on a node with less memory than the image and on a disk that the page cache cannot hide.

mod neighbour;

use std::{
    fmt::{self, Display},
    fs::File,
    io::Write,
    thread,
    time::Duration,
};

use nearpull_testkit::{
    Authority, Blob, Compression, Daemon, GIB, Image, MIB, Port, Process, Registry, Setup,
    real::{CriNode, Disk, Release, run},
};

use crate::{
    APP, Bench, HOST,
    costs::bytes_written,
    images,
    machine::{self, mib},
    table::{Table, seconds},
    throttle::Throttle,
    unpack::pull,
};

const DISCARDS: &str = "[plugins.'io.containerd.cri.v1.images']\ndiscard_unpacked_layers = true";

/// Rates are in bytes a second.
#[derive(Clone, Copy)]
struct Limits {
    /// What is left for the node's programs and its page cache.
    memory: u64,
    disk: Option<u64>,
    connection: Option<u64>,
}

const SMALL_NODE: Limits = Limits { memory: 3 * GIB / 2, disk: None, connection: None };
const SLOW_DISK: Limits = Limits { disk: Some(125 * MIB), ..SMALL_NODE };

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Defaults,
    Best,
    Discarding,
    NearpullAlone,
    NearpullKeeping,
    NearpullDiscarding,
    Floor,
}

impl Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Defaults => "containerd's defaults",
            Self::Best => "containerd at its best",
            Self::Discarding => "containerd, layers discarded",
            Self::NearpullAlone => "nearpull, no unpacking",
            Self::NearpullKeeping => "nearpull, layers kept",
            Self::NearpullDiscarding => "nearpull, layers discarded",
            Self::Floor => "the floor",
        })
    }
}

pub fn model(bench: &Bench) -> Vec<Table> {
    let ways = [Way::Defaults, Way::Best, Way::NearpullKeeping, Way::NearpullDiscarding, Way::Floor];
    vec![compare(bench, "The model, gzip", "model", Compression::Gzip, &ways, SMALL_NODE)]
}

pub fn plain_model(bench: &Bench) -> Vec<Table> {
    let ways = [Way::Defaults, Way::NearpullKeeping, Way::NearpullDiscarding, Way::Floor];
    vec![compare(bench, "The model, plain tar", "model", Compression::None, &ways, SMALL_NODE)]
}

pub fn pytorch(bench: &Bench) -> Vec<Table> {
    let ways = [Way::Defaults, Way::Best, Way::NearpullKeeping, Way::NearpullDiscarding, Way::Floor];
    vec![compare(bench, "PyTorch, gzip", "pytorch", Compression::Gzip, &ways, SMALL_NODE)]
}

pub fn slow_disk(bench: &Bench) -> Vec<Table> {
    let ways = [Way::Discarding, Way::NearpullDiscarding, Way::Floor];
    vec![compare(bench, "The model, gzip, 125 MiB/s disk", "model", Compression::Gzip, &ways, SLOW_DISK)]
}

/// Where a copy in the cache costs most.
pub fn slow_disk_keeping(bench: &Bench) -> Vec<Table> {
    let ways = [Way::Defaults, Way::NearpullAlone, Way::NearpullKeeping];
    let compare = |title, ways, limits| compare(bench, title, "model", Compression::None, ways, limits);
    let roomy = Limits { memory: 20 * GIB, ..SLOW_DISK };
    vec![
        compare("The model, plain tar, 125 MiB/s disk", &ways[..], SLOW_DISK),
        compare("The same with 20 GiB of memory", &ways[..2], roomy),
        compare("And with 80 MiB/s a connection", &ways[..2], Limits { connection: Some(80 * MIB), ..roomy }),
    ]
}

fn compare(
    bench: &Bench,
    title: &str,
    group: &str,
    compression: Compression,
    ways: &[Way],
    limits: Limits,
) -> Table {
    let registry =
        limits.connection.map_or_else(Registry::start, |it| Registry::with().connection_rate(it).start());
    let (image, size) = images::huge(group, compression);
    registry.push(APP, "v1", &image);
    let _taken = machine::take_memory_down_to(limits.memory);
    let columns =
        ["Seconds", "Written / files", "Stored / files", "Neighbour's worst read, ms", "Its worst fsync, ms"];
    let title = format!("{title}: {:.0} MiB of files, {:.0} to download", mib(size), mib(image.size()));
    let table = bench.measure(&title, columns, ways, |&way| {
        let disk = bench.sandbox.disk(20 * GIB).uncached();
        let throttle = limits.disk.map(|rate| Throttle::new(&disk, rate));
        let node = (way != Way::Floor).then(|| Node::start(bench, way, &disk, &registry));
        throttle
            .iter()
            .zip(&node)
            .for_each(|(throttle, node)| node.processes().for_each(|it| throttle.hold(it.id())));
        throttle.iter().for_each(|throttle| throttle.hold(std::process::id()));
        let neighbour = neighbour::Files::create(disk.path());
        run("sync");
        if limits.memory > 4 * size {
            machine::reclaim_memory(4 * size);
        }
        let (free, written) = (disk.free(), bytes_written(&disk));
        let (time, [read, fsync]) = neighbour.worst_during(|| match &node {
            Some(node) => pull(&node.containerd),
            None => seconds(|| write_alone(&disk, size)),
        });
        node.iter().for_each(|node| node.settle(way, &image));
        run("sync");
        let [written, stored] =
            [bytes_written(&disk) - written, free - disk.free()].map(|bytes| bytes as f64 / size as f64);
        [time, written, stored, read, fsync]
    });
    table.with_speed_up()
}

fn write_alone(disk: &Disk, size: u64) {
    let (mut file, block) = (File::create(disk.path().join("floor")).unwrap(), Blob::generate(MIB).bytes());
    (0..size / MIB).for_each(|_| file.write_all(&block).unwrap());
    file.sync_all().unwrap();
}

struct Node {
    proxy: Option<Daemon>,
    agent: Option<Process>,
    containerd: CriNode,
}

impl Node {
    fn start(bench: &Bench, way: Way, disk: &Disk, registry: &Registry) -> Self {
        let (sandbox, path) = (&bench.sandbox, disk.path());
        let containerd = match way {
            Way::Best => CriNode::start_with_igzip(sandbox, path, "", &images::packages("inflaters")),
            Way::Discarding | Way::NearpullDiscarding => CriNode::start(sandbox, Release::V2, path, DISCARDS),
            _ => CriNode::start(sandbox, Release::V2, path, ""),
        };
        let setup = || bench.nearpull(registry).cache_in(path.join("cache"));
        match way {
            Way::NearpullKeeping | Way::NearpullDiscarding => Self::unpacking(containerd, setup(), registry),
            _ => {
                Self::routed(containerd, (way == Way::NearpullAlone).then(|| setup().start()), None, registry)
            }
        }
    }

    fn unpacking(containerd: CriNode, setup: Setup, registry: &Registry) -> Self {
        let setup = containerd.with_unpacking(setup);
        let (proxy, agent) = (setup.start(), setup.start_agent());
        agent.wait_for_log("ready to unpack");
        Self::routed(containerd, Some(proxy), Some(agent), registry)
    }

    fn routed(
        containerd: CriNode,
        proxy: Option<Daemon>,
        agent: Option<Process>,
        registry: &Registry,
    ) -> Self {
        containerd.route(HOST, proxy.as_ref().map(Daemon::address), &registry.url());
        Self { proxy, agent, containerd }
    }

    fn processes(&self) -> impl Iterator<Item = &Process> {
        self.proxy.as_deref().into_iter().chain(&self.agent).chain([&self.containerd.process])
    }

    /// Waits until containerd has, or has collected, the blob.
    fn settle(&self, way: Way, image: &Image) {
        self.agent.iter().for_each(|agent| agent.wait_for_log("unpacked an image"));
        let keeps = !matches!(way, Way::Discarding | Way::NearpullDiscarding);
        if !keeps {
            self.containerd.ctr(&["leases", "create", "--id=collect"]);
            self.containerd.ctr(&["leases", "delete", "--sync", "collect"]);
        }
        let file = self.containerd.content_file(image.layers[0].digest());
        nearpull_testkit::eventually("the blob is where it belongs", || file.exists() == keeps);
    }
}

/// Four nodes that discard layers pull at once, and a fifth a minute later.
pub fn shared(bench: &Bench) -> Vec<Table> {
    let (registry, (image, _)) = (Registry::start(), images::huge("model", Compression::Gzip));
    registry.push(APP, "v1", &image);
    let columns = ["Copies from the registry"];
    vec![bench.measure("The model, gzip, layers discarded", columns, &["five nodes"], |_| {
        let (authority, ports) = (Authority::generate(), [(); 5].map(|()| Port::reserve()));
        let members = ports.each_ref().map(Port::address);
        let nodes = members.map(|own| {
            let containerd = CriNode::start(&bench.sandbox, Release::V2, &std::env::temp_dir(), DISCARDS);
            let setup =
                bench.nearpull(&registry).peer(&authority, own, &members).set("unpack.min_free", "1GiB");
            Node::unpacking(containerd, setup, &registry)
        });
        nodes.iter().flat_map(|node| &node.proxy).for_each(|proxy| proxy.wait_for_peers(5));
        registry.forget();
        thread::scope(|scope| {
            nodes[..4].iter().for_each(|node| drop(scope.spawn(|| pull(&node.containerd))))
        });
        thread::sleep(Duration::from_secs(60));
        pull(&nodes[4].containerd);
        [registry.bytes_sent() as f64 / image.size() as f64]
    })]
}

/// The size of the cache must not matter, and a cap must hold.
pub fn window(bench: &Bench) -> Vec<Table> {
    let (registry, blob) = (Registry::with().connection_rate(40 * MIB).start(), Blob::generate(1200 * MIB));
    registry.push_blob(APP, &blob);
    let fetch = |daemon: &Daemon| drop(daemon.client(HOST, APP).blob(&blob).open().skip().unwrap());
    let measure = |daemon: &Daemon| {
        machine::reclaim_memory(2 * GIB);
        let time = seconds(|| fetch(daemon));
        [time, mib(blob.size()) / time, mib(daemon.peak_memory())]
    };
    let setup = || bench.nearpull(&registry).set("cache.max_size", "4GiB");
    let from_capped_peer = || {
        let (authority, ports) = (Authority::generate(), [(); 2].map(|()| Port::reserve()));
        let members = ports.each_ref().map(Port::address);
        let nodes = members
            .map(|own| setup().peer(&authority, own, &members).set("peers.bandwidth", "150MiB").start());
        nodes.iter().for_each(|node| node.wait_for_peers(2));
        fetch(&nodes[0]);
        measure(&nodes[1])
    };
    let ways = [
        "it fits the cache",
        "four times the cache",
        "`limits.bandwidth` of 150 MiB",
        "from a peer with `peers.bandwidth` of 150 MiB",
    ];
    let columns = ["Seconds", "MiB/s", "Peak MiB"];
    let table = bench.measure("1,200 MiB at 40 MiB/s a connection", columns, &ways, |way| {
        match ways.iter().position(|other| other == way).unwrap() {
            0 => measure(&setup().start()),
            1 => measure(&setup().set("cache.max_size", "300MiB").start()),
            2 => measure(&setup().set("limits.bandwidth", "150MiB").start()),
            _ => from_capped_peer(),
        }
    });
    vec![table.with_speed_up()]
}
