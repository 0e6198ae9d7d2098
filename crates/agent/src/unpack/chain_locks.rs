//! Lets one pull at a time work on a layer, so that pulls which share layers unpack them once.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use nearpull_oci::Digest;
use tokio::sync::{Mutex, OwnedMutexGuard};

#[derive(Default)]
pub struct ChainLocks(parking_lot::Mutex<HashMap<Digest, Weak<Mutex<()>>>>);

pub struct ChainGuard {
    /// Another pull had the lock first, and has probably committed the layer.
    pub has_waited: bool,
    _guard: OwnedMutexGuard<()>,
}

impl ChainLocks {
    /// The holder of a lock waits only for layers lower in the same chain, so pulls cannot deadlock.
    pub async fn lock(&self, chain_id: &Digest) -> ChainGuard {
        match self.try_lock(chain_id) {
            Some(guard) => guard,
            None => ChainGuard { has_waited: true, _guard: self.entry(chain_id).lock_owned().await },
        }
    }

    pub fn try_lock(&self, chain_id: &Digest) -> Option<ChainGuard> {
        Some(ChainGuard { has_waited: false, _guard: self.entry(chain_id).try_lock_owned().ok()? })
    }

    fn entry(&self, chain_id: &Digest) -> Arc<Mutex<()>> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(chain_id).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(chain_id.clone(), Arc::downgrade(&lock));
        lock
    }
}
