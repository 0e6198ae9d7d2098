//! The pulls that have not ended. This is the only part of the account that requests touch.

use std::{
    collections::VecDeque,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use nearpull_admin::{PullNotes, PullRecord, PullResult, Puller, RuntimePull};
use nearpull_cache::Transfers;
use nearpull_oci::{Digest, ImageRef, Name};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    open_pull::{Fit, OpenPull},
    seconds,
    step::{Exchange, RequestKind},
    summary,
};

/// For each kind of client, so that pods cannot crowd out the runtime.
const MOST_OPEN: usize = 128;
/// Pulls that were ended early to make room, and wait for the timer.
const MOST_DISPLACED: usize = 512;
pub const MOST_PODS: usize = 32;
const MOST_ROLLOUTS: usize = 128;
/// An agent that has not asked for this long is no longer expected to report the end of a pull.
const AGENT_GONE: Duration = Duration::from_secs(15);
const STOPPED: &str =
    "nearpull stopped before the pull had ended, and the runtime may have finished it at the registry";
const RESTARTED: &str = "the runtime restarted before it had reported the image";
const RETRIED: &str = "the runtime began another pull of the image before it had reported this one";
/// A running pull is saved again when it has grown twice as old, and at the soonest after this long.
const SAVE_AGAIN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Client {
    pub puller: Puller,
    /// Whether it says that it is containerd or CRI-O.
    pub is_runtime: bool,
}

impl Client {
    pub const RUNTIME: Self = Self { puller: Puller::Node, is_runtime: true };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    IfOver,
    All,
}

pub struct Table {
    transfers: Arc<Transfers>,
    instance: String,
    next_number: AtomicU64,
    state: Mutex<State>,
    runtime_pull_began: Notify,
}

#[derive(Default)]
struct State {
    /// Oldest first.
    open: Vec<(Puller, OpenPull)>,
    displaced: Vec<(Puller, OpenPull)>,
    /// When an agent that can see the runtime's images last asked.
    watched: Option<Instant>,
    /// The manifests that were fetched for rollouts and have not been pulled, oldest first, with the workloads.
    rollouts: VecDeque<(Digest, String)>,
}

impl State {
    fn is_watched(&self) -> bool {
        self.watched.is_some_and(|time| time.elapsed() < AGENT_GONE)
    }

    fn find(&mut self, number: u64) -> Option<&mut OpenPull> {
        let index = self.open.binary_search_by_key(&number, |(_, pull)| pull.number).ok()?;
        Some(&mut self.open[index].1)
    }

    fn is_retried(&self, number: u64) -> bool {
        let mut from_it = self.open.iter().map(|(_, pull)| pull).skip_while(|pull| pull.number != number);
        from_it.next().is_some_and(|pull| from_it.any(|later| pull.may_be_retried_by(later)))
    }

    /// Returns whether there is room for another of `puller`'s pulls.
    fn make_room(&mut self, puller: Puller) -> bool {
        if self.open.iter().filter(|(own, _)| *own == puller).count() < MOST_OPEN {
            return true;
        }
        let idle = self.open.iter().position(|(own, pull)| *own == puller && pull.requests_running == 0);
        let Some(index) = idle.filter(|_| puller == Puller::Node || self.displaced.len() < MOST_DISPLACED)
        else {
            return false;
        };
        self.displaced.truncate(MOST_DISPLACED - 1);
        self.displaced.push(self.open.remove(index));
        true
    }
}

/// Where in the table a running request is counted.
#[derive(Clone, Copy)]
pub struct Place {
    pull: u64,
    step: usize,
}

impl Table {
    pub fn new(transfers: Arc<Transfers>, instance: &str) -> Self {
        Self {
            transfers,
            instance: instance.into(),
            next_number: AtomicU64::new(0),
            state: Mutex::default(),
            runtime_pull_began: Notify::new(),
        }
    }

    /// Adds the request to the latest of the pulls that it fits best. Only a request for a manifest begins one.
    pub fn enter(&self, client: Client, name: &Name, ask: RequestKind<'_>) -> Option<Place> {
        let now = Instant::now();
        let mut state = self.state.lock();
        let mut best: Option<usize> = None;
        for (index, (puller, pull)) in state.open.iter().enumerate().rev() {
            let is_same =
                *puller == client.puller && pull.is_by_runtime == client.is_runtime && pull.name == *name;
            match is_same.then(|| pull.fit(ask, now)).flatten() {
                Some(Fit::Sure) => {
                    // A retry need not read the manifest again, so it fits less well than the pull that it replaces.
                    best = best.filter(|later| pull.may_be_retried_by(&state.open[*later].1)).or(Some(index));
                    break;
                }
                Some(Fit::Likely) => best = best.or(Some(index)),
                None => {}
            }
        }
        let index = match (best, ask) {
            (Some(index), _) => index,
            (None, RequestKind::Manifest { reference, .. }) if state.make_room(client.puller) => {
                let pull = OpenPull::new(
                    self.next_number(),
                    name.clone(),
                    reference.clone(),
                    client.is_runtime,
                    now,
                );
                state.open.push((client.puller, pull));
                if client.is_runtime {
                    self.runtime_pull_began.notify_waiters();
                }
                state.open.len() - 1
            }
            _ => return None,
        };
        let (_, pull) = state.open.get_mut(index)?;
        Some(Place { step: pull.begin_request(ask, now)?, pull: pull.number })
    }

    pub fn leave(&self, place: Place, exchange: Exchange) {
        if let Some(pull) = self.state.lock().find(place.pull) {
            pull.end_request(place.step, exchange, &self.transfers);
        }
    }

    fn next_number(&self) -> u64 {
        self.next_number.fetch_add(1, Relaxed)
    }

    pub fn note_rollout(&self, manifest: Digest, workload: String) {
        let rollouts = &mut self.state.lock().rollouts;
        rollouts.retain(|(known, _)| *known != manifest);
        rollouts.push_back((manifest, workload));
        rollouts.drain(..rollouts.len().saturating_sub(MOST_ROLLOUTS));
    }

    fn record(
        &self,
        puller: Puller,
        pull: &OpenPull,
        (result, cause): (PullResult, Option<String>),
        is_final: bool,
    ) -> PullRecord {
        let record = summary::record(self.id(pull.number), puller, pull, result, &self.transfers, is_final);
        let rollouts = &mut self.state.lock().rollouts;
        let index =
            rollouts.iter().position(|(it, _)| pull.image().is_some_and(|image| image.digest() == it));
        let is_used_up = is_final && result == PullResult::Complete;
        let found =
            index.and_then(|it| if is_used_up { rollouts.remove(it) } else { rollouts.get(it).cloned() });
        PullRecord { rollout: found.map(|(_, workload)| workload), cause, ..record }
    }

    fn id(&self, number: u64) -> String {
        format!("{}-{number}", self.instance)
    }

    /// For a record that stands for no requests.
    pub fn new_id(&self) -> String {
        self.id(self.next_number())
    }

    /// The open pulls as they stand.
    pub fn records(&self) -> Vec<PullRecord> {
        let state = self.state.lock();
        let (pulls, is_watched) = ([&state.displaced[..], &state.open[..]].concat(), state.is_watched());
        drop(state);
        let record = |(puller, pull): &(Puller, OpenPull)| {
            let is_running = pull.is_running(Instant::now(), is_watched);
            let outcome = if is_running { (PullResult::Running, None) } else { pull.outcome(is_watched) };
            self.record(*puller, pull, outcome, false)
        };
        pulls.iter().map(record).collect()
    }

    /// Records of the runtime's pulls that have reached their blobs, as far as they have come. Each stands if this process
    /// dies, and tells the other process of an upgrade that the image is passing through nearpull.
    pub fn take_progress(&self) -> Vec<PullRecord> {
        let (mut due, now) = (Vec::new(), Instant::now());
        for (puller, pull) in &mut self.state.lock().open {
            let is_due = pull.saved.is_none_or(|saved| now - saved >= SAVE_AGAIN.max(saved - pull.started));
            if is_due && pull.is_by_runtime && pull.has_blobs() {
                pull.saved = Some(now);
                due.push((*puller, pull.clone()));
            }
        }
        let stopped = || (PullResult::Interrupted, Some(STOPPED.into()));
        due.iter().map(|(puller, pull)| self.record(*puller, pull, stopped(), false)).collect()
    }

    pub fn take_ended(&self, ending: Ending) -> Vec<PullRecord> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let (mut ended, is_watched) = (std::mem::take(&mut state.displaced), state.is_watched());
        ended.extend(
            state.open.extract_if(.., |(_, pull)| ending == Ending::All || pull.is_over(now, is_watched)),
        );
        drop(state);
        let record = |(puller, pull): &(Puller, OpenPull)| {
            let outcome = match ending == Ending::All && pull.is_running(now, false) {
                true => (PullResult::Interrupted, Some(STOPPED.into())),
                false => pull.outcome(is_watched),
            };
            self.record(*puller, pull, outcome, true)
        };
        ended.iter().map(record).collect()
    }

    pub fn annotate(&self, PullNotes { sees_runtime, runtime_started, notes }: PullNotes) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.watched = sees_runtime.then_some(now);
        for mut note in notes {
            let is_retried = note.has_arrived && state.is_retried(note.number);
            // The agent may have had the number from the process before this one.
            let Some(pull) = state.find(note.number).filter(|pull| pull.name == note.name) else { continue };
            pull.pods.extend(note.pods);
            pull.pods.sort_unstable();
            pull.pods.dedup();
            pull.pods.truncate(MOST_PODS);
            pull.bound.append(&mut note.bound);
            pull.bound.retain(|pod, _| pull.pods.contains(pod));
            if pull.requests_running > 0 || pull.arrived.is_some() {
                continue;
            }
            let has_restarted = runtime_started.is_some_and(|time| time > pull.started_at);
            pull.doubt = pull.doubt.or(has_restarted.then_some(RESTARTED)).or(is_retried.then_some(RETRIED));
            pull.arrived = (note.has_arrived && pull.doubt.is_none()).then_some(now);
        }
    }

    /// Waits until the runtime has a pull whose image has not arrived.
    pub async fn runtime_pulls(&self) -> Vec<RuntimePull> {
        let describe = |(_, pull): &(Puller, OpenPull)| {
            (pull.is_by_runtime && pull.arrived.is_none() && pull.doubt.is_none()).then(|| RuntimePull {
                number: pull.number,
                image: ImageRef { name: pull.name.clone(), reference: pull.reference.clone() },
                digest: pull.digest.clone(),
                silent_seconds: pull.silence(Instant::now()).map(seconds),
            })
        };
        loop {
            let began = pin!(self.runtime_pull_began.notified());
            let pulls: Vec<_> = self.state.lock().open.iter().filter_map(describe).collect();
            if !pulls.is_empty() {
                return pulls;
            }
            began.await;
        }
    }
}
