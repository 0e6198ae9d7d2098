//! One try at one image: see whether it is needed, download it, unpack it, and keep it for its pull.

use std::{cell::Cell, convert::Infallible, future::pending, time::Duration};

use nearpull_admin::{
    DeclineReason, Declined, Failure, FailureKind, ImageDescription, PrefetchKind, PrefetchLayersRequest,
    PrefetchOutcome, PrefetchRecord, PrefetchRequest, PrefetchStreamRequest, Progress,
};
use nearpull_oci::{Digest, ImageRef, Reference};
use nearpull_unpack::Snapshots;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info};

use crate::{
    room::Reservation,
    tasks::{Slot, Task},
};

/// Of equally urgent downloads the daemon serves the first. So an image lets the one before it begin, but not for long.
const KEEP_ORDER_FOR: Duration = Duration::from_millis(250);
/// A guess that has not moved for this long goes on, but gives its slot to the next.
const YIELD_AFTER: Duration = Duration::from_secs(3);

pub struct Attempt<'a> {
    task: &'a Task<'a>,
    kind: PrefetchKind,
    started: Instant,
    /// The compressed size of the layers that the runtime lacked.
    size: u64,
    reservation: Option<Reservation<'a>>,
    snapshots: Option<Snapshots<'a>>,
    /// Why it is not unpacked, though unpacking is on.
    not_unpacked: Option<String>,
}

impl<'a> Attempt<'a> {
    pub fn new(task: &'a Task<'a>) -> Self {
        let (kind, started) = (task.rank.borrow().kind, Instant::now());
        Self { task, kind, started, size: 0, reservation: None, snapshots: None, not_unpacked: None }
    }

    pub fn kind(&self) -> PrefetchKind {
        self.kind
    }

    /// Gives the slot up as soon as the download has ended.
    pub async fn run(&mut self, slot: Option<Slot<'_>>) -> Result<PrefetchOutcome, Failure> {
        let (download, is_guess) = (Download::default(), self.kind == PrefetchKind::Guess);
        let hold_slot = async {
            tokio::select! {
                () = download.ended.cancelled() => {}
                () = download.until_stalled(), if is_guess => {}
            }
            drop(slot);
            pending::<Infallible>().await
        };
        tokio::select! {
            outcome = self.prefetch(&download) => outcome,
            never = hold_slot => match never {},
        }
    }

    async fn prefetch(&mut self, download: &Download) -> Result<PrefetchOutcome, Failure> {
        let (task, prefetcher) = (self.task, self.task.prefetcher);
        let Some(request) = self.find_missing().await? else { return Ok(PrefetchOutcome::Present) };
        let description = prefetcher.daemon.prefetch_describe(&request).await?;
        let present = self.inspect(&description).await;
        self.size =
            description.layer_sizes.iter().skip(present).fold(0, |sum, size| size.saturating_add(sum));
        if let Some(previous) = &task.after {
            let _ = timeout(KEEP_ORDER_FOR, previous.cancelled()).await;
        }
        task.begun.cancel();
        match self.kind {
            PrefetchKind::Guess => prefetcher.room.spend_on_guess(self.size, description.cache_room)?,
            PrefetchKind::Bound => {
                self.reservation = Some(prefetcher.room.reserve(self.size, description.cache_room).await?);
            }
        }

        // The download is not tied to the unpacking, which has to wait for its turns.
        let layers = PrefetchLayersRequest { of: request.clone(), skip: present };
        let (downloaded, is_unpacked) = tokio::join!(download.run(task, layers), async {
            let is_unpacked = self.unpack(&request).await;
            if is_unpacked {
                download.ended.cancel();
            }
            is_unpacked
        });
        if is_unpacked {
            self.reservation = None;
            return Ok(PrefetchOutcome::Unpacked);
        }
        downloaded.inspect_err(|_| self.reservation = None).map(|()| PrefetchOutcome::Cached)
    }

    /// The image by digest, unless the kubelet will find it in the runtime. So far no quota has been spent.
    async fn find_missing(&self) -> Result<Option<PrefetchRequest>, Failure> {
        let (wanted, prefetcher) = (&self.task.wanted, self.task.prefetcher);
        let mut request = PrefetchRequest { image: wanted.image.clone(), kind: self.kind };
        if let Reference::Tag(_) = request.image.reference {
            if !wanted.pulls_always && prefetcher.runtime.has(&request.image).await {
                return Ok(None);
            }
            let reference = Reference::Digest(prefetcher.daemon.prefetch_resolve(&request).await?);
            request.image = ImageRef { reference, ..request.image };
        }
        Ok((!prefetcher.runtime.has(&request.image).await).then_some(request))
    }

    /// Decides whether to unpack, and returns how many of the lowest layers the pull will not ask for.
    async fn inspect(&mut self, description: &ImageDescription) -> usize {
        let prefetcher = self.task.prefetcher;
        let Some(unpacker) = prefetcher.unpacker else { return 0 };
        let ImageDescription { manifest, config, anonymous, .. } = description;
        match unpacker.snapshots(manifest, config, prefetcher.settings.min_free).await {
            Ok(snapshots) if *anonymous => self.snapshots.insert(snapshots).present_layers(),
            Ok(snapshots) => {
                self.not_unpacked = Some("it is private, and share_private does not cover it".into());
                snapshots.present_layers()
            }
            Err(declined) => {
                self.not_unpacked = Some(declined.message);
                0
            }
        }
    }

    /// Returns whether the runtime now has every layer.
    async fn unpack(&mut self, request: &PrefetchRequest) -> bool {
        let (task, prefetcher) = (self.task, self.task.prefetcher);
        let Some(snapshots) = &mut self.snapshots else { return false };
        let open = async |layer: &Digest| {
            let stream = PrefetchStreamRequest { of: request.clone(), layer: layer.clone() };
            prefetcher.daemon.prefetch_stream(&stream).await.map_err(|it| DeclineReason::Download.because(it))
        };
        let result: Result<(), Declined> = tokio::select! {
            biased;
            () = prefetcher.until(|plan| plan.disk_pressure) => {
                Err(DeclineReason::Disk.because("the node is under disk pressure"))
            }
            result = snapshots.unpack(task.rank.clone(), open) => result,
        };
        let Err(declined) = result else { return true };
        snapshots.release().await;
        self.not_unpacked = Some(declined.message);
        false
    }

    /// Logs how [`Self::run`] has ended, if it has, and tells the daemon.
    pub async fn report(&self, ended: Option<Result<PrefetchOutcome, Failure>>) -> PrefetchOutcome {
        let (outcome, cause) = match ended {
            Some(Ok(outcome)) => (outcome, self.not_unpacked.clone()),
            Some(Err(failure)) => (outcome_of(failure.kind), Some(failure.message)),
            None => (PrefetchOutcome::Stopped, None),
        };
        let is_ready = matches!(outcome, PrefetchOutcome::Unpacked | PrefetchOutcome::Cached);
        let record = PrefetchRecord {
            image: self.task.wanted.image.clone(),
            kind: self.kind,
            outcome,
            cause,
            bytes: if is_ready { self.size } else { 0 },
            seconds: self.started.elapsed().as_millis() as f64 / 1000.0,
            unpacking: self.snapshots.as_ref().map(Snapshots::work).unwrap_or_default(),
        };
        log(&record);
        if let Err(error) = self.task.prefetcher.daemon.report_prefetched(&record).await {
            debug!(%error, "cannot report to the daemon");
        }
        outcome
    }

    /// Keeps the snapshots for as long as they are of use and the disk has room for them.
    pub async fn keep(&mut self) -> Infallible {
        if let Some(snapshots) = &mut self.snapshots {
            tokio::select! {
                () = snapshots.until_unneeded() => {}
                () = self.task.prefetcher.until(|plan| plan.disk_pressure) => {}
            }
            snapshots.release().await;
        }
        pending().await
    }

    pub async fn release(self) {
        if let Some(mut snapshots) = self.snapshots {
            snapshots.release().await;
        }
    }
}

/// The download of an image's layers into the cache.
struct Download {
    moved: Cell<Instant>,
    ended: CancellationToken,
}

impl Default for Download {
    fn default() -> Self {
        Self { moved: Cell::new(Instant::now()), ended: CancellationToken::new() }
    }
}

impl Download {
    async fn run(&self, task: &Task<'_>, request: PrefetchLayersRequest) -> Result<(), Failure> {
        let _ended = self.ended.clone().drop_guard();
        let mut as_bound = request.clone();
        as_bound.of.kind = PrefetchKind::Bound;
        // The second request joins the same downloads, and raises their priority.
        let promoted = async {
            task.until_bound().await;
            self.follow(task, &as_bound).await
        };
        tokio::select! {
            () = self.ended.cancelled() => Ok(()),
            result = self.follow(task, &request) => result,
            result = promoted, if request.of.kind == PrefetchKind::Guess => result,
        }
    }

    async fn follow(&self, task: &Task<'_>, request: &PrefetchLayersRequest) -> Result<(), Failure> {
        let mut most = 0;
        let on_progress = |progress: Progress| {
            if progress.bytes > most {
                most = progress.bytes;
                self.moved.set(Instant::now());
            }
        };
        task.prefetcher.daemon.prefetch_layers(request).await?.finish(on_progress).await?;
        Ok(())
    }

    async fn until_stalled(&self) {
        while self.moved.get().elapsed() < YIELD_AFTER {
            sleep_until(self.moved.get() + YIELD_AFTER).await;
        }
    }
}

fn outcome_of(failure: FailureKind) -> PrefetchOutcome {
    match failure {
        FailureKind::Denied => PrefetchOutcome::Denied,
        FailureKind::NotFound | FailureKind::NoPlatform => PrefetchOutcome::NotFound,
        FailureKind::NoRoom => PrefetchOutcome::NoRoom,
        FailureKind::Invalid | FailureKind::Unavailable => PrefetchOutcome::Failed,
    }
}

/// An image that only the pod's own secret opens is routine, and the kubelet reports a missing one.
fn log(PrefetchRecord { image, kind, outcome, cause, bytes, seconds, .. }: &PrefetchRecord) {
    use PrefetchOutcome::*;
    let (kind, name, left) = (kind.as_str(), outcome.as_str(), "left an image to its pull");
    match outcome {
        Unpacked | Cached => {
            info!(%image, kind, outcome = name, bytes, seconds, cause, "prefetched an image")
        }
        NoRoom | Failed => info!(%image, kind, outcome = name, cause, "{left}"),
        Present | Denied | NotFound | Stopped => debug!(%image, kind, outcome = name, cause, "{left}"),
    }
}
