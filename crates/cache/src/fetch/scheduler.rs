//! Which connections to open and close, as a function of events and a clock. No I/O.
//!
//! - A blob that a client waits for always has the one connection that the client would have had itself, and its
//!   first request is the plain GET that the client would have sent.
//! - That response is kept for as long as the blob may need it. See [`standby`].
//! - Every other connection is an extra one: a further range, a warm, read-ahead. A host gets those only while they
//!   raise its total rate and it refuses none. See [`limit`].
//! - Extra connections go to the highest priority, then to the pull that has fewest, then to the lowest offset.

mod delivery;
mod job;
mod limit;
mod meter;
mod plan;
mod report;
mod standby;

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    sync::Arc,
    time::Duration,
};

pub use job::Allowance;
use job::{BULK, Connection, Job, Pace, Progress, Wait};
use limit::Limit;
use meter::RateMeter;
use nearpull_upstream::Waiting;
use tokio::time::Instant;

use super::RangeSet;
use crate::{
    bandwidth::Precedence,
    query::{Need, Origin},
    sources::Host,
};

/// What is known of a host is dropped when it has been idle for this long, or sooner beyond this many hosts.
const FORGET_AFTER: Duration = Duration::from_secs(3600);
const MOST_HOSTS: usize = 256;
/// A server notices a closed connection only when it next writes to it, and counts it until then.
const CLOSING_TAKES: Duration = Duration::from_secs(2);
const BACKLOG_LASTS: Duration = Duration::from_millis(500);
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);

/// Highest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// The node's runtime is waiting for it.
    Runtime,
    /// A peer follows the download, for whatever reason.
    Peer,
    Pod,
    /// A pod on this node will need it.
    Prefetch,
    Warm,
    /// The next pod of a workload that runs here will need it.
    Rollout,
    ReadAhead,
    /// A pod that may come to this node would need it.
    Guess,
}

impl Priority {
    /// Whether a client is waiting, and so is owed a connection of its own.
    pub fn has_client(self) -> bool {
        matches!(self, Self::Runtime | Self::Peer | Self::Pod)
    }

    pub fn of(origin: Origin) -> Self {
        match origin {
            Origin::Node | Origin::Remote => Self::Runtime,
            Origin::Peer => Self::Peer,
            Origin::Pod => Self::Pod,
            Origin::Operator => Self::Warm,
            Origin::Prefetch(prefetch) => match prefetch.need {
                Need::Bound => Self::Prefetch,
                Need::Rollout => Self::Rollout,
                Need::Guess => Self::Guess,
            },
        }
    }

    pub fn precedence(self) -> Precedence {
        match self {
            Self::Runtime | Self::Pod | Self::Prefetch => Precedence::WaitingPod,
            Self::Peer => Precedence::Peer,
            Self::Warm | Self::Rollout | Self::ReadAhead | Self::Guess => Precedence::Background,
        }
    }
}

/// How much a blob is wanted, and up to which offset.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Demand {
    pub priority: Priority,
    pub until: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct JobId(u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConnectionId {
    pub job: JobId,
    serial: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Order {
    /// A `span` that ends at `u64::MAX` runs to the blob's end.
    Open {
        id: ConnectionId,
        span: Range<u64>,
        is_extra: bool,
    },
    Close(ConnectionId),
    /// Ends the pause that [`Then::Pause`] began.
    Resume(ConnectionId),
}

/// How a connection failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    /// A 429, with its `Retry-After`.
    TooMany(Option<Duration>),
    /// Any other way in which a server may turn away one connection too many: a 403, a 5xx, a reset.
    MaybeTooMany,
    Other,
}

/// What to do with bytes that have come.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Received {
    /// The parts of the blob among them that no other connection has brought.
    pub new: Vec<Range<u64>>,
    pub then: Then,
    /// The blob does not depend on this connection just now, so its end is no failure.
    pub is_standby: bool,
    pub needs_plan: bool,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Then {
    Read,
    Pause,
    #[default]
    Close,
}

#[derive(Debug)]
struct HostState {
    meter: RateMeter,
    limit: Limit,
    /// Of one connection, in the latest sample.
    rate: Option<f64>,
    delay: Option<Duration>,
    /// When it first began to deliver.
    first_answer: Option<Instant>,
    /// Connections were opened on trust, so the next sample is no baseline.
    is_on_trust: bool,
    extra_closed: Option<Instant>,
    /// When bytes last waited in a socket at all, and when they did so for long.
    waiting_seen: Option<Instant>,
    backlog_seen: Option<Instant>,
    last_used: Instant,
}

#[derive(Debug, Default)]
pub struct Scheduler {
    /// The node is at its cap on bandwidth, which makes it the bottleneck for every host.
    pub is_capped: bool,
    jobs: BTreeMap<JobId, Job>,
    hosts: HashMap<Arc<str>, HostState>,
    serial: u64,
    /// From all hosts.
    node_bytes: u64,
    orders: Vec<Order>,
}

impl Scheduler {
    pub fn add(&mut self, host: Host, pull: u64, claimed_size: Option<u64>) -> JobId {
        self.serial += 1;
        let job = Job {
            host,
            pull,
            size: claimed_size,
            is_answered: false,
            demand: None,
            allowance: Allowance::ALL,
            arrived: RangeSet::default(),
            arrived_bytes: 0,
            connections: Vec::new(),
            standby: None,
            most_connections: 0,
            takes_ranges: true,
            wait: None,
            delay: None,
            timeout_after: 1,
        };
        self.jobs.insert(JobId(self.serial), job);
        JobId(self.serial)
    }

    pub fn remove(&mut self, id: JobId, now: Instant) {
        self.close_all(id, now);
        self.jobs.remove(&id);
    }

    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn set_demand(&mut self, id: JobId, demand: Option<Demand>) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.demand = demand;
        }
    }

    pub fn set_allowance(&mut self, id: JobId, allowance: Allowance) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.allowance = allowance;
        }
    }

    /// Lets a job go on at `time`, after [`Self::failed`] has left that to its download.
    pub fn retry_at(&mut self, id: JobId, time: Instant) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.wait = Some(Wait::Until(time));
        }
    }

    /// A request has been answered by `host` with `span` of a blob of `size`. Returns whether to read the answer.
    pub fn answered(
        &mut self,
        id: ConnectionId,
        host: &Host,
        span: Range<u64>,
        size: u64,
        now: Instant,
    ) -> bool {
        let Some(mut connection) = self.take_out(id, now) else { return false };
        if self.jobs.get(&id.job).is_some_and(|job| job.host != *host) {
            self.close_all(id.job, now);
        }
        let Some(job) = self.jobs.get_mut(&id.job) else { return false };
        (job.size, job.is_answered) = (Some(size), true);
        job.takes_ranges = span.start == connection.span.start && span.end <= connection.span.end;
        job.host.clone_from(host);
        if !job.takes_ranges && !job.connections.is_empty() {
            self.host(&host.name, now).extra_closed = Some(now);
            return false;
        }

        let delay = now.saturating_duration_since(connection.started);
        let is_measured = span.end - span.start >= BULK;
        connection.is_open_ended |= !job.takes_ranges;
        (connection.span, connection.progress) = (span, Some(Progress::new(is_measured, now)));
        job.delay = Some(delay);
        job.connections.push(connection);
        job.most_connections =
            job.most_connections.max(job.connections.iter().filter(|it| it.progress.is_some()).count());
        let is_advancing = job.is_advancing();
        job.standby.iter_mut().filter(|_| is_advancing).for_each(|standby| standby.failures = 0);
        let state = self.host(&host.name, now);
        state.delay = Some(state.delay.map_or(delay, |usual| (usual * 3 + delay) / 4));
        if is_measured {
            state.first_answer.get_or_insert(now);
            state.meter.connection_began();
        }
        true
    }

    /// A connection's bytes are waiting in its socket.
    pub fn note_backlog(&mut self, id: ConnectionId, waiting: Waiting, now: Instant) {
        if let Some(state) = self.jobs.get(&id.job).and_then(|job| self.hosts.get_mut(&job.host.name)) {
            state.waiting_seen = Some(now);
            state.backlog_seen = state.backlog_seen.max((waiting == Waiting::Lasting).then_some(now));
        }
    }

    /// A connection has ended with no error.
    pub fn closed(&mut self, id: ConnectionId, now: Instant) {
        let Some(host) = self.jobs.get(&id.job).map(|job| job.host.name.clone()) else { return };
        if self.hang_up(id, now).is_none_or(|connection| connection.progress.is_none()) {
            return;
        }
        let is_next =
            |job: &&mut Job| job.host.name == host && matches!(job.wait, Some(Wait::ForTransfer(_)));
        if let Some(next) = self.jobs.values_mut().find(is_next) {
            next.wait = None;
        }
    }

    /// A connection has failed. Returns whether that is the download's own failure, which must then either end or
    /// call [`Self::retry_at`]. Otherwise it was down to the other connections, and the scheduler deals with it.
    pub fn failed(&mut self, id: ConnectionId, failure: Failure, now: Instant) -> bool {
        let Some((host, was_own)) =
            self.jobs.get(&id.job).map(|job| (job.host.name.clone(), job.is_clients_own(id.serial)))
        else {
            return false;
        };
        let Some(connection) = self.take_out(id, now) else { return false };
        let had_bytes = connection.progress.is_some_and(|progress| progress.has_bytes);
        let (accepted, since_extras) = (self.accepted(&host), self.since_extras(&host, now));

        let wait = match (failure, since_extras) {
            _ if had_bytes => None,
            (Failure::Other, _) => None,
            (_, Some(since)) => Some(Wait::Until(now + SHORTEST_PAUSE.max(since / 2))),
            _ if !was_own && accepted > 0 => Some(Wait::Until(now + SHORTEST_PAUSE)),
            // The clients' own connections are more than the host takes, so they take turns.
            (Failure::TooMany(wait), None) if accepted > 0 => {
                Some(Wait::ForTransfer(now + wait.unwrap_or(CLOSING_TAKES).min(FORGET_AFTER)))
            }
            _ => None,
        };
        if wait.is_some() {
            self.host(&host, now).limit.note_refusal(accepted, true, now);
            // There is no room to race a lagging connection, so it is replaced, unless it may be the last to be had.
            let is_expendable = |serial: &u64| {
                self.jobs.get(&id.job).is_some_and(|job| {
                    job.connections
                        .iter()
                        .any(|it| it.serial == *serial && (it.trickles() || !job.can_finish_alone(it)))
                })
            };
            if let Some(serial) = connection.races.filter(is_expendable) {
                self.close(ConnectionId { serial, ..id }, now);
            }
        }
        let Some(job) = self.jobs.get_mut(&id.job) else { return false };
        if !had_bytes
            && !job.is_advancing()
            && let Some(standby) = &mut job.standby
        {
            job.wait = Some(Wait::Until(now + standby.take_over()));
            return false;
        }
        let is_own_failure = wait.is_none() && job.leader().is_none() && job.standby.is_none();
        if is_own_failure {
            job.wait = Some(Wait::ForRetry);
        } else if wait.is_none() {
            job.takes_ranges &= had_bytes;
        } else if job.wait != Some(Wait::ForRetry) {
            job.wait = wait;
        }
        is_own_failure
    }

    /// `host` has refused a request that the scheduler does not manage, such as a manifest's. Returns whether extra
    /// connections may have been the cause, in which case they are given back.
    pub fn give_back(&mut self, host: &str, now: Instant) -> bool {
        let (had_extras, accepted) = (self.since_extras(host, now).is_some(), self.accepted(host));
        if let Some(state) = self.hosts.get_mut(host).filter(|_| had_extras) {
            state.limit.note_refusal(accepted, false, now);
        }
        had_extras
    }

    fn host(&mut self, name: &Arc<str>, now: Instant) -> &mut HostState {
        if !self.hosts.contains_key(name) {
            let is_crowded = self.hosts.len() >= MOST_HOSTS;
            self.hosts.retain(|name, state| {
                let is_recent = now.saturating_duration_since(state.last_used) < FORGET_AFTER;
                (is_recent && !is_crowded) || self.jobs.values().any(|job| job.host.name == *name)
            });
        }
        let state = self.hosts.entry(name.clone()).or_insert_with(|| HostState {
            meter: RateMeter::new(now),
            limit: Limit::new(),
            rate: None,
            delay: None,
            first_answer: None,
            is_on_trust: false,
            extra_closed: None,
            waiting_seen: None,
            backlog_seen: None,
            last_used: now,
        });
        state.last_used = now;
        state.meter.advance(now, self.node_bytes);
        state
    }

    /// While this holds, no connection is split, raced or shed. That would gain nothing, and throw away what is waiting.
    fn has_backlog(&self, host: &Host, now: Instant) -> bool {
        let seen = self.hosts.get(&host.name).and_then(|state| state.backlog_seen);
        self.is_capped || seen.is_some_and(|seen| now < seen + BACKLOG_LASTS)
    }

    fn pace(&self, job: &Job) -> Option<Pace> {
        let state = self.hosts.get(&job.host.name)?;
        // When many connections have just joined, the latest sample no longer describes each of them.
        let lately = state.meter.rate_so_far().filter(|_| state.meter.delivering() > 1);
        let rate = state.rate.map(|rate| lately.map_or(rate, |lately| rate.min(2.0 * lately)))?;
        Some(Pace { rate, delay: job.delay.or(state.delay)? })
    }

    fn connections_to<'a>(&'a self, host: &'a str) -> impl Iterator<Item = (JobId, &'a Job, &'a Connection)> {
        let jobs = self.jobs.iter().filter(move |(_, job)| *job.host.name == *host);
        jobs.flat_map(|(id, job)| job.connections.iter().map(move |connection| (*id, job, connection)))
    }

    /// How many connections `host` is serving.
    fn accepted(&self, host: &str) -> usize {
        self.connections_to(host).filter(|(_, _, connection)| connection.progress.is_some()).count()
    }

    /// For how long `host` has had no extra connection, unless that is so long that it cannot still count one.
    fn since_extras(&self, host: &str, now: Instant) -> Option<Duration> {
        if self.connections_to(host).any(|(_, job, connection)| !job.is_clients_own(connection.serial)) {
            return Some(Duration::ZERO);
        }
        let since = now.saturating_duration_since(self.hosts.get(host)?.extra_closed?);
        (since < CLOSING_TAKES).then_some(since)
    }

    fn take_out(&mut self, id: ConnectionId, now: Instant) -> Option<Connection> {
        let job = self.jobs.get_mut(&id.job)?;
        if let Some(standby) = job.standby.take_if(|it| it.connection.serial == id.serial) {
            return Some(standby.connection);
        }
        let index = job.connections.iter().position(|it| it.serial == id.serial)?;
        let host = job.host.name.clone();
        let connection = job.connections.remove(index);
        let state = self.host(&host, now);
        if connection.progress.as_ref().is_some_and(|progress| progress.is_measured) {
            state.meter.connection_ended();
        }
        Some(connection)
    }

    /// Takes out a connection that this side ends.
    fn hang_up(&mut self, id: ConnectionId, now: Instant) -> Option<Connection> {
        let job = self.jobs.get(&id.job)?;
        let (host, is_own) = (job.host.name.clone(), job.is_clients_own(id.serial));
        let connection = self.take_out(id, now)?;
        if !is_own && !connection.span.is_empty() {
            self.host(&host, now).extra_closed = Some(now);
        }
        Some(connection)
    }

    fn close(&mut self, id: ConnectionId, now: Instant) {
        if self.hang_up(id, now).is_some() {
            self.orders.push(Order::Close(id));
        }
    }

    fn close_all(&mut self, job: JobId, now: Instant) {
        while let Some(serial) = self
            .jobs
            .get(&job)
            .and_then(|job| job.connections.last().or(job.standby.as_ref().map(|it| &it.connection)))
            .map(|it| it.serial)
        {
            self.close(ConnectionId { job, serial }, now);
        }
    }
}

#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
