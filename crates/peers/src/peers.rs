//! This node among its peers: its certificate, its probes, and its calls.

pub(crate) mod all_nodes;
pub(crate) mod coordinator;
use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use http::{HeaderMap, HeaderValue, header};
use nearpull_oci::Name;
use nearpull_upstream::{Error, ExpiringMap, PeerFiles, PeerLink, SingleFlight, Tuning};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};
use tracing::{debug, info, warn};

use crate::{
    Member,
    member_list::MemberList,
    peers::all_nodes::NonMembers,
    peers::coordinator::Coordinator,
    wire::{self, Ping, Pong, Standing, Subject, Time},
};

const PROBES_AT_ONCE: usize = 32;
/// A peer that has been silent this long during a call or a transfer is probed.
const SILENCE: Duration = Duration::from_millis(300);
const TICK: Duration = Duration::from_millis(250);
const RELOAD_EVERY: Duration = Duration::from_secs(1);
/// A pull in a process's first instant gives the first probes this long from the start, and no pull ever longer.
const FIRST_PROBES: Duration = Duration::from_millis(250);
const REPOSITORIES: usize = 1024;
const LONGEST_REPLY: usize = 1 << 20;

#[derive(Debug, Clone)]
pub struct Settings {
    /// Where the others reach this node.
    pub address: SocketAddr,
    pub members: Vec<SocketAddr>,
    pub zone: Option<String>,
    pub tls_dir: PathBuf,
    /// Whether private images cross between nodes.
    pub private: bool,
    /// Whether a peer's word is taken for what a tag meant, while the registry gives none.
    pub tags_in_outage: bool,
    /// A peer that takes longer than this over a probe is down. The other waits for peers follow from it.
    pub timeout: Duration,
    pub tuning: Tuning,
}

#[derive(Debug, Clone)]
pub struct Status {
    pub address: SocketAddr,
    /// When this node's certificate expires, or why it has none.
    pub certificate: Result<Option<SystemTime>, String>,
    pub members: Vec<Member>,
}

pub struct Peers {
    pub(crate) settings: Settings,
    started: (Instant, Time),
    zone: Mutex<Option<String>>,
    link: Mutex<Result<Arc<PeerLink>, String>>,
    pub(crate) member_list: watch::Sender<MemberList>,
    /// It has a receiver for each caller that waits for the whole list.
    non_members: watch::Sender<NonMembers>,
    probes: SingleFlight<SocketAddr, ()>,
    pub(crate) coordinator: Coordinator,
    pub(crate) likely_holders: ExpiringMap<Name, Vec<SocketAddr>>,
    /// This node's own downloads. The standing is absent while a coordinator is being asked.
    pub(crate) downloads: Mutex<HashMap<Subject, watch::Receiver<Option<Standing>>>>,
}

pub(crate) fn now() -> Time {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as Time
}

impl Peers {
    pub fn new(settings: Settings) -> Arc<Self> {
        let mut member_list = MemberList::default();
        member_list.set(settings.members.iter().copied());
        Arc::new(Self {
            started: (Instant::now(), now()),
            zone: Mutex::new(settings.zone.clone()),
            link: Mutex::new(Err("it has not been read yet".into())),
            member_list: watch::Sender::new(member_list),
            non_members: watch::Sender::default(),
            probes: SingleFlight::default(),
            coordinator: Coordinator::default(),
            likely_holders: ExpiringMap::new(REPOSITORIES),
            downloads: Mutex::default(),
            settings,
        })
    }

    pub fn shares_private(&self) -> bool {
        self.settings.private
    }

    pub fn link(&self) -> Result<Arc<PeerLink>, Error> {
        self.link.lock().clone().map_err(|problem| Error::Misconfigured(problem.into()))
    }

    pub(crate) fn zone(&self) -> Option<String> {
        self.zone.lock().clone()
    }

    pub fn status(&self) -> Status {
        let certificate = self.link.lock().clone().map(|link| link.expires);
        Status { address: self.settings.address, certificate, members: self.member_list.borrow().members() }
    }

    /// Replaces all members but those of the configuration, and gives their first probes a moment.
    pub async fn set_members(&self, zone: Option<String>, members: Vec<SocketAddr>, others: NonMembers) {
        *self.zone.lock() = self.settings.zone.clone().or(zone);
        self.member_list.send_modify(|member_list| {
            member_list.set(BTreeSet::from_iter(members.into_iter().chain(self.settings.members.clone())));
            member_list.non_members = others.addresses.len().saturating_add(others.unlisted);
        });
        self.non_members.send_replace(others);

        // A new node's taint waits for this, so neither a dead member nor a missing certificate may hold it up.
        let mut member_list = self.member_list.subscribe();
        let _ = timeout(FIRST_PROBES, member_list.wait_for(MemberList::is_settled)).await;
        if self.link().is_ok() {
            let is_known = |member_list: &MemberList| {
                member_list.is_settled() || !member_list.usable(self.settings.address).is_empty()
            };
            let _ = timeout(self.settings.timeout, member_list.wait_for(is_known)).await;
        }
    }

    /// The members that may coordinate, with when they started.
    pub(crate) fn usable(&self) -> Vec<(SocketAddr, Time)> {
        self.member_list.borrow().usable(self.settings.address)
    }

    /// Whether any peer can be reached.
    pub async fn any_reachable(&self) -> bool {
        let _ = timeout_at(
            self.started.0 + FIRST_PROBES,
            self.member_list.subscribe().wait_for(MemberList::is_settled),
        )
        .await;
        !self.usable().is_empty()
    }

    /// Keeps the certificate loaded and the members probed. It never ends.
    pub fn run(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            tokio::join!(self.keep_certificate(), self.keep_probing());
        })
    }

    async fn keep_certificate(&self) {
        let mut loaded = None;
        loop {
            let dir = self.settings.tls_dir.clone();
            let files = tokio::task::spawn_blocking(move || PeerFiles::read(&dir)).await;
            let files = files.map_err(Error::broken).flatten().map_err(|error| error.to_string());
            if loaded.as_ref() != Some(&files) {
                let link =
                    |files| PeerLink::new(files, self.settings.tuning).map_err(|error| error.to_string());
                self.install(files.as_ref().map_err(Clone::clone).and_then(link));
                loaded = Some(files);
            }
            sleep(RELOAD_EVERY).await;
        }
    }

    fn install(&self, new: Result<PeerLink, String>) {
        let mut link = self.link.lock();
        match new {
            Ok(new) => {
                info!("loaded the peer certificate");
                *link = Ok(Arc::new(new));
            }
            // Its files are not replaced in one step everywhere.
            Err(problem) if link.is_ok() => warn!(problem, "keeping the previous peer certificate"),
            Err(problem) => {
                info!(problem, "no peers until there is a certificate");
                *link = Err(problem);
            }
        }
        drop(link);
        self.member_list.send_modify(|member_list| member_list.recheck_down(None));
    }

    async fn keep_probing(self: &Arc<Self>) {
        let (mut probes, mut changes) = (FuturesUnordered::new(), self.member_list.subscribe());
        loop {
            if self.link().is_ok() {
                self.member_list.send_if_modified(|member_list| {
                    probes.extend(
                        member_list
                            .take_due(PROBES_AT_ONCE - probes.len())
                            .into_iter()
                            .map(|peer| self.probe(peer)),
                    );
                    false
                });
            }
            tokio::select! {
                Some(_) = probes.next() => {}
                _ = changes.changed() => {}
                () = sleep(TICK) => {}
            }
        }
    }

    async fn probe(self: &Arc<Self>, peer: SocketAddr) -> Result<(), Error> {
        let peers = self.clone();
        let probe = move || async move {
            // A connection kept open to every member would be most of a large cluster's memory.
            let limit = peers.settings.timeout;
            let close = HeaderMap::from_iter([(header::CONNECTION, HeaderValue::from_static("close"))]);
            let ping = Ping { from: peers.settings.address, protocol: wire::PROTOCOL };
            let pong = timeout(limit, peers.post(peer, wire::PING, close, &ping)).await;
            let pong: Result<Pong, Error> = pong.unwrap_or_else(|_| Err(Error::timeout(peer, limit)));
            peers.member_list.send_modify(|member_list| {
                if member_list
                    .note(peer, pong.clone().map(|pong| pong.started).map_err(|error| error.to_string()))
                {
                    debug!(%peer, "a peer has stopped answering");
                    // Perhaps it is this node that is cut off.
                    member_list.recheck_some(PROBES_AT_ONCE);
                }
            });
            pong.map(drop)
        };
        self.probes.share(peer, probe).await
    }

    pub fn answer_ping(&self, ping: &Ping) -> Pong {
        self.member_list.send_modify(|member_list| member_list.recheck_down(Some(ping.from)));
        Pong { started: self.started.1, protocol: wire::PROTOCOL }
    }

    /// Waits for `work`, which waits for `peer`, but only as long as that answers probes.
    pub async fn watching<T>(
        self: &Arc<Self>,
        peer: SocketAddr,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let lost = async {
            loop {
                sleep(SILENCE).await;
                if let Err(error) = self.probe(peer).await {
                    return error;
                }
            }
        };
        tokio::select! {
            biased;
            result = work => result,
            error = lost => Err(error),
        }
    }

    /// Has a peer that has just failed probed now, so that the next pull knows.
    pub(crate) fn doubt(self: &Arc<Self>, peer: SocketAddr) {
        let peers = self.clone();
        tokio::spawn(async move { peers.probe(peer).await });
    }

    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        peer: SocketAddr,
        route: &str,
        message: &impl Serialize,
        limit: Duration,
    ) -> Result<T, Error> {
        let reply = timeout(limit, self.post(peer, route, HeaderMap::new(), message)).await;
        reply.unwrap_or_else(|_| Err(Error::timeout(peer, limit)))
    }

    pub(crate) async fn post<T: DeserializeOwned>(
        &self,
        peer: SocketAddr,
        route: &str,
        headers: HeaderMap,
        message: &impl Serialize,
    ) -> Result<T, Error> {
        let body = serde_json::to_vec(message).map_err(Error::broken)?;
        let reply = self.link()?.post(peer, route, headers, body.into()).await?.bytes(LONGEST_REPLY).await?;
        serde_json::from_slice(&reply).map_err(|error| Error::broken(format_args!("{peer}: {error}")))
    }
}
