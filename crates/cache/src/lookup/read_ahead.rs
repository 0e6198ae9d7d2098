//! Read-ahead: when a client asks for a layer of a manifest that it has just read, the layers after that one are
//! fetched too. It already has the earlier ones, and a tool that only reads manifests triggers nothing.
//!
//! It is a guess, so it uses only spare capacity, stays a fixed allowance ahead of the client, and ends with the pull.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use nearpull_oci::{Descriptor, Manifest, Name};
use nearpull_store::{Room, Store};
use nearpull_upstream::{ExpiringMap, Upstreams};
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, timeout},
};

use crate::{
    access::Access,
    download::{DownloadHandle, Downloads, Purpose, Start, State},
    fetch::{Demand, Priority},
    query::Query,
};

/// The most bytes of one pull that are fetched before the client has asked for them.
const ALLOWANCE: u64 = 24 << 20;
/// The most layers. Each has a permit and, once it has begun, a file.
const MOST_LAYERS: usize = 32;
const REPOSITORIES: usize = 64;
const MANIFESTS_EACH: usize = 4;
/// Far above any image, and a bound on what is held.
const LARGEST_MANIFEST: usize = 128 << 10;
const JUST_READ: Duration = Duration::from_secs(120);
const PULLS_AT_ONCE: usize = 32;
/// A client that has finished its layers and asks for no other within this time has gone.
const GONE_AFTER: Duration = Duration::from_secs(2);

/// A manifest that has just been read, and what its readers have asked for since.
struct Pull {
    manifest: Arc<Manifest>,
    activity: watch::Sender<Activity>,
}

#[derive(Default)]
struct Activity {
    /// By layer.
    is_requested: Vec<bool>,
    /// Responses under way.
    responses: usize,
    /// Whether the latest response to end was cut short.
    was_abandoned: bool,
    is_followed: bool,
}

/// One response of a pull. Dropping it without [`Self::finish`] says that the client has hung up.
pub struct ClientGuard {
    pull: Arc<Pull>,
    is_finished: bool,
}

impl ClientGuard {
    pub fn finish(mut self) {
        self.is_finished = true;
    }
}

impl Drop for ClientGuard {
    fn drop(&mut self) {
        self.pull.activity.send_if_modified(|it| {
            (it.responses, it.was_abandoned) = (it.responses - 1, !self.is_finished);
            it.is_followed
        });
    }
}

pub struct ReadAhead {
    is_enabled: bool,
    store: Arc<Store>,
    upstreams: Arc<Upstreams>,
    access: Arc<Access>,
    downloads: Arc<Downloads>,
    /// Newest first.
    pulls: ExpiringMap<Name, Arc<[Arc<Pull>]>>,
    followers: Arc<Semaphore>,
}

impl ReadAhead {
    pub fn new(
        is_enabled: bool,
        store: Arc<Store>,
        upstreams: Arc<Upstreams>,
        access: Arc<Access>,
        downloads: Arc<Downloads>,
    ) -> Self {
        let (pulls, followers) = (ExpiringMap::new(REPOSITORIES), Arc::new(Semaphore::new(PULLS_AT_ONCE)));
        Self { is_enabled, store, upstreams, access, downloads, pulls, followers }
    }

    pub fn note_manifest(&self, name: &Name, manifest: &Arc<Manifest>) {
        if manifest.contents().layers.is_empty() || manifest.bytes().len() > LARGEST_MANIFEST {
            return;
        }
        let known = self.pulls.get_with_time_left(name);
        let is_it = |pull: &Arc<Pull>| pull.manifest.digest() == manifest.digest();
        if known
            .as_ref()
            .is_some_and(|(pulls, left)| *left > JUST_READ / 2 && pulls.first().is_some_and(is_it))
        {
            return;
        }
        let (same, others): (Vec<_>, Vec<_>) =
            known.iter().flat_map(|(pulls, _)| pulls.iter().cloned()).partition(is_it);
        let new = || Arc::new(Pull { manifest: manifest.clone(), activity: watch::Sender::default() });
        let pulls =
            [same.into_iter().next().unwrap_or_else(new)].into_iter().chain(others).take(MANIFESTS_EACH);
        self.pulls.insert(name.clone(), pulls.collect(), JUST_READ);
    }

    /// A client has asked for a whole blob. If it is a layer of a pull, returns the size that the manifest claims.
    pub fn note_request(self: &Arc<Self>, query: &Query) -> Option<(u64, ClientGuard)> {
        let (pulls, left) = self.pulls.get_with_time_left(&query.name)?;
        let position =
            |pull: &Pull| pull.manifest.contents().layers.iter().position(|it| it.digest == *query.digest());
        let (pull, index) = pulls.iter().find_map(|pull| Some((pull.clone(), position(pull)?)))?;
        let layers = &pull.manifest.contents().layers;
        // A pull that lasts keeps its manifest known.
        if left < JUST_READ / 2 {
            self.pulls.insert(query.name.clone(), pulls.clone(), JUST_READ);
        }

        let mut permit = None;
        pull.activity.send_if_modified(|activity| {
            activity.is_requested.resize(layers.len(), false);
            activity.is_requested[index] = true;
            activity.responses += 1;
            if self.is_enabled && !activity.is_followed && index + 1 < layers.len() {
                permit = self.followers.clone().try_acquire_owned().ok();
                activity.is_followed = permit.is_some();
            }
            activity.is_followed
        });
        if let Some(permit) = permit {
            let (read_ahead, pull, query) = (self.clone(), pull.clone(), query.clone());
            tokio::spawn(async move {
                read_ahead.follow(&pull, &query).await;
                pull.activity.send_modify(|activity| {
                    (activity.is_followed, activity.is_requested) = (false, Vec::new())
                });
                drop(permit);
            });
        }
        Some((layers[index].size, ClientGuard { pull: pull.clone(), is_finished: false }))
    }

    /// Keeps ahead of a pull, as the caller of `first`, until its client has gone.
    async fn follow(&self, pull: &Pull, first: &Query) {
        if !self.access.is_open(&first.caller, &first.name).await {
            return;
        }
        let (layers, mut activity) = (&pull.manifest.contents().layers, pull.activity.subscribe());
        // By layer: how much of the allowance it has, and its download unless it needs none.
        let mut ahead: BTreeMap<usize, (u64, Option<DownloadHandle>)> = BTreeMap::new();
        // More than this would evict the image's first layers for its last.
        let usage = self.store.usage();
        let mut room = usage.limit.saturating_sub(usage.pinned).saturating_sub(usage.staged);
        loop {
            let (is_requested, responses, was_abandoned) = {
                let activity = activity.borrow_and_update();
                (activity.is_requested.clone(), activity.responses, activity.was_abandoned)
            };
            if responses == 0 && was_abandoned {
                return;
            }
            for (index, (bytes, handle)) in &mut ahead {
                if is_requested[*index] {
                    *bytes = 0;
                }
                // Only once the download has ended, since the client's request may not have reached it yet. Held any
                // longer, it would keep the file open, and evicting that would free nothing.
                handle.take_if(|it| !matches!(it.download().state(), State::Opening | State::Running { .. }));
            }
            for (index, layer) in layers.iter().enumerate().skip_while(|(index, _)| !is_requested[*index]) {
                let held = || ahead.values().map(|(bytes, _)| *bytes).filter(|bytes| *bytes > 0);
                let left = ALLOWANCE - held().sum::<u64>();
                if ahead.contains_key(&index) {
                    continue;
                } else if !is_requested[index]
                    && (left < layer.size.min(ALLOWANCE / 4) || held().count() >= MOST_LAYERS)
                {
                    break;
                }
                let fits = room.checked_sub(layer.size).inspect(|left| room = *left).is_some();
                let is_wanted = fits && !is_requested[index] && !layer.foreign;
                let handle = if is_wanted { self.fetch(first, layer, left).await } else { None };
                ahead.insert(index, (if handle.is_some() { layer.size.min(left) } else { 0 }, handle));
            }
            let timeout_after = if responses == 0 { GONE_AFTER } else { Duration::MAX };
            if timeout(timeout_after, activity.changed()).await.is_err() {
                return;
            }
        }
    }

    /// Has the first `until` bytes of `layer` fetched, unless it is stored.
    async fn fetch(&self, first: &Query, layer: &Descriptor, until: u64) -> Option<DownloadHandle> {
        let (query, looked) = (Query::blob(&first.caller, &first.name, &layer.digest), Instant::now());
        let demand = Demand { priority: Priority::ReadAhead, until };
        if let Some(download) = self.downloads.get(&query.key()) {
            return Some(download.want(demand));
        } else if self.store.has_blob(&query.key()).await {
            return None;
        }
        let (tuning, permit) = (
            self.upstreams.settings().of(&query.name.registry).tuning,
            self.downloads.spare_permit(query.caller.origin)?,
        );
        self.downloads.start(Start {
            query,
            purpose: Purpose::Store(Room::Cache),
            demand,
            claimed_size: Some(layer.size),
            tuning,
            budget: None,
            looked,
            permit,
        })
    }
}
