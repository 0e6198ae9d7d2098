//! One round of decisions: what to close, what clients are owed, what to race, and what to add.

use std::{cmp::Reverse, collections::HashMap, ops::Range, time::Duration};

use tokio::time::Instant;

use super::{
    BACKLOG_LASTS, ConnectionId, JobId, Order, Priority, Scheduler,
    job::{BULK, Connection, Job, Wait},
};
use crate::sources::Host;

/// Small layers are bound by the round trip, and would be over before a measurement could justify fetching them
/// side by side. So, like TCP, a host starts with a few connections on trust, for a moment, if it has so many
/// of them to send that the client's own connections would take several rounds.
const INITIAL_LAYERS: usize = 8;
const INITIAL_CONNECTIONS: usize = 10;
const INITIAL_SIZE: u64 = 2 << 20;
const INITIAL_TIME: Duration = Duration::from_millis(150);
/// Layers too small to be measured get this many more, unless the link is known to be full.
const TINY_CONNECTIONS: usize = 4;
/// Closing a connection wastes what it has in flight, so one that ends this soon is left to finish.
const NEARLY_DONE: Duration = Duration::from_millis(150);

/// The connections to one host.
#[derive(Default)]
struct Count {
    all: usize,
    extra: usize,
    /// Of the extra ones, those for layers too small to be measured.
    tiny: usize,
    by_pull: HashMap<u64, usize>,
}

fn is_tiny(job: &Job) -> bool {
    job.size.is_some_and(|size| size < BULK)
}

fn is_small(job: &Job) -> bool {
    job.size.is_some_and(|size| (BULK..=INITIAL_SIZE).contains(&size))
}

impl Count {
    fn add(&mut self, job: &Job, is_extra: bool) {
        self.all += 1;
        self.extra += usize::from(is_extra);
        self.tiny += usize::from(is_extra && is_tiny(job));
        *self.by_pull.entry(job.pull).or_default() += 1;
    }
}

impl Scheduler {
    /// Decides, and returns what follows from that and from the events since the last call.
    pub fn plan(&mut self, now: Instant) -> Vec<Order> {
        let ids: Vec<JobId> = self.jobs.keys().copied().collect();
        let mut hosts: Vec<Host> = Vec::new();
        for id in ids {
            self.tend(id, now);
            hosts.extend(
                self.jobs.get(&id).map(|job| &job.host).filter(|host| !hosts.contains(host)).cloned(),
            );
        }
        for host in hosts {
            self.notice_queueing(&host, now);
            self.shed(&host, now);
            self.add_extras(&host, now);
        }
        // A host that limits connections must see the old ones go first.
        self.orders.sort_by_key(|order| matches!(order, Order::Open { .. }));
        std::mem::take(&mut self.orders)
    }

    /// What one job needs whatever the others do.
    fn tend(&mut self, id: JobId, now: Instant) {
        let pace = self.jobs.get(&id).and_then(|job| self.pace(job));
        let has_backlog = self.jobs.get(&id).is_some_and(|job| self.has_backlog(&job.host, now));
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.wait.take_if(|wait| matches!(wait, Wait::Until(time) | Wait::ForTransfer(time) if *time <= now));
        let pointless: Vec<u64> =
            job.connections.iter().filter(|it| job.is_pointless(it)).map(|it| it.serial).collect();
        pointless.into_iter().for_each(|serial| self.close(ConnectionId { job: id, serial }, now));
        self.tend_standby(id, now);

        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.is_unfinished() && job.wait.is_none()) else {
            return;
        };
        if job.has_client() && job.leader().is_none() {
            if let Some((span, is_open_ended)) = job.lead(pace) {
                self.open(id, span, is_open_ended, None, now);
            }
            return;
        } else if job.is_held_back() {
            // Time in which nobody reads a connection says nothing of its pace.
            let answered = job.connections.iter_mut().filter_map(|it| it.progress.as_mut());
            return answered.for_each(|it| (it.window, it.window_bytes) = (now, 0));
        }
        let may_race = job.is_answered && job.takes_ranges && job.host.connections_per_blob > 1;
        if may_race && job.connections.iter().all(|it| it.races.is_none()) {
            let timeout_after = job.timeout_after;
            let laggard =
                job.connections.iter_mut().find_map(|it| it.lags(pace, timeout_after, now).then_some(&*it));
            if let Some(&Connection { serial, ref span, is_open_ended, .. }) =
                laggard.filter(|it| it.left() > 0 && !has_backlog)
            {
                let span = span.clone();
                job.timeout_after = (timeout_after * 2).min(64);
                self.open(id, span, is_open_ended, Some(serial), now);
            }
        }
    }

    fn tend_standby(&mut self, id: JobId, now: Instant) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let is_replaced =
            |it: &Connection| job.can_finish_alone(it) && it.progress.as_ref().is_some_and(|it| it.has_bytes);
        let is_needed = job.is_unfinished() && !job.connections.iter().any(is_replaced);
        let Some(standby) = &mut job.standby else { return };
        let id = ConnectionId { job: id, serial: standby.connection.serial };
        if !is_needed {
            self.close(id, now);
        } else if standby.is_paused && standby.may_read(job.arrived_bytes, now) {
            standby.is_paused = false;
            self.orders.push(Order::Resume(id));
        }
    }

    /// Some servers hold a request back until they have room for it, and a client's may be behind extra connections.
    fn notice_queueing(&mut self, host: &Host, now: Instant) {
        let Some(usual) = self.host(&host.name, now).delay else { return };
        let mut is_queueing = false;
        for job in self.jobs.values_mut().filter(|job| job.host == *host) {
            for connection in job.connections.iter_mut().filter(|it| it.progress.is_none() && !it.is_overdue)
            {
                connection.is_overdue = now > connection.started + usual * 2 + Duration::from_millis(150);
                is_queueing |= connection.is_overdue;
            }
        }
        if is_queueing && self.accepted(&host.name) > 0 && !self.has_backlog(host, now) {
            self.give_back(&host.name, now);
        }
    }

    fn count(&self, host: &Host) -> Count {
        let mut count = Count::default();
        self.connections_to(&host.name)
            .for_each(|(_, job, it)| count.add(job, !job.is_clients_own(it.serial)));
        count
    }

    fn is_in_initial_window(&self, host: &Host, now: Instant) -> bool {
        self.hosts.get(&host.name).is_none_or(|state| {
            state.rate.is_none() && state.first_answer.is_none_or(|first| now < first + INITIAL_TIME)
        })
    }

    /// The extra connections that are worth closing, the least wanted first.
    fn sheddable(&self, host: &Host, spare_the_nearly_done: bool) -> Vec<(Option<Priority>, ConnectionId)> {
        let rate = self.hosts.get(&host.name).and_then(|state| state.rate).unwrap_or_default();
        let is_nearly_done = |job: &Job, it: &Connection| {
            is_tiny(job) || (it.left().min(job.left()) as f64) < rate * NEARLY_DONE.as_secs_f64()
        };
        let mut extras: Vec<_> = (self.connections_to(&host.name))
            .filter(|(_, job, it)| !job.is_clients_own(it.serial))
            .filter(|(_, job, it)| {
                !(spare_the_nearly_done && (it.races.is_some() || is_nearly_done(job, it)))
            })
            .collect();
        extras.sort_by_key(|(id, job, it)| {
            Reverse((job.priority(), it.progress.is_none(), *id, it.span.start))
        });
        extras
            .into_iter()
            .map(|(job, of, it)| (of.priority(), ConnectionId { job, serial: it.serial }))
            .collect()
    }

    /// Closes extra connections that are over the limit. A few too many are left to end by themselves.
    fn shed(&mut self, host: &Host, now: Instant) {
        let Count { all, tiny, .. } = self.count(host);
        // Rates mean little around a burst or a pause, and closing would throw away the bytes that are waiting.
        let has_waiting =
            self.host(&host.name, now).waiting_seen.is_some_and(|seen| now < seen + BACKLOG_LASTS);
        let is_spared = self.is_in_initial_window(host, now) || self.has_backlog(host, now) || has_waiting;
        let limit = &self.host(&host.name, now).limit;
        let (allowed, ceiling) = (limit.connections(now), limit.ceiling(now));
        let (excess, spare_the_nearly_done) = match ceiling.filter(|ceiling| all > *ceiling) {
            Some(ceiling) => (all - ceiling, false),
            // Tiny layers are let past the limit, so they must not push another over it.
            None if (all - tiny) * 2 > allowed * 3 && !is_spared => (all - tiny - allowed, true),
            None => return,
        };
        let shed: Vec<_> = self.sheddable(host, spare_the_nearly_done).into_iter().take(excess).collect();
        for (_, id) in &shed {
            self.close(*id, now);
        }
        if !shed.is_empty() {
            let state = self.host(&host.name, now);
            state.meter.restart();
            state.is_on_trust = false;
        }
    }

    fn add_extras(&mut self, host: &Host, now: Instant) {
        let unfinished = || self.jobs.values().filter(|job| job.host == *host && job.is_unfinished());
        let bytes_left =
            unfinished().filter(|job| job.size.is_some()).map(Job::left).fold(0, u64::saturating_add);
        let is_initial = self.is_in_initial_window(host, now)
            && unfinished().filter(|job| is_small(job)).count() >= INITIAL_LAYERS;
        let mut count = self.count(host);
        let limit = &self.host(&host.name, now).limit;
        let (allowed, affordable, has_gained) =
            (limit.connections(now), limit.affordable(bytes_left, now), limit.has_gained());
        let is_trusted = limit.ceiling(now).is_none() && !limit.is_link_full();
        let has_room = |count: &Count, job: &Job| {
            let (is_earned, is_on_trust) = match is_tiny(job) {
                true => (count.all < allowed, count.tiny < TINY_CONNECTIONS),
                false => (
                    count.all < allowed && count.all - count.tiny < affordable,
                    is_initial && is_small(job) && count.extra - count.tiny < INITIAL_CONNECTIONS,
                ),
            };
            count.extra < host.extra_connections && (is_earned || (is_trusted && is_on_trust))
        };

        let is_candidate = |job: &Job| job.host == *host && job.is_unfinished() && job.wait.is_none();
        let mut candidates: Vec<JobId> =
            self.jobs.iter().filter(|(_, job)| is_candidate(job)).map(|(id, _)| *id).collect();
        loop {
            let rank = |id: &JobId| {
                self.jobs.get(id).map(|job| (job.priority(), count.by_pull.get(&job.pull).copied(), *id))
            };
            let Some(id) = candidates.iter().copied().min_by_key(rank) else { return };
            let Some(job) = self.jobs.get(&id) else { return };
            let pace = self.pace(job);
            let span = match job.leader().is_none() {
                true => job.lead(pace),
                false if job.connections.iter().all(|it| it.is_open_ended) && self.has_backlog(host, now) => {
                    None
                }
                false if allowed > 1 => pace
                    .and_then(|pace| job.next_range(pace, has_gained, allowed))
                    .map(|range| (range, false)),
                false => None,
            };
            match span {
                Some((span, is_open_ended)) if has_room(&count, job) => {
                    let is_on_trust = count.all >= allowed && !is_tiny(job);
                    count.add(job, true);
                    self.host(&host.name, now).is_on_trust |= is_on_trust;
                    self.open(id, span, is_open_ended, None, now);
                    continue;
                }
                // What a client waits for takes the place of what none does.
                Some(_) if job.has_client() && has_gained && count.all <= allowed => {
                    let least = self.sheddable(host, true).into_iter().next();
                    if let Some((_, least)) = least.filter(|(priority, _)| *priority > Some(Priority::Pod)) {
                        self.close(least, now);
                        count = self.count(host);
                        continue;
                    }
                }
                _ => {}
            }
            candidates.retain(|candidate| *candidate != id);
        }
    }

    fn open(&mut self, id: JobId, span: Range<u64>, is_open_ended: bool, races: Option<u64>, now: Instant) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        self.serial += 1;
        let serial = self.serial;
        let asked = span.start..if Some(span.end) == job.size.filter(|_| job.is_answered) {
            u64::MAX
        } else {
            span.end
        };
        job.connections.push(Connection {
            serial,
            span,
            is_open_ended,
            races,
            started: now,
            progress: None,
            is_overdue: false,
        });
        let is_extra = !job.is_clients_own(serial);
        self.orders.push(Order::Open { id: ConnectionId { job: id, serial }, span: asked, is_extra });
    }
}
