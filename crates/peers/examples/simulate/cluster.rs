//! A simulated cluster: when its nodes join, and what each has read of the EndpointSlices at any time.

use std::net::{Ipv4Addr, SocketAddr};

use nearpull_cluster::membership::{Coverage, ENDPOINT_BYTES, ENOUGH, METADATA_BYTES, SLICE_CAPACITY};
use nearpull_oci::Digest;
use nearpull_peers::wire::Time;

pub const SECOND: Time = 1_000_000;
/// When the first node joins or pulls.
const START: Time = 10 * SECOND;
const ZONES: u64 = 3;
/// A pod changes its slice twice: this long before its proxy runs, and this long after, when it is ready.
const LISTED_BEFORE: Time = SECOND;
const READY_AFTER: Time = 2 * SECOND;

#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    /// Nodes from the start, none of which has the image.
    pub initial: usize,
    pub total: usize,
    /// The others join, and all pull, within this time.
    pub period: Time,
}

pub struct Node {
    pub address: SocketAddr,
    pub zone: String,
    pub joins: Time,
    pub pulls: Time,
    /// How long after a change to a slice this node hears of it.
    lag: Time,
}

pub struct Cluster {
    /// In the order in which they joined, which is also their order in the slices.
    pub nodes: Vec<Node>,
    /// For each node: when it read the slices, and how many nodes it found.
    readings: Vec<Vec<(Time, Coverage)>>,
    /// When a slice changed, and which, in order of time.
    changes: Vec<(Time, usize)>,
}

impl Cluster {
    pub fn new(scenario: &Scenario, seed: u64) -> Self {
        let mut draws = (0u64..).map(|n| Digest::sha256(format!("{seed} {n}").as_bytes()));
        let mut below = |limit: u64| {
            let draw = draws.next().and_then(|draw| draw.as_bytes().first_chunk().copied());
            draw.map_or(0, u64::from_be_bytes) % limit
        };
        let node = |index: usize| {
            let joins = if index < scenario.initial { 0 } else { START + below(scenario.period) };
            Node {
                address: (Ipv4Addr::from(0xc612_0000 + index as u32), 7440).into(),
                zone: below(ZONES).to_string(),
                joins,
                pulls: joins.max(START) + SECOND / 2 + below(SECOND),
                lag: below(3 * SECOND),
            }
        };
        let mut nodes: Vec<Node> = (0..scenario.total).map(node).collect();
        nodes.sort_by_key(|node| node.joins);

        let joining = nodes.iter().enumerate().skip(scenario.initial);
        let mut changes: Vec<_> = joining
            .flat_map(|(index, node)| {
                [node.joins - LISTED_BEFORE, node.joins + READY_AFTER].map(|at| (at, index / SLICE_CAPACITY))
            })
            .collect();
        changes.sort_unstable();

        let mut cluster = Self { nodes, readings: Vec::new(), changes };
        cluster.readings = cluster.nodes.iter().map(|node| cluster.readings_of(node)).collect();
        cluster
    }

    /// The agent's loop: read, pause, and wait for a change.
    fn readings_of(&self, node: &Node) -> Vec<(Time, Coverage)> {
        let (mut readings, mut next) = (Vec::new(), Some(node.joins));
        while let Some(now) = next {
            let coverage = self.coverage(now);
            readings.push((now, coverage));
            let later = &self.changes[self.changes.partition_point(|(at, _)| *at <= now)..];
            let change = later.iter().find(|(_, slice)| *slice == 0 || !coverage.needs_only_oldest());
            // The agent shortens each pause by an eighth on average.
            let paused_until = now + coverage.pause().as_micros() as Time * 7 / 8;
            next = change.map(|(at, _)| paused_until.max(at + node.lag));
        }
        readings
    }

    fn listed(&self, now: Time) -> usize {
        self.nodes.partition_point(|node| node.joins <= now + LISTED_BEFORE)
    }

    fn coverage(&self, now: Time) -> Coverage {
        let listed = self.listed(now);
        let nodes = in_oldest_slices(listed);
        let slices_read = nodes.div_ceil(SLICE_CAPACITY);
        Coverage { nodes, slices_read, slices_unread: listed.div_ceil(SLICE_CAPACITY) - slices_read }
    }

    /// The running members that `viewer` knows at `now`, with when they started.
    pub fn members(&self, viewer: usize, now: Time) -> Vec<(SocketAddr, Time)> {
        let known =
            self.readings[viewer].iter().rfind(|(at, _)| *at <= now).map_or(0, |(_, read)| read.nodes);
        let running = self.nodes[..known].iter().filter(|node| node.joins <= now);
        running.map(|node| (node.address, node.joins)).collect()
    }

    /// The bytes that the API server sends to all nodes, from the first join until they have settled.
    pub fn api_bytes(&self) -> u64 {
        let readings = self.readings.iter().flatten().filter(|(at, _)| *at > 0);
        readings.map(|(_, coverage)| coverage.bytes() as u64).sum()
    }

    /// The same if every node listed and watched every slice.
    pub fn api_bytes_watching_all(&self) -> u64 {
        let lists = self.nodes.iter().filter(|node| node.joins > 0).map(|node| self.listed(node.joins));
        let events = self.changes.iter().map(|&(at, slice)| {
            let endpoints = (self.listed(at) - slice * SLICE_CAPACITY).min(SLICE_CAPACITY);
            self.nodes.partition_point(|node| node.joins <= at)
                * (endpoints * ENDPOINT_BYTES + METADATA_BYTES)
        });
        lists.map(|nodes| nodes * ENDPOINT_BYTES).chain(events).map(|bytes| bytes as u64).sum()
    }
}

fn in_oldest_slices(listed: usize) -> usize {
    listed.min(ENOUGH.next_multiple_of(SLICE_CAPACITY))
}
