//! What the agent has prefetched, for `status` and the metrics.

use nearpull_admin::{PrefetchKind, PrefetchOutcome, PrefetchRecord, Prefetching};
use parking_lot::Mutex;

const RECENT: usize = 10;

/// Empty until an agent has reported a prefetch.
#[derive(Default)]
pub struct PrefetchHistory(Mutex<Option<Prefetching>>);

impl PrefetchHistory {
    pub fn add(&self, record: PrefetchRecord) {
        let mut history = self.0.lock();
        let Prefetching { bound, guess, recent } = history.get_or_insert_default();
        let totals = match record.kind {
            PrefetchKind::Bound => bound,
            PrefetchKind::Guess => guess,
        };
        *totals.images.entry(record.outcome).or_default() += 1;
        totals.bytes = totals.bytes.saturating_add(record.bytes);
        if record.outcome != PrefetchOutcome::Present {
            if recent.len() == RECENT {
                recent.remove(0);
            }
            recent.push(record);
        }
    }

    pub fn status(&self) -> Option<Prefetching> {
        self.0.lock().clone()
    }
}
