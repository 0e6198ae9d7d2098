//! The settings that only `serve` acts on: its limits, its cache, and its further listeners.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use nearpull_cache::Rate;
use nearpull_oci::Repositories;
use nearpull_server::{PodSettings, Role};
use nearpull_store::Amount;

use super::{Table, Value};

const MINUTE: Duration = Duration::from_secs(60);
const PODS_PORT: u16 = 7441;
const METRICS_PORT: u16 = 7442;

#[derive(Debug)]
pub struct Proxy {
    /// All but the runtime's.
    pub listeners: Vec<(Role, SocketAddr)>,
    pub max_size: Amount,
    pub min_free: Amount,
    pub policy: nearpull_cache::Settings,
    pub connections: usize,
    pub idle_timeout: Duration,
    pub shutdown_grace: Duration,
    pub watchdog: Duration,
    pub pods: PodSettings,
    pub peer_bandwidth: Option<Rate>,
}

pub fn read(top: &mut Table<'_>, cache: &mut Table<'_>, peers: &mut Table<'_>) -> Proxy {
    let (mut limits, mut access, mut pods) = (top.table("limits"), top.table("access"), top.table("pods"));
    let pods_address = listen::<PODS_PORT>(&mut pods, "NEARPULL_PODS_LISTEN");
    let metrics_address = listen::<METRICS_PORT>(&mut top.table("metrics"), "NEARPULL_METRICS_LISTEN");
    let mut keep = top.table("keep");
    let pod_registries = Repositories::from(pods.list("registries").unwrap_or_default());
    if pods_address.is_some() && pod_registries.is_empty() {
        pods.reject("registries", "list the registries that pods may pull from, such as [\"docker.io\"]");
    }
    let listeners = [(Role::Pods, pods_address), (Role::Metrics, metrics_address)];
    Proxy {
        listeners: listeners.into_iter().filter_map(|(role, address)| Some((role, address?))).collect(),
        max_size: cache
            .variable("NEARPULL_CACHE_MAX_SIZE")
            .or(cache.get("max_size"))
            .unwrap_or(Amount::Bytes(20 << 30)),
        min_free: cache
            .variable("NEARPULL_CACHE_MIN_FREE")
            .or(cache.get("min_free"))
            .unwrap_or(Amount::Bytes(1 << 30)),
        policy: nearpull_cache::Settings {
            allowed_registries: top.list("allowed_registries").map(Repositories::from),
            keep: nearpull_cache::Keep {
                images: keep.list("images").unwrap_or_default().into(),
                private: keep.get("private").unwrap_or(false),
            },
            read_ahead: cache.get("read_ahead").unwrap_or(true),
            fills: limits.limit("fills", 256),
            pod_fills: pods.limit("fills", 32),
            bandwidth: limits.get("bandwidth"),
            public_ttl: access.get("public_ttl").unwrap_or(5 * MINUTE),
            credential_ttl: access.get("credential_ttl").unwrap_or(MINUTE),
        },
        connections: limits.limit("connections", 4096),
        idle_timeout: limits.timeout("idle_timeout", 2 * MINUTE),
        shutdown_grace: top.get("shutdown_grace").unwrap_or(Duration::from_secs(25)),
        watchdog: top.timeout("watchdog", Duration::from_secs(10)),
        peer_bandwidth: peers.get("bandwidth"),
        pods: PodSettings {
            registries: pod_registries,
            allowed_sources: pods.list("allowed_sources"),
            connections: pods.limit("connections", 512),
        },
    }
}

/// An address, or a bare IP for the listener's usual port.
struct Listen<const PORT: u16>(SocketAddr);

impl<const PORT: u16> Value for Listen<PORT> {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse::<IpAddr>().map(|ip| (ip, PORT).into()).or_else(|_| SocketAddr::parse(text)).map(Self)
    }
}

pub fn listen<const PORT: u16>(table: &mut Table<'_>, variable: &str) -> Option<SocketAddr> {
    table.variable(variable).or(table.get("listen")).map(|Listen::<PORT>(address)| address)
}
