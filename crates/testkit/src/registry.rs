//! A registry that behaves, until a test tells it how not to.

mod access;
mod catalog;
mod fault;
mod options;
mod quirk;
mod reply;
mod request;
mod routes;
mod script;
mod throttle;
mod transfers;
mod wire;

use std::{
    mem,
    net::SocketAddr,
    panic::Location,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use self::{
    access::Access,
    catalog::Catalog,
    script::{Rule, Script},
    throttle::Throttle,
    transfers::Transfers,
};
pub use self::{
    access::Auth,
    fault::{Fault, When},
    options::Options,
    quirk::Quirk,
    reply::Reply,
    request::{Kind, Request},
    transfers::Excess,
};
use crate::{Blob, Client, Image, KIB, Manifest, Port, eventually, listener::Listener};

/// The registry, its token service and its CDN, on a port each, with one script and one log.
///
/// Dropping it fails the test if a scripted fault has not fired.
pub struct Registry {
    state: Arc<State>,
    listeners: Mutex<Vec<Listener>>,
}

struct State {
    options: Options,
    api: Port,
    realm: Port,
    cdn: Port,
    catalog: Mutex<Catalog>,
    access: Mutex<Access>,
    script: Mutex<Script>,
    log: Mutex<Vec<Request>>,
    link: Option<Throttle>,
    /// Signed URLs of earlier epochs have expired.
    epoch: AtomicU64,
    transfers: Transfers,
}

impl State {
    fn url(&self, port: &Port) -> String {
        format!("{}://{}", if self.options.tls.is_some() { "https" } else { "http" }, port.address())
    }
}

impl Registry {
    /// Plain HTTP on loopback, open to all, as fast as it can go.
    pub fn start() -> Self {
        Self::with().start()
    }

    pub fn with() -> Options {
        Options::default()
    }

    fn new(options: Options) -> Self {
        let [api, realm, cdn] = [(); 3].map(|()| Port::reserve_on(options.ip));
        let state = State {
            api,
            realm,
            cdn,
            catalog: Mutex::default(),
            access: Mutex::default(),
            script: Mutex::default(),
            log: Mutex::default(),
            link: options.total_rate.map(Throttle::new),
            epoch: AtomicU64::new(0),
            transfers: Transfers::default(),
            options,
        };
        let registry = Self { state: Arc::new(state), listeners: Mutex::default() };
        registry.resume();
        registry
    }

    /// Closes every connection and refuses new ones. The ports stay reserved.
    pub fn stop(&self) {
        self.listeners.lock().clear();
    }

    pub fn resume(&self) {
        let listeners = [&self.state.api, &self.state.realm, &self.state.cdn].map(|port| {
            let state = self.state.clone();
            Listener::start(port, move |stream| wire::serve(&state, stream))
        });
        *self.listeners.lock() = listeners.into();
    }

    pub fn address(&self) -> SocketAddr {
        self.state.api.address()
    }

    pub fn realm_address(&self) -> SocketAddr {
        self.state.realm.address()
    }

    pub fn cdn_address(&self) -> SocketAddr {
        self.state.cdn.address()
    }

    pub fn url(&self) -> String {
        self.state.url(&self.state.api)
    }

    /// A client that goes straight to the registry.
    pub fn client(&self, repository: &str) -> Client {
        Client::new(self.address(), repository)
    }

    /// Adds an image, or moves the tag to it.
    pub fn push(&self, repository: &str, tag: &str, image: &Image) {
        for image in image.foreign.iter().chain([image]) {
            image.blobs().for_each(|blob| self.push_blob(repository, blob));
            self.push_manifest(repository, None, &image.manifest);
        }
        self.push_manifest(repository, Some(tag), image.root());
    }

    pub fn push_blob(&self, repository: &str, blob: &Blob) {
        self.state.catalog.lock().add_blob(repository, blob);
    }

    pub fn push_manifest(&self, repository: &str, tag: Option<&str>, manifest: &Manifest) {
        self.state.catalog.lock().add_manifest(repository, tag, manifest);
    }

    /// Adds a user, or changes the password. The password also serves as the user's OAuth refresh token.
    pub fn set_user(&self, user: &str, password: &str) {
        self.state.access.lock().set_user(user, password);
    }

    /// From now on only these users may read the repository, whatever tokens have been issued.
    pub fn make_private(&self, repository: &str, readers: &[&str]) {
        self.state.access.lock().make_private(repository, readers);
    }

    pub fn make_public(&self, repository: &str) {
        self.state.access.lock().make_public(repository);
    }

    /// An `Authorization` value with a new token, as the user would get it from the realm.
    pub fn bearer(&self, user: Option<&str>, repository: &str) -> String {
        format!(
            "Bearer {}",
            self.state.access.lock().issue(user, vec![format!("repository:{repository}:pull")])
        )
    }

    /// The challenge to a request that has no credential.
    pub fn challenge(&self, repository: &str) -> String {
        self.state.challenge(Some(repository))
    }

    pub fn expire_tokens(&self) {
        self.state.access.lock().expire_tokens();
    }

    pub fn expire_signed_urls(&self) {
        self.state.epoch.fetch_add(1, Ordering::SeqCst);
    }

    #[track_caller]
    pub fn once(&self, when: When, fault: Fault) {
        self.times(1, when, fault);
    }

    #[track_caller]
    pub fn always(&self, when: When, fault: Fault) {
        self.times(usize::MAX, when, fault);
    }

    /// A fault at an offset counts only responses that reach the offset.
    #[track_caller]
    pub fn times(&self, count: usize, when: When, fault: Fault) {
        self.state.script.lock().add(Rule { when, fault, left: count, unfired: Some(Location::caller()) });
    }

    /// Like [`Self::always`], for a request that a correct client is free never to make.
    pub fn if_asked(&self, when: When, fault: Fault) {
        self.state.script.lock().add(Rule { when, fault, left: usize::MAX, unfired: None });
    }

    /// Like [`Self::once`], for a fault drawn at random, which may lie where no request goes.
    pub fn at_most_once(&self, when: When, fault: Fault) {
        self.state.script.lock().add(Rule { when, fault, left: 1, unfired: None });
    }

    /// Drops every fault, and fails the test if one has not fired.
    pub fn behave(&self) {
        let script = mem::take(&mut *self.state.script.lock());
        script.assert_all_fired();
    }

    /// A request is logged before any of its response is sent.
    pub fn requests(&self, when: When) -> Vec<Request> {
        self.state.log.lock().iter().filter(|request| when.matches(request)).cloned().collect()
    }

    pub fn count(&self, when: When) -> usize {
        self.state.log.lock().iter().filter(|request| when.matches(request)).count()
    }

    #[track_caller]
    pub fn wait_for(&self, when: When) {
        eventually(&format!("the registry is asked for {when:?}"), || self.count(when.clone()) > 0);
    }

    /// Bytes of blobs handed to the network, by the registry and its CDN.
    pub fn bytes_sent(&self) -> u64 {
        self.state.transfers.read(|counts| counts.bytes.values().sum())
    }

    pub fn bytes_sent_of(&self, blob: &Blob) -> u64 {
        self.state.transfers.read(|counts| counts.bytes.get(blob.digest()).copied().unwrap_or(0))
    }

    /// The most blob responses that have been in progress at once.
    pub fn most_transfers(&self) -> usize {
        self.state.transfers.read(|counts| counts.most_running)
    }

    /// How many requests were turned away by [`Options::transfer_limit`].
    pub fn refused_transfers(&self) -> usize {
        self.state.transfers.read(|counts| counts.refused)
    }

    /// Waits until no byte of a blob has been sent for `quiet`, and returns [`Self::bytes_sent`]. A trickle
    /// counts as quiet.
    #[track_caller]
    pub fn wait_until_quiet(&self, quiet: Duration) -> u64 {
        let (mut sent, mut since) = (self.bytes_sent(), Instant::now());
        eventually("the registry's traffic stops", || {
            if self.bytes_sent() > sent + KIB {
                (sent, since) = (self.bytes_sent(), Instant::now());
            }
            since.elapsed() >= quiet
        });
        self.bytes_sent()
    }

    /// Empties the log and zeroes the counts.
    pub fn forget(&self) {
        self.state.log.lock().clear();
        self.state.transfers.forget();
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.behave();
        }
    }
}
