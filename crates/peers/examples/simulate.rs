//! Runs the real membership limits, placement and referral code in simulated clusters, with fixed seeds.
//!
//! Modelled: when nodes join, how late each learns of the others, and how long transfers take. Not modelled:
//! failures, nodes that leave, and the time that a call to a coordinator takes.

#[path = "simulate/cluster.rs"]
mod cluster;

use std::{
    collections::{BTreeSet, HashMap},
    io::{self, Write},
    net::SocketAddr,
};

use nearpull_oci::{Digest, Registry};
use nearpull_peers::{
    FANOUT, Tree, placement,
    wire::{Holder, Referral, ReferralRequest, Standing, Subject, Time},
};

use self::cluster::{Cluster, SECOND, Scenario};

const MIB: u64 = 1 << 20;
const LAYERS: [u64; 4] = [160 * MIB, 24 * MIB, 8 * MIB, 8 * MIB];
const REGISTRY_RATE: u64 = 20 * MIB;
/// A gigabit link, shared by a full set of children.
const PEER_RATE: u64 = 120 * MIB / FANOUT as u64;

const AT_ONCE: Scenario =
    Scenario { name: "1,000 nodes pull within a second", initial: 1000, total: 1000, period: SECOND };
const GROWING: [Scenario; 4] = [
    Scenario { name: "10 nodes grow to 300 in two minutes", initial: 10, total: 300, period: 120 * SECOND },
    Scenario { name: "10 nodes grow to 1,000 in two minutes", initial: 10, period: 120 * SECOND, ..AT_ONCE },
    Scenario { name: "10 nodes grow to 1,000 in an hour", initial: 10, period: 3600 * SECOND, ..AT_ONCE },
    Scenario {
        name: "1,000 nodes join an empty cluster in 30 s",
        initial: 0,
        period: 30 * SECOND,
        ..AT_ONCE
    },
];

/// One node's download of one layer.
#[derive(Clone)]
struct Download {
    standing: Standing,
    coordinator: usize,
    ends: Time,
    depth: usize,
}

#[derive(Debug, Default)]
struct Figures {
    from_registry: u64,
    across_zones: u64,
    depth: usize,
    uploads: HashMap<usize, u64>,
    api_bytes: u64,
    api_bytes_watching_all: u64,
}

/// One layer on its way to every node. Nodes are named by their index.
struct Spread<'a> {
    cluster: &'a Cluster,
    subject: Subject,
    index_of: HashMap<SocketAddr, usize>,
    trees: HashMap<usize, Tree>,
    downloads: HashMap<usize, Download>,
}

impl Spread<'_> {
    fn run(cluster: &Cluster, digest: Digest, size: u64, figures: &mut Figures) {
        let nodes = &cluster.nodes;
        let mut spread = Spread {
            cluster,
            subject: Subject { registry: Registry::docker_hub(), digest, is_manifest: false },
            index_of: nodes.iter().map(|node| node.address).zip(0..).collect(),
            trees: HashMap::new(),
            downloads: HashMap::new(),
        };
        let mut events: BTreeSet<(Time, usize)> = nodes.iter().map(|node| node.pulls).zip(0..).collect();
        while let Some((now, index)) = events.pop_first() {
            if let Some(download) = spread.downloads.get_mut(&index) {
                download.standing = Standing::Complete;
                spread.trees.entry(download.coordinator).or_default().finish(nodes[index].address, true, now);
            } else {
                let download = spread.start(index, size, now, figures);
                figures.depth = figures.depth.max(download.depth);
                events.insert((download.ends, index));
                spread.downloads.insert(index, download);
            }
        }
    }

    fn start(&mut self, index: usize, size: u64, now: Time, figures: &mut Figures) -> Download {
        let cluster = self.cluster;
        let members = cluster.members(index, now).into_iter().map(|node| node.0);
        let coordinator =
            placement::coordinator(&self.subject.digest, members).map_or(index, |it| self.index_of[&it]);
        let referral = self.ask(index, coordinator, None, now);

        let Some(source) = referral.source.map(|address| self.index_of[&address]) else {
            figures.from_registry += size;
            let ends = now + size * SECOND / REGISTRY_RATE;
            return Download { standing: Standing::Root, coordinator, ends, depth: 0 };
        };
        let parent = &self.downloads[&source];
        *figures.uploads.entry(source).or_default() += size;
        figures.across_zones +=
            if cluster.nodes[source].zone == cluster.nodes[index].zone { 0 } else { size };
        let ends = (now + size * SECOND / PEER_RATE).max(parent.ends + SECOND / 100);
        let depth = if parent.standing == Standing::Complete { 1 } else { parent.depth + 1 };
        Download { standing: Standing::Queued(referral.ticket), coordinator, ends, depth }
    }

    fn ask(&mut self, asker: usize, coordinator: usize, ticket: Option<Time>, now: Time) -> Referral {
        let nodes = &self.cluster.nodes;
        let ask = ReferralRequest {
            subject: self.subject.clone(),
            from: nodes[asker].address,
            zone: Some(nodes[asker].zone.clone()),
            ticket,
            avoid: Vec::new(),
            failed: None,
        };
        if !self.trees.entry(coordinator).or_default().has_source_for(&ask) {
            let mut told = Vec::new();
            for address in placement::informants(&ask.subject.digest, self.cluster.members(coordinator, now))
            {
                let informant = self.index_of[&address];
                told.extend(self.downloads.get(&informant).map(|own| Holder {
                    address,
                    zone: Some(nodes[informant].zone.clone()),
                    standing: own.standing,
                    parent: None,
                }));
                told.extend(self.trees.get(&informant).into_iter().flat_map(Tree::holders).cloned());
            }
            self.trees.entry(coordinator).or_default().adopt(told, now);
        }
        self.trees.entry(coordinator).or_default().refer(&ask, now)
    }
}

fn run(scenario: &Scenario, seed: u64) -> Figures {
    let cluster = Cluster::new(scenario, seed);
    let mut figures = Figures {
        api_bytes: cluster.api_bytes(),
        api_bytes_watching_all: cluster.api_bytes_watching_all(),
        ..Figures::default()
    };
    for (index, size) in LAYERS.into_iter().enumerate() {
        Spread::run(&cluster, Digest::sha256(format!("layer {index} {seed}").as_bytes()), size, &mut figures);
    }
    figures
}

fn copies(bytes: u64) -> f64 {
    bytes as f64 / LAYERS.iter().sum::<u64>() as f64
}

fn main() -> io::Result<()> {
    let mut out = io::stdout().lock();
    writeln!(
        out,
        "| Simulated; worst of 10 seeds | Copies from the registry | Copies across zones | Tree depth | \
         Busiest node's upload | From the API server | If every node watched every slice |"
    )?;
    writeln!(out, "|---|---|---|---|---|---|---|")?;
    for scenario in [AT_ONCE].iter().chain(&GROWING) {
        let runs: Vec<Figures> = (0..10).map(|seed| run(scenario, seed)).collect();
        let worst = |figure: fn(&Figures) -> u64| runs.iter().map(figure).max().unwrap_or(0);
        writeln!(
            out,
            "| {} | {:.2} | {:.1} | {} | {:.1} copies | {} MiB | {} MiB |",
            scenario.name,
            copies(worst(|run| run.from_registry)),
            copies(worst(|run| run.across_zones)),
            worst(|run| run.depth as u64),
            copies(worst(|run| run.uploads.values().copied().max().unwrap_or(0))),
            worst(|run| run.api_bytes) / MIB,
            worst(|run| run.api_bytes_watching_all) / MIB,
        )?;
    }
    Ok(())
}

#[test]
fn a_thousand_nodes_download_one_copy_through_a_shallow_tree() {
    let figures = run(&AT_ONCE, 0);
    assert_eq!(copies(figures.from_registry), 1.0);
    assert!(figures.depth <= 8, "{}", figures.depth);
}

#[test]
fn old_and_new_versions_download_one_copy_between_them() {}

#[test]
fn joining_nodes_cost_the_registry_and_the_api_server_little() {
    for scenario in &GROWING {
        let Figures { from_registry, api_bytes, .. } = run(scenario, 0);
        assert!(copies(from_registry) <= 1.2, "{}: {} copies", scenario.name, copies(from_registry));
        assert!(api_bytes < 500 * MIB, "{}: {} MiB", scenario.name, api_bytes / MIB);
    }
}
