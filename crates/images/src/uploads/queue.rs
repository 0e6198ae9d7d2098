//! The images in recent use, by repository, and when each repository is next looked at. No I/O.

use std::{collections::HashMap, sync::Arc, time::Duration};

use nearpull_cache::Caller;
use nearpull_oci::{Digest, Name};
use nearpull_policy::RecordKey;
use nearpull_upstream::ExpiringMap;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

const REPOSITORIES: usize = 512;
/// A pull makes up to three: its tag, its index and its manifest.
const USES_EACH: usize = 48;
const REQUESTS: usize = 4096;
const JOBS_AT_ONCE: usize = 4;
/// It gathers the requests of one pull.
const DELAY: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// After this an image waits for its next pull, and its caller's credential is forgotten.
const GIVE_UP_AFTER: Duration = Duration::from_secs(6 * 3600);

/// A tag or a manifest that a caller has been given.
#[derive(Clone)]
pub struct Use {
    /// Missing layers are fetched on its behalf, and so with no more than its rights.
    pub caller: Caller,
    pub key: RecordKey,
    pub digest: Digest,
    /// When there was last nothing to do, and how many manifests of the image had been pulled by then.
    pub settled: Option<(Instant, usize)>,
    pub used: Instant,
}

/// When a repository needs another look. The more urgent comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Next {
    /// Each pause is twice the last.
    AfterPause,
    At(Instant),
    Never,
}

#[derive(Default)]
struct Repository {
    /// The latest first.
    uses: Vec<Use>,
    due: Option<Instant>,
    is_running: bool,
    pauses: u32,
    /// Counts the times that what was settled has been called into doubt.
    doubts: u32,
}

#[derive(Default)]
struct State {
    repositories: HashMap<Name, Repository>,
    /// Those that are running.
    jobs: usize,
    writes: usize,
    is_closed: bool,
}

pub struct Queue {
    state: Mutex<State>,
    /// The blobs that clients have asked for, and whether a container runtime has.
    requests: ExpiringMap<(Name, Digest), bool>,
    changed: Notify,
}

/// One look at a repository. Dropping it puts the repository back.
pub struct Job {
    pub name: Name,
    pub uses: Vec<Use>,
    pub next: Next,
    queue: Arc<Queue>,
    doubts: u32,
    is_last: bool,
}

/// A small write beside the jobs. Dropping it says that it has ended.
pub struct Write(Arc<Queue>);

impl Repository {
    fn is_idle(&self) -> bool {
        self.due.is_none() && !self.is_running
    }

    /// What is not news does not cut a pause short. Returns whether it is now due sooner.
    fn schedule(&mut self, is_news: bool) -> bool {
        let (before, soon) = (self.due, Instant::now() + DELAY);
        self.due = Some(before.map_or(soon, |due| if is_news { due.min(soon) } else { due }));
        self.due != before
    }
}

impl Queue {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            requests: ExpiringMap::new(REQUESTS),
            changed: Notify::new(),
        })
    }

    /// Returns whether there was room.
    pub(super) fn note_use(&self, caller: &Caller, name: &Name, key: RecordKey, digest: &Digest) -> bool {
        let repositories = &mut self.state.lock().repositories;
        if repositories.len() >= REPOSITORIES && !repositories.contains_key(name) {
            let idle = repositories.iter().filter(|(_, it)| it.is_idle());
            let Some((oldest, _)) = idle.min_by_key(|(_, it)| it.uses.first().map(|it| it.used)) else {
                return false;
            };
            repositories.remove(&oldest.clone());
        }
        let repository = repositories.entry(name.clone()).or_default();
        let before = repository.uses.iter().position(|it| it.key == key).map(|at| repository.uses.remove(at));
        let before = before.filter(|before| before.digest == *digest);
        let (caller, settled) = (
            Caller { has_fallback: false, unasked: None, ..caller.clone() },
            before.as_ref().and_then(|it| it.settled),
        );
        repository.uses.insert(0, Use { caller, key, digest: digest.clone(), settled, used: Instant::now() });
        repository.uses.truncate(USES_EACH);
        if repository.schedule(before.is_none()) {
            self.changed.notify_waiters();
        }
        true
    }

    pub(super) fn note_blob(&self, name: &Name, digest: &Digest, is_runtime: bool) {
        let key = (name.clone(), digest.clone());
        let before = self.requests.get(&key);
        let is_news = before < Some(is_runtime);
        if is_news {
            self.requests.insert(key, is_runtime, GIVE_UP_AFTER);
        }
        if self.state.lock().repositories.get_mut(name).is_some_and(|it| it.schedule(is_news)) {
            self.changed.notify_waiters();
        }
    }

    /// If a client has lately asked for the blob, whether a container runtime has.
    pub(super) fn request_for(&self, name: &Name, digest: &Digest) -> Option<bool> {
        self.requests.get(&(name.clone(), digest.clone()))
    }

    /// The bucket's record of a repository has changed, so its next use is checked again.
    pub(super) fn unsettle(&self, name: &Name) {
        if let Some(repository) = self.state.lock().repositories.get_mut(name) {
            repository.uses.iter_mut().for_each(|used| used.settled = None);
            repository.doubts = repository.doubts.wrapping_add(1);
        }
    }

    /// Waits until a repository is due and there is room to work on it.
    pub(super) async fn next(self: &Arc<Self>) -> Job {
        loop {
            let changed = self.changed.notified();
            match self.take() {
                Ok(job) => return job,
                Err(Some(due)) => drop(timeout_at(due, changed).await),
                Err(None) => changed.await,
            }
        }
    }

    /// The job that is due, or else when one will be.
    fn take(self: &Arc<Self>) -> Result<Job, Option<Instant>> {
        let State { repositories, jobs, is_closed, .. } = &mut *self.state.lock();
        let waiting = repositories.iter_mut().filter(|(_, it)| !it.is_running && *jobs < JOBS_AT_ONCE);
        let first = waiting.filter_map(|(name, it)| Some((it.due?, name, it))).min_by_key(|(due, ..)| *due);
        let (due, name, repository) = first.ok_or(None)?;
        if due > Instant::now() && !*is_closed {
            return Err(Some(due));
        }
        (repository.due, repository.is_running, *jobs) = (None, true, *jobs + 1);
        repository.uses.retain(|it| it.used.elapsed() < GIVE_UP_AFTER);
        Ok(Job {
            name: name.clone(),
            uses: repository.uses.clone(),
            next: Next::Never,
            queue: self.clone(),
            doubts: repository.doubts,
            is_last: *is_closed,
        })
    }

    /// `None` if there are `most` of them already.
    pub(super) fn begin_write(self: &Arc<Self>, most: usize) -> Option<Write> {
        let writes = &mut self.state.lock().writes;
        (*writes < most).then(|| {
            *writes += 1;
            Write(self.clone())
        })
    }

    /// From now on everything is due at once, and is tried only once.
    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_waiters();
    }

    pub(super) async fn closed(&self) {
        loop {
            let changed = self.changed.notified();
            if self.is_closed() {
                return;
            }
            changed.await;
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    pub(super) fn waiting(&self) -> usize {
        self.state.lock().repositories.values().filter(|it| !it.is_idle()).count()
    }

    pub(super) async fn emptied(&self) {
        loop {
            let changed = self.changed.notified();
            if self.waiting() == 0 && self.state.lock().writes == 0 {
                return;
            }
            changed.await;
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let State { repositories, jobs, .. } = &mut *self.queue.state.lock();
        *jobs -= 1;
        if let Some(repository) = repositories.get_mut(&self.name) {
            for used in repository.uses.iter_mut().filter(|_| repository.doubts == self.doubts) {
                let same = self.uses.iter().find(|it| (&it.key, &it.digest) == (&used.key, &used.digest));
                used.settled = same.and_then(|it| it.settled);
            }
            let due = match self.next {
                _ if self.is_last => None,
                Next::AfterPause => {
                    Some(Instant::now() + LONGEST_PAUSE.min(DELAY * 2_u32.pow(repository.pauses.min(16))))
                }
                Next::At(due) => Some(due),
                Next::Never => None,
            };
            repository.pauses = if self.next == Next::AfterPause { repository.pauses + 1 } else { 0 };
            (repository.due, repository.is_running) = (due.into_iter().chain(repository.due).min(), false);
        }
        self.queue.changed.notify_waiters();
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        self.0.state.lock().writes -= 1;
        self.0.changed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use nearpull_cache::Origin;

    fn note(queue: &Queue, repository: usize) -> bool {
        let (name, digest) =
            (format!("registry.example/app{repository}").parse().unwrap(), Digest::sha256(b""));
        queue.note_use(&Caller::anonymous(Origin::Node), &name, RecordKey::Manifest(digest.clone()), &digest)
    }

    #[tokio::test(start_paused = true)]
    async fn pauses_double_and_pulling_the_same_image_again_does_not_shorten_them() {
        let (queue, mut waits) = (Queue::new(), Vec::new());
        for _ in 0..12 {
            let before = Instant::now();
            note(&queue, 0);
            queue.next().await.next = Next::AfterPause;
            waits.push(before.elapsed().as_secs());
        }
        assert_eq!(waits, [1, 1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_queue_gives_up_only_what_is_idle() {
        let queue = Queue::new();
        assert!((0..REPOSITORIES).all(|repository| note(&queue, repository)));
        assert!(!note(&queue, REPOSITORIES));
        drop(queue.next().await);
        assert!(note(&queue, REPOSITORIES));
        assert_eq!(queue.waiting(), REPOSITORIES);
    }

    #[tokio::test(start_paused = true)]
    async fn a_closed_queue_tries_each_repository_once_more() {
        let queue = Queue::new();
        note(&queue, 0);
        let mut running = queue.next().await;
        queue.close();
        running.next = Next::At(Instant::now() + GIVE_UP_AFTER);
        drop(running);
        let before = Instant::now();
        queue.next().await.next = Next::AfterPause;
        queue.emptied().await;
        assert_eq!(before.elapsed(), Duration::ZERO);
    }
}
