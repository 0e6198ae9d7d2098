//! nearpull's Kubernetes side: the [`agent`] on each node, the cluster's [`guard`], [`awaiter`] and [`cleanup`].
//!
//! No pull depends on anything here. All state lives in the API server or the daemon and is reconciled from what
//! they say now, so any of these may be killed at any instant.

pub mod agent;
mod api;
pub mod awaiter;
mod backoff;
mod bypass;
mod certificates;
pub mod cleanup;
mod condition;
mod follow;
pub mod guard;
mod list;
pub mod membership;
mod name;
mod node;
mod placement;
mod pod;
mod selector;
mod taint;
pub mod view;

pub use api::{Cluster, Error, Target};
pub use list::ListPattern;
pub use name::ObjectName;
pub use selector::Selector;
pub use taint::{Deadlines, TaintKey};
