//! The course of recent transfers, for the account of a pull: when each waited, where its bytes came from, and what
//! had to be tried again. Nothing here steers a transfer.

use std::{collections::VecDeque, ops::Range, sync::Arc, time::Duration};

use nearpull_oci::{Digest, Name, Registry};
use nearpull_upstream::ExpiringMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::SourceKind;

const TRANSFERS: usize = 2048;
/// A warm list may download a layer long before its first pull.
const KEPT_FOR: Duration = Duration::from_secs(30 * 86_400);
/// A transfer that begins this long after the last one of its object is not another try at the same.
const SEPARATE_AFTER: Duration = Duration::from_secs(5);
/// For each transfer. Later changes replace the last.
const CHANGES: usize = 32;
const RETRIES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    /// It waits for the scheduler to give it a connection.
    Queued,
    /// It waits for a source's answer.
    Asking,
    Receiving,
    /// It is queued or asking after a failure.
    Retrying,
}

/// The most connections that a download had at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Connections {
    pub most: usize,
    /// Why not more, in words for an operator.
    pub limited_by: &'static str,
}

#[derive(Debug, Clone)]
pub struct TransferReport {
    pub began: Instant,
    pub stages: Vec<(Range<Instant>, Activity)>,
    /// In the order of [`SourceKind::ALL`].
    pub bytes: [u64; SourceKind::ALL.len()],
    pub retries: u64,
    pub connections: Option<Connections>,
}

pub struct Transfers {
    by_object: ExpiringMap<(Registry, Digest), Arc<Transfer>>,
    /// Failed tries at tags, manifests and access checks, each with the pause after it.
    retries: Mutex<VecDeque<(Name, Range<Instant>)>>,
}

/// All that is fetched of one object at about one time, over any number of connections.
struct Transfer(Mutex<State>);

struct State {
    /// How many [`Stage`]s there are of each activity.
    stages: [u32; 4],
    is_failing: bool,
    changes: Vec<(Instant, Option<Activity>)>,
    bytes: [u64; SourceKind::ALL.len()],
    last_byte: Instant,
    failures: u64,
    connections: Option<Connections>,
    /// A pull has been charged with the bytes, so later pulls get them from the cache.
    is_charged: bool,
}

/// Counts towards one activity of a transfer until it is dropped.
pub(crate) struct Stage {
    transfer: Arc<Transfer>,
    activity: Activity,
}

impl Default for Transfers {
    fn default() -> Self {
        Self { by_object: ExpiringMap::new(TRANSFERS), retries: Mutex::default() }
    }
}

impl Transfers {
    pub(crate) fn begin(&self, registry: &Registry, digest: &Digest) -> Stage {
        let key = (registry.clone(), digest.clone());
        let transfer = self.by_object.get(&key).filter(|it| !it.0.lock().is_over()).unwrap_or_else(|| {
            Arc::new(Transfer(Mutex::new(State {
                stages: [0; 4],
                is_failing: false,
                changes: Vec::new(),
                bytes: Default::default(),
                last_byte: Instant::now(),
                failures: 0,
                connections: None,
                is_charged: false,
            })))
        });
        self.by_object.insert(key, transfer.clone(), KEPT_FOR);
        Stage::new(transfer, Activity::Queued)
    }

    /// The transfer that a request made at `asked` has to thank for the object: one that it waited for, or one that
    /// no pull has been charged with yet. With `charge`, that is now done.
    pub fn report(
        &self,
        name: &Name,
        digest: &Digest,
        asked: Instant,
        charge: bool,
    ) -> Option<TransferReport> {
        let transfer = self.by_object.get(&(name.registry.clone(), digest.clone()))?;
        let mut state = transfer.0.lock();
        if state.is_charged && state.last_byte < asked {
            return None;
        }
        state.is_charged |= charge;
        let ends = state.changes.iter().skip(1).map(|change| change.0).chain([Instant::now()]);
        let stages =
            state.changes.iter().zip(ends).filter_map(|((start, it), end)| Some((*start..end, (*it)?)));
        let mut stages: Vec<_> = stages.collect();
        // After the last byte, it only waits to be verified and stored.
        if charge {
            stages.pop_if(|(_, activity)| *activity == Activity::Queued);
        }
        // A failure that was the end of it led to no retry.
        let retries = state.failures - u64::from(state.is_failing && state.stages == [0; 4]);
        Some(TransferReport {
            began: state.changes.first()?.0,
            stages,
            bytes: state.bytes,
            retries,
            connections: state.connections,
        })
    }

    pub(crate) fn note_retry(&self, name: &Name, time: Range<Instant>) {
        let mut retries = self.retries.lock();
        if retries.len() == RETRIES {
            retries.pop_front();
        }
        retries.push_back((name.clone(), time));
    }

    /// The retries for `name` that began within `time`, other than those of downloads.
    pub fn retries(&self, name: &Name, time: &Range<Instant>) -> Vec<Range<Instant>> {
        let retries = self.retries.lock();
        retries
            .iter()
            .filter(|it| time.contains(&it.1.start) && it.0 == *name)
            .map(|it| it.1.clone())
            .collect()
    }
}

impl State {
    fn is_over(&self) -> bool {
        matches!(self.changes.last(), Some((time, None)) if self.is_charged || time.elapsed() > SEPARATE_AFTER)
    }

    fn update(&mut self, now: Instant) {
        let has = |activity: &Activity| self.stages[*activity as usize] > 0;
        let activity = [Activity::Receiving, Activity::Asking, Activity::Queued].into_iter().find(has);
        let activity = activity.map(|it| if self.is_failing { Activity::Retrying } else { it });
        if self.changes.last().is_none_or(|last| last.1 != activity) {
            self.changes.truncate(CHANGES - 1);
            self.changes.push((self.changes.last().map_or(now, |last| last.0.max(now)), activity));
        }
    }
}

impl Stage {
    fn new(transfer: Arc<Transfer>, activity: Activity) -> Self {
        let mut state = transfer.0.lock();
        state.stages[activity as usize] += 1;
        state.update(Instant::now());
        drop(state);
        Self { transfer, activity }
    }

    /// Another stage of the same transfer.
    pub fn enter(&self, activity: Activity) -> Self {
        Self::new(self.transfer.clone(), activity)
    }

    pub fn note_connections(&self, connections: Option<Connections>) {
        self.transfer.0.lock().connections = connections;
    }

    pub fn note_bytes(&self, source: SourceKind, length: usize) {
        let (mut state, now) = (self.transfer.0.lock(), Instant::now());
        state.bytes[source as usize] += length as u64;
        state.last_byte = now;
        if std::mem::take(&mut state.is_failing) {
            state.update(now);
        }
    }

    /// The transfer counts as retrying from its last byte to its next, so that a stall is not taken for a download.
    pub fn note_failure(&self) {
        let mut state = self.transfer.0.lock();
        state.failures += 1;
        state.is_failing = true;
        let since = state.last_byte;
        state.update(since);
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        let mut state = self.transfer.0.lock();
        state.stages[self.activity as usize] -= 1;
        state.update(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::{Activity::*, *};

    const SECOND: Duration = Duration::from_secs(1);

    fn object() -> (Name, Digest) {
        ("registry.test/app".parse().unwrap(), Digest::sha256(b""))
    }

    #[tokio::test(start_paused = true)]
    async fn a_stall_counts_as_retrying_until_bytes_move_again() {
        let (transfers, (name, digest), start) = (Transfers::default(), object(), Instant::now());
        let transfer = transfers.begin(&name.registry, &digest);
        advance(SECOND).await;
        let asking = transfer.enter(Asking);
        advance(2 * SECOND).await;
        let receiving = transfer.enter(Receiving);
        drop(asking);
        advance(3 * SECOND).await;
        receiving.note_bytes(SourceKind::Peer, 7);
        advance(10 * SECOND).await;
        receiving.note_failure();
        advance(SECOND).await;
        receiving.note_bytes(SourceKind::Registry, 3);
        advance(4 * SECOND).await;
        drop(receiving);

        let report = transfers.report(&name, &digest, start, true).unwrap();
        let stages: Vec<_> =
            report.stages.iter().map(|(time, it)| (*it, (time.end - time.start).as_secs())).collect();
        assert_eq!(stages, [(Queued, 1), (Asking, 2), (Receiving, 3), (Retrying, 11), (Receiving, 4)]);
        assert_eq!((report.bytes[SourceKind::Peer as usize], report.retries), (7, 1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_download_is_charged_to_those_who_waited_for_it_or_else_to_the_first_who_asks() {
        let (transfers, (name, digest), start) = (Transfers::default(), object(), Instant::now());
        transfers.begin(&name.registry, &digest).note_bytes(SourceKind::Registry, 1);
        advance(3600 * SECOND).await;
        let is_charged = |asked| transfers.report(&name, &digest, asked, true).is_some();
        assert_eq!([Instant::now(), Instant::now(), start].map(is_charged), [true, false, true]);
    }
}
