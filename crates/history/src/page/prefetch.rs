//! The metrics of prefetch.

use nearpull_admin::{PrefetchKind, PrefetchOutcome};

use super::{Page, Process, labels};

pub(super) fn add(page: &mut Page, process: &Process) {
    let status = process.history.prefetch.status().unwrap_or_default();
    let kinds = [
        (PrefetchKind::Bound.as_str(), &status.bound),
        (PrefetchKind::Rollout.as_str(), &status.rollout),
        (PrefetchKind::Guess.as_str(), &status.guess),
    ];
    let images = kinds.into_iter().flat_map(|(kind, totals)| {
        PrefetchOutcome::ALL.map(|it| (labels([("kind", kind), ("outcome", it.as_str())]), totals.count(it)))
    });
    page.counters("prefetch_images", "Images that pods named before they were pulled, by outcome", images);
    let bytes = kinds.map(|(kind, totals)| (labels([("kind", kind)]), totals.bytes));
    page.counters("prefetch_bytes", "Compressed size of the layers made ready ahead of pulls", bytes);
}
