//! The `[peers]` section.

use std::time::Duration;

use nearpull_peers::Settings;
use nearpull_upstream::Tuning;

use super::{Table, proxy::listen};

const PORT: u16 = 7440;

pub fn read(mut table: Table<'_>, tuning: Tuning) -> Option<Settings> {
    let address = listen::<PORT>(&mut table, "NEARPULL_PEERS_LISTEN");
    let (members, zone) = (table.list("members").unwrap_or_default(), table.get("zone"));
    let (tls_dir, private) = (table.path("tls_dir"), table.get("private").unwrap_or(true));
    let tags_in_outage = table.get("tags_in_outage").unwrap_or(false);
    let timeout = table.timeout("timeout", Duration::from_secs(1));
    if address.is_some_and(|address| address.ip().is_unspecified()) {
        table.reject("listen", "this must be the address at which other nodes reach this one");
    } else if address.is_some() && !table.has("tls_dir") {
        table.reject("tls_dir", "peers need a directory with ca.crt, tls.crt and tls.key");
    } else if !table.has("listen") && address.is_none() && !members.is_empty() {
        table.reject("listen", "peers need an address to listen on");
    }
    Some(Settings {
        address: address?,
        members,
        zone,
        tls_dir: tls_dir?,
        private,
        tags_in_outage,
        timeout,
        tuning,
    })
}
