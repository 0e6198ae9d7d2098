//! The proxy among real programs: containerd, skopeo, docker-registry, and file systems that fail.
//!
//! They need root and the programs of `tests/lab/install.sh --extras`, so `cargo test --workspace` leaves them
//! out; `cargo test --test real` runs them. Each test seals itself in network and mount namespaces of its own.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod accounts;
mod bucket;
mod cast;
mod containerd_config;
mod crio;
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
mod slow_disk;
mod slow_write;
mod stacks;
mod stock;
mod unpacking;
mod watchdog;

use nearpull_testkit::real::{Puller, Release};

use self::cast::*;

const PULLERS: &[Puller] = &[Puller::NewSkopeo, Puller::OldSkopeo];
const NEWEST: Release = Release::V2;
