//! Real containerd pulls through trouble, once with nearpull and once without, from one seed.

pub mod unpacking;

use std::{thread, time::Duration};

use nearpull_testkit::{
    Blob, Daemon, Fault, Image, KIB, MIB, Port, Random, Registry, Reply, Setup, When,
    real::{Containerd, Disk},
};

use crate::{
    APP, Bench, HOST,
    machine::mib,
    table::{Table, seconds},
};

const PULLS: usize = 500;
const IMAGES: u64 = 60;
/// A pull that takes longer has failed. The kubelet would wait five minutes, and its other pulls with it.
const DEADLINE: Duration = Duration::from_secs(30);
/// The last pulls meet one process, so that a leak has time to show.
const UNDISTURBED: usize = 200;

/// One pull's share of the trouble.
struct Step {
    image: usize,
    fault: Option<(When, Fault)>,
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
    Kill,
    Upgrade,
    FillDisk,
    FreeDisk,
}

fn images() -> Vec<Image> {
    (0..IMAGES).map(|_| Image::unpackable(&[6 * MIB, MIB, 64 * KIB])).collect()
}

fn registry_with(images: &[Image]) -> Registry {
    let registry = Registry::with().latency(Duration::from_millis(5)).connection_rate(50 * MIB).start();
    images.iter().enumerate().for_each(|(tag, image)| registry.push(APP, &format!("v{tag}"), image));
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
            0..8 if restarts => Some(Event::Kill),
            8..16 if restarts => Some(Event::Upgrade),
            16..18 => Some(Event::FillDisk),
            18..24 => Some(Event::FreeDisk),
            _ => None,
        };
        Step { image, fault, event, delay: Duration::from_millis(random.below(150)) }
    };
    (0..PULLS).map(step).collect()
}

struct Node {
    daemon: Daemon,
    disk: Disk,
}

impl Node {
    fn start(bench: &Bench, setup: Setup, port: &Port) -> Self {
        let disk = bench.sandbox.disk(256 * MIB);
        let setup = setup.listen(&[port.address()]).cache_in(disk.path().join("cache"));
        // A quarter of the images fit, so most pulls miss.
        Self { daemon: setup.set("cache.max_size", "110MiB").set("cache.min_free", "20MiB").start(), disk }
    }

    fn suffer(&mut self, event: &Event) {
        match event {
            Event::Kill => {
                self.daemon.kill();
                self.daemon = self.daemon.setup.start();
            }
            Event::Upgrade => {
                let new = self.daemon.setup.start();
                assert!(std::mem::replace(&mut self.daemon, new).stop().success());
            }
            Event::FillDisk => self.disk.fill(0),
            Event::FreeDisk => self.disk.fill(u64::MAX),
        }
    }

    /// MiB and descriptors, once idle connections and threads have had time to go.
    fn at_rest(&self) -> [f64; 2] {
        thread::sleep(Duration::from_secs(30));
        [mib(self.daemon.memory()), self.daemon.descriptors() as f64]
    }
}

struct Soak {
    registry: Registry,
    containerd: Containerd,
    node: Option<Node>,
}

impl Soak {
    /// Whether each pull succeeded, and its seconds.
    fn pull(&mut self, steps: &[Step]) -> Vec<(bool, f64)> {
        let Self { registry, containerd, node } = self;
        let pull = |step: &Step| {
            step.script(registry);
            let name = format!("{HOST}/{APP}:v{}", step.image);
            let mut result = Ok(());
            let seconds = thread::scope(|scope| {
                if let (Some(node), Some(event)) = (node.as_mut(), &step.event) {
                    scope.spawn(|| {
                        thread::sleep(step.delay);
                        node.suffer(event);
                    });
                }
                seconds(|| result = containerd.pull_within(DEADLINE, &name, &[]))
            });
            if let (Err(error), true) = (&result, node.is_some()) {
                println!("{name} failed with nearpull: {}", error.trim());
            }
            containerd.remove(&name);
            (result.is_ok(), seconds)
        };
        steps.iter().map(pull).collect()
    }
}

pub fn run(bench: &Bench) -> Vec<Table> {
    let images = images();
    let (steps, port) = (plan(bench.options.seed, &images), Port::reserve());
    let start = |with_nearpull: bool| {
        let registry = registry_with(&images);
        let node = with_nearpull.then(|| Node::start(bench, bench.nearpull(&registry), &port));
        let containerd = Containerd::start(&bench.sandbox);
        containerd.route(HOST, with_nearpull.then(|| port.address()), &registry.url());
        Soak { registry, containerd, node }
    };

    let (mut direct, mut soak) = (start(false), start(true));
    let (mut with, mut at_rest) = (Vec::new(), Vec::new());
    // Side by side, since both spend much of their time waiting.
    let without = thread::scope(|scope| {
        let without = scope.spawn(|| direct.pull(&steps));
        for end in [PULLS - UNDISTURBED + 40, PULLS] {
            with.extend(soak.pull(&steps[with.len()..end]));
            at_rest.push((format!("after {end} pulls"), soak.node.as_ref().unwrap().at_rest()));
        }
        without.join().unwrap()
    });

    let summary = |own: &[(bool, f64)], other: &[(bool, f64)]| {
        let count = |failed: fn(bool, bool) -> bool| {
            own.iter().zip(other).filter(|(a, b)| failed(a.0, b.0)).count() as f64
        };
        let slowest = own.iter().map(|pull| pull.1).fold(0.0, f64::max);
        [
            count(|own, _| !own),
            count(|own, other| !own && other),
            slowest,
            own.iter().map(|pull| pull.1).sum(),
        ]
    };
    let columns = ["Failed", "Failed only here", "Slowest, seconds", "All, seconds"];
    let rows = [("without nearpull", summary(&without, &with)), ("with nearpull", summary(&with, &without))];
    let at_rest: Vec<_> = at_rest.iter().map(|(when, figures)| (when.as_str(), *figures)).collect();
    vec![
        Table::of(&format!("{PULLS} pulls, seed {}", bench.options.seed), columns, &rows),
        Table::of("The last process, at rest", ["MiB", "Descriptors"], &at_rest),
    ]
}
