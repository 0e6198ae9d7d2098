//! `[agent]`.

use std::time::Duration;

use nearpull_agent::Policy;
use nearpull_cluster::{Deadlines, ObjectName, TaintKey};

use super::{Table, Value};

const SHORTEST_REFRESH: Duration = Duration::from_secs(1);

pub fn read(mut table: Table<'_>) -> Policy {
    let defaults = Policy::default();
    let warm_refresh = table.get("warm_refresh").unwrap_or(defaults.warm_refresh);
    if warm_refresh < SHORTEST_REFRESH {
        table.reject("warm_refresh", "this must be at least 1s");
    }
    let socket = table.path("runtime_socket").unwrap_or_else(|| "/run/containerd/containerd.sock".into());
    Policy {
        warm_namespaces: table.list("warm_namespaces").unwrap_or_default(),
        warm_refresh,
        runtime_socket: table.get("warm_runtime").unwrap_or(false).then_some(socket),
        taint_key: table.get("taint_key").unwrap_or_default(),
        deadlines: Deadlines {
            stall: table.get("taint_stall_timeout").unwrap_or(defaults.deadlines.stall),
            total: table.get("taint_timeout").unwrap_or(defaults.deadlines.total),
        },
        taint_while_warming: table.get("taint_while_warming").unwrap_or(false),
        peer_service: table.get("peer_service"),
    }
}

impl Value for TaintKey {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }
}

impl Value for ObjectName {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }
}
