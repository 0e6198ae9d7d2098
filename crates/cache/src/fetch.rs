//! Fetching: what to ask of which source, and when.
//!
//! The [`scheduler`] decides, and the [`Fetcher`] carries its orders to the downloads and their events back.

mod failover;
mod range_set;
mod scheduler;
mod share;
mod slow_source;
mod stream;
mod unpacked;

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    ops::Range,
    sync::{Arc, Weak},
    time::Duration,
};

pub use failover::{Failover, Part};
use http::StatusCode;
use nearpull_oci::{Digest, Name, Registry};
use nearpull_peers::Peers;
use nearpull_upstream::{Attempt, Error, ExpiringMap, Tuning, Waiting};
use parking_lot::Mutex;
pub use range_set::RangeSet;
pub use scheduler::{Allowance, Demand, Priority, Received, Then};
use scheduler::{ConnectionId, Failure, JobId, Order, Scheduler};
pub use slow_source::FAST_ENOUGH;
pub use stream::PassThrough;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;
use tracing::trace;
pub use unpacked::Unpacked;

use crate::{
    Stats,
    access::{Access, Authorities, SendOptions},
    bandwidth::Bandwidth,
    budget::Budget,
    query::{Object, Query},
    sources::{self, Choice, Host, PeerSource, SharedBucket},
    transfers::Connections,
};

/// How often the scheduler looks at the clock while there are downloads.
const TICK: Duration = Duration::from_millis(25);
const REMEMBERED: usize = 1024;
/// How long a server is given to notice that extra connections have been closed.
const AFTER_GIVING_BACK: Duration = Duration::from_millis(200);

/// What all transfers have in common.
struct Common {
    bandwidth: Option<Arc<Bandwidth>>,
    /// What last arrived with the wrong digest. It is next fetched from the registry alone, as one stream.
    suspects: ExpiringMap<(Registry, Object), ()>,
    verdicts: Arc<slow_source::Verdicts>,
}

impl Common {
    fn new(bandwidth: Option<Arc<Bandwidth>>) -> Arc<Self> {
        Arc::new(Self {
            bandwidth,
            suspects: ExpiringMap::new(REMEMBERED),
            verdicts: Arc::new(ExpiringMap::new(REMEMBERED)),
        })
    }
}

pub struct Fetcher {
    access: Arc<Access>,
    authorities: Arc<Authorities>,
    peers: Option<Arc<Peers>>,
    bucket: Option<Arc<SharedBucket>>,
    stats: Arc<Stats>,
    common: Arc<Common>,
    dispatch: Arc<Mutex<Dispatch>>,
    hasher: RandomState,
}

#[derive(Default)]
struct Dispatch {
    scheduler: Scheduler,
    /// For each job, the connections that it has yet to open.
    queues: HashMap<JobId, (VecDeque<Opening>, Arc<Notify>)>,
    controls: HashMap<ConnectionId, Controls>,
    is_ticking: bool,
    bandwidth: Option<Arc<Bandwidth>>,
}

/// How the scheduler's orders reach a connection.
#[derive(Clone, Default)]
struct Controls {
    close: CancellationToken,
    resume: Arc<Notify>,
}

struct Opening {
    id: ConnectionId,
    span: Range<u64>,
    is_extra: bool,
}

impl Dispatch {
    fn plan(&mut self) {
        self.scheduler.is_capped = self.bandwidth.as_ref().is_some_and(|it| it.is_reached());
        for order in self.scheduler.plan(Instant::now()) {
            trace!(?order, "scheduled");
            match order {
                Order::Close(id) => self.controls.remove(&id).iter().for_each(|it| it.close.cancel()),
                Order::Resume(id) => self.controls.get(&id).iter().for_each(|it| it.resume.notify_one()),
                Order::Open { id, span, is_extra } => {
                    if let Some((queue, wake)) = self.queues.get_mut(&id.job) {
                        queue.push_back(Opening { id, span, is_extra });
                        self.controls.insert(id, Controls::default());
                        wake.notify_one();
                    }
                }
            }
        }
    }
}

async fn tick(dispatch: Weak<Mutex<Dispatch>>) {
    loop {
        sleep(TICK).await;
        let Some(dispatch) = dispatch.upgrade() else { return };
        let mut dispatch = dispatch.lock();
        dispatch.plan();
        if dispatch.scheduler.is_idle() {
            dispatch.is_ticking = false;
            return;
        }
    }
}

impl Fetcher {
    pub fn new(
        access: Arc<Access>,
        authorities: Arc<Authorities>,
        peers: Option<Arc<Peers>>,
        bucket: Option<Arc<SharedBucket>>,
        stats: Arc<Stats>,
        bandwidth: Option<Arc<Bandwidth>>,
    ) -> Self {
        let common = Common::new(bandwidth.clone());
        let dispatch = Arc::new(Mutex::new(Dispatch { bandwidth, ..Dispatch::default() }));
        Self { access, authorities, peers, bucket, stats, common, dispatch, hasher: RandomState::new() }
    }

    /// The sources for one object. Peers are among them only if it `will_be_stored`.
    pub async fn sources(&self, query: &Query, will_be_stored: bool) -> Result<Failover, Error> {
        let choice = match will_be_stored {
            _ if self.common.suspects.contains(&(query.name.registry.clone(), query.object.clone())) => {
                Choice::RegistryOnly
            }
            true => Choice::All,
            false => Choice::NoPeers,
        };
        let list = sources::list(&self.authorities, self.peers.as_ref(), self.bucket.as_ref(), query, choice)
            .await?;
        Ok(Failover::new(query, list, choice, self.access.clone(), self.stats.clone(), self.common.clone()))
    }

    /// The peers as a source of a layer's archive, and behind them the blob's other sources, against which they are judged.
    pub async fn sources_of_unpacked(&self, query: &Query, diff_id: &Digest) -> Result<Failover, Error> {
        let choice = Choice::Unpacked;
        let mut list = sources::list(&self.authorities, None, self.bucket.as_ref(), query, choice).await?;
        let (peers, upstream) = (self.peers.clone(), self.authorities.upstream(&query.name).await?);
        let peers = peers.ok_or_else(|| Error::broken("this node has no peers"))?;
        list.insert(0, Box::new(PeerSource::new(peers, upstream.registry.tuning(), Some(diff_id.clone()))));
        Ok(Failover::new(query, list, choice, self.access.clone(), self.stats.clone(), self.common.clone()))
    }

    pub fn blob_budget(&self, name: &Name, tuning: &Tuning) -> Budget {
        Budget::for_blob(tuning, self.authorities.has_answered(name))
    }

    /// Puts a blob before the scheduler. It gets connections once it has a demand.
    pub fn schedule(&self, name: &Name, host: Host, claimed_size: Option<u64>) -> Job {
        let (mut dispatch, wake) = (self.dispatch.lock(), Arc::new(Notify::new()));
        let id = dispatch.scheduler.add(host, self.hasher.hash_one(name), claimed_size);
        dispatch.queues.insert(id, (VecDeque::new(), wake.clone()));
        if !std::mem::replace(&mut dispatch.is_ticking, true) {
            tokio::spawn(tick(Arc::downgrade(&self.dispatch)));
        }
        Job { id, wake, dispatch: self.dispatch.clone() }
    }

    /// Runs `attempt` until it succeeds or `budget` is spent. This is the one retry loop for all that is not a download.
    pub async fn retrying<T, F>(
        &self,
        name: &Name,
        budget: &Budget,
        attempt: impl Fn(SendOptions) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut options = budget.first_options();
        let mut may_give_back = true;
        loop {
            let asked = Instant::now();
            let error = match attempt(options).await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let pause = if std::mem::take(&mut may_give_back) && self.give_back(name, &error).await {
                options.attempt = Attempt::Retry;
                AFTER_GIVING_BACK
            } else {
                budget.retry(&error).ok_or(error)?
            };
            self.stats.transfers().note_retry(name, asked..Instant::now() + pause);
            sleep(pause).await;
        }
    }

    /// Whether the registry may have refused a request because of extra connections, which are then closed.
    async fn give_back(&self, name: &Name, error: &Error) -> bool {
        if failure_of(error) == Failure::Other {
            return false;
        }
        let Ok(upstream) = self.authorities.upstream(name).await else { return false };
        let mut dispatch = self.dispatch.lock();
        let had_extras =
            dispatch.scheduler.give_back(&upstream.registry.origin().to_string(), Instant::now());
        dispatch.plan();
        had_extras
    }
}

fn failure_of(error: &Error) -> Failure {
    match error.status() {
        Some(StatusCode::FORBIDDEN) => Failure::MaybeTooMany,
        _ if !error.is_retryable() || matches!(error, Error::Timeout(_)) => Failure::Other,
        Some(StatusCode::TOO_MANY_REQUESTS) => Failure::TooMany(error.retry_after()),
        _ => Failure::MaybeTooMany,
    }
}

/// One download's side of the scheduler.
pub struct Job {
    id: JobId,
    wake: Arc<Notify>,
    dispatch: Arc<Mutex<Dispatch>>,
}

impl Job {
    pub fn set_demand(&self, demand: Option<Demand>) {
        let mut dispatch = self.dispatch.lock();
        dispatch.scheduler.set_demand(self.id, demand);
        dispatch.plan();
    }

    pub async fn keep_within(&self, mut allowance: watch::Receiver<Allowance>) -> Infallible {
        let mut planned = 0;
        loop {
            {
                let (allowance, mut dispatch) = (*allowance.borrow_and_update(), self.dispatch.lock());
                dispatch.scheduler.set_allowance(self.id, allowance);
                if allowance.end.abs_diff(planned) >= allowance.capacity / 32 {
                    planned = allowance.end;
                    dispatch.plan();
                }
            }
            if allowance.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Lets the job go on after a failure of its own.
    pub fn retry_after(&self, pause: Duration) {
        let mut dispatch = self.dispatch.lock();
        dispatch.scheduler.retry_at(self.id, Instant::now() + pause);
        dispatch.plan();
    }

    pub fn connections(&self) -> Option<Connections> {
        self.dispatch.lock().scheduler.connections_of(self.id, Instant::now())
    }

    /// What a single connection to its source brings in a second, once that is known.
    pub fn connection_rate(&self) -> Option<f64> {
        self.dispatch.lock().scheduler.connection_rate(self.id)
    }

    /// Waits for the scheduler to order a connection.
    pub async fn next_connection(&self) -> Connection {
        loop {
            {
                let Dispatch { queues, controls, .. } = &mut *self.dispatch.lock();
                while let Some(Opening { id, span, is_extra }) =
                    queues.get_mut(&self.id).and_then(|(queue, _)| queue.pop_front())
                {
                    if let Some(controls) = controls.get(&id).cloned() {
                        return Connection { id, span, is_extra, controls, dispatch: self.dispatch.clone() };
                    }
                }
            }
            self.wake.notified().await;
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let mut dispatch = self.dispatch.lock();
        dispatch.scheduler.remove(self.id, Instant::now());
        dispatch.queues.remove(&self.id);
        dispatch.plan();
    }
}

/// One request for a part of a blob. Dropping it tells the scheduler that it has ended.
pub struct Connection {
    id: ConnectionId,
    /// It ends at `u64::MAX` if it runs to the blob's end.
    pub span: Range<u64>,
    /// No client would have had it without nearpull.
    pub is_extra: bool,
    controls: Controls,
    dispatch: Arc<Mutex<Dispatch>>,
}

impl Connection {
    /// Runs `work`, unless the scheduler takes the connection back first.
    pub async fn unless_closed<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.controls.close.run_until_cancelled(work).await
    }

    /// Waits for the end of a [`Then::Pause`].
    pub async fn resumed(&self) {
        self.controls.resume.notified().await;
    }

    /// Returns whether to read the answer.
    pub fn answered(&self, host: &Host, span: Range<u64>, size: u64) -> bool {
        let mut dispatch = self.dispatch.lock();
        let is_wanted = dispatch.scheduler.answered(self.id, host, span, size, Instant::now());
        dispatch.plan();
        is_wanted
    }

    pub fn received(&self, length: usize, waiting: Option<Waiting>) -> Received {
        let mut dispatch = self.dispatch.lock();
        if let Some(waiting) = waiting {
            dispatch.scheduler.note_backlog(self.id, waiting, Instant::now());
        }
        let received = dispatch.scheduler.received(self.id, length as u64, Instant::now());
        if received.needs_plan {
            dispatch.plan();
        }
        received
    }

    /// Returns whether the failure is the download's own, which must then end or call [`Job::retry_after`].
    pub fn failed(self, error: &Error) -> bool {
        self.dispatch.lock().scheduler.failed(self.id, failure_of(error), Instant::now())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut dispatch = self.dispatch.lock();
        dispatch.controls.remove(&self.id);
        dispatch.scheduler.closed(self.id, Instant::now());
        dispatch.plan();
    }
}
