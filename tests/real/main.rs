//! The proxy among real programs: containerd, skopeo, docker-registry, and file systems that fail.
//!
//! They need root and the programs of `tests/lab/install.sh --extras`, so `cargo test --workspace` leaves them
//! out; `cargo test --test real` runs them. Each test seals itself in network and mount namespaces of its own.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod accounts;
mod bucket;
mod containerd_config;
mod crio_reload;
mod defaults;
mod disks;
mod fallback;
mod layers;
mod loopback_tls;
mod mirror;
mod monitoring;
mod never_worse;
mod private;
mod pulls;
mod quirks;
mod same_image;
mod slow_write;
mod unpacking;
mod watchdog;

use nearpull_testkit::{
    Daemon, Random, Setup,
    real::{Containerd, Sandbox},
};

const HOST: &str = "registry.test";
const APP: &str = "team/app";
const IMAGE: &str = "registry.test/team/app:v1";
/// A closed port of the sandbox.
const NOWHERE: &str = "http://127.0.0.1:1";

/// Generates the same cases on every run, unless the variable `SEED` asks for others.
fn seeded(seed: u64) -> Random {
    Random::new(seed + 100 * std::env::var("SEED").map_or(0, |text| text.parse::<u64>().unwrap()))
}

fn nearpull(registry_url: &str) -> Setup {
    Setup::new(env!("CARGO_BIN_EXE_nearpull"))
        .set("upstream.connect_timeout", "1m")
        .set("watchdog", "10m")
        .set("cache.min_free", "1MiB")
        .set_for(HOST, "url", registry_url)
}

/// A runtime with an empty store, whose fallback is a closed port: what it pulls came through nearpull.
fn containerd_behind(sandbox: &Sandbox, daemon: &Daemon) -> Containerd {
    let containerd = Containerd::start(sandbox);
    containerd.route(HOST, Some(daemon.address()), NOWHERE);
    containerd
}
