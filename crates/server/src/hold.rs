//! Holding a pull at its config, or at a manifest that embeds that, so that the agent can unpack the layers before the client asks for them.
//!
//! - Nothing is held unless an agent is watching, and then only for clients on loopback.
//! - A hold lasts only while the agent keeps renewing it. However it ends, the client gets the rest of the config
//!   and goes on with its pull.
//! - The agent reads only the held manifest's layers, and only as the client that is pulling them.

mod response;

use std::{
    collections::BTreeMap, convert::Infallible, net::SocketAddr, num::NonZeroUsize, sync::Arc, time::Duration,
};

use bytes::Bytes;
use lru::LruCache;
use nearpull_admin::{DeclineReason, FIRST_RENEWAL, HeldPull, HoldId, PullEvent, RENEWAL, UnpackRecord};
use nearpull_cache::{Cache, Caller, Origin, PriorityBoost};
use nearpull_history::{History, RequestKind};
use nearpull_oci::{Digest, Manifest, Name};
use nearpull_upstream::{Credential, ExpiringMap, Refusal};
use parking_lot::Mutex;
pub use response::{begin, begin_at_manifest, resume};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

/// More than a node has pods.
const MOST_HOLDS: usize = 256;
const MANIFESTS: NonZeroUsize = NonZeroUsize::new(128).unwrap();
/// Both are far above any real image's, and bound what is kept in memory.
pub const LARGEST_MANIFEST: usize = 128 << 10;
pub const LARGEST_CONFIG: u64 = 1 << 20;
/// For this long after a request for a manifest, its pull may be waiting for one of the runtime's download slots.
const PULL_STARTING: Duration = Duration::from_secs(10);
/// After a cut, the runtime may have to wait behind other pulls for a download slot.
const LONGEST_ABSENCE: Duration = Duration::from_secs(120);

/// How long a released runtime gets to ask for the rest of its config.
const COMES_BACK_WITHIN: Duration = Duration::from_millis(300);

/// For this long after a pull, the layers that it did not need can be fetched with its credential.
const CREDENTIAL_KEPT: Duration = Duration::from_secs(120);
/// The runtime comes back every few seconds, and then needs a moment to get a token.
const NEW_TOKEN_WITHIN: Duration = Duration::from_secs(25);

pub struct Holds {
    table: Mutex<Table>,
    cache: Arc<Cache>,
    history: Arc<History>,
    instance: String,
    credentials: ExpiringMap<Name, Credential>,
}
struct Table {
    watcher: Option<Watcher>,
    /// The manifests that were read lately, by the digest of their config.
    manifests: LruCache<(Name, Digest), Arc<Manifest>>,
    last_manifest_request: Option<Instant>,
    held: BTreeMap<u64, Arc<Hold>>,
    next_number: u64,
    /// The proxy is stopping, and holds no further pull.
    is_closed: bool,
}

#[derive(Clone)]
struct Watcher {
    events: mpsc::Sender<PullEvent>,
    gone: CancellationToken,
}

/// The agent's end of a watch. Dropping it ends every hold.
pub struct Watch {
    pub events: mpsc::Receiver<PullEvent>,
    pub gone: CancellationToken,
    _on_drop: DropGuard,
}

/// A request that may be held.
pub struct Puller {
    pub caller: Caller,
    pub name: Name,
    pub client: Option<SocketAddr>,
    /// From this size on, its layers are huge.
    pub huge: u64,
}

pub struct Hold {
    pub name: Name,
    pub manifest: Arc<Manifest>,
    /// The layers that a prefetch had begun, and that this pull now waits for.
    pub boost: Mutex<PriorityBoost>,
    config_digest: Digest,
    /// The object whose response is held: the config or the manifest.
    held_digest: Digest,
    held: Bytes,
    started: Instant,
    client: Mutex<Client>,
    caller: watch::Sender<Caller>,
    /// When the agent last renewed it. The first renewal says that the client is the runtime.
    renewed: watch::Sender<Option<Instant>>,
    ended: CancellationToken,
}

struct Client {
    /// Of its token. Its next request gets this, and then it brings a new one.
    refusal: Option<Refusal>,
    /// How much of the object it has been sent.
    offset: usize,
    /// When its last response was cut, or the first began.
    last_cut: Instant,
    /// Its response must not be cut.
    stays_open: bool,
}

impl Table {
    fn watcher(&self) -> Option<&Watcher> {
        self.watcher.as_ref().filter(|watcher| !watcher.gone.is_cancelled())
    }

    fn find(&self, name: &Name, held: &Digest) -> Option<&Arc<Hold>> {
        let mut running = self.held.values().filter(|hold| !hold.ended.is_cancelled());
        running.find(|hold| hold.held_digest == *held && hold.name == *name)
    }
}

impl Holds {
    pub fn new(cache: Arc<Cache>, history: Arc<History>, instance: String) -> Arc<Self> {
        let table = Table {
            watcher: None,
            manifests: LruCache::new(MANIFESTS),
            last_manifest_request: None,
            held: BTreeMap::new(),
            next_number: 0,
            is_closed: false,
        };
        Arc::new(Self {
            table: Mutex::new(table),
            cache,
            history,
            instance,
            credentials: ExpiringMap::new(MOST_HOLDS),
        })
    }

    /// Returns nothing while another agent is watching.
    pub fn watch(&self, draining: &CancellationToken) -> Option<Watch> {
        let mut table = self.table.lock();
        if table.watcher().is_some() {
            return None;
        }
        let ((sender, events), gone) = (mpsc::channel(MOST_HOLDS), draining.child_token());
        table.watcher = Some(Watcher { events: sender, gone: gone.clone() });
        Some(Watch { events, _on_drop: gone.clone().drop_guard(), gone })
    }

    /// Waits for the pulls that are held now.
    pub async fn finish(&self) {
        let held = {
            let mut table = self.table.lock();
            table.is_closed = true;
            Vec::from_iter(table.held.values().cloned())
        };
        for hold in &held {
            hold.ended.cancelled().await;
        }
        if !held.is_empty() {
            tokio::time::sleep(COMES_BACK_WITHIN).await;
        }
    }

    /// That of a pull from this repository which has just been held.
    pub fn credential_of(&self, name: &Name) -> Option<Credential> {
        let running = self
            .table
            .lock()
            .held
            .values()
            .filter(|hold| hold.name == *name)
            .find_map(|hold| hold.caller().credential);
        running.or_else(|| self.credentials.get(name))
    }

    pub fn tell_agent(&self, event: PullEvent) -> Option<()> {
        self.table.lock().watcher()?.events.try_send(event).ok()
    }

    pub fn is_watched(&self) -> bool {
        self.table.lock().watcher().is_some()
    }

    pub fn get(&self, number: u64) -> Option<Arc<Hold>> {
        self.table.lock().held.get(&number).filter(|hold| !hold.ended.is_cancelled()).cloned()
    }

    pub fn images(&self) -> Vec<Name> {
        self.table.lock().held.values().map(|hold| hold.name.clone()).collect()
    }

    /// Hears of every request for a manifest that was answered. A HEAD may come without the manifest.
    pub fn note_manifest(&self, caller: &Caller, name: &Name, manifest: Option<&Arc<Manifest>>) {
        let mut table = self.table.lock();
        if caller.origin != Origin::Node || table.watcher().is_none() {
            return;
        }
        table.last_manifest_request = Some(Instant::now());
        if let Some(manifest) = manifest.filter(|it| it.bytes().len() <= LARGEST_MANIFEST)
            && let Some(config) = manifest.contents().config.as_ref()
            && !manifest.contents().layers.is_empty()
        {
            table.manifests.put((name.clone(), config.digest.clone()), manifest.clone());
        }
    }

    /// The manifest whose config this blob is, if a request for it may be held.
    pub fn manifest_of(
        &self,
        caller: &Caller,
        name: &Name,
        blob: &Digest,
        size: Option<u64>,
    ) -> Option<Arc<Manifest>> {
        let mut table = self.table.lock();
        let may_hold = caller.origin == Origin::Node && size? <= LARGEST_CONFIG && table.watcher().is_some();
        may_hold.then(|| table.manifests.get(&(name.clone(), blob.clone())).cloned())?
    }

    /// Whether another pull may be in need of the download slot that `hold` takes up.
    fn is_in_the_way(&self, hold: &Hold) -> bool {
        let table = self.table.lock();
        let is_starting = |time: Instant| time > hold.started && time.elapsed() < PULL_STARTING;
        table.held.len() > 1 || table.last_manifest_request.is_some_and(is_starting)
    }
}

impl Hold {
    pub fn caller(&self) -> Caller {
        self.caller.borrow().clone()
    }

    /// Has the runtime replace the token of `refused`, and returns the caller that it then is.
    pub async fn caller_after(&self, refused: &Caller, refusal: &Refusal) -> Option<Caller> {
        let challenge =
            refusal.challenge.as_ref().filter(|_| refused.credential.is_some())?.with_invalid_token();
        if self.caller() == *refused {
            self.client.lock().refusal = Some(Refusal { challenge: Some(challenge), ..refusal.clone() });
        }
        let mut callers = self.caller.subscribe();
        let renewed = timeout(NEW_TOKEN_WITHIN, callers.wait_for(|caller| caller != refused));
        Some(self.ended.run_until_cancelled(renewed).await?.ok()?.ok()?.clone())
    }

    /// Whether the client has failed to come back for the rest of the config.
    pub fn is_abandoned(&self) -> bool {
        self.client.lock().last_cut.elapsed() > LONGEST_ABSENCE
    }

    pub fn renew(&self, stays_open: bool) {
        self.client.lock().stays_open = stays_open;
        self.renewed.send_replace(Some(Instant::now()));
    }

    pub fn release(&self) {
        self.ended.cancel();
    }

    /// Returns once the agent has let the hold run out.
    async fn expired(&self) {
        let mut renewed = self.renewed.subscribe();
        loop {
            let end = renewed.borrow_and_update().map_or(self.started + FIRST_RENEWAL, |time| time + RENEWAL);
            tokio::select! {
                () = sleep_until(end) => return,
                _ = renewed.changed() => {}
            }
        }
    }
}

/// Tells the agent of a pull. Returns nothing if the pull is not to be held after all.
fn offer(
    holds: &Arc<Holds>,
    Puller { caller, name, client, huge }: Puller,
    manifest: Arc<Manifest>,
    config: Bytes,
    is_at_manifest: bool,
) -> Option<Arc<Hold>> {
    let config_digest = manifest.contents().config.as_ref()?.digest.clone();
    let text = |bytes: &[u8]| str::from_utf8(bytes).ok().map(String::from);
    let (manifest_text, config_text) = (text(manifest.bytes())?, text(&config)?);

    let (held_digest, held) = if is_at_manifest {
        (manifest.digest().clone(), manifest.bytes().clone())
    } else {
        (config_digest.clone(), config)
    };
    let mut table = holds.table.lock();
    let is_full = table.held.len() >= MOST_HOLDS;
    if is_full || table.is_closed || table.find(&name, &held_digest).is_some() {
        return None;
    }
    let (watcher, number) = (table.watcher()?.clone(), table.next_number);
    let pull = HeldPull {
        id: HoldId { instance: holds.instance.clone(), number },
        name: name.clone(),
        manifest_digest: manifest.digest().clone(),
        manifest: manifest_text,
        config: config_text,
        is_at_manifest,
        client,
        huge: Some(huge),
    };
    watcher.events.try_send(PullEvent::Held(pull)).ok()?;
    let hold = Arc::new(Hold {
        name,
        manifest,
        boost: Mutex::default(),
        config_digest,
        held_digest,
        held,
        caller: watch::Sender::new(caller),
        started: Instant::now(),
        client: Mutex::new(Client { refusal: None, offset: 0, last_cut: Instant::now(), stays_open: false }),
        renewed: watch::Sender::new(None),
        ended: CancellationToken::new(),
    });
    table.next_number += 1;
    table.held.insert(number, hold.clone());
    tokio::spawn(supervise(holds.clone(), number, hold.clone(), watcher.gone));
    Some(hold)
}

/// Counts the time from the agent's first renewal as unpacking, until this is dropped.
async fn account_for(holds: &Holds, hold: &Hold) -> Infallible {
    let _ = hold.renewed.subscribe().wait_for(Option::is_some).await;
    let _entry = holds.history.pulls.enter(
        nearpull_history::Client::RUNTIME,
        &hold.name,
        RequestKind::Unpacking(&hold.config_digest),
    );
    std::future::pending().await
}

/// Ends the hold if the agent does not.
async fn supervise(holds: Arc<Holds>, number: u64, hold: Arc<Hold>, watcher_gone: CancellationToken) {
    let fault = tokio::select! {
        biased;
        () = hold.ended.cancelled() => None,
        () = watcher_gone.cancelled() => Some("the agent or the proxy stopped"),
        () = hold.expired() => {
            // No further pull waits for this agent until it has shown that it is alive by watching again.
            watcher_gone.cancel();
            Some("the agent stopped answering")
        }
        never = account_for(&holds, &hold) => match never {},
    };
    hold.release();
    if let Some(credential) = hold.caller().credential {
        holds.credentials.insert(hold.name.clone(), credential, CREDENTIAL_KEPT);
    }
    holds.table.lock().held.remove(&number);
    if let Some(cause) = fault {
        warn!(image = %hold.name, cause, "left the unpacking to the runtime");
        holds.history.unpacking.add(UnpackRecord {
            image: hold.name.clone(),
            manifest: hold.manifest.digest().clone(),
            seconds: hold.started.elapsed().as_secs_f64(),
            work: Default::default(),
            declined: Some(DeclineReason::Agent.because(cause)),
        });
    }
}
