//! One blob in the scheduler: what has arrived, which connections bring the rest, and which range is next.

use std::{ops::Range, time::Duration};

use tokio::time::Instant;

use super::{Demand, Priority, standby::Standby};
use crate::{fetch::RangeSet, sources::Host};

/// An answer shorter than this says more about the round trip than about the link, and is not measured.
pub const BULK: u64 = 256 << 10;
const SHORTEST_RANGE: u64 = 1 << 20;
/// Only a long wait for each answer makes a range longer than this. The hash and the readers follow the blob's front, and
/// on a fast link they would starve while long ranges bring what lies far ahead.
const AMPLE_RANGE: u64 = 4 << 20;
/// Until extra connections have shown a gain, a blob is split only if it has this much time and this many bytes to go,
/// and a large one into no more parts than could each have that many bytes. What a failed trial fetches twice is then a few percent of it.
const TRIAL_NEEDS_SECONDS: f64 = 0.75;
const TRIAL_NEEDS_BYTES: u64 = 4 << 20;
/// A connection lags if it has less than this share of the others' rate, or less than this rate in any case.
const LAGGING_SHARE: f64 = 0.4;
const TRICKLE: f64 = 8192.0;

/// The rate of one connection in bytes a second, and the time from a request to its answer.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    pub rate: f64,
    pub delay: Duration,
}

impl Pace {
    fn bytes_in(self, time: Duration) -> u64 {
        (self.rate * time.as_secs_f64()) as u64
    }
}

#[derive(Debug)]
pub struct Connection {
    pub serial: u64,
    /// What it has yet to bring. The end is `u64::MAX` until the blob's size is known.
    pub span: Range<u64>,
    /// It asked for all that was left, and gives way to other connections that are split off from it.
    pub is_open_ended: bool,
    /// The connection that it is to replace once it has brought a byte.
    pub races: Option<u64>,
    pub started: Instant,
    /// Present once it has been answered.
    pub progress: Option<Progress>,
    pub is_overdue: bool,
}

#[derive(Debug)]
pub struct Progress {
    pub is_measured: bool,
    pub has_bytes: bool,
    /// Since when `window_bytes` have been counted.
    pub window: Instant,
    pub window_bytes: u64,
    trickling_windows: u32,
}

impl Progress {
    pub fn new(is_measured: bool, now: Instant) -> Self {
        Self { is_measured, has_bytes: false, window: now, window_bytes: 0, trickling_windows: 0 }
    }
}

impl Connection {
    pub fn left(&self) -> u64 {
        self.span.end - self.span.start
    }

    pub fn trickles(&self) -> bool {
        self.progress.as_ref().is_some_and(|progress| progress.trickling_windows >= 2)
    }

    /// Whether it is so far behind its fellows that a new request would finish sooner. `timeout_after` stretches the time
    /// over which that is judged.
    pub fn lags(&mut self, pace: Option<Pace>, timeout_after: u32, now: Instant) -> bool {
        let left = self.left() as f64;
        let Some(progress) = &mut self.progress else {
            let usual = |pace: Pace| (pace.delay * 4 + Duration::from_millis(500)) * timeout_after;
            return pace.is_some_and(|pace| now.saturating_duration_since(self.started) > usual(pace));
        };
        let (time, bytes) = (now.saturating_duration_since(progress.window), progress.window_bytes as f64);
        let expected = pace.map_or(0, |pace| pace.bytes_in(time));
        let can_compare = expected >= 2 * BULK;
        let shortest = Duration::from_millis(if can_compare && bytes > 0.0 { 250 } else { 1000 });
        if time < shortest * timeout_after {
            return false;
        }
        (progress.window, progress.window_bytes) = (now, 0);
        let rate = bytes / time.as_secs_f64();
        // With nothing to compare it with, silence is left to the stall timeout.
        if bytes > 0.0 {
            progress.trickling_windows = if rate < TRICKLE { progress.trickling_windows + 1 } else { 0 };
        }
        let is_beaten = |pace: Pace| {
            rate < LAGGING_SHARE * pace.rate
                && left > rate * (2.0 * pace.delay.as_secs_f64() + left / pace.rate)
        };
        progress.trickling_windows >= 2 || (can_compare && pace.is_some_and(is_beaten))
    }
}

/// How far a blob may be written for now, and how much that is beyond what its readers or its disk have taken.
#[derive(Debug, Clone, Copy)]
pub struct Allowance {
    pub end: u64,
    pub capacity: u64,
}

impl Allowance {
    pub const ALL: Self = Self { end: u64::MAX, capacity: u64::MAX };
}

/// Why a job gets no new connection just now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Until(Instant),
    /// The host is at its limit of transfers. This ends early when another one does.
    ForTransfer(Instant),
    /// A connection has failed, and the download has yet to say whether it goes on.
    ForRetry,
}

#[derive(Debug)]
pub struct Job {
    pub host: Host,
    /// Jobs of one pull have the same value.
    pub pull: u64,
    /// As a manifest claims it, until a source has answered.
    pub size: Option<u64>,
    pub is_answered: bool,
    pub demand: Option<Demand>,
    pub allowance: Allowance,
    pub arrived: RangeSet,
    pub arrived_bytes: u64,
    pub connections: Vec<Connection>,
    pub standby: Option<Standby<Connection>>,
    /// That have been answered at one time.
    pub most_connections: usize,
    /// False once the source has ignored or refused a range.
    pub takes_ranges: bool,
    pub wait: Option<Wait>,
    /// Of its latest request. A cold pull-through registry takes far longer over some blobs than over others.
    pub delay: Option<Duration>,
    /// Doubles with each race, so that a link that is down as a whole gets few.
    pub timeout_after: u32,
}

impl Job {
    pub fn priority(&self) -> Option<Priority> {
        self.demand.map(|demand| demand.priority)
    }

    pub fn has_client(&self) -> bool {
        self.priority().is_some_and(Priority::has_client)
    }

    /// The first byte that is missing.
    pub fn front(&self) -> u64 {
        self.arrived.next_missing(0)
    }

    /// Where the wanted part ends.
    pub fn end(&self) -> u64 {
        let until = self.demand.map_or(0, |demand| demand.until);
        match self.size {
            Some(size) if self.is_answered => until.min(size),
            Some(claimed) if until < claimed => until,
            _ => u64::MAX,
        }
    }

    pub fn left(&self) -> u64 {
        self.end().min(self.size.unwrap_or(u64::MAX)).saturating_sub(self.front())
    }

    pub fn is_unfinished(&self) -> bool {
        self.demand.is_some() && self.front() < self.end()
    }

    /// The connection that brings the next byte that readers can use.
    pub fn leader(&self) -> Option<&Connection> {
        let front = self.front();
        let candidates = self.connections.iter().filter(|it| it.span.start <= front && front < it.span.end);
        candidates.max_by_key(|it| (it.progress.is_some(), it.races.is_none(), it.span.start))
    }

    /// Whether a connection would bring all that is missing, with no further request.
    pub fn can_finish_alone(&self, connection: &Connection) -> bool {
        connection.is_open_ended
            && connection.progress.is_some()
            && connection.span.start <= self.front()
            && Some(connection.span.end) == self.size
    }

    pub fn is_advancing(&self) -> bool {
        self.leader().is_some_and(|leader| leader.progress.is_some())
    }

    /// Whether a client would have had this connection without nearpull.
    pub fn is_clients_own(&self, serial: u64) -> bool {
        self.has_client() && self.leader().is_some_and(|leader| leader.serial == serial)
    }

    /// A stretch that has arrived already is read again if it is shorter than this, since a new request costs more.
    fn cheaper_to_read(&self, pace: Option<Pace>) -> u64 {
        let by_time = pace.map_or(0, |pace| pace.bytes_in(pace.delay)).saturating_add(BULK);
        by_time.min((self.size.unwrap_or_default() / 32).max(2 * BULK))
    }

    /// Whether nobody wants a connection's bytes, or another connection is bringing the same.
    pub fn is_pointless(&self, connection: &Connection) -> bool {
        let (at, next) = (connection.span.start, self.arrived.next_missing(connection.span.start));
        let is_passing = |other: &Connection| {
            let from = other.span.start;
            other.is_open_ended
                && other.progress.is_some()
                && from < at
                && self.arrived.next_missing(from) == at
        };
        match connection.progress {
            _ if self.demand.is_none() => true,
            None => next >= connection.span.end || (next > at && connection.races.is_none()),
            Some(_) => !connection.is_open_ended && self.connections.iter().any(is_passing),
        }
    }

    /// From the front, as far as one request is best.
    fn leading_span(&self, pace: Option<Pace>) -> Range<u64> {
        let front = self.front();
        let long = self.arrived.after(front).find(|run| run.end - run.start > self.cheaper_to_read(pace));
        front..long.map_or(u64::MAX, |run| run.start).min(self.end())
    }

    /// The span of a new connection at the front, and whether it is open-ended. `None` while there is no room for one.
    ///
    /// Behind a window that fills and drains, an open-ended one would be overtaken again and again, and what it had in flight
    /// would be lost each time. So a blob that has been split stays in ranges, and its standby is the way to finish it alone.
    pub fn lead(&self, pace: Option<Pace>) -> Option<(Range<u64>, bool)> {
        let span = self.leading_span(pace);
        if self.standby.is_none() || !self.takes_ranges || span.end <= self.allowance.end {
            return Some((span, true));
        }
        let end = span.end.min(span.start + self.allowance.capacity / 4);
        (end <= self.allowance.end).then_some((span.start..end, false))
    }

    /// Whether its connections are waiting for room in its window.
    pub fn is_held_back(&self) -> bool {
        self.allowance.end.saturating_sub(self.front()) < self.allowance.capacity / 2
            && self.allowance.end < self.end()
    }

    /// Whether a connection is best closed, having reached bytes that another has brought.
    pub fn is_redundant(&self, connection: &Connection, pace: Option<Pace>) -> bool {
        let (at, next) = (connection.span.start, self.arrived.next_missing(connection.span.start));
        let is_ahead = |other: &Connection| {
            other.serial != connection.serial && other.progress.is_some() && other.span.start == next
        };
        if next >= connection.span.end.min(self.end()) {
            true
        } else if next == at || !self.takes_ranges {
            false
        } else if self.connections.iter().any(is_ahead) {
            // An open-ended connection passes one that has brought next to nothing.
            !connection.is_open_ended || next - at >= BULK
        } else {
            next - at > self.cheaper_to_read(pace)
        }
    }

    /// The range for one more connection: the lowest that no other will bring soon. The host has `allowed` in all.
    pub fn next_range(&self, pace: Pace, has_gained: bool, allowed: usize) -> Option<Range<u64>> {
        let left = self.left();
        let most = match has_gained {
            true => self.host.connections_per_blob,
            false if left < TRIAL_NEEDS_BYTES || (left as f64) < pace.rate * TRIAL_NEEDS_SECONDS => 1,
            false => self.host.connections_per_blob.min((left / TRIAL_NEEDS_BYTES).max(3) as usize),
        };
        if !self.is_answered || !self.takes_ranges || self.connections.len() >= most {
            return None;
        }
        // Long enough that the wait for each is a small part of it. Toward the end they shrink, to finish together.
        let lasting = |millis| pace.bytes_in(Duration::from_millis(millis)).min(AMPLE_RANGE);
        let shortest = pace.bytes_in(pace.delay).max(lasting(50)).max(SHORTEST_RANGE);
        let longest = pace.bytes_in(pace.delay * 8).max(lasting(250)).max(shortest);
        let missing: u64 = self.arrived.missing(0..self.end()).map(|gap| gap.end - gap.start).sum();
        let connections = most.min(allowed) as u64;
        let length = (missing / connections).clamp(shortest, longest);
        // Each connection has a range in the window, and a quarter of it is left to the readers.
        let length = length.min((self.allowance.capacity / 4 * 3 / connections).max(SHORTEST_RANGE));
        let shortest = shortest.min(length);

        let claim =
            |it: &Connection| match it.is_open_ended {
                true => {
                    it.span.start
                        ..it.span.end.min(it.span.start.saturating_add(
                            length + pace.bytes_in(pace.delay).min(self.allowance.capacity / 8),
                        ))
                }
                false => it.span.clone(),
            };
        let mut taken = RangeSet::default();
        self.connections.iter().for_each(|it| taken.insert(claim(it)));
        // An open-ended connection brings a short gap sooner than a new one would.
        let is_worth_it = |gap: &Range<u64>| {
            gap.end - gap.start >= shortest / 2
                || !self.connections.iter().any(|it| it.is_open_ended && it.span.contains(&gap.start))
        };
        let gap = self.arrived.missing(0..self.end()).flat_map(|gap| taken.missing(gap)).find(is_worth_it)?;
        let range =
            if gap.end - gap.start < length + shortest / 2 { gap } else { gap.start..gap.start + length };
        (range.end <= self.allowance.end).then_some(range)
    }
}
