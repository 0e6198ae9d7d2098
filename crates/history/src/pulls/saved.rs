//! The records and totals of pulls that have ended: what is on disk, and what has yet to get there.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use nearpull_admin::{PullQuery, PullRecord, PullTimeline, PullTotals};
use nearpull_cache::Cache;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};
use tracing::warn;

use super::{files, unix_time};

/// While the disk takes nothing, this many of the latest records are kept in memory.
const MOST_UNSAVED: usize = 256;
const DISK_TIMEOUT: Duration = Duration::from_secs(3);

pub struct SavedPulls {
    cache: Arc<Cache>,
    state: Mutex<State>,
    /// One permit each, held by the thread that is at the disk, so that a stalled disk costs two threads.
    writer: Arc<Semaphore>,
    reader: Arc<Semaphore>,
}

#[derive(Default)]
struct State {
    /// As last read from the disk.
    saved: PullTimeline,
    saving: Arc<News>,
    unsaved: News,
    has_warned: bool,
}

#[derive(Default)]
struct News {
    /// Oldest first.
    records: Vec<PullRecord>,
    totals: PullTimeline,
}

impl News {
    fn trim(&mut self) {
        self.records.drain(..self.records.len().saturating_sub(MOST_UNSAVED));
    }
}

fn now() -> u64 {
    unix_time() as u64
}

impl SavedPulls {
    pub fn new(cache: Arc<Cache>) -> Self {
        let [writer, reader] = [1, 1].map(|permits| Arc::new(Semaphore::new(permits)));
        Self { cache, state: Mutex::default(), writer, reader }
    }

    /// A record replaces an earlier one with the same id.
    pub fn add(&self, record: PullRecord) {
        let unsaved = &mut self.state.lock().unsaved;
        unsaved.records.retain(|earlier| earlier.id != record.id);
        unsaved.records.push(record);
        unsaved.trim();
    }

    pub fn count(&self, add: impl FnOnce(&mut PullTotals)) {
        add(self.state.lock().unsaved.totals.at(now()));
    }

    pub fn timeline(&self) -> PullTimeline {
        let state = self.state.lock();
        let mut timeline = state.saved.clone();
        timeline.add(&state.saving.totals, now());
        timeline.add(&state.unsaved.totals, now());
        timeline
    }

    /// Writes what is new, and reads what another process has added. It waits for as long as the disk takes.
    pub async fn save(self: &Arc<Self>) {
        let (history, permit) = (self.clone(), self.writer.clone().acquire_owned().await);
        let _ = spawn_blocking(move || (history.save_now(), permit)).await;
    }

    fn save_now(&self) -> io::Result<()> {
        let news = {
            let mut state = self.state.lock();
            state.saving = Arc::new(std::mem::take(&mut state.unsaved));
            state.saving.clone()
        };
        let has_news = !news.records.is_empty() || !news.totals.is_empty();
        let saved = self.cache.store().history_dir().and_then(|dir| match has_news {
            true => files::save(&dir, &news.records, &news.totals, now()),
            false => files::read_totals(&dir),
        });
        let mut state = self.state.lock();
        state.saving = Arc::default();
        if let Err(error) = &saved {
            state.unsaved.records.splice(..0, news.records.iter().cloned());
            state.unsaved.trim();
            state.unsaved.totals.add(&news.totals, now());
            if has_news && !std::mem::replace(&mut state.has_warned, true) {
                warn!(%error, "cannot save the history of pulls; pulls are not affected");
            }
        }
        state.saved = saved?;
        Ok(())
    }

    /// The latest records that match, oldest first. If the disk does not answer, only those in memory.
    pub async fn read(&self, query: PullQuery, open: Vec<PullRecord>) -> Vec<PullRecord> {
        // Memory comes first, so that a record which is saved in between is found on the disk.
        let in_memory = {
            let state = self.state.lock();
            [&state.saving.records[..], &state.unsaved.records[..]].concat()
        };
        let (cache, on_disk) = (self.cache.clone(), query.clone());
        let read = async {
            let permit = self.reader.clone().acquire_owned().await;
            let read = move || {
                let _permit = permit;
                let records = cache.store().history_dir().map(|dir| files::read_records(&dir));
                latest(records.into_iter().flatten(), &on_disk)
            };
            spawn_blocking(read).await.ok()
        };
        let saved = timeout(DISK_TIMEOUT, read).await.ok().flatten().unwrap_or_default();
        latest(saved.into_iter().chain(in_memory).chain(open), &query)
    }
}

fn latest(records: impl Iterator<Item = PullRecord>, query: &PullQuery) -> Vec<PullRecord> {
    let mut latest = BTreeMap::new();
    for record in records.filter(|record| query.matches(record)) {
        latest.insert(((record.started * 1000.0).round() as u64, record.id.clone()), record);
        if query.limit.is_some_and(|limit| latest.len() > limit) {
            latest.pop_first();
        }
    }
    latest.into_values().collect()
}
