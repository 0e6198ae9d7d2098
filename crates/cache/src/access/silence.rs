//! How long a registry must have been silent before its earlier answers are used. It may only be slow.

use std::time::Duration;

use nearpull_oci::Name;
use nearpull_upstream::{ExpiringMap, Tuning};

const REMEMBERED: usize = 1024;
const REMEMBERED_FOR: Duration = Duration::from_secs(10);
/// A long silence is this many brief ones.
const LONG: u32 = 5;
/// Once one request has waited, the next ones of its pull wait only this fraction of a brief silence.
const AGAIN: u32 = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Silence {
    /// It lasts `stale_after`. That is enough for public content by digest, and for a tag that this node has resolved.
    Brief,
    /// It is needed where a late answer could matter more: for private content, and for a tag that only others know.
    Long,
}

/// The repositories for which a request has just waited in vain.
pub struct Silences {
    recent: ExpiringMap<Name, Silence>,
    lifetime: Duration,
}

impl Silences {
    pub fn new(public_ttl: Duration) -> Self {
        Self { recent: ExpiringMap::new(REMEMBERED), lifetime: REMEMBERED_FOR.min(public_ttl) }
    }

    /// How long a request waits until there has been that much silence.
    pub fn wait_for(&self, silence: Silence, name: &Name, tuning: &Tuning) -> Duration {
        match silence {
            _ if self.recent.get(name) >= Some(silence) => tuning.stale_after / AGAIN,
            Silence::Brief => tuning.stale_after,
            // The other half of the request's time is for the peers and the bucket.
            Silence::Long => {
                (tuning.stale_after * LONG).min(tuning.answer_timeout / 2).max(tuning.stale_after)
            }
        }
    }

    /// A shortened wait does not prolong it.
    pub fn note(&self, silence: Silence, name: &Name) {
        if self.recent.get(name) < Some(silence) {
            self.recent.insert(name.clone(), silence, self.lifetime);
        }
    }

    pub fn end(&self, name: &Name) {
        self.recent.remove(name);
    }
}
