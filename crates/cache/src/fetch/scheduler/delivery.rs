//! What follows from bytes that have come: which of them are new, and what becomes of their connection.

use std::ops::Range;

use tokio::time::Instant;
use tracing::trace;

use super::{
    ConnectionId, Received, Scheduler, Then,
    job::{Connection, Job, Progress},
    standby::Standby,
};

/// A connection that is raced, and gets this far ahead before its rival has a byte, has won.
const WINNING_LEAD: u64 = 4 << 20;

/// Moves a connection on by `length`, and returns the span that it has brought.
fn advance(connection: &mut Connection, length: u64) -> Range<u64> {
    let span = connection.span.start..connection.span.end.min(connection.span.start.saturating_add(length));
    connection.span.start = span.end;
    span
}

impl Job {
    fn take_in(&mut self, span: Range<u64>) -> Vec<Range<u64>> {
        let new = Vec::from_iter(self.arrived.missing(span.clone()));
        self.arrived.insert(span);
        self.arrived_bytes += new.iter().map(|it| it.end - it.start).sum::<u64>();
        new
    }
}

impl Scheduler {
    /// The next `length` bytes of a connection's answer have come.
    pub fn received(&mut self, id: ConnectionId, length: u64, now: Instant) -> Received {
        self.node_bytes += length;
        let is_standby = self
            .jobs
            .get(&id.job)
            .and_then(|job| job.standby.as_ref())
            .is_some_and(|it| it.connection.serial == id.serial);
        let received =
            if is_standby { self.of_standby(id, length, now) } else { self.of_connection(id, length, now) };
        received.unwrap_or_default()
    }

    fn of_standby(&mut self, id: ConnectionId, length: u64, now: Instant) -> Option<Received> {
        let job = self.jobs.get_mut(&id.job)?;
        let mut standby = job.standby.take()?;
        let new = job.take_in(advance(&mut standby.connection, length));
        if new.is_empty() {
            standby.read_again += length;
            standby.is_paused = !standby.may_read(job.arrived_bytes, now);
            let then = if standby.is_paused { Then::Pause } else { Then::Read };
            job.standby = Some(standby);
            return Some(Received { new, then, is_standby: true, needs_plan: false });
        }
        // It has caught up, and leads again.
        job.connections.push(Connection { progress: Some(Progress::new(true, now)), ..standby.connection });
        let host = job.host.name.clone();
        self.host(&host, now).meter.connection_began();
        Some(Received { new, then: Then::Read, is_standby: false, needs_plan: true })
    }

    fn of_connection(&mut self, id: ConnectionId, length: u64, now: Instant) -> Option<Received> {
        let has_raced = self.settle_race(id, now);
        let pace = self.pace(self.jobs.get(&id.job)?);
        let job = self.jobs.get_mut(&id.job)?;
        let index = job.connections.iter().position(|it| it.serial == id.serial)?;
        let connection = &mut job.connections[index];
        let span = advance(connection, length);
        let is_measured = connection.progress.as_mut().is_some_and(|progress| {
            (progress.has_bytes, progress.window_bytes) = (true, progress.window_bytes + length);
            progress.is_measured
        });
        let new = job.take_in(span);
        let connection = &job.connections[index];
        let then = match job.is_redundant(connection, pace) {
            false => Then::Read,
            true if job.standby.is_none() && job.is_unfinished() && job.can_finish_alone(connection) => {
                Then::Pause
            }
            true => Then::Close,
        };

        let needs_plan = self.measure(id, length, is_measured, now) || has_raced || then == Then::Pause;
        if then == Then::Pause {
            let standby = Standby::new(self.take_out(id, now)?, now);
            self.jobs.get_mut(&id.job)?.standby = Some(standby);
        }
        Some(Received { new, then, is_standby: then == Then::Pause, needs_plan })
    }

    /// A race ends with the rival's first byte, since headers alone show nothing. Returns whether one has ended.
    fn settle_race(&mut self, id: ConnectionId, now: Instant) -> bool {
        let Some(job) = self.jobs.get_mut(&id.job) else { return false };
        let rival = job.connections.iter_mut().find(|it| it.serial == id.serial);
        let Some((serial, start)) = rival.and_then(|it| Some((it.races.take()?, it.span.start))) else {
            return false;
        };
        let has_recovered =
            job.connections.iter().any(|it| it.serial == serial && it.span.start > start + WINNING_LEAD);
        let host = job.host.name.clone();
        self.close(if has_recovered { id } else { ConnectionId { serial, ..id } }, now);
        // The loser's rate was not the link's.
        self.host(&host, now).meter.restart();
        true
    }

    /// Returns whether that has completed a sample.
    fn measure(&mut self, id: ConnectionId, length: u64, is_measured: bool, now: Instant) -> bool {
        let Some(host) = self.jobs.get(&id.job).map(|job| &job.host.name) else { return false };
        let Some(state) = self.hosts.get_mut(host) else { return false };
        if !is_measured {
            state.meter.add_unmeasured_bytes(length);
            return false;
        }
        state.meter.advance(now, self.node_bytes);
        state.meter.add_bytes(length);
        let Some(sample) = state.meter.take_sample(state.limit.shortest_sample()) else { return false };
        if !std::mem::take(&mut state.is_on_trust) {
            state.limit.note_sample(sample);
        }
        trace!(%host, ?sample, limit = state.limit.connections(now), "measured");
        state.rate = Some(sample.rate);
        true
    }
}
