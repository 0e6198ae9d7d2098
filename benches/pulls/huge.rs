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
    Authority, Blob, Compression, Daemon, GIB, Image, MIB, Port, Process, Registry,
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
/// What is left for the node's programs and its page cache.
const MEMORY: u64 = 3 * GIB / 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Defaults,
    Best,
    Discarding,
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
            Self::NearpullKeeping => "nearpull, layers kept",
            Self::NearpullDiscarding => "nearpull, layers discarded",
            Self::Floor => "the floor",
        })
    }
}

pub fn model(bench: &Bench) -> Vec<Table> {
    let ways = [Way::Defaults, Way::Best, Way::NearpullKeeping, Way::NearpullDiscarding, Way::Floor];
    vec![compare(bench, "The model, gzip", "model", Compression::Gzip, &ways, None)]
}

pub fn plain_model(bench: &Bench) -> Vec<Table> {
    let ways = [Way::Defaults, Way::NearpullKeeping, Way::NearpullDiscarding, Way::Floor];
    vec![compare(bench, "The model, plain tar", "model", Compression::None, &ways, None)]
}

pub fn pytorch(bench: &Bench) -> Vec<Table> {
    let ways = [Way::Defaults, Way::Best, Way::NearpullDiscarding, Way::Floor];
    vec![compare(bench, "PyTorch, gzip", "pytorch", Compression::Gzip, &ways, None)]
}

pub fn slow_disk(bench: &Bench) -> Vec<Table> {
    let ways = [Way::Discarding, Way::NearpullDiscarding, Way::Floor];
    vec![compare(
        bench,
        "The model, gzip, 125 MiB/s disk",
        "model",
        Compression::Gzip,
        &ways,
        Some(125 * MIB),
    )]
}

fn compare(
    bench: &Bench,
    title: &str,
    group: &str,
    compression: Compression,
    ways: &[Way],
    rate: Option<u64>,
) -> Table {
    let (registry, (image, size)) = (Registry::start(), images::huge(group, compression));
    registry.push(APP, "v1", &image);
    let _taken = machine::take_memory_down_to(MEMORY);
    let columns =
        ["Seconds", "Written / files", "Stored / files", "Neighbour's worst read, ms", "Its worst fsync, ms"];
    let title = format!("{title}: {:.0} MiB of files, {:.0} to download", mib(size), mib(image.size()));
    let table = bench.measure(&title, columns, ways, |&way| {
        let disk = bench.sandbox.disk(20 * GIB).uncached();
        let throttle = rate.map(|rate| Throttle::new(&disk, rate));
        let node = (way != Way::Floor).then(|| Node::start(bench, way, &disk, &registry));
        throttle
            .iter()
            .zip(&node)
            .for_each(|(throttle, node)| node.processes().for_each(|it| throttle.hold(it.id())));
        throttle.iter().for_each(|throttle| throttle.hold(std::process::id()));
        let neighbour = neighbour::Files::create(disk.path());
        run("sync");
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
    nearpull: Option<(Daemon, Process)>,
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
        let setup = matches!(way, Way::NearpullKeeping | Way::NearpullDiscarding)
            .then(|| bench.nearpull(registry).cache_in(path.join("cache")));
        Self::with(containerd, setup, registry)
    }

    fn with(containerd: CriNode, setup: Option<nearpull_testkit::Setup>, registry: &Registry) -> Self {
        let nearpull = setup
            .map(|setup| containerd.with_unpacking(setup))
            .map(|setup| (setup.start(), setup.start_agent()));
        nearpull.iter().for_each(|(_, agent)| agent.wait_for_log("ready to unpack"));
        containerd.route(HOST, nearpull.as_ref().map(|(daemon, _)| daemon.address()), &registry.url());
        Self { nearpull, containerd }
    }

    fn processes(&self) -> impl Iterator<Item = &Process> {
        self.nearpull.iter().flat_map(|(daemon, agent)| [daemon, agent]).chain([&self.containerd.process])
    }

    /// Waits until containerd has, or has collected, the blob.
    fn settle(&self, way: Way, image: &Image) {
        self.nearpull.iter().for_each(|(_, agent)| agent.wait_for_log("unpacked an image"));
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
            Node::with(containerd, Some(setup), &registry)
        });
        nodes.iter().flat_map(|node| &node.nearpull).for_each(|(daemon, _)| daemon.wait_for_peers(5));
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
    let ways = ["it fits the cache", "four times the cache", "`limits.bandwidth` of 150 MiB"];
    let table = bench.measure(
        "1,200 MiB at 40 MiB/s a connection",
        ["Seconds", "MiB/s", "Peak MiB"],
        &ways,
        |&way| {
            let setup = bench
                .nearpull(&registry)
                .set("cache.max_size", if way == ways[1] { "300MiB" } else { "4GiB" });
            let daemon = if way == ways[2] { setup.set("limits.bandwidth", "150MiB") } else { setup }.start();
            machine::reclaim_memory(2 * GIB);
            let time = seconds(|| drop(daemon.client(HOST, APP).blob(&blob).open().skip().unwrap()));
            [time, mib(blob.size()) / time, mib(daemon.peak_memory())]
        },
    );
    vec![table.with_speed_up()]
}
