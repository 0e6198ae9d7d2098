//! What `status` shows of prefetch.

use nearpull_admin::{PrefetchRecord, Prefetching};

use crate::commands::table::size;

pub const HEADER: [&str; 5] = ["PREFETCHED", "FOR", "SIZE", "TOOK", "OUTCOME"];

pub fn rows(prefetching: &Prefetching) -> impl Iterator<Item = [String; 5]> {
    prefetching.recent.iter().map(
        |PrefetchRecord { image, kind, rollout, outcome, cause, bytes, seconds, .. }| {
            let cause = cause.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default();
            let outcome = format!("{}{cause}", outcome.as_str());
            let purpose = rollout.as_ref().map_or(kind.as_str().into(), |it| format!("rollout of {it}"));
            [image.to_string(), purpose, size(*bytes), format!("{seconds:.1}s"), outcome]
        },
    )
}

pub const CLOSED_HEADER: [&str; 3] = ["PRIVATE, NOT FETCHED AHEAD", "PODS", "TO CHANGE THAT"];

pub fn closed_rows(prefetching: &Prefetching) -> impl Iterator<Item = [String; 3]> {
    prefetching
        .closed
        .iter()
        .map(|it| [it.image.to_string(), it.pods_text(), it.fix.clone().unwrap_or_default()])
}
