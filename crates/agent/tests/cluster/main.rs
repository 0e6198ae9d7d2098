//! The agent, the guard and `await` against a mock API server and a scripted daemon.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a broken fixture should stop its test")]

mod api;
mod awaiting;
mod daemon;
mod guard;
mod host;
mod lists;
mod peers;
mod prefetch;
mod rollouts;
mod serve;
mod taint;
mod world;
