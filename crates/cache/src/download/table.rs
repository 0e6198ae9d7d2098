//! The downloads that are running: one for each blob, and so many at once.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use nearpull_oci::{Digest, Name};
use nearpull_store::{Key, Store};
use nearpull_upstream::{Error, ExpiringMap};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};

use super::{
    Download, DownloadHandle, Permit, Start,
    task::{self, Context},
    window,
    writer::BUFFERS,
};
use crate::{SourceKind, access::Access, fetch::Fetcher, query::Origin};

const ENDED_REMEMBERED: usize = 1024;
/// Longer than anyone takes between looking for a blob and starting its download.
const ENDED_FOR: Duration = Duration::from_secs(60);

#[derive(Debug, Clone)]
pub struct DownloadStatus {
    pub name: Name,
    pub digest: Digest,
    /// Absent until the first answer.
    pub size: Option<u64>,
    pub source: Option<SourceKind>,
    pub bytes: u64,
    pub elapsed: Duration,
}

/// Downloads at once. Pods have their own, so that a busy job cannot starve the kubelet.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub node: usize,
    pub pods: usize,
}

pub struct Downloads {
    context: Arc<Context>,
    running: Arc<Running>,
    limits: Limits,
    node_permits: Arc<Semaphore>,
    pod_permits: Arc<Semaphore>,
    permit_returned: Arc<Notify>,
}

struct Running {
    by_key: Mutex<HashMap<Key, Arc<Download>>>,
    /// When the latest ones ended.
    ended: ExpiringMap<Key, Instant>,
    one_ended: Notify,
}

/// A download's entry in the table, which it leaves however its task ends.
struct Listing(Arc<Running>, Key);

impl Drop for Listing {
    fn drop(&mut self) {
        let mut by_key = self.0.by_key.lock();
        self.0.ended.insert(self.1.clone(), Instant::now(), ENDED_FOR);
        by_key.remove(&self.1);
        self.0.one_ended.notify_waiters();
    }
}

impl Downloads {
    pub fn new(limits: Limits, store: Arc<Store>, access: Arc<Access>, fetcher: Arc<Fetcher>) -> Self {
        let context = Context {
            store,
            access,
            fetcher,
            buffers: Semaphore::new(BUFFERS),
            windows: Arc::new(Semaphore::new(window::MEMORY)),
            permit_wanted: Notify::new(),
        };
        let running = Running {
            by_key: Mutex::default(),
            ended: ExpiringMap::new(ENDED_REMEMBERED),
            one_ended: Notify::new(),
        };
        Self {
            context: Arc::new(context),
            running: Arc::new(running),
            limits,
            node_permits: Arc::new(Semaphore::new(limits.node)),
            pod_permits: Arc::new(Semaphore::new(limits.pods)),
            permit_returned: Arc::default(),
        }
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Download>> {
        self.running.by_key.lock().get(key).cloned()
    }

    /// `None` if another download of the blob is running, or has ended since the starter looked.
    pub fn start(&self, start: Start) -> Option<DownloadHandle> {
        let key = start.query.key();
        let mut by_key = self.running.by_key.lock();
        let Entry::Vacant(entry) = by_key.entry(key.clone()) else { return None };
        if self.running.ended.get(&key).is_some_and(|ended| ended > start.looked) {
            return None;
        }
        let download = entry.insert(Download::new(start.query.clone(), start.purpose)).clone();
        drop(by_key);
        let handle = download.want(start.demand);
        tokio::spawn(task::run(self.context.clone(), download, Listing(self.running.clone(), key), start));
        Some(handle)
    }

    pub async fn permit(&self, origin: Origin, longest: Duration) -> Result<Permit, Error> {
        if let Origin::Prefetch(_) = origin {
            return timeout(longest, self.wait_for_spare_permit(origin)).await.map_err(|_| Error::Busy);
        }
        self.is_full(origin);
        let permit = timeout(longest, self.permits(origin).0.clone().acquire_owned()).await;
        permit.ok().and_then(Result::ok).map(|permit| self.wrap(permit)).ok_or(Error::Busy)
    }

    /// A permit for read-ahead or a prefetch, which leave half of them to clients.
    pub fn spare_permit(&self, origin: Origin) -> Option<Permit> {
        let (permits, count) = self.permits(origin);
        let permit = permits.clone().try_acquire_owned().ok()?;
        (permits.available_permits() >= count.div_ceil(2)).then(|| self.wrap(permit))
    }

    /// It does not queue for one, since a client that came later would then wait behind it.
    async fn wait_for_spare_permit(&self, origin: Origin) -> Permit {
        loop {
            let returned = self.permit_returned.notified();
            match self.spare_permit(origin) {
                Some(permit) => return permit,
                None => returned.await,
            }
        }
    }

    fn wrap(&self, permit: OwnedSemaphorePermit) -> Permit {
        Permit { permit: Some(permit), returned: self.permit_returned.clone() }
    }

    /// If so, the downloads that nobody wants just now are also told to give up their permits.
    pub fn is_full(&self, origin: Origin) -> bool {
        let is_full = self.permits(origin).0.available_permits() == 0;
        if is_full {
            self.context.permit_wanted.notify_waiters();
        }
        is_full
    }

    /// Waits until `download` has been committed or has failed.
    pub async fn ended(&self, download: &Arc<Download>) {
        let key = download.query.key();
        self.wait_until(|running| running.get(&key).is_none_or(|it| !Arc::ptr_eq(it, download))).await;
    }

    /// Waits until nothing is being downloaded for the repository.
    pub async fn idle(&self, name: &Name) {
        self.wait_until(|running| running.values().all(|it| it.query.name != *name)).await;
    }

    /// Waits until no download has all its bytes and has yet to be committed.
    pub async fn committed(&self) {
        let is_whole = |it: &Arc<Download>| it.target().is_some_and(|target| target.size == it.written());
        self.wait_until(|running| !running.values().any(is_whole)).await;
    }

    /// Oldest first.
    pub fn status(&self) -> Vec<DownloadStatus> {
        let status = |download: &Arc<Download>| DownloadStatus {
            name: download.query.name.clone(),
            digest: download.query.digest().clone(),
            size: download.target().map(|target| target.size),
            source: download.target().map(|target| target.source),
            bytes: download.written(),
            elapsed: download.elapsed(),
        };
        let mut all: Vec<DownloadStatus> = self.running.by_key.lock().values().map(status).collect();
        all.sort_by_key(|download| std::cmp::Reverse(download.elapsed));
        all
    }

    fn permits(&self, origin: Origin) -> (&Arc<Semaphore>, usize) {
        if origin == Origin::Pod {
            (&self.pod_permits, self.limits.pods)
        } else {
            (&self.node_permits, self.limits.node)
        }
    }

    async fn wait_until(&self, is_done: impl Fn(&HashMap<Key, Arc<Download>>) -> bool) {
        loop {
            let one_ended = self.running.one_ended.notified();
            if is_done(&self.running.by_key.lock()) {
                return;
            }
            one_ended.await;
        }
    }
}
