//! The `[runtime]` section: how `install` and the agent point the container runtime at nearpull.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
};

use nearpull_node::{Runtime, Settings, Version};

use super::{Table, Value};

pub fn read(mut table: Table<'_>, listen: &[SocketAddr]) -> Settings {
    let default = Settings::default();
    Settings {
        runtime: table.get("kind").unwrap_or(default.runtime),
        mirror: dialled(listen).unwrap_or(default.mirror),
        certificate: None,
        host_root: table.path("host_root").unwrap_or(default.host_root),
        hosts_dir: table.path("hosts_dir").map(absolute),
        containerd_config: table.path("containerd_config").map(absolute),
        containerd_version: table.get("containerd_version"),
        registries: table.list("registries").unwrap_or(default.registries),
        direct: table.list("direct").unwrap_or_default(),
        export_dir: table.path("export_dir"),
        mounted: table.paths("mounted").unwrap_or_default(),
    }
}

fn absolute(path: PathBuf) -> PathBuf {
    std::path::absolute(&path).unwrap_or(path)
}

/// The listener that a runtime on this machine should dial: on loopback, and IPv4, where there is a choice.
pub fn dialled(listen: &[SocketAddr]) -> Option<SocketAddr> {
    let addresses = listen.iter().map(|address| match address {
        SocketAddr::V4(any) if any.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, any.port()).into(),
        SocketAddr::V6(any) if any.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, any.port()).into(),
        exact => *exact,
    });
    addresses.min_by_key(|address| (!address.ip().is_loopback(), address.is_ipv6()))
}

impl Value for Runtime {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }
}

impl Value for Version {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runtime_is_given_a_literal_loopback_address() {
        for (listen, expected) in [
            (&["[::1]:7439", "127.0.0.1:7439"][..], "127.0.0.1:7439"),
            (&["198.51.100.1:80", "[::]:81"], "[::1]:81"),
            (&["0.0.0.0:82"], "127.0.0.1:82"),
        ] {
            let listen: Vec<SocketAddr> = listen.iter().map(|address| address.parse().unwrap()).collect();
            assert_eq!(dialled(&listen), expected.parse().ok());
        }
    }
}
