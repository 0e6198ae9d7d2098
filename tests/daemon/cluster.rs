//! Daemons that are each other's peers.

use std::{fs, net::SocketAddr, path::PathBuf};

use nearpull_testkit::{Authority, Call, Daemon, Port, Registry, Setup, eventually};

use crate::scene::*;

pub struct Cluster {
    pub authority: Authority,
    pub ports: Vec<Port>,
}

impl Cluster {
    pub fn of(size: usize) -> Self {
        Self { authority: Authority::generate(), ports: (0..size).map(|_| Port::reserve()).collect() }
    }

    pub fn members(&self) -> Vec<SocketAddr> {
        self.ports.iter().map(Port::address).collect()
    }

    pub fn node(&self, index: usize, registry: &Registry) -> Setup {
        let setup = nearpull(registry);
        let tls_dir = certify(&setup, &self.authority);
        let members: Vec<String> = self.members().iter().map(ToString::to_string).collect();
        setup
            .set("peers.listen", &members[index])
            .set("peers.members", &members)
            .set("peers.tls_dir", tls_dir)
            .set("peers.timeout", NEVER)
    }

    pub fn start_with(&self, registry: &Registry, adjust: impl Fn(Setup) -> Setup) -> Vec<Daemon> {
        let nodes: Vec<Daemon> =
            (0..self.ports.len()).map(|index| adjust(self.node(index, registry)).start()).collect();
        nodes.iter().for_each(|node| wait_for_peers(node, nodes.len()));
        nodes
    }

    pub fn start(&self, registry: &Registry) -> Vec<Daemon> {
        self.start_with(registry, |setup| setup)
    }
}

pub fn certify(setup: &Setup, authority: &Authority) -> PathBuf {
    let identity = authority.issue("nearpull-peer");
    for (name, file) in [("ca.crt", authority.file()), ("tls.crt", identity.cert), ("tls.key", identity.key)]
    {
        setup.write(&format!("peer/{name}"), fs::read(file).unwrap());
    }
    setup.dir().join("peer")
}

pub fn count_peers(node: &Daemon, state: &str) -> usize {
    let page = Call::new(node.address(), "/metrics").get().text();
    let line =
        page.lines().find_map(|line| line.strip_prefix(&format!("nearpull_peers{{state=\"{state}\"}} ")));
    line.unwrap().parse().unwrap()
}

#[track_caller]
pub fn wait_for_peers(node: &Daemon, count: usize) {
    eventually("the peers are up", || count_peers(node, "up") == count);
}
