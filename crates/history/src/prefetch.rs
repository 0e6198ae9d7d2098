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
        let Prefetching { bound, rollout, guess, recent, closed } = history.get_or_insert_default();
        let totals = match record.kind {
            PrefetchKind::Bound => bound,
            PrefetchKind::Rollout => rollout,
            PrefetchKind::Guess => guess,
        };
        *totals.images.entry(record.outcome).or_default() += 1;
        totals.bytes = totals.bytes.saturating_add(record.bytes);
        // A prefetch that is stopped, or finds the pull under way, says nothing new about access.
        if !matches!(record.outcome, PrefetchOutcome::Present | PrefetchOutcome::Stopped) {
            closed.retain(|earlier| earlier.image.name != record.image.name);
            closed.extend(record.fix.is_some().then(|| record.clone()));
            closed.drain(..closed.len().saturating_sub(RECENT));
        }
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
