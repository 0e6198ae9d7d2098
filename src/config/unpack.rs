//! The `[unpack]` section. Its presence turns unpacking on.

use std::{num::NonZeroUsize, time::Duration};

use nearpull_agent::UnpackSettings;
use nearpull_layer::MAX_THREADS;
use nearpull_store::Amount;

use super::Table;

pub fn read(
    mut table: Table<'_>,
    runtime: &nearpull_node::Settings,
    shutdown_grace: Duration,
) -> Option<UnpackSettings> {
    let is_enabled = table.get("enabled").unwrap_or(table.is_present());
    let threads = table.get("threads").map(NonZeroUsize::get);
    if threads.is_some_and(|threads| threads > MAX_THREADS) {
        table.reject("threads", format_args!("this must be at most {MAX_THREADS}"));
    }
    let settings = UnpackSettings {
        socket: table.path("socket").unwrap_or_else(|| runtime.usual_socket().into()),
        threads,
        min_free: table.get("min_free").unwrap_or(Amount::Percent(5.0)),
        sync: table.get("sync"),
        shutdown_grace,
    };
    is_enabled.then_some(settings)
}
