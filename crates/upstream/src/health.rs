//! All that is remembered of a server's failures to answer.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use nearpull_oci::Repository;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::{
    connect::Connector,
    error::{Error, Side},
    expiring::ExpiringMap,
    url::Url,
};

const MOST_ORIGINS: usize = 16;
const MOST_REPOSITORIES: usize = 1024;
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(2))
    .without_max_times();
/// Probing ends when nobody has asked for this long.
const FORGET_AFTER: Duration = Duration::from_secs(120);

/// An origin, and whether the node's client certificate is presented to it.
pub(crate) type Route = (String, bool);

pub struct HostHealth {
    /// Why the latest request got no answer, if it got none.
    problem: Mutex<Option<Error>>,
    /// How long a request has just waited in vain. A caching registry may be slow for one repository alone.
    silences: ExpiringMap<Repository, Duration>,
    /// Those of the server, its token service and its CDN that cannot be connected to, and when each was last wanted.
    /// Requests for them fail at once, so that the runtime, which may have another way there, does not wait out a
    /// connection attempt for each layer.
    unreachable: Mutex<HashMap<Route, (Error, Instant)>>,
}

impl Default for HostHealth {
    fn default() -> Self {
        let silences = ExpiringMap::new(MOST_REPOSITORIES);
        Self { problem: Mutex::default(), silences, unreachable: Mutex::default() }
    }
}

impl HostHealth {
    pub fn problem(&self) -> Option<Error> {
        self.problem.lock().clone()
    }

    pub fn silence(&self, repository: &Repository) -> Option<Duration> {
        self.silences.get(repository)
    }

    /// It counts for `lifetime`, or until the server answers. A silence that is no longer does not prolong that.
    pub fn note_silence(&self, repository: &Repository, length: Duration, lifetime: Duration) {
        if self.silence(repository) < Some(length) {
            self.silences.insert(repository.clone(), length, lifetime);
        }
    }

    pub(crate) fn note_result(&self, repository: &Repository, error: Option<&Error>) {
        let problem = error.filter(|error| error.side() != Side::Caller).cloned();
        if problem.is_none() {
            self.silences.remove(repository);
        }
        *self.problem.lock() = problem;
    }

    pub(crate) fn check_reachable(&self, route: &Route) -> Result<(), Error> {
        let mut unreachable = self.unreachable.lock();
        let Some((error, wanted)) = unreachable.get_mut(route) else { return Ok(()) };
        *wanted = Instant::now();
        Err(error.clone())
    }

    pub(crate) fn note_unreachable(
        self: &Arc<Self>,
        route: Route,
        connector: &Arc<Connector>,
        url: &Url,
        error: &Error,
    ) {
        let mut unreachable = self.unreachable.lock();
        if unreachable.len() < MOST_ORIGINS
            && unreachable.insert(route.clone(), (error.clone(), Instant::now())).is_none()
        {
            warn!(%error, "refusing misses at once until a connection succeeds");
            tokio::spawn(probe(Arc::downgrade(self), route, connector.clone(), url.clone()));
        }
    }
}

async fn probe(health: Weak<HostHealth>, route: Route, connector: Arc<Connector>, url: Url) {
    for pause in PAUSES.build() {
        sleep(pause).await;
        let is_back = connector.clone().connect(url.clone()).await.is_ok();
        let Some(health) = health.upgrade() else { return };
        let mut unreachable = health.unreachable.lock();
        if is_back {
            info!(%url, "reachable again");
        }
        if is_back || unreachable.get(&route).is_none_or(|(_, wanted)| wanted.elapsed() > FORGET_AFTER) {
            unreachable.remove(&route);
            return;
        }
    }
}
