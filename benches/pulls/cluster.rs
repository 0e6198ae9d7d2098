//! Sixteen daemons as peers, each in a network namespace of its own.

use std::{
    fmt::{self, Display},
    fs::{self, File},
    net::Ipv4Addr,
    os::{fd::AsFd, unix::fs::FileExt},
    sync::Once,
    thread,
    time::Duration,
};

use nearpull_testkit::{
    Auth, Authority, Bucket, Daemon, Image, MIB, Registry, Setup, Signal, When, eventually, in_parallel,
    real::run as sh,
};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::{
    APP, Bench, HOST,
    cold::LATENCY,
    machine::mib,
    table::{Table, seconds},
};

const NODES: usize = 16;
/// The registry's address, on the bridge that joins the nodes.
const BRIDGE: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 254);

#[derive(Clone, Copy, PartialEq)]
enum Scene {
    Alone,
    Public,
    Private,
    Joining,
    Failing,
}

impl Display for Scene {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Alone => "1 cold node",
            Self::Public => "16 cold nodes",
            Self::Private => "16 cold nodes, private, a token each",
            Self::Joining => "12 cold nodes join 4 warm ones",
            Self::Failing => "3 killed, 2 frozen, 1 with a damaged file",
        })
    }
}

fn peer_address(node: usize) -> String {
    format!("198.51.100.{}:7440", node + 1)
}

fn build_network() {
    static BUILT: Once = Once::new();
    BUILT.call_once(build_namespaces);
}

fn build_namespaces() {
    sh("ip link add nodes up type bridge");
    sh(&format!("ip address add {BRIDGE}/24 dev nodes"));
    for node in 0..NODES {
        sh(&format!("ip netns add node{node}"));
        sh(&format!("ip link add node{node} up master nodes type veth peer name eth0 netns node{node}"));
        sh(&format!("ip -n node{node} address add 198.51.100.{}/24 dev eth0", node + 1));
        sh(&format!("ip -n node{node} link set eth0 up"));
        sh(&format!("ip -n node{node} link set lo up"));
    }
}

/// Does the work on a thread in the node's network.
fn on<T: Send>(node: usize, work: impl FnOnce() -> T + Send) -> T {
    let inside = || {
        let namespace = File::open(format!("/run/netns/node{node}")).unwrap();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(inside).join().unwrap())
}

struct Cluster<'a> {
    registry: Registry,
    image: &'a Image,
    nodes: Vec<Daemon>,
}

impl<'a> Cluster<'a> {
    fn start(bench: &Bench, image: &'a Image, size: usize, adjust: impl Fn(Setup) -> Setup) -> Self {
        let registry = Registry::with()
            .ip(BRIDGE.into())
            .auth(Auth::Bearer)
            .latency(LATENCY)
            .total_rate(20 * MIB)
            .start();
        registry.push(APP, "v1", image);
        let authority = Authority::generate();
        let (identity, members) =
            (authority.issue("nearpull-peer"), (0..size).map(peer_address).collect::<Vec<_>>());
        let start = |node| {
            let setup = adjust(bench.nearpull(&registry))
                .set("peers.listen", peer_address(node))
                .set("peers.members", &members);
            for (name, file) in
                [("ca.crt", &authority.file()), ("tls.crt", &identity.cert), ("tls.key", &identity.key)]
            {
                setup.write(&format!("peer/{name}"), fs::read(file).unwrap());
            }
            on(node, || setup.set("peers.tls_dir", "peer").start())
        };
        let nodes = (0..size).map(start).collect();
        let_peers_meet();
        Self { registry, image, nodes }
    }

    /// How many of these nodes' simultaneous pulls failed.
    fn pull(&self, nodes: &[usize], private: bool) -> usize {
        let failed = in_parallel(nodes.len(), |index| {
            let (node, user) = (nodes[index], format!("user{}", nodes[index]));
            let mut client = self.nodes[node].client(HOST, APP);
            if private {
                client = client.with_login(&user, "password");
            }
            on(node, || client.pull("v1", self.image).is_err())
        });
        failed.into_iter().filter(|failed| *failed).count()
    }

    fn make_private(&self) {
        let users: Vec<_> = (0..NODES).map(|node| format!("user{node}")).collect();
        users.iter().for_each(|user| self.registry.set_user(user, "password"));
        self.registry.make_private(APP, &users.iter().map(String::as_str).collect::<Vec<_>>());
    }

    /// Restarts node 0 with the largest layer in its cache, and a byte of it wrong.
    fn damage_first_node(&mut self) {
        let (node, layer) = (&mut self.nodes[0], &self.image.layers[0]);
        on(0, || node.client(HOST, APP).blob(layer).open().verify(layer).map(drop)).unwrap();
        node.wait_until_stored(HOST, [layer]);
        node.stop();
        node.tamper_with(HOST, layer).write_all_at(b"rot", MIB).unwrap();
        *node = on(0, || node.setup.start());
        let_peers_meet();
    }

    /// The victims ask first, so that they are the ones whom the others depend on.
    fn pull_as_a_third_fail(&self) -> usize {
        let (victims, others) = ([1, 2, 3, 4, 5], Vec::from_iter(6..NODES));
        thread::scope(|scope| {
            scope.spawn(|| self.pull(&victims, false));
            eventually("the download has begun", || self.registry.bytes_sent() > MIB);
            let failed = scope.spawn(|| self.pull(&others, false));
            eventually("it is well under way", || self.registry.bytes_sent() > self.image.size() / 3);
            for (node, signal) in victims.into_iter().zip([Signal::KILL, Signal::STOP].into_iter().cycle()) {
                self.nodes[node].signal(signal);
            }
            let failed = failed.join().unwrap();
            victims.iter().for_each(|node| self.nodes[*node].signal(Signal::KILL));
            failed
        })
    }
}

/// Peers are probed in the background.
fn let_peers_meet() {
    thread::sleep(Duration::from_secs(3));
}

pub fn run(bench: &Bench) -> Vec<Table> {
    build_network();
    let image = Image::new(&[160 * MIB, 30 * MIB, 9 * MIB, MIB]);
    let scenes = [Scene::Alone, Scene::Public, Scene::Private, Scene::Joining, Scene::Failing];
    let columns =
        ["Seconds", "Registry traffic / image", "Manifest GETs", "Failed pulls", "Largest peak, MiB"];
    vec![bench.measure("200 MiB, 20 MiB/s in total", columns, &scenes, |&scene| {
        let mut cluster =
            Cluster::start(bench, &image, if scene == Scene::Alone { 1 } else { NODES }, |setup| setup);
        let mut pulling = Vec::from_iter(0..cluster.nodes.len());
        match scene {
            Scene::Alone | Scene::Public => {}
            Scene::Private => cluster.make_private(),
            Scene::Failing => cluster.damage_first_node(),
            Scene::Joining => {
                // Only the four are members while they warm, so the newcomers have coordinated nothing.
                cluster.nodes[4..].iter_mut().for_each(|node| node.kill());
                let_peers_meet();
                assert_eq!(cluster.pull(&pulling[..4], false), 0);
                cluster.nodes[..4].iter().for_each(|node| node.wait_until_stored(HOST, image.blobs()));
                pulling.drain(..4);
                pulling
                    .iter()
                    .for_each(|&node| cluster.nodes[node] = on(node, || cluster.nodes[node].setup.start()));
                let_peers_meet();
            }
        }
        cluster.registry.forget();
        let mut failed = 0;
        let seconds = seconds(|| {
            failed = match scene {
                Scene::Failing => cluster.pull_as_a_third_fail(),
                _ => cluster.pull(&pulling, scene == Scene::Private),
            }
        });
        let gets = cluster.registry.requests(When::manifests().method("GET"));
        let survivors = &cluster.nodes[if scene == Scene::Failing { 6 } else { 0 }..];
        [
            seconds,
            cluster.registry.bytes_sent() as f64 / image.size() as f64,
            gets.iter().filter(|get| get.status == 200).count() as f64,
            failed as f64,
            mib(survivors.iter().map(|node| node.peak_memory()).max().unwrap()),
        ]
    })]
}

/// One node has filled the bucket and is gone.
pub fn with_bucket(bench: &Bench) -> Vec<Table> {
    build_network();
    let (image, bucket) = (Image::new(&[160 * MIB, 30 * MIB, 9 * MIB, MIB]), Bucket::start_on(BRIDGE.into()));
    let start =
        |size| Cluster::start(bench, &image, size, |setup| setup.bucket(&bucket).unset("bucket.timeout"));
    let columns = [
        "Seconds",
        "Bytes of layers from the registry",
        "Read from the bucket / image",
        "Uploaded / image",
        "Failed pulls",
        "Largest peak, MiB",
    ];
    let scenes = ["1 node fills the bucket", "16 new nodes", "16 new nodes, the registry down"];
    vec![bench.measure("200 MiB", columns, &scenes, |&scene| {
        let is_filling = scene == scenes[0];
        if is_filling {
            bucket.keys("").iter().for_each(|key| bucket.delete(key));
        }
        let mut cluster = start(if is_filling { 1 } else { NODES });
        if scene == scenes[2] {
            cluster.registry.stop();
        }
        bucket.forget();
        let mut failed = 0;
        let seconds = seconds(|| failed = cluster.pull(&Vec::from_iter(0..cluster.nodes.len()), false));
        bucket.wait_for_tag(&format!("{HOST}/{APP}"), "v1", image.digest());
        let peak = cluster.nodes.iter().map(|node| node.peak_memory()).max().unwrap();
        // A node finishes its uploads before it exits.
        cluster.nodes.iter_mut().for_each(|node| assert!(node.stop().success()));
        let copies = |bytes| bytes as f64 / image.size() as f64;
        let (read, uploaded) = (copies(bucket.bytes_sent()), copies(bucket.bytes_received()));
        [seconds, cluster.registry.bytes_sent() as f64, read, uploaded, failed as f64, mib(peak)]
    })]
}
