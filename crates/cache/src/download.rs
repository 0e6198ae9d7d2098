//! A download brings one blob into one staging file, or through a window in memory, and any number of readers follow it.
//!
//! It runs for as long as someone holds an [`DownloadHandle`] in it. What has arrived is kept for a minute after that.

mod incoming;
mod reader;
mod sink;
mod start;
mod table;
mod task;
mod window;
mod write_back;
mod writer;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use nearpull_store::{Blob, Verifier};
use nearpull_upstream::Error;
use parking_lot::Mutex;
pub use reader::{Reader, Step, WindowReader};
pub use start::{Permit, Purpose, Start};
pub use table::{DownloadStatus, Downloads, Limits};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use self::window::Window;
use crate::{
    SourceKind,
    access::Grant,
    fetch::{Demand, Failover, Part, Priority},
    query::Query,
};

/// A long download outlives many tokens, but only the latest few are worth a try.
const GRANTS: usize = 4;

/// Where a download stands.
///
/// ```text
/// Opening ──▶ Running ◀──▶ Paused
///    │           ├──▶ Verified
///    │           ├──▶ DiskFailed
///    │           └──▶ Failed
///    └──▶ Uncached, Failed, Abandoned
/// ```
#[derive(Clone)]
pub enum State {
    /// No source has answered yet.
    Opening,
    /// The file may be read up to `readable`: what has been hashed, but never the last byte.
    Running {
        readable: u64,
    },
    /// The registry refuses every credential that the readers brought. It goes on if one brings another.
    Paused {
        readable: u64,
        refusal: Error,
    },
    /// The digest has matched, so the whole file may be read.
    Verified,
    /// A write has failed. Each reader goes on alone from where this verifier stands.
    DiskFailed {
        readable: u64,
        verifier: Box<Verifier>,
    },
    Failed {
        readable: u64,
        error: Error,
    },
    /// Its size is unknown, or it was to be stored and the disk cannot take it.
    Uncached,
    /// Nobody wanted it any more.
    Abandoned,
}

impl State {
    pub fn readable(&self) -> u64 {
        match self {
            Self::Running { readable }
            | Self::Paused { readable, .. }
            | Self::DiskFailed { readable, .. }
            | Self::Failed { readable, .. } => *readable,
            Self::Verified => u64::MAX,
            Self::Opening | Self::Uncached | Self::Abandoned => 0,
        }
    }
}

/// What a download has once its first request is answered.
#[derive(Clone)]
pub struct Target {
    pub size: u64,
    /// Absent if all of it passes through a window.
    pub file: Option<Arc<Blob>>,
    pub source: SourceKind,
    /// No source has stated the size, which is only a manifest's claim. Nothing then shows that the answer is the
    /// blob and not a gateway's page, so it must not be completed with another caller's credential.
    pub is_size_claimed: bool,
}

pub struct Download {
    /// Of whoever started it.
    pub query: Query,
    pub purpose: Purpose,
    /// Another download of the blob is to take its place, unless someone still wants this one.
    replaced: Notify,
    started: Instant,
    state: watch::Sender<State>,
    target: OnceLock<Target>,
    /// Present from the start, or from when the file is given up.
    window: OnceLock<Arc<Window>>,
    /// The runtime reads it, and no pin, kept image or bucket needs the file.
    is_copy_optional: AtomicBool,
    demands: watch::Sender<Vec<Demand>>,
    /// Of the callers on whose behalf the registry may be asked, the newest last. Its refusal removes one.
    grants: Mutex<Vec<Grant>>,
    /// The bytes in the file, wherever they lie.
    written: AtomicU64,
    /// If the blob is [`State::Uncached`], the answer that had begun, for the caller who started it.
    unread: Mutex<Option<(Arc<Failover>, Part)>>,
}

/// Keeps a download going.
pub struct DownloadHandle {
    download: Arc<Download>,
    demand: Demand,
}

impl DownloadHandle {
    pub fn download(&self) -> &Arc<Download> {
        &self.download
    }
}

impl Drop for DownloadHandle {
    fn drop(&mut self) {
        self.download.demands.send_modify(|demands| {
            if let Some(own) = demands.iter().position(|demand| *demand == self.demand) {
                demands.swap_remove(own);
            }
        });
    }
}

impl Download {
    fn new(query: Query, purpose: Purpose) -> Arc<Self> {
        Arc::new(Self {
            query,
            purpose,
            replaced: Notify::new(),
            started: Instant::now(),
            state: watch::Sender::new(State::Opening),
            target: OnceLock::new(),
            window: OnceLock::new(),
            is_copy_optional: AtomicBool::new(false),
            demands: watch::Sender::default(),
            grants: Mutex::default(),
            written: AtomicU64::new(0),
            unread: Mutex::default(),
        })
    }

    pub fn want(self: &Arc<Self>, demand: Demand) -> DownloadHandle {
        self.demands.send_modify(|demands| demands.push(demand));
        DownloadHandle { download: self.clone(), demand }
    }

    /// Has it end now if nobody wants it, and returns whether it will.
    pub fn end_if_unwanted(&self) -> bool {
        let is_unwanted = self.demands.borrow().is_empty();
        if is_unwanted {
            self.replaced.notify_one();
        }
        is_unwanted
    }

    pub fn is_through_window(&self) -> bool {
        self.window.get().is_some()
    }

    pub fn make_copy_optional(&self) {
        self.is_copy_optional.store(true, Relaxed);
    }

    /// Whether only a later pull could miss the file: the runtime alone waits for it, and no peer has a part in it.
    fn can_do_without_copy(&self) -> bool {
        let demands = self.demands.borrow();
        let count = |priority| demands.iter().filter(|it| it.priority == priority).count();
        self.is_copy_optional.load(Relaxed)
            && self.target().is_some_and(|target| target.source != SourceKind::Peer)
            && [Priority::Runtime, Priority::Peer, Priority::Pod, Priority::Warm].map(count) == [1, 0, 0, 0]
    }

    /// Whether a prefetch is among those who want it.
    pub fn is_prefetched(&self) -> bool {
        self.demands
            .borrow()
            .iter()
            .any(|it| matches!(it.priority, Priority::Prefetch | Priority::Rollout | Priority::Guess))
    }

    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    /// Waits for a state that `is_due`. The download's own deadlines bound that.
    pub async fn wait_for(&self, is_due: impl Fn(&State) -> bool) -> State {
        self.state.subscribe().wait_for(is_due).await.map_or(State::Abandoned, |state| state.clone())
    }

    pub async fn opened(&self) -> State {
        self.wait_for(|state| !matches!(state, State::Opening)).await
    }

    pub fn target(&self) -> Option<&Target> {
        self.target.get()
    }

    pub fn written(&self) -> u64 {
        self.written.load(Relaxed)
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn grants(&self) -> Vec<Grant> {
        self.grants.lock().clone()
    }

    /// Lends the download the credential of a caller who has just been authorized.
    pub fn adopt(&self, grant: &Grant) {
        // A hint opens no registry, so it serves only a download that it has started, and until another caller comes.
        let is_useless = |target: &Target| {
            grant.query().caller.is_hint() || (target.is_size_claimed && *grant.query() != self.query)
        };
        if self.target().is_some_and(is_useless) {
            return;
        }
        let mut grants = self.grants.lock();
        grants.retain(|known| known.query() != grant.query() && !known.query().caller.is_hint());
        grants.push(grant.clone());
        if grants.len() > GRANTS {
            // The first is kept: it holds the evidence of the answer that the download began with.
            grants.remove(1);
        }
        self.state.send_if_modified(|state| {
            let State::Paused { readable, .. } = *state else { return false };
            *state = State::Running { readable };
            true
        });
    }

    /// The answer that an uncached download had begun, if `query` is the one that it was for.
    pub fn take_unread(&self, query: &Query) -> Option<(Arc<Failover>, Part)> {
        self.unread.lock().take_if(|_| *query == self.query)
    }
}
