//! What tests and benchmarks put around nearpull: a scripted [`Registry`] behind it, a [`Client`] before it,
//! and a [`Daemon`] that runs the real binary.
//!
//! The kit shares no code with the product, so that a mistake cannot cancel itself out. It blocks, with a
//! thread a connection, so it works with or without an async runtime. Servers listen only on addresses of
//! the caller's own, and stop when dropped. A wait that outlasts [`PATIENCE`] panics, and so does a
//! registry that is dropped with a scripted fault that never fired.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a panic is how a test fails")]

mod archive;
mod blob;
mod bucket;
mod client;
mod daemon;
mod headers;
mod image;
mod kubernetes;
mod layer;
mod listener;
mod process;
mod proxy;
mod random;
pub mod real;
mod registry;
mod tls;
mod wait;

pub use archive::{Dialect, TarEntry, tar};
pub use blob::Blob;
pub use bucket::{Bucket, BucketFault, BucketRequest};
pub use client::{Answer, Call, Client, Connection, Pull, Response, Runtime};
pub use daemon::{Daemon, Setup};
pub use headers::{Headers, basic};
pub use image::{Image, Manifest, media};
pub use kubernetes::{Kubernetes, SimulatedNode};
pub use layer::{Compression, Layer};
pub use listener::Port;
pub use process::{Finish, Process, Signal};
pub use proxy::Proxy;
pub use random::Random;
pub use registry::{Auth, Excess, Fault, Kind, Options, Quirk, Registry, Reply, Request, When};
pub use tls::{Authority, Identity};
pub use wait::{Gate, PATIENCE, eventually, in_parallel};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
