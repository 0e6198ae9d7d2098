//! Real containerd pulls through trouble, once with nearpull and once without, from one seed.

use std::{thread, time::Duration};

use nearpull_testkit::{
    Auth, Blob, Daemon, Fault, Image, KIB, MIB, Process, Random, Registry, Reply, Signal, When,
    real::{CriNode, Disk, Release},
};

use crate::{APP, Bench, HOST, machine::mib, table::Table};

const PULLS: usize = 500;
const IMAGES: u64 = 60;
/// A pull that takes longer has failed. The kubelet would wait five minutes, and its other pulls with it.
const DEADLINE: Duration = Duration::from_secs(30);
/// The last pulls meet one process, so that a leak has time to show.
const UNDISTURBED: usize = 200;
/// The agent's sweep and containerd's garbage collector have both run by then.
const REST: Duration = Duration::from_secs(35);
const PRIVATE: &str = "team/private";
const LOGIN: (&str, &str) = ("alice", "secret");

/// One pull's share of the trouble.
struct Step {
    image: usize,
    fault: Option<(When, Fault)>,
    /// A bit of the image's largest layer flips in the cache before the pull.
    damages: bool,
    event: Option<Event>,
    /// How far into the pull the event comes.
    delay: Duration,
}

impl Step {
    fn script(&self, registry: &Registry) {
        registry.behave();
        if let Some((when, fault)) = self.fault.clone() {
            registry.at_most_once(when, fault);
        }
    }
}

enum Event {
    KillProxy,
    KillAgent,
    Upgrade,
    FillDisk,
    FreeDisk,
}

fn repository_of(image: usize) -> &'static str {
    [APP, PRIVATE][image % 2]
}

fn registry_with(images: &[Image]) -> Registry {
    let registry = Registry::with()
        .auth(Auth::Bearer)
        .latency(Duration::from_millis(5))
        .connection_rate(50 * MIB)
        .start();
    for (number, image) in images.iter().enumerate() {
        registry.push(repository_of(number), &format!("v{number}"), image);
    }
    registry.set_user(LOGIN.0, LOGIN.1);
    registry.make_private(PRIVATE, &[LOGIN.0]);
    registry
}

fn plan(seed: u64, images: &[Image]) -> Vec<Step> {
    let mut random = Random::new(seed);
    let throttled = Reply::error(429, "TOOMANYREQUESTS").header("retry-after", 1);
    let step = |number| {
        let image = random.below(IMAGES) as usize;
        let layer: &Blob = &images[image].layers[random.below(3) as usize];
        let offset = random.below(layer.size());
        let fault = match random.below(100) {
            0..12 => Some((When::blob(layer), Fault::CutAt(offset))),
            12..13 => Some((When::blob(layer), Fault::StallAt(offset))),
            13..18 => Some((When::blob(layer), Fault::Throttle(4 * MIB))),
            18..23 => Some((When::blob(layer), Fault::reply(throttled.clone()))),
            23..26 => Some((When::manifests(), Fault::reply(throttled.clone()))),
            26..29 => Some((When::blob(layer), Fault::status(503))),
            29..32 => Some((When::manifests(), Fault::Close)),
            _ => None,
        };
        let restarts = (1..PULLS - UNDISTURBED).contains(&number);
        let event = match random.below(100) {
            0..4 if restarts => Some(Event::KillProxy),
            4..8 if restarts => Some(Event::KillAgent),
            8..16 if restarts => Some(Event::Upgrade),
            16..18 => Some(Event::FillDisk),
            18..24 => Some(Event::FreeDisk),
            _ => None,
        };
        Step {
            image,
            fault,
            damages: random.one_in(2),
            event,
            delay: Duration::from_millis(random.below(150)),
        }
    };
    (0..PULLS).map(step).collect()
}

struct Node {
    agent: Process,
    daemon: Daemon,
    disk: Disk,
}

impl Node {
    /// The agent writes the mirror's entry, so containerd reaches the proxy over TLS.
    fn start(bench: &Bench, registry: &Registry, runtime: &CriNode) -> Self {
        let disk = bench.sandbox.disk(256 * MIB);
        let setup = runtime
            .with_unpacking(bench.nearpull(registry))
            .listen(&["127.0.0.1:7439"])
            .cache_in(disk.path().join("cache"))
            .set("runtime.kind", "containerd")
            .set("runtime.hosts_dir", runtime.hosts_dir())
            .set("unpack.min_free", "1GiB")
            // A quarter of the images fit, so most pulls miss.
            .set("cache.max_size", "110MiB")
            .set("cache.min_free", "20MiB");
        let (daemon, agent) = (setup.start(), setup.start_agent());
        agent.wait_for_log("ready to unpack");
        agent.wait_for_log(&format!("{HOST}/hosts.toml"));
        Self { agent, daemon, disk }
    }

    fn suffer(&mut self, event: &Event) {
        let setup = self.daemon.setup.clone();
        match event {
            Event::KillProxy => {
                self.daemon.kill();
                self.daemon = setup.start();
            }
            Event::KillAgent => {
                self.agent.kill();
                self.agent = setup.start_agent();
            }
            Event::Upgrade => {
                let mut agent = std::mem::replace(&mut self.agent, setup.start_agent());
                let mut daemon = std::mem::replace(&mut self.daemon, setup.start());
                assert!(daemon.stop().success() && agent.stop().success());
            }
            Event::FillDisk => self.disk.fill(0),
            Event::FreeDisk => self.disk.fill(u64::MAX),
        }
    }

    /// Returns whether the cache had the layer. Its eviction meanwhile would be an error, so the proxy is paused.
    fn damage(&self, layer: &Blob) -> bool {
        self.daemon.signal(Signal::STOP);
        let is_cached = self.daemon.blob_file(HOST, layer).exists();
        if is_cached {
            self.daemon.rot(HOST, layer, layer.size() / 2);
        }
        self.daemon.signal(Signal::CONT);
        is_cached
    }

    /// MiB and descriptors, once idle connections and threads have had time to go.
    fn at_rest(&self, runtime: &CriNode) -> [f64; 4] {
        thread::sleep(REST);
        let left = runtime.nearpull_leases() + runtime.snapshot_directories().len();
        [mib(self.daemon.memory()), mib(self.agent.memory()), self.daemon.descriptors() as f64, left as f64]
    }
}

struct Soak<'a> {
    images: &'a [Image],
    registry: Registry,
    runtime: CriNode,
    node: Option<Node>,
}

struct Pull {
    has_failed: bool,
    is_unpacked: bool,
    was_damaged: bool,
}

impl Soak<'_> {
    fn pull(&mut self, step: &Step) -> Pull {
        let Self { images, registry, runtime, node } = self;
        step.script(registry);
        let layer = &images[step.image].layers[0];
        let was_damaged = step.damages && node.as_ref().is_some_and(|node| node.damage(layer));
        let name = format!("{HOST}/{}:v{}", repository_of(step.image), step.image);
        let result = thread::scope(|scope| {
            if let (Some(node), Some(event)) = (node.as_mut(), &step.event) {
                scope.spawn(|| {
                    thread::sleep(step.delay);
                    node.suffer(event);
                });
            }
            runtime.start_pull(&name, Some(LOGIN), DEADLINE).wait()
        });
        if let (Err(error), true) = (&result, node.is_some()) {
            println!("{name} failed with nearpull: {}", error.trim());
        }
        let is_unpacked = result.is_ok() && node.is_some() && is_unpacked(runtime, &images[step.image]);
        runtime.remove(&name);
        Pull { has_failed: result.is_err(), is_unpacked, was_damaged }
    }
}

/// Whether nearpull made the image's top snapshot, which its config refers to.
fn is_unpacked(runtime: &CriNode, image: &Image) -> bool {
    let content = runtime.ctr(&["content", "list"]);
    let config = content.lines().find(|line| line.starts_with(image.config.digest())).unwrap();
    let top =
        config.split_once("gc.ref.snapshot.overlayfs=").unwrap().1.split([',', ' ', '\t']).next().unwrap();
    runtime.ctr(&["snapshots", "info", top]).contains("nearpull/blob")
}

pub fn run(bench: &Bench) -> Vec<Table> {
    let images = Vec::from_iter((0..IMAGES).map(|_| Image::unpackable(&[6 * MIB, MIB, 64 * KIB])));
    let steps = plan(bench.options.seed, &images);
    let start = |with_nearpull: bool| {
        let registry = registry_with(&images);
        let runtime = CriNode::start(&bench.sandbox, Release::V2, &std::env::temp_dir(), "");
        runtime.route(HOST, None, &registry.url());
        let node = with_nearpull.then(|| Node::start(bench, &registry, &runtime));
        Soak { images: &images, registry, runtime, node }
    };
    let (mut direct, mut soak) = (start(false), start(true));

    let (mut with, mut at_rest) = (Vec::new(), Vec::new());
    // Side by side, since both spend much of their time waiting.
    let without = thread::scope(|scope| {
        let without = scope.spawn(|| Vec::from_iter(steps.iter().map(|step| direct.pull(step))));
        for end in [PULLS - UNDISTURBED + 40, PULLS] {
            with.extend(steps[with.len()..end].iter().map(|step| soak.pull(step)));
            at_rest.push((format!("after {end} pulls"), soak.node.as_ref().unwrap().at_rest(&soak.runtime)));
        }
        without.join().unwrap()
    });

    let summary = |own: &[Pull], other: &[Pull]| {
        let count =
            |is_meant: fn(&(&Pull, &Pull)) -> bool| own.iter().zip(other).filter(is_meant).count() as f64;
        [
            count(|(own, _)| own.has_failed),
            count(|(own, other)| own.has_failed && !other.has_failed),
            count(|(own, _)| own.is_unpacked),
            count(|(own, _)| own.was_damaged),
        ]
    };
    let columns = ["Failed", "Failed only here", "Unpacked whole by nearpull", "Met a damaged layer"];
    let rows = [("without nearpull", summary(&without, &with)), ("with nearpull", summary(&with, &without))];
    let at_rest: Vec<_> = at_rest.iter().map(|(when, figures)| (when.as_str(), *figures)).collect();
    let resting = ["Proxy, MiB", "Agent, MiB", "The proxy's descriptors", "Leases and snapshots left"];
    vec![
        Table::of(&format!("{PULLS} pulls, seed {}", bench.options.seed), columns, &rows),
        Table::of("The last processes, at rest", resting, &at_rest),
    ]
}
