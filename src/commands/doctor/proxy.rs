//! The process, its listener, and what it knows of the cluster.

use std::{io::ErrorKind, net::SocketAddr};

use nearpull_admin::{Client, Error, ImageState, Peers, Status};

use super::{Check, Finding};
use crate::{
    commands::table::{count, from_now, now},
    config::{Config, dialled},
};

const PROXY: Check = Check("daemon");
const LISTENER: Check = Check("listener");
const PEERS: Check = Check("peers");
const WARM: Check = Check("warm");
const PROBES: usize = 5;
/// In seconds. The guard renews the peers' certificate long before.
const EXPIRES_SOON: u64 = 7 * 86_400;

pub struct Proxy {
    pub status: Status,
    /// Where a runtime reaches it.
    pub address: SocketAddr,
}

pub async fn examine(config: &Config) -> (Vec<Finding>, Option<Proxy>) {
    let configured = config.runtime.mirror;
    let status = match Client::new(&config.cache_dir).status().await {
        Ok(status) => status,
        Err(error) => return (without_proxy(&error, configured).await, None),
    };
    let Status { version, commit, started, .. } = &status;
    let mut findings = vec![PROXY.ok(format_args!("{version} ({commit}), started {}", from_now(*started)))];
    if status.bypass {
        findings.push(PROXY.warn(
            "the off switch is on, so pulls go to their registries",
            "remove the node's label nearpull/bypass, or the ConfigMap nearpull-bypass",
        ));
    }

    let address = dialled(&status.listen).unwrap_or(configured);
    findings.push(match probe(address).await {
        Ok(()) => LISTENER.ok(format_args!("{address} answers")),
        Err(error) => LISTENER.fail(
            format_args!("{address}: {error}"),
            "restart the proxy, and see that no firewall rule covers that address",
        ),
    });
    if address.port() != configured.port() {
        findings.push(LISTENER.warn(
            format_args!(
                "the configuration names {configured}, which `nearpull install` would give the runtime"
            ),
            format_args!("set listen = [\"{address}\"], and give every command the same --config"),
        ));
    }
    (findings, Some(Proxy { status, address }))
}

/// A busy node may miss one deadline.
async fn probe(address: SocketAddr) -> Result<(), Error> {
    for _ in 1..PROBES {
        match nearpull_admin::probe(address).await {
            Err(Error::Timeout(_)) => {}
            answer => return answer,
        }
    }
    nearpull_admin::probe(address).await
}

async fn without_proxy(error: &Error, address: SocketAddr) -> Vec<Finding> {
    let (listener, fix) = match probe(address).await {
        Ok(()) => {
            (LISTENER.ok(format_args!("{address} answers")), "pass the proxy's own --config or --cache-dir")
        }
        Err(Error::Connect { .. }) => (
            LISTENER.note(format_args!("{address} is closed, so the runtime pulls from the registry")),
            "start `nearpull serve`; in Kubernetes, read the log of this node's pod",
        ),
        Err(error) => (
            LISTENER.fail(
                format_args!("what holds {address} does not serve, and can hang every pull: {error}"),
                format_args!("find it with `ss -ltnp sport = :{}` on the node, and stop it", address.port()),
            ),
            "free the port, and start `nearpull serve`",
        ),
    };
    let is_denied =
        matches!(error, Error::Connect { cause, .. } if cause.kind() == ErrorKind::PermissionDenied);
    vec![
        PROXY.fail(error, if is_denied { "run this as root, or as the proxy's user" } else { fix }),
        listener,
    ]
}

pub fn of_cluster(status: &Status) -> Vec<Finding> {
    let listed = status.agent.iter().flat_map(|agent| &agent.images);
    let failing = listed.filter_map(|listed| match &listed.state {
        ImageState::Failing(failure) => Some(WARM.warn(
            format_args!("{}: {failure}", listed.image),
            format_args!("run `nearpull doctor {}`, or take it off the warm list", listed.image),
        )),
        _ => None,
    });
    status.peers.iter().flat_map(of_peers).chain(failing).collect()
}

/// Never a failure: without peers, pulls go to the registry.
fn of_peers(peers: &Peers) -> Vec<Finding> {
    let renew = "put a new one in peers.tls_dir; in Kubernetes the guard does, so read its log";
    if let Some(problem) = &peers.certificate_problem {
        return vec![PEERS.warn(format_args!("no peer is used without a certificate: {problem}"), renew)];
    }
    let certificate = peers.certificate_expires.map(|end| {
        let message = format!("the certificate ends {}", from_now(end));
        if end < now() + EXPIRES_SOON { PEERS.warn(message, renew) } else { PEERS.ok(message) }
    });
    let up = peers.members.iter().filter(|peer| peer.up).count();
    let tally = format!("{up} of {} up", count(peers.members.len() as u64, "peer"));
    let members = match peers.members.iter().find_map(|peer| Some((peer.address, peer.problem.as_ref()?))) {
        None if peers.members.is_empty() => PEERS.note("no other node is known"),
        None => PEERS.ok(tally),
        Some((address, problem)) => PEERS.warn(
            format_args!("{tally}; {address}, for one: {problem}"),
            format_args!("run doctor on that node, and see that nodes can reach port {}", address.port()),
        ),
    };
    certificate.into_iter().chain([members]).collect()
}
