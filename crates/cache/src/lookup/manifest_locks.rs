//! Keeps a prefetch and a pull from each downloading the same manifest, which a registry would count twice.
//!
//! Requests share a download only if their callers are equal, and these two never are. So one waits for the other, and
//! then finds the manifest stored. Pulls never wait for each other.

use std::{collections::HashMap, time::Duration};

use nearpull_store::Key;
use tokio::{sync::watch, time::timeout};

use crate::query::{Origin, Query};

/// A pull gives up on a prefetch's request after this long, and sends its own.
const PULL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct ManifestLocks(watch::Sender<HashMap<Key, Holders>>);

#[derive(Default, PartialEq, Eq)]
struct Holders {
    pulls: usize,
    prefetches: usize,
}

pub struct ManifestGuard<'a> {
    locks: &'a ManifestLocks,
    key: Key,
    is_prefetch: bool,
}

impl ManifestLocks {
    /// The request's own deadline bounds a prefetch's wait.
    pub async fn lock(&self, query: &Query) -> ManifestGuard<'_> {
        let (key, is_prefetch) = (query.key(), matches!(query.caller.origin, Origin::Prefetch(_)));
        let mut changes = self.0.subscribe();
        let enter = |all: &mut HashMap<Key, Holders>| {
            let may_enter = !is_prefetch || !all.contains_key(&key);
            if may_enter {
                *all.entry(key.clone()).or_default().count(is_prefetch) += 1;
            }
            may_enter
        };
        while !self.0.send_if_modified(enter) {
            let _ = changes.changed().await;
        }
        let guard = ManifestGuard { locks: self, key, is_prefetch };
        if !is_prefetch {
            let unprefetched =
                changes.wait_for(|all| all.get(&guard.key).is_none_or(|it| it.prefetches == 0));
            let _ = timeout(PULL_TIMEOUT, unprefetched).await;
        }
        guard
    }
}

impl Holders {
    fn count(&mut self, is_prefetch: bool) -> &mut usize {
        if is_prefetch { &mut self.prefetches } else { &mut self.pulls }
    }
}

impl Drop for ManifestGuard<'_> {
    fn drop(&mut self) {
        self.locks.0.send_modify(|all| {
            let holders = all.entry(self.key.clone()).or_default();
            *holders.count(self.is_prefetch) -= 1;
            if *holders == Holders::default() {
                all.remove(&self.key);
            }
        });
    }
}
