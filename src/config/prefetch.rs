//! The `[prefetch]` section. Its presence turns prefetch on.

use std::time::Duration;

use nearpull_agent::PrefetchSettings;
use nearpull_store::Amount;

use super::Table;

pub fn read(mut table: Table<'_>) -> Option<PrefetchSettings> {
    let is_enabled = table.get("enabled").unwrap_or(table.is_present());
    let guess_budget = match table.get("guess_budget").unwrap_or(Amount::Bytes(10 << 30)) {
        Amount::Bytes(bytes) => bytes,
        Amount::Percent(_) => {
            table.reject("guess_budget", "this must be a size, such as 10GiB");
            0
        }
    };
    // The kubelet collects images, and then evicts pods, once less than 15% is free.
    let min_free = table.get("min_free").unwrap_or(Amount::Percent(20.0));
    let prefetch = PrefetchSettings {
        pull_secrets: table.list("pull_secrets").unwrap_or_default(),
        guess_for: table.get("guess_for").unwrap_or(Duration::from_secs(5 * 60)),
        startup_taints: table.list("startup_taints").unwrap_or_default(),
        guess_budget,
        min_free,
        rollouts: table.get("rollouts").unwrap_or(false),
    };
    is_enabled.then_some(prefetch)
}
