//! The tests of `tests/real` that concern runtimes for which there is no package: CRI-O, and containerd 2.2 and later.
//!
//! `CRIO=/path/to/crio CONTAINERD=/path/to/containerd cargo test --test latest` runs them. `ctr` lies beside containerd.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
#![allow(dead_code, unused_imports, reason = "the shared modules have helpers for other tests too")]

#[path = "../real/cast.rs"]
mod cast;
#[path = "../real/crio.rs"]
mod crio;
#[path = "../real/stacks.rs"]
mod stacks;
#[path = "../real/stock.rs"]
mod stock;

use nearpull_testkit::real::{Puller, Release};

use self::cast::*;

const PULLERS: &[Puller] = &[Puller::Crio];
const NEWEST: Release = Release::Given;
