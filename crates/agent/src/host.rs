//! The loop that keeps the proxy informed and the runtime's mirror config in place. It needs no API server.

use std::{
    collections::BTreeSet,
    fs::{File, TryLockError},
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use nearpull_admin::{Client, Error, Failure, FailureKind, Hello, ImageState, Membership};
use nearpull_node::Version;
use nearpull_store::loopback;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::{
    facts::{Facts, Host, SharedFacts},
    heartbeat::LoopHeartbeat,
    settings::Settings,
};

const PERIOD: Duration = Duration::from_secs(2);
/// The period while waiting for something that is about to start, and for how long that lasts.
const STARTUP_PERIOD: Duration = Duration::from_millis(10);
const STARTUP_FOR: Duration = Duration::from_secs(30);
/// The kubelet starts the proxy after the agent, so for this long its absence is no problem.
const PROXY_DUE: Duration = Duration::from_secs(5);
/// How long a starting agent waits to hear of the off switch before it touches the mirror config.
const SWITCH_WAIT: Duration = Duration::from_secs(2);
/// How long a new node waits for the members, once the proxy and the API server have both answered.
const PEER_WAIT: Duration = Duration::from_secs(2);

/// How long the answer of `containerd --version` is used.
const VERSION_LIFETIME: Duration = Duration::from_secs(60);

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

/// A mount follows the directory and not its name, so only a new container can reach the new directory.
#[derive(Debug, thiserror::Error)]
#[error("the hosts directory was replaced on the node; exiting, so that the kubelet mounts the new one")]
pub struct HostsDirectoryReplaced;

pub async fn run(
    proxy: &Client,
    settings: &Settings,
    in_cluster: bool,
    shared: &SharedFacts,
    heartbeat: LoopHeartbeat,
) -> HostsDirectoryReplaced {
    let started = Instant::now();
    let is_mounted =
        || !settings.runtime.mounted.is_empty() && nearpull_node::can_write_hosts_dir(&settings.runtime);
    let was_mounted = is_mounted();
    let mut changes = shared.changes();
    if in_cluster {
        let _ = tokio::time::timeout(SWITCH_WAIT, shared.until(|facts| facts.bypass().is_some())).await;
    }
    let mut state = HostLoop {
        proxy,
        settings,
        shared,
        lock: None,
        started,
        is_entry_due: true,
        waiting_for_members: None,
        told: None,
        version: None,
        evicted_pinned_files: 0,
        logged: Vec::new(),
    };
    loop {
        heartbeat.beat();
        if was_mounted && !is_mounted() {
            return HostsDirectoryReplaced;
        }
        let is_active = state.try_become_active();
        shared.set(|facts| &mut facts.is_active, is_active);
        if is_active {
            let host = state.turn().await;
            shared.set(|facts| &mut facts.host, host);
        }
        let is_starting = started.elapsed() < STARTUP_FOR && {
            let facts = shared.read();
            facts.host.proxy.is_none() || (facts.node.is_some() && !facts.host.peers_settled)
        };
        changes.next_or(if is_starting { STARTUP_PERIOD } else { PERIOD }).await;
    }
}

struct HostLoop<'a> {
    proxy: &'a Client,
    settings: &'a Settings,
    shared: &'a SharedFacts,
    lock: Option<File>,
    started: Instant,
    /// Whether the mirror entry has yet to be written for the first time.
    is_entry_due: bool,
    waiting_for_members: Option<Instant>,
    /// The members that an instance of the proxy has been given.
    told: Option<(String, Membership)>,
    /// What this machine's containerd last said, and when.
    version: Option<(Option<Version>, Instant)>,
    evicted_pinned_files: u64,
    logged: Vec<String>,
}

impl HostLoop<'_> {
    /// Whether this is the node's only working agent. During an upgrade the new one waits for the old to exit,
    /// or two that are set up differently would undo each other's work.
    fn try_become_active(&mut self) -> bool {
        if self.lock.is_some() {
            return true;
        }
        let path = nearpull_admin::socket_path(&self.settings.cache_dir).with_file_name("agent.lock");
        // With no proxy there may be no directory yet, and the taint's deadline must run all the same.
        let Ok(file) = File::options().append(true).create(true).open(path) else { return true };
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return false;
        }
        self.lock = Some(file);
        true
    }

    async fn turn(&mut self) -> Host {
        let (before, switch) = {
            let facts = self.shared.read();
            (facts.host.clone(), facts.bypass())
        };
        let mut host =
            Host { bypass: switch.unwrap_or(before.bypass), proxy: None, problems: Vec::new(), ..before };
        // The mirror entry is removed first, since a proxy that hangs may be the reason for the off switch.
        if switch == Some(true) {
            self.set_mirror(&mut host).await;
        }
        match self.update_proxy(switch, &mut host).await {
            Ok(()) if switch != Some(true) => self.set_mirror(&mut host).await,
            Ok(()) => {}
            Err(error) => {
                if switch == Some(false) && self.is_entry_due && self.is_port_closed().await {
                    self.set_mirror(&mut host).await;
                }
                if !matches!(error, Error::Connect { .. }) || self.started.elapsed() >= PROXY_DUE {
                    host.problems.push(error.to_string());
                }
            }
        }

        if host.bypass != before.bypass {
            info!("the off switch is {}", if host.bypass { "on: pulls go direct" } else { "off again" });
        }
        if host.proxy.is_some() && before.proxy.is_none() {
            info!("the proxy answers at {}", self.settings.runtime.mirror);
        }
        let listed = self.shared.read().list_mistakes().cloned().collect::<Vec<_>>();
        let problems = [host.problems.clone(), listed].concat();
        problems
            .iter()
            .filter(|problem| !self.logged.contains(problem))
            .for_each(|problem| warn!("{problem}"));
        self.logged = problems;
        host
    }

    /// The runtime passes over a closed port at once, so the entry can be in place before the proxy listens.
    /// Whatever else holds the port could hold up each request of a pull by its silence.
    async fn is_port_closed(&self) -> bool {
        let answer = nearpull_admin::probe(self.settings.runtime.mirror).await;
        matches!(answer, Err(Error::Connect { cause, .. }) if cause.kind() == ErrorKind::ConnectionRefused)
    }

    async fn update_proxy(&mut self, switch: Option<bool>, host: &mut Host) -> Result<(), Error> {
        let hello = self.proxy.hello().await?;
        // While the API server is silent, the switch stays as the proxy remembers it.
        host.bypass = switch.unwrap_or(hello.bypass);
        if host.bypass != hello.bypass {
            self.proxy.set_bypass(host.bypass).await?;
        }
        // The admin socket shows that the process runs. The address that the runtime is given must answer too.
        let mirror = self.settings.runtime.mirror;
        if !hello.listen.iter().any(|address| address.port() == mirror.port()) {
            return Err(Error::Protocol(format!("it listens on {:?}, not on {mirror}", hello.listen)));
        }
        nearpull_admin::probe(mirror).await?;
        host.proxy = Some(hello.instance.clone());

        host.wants_everyone = hello.wants_everyone;
        let knows_members = self.tell_members(&hello).await.unwrap_or_else(|error| {
            host.problems.push(format!("cannot give the proxy its peers: {error}"));
            false
        });
        let is_overdue = self.shared.read().node.is_some()
            && self.waiting_for_members.get_or_insert_with(Instant::now).elapsed() >= PEER_WAIT;
        host.peers_settled |= knows_members || is_overdue;

        if hello.evicted_pinned_files != self.evicted_pinned_files {
            self.note_evictions().await?;
            self.evicted_pinned_files = hello.evicted_pinned_files;
        }
        let report = self.shared.read().report();
        if hello.agent.as_ref() != Some(&report)
            && let Err(error) = self.proxy.report(&report).await
        {
            host.problems.push(format!("cannot report to the proxy: {error}"));
        }
        Ok(())
    }

    /// An image that has lost a layer is no longer warm. It is not fetched again before its next refresh, since the
    /// disk has just been short of room.
    async fn note_evictions(&self) -> Result<(), Error> {
        let incomplete = self.proxy.status().await?.disk.incomplete_pins;
        self.shared.edit(|facts| {
            let warm = facts.images.iter_mut().filter(|(_, state)| **state == ImageState::Warm);
            for (_, state) in warm.filter(|(image, _)| incomplete.contains(image)) {
                let message = "it was evicted, since the disk is short of room".into();
                *state = ImageState::Failing(Failure { kind: FailureKind::NoRoom, message });
            }
            !incomplete.is_empty()
        });
        Ok(())
    }

    /// Says whether there is nothing more to wait for.
    async fn tell_members(&mut self, hello: &Hello) -> Result<bool, Error> {
        let (Some(listen), Some(_)) = (hello.peer_listen, &self.settings.policy.peer_service) else {
            return Ok(true);
        };
        let Some(membership) = membership(&self.shared.read(), listen.port()) else { return Ok(false) };
        let told = (hello.instance.clone(), membership);
        if self.told.as_ref() == Some(&told) {
            return Ok(!hello.wants_everyone || told.1.unlisted == 0);
        }
        // The proxy probes them now, and its next answer says whether it wants the other nodes too.
        self.proxy.set_members(&told.1).await?;
        let is_complete = told.1.unlisted == 0;
        self.told = Some(told);
        Ok(is_complete)
    }

    async fn containerd_version(&mut self) -> Option<Version> {
        let of_node = self.shared.read().node.as_ref().and_then(|node| node.runtime.parse().ok());
        if let Some(version) = self.settings.runtime.containerd_version.or(of_node) {
            return Some(version);
        }
        if self.version.is_none_or(|(_, asked)| asked.elapsed() >= VERSION_LIFETIME) {
            let runtime = self.settings.runtime.clone();
            let version = tokio::task::spawn_blocking(move || Version::installed(&runtime)).await;
            self.version = Some((version.ok().flatten(), Instant::now()));
        }
        self.version?.0
    }

    async fn set_mirror(&mut self, host: &mut Host) {
        self.is_entry_due = false;
        let containerd_version = self.containerd_version().await;
        let mut runtime = nearpull_node::Settings { containerd_version, ..self.settings.runtime.clone() };
        let (cache_dir, bypass) = (self.settings.cache_dir.clone(), host.bypass);
        let apply = move || {
            if bypass {
                return nearpull_node::remove(&runtime).map_err(|error| error.to_string());
            } else if runtime.runtime != nearpull_node::Runtime::External {
                let identity = loopback::identity(&cache_dir, runtime.mirror.ip());
                runtime.certificate = Some(identity.map_err(|error| error.to_string())?.certificate);
            }
            nearpull_node::ensure(&runtime).map_err(|error| error.to_string())
        };
        let outcome = tokio::task::spawn_blocking(apply).await;
        match outcome.unwrap_or_else(|error| Err(error.to_string())) {
            Ok(report) => {
                report.changes.iter().for_each(|change| info!("{change}"));
                host.problems
                    .extend(report.findings.iter().map(|finding| format!("{finding}: {}", finding.fix())));
                host.mirror_in_place = !host.bypass;
                host.mirror_ignored = report.findings.iter().any(|finding| finding.is_blocking());
            }
            Err(error) => {
                host.problems.push(error);
                host.mirror_in_place = false;
            }
        }
    }
}

fn membership(facts: &Facts, port: u16) -> Option<Membership> {
    let (known, node) = facts.members.as_ref().zip(facts.node.as_ref())?;
    let with_port = |nodes: &BTreeSet<IpAddr>| nodes.iter().map(|ip| SocketAddr::new(*ip, port)).collect();
    Some(Membership {
        zone: node.labels.get(ZONE_LABEL).cloned(),
        members: with_port(&known.oldest),
        others: with_port(&known.others),
        unlisted: known.unlisted,
    })
}
