//! The names and the proxy that most tests use.

use nearpull_testkit::{
    Daemon, Random, Setup,
    real::{Containerd, Sandbox},
};

pub const HOST: &str = "registry.test";
pub const APP: &str = "team/app";
pub const IMAGE: &str = "registry.test/team/app:v1";
/// A closed port of the sandbox.
pub const NOWHERE: &str = "http://127.0.0.1:1";

/// Generates the same cases on every run, unless the variable `SEED` asks for others.
pub fn seeded(seed: u64) -> Random {
    Random::new(seed + 100 * std::env::var("SEED").map_or(0, |text| text.parse::<u64>().unwrap()))
}

pub fn nearpull(registry_url: &str) -> Setup {
    Setup::new(env!("CARGO_BIN_EXE_nearpull"))
        .set("upstream.connect_timeout", "1m")
        .set("watchdog", "10m")
        .set("cache.min_free", "1MiB")
        .set_for(HOST, "url", registry_url)
}

/// A runtime with an empty store, whose fallback is a closed port: what it pulls came through nearpull.
pub fn containerd_behind(sandbox: &Sandbox, daemon: &Daemon) -> Containerd {
    let containerd = Containerd::start(sandbox);
    containerd.route(HOST, Some(daemon.address()), NOWHERE);
    containerd
}
