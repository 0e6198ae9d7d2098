//! nearpull's Kubernetes side: what the agent reads and writes there, and the cluster's [`guard`], [`awaiter`] and [`cleanup`].
//!
//! No pull depends on anything here. All state lives in the API server or the proxy and is reconciled from what
//! they say now, so any of these may be killed at any instant.

pub mod api;
pub mod awaiter;
pub mod bypass;
mod certificates;
pub mod cleanup;
pub mod condition;
pub mod follow;
pub mod guard;
pub mod list;
pub mod membership;
mod name;
pub mod node;
pub mod placement;
pub mod pod;
pub mod rollout;
mod selector;
pub mod taint;
pub mod view;
pub mod workload;

pub use api::{Cluster, Error, Target};
pub use list::ListPattern;
pub use name::ObjectName;
pub use selector::Selector;
pub use taint::{Deadlines, TaintKey};
