//! A download's life: the first request, which tells the size; the connections that the scheduler orders; the commit.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use nearpull_oci::{Accept, ByteRange};
use nearpull_store::{Staging, Store, Verified, Verifier};
use nearpull_upstream::{Attempt, Error, Tuning};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore, watch},
    time::{sleep, timeout},
};
use tracing::{debug, info, warn};

use super::{
    Download, Purpose, Start, State, Target,
    incoming::{self, Incoming},
    sink::Sink,
    window::Memory,
    write_back::write_back,
    writer::Writer,
};
use crate::{
    access::{Access, SendOptions},
    bandwidth::Precedence,
    budget::Budget,
    fetch::{Connection, Demand, Failover, Fetcher, Job, Part, Priority},
    query::Query,
};

/// How long what has arrived is kept for a client to come back, or to bring a new credential.
const KEPT_FOR: Duration = Duration::from_secs(60);
/// A download whose clients have left is finished, on spare capacity, if no more than this is missing.
const WORTH_FINISHING: u64 = 8 << 20;

/// What all downloads use.
pub(super) struct Context {
    pub store: Arc<Store>,
    pub access: Arc<Access>,
    pub fetcher: Arc<Fetcher>,
    pub buffers: Semaphore,
    pub windows: Arc<Semaphore>,
    pub permit_wanted: Notify,
}

/// Why a download ends without its blob.
enum Stop {
    Source(Error),
    Disk(io::Error),
    /// The disk has no room for it, or its size is unknown.
    Uncached(io::Error, Box<Part>),
    Abandoned,
}

struct Task<'a> {
    context: &'a Context,
    download: &'a Download,
    sources: &'a Failover,
    job: Job,
    tuning: Tuning,
    claimed_size: Option<u64>,
    /// Progress clears it, as does the last reader's leaving. The next request or failure starts a new one.
    budget: Mutex<Option<Budget>>,
}

pub(super) async fn run(context: Arc<Context>, download: Arc<Download>, listing: impl Send, start: Start) {
    let Start { query, claimed_size, tuning, budget, permit, .. } = start;
    let (name, digest) = (&query.name, query.digest());
    let found = context.fetcher.sources(&query, true).await;
    let (sources, (_, host)) =
        match found.and_then(|it| it.current().map(|first| (Arc::new(it), first)).ok_or(Error::Busy)) {
            Ok(found) => found,
            Err(error) => {
                drop(listing);
                return drop(download.state.send_replace(State::Failed { readable: 0, error }));
            }
        };
    let job = context.fetcher.schedule(name, host, claimed_size);
    let task = Task {
        context: &context,
        download: &download,
        sources: &sources,
        job,
        tuning,
        claimed_size,
        budget: budget.into(),
    };
    let mut verifier = Verifier::new(digest);
    let result = tokio::select! {
        biased;
        () = task.follow_demand() => Err(Stop::Abandoned),
        result = task.fetch(&mut verifier) => result,
    };
    drop((task, permit));

    let (source, seconds) = (sources.describe_used(), download.elapsed().as_millis() as f64 / 1000.0);
    let readable = download.state().readable();
    let state = match result {
        Ok((file, proof)) => {
            let size = verifier.position();
            for grant in download.grants() {
                context.access.confirm(&grant, size).await;
            }
            download.state.send_replace(State::Verified);
            info!(image = %name, %digest, size, %source, seconds, "fetched a blob");
            let Some(staging) = file else { return };
            match staging.commit(proof).await {
                Ok(()) => sources.note_complete(),
                Err(error) => {
                    warn!(image = %name, %digest, %error, "cannot keep a blob");
                    sources.counters().unkept.fetch_add(1, Relaxed);
                }
            }
            return;
        }
        Err(Stop::Uncached(error, part)) => {
            info!(image = %name, %digest, size = part.opened.extent.size(), %error, "passing a blob through uncached");
            sources.counters().unkept.fetch_add(1, Relaxed);
            *download.unread.lock() = Some((sources.clone(), *part));
            State::Uncached
        }
        Err(Stop::Disk(error)) => {
            warn!(image = %name, %digest, %error, "the disk failed; passing the rest of a blob through uncached");
            sources.counters().unkept.fetch_add(1, Relaxed);
            State::DiskFailed { readable, verifier: Box::new(verifier) }
        }
        Err(Stop::Source(error)) => {
            // Before the first answer, the failure is the client's to see and to log.
            if download.target().is_some() {
                warn!(image = %name, %digest, %source, seconds, %error, "a download failed");
            }
            State::Failed { readable, error }
        }
        Err(Stop::Abandoned) => State::Abandoned,
    };
    // Whoever hears of the end and tries again must not find this download, nor a peer its place in line.
    drop((sources, listing));
    download.state.send_replace(state);
}

impl Task<'_> {
    /// Tells the scheduler how much the blob is wanted. Returns once it has not been wanted for long enough.
    async fn follow_demand(&self) {
        let (mut demands, mut had_client) = (self.download.demands.subscribe(), false);
        loop {
            let precedence = demands.borrow().iter().map(|it| it.priority.precedence()).min();
            self.sources.share().set_precedence(precedence.unwrap_or(Precedence::Background));
            let demand = demands
                .borrow_and_update()
                .iter()
                .copied()
                .reduce(|a, b| Demand { priority: a.priority.min(b.priority), until: a.until.max(b.until) });
            if let Some(demand) = demand {
                had_client |= demand.priority < Priority::ReadAhead;
                self.job.set_demand(Some(demand));
                let _ = demands.changed().await;
                continue;
            }
            let Some(target) = self.download.target() else { return };
            *self.budget.lock() = None;
            let is_worth_finishing = had_client
                && !self.download.is_through_window()
                && target.size - self.download.written() <= WORTH_FINISHING;
            self.job.set_demand(
                is_worth_finishing.then_some(Demand { priority: Priority::ReadAhead, until: u64::MAX }),
            );
            tokio::select! {
                biased;
                _ = demands.changed() => {}
                () = sleep(KEPT_FOR) => return,
                () = self.download.replaced.notified() => return,
                () = self.context.permit_wanted.notified(), if !is_worth_finishing => return,
            }
        }
    }

    async fn fetch(&self, verifier: &mut Verifier) -> Result<(Option<Staging>, Verified), Stop> {
        let (connection, part) = loop {
            if let Some(opened) = self.open(self.job.next_connection().await).await? {
                break opened;
            }
        };
        let stated = part.opened.extent.size();
        let Some(size) = stated.or(self.claimed_size.filter(|size| *size > 0)) else {
            return Err(Stop::Uncached(
                io::Error::other("the registry does not tell its size"),
                Box::new(part),
            ));
        };
        self.announce(&connection, &part, size);
        let sink = match self.stage(size, stated.is_some()).await {
            Ok(file) => Sink::new(file, &self.download.window),
            Err(error) => return Err(Stop::Uncached(error, Box::new(part))),
        };
        let file = sink.file.as_ref().map(|staging| staging.blob().clone());
        if file.is_none() {
            sink.open_window(0, Memory::take(size, &self.context.windows));
        }
        self.download.adopt(&part.opened.grant);
        let target = Target { size, file, source: part.kind, is_size_claimed: stated.is_none() };
        let last = self.download.target.get_or_init(|| target).size.saturating_sub(1);
        self.download.state.send_replace(State::Running { readable: 0 });

        let writer = Writer::new(&sink, size, &self.context.buffers, &self.download.written);
        let progress = watch::Sender::new(0);
        let hashed = writer.hash(verifier, |hashed| {
            progress.send_replace(hashed);
            if hashed > last {
                self.sources.note_connections(self.job.connections());
            }
            self.download.state.send_modify(|state| {
                if let State::Running { readable } | State::Paused { readable, .. } = state {
                    *readable = hashed.min(last);
                }
            });
        });
        tokio::select! {
            hashed = hashed => hashed.map_err(Stop::Disk)?,
            stop = self.run_connections(&writer, connection, part) => return Err(stop),
            Err(error) = write_back((self.download, &sink), &self.job, &self.context.windows, progress.subscribe()) => {
                return Err(Stop::Disk(error));
            }
            never = self.job.keep_within(sink.allowance.subscribe()) => match never {},
        }
        let proof = verifier.clone().finish().map_err(|mismatch| {
            let error = Error::broken(mismatch);
            self.sources.note_mismatch(&error);
            Stop::Source(error)
        })?;
        Ok((sink.into_file(), proof))
    }

    /// `None` if the blob is to pass through a window.
    async fn stage(&self, size: u64, is_size_stated: bool) -> io::Result<Option<Staging>> {
        let Download { query, purpose, .. } = self.download;
        if let Some(room) = purpose.room() {
            match self.context.store.stage(&query.key(), size, room).await {
                Ok(staging) => return Ok(Some(staging)),
                // A size that is only claimed may be the very reason why there is no room.
                Err(error) if matches!(purpose, Purpose::Store(_)) || !is_size_stated => return Err(error),
                Err(error) => {
                    info!(image = %query.name, digest = %query.digest(), size, %error, "passing a blob through uncached");
                    self.sources.counters().unkept.fetch_add(1, Relaxed);
                }
            }
        }
        Ok(None)
    }

    /// Returns only if the download must stop. When all has arrived, the scheduler just orders no more.
    async fn run_connections(&self, writer: &Writer<'_>, first: Connection, part: Part) -> Stop {
        let mut running = FuturesUnordered::new();
        running.push(self.run_connection(writer, first, Some(part)));
        loop {
            tokio::select! {
                Some(ended) = running.next() => if let Err(stop) = ended { return stop },
                next = self.job.next_connection() => running.push(self.run_connection(writer, next, None)),
            }
        }
    }

    async fn run_connection(
        &self,
        writer: &Writer<'_>,
        connection: Connection,
        part: Option<Part>,
    ) -> Result<(), Stop> {
        let size = self.download.target().map_or(0, |target| target.size);
        let (connection, part) = match part {
            Some(part) => (connection, part),
            None => match Box::pin(self.open(connection)).await? {
                Some((connection, part)) if self.announce(&connection, &part, size) => (connection, part),
                _ => return Ok(()),
            },
        };
        let mut incoming = Incoming::new(connection, part, size);
        writer.write(&mut incoming, || *self.budget.lock() = None).await.map_err(Stop::Disk)?;
        let Some((connection, part, error)) = incoming.into_failure() else { return Ok(()) };

        debug!(digest = %self.download.query.digest(), %error, "resuming");
        self.sources.counters().resumes.fetch_add(1, Relaxed);
        let is_another_next = self.sources.note_failure(&part, &error);
        drop(part);
        if connection.failed(&error) {
            // The failure that ends some progress is not itself a retry, but it starts the next budget.
            let is_after_progress = self.budget.lock().is_none();
            let budget = self.budget();
            let pause = if is_another_next || is_after_progress {
                Some(Duration::ZERO)
            } else {
                budget.retry(&error)
            };
            self.job.retry_after(pause.ok_or(Stop::Source(error))?);
        }
        Ok(())
    }

    /// Tells the scheduler of an answer, and returns whether to read it.
    fn announce(&self, connection: &Connection, part: &Part, size: u64) -> bool {
        connection.answered(&part.host, incoming::span_of(part, size), size)
    }

    fn new_budget(&self) -> Budget {
        match self.download.target() {
            Some(_) => Budget::for_resume(&self.tuning),
            None => self.context.fetcher.blob_budget(&self.download.query.name, &self.tuning),
        }
    }

    fn budget(&self) -> Budget {
        self.budget.lock().get_or_insert_with(|| self.new_budget()).clone()
    }

    /// Sends a connection's request. `None` if it came to nothing and the download goes on.
    async fn open(&self, connection: Connection) -> Result<Option<(Connection, Part)>, Stop> {
        // An extra connection may be refused and then wait long for room, which must not use up a client's time.
        let budget = if connection.is_extra { self.new_budget() } else { self.budget() };
        let grant = self.download.grants().pop();
        let query = grant.as_ref().map_or(&self.download.query, |grant| grant.query());
        let attempt = if connection.is_extra { Attempt::Optional } else { budget.first_attempt() };
        let range = [ByteRange::of(connection.span.clone())];
        let ranges = if connection.span == (0..u64::MAX) { &[] } else { &range[..] };
        let (accept, options) = (Accept::anything(), SendOptions { attempt, deadline: budget.deadline() });
        let open = budget.within(
            &query.name.registry,
            self.sources.open(query, grant.as_ref(), (ranges, &accept), options),
        );
        let error = match connection.unless_closed(open).await {
            Some(Ok(part)) => return Ok(Some((connection, part))),
            Some(Err(error)) => error,
            None => return Ok(None),
        };
        let was_extra = connection.is_extra;
        if connection.failed(&error) {
            self.recover(query, error, was_extra).await?;
        }
        Ok(None)
    }

    /// Lets the download go on after a request of its own has failed, if anything may change the answer.
    async fn recover(&self, query: &Query, error: Error, was_extra: bool) -> Result<(), Stop> {
        let is_awaited = self.download.demands.borrow().iter().any(|it| it.priority != Priority::ReadAhead);
        let has_client = self.download.demands.borrow().iter().any(|it| it.priority.has_client());
        let pause = match &error {
            // A client has come meanwhile, and is owed a request of its own.
            _ if was_extra && has_client => Duration::ZERO,
            _ if !is_awaited => return Err(Stop::Abandoned),
            Error::Refused(_) if self.download.target().is_some() => {
                self.wait_for_credential(query, &error).await?;
                Duration::ZERO
            }
            _ => self.budget().retry(&error).ok_or(Stop::Source(error))?,
        };
        self.job.retry_after(pause);
        Ok(())
    }

    /// Drops the credential that was `refused`. If it was the last, waits for a reader to bring another.
    async fn wait_for_credential(&self, refused: &Query, refusal: &Error) -> Result<(), Stop> {
        {
            let mut grants = self.download.grants.lock();
            grants.retain(|grant| grant.query() != refused);
            if grants.is_empty() {
                self.download.state.send_modify(|state| {
                    *state = State::Paused { readable: state.readable(), refusal: refusal.clone() };
                });
            }
        }
        let resumed =
            timeout(KEPT_FOR, self.download.wait_for(|state| !matches!(state, State::Paused { .. }))).await;
        *self.budget.lock() = None;
        resumed.map(drop).map_err(|_| Stop::Source(refusal.clone()))
    }
}
