//! A registry, a link and clients on a simulated clock, for the scheduler's tests.

use std::{collections::HashMap, ops::Range, time::Duration};

use tokio::time::Instant;

use super::{ConnectionId, Demand, Failure, JobId, Order, Priority, Scheduler, Then};
use crate::{fetch::RangeSet, sources::Host};

pub const MIB: u64 = 1 << 20;
const STEP: Duration = Duration::from_millis(2);
/// Bytes come in pieces of this size, and a connection that is closed wastes the one that it has in flight.
const PIECE: u64 = 32 << 10;
/// No scenario takes this long unless it hangs.
const FOR_EVER: Duration = Duration::from_secs(1200);

#[derive(Debug, Clone, Copy)]
pub enum Refusal {
    With(Failure),
    /// The request is held until there is room.
    Queue,
}

#[derive(Debug, Clone, Copy)]
pub struct Network {
    pub delay: Duration,
    /// In bytes a second.
    pub connection_rate: u64,
    pub link_rate: u64,
    /// How many transfers the registry takes at once, and what it does with more.
    pub limit: Option<(usize, Refusal)>,
    /// This request, counted from 0, brings a few bytes a second.
    pub trickling: Option<usize>,
    pub ignores_ranges: bool,
    /// From this time on, new requests fail like this, while open responses go on.
    pub closes: Option<(Duration, Failure)>,
    /// A connection's bytes come this many at a time.
    pub burst: u64,
}

impl Network {
    pub fn new(delay_ms: u64, connection_rate: u64, link_rate: u64) -> Self {
        let delay = Duration::from_millis(delay_ms);
        Self {
            delay,
            connection_rate,
            link_rate,
            limit: None,
            trickling: None,
            ignores_ranges: false,
            closes: None,
            burst: PIECE,
        }
    }
}

/// A client that takes three layers at a time, as containerd does.
#[derive(Debug, Clone)]
pub struct Pull {
    pub layers: Vec<u64>,
    /// How many of them it asks for. The others are read ahead, where that is on.
    pub wanted: usize,
    pub starts: Duration,
    pub leaves: Option<Duration>,
}

impl Pull {
    pub fn of(layers: &[u64]) -> Self {
        Self { layers: layers.into(), wanted: layers.len(), starts: Duration::ZERO, leaves: None }
    }
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// For each pull.
    pub seconds: Vec<f64>,
    pub bytes: u64,
    pub requests: usize,
    pub refusals: usize,
    pub most_at_once: usize,
    /// The most bytes of a layer that have lain beyond a gap, where no reader can use them.
    pub most_out_of_order: u64,
    /// Failures that the scheduler has passed on to a download.
    pub failures: usize,
}

struct Transfer {
    id: ConnectionId,
    span: Range<u64>,
    answer_at: Instant,
    is_admitted: bool,
    is_answered: bool,
    trickles: bool,
    is_paused: bool,
    credit: f64,
}

struct Layer {
    size: u64,
    arrived: RangeSet,
}

pub struct Simulation {
    network: Network,
    pub host: Host,
    reads_ahead: bool,
    scheduler: Scheduler,
    began: Instant,
    now: Instant,
    transfers: Vec<Transfer>,
    layers: HashMap<JobId, Layer>,
    outcome: Outcome,
}

impl Simulation {
    pub fn new(network: Network) -> Self {
        Self {
            network,
            host: Host {
                name: "registry".into(),
                extra_connections: 32,
                connections_per_blob: 16,
                long_silence: Duration::from_secs(1),
            },
            reads_ahead: true,
            scheduler: Scheduler::default(),
            began: Instant::now(),
            now: Instant::now(),
            transfers: Vec::new(),
            layers: HashMap::new(),
            outcome: Outcome::default(),
        }
    }

    pub fn with_bounds(network: Network, extra_connections: usize, connections_per_blob: usize) -> Self {
        let host = Host {
            name: "registry".into(),
            extra_connections,
            connections_per_blob,
            long_silence: Duration::from_secs(1),
        };
        Self { host, ..Self::new(network) }
    }

    /// With no connections but the clients' own.
    pub fn direct(network: Network) -> Self {
        Self { reads_ahead: false, ..Self::with_bounds(network, 0, 1) }
    }

    /// The scheduler keeps what it has learnt from one run to the next.
    pub fn run(&mut self, pulls: &[Pull]) -> Outcome {
        let (began, mut jobs) = (self.now, Vec::new());
        for (index, pull) in pulls.iter().enumerate() {
            let add = |&size: &u64| {
                let id = self.scheduler.add(self.host.clone(), index as u64, Some(size));
                self.layers.insert(id, Layer { size, arrived: RangeSet::default() });
                id
            };
            jobs.push(pull.layers.iter().map(add).collect::<Vec<_>>());
        }
        let mut ended: Vec<Option<f64>> = vec![None; pulls.len()];
        while ended.contains(&None) {
            let elapsed = self.now - began;
            assert!(elapsed < FOR_EVER, "the pulls hang: {:?}", self.network);
            for ((pull, jobs), ended) in pulls.iter().zip(&jobs).zip(&mut ended) {
                if elapsed >= pull.starts && ended.is_none() && !self.set_demands(pull, jobs, elapsed) {
                    *ended = Some((elapsed - pull.starts).as_secs_f64());
                }
            }
            self.step();
        }
        assert!(self.transfers.is_empty(), "traffic goes on after the last client has gone");
        jobs.concat().into_iter().for_each(|job| self.scheduler.remove(job, self.now));
        self.now += Duration::from_secs(5);
        Outcome { seconds: ended.into_iter().flatten().collect(), ..std::mem::take(&mut self.outcome) }
    }

    /// Returns whether the client is still there.
    fn set_demands(&mut self, pull: &Pull, jobs: &[JobId], elapsed: Duration) -> bool {
        let is_missing = |job: &&JobId| self.layers[job].arrived.next_missing(0) < self.layers[job].size;
        let asked: Vec<JobId> = jobs[..pull.wanted].iter().filter(is_missing).take(3).copied().collect();
        let is_there = !asked.is_empty() && pull.leaves.is_none_or(|leaves| elapsed < leaves);
        let mut allowance: u64 = if self.reads_ahead { 24 * MIB } else { 0 };
        for (job, size) in jobs.iter().zip(&pull.layers) {
            let demand = if asked.contains(job) {
                Some(Demand { priority: Priority::Runtime, until: u64::MAX })
            } else if Some(job) > asked.last() && allowance > 0 {
                let until = allowance;
                allowance = allowance.saturating_sub(*size);
                Some(Demand { priority: Priority::ReadAhead, until })
            } else {
                None
            };
            self.scheduler.set_demand(*job, demand.filter(|_| is_there));
        }
        is_there
    }

    fn step(&mut self) {
        for order in self.scheduler.plan(self.now) {
            match order {
                Order::Close(id) => self.hang_up(id),
                Order::Resume(id) => {
                    self.transfers.iter_mut().filter(|it| it.id == id).for_each(|it| it.is_paused = false)
                }
                Order::Open { id, span, .. } => {
                    let size = self.layers[&id.job].size;
                    self.transfers.push(Transfer {
                        id,
                        span: if self.network.ignores_ranges {
                            0..size
                        } else {
                            span.start..span.end.min(size)
                        },
                        answer_at: self.now + self.network.delay,
                        is_admitted: false,
                        is_answered: false,
                        trickles: self.network.trickling == Some(self.outcome.requests),
                        is_paused: false,
                        credit: 0.0,
                    });
                    self.outcome.requests += 1;
                }
            }
        }
        self.now += STEP;
        self.answer();
        self.deliver();
        for Layer { size, arrived } in self.layers.values() {
            let missing: u64 = arrived.missing(0..*size).map(|gap| gap.end - gap.start).sum();
            let out_of_order = size - missing - arrived.next_missing(0);
            self.outcome.most_out_of_order = self.outcome.most_out_of_order.max(out_of_order);
        }
    }

    fn answer(&mut self) {
        for id in self.transfers.iter().filter(|it| !it.is_answered).map(|it| it.id).collect::<Vec<_>>() {
            let admitted = self.transfers.iter().filter(|it| it.is_admitted).count();
            let refusal =
                self.network.limit.filter(|(limit, _)| admitted >= *limit).map(|(_, refusal)| refusal);
            let closed = self.network.closes.filter(|(time, _)| self.now >= self.began + *time);
            let refusal = closed.map(|(_, failure)| Refusal::With(failure)).or(refusal);
            let Some(transfer) = self.transfers.iter_mut().find(|it| it.id == id) else { continue };
            match refusal.filter(|_| !transfer.is_admitted) {
                Some(Refusal::Queue) => transfer.answer_at = self.now + self.network.delay,
                Some(Refusal::With(failure)) if self.now >= transfer.answer_at => {
                    self.outcome.refusals += 1;
                    self.hang_up(id);
                    if self.scheduler.failed(id, failure, self.now) {
                        self.outcome.failures += 1;
                        self.scheduler.retry_at(id.job, self.now + Duration::from_millis(100));
                    }
                }
                Some(Refusal::With(_)) => {}
                None => {
                    (transfer.is_admitted, transfer.is_answered) = (true, self.now >= transfer.answer_at);
                    let (span, size) = (transfer.span.clone(), self.layers[&id.job].size);
                    if transfer.is_answered && !self.scheduler.answered(id, &self.host, span, size, self.now)
                    {
                        self.hang_up(id);
                    }
                }
            }
        }
    }

    fn deliver(&mut self) {
        let flowing =
            self.transfers.iter().filter(|it| it.is_answered && !it.trickles && !it.is_paused).count();
        self.outcome.most_at_once = self.outcome.most_at_once.max(flowing);
        let rate = self.network.connection_rate.min(self.network.link_rate / flowing.max(1) as u64);
        let mut ended = Vec::new();
        for transfer in self.transfers.iter_mut().filter(|it| it.is_answered && !it.is_paused) {
            let (rate, piece) = if transfer.trickles { (10, 1) } else { (rate, PIECE) };
            transfer.credit += rate as f64 * STEP.as_secs_f64();
            if !transfer.trickles
                && transfer.credit < self.network.burst.min(transfer.span.end - transfer.span.start) as f64
            {
                continue;
            }
            while let length = piece.min(transfer.span.end - transfer.span.start)
                && transfer.credit >= length as f64
            {
                transfer.credit -= length as f64;
                transfer.span.start += length;
                self.outcome.bytes += length;
                let received = self.scheduler.received(transfer.id, length, self.now);
                let arrived = &mut self.layers.get_mut(&transfer.id.job).unwrap().arrived;
                for new in received.new {
                    assert!(arrived.missing(new.clone()).eq([new.clone()]), "bytes are written twice");
                    arrived.insert(new);
                }
                if received.then == Then::Close || transfer.span.is_empty() {
                    ended.push(transfer.id);
                }
                transfer.is_paused = received.then == Then::Pause;
                if received.then != Then::Read || transfer.span.is_empty() {
                    break;
                }
            }
        }
        for id in ended {
            self.hang_up(id);
            self.scheduler.closed(id, self.now);
        }
    }

    fn hang_up(&mut self, id: ConnectionId) {
        for transfer in self.transfers.extract_if(.., |transfer| transfer.id == id) {
            self.outcome.bytes +=
                if transfer.is_answered { PIECE.min(transfer.span.end - transfer.span.start) } else { 0 };
        }
    }
}
