//! Keeps a prefetch and a pull from each downloading the same manifest, which a registry would count twice.
//!
//! Requests share a download only if their callers are equal, and these two never are. So one waits for the other, and
//! then finds the manifest stored. Pulls never wait for each other.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use nearpull_store::Key;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock},
    time::{sleep, timeout},
};

use crate::query::{Origin, Query};

/// A pull gives up on a prefetch's request after this long, and sends its own.
const PULLS_PATIENCE: Duration = Duration::from_secs(2);
const LOOK_AGAIN: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct ManifestLocks(Mutex<HashMap<Key, Weak<RwLock<()>>>>);

pub enum ManifestGuard {
    Pull { _guard: Option<OwnedRwLockReadGuard<()>> },
    Prefetch { _guard: OwnedRwLockWriteGuard<()> },
}

impl ManifestLocks {
    /// The request's own deadline bounds a prefetch's wait.
    pub async fn lock(&self, query: &Query) -> ManifestGuard {
        let lock = self.entry(query.key());
        if !matches!(query.caller.origin, Origin::Prefetch(_)) {
            return ManifestGuard::Pull { _guard: timeout(PULLS_PATIENCE, lock.read_owned()).await.ok() };
        }
        // It does not queue, since a writer in the queue would hold up the pulls that come after it.
        loop {
            match lock.clone().try_write_owned() {
                Ok(_guard) => return ManifestGuard::Prefetch { _guard },
                Err(_) => sleep(LOOK_AGAIN).await,
            }
        }
    }

    fn entry(&self, key: Key) -> Arc<RwLock<()>> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(key, Arc::downgrade(&lock));
        lock
    }
}
