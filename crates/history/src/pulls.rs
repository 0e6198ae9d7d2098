//! The pull history: requests are grouped into pulls, and each pull that ends becomes a record, a line in
//! the log and a part of the totals.
//!
//! - A request only notes its start and its end in a table in memory. All else happens on a timer.
//! - Nothing here can fail or delay a pull. What does not fit a bound goes unrecorded.

mod bypassed;
mod entry;
mod files;
mod metrics;
mod open_pull;
mod saved;
mod step;
mod summary;
mod table;
mod wait;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

pub use entry::Entry;
use futures_util::future::BoxFuture;
use metrics::PullMetrics;
use nearpull_admin::{
    BySource, Phase, PrefetchRecord, PullNotes, PullQuery, PullRecord, PullResult, PullTimeline, RuntimePull,
};
use nearpull_cache::{Cache, Outcome, SourceKind};
use nearpull_oci::Name;
use parking_lot::Mutex;
use saved::SavedPulls;
pub use step::RequestKind;
pub use table::Client;
use table::{Ending, Table};
use tokio::time::{sleep, timeout};
use tracing::info;

use crate::log_limiter::LogLimiter;

const CLOSE_EVERY: Duration = Duration::from_millis(500);
const SAVE_EVERY: Duration = Duration::from_secs(2);
/// How long the agent's question waits for a pull to begin.
const LONG_POLL: Duration = Duration::from_secs(3);
/// A pull that only checked a tag gets a record if it took this many seconds. Quicker ones are only counted, since
/// every start of a pod with `imagePullPolicy: Always` makes one.
const SLOW_CHECK: f64 = 1.0;
/// It gets one too if it began this long after its pod was bound, since it may have been queued.
const LATE_CHECK: f64 = 5.0;

pub struct PullHistory {
    cache: Arc<Cache>,
    table: Arc<Table>,
    saved: Arc<SavedPulls>,
    /// The bytes served and downloaded that the totals have already.
    counted: Mutex<(u64, BySource)>,
    log: LogLimiter,
    pub(crate) metrics: PullMetrics,
}

impl PullHistory {
    pub fn new(cache: Arc<Cache>, instance: &str) -> Self {
        Self {
            table: Arc::new(Table::new(cache.stats().transfers().clone(), instance)),
            saved: Arc::new(SavedPulls::new(cache.clone())),
            counted: Mutex::default(),
            log: LogLimiter::new(200, Duration::from_secs(5)),
            metrics: PullMetrics::default(),
            cache,
        }
    }

    pub fn enter(&self, client: Client, name: &Name, ask: RequestKind<'_>) -> Entry {
        Entry::new(&self.table, client, name, ask)
    }

    /// Lets the pull of an image say that it was fetched for a rollout.
    pub fn note_prefetch(&self, record: &PrefetchRecord) {
        if let Some((manifest, workload)) =
            record.manifest.clone().zip(record.rollout.clone()).filter(|_| record.bytes > 0)
        {
            self.table.note_rollout(manifest, workload);
        }
    }

    /// Closes the pulls that are over and saves them, for ever.
    pub fn run(&self) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let close = async {
                loop {
                    sleep(CLOSE_EVERY).await;
                    self.close(Ending::IfOver);
                }
            };
            let save = async {
                loop {
                    self.saved.save().await;
                    sleep(SAVE_EVERY).await;
                }
            };
            tokio::join!(close, save);
        })
    }

    /// Ends every pull and saves all, as the process ends.
    pub async fn finish(&self) {
        self.close(Ending::All);
        self.saved.save().await;
    }

    /// Oldest first, with the pulls that are under way.
    pub fn read(&self, query: PullQuery) -> BoxFuture<'_, Vec<PullRecord>> {
        Box::pin(async move {
            let open = self.table.records().into_iter().filter(is_worth_a_record).collect();
            let Some(pod) = &query.pod else { return self.saved.read(query, open).await };
            let all = self.saved.read(PullQuery::default(), open).await;
            let own = all.iter().rev().filter(|it| query.matches(it)).take(query.limit.unwrap_or(usize::MAX));
            let mut own =
                Vec::from_iter(own.map(|it| PullRecord { wait: wait::before(it, pod, &all), ..it.clone() }));
            own.reverse();
            own
        })
    }

    /// Waits for no disk.
    pub fn timeline(&self) -> PullTimeline {
        self.count_bytes();
        self.saved.timeline()
    }

    /// Takes what the agent knows, and returns the runtime's pulls once there are any, or after a while.
    pub async fn exchange(&self, notes: PullNotes) -> Vec<RuntimePull> {
        self.table.annotate(notes);
        timeout(LONG_POLL, self.table.runtime_pulls()).await.unwrap_or_default()
    }

    fn close(&self, ending: Ending) {
        self.count_bytes();
        self.table.take_progress().into_iter().for_each(|record| self.saved.add(record));
        self.table.take_ended(ending).into_iter().for_each(|record| self.add(record));
    }

    fn add(&self, record: PullRecord) {
        self.metrics.note(&record);
        self.saved.count(|totals| match record.result {
            PullResult::Complete => totals.times.observe(record.seconds),
            PullResult::Checked => totals.checked += 1,
            PullResult::Failed => totals.failed += 1,
            PullResult::Bypassed => totals.bypassed += 1,
            PullResult::Unconfirmed => totals.unconfirmed += 1,
            PullResult::Interrupted | PullResult::Running => totals.interrupted += 1,
        });
        if is_worth_a_record(&record) {
            self.log.admit().into_iter().for_each(|left_out| log(&record, left_out));
            self.saved.add(record);
        }
    }

    /// The totals take their bytes from the counters, not from records, so that they include what belongs to no pull.
    fn count_bytes(&self) {
        let mut counted = self.counted.lock();
        let (mut served, mut downloaded) = (0, BySource::default());
        for (_, counters) in self.cache.stats().all() {
            served += Outcome::ALL.into_iter().map(|outcome| counters.served(outcome).1).sum::<u64>();
            for source in SourceKind::ALL {
                *bytes_of(&mut downloaded, Some(source)) += counters.fetched(source);
            }
        }
        let before = std::mem::replace(&mut *counted, (served, downloaded));
        if before != *counted {
            self.saved.count(|totals| {
                totals.served += served.saturating_sub(before.0);
                totals.downloaded.add(&downloaded.since(&before.1));
            });
        }
    }
}

fn is_worth_a_record(record: &PullRecord) -> bool {
    record.result != PullResult::Checked
        || record.seconds >= SLOW_CHECK
        || record.bound.values().any(|bound| record.started - bound >= LATE_CHECK)
}

/// No source stands for the cache.
fn bytes_of(bytes: &mut BySource, source: Option<SourceKind>) -> &mut u64 {
    match source {
        None => &mut bytes.cache,
        Some(SourceKind::Peer) => &mut bytes.peer,
        Some(SourceKind::Bucket) => &mut bytes.bucket,
        Some(SourceKind::Mirror) => &mut bytes.mirror,
        Some(SourceKind::Registry) => &mut bytes.registry,
    }
}

/// The present, in seconds since the Unix epoch.
fn unix_time() -> f64 {
    seconds(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// To the millisecond.
fn seconds(duration: Duration) -> f64 {
    duration.as_millis() as f64 / 1000.0
}

/// Figures that are zero are left out.
fn log(record: &PullRecord, left_out: Option<u64>) {
    let some = |number: u64| (number > 0).then_some(number);
    let time: BTreeMap<_, _> = record.time.iter().filter(|(_, seconds)| **seconds > 0.0).collect();
    let pods: Vec<_> = record.pods.iter().map(ToString::to_string).collect();
    info!(
        image = %record.reference(),
        digest = record.digest.as_ref().map(tracing::field::display),
        pods = (!pods.is_empty()).then(|| tracing::field::display(pods.join(","))),
        result = %record.result.as_str(),
        seconds = record.seconds,
        from_cache = some(record.bytes.cache),
        from_peer = some(record.bytes.peer),
        from_bucket = some(record.bytes.bucket),
        from_mirror = some(record.bytes.mirror),
        from_registry = some(record.bytes.registry),
        layers = some(record.layers),
        layers_present = some(record.layers_present),
        registry_seconds = time.get(&Phase::Registry),
        waiting_seconds = time.get(&Phase::Waiting),
        download_seconds = time.get(&Phase::Download),
        unpacking_seconds = time.get(&Phase::Unpacking),
        retries_seconds = time.get(&Phase::Retries),
        retries = some(record.retries),
        cause = record.cause.as_deref(),
        left_out,
        "image pull"
    );
}

#[cfg(test)]
mod tests;
