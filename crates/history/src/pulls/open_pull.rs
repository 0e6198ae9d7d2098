//! A pull that has not ended: which requests belong to it, and when it is over.
//!
//! The protocol has no notion of a pull. A client resolves a name, reads manifests, and then asks only for the blobs
//! that it lacks. So a request is placed by what the manifests list, and the end is inferred from silence, unless the
//! agent reports that the runtime has the image.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use nearpull_admin::{PodName, PullResult};
use nearpull_cache::Transfers;
use nearpull_oci::{Descriptor, Digest, Manifest, Name, Reference};
use tokio::time::Instant;

use super::step::{Exchange, Failure, Object, RequestKind, Step};

/// Within this time, a further request continues a pull that seemed to be done.
const LINGER: Duration = Duration::from_secs(1);
/// A client that has had an error and not come back within this time has given up, or gone to the registry.
const GIVEN_UP: Duration = Duration::from_secs(2);
/// A runtime may leave a pull waiting behind others, or fetch a token slowly.
const SILENCE: Duration = Duration::from_secs(30);
/// In bytes a second. A runtime that takes longer than this over the image is no longer waited for.
const SLOWEST_UNPACKING: u64 = 2 << 20;
/// The kubelet tries a failed pull again after this long at the soonest.
const BACK_OFF: Duration = Duration::from_secs(10);
/// An image has at most 127 layers, and one that the agent fails to unpack is read twice.
const MOST_STEPS: usize = 272;
const MOST_MANIFEST_BYTES: usize = 64 << 10;

/// How well a request fits a pull.
pub enum Fit {
    /// The manifest that would tell has not passed through nearpull, as when the runtime has it already.
    Likely,
    Sure,
}

#[derive(Clone)]
pub struct OpenPull {
    pub number: u64,
    pub name: Name,
    pub reference: Reference,
    pub digest: Option<Digest>,
    pub is_by_runtime: bool,
    pub started: Instant,
    /// The same moment in seconds since the Unix epoch.
    pub started_at: f64,
    /// When a request last began or ended.
    pub last_activity: Instant,
    pub requests_running: u32,
    pub manifests: Vec<Arc<Manifest>>,
    pub steps: Vec<Step>,
    pub pods: Vec<PodName>,
    pub bound: BTreeMap<PodName, f64>,
    /// When the agent found the image in the runtime.
    pub arrived: Option<Instant>,
    /// Why neither further requests nor the image's arrival can be put down to this pull.
    pub doubt: Option<&'static str>,
    /// When the history last got a record of it as it stood.
    pub saved: Option<Instant>,
}

fn blobs_of(manifest: &Manifest) -> impl Iterator<Item = &Descriptor> {
    manifest.contents().config.iter().chain(&manifest.contents().layers)
}

impl OpenPull {
    pub fn new(number: u64, name: Name, reference: Reference, is_by_runtime: bool, now: Instant) -> Self {
        Self {
            digest: if let Reference::Digest(digest) = &reference { Some(digest.clone()) } else { None },
            number,
            name,
            reference,
            is_by_runtime,
            started: now,
            started_at: super::unix_time(),
            last_activity: now,
            requests_running: 0,
            manifests: Vec::new(),
            steps: Vec::new(),
            pods: Vec::new(),
            arrived: None,
            bound: BTreeMap::new(),
            doubt: None,
            saved: None,
        }
    }

    pub fn fit(&self, ask: RequestKind<'_>, now: Instant) -> Option<Fit> {
        if self.doubt.is_some() {
            return None;
        }
        let step = self.steps.iter().find(|step| ask.is_for(&step.object));
        let (reference, with_body) = match (ask, step) {
            (RequestKind::Manifest { reference, with_body }, _) => (reference, with_body),
            // A resume, a retry, or one of several ranges.
            (RequestKind::Blob { is_whole, .. }, Some(step)) => {
                return (!step.is_complete && (!is_whole || step.requests_running == 0)).then_some(Fit::Sure);
            }
            (_, Some(step)) => return (!step.is_complete).then_some(Fit::Sure),
            (
                RequestKind::Blob { digest, .. }
                | RequestKind::LayerToUnpack(digest)
                | RequestKind::Unpacking(digest),
                None,
            ) => {
                let mut listed = self.manifests.iter().flat_map(|it| blobs_of(it)).peekable();
                return match listed.peek() {
                    Some(_) => listed.any(|blob| blob.digest == *digest).then_some(Fit::Sure),
                    None => self.steps.iter().any(|step| step.answered.is_some()).then_some(Fit::Likely),
                };
            }
        };
        let is_starting = || !self.has_blobs() && self.silence(now).is_none_or(|silence| silence < LINGER);
        let is_named = *reference == self.reference
            || with_body && matches!(reference, Reference::Digest(digest) if self.lists_manifest(digest));
        if is_named {
            let is_due = step.is_none_or(|step| step.answered.is_none() || with_body && !step.is_complete);
            return (is_due || is_starting()).then_some(Fit::Sure);
        }
        let may_be_in_index =
            with_body && matches!(reference, Reference::Digest(_)) && self.manifests.is_empty();
        (may_be_in_index && self.digest.is_some() && is_starting()).then_some(Fit::Likely)
    }

    fn lists_manifest(&self, digest: &Digest) -> bool {
        let mut listed = self.manifests.iter().flat_map(|index| &index.contents().manifests);
        self.digest.as_ref() == Some(digest) || listed.any(|entry| entry.digest == *digest)
    }

    /// Returns the index of the request's step.
    pub fn begin_request(&mut self, ask: RequestKind<'_>, now: Instant) -> Option<usize> {
        let index = self.steps.iter().position(|step| ask.is_for(&step.object)).unwrap_or(self.steps.len());
        if index == self.steps.len() && index < MOST_STEPS {
            self.steps.push(Step::new(ask, now));
        }
        self.steps.get_mut(index)?.requests_running += 1;
        self.requests_running += 1;
        (self.last_activity, self.arrived) = (now, None);
        Some(index)
    }

    pub fn end_request(&mut self, step: usize, mut exchange: Exchange, transfers: &Transfers) {
        (self.requests_running, self.last_activity) = (self.requests_running - 1, Instant::now());
        let Some(step) = self.steps.get_mut(step) else { return };
        (step.requests_running, step.ended) = (step.requests_running - 1, self.last_activity);
        if step.is_complete {
            return;
        }
        step.add(&mut exchange);
        let manifest = exchange.digest.as_ref().filter(|_| step.is_complete);
        let report = |digest| transfers.report(&self.name, digest, step.asked, step.is_complete);
        if let Some(transfer) = step.blob().or(manifest).and_then(report) {
            step.transfer = Some(transfer);
        }
        if matches!(step.object, Object::Manifest(Reference::Tag(_))) {
            self.digest = exchange.digest.or(self.digest.take());
        }
        exchange.manifest.into_iter().for_each(|manifest| self.keep(manifest));
    }

    fn keep(&mut self, manifest: Arc<Manifest>) {
        let held: usize = self.manifests.iter().map(|known| known.bytes().len()).sum();
        let is_new = self.manifests.iter().all(|known| known.digest() != manifest.digest());
        if is_new && held + manifest.bytes().len() <= MOST_MANIFEST_BYTES {
            self.manifests.push(manifest);
        }
    }

    pub fn has_blobs(&self) -> bool {
        self.steps.iter().any(|step| step.blob().is_some())
    }

    pub fn has_read(&self, blob: &Digest) -> bool {
        self.steps.iter().any(|step| step.blob() == Some(blob))
    }

    /// The manifest of the platform that is being pulled.
    pub fn image(&self) -> Option<&Manifest> {
        let images = self.manifests.iter().filter(|it| blobs_of(it).next().is_some());
        images
            .max_by_key(|it| blobs_of(it).filter(|blob| self.has_read(&blob.digest)).count())
            .map(|it| &**it)
    }

    /// Runtimes fetch every layer from the first that they lack, so with the last one they have all.
    pub fn has_last_layer(&self) -> bool {
        self.image()
            .and_then(|it| it.contents().layers.last())
            .is_some_and(|last| self.has_read(&last.digest))
    }

    /// How long no request has been running.
    pub fn silence(&self, now: Instant) -> Option<Duration> {
        (self.requests_running == 0).then(|| now.saturating_duration_since(self.last_activity))
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.steps.iter().find_map(|step| step.failure.as_ref())
    }

    /// Whether `later` may be the kubelet's next try at this pull.
    pub fn may_be_retried_by(&self, later: &Self) -> bool {
        (later.is_by_runtime, &later.name, &later.digest) == (true, &self.name, &self.digest)
            && self.silence(later.started).is_some_and(|silence| silence >= BACK_OFF)
    }

    /// What it comes to if nothing more is heard of it, and why.
    pub fn outcome(&self, is_runtime_watched: bool) -> (PullResult, Option<String>) {
        let has_layer = |image: &Manifest| image.contents().layers.iter().any(|it| self.has_read(&it.digest));
        let doubt = match self.result() {
            PullResult::Complete if self.is_by_runtime && self.arrived.is_none() => {
                self.doubt.or_else(|| {
                    let has_stopped = self.image().is_some_and(has_layer) && !self.has_last_layer();
                    (is_runtime_watched.then_some("the runtime did not report the image"))
                        .or(has_stopped.then_some("the runtime did not ask for the last layer"))
                })
            }
            PullResult::Interrupted => return (PullResult::Interrupted, self.doubt.map(String::from)),
            result => return (result, self.failure().map(|it| it.message.clone())),
        };
        doubt.map_or((PullResult::Complete, None), |cause| (PullResult::Unconfirmed, Some(cause.into())))
    }

    /// What its requests have come to.
    fn result(&self) -> PullResult {
        let is_cut_short = |step: &Step| match step.object {
            Object::Manifest(_) => step.answered.is_none(),
            Object::Blob(_) => !step.is_complete,
            // The runtime makes up for what the agent leaves.
            Object::LayerToUnpack(_) | Object::Unpacking => false,
        };
        // A tool such as `skopeo inspect` reads the config and never wants a layer.
        let config =
            self.image().and_then(|it| it.contents().config.as_ref()).filter(|_| !self.is_by_runtime);
        let is_content = |blob: &Digest| config.is_none_or(|config| config.digest != *blob);
        if self.failure().is_some() {
            PullResult::Failed
        } else if self.requests_running > 0 || self.steps.iter().any(is_cut_short) {
            PullResult::Interrupted
        } else if self.steps.iter().filter_map(Step::blob).any(is_content) {
            PullResult::Complete
        } else {
            PullResult::Checked
        }
    }

    fn awaits_runtime(&self, is_runtime_watched: bool) -> bool {
        is_runtime_watched
            && self.is_by_runtime
            && self.arrived.is_none()
            && self.doubt.is_none()
            && self.result() == PullResult::Complete
    }

    /// Whether there is still good reason to expect more of it.
    pub fn is_running(&self, now: Instant, is_runtime_watched: bool) -> bool {
        let is_midway = |silence| silence < GIVEN_UP && self.arrived.is_none() && !self.has_last_layer();
        self.silence(now)
            .is_none_or(|silence| is_midway(silence) && self.has_blobs() && self.failure().is_none())
            || self.awaits_runtime(is_runtime_watched)
    }

    pub fn is_over(&self, now: Instant, is_runtime_watched: bool) -> bool {
        let Some(silence) = self.silence(now).filter(|silence| *silence >= LINGER) else { return false };
        let bytes: u64 = self.steps.iter().map(|step| step.bytes).sum();
        match self.failure() {
            _ if self.arrived.is_some() || self.doubt.is_some() => true,
            Some(failure) if !failure.is_challenge => silence >= GIVEN_UP,
            _ if self.awaits_runtime(is_runtime_watched) => {
                silence >= SILENCE + Duration::from_secs(bytes / SLOWEST_UNPACKING)
            }
            _ => silence >= SILENCE || self.has_last_layer() && self.result() == PullResult::Complete,
        }
    }
}
