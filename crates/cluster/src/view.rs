//! The cluster view: what the `--cluster` commands show.
//!
//! ```text
//! Viewer ──kubeconfig──▶ API server ──token──▶ guard ──mutual TLS──▶ each node's peer port
//! ```
//!
//! The user's own credential ends at the API server, whose proxy lets the role reach one port of one Service. That
//! port is open to the cluster's network too, so the guard also wants a short-lived [`token`] that only the role
//! can get. Nodes are shown no token, and make no call to the API server for any of this.

mod answers;
mod collector;
mod dial;
mod findings;
mod gateway;
mod holdings;
mod inventory;
mod nodes;
mod prerequisites;
mod report;
mod token;
mod totals;
mod viewer;

pub use self::{
    findings::Findings,
    gateway::{Settings, serve},
    prerequisites::{NodeInfo, Prerequisites},
    report::*,
    viewer::{Viewer, ViewerError},
};
