use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use nearpull_oci::Registry;
use parking_lot::RwLock;

use crate::{Outcome, SourceKind, Transfers};

/// Requests choose registries, so there must be an end to them.
const REGISTRIES: usize = 32;

/// One registry's traffic since the process started.
#[derive(Debug, Default)]
pub struct Counters {
    fetched: [AtomicU64; SourceKind::ALL.len()],
    /// Responses and their bytes.
    served: [(AtomicU64, AtomicU64); Outcome::ALL.len()],
    /// Transfers taken up again after a cut or a stall.
    pub resumes: AtomicU64,
    pub mismatches: AtomicU64,
    /// Blobs that were passed through because the disk could not take them.
    pub unkept: AtomicU64,
}

impl Counters {
    pub fn fetched(&self, source: SourceKind) -> u64 {
        self.fetched[source as usize].load(Relaxed)
    }

    fn served_as(&self, outcome: Outcome) -> &(AtomicU64, AtomicU64) {
        &self.served[Outcome::ALL.iter().position(|known| *known == outcome).unwrap_or_default()]
    }

    /// The responses to clients with this outcome, and their bytes.
    pub fn served(&self, outcome: Outcome) -> (u64, u64) {
        let (responses, bytes) = self.served_as(outcome);
        (responses.load(Relaxed), bytes.load(Relaxed))
    }

    pub fn add_served(&self, outcome: Outcome, responses: u64, bytes: u64) {
        self.served_as(outcome).0.fetch_add(responses, Relaxed);
        self.served_as(outcome).1.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn add_fetched(&self, source: SourceKind, bytes: usize) {
        self.fetched[source as usize].fetch_add(bytes as u64, Relaxed);
    }
}

#[derive(Default)]
pub struct Stats {
    named: RwLock<HashMap<Registry, Arc<Counters>>>,
    others: Arc<Counters>,
    transfers: Arc<Transfers>,
}

impl Stats {
    pub fn transfers(&self) -> &Arc<Transfers> {
        &self.transfers
    }

    /// Only for a registry that has answered, so that made-up names take no place.
    pub fn of(&self, registry: &Registry) -> Arc<Counters> {
        if let Some(counters) = self.named.read().get(registry) {
            return counters.clone();
        }
        let mut named = self.named.write();
        if named.len() < REGISTRIES || named.contains_key(registry) {
            return named.entry(registry.clone()).or_default().clone();
        }
        self.others.clone()
    }

    /// The first registries that content came from by name, and last all others together.
    pub fn all(&self) -> Vec<(Option<Registry>, Arc<Counters>)> {
        let mut all: Vec<_> =
            self.named.read().iter().map(|(name, counters)| (Some(name.clone()), counters.clone())).collect();
        all.sort_by(|a, b| a.0.cmp(&b.0));
        all.extend((all.len() == REGISTRIES).then(|| (None, self.others.clone())));
        all
    }
}
