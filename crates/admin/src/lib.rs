//! The proxy's admin API: JSON over HTTP/1.1 on a Unix socket in the cache directory.
//!
//! [`route`] says what each call means. An old and a new version meet on this socket during every upgrade, so
//! unknown fields are ignored, and a field added later needs a default.

mod bucket;
mod client;
mod finding;
pub mod inspect;
mod prefetch;
mod pulls;
pub mod route;
mod status;
mod unpacking;
mod wire;

use std::path::{Path, PathBuf};

pub use bucket::{BucketProblem, BucketStatus};
pub use client::{Client, Error, Pulls, Warming, probe};
pub use finding::{Finding, Level};
pub use prefetch::*;
pub use pulls::*;
pub use status::*;
pub use unpacking::*;
pub use wire::*;

/// Where the proxy that uses `cache_dir` listens.
pub fn socket_path(cache_dir: &Path) -> PathBuf {
    cache_dir.join("run/admin.sock")
}
