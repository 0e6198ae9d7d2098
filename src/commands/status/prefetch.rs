//! What `status` shows of prefetch.

use nearpull_admin::{PrefetchRecord, Prefetching};

use crate::commands::table::size;

pub const HEADER: [&str; 5] = ["PREFETCHED", "FOR", "SIZE", "TOOK", "OUTCOME"];

pub fn rows(prefetching: &Prefetching) -> impl Iterator<Item = [String; 5]> {
    prefetching.recent.iter().map(|PrefetchRecord { image, kind, outcome, cause, bytes, seconds, .. }| {
        let cause = cause.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default();
        let outcome = format!("{}{cause}", outcome.as_str());
        [image.to_string(), kind.as_str().into(), size(*bytes), format!("{seconds:.1}s"), outcome]
    })
}
