//! One try at one image: see whether it is needed, download it, unpack it, and keep it for its pull.

use std::{convert::Infallible, future::pending, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_admin::{
    BlobPlace, Client, DeclineReason, Declined, Failure, FailureKind, ImageDescription, LayerReader,
    LayerRequest, LayerStream, PrefetchKind, PrefetchLayersRequest, PrefetchOutcome, PrefetchRecord,
};
use nearpull_oci::{Digest, Manifest};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info};

use super::{
    access::{self, Closed},
    context::Task,
    disk_budget::Reservation,
    download::{Download, YIELD_AFTER},
    permits::Permit,
};
use crate::runtime::{LayerSource, Layers, store_later};

/// Of equally urgent downloads the proxy serves the first. So an image lets the one before it begin, but not for long.
const KEEP_ORDER_FOR: Duration = Duration::from_millis(250);

pub struct Attempt<'a> {
    task: &'a Task<'a>,
    kind: PrefetchKind,
    started: Instant,
    /// The compressed size of the layers that the runtime lacked.
    size: u64,
    manifest: Option<Digest>,
    /// Of room in the cache, until it is unpacked, and of the budget for guesses, until it is no longer wanted.
    reservation: Option<Reservation<'a>>,
    loan: Option<Reservation<'a>>,
    layers: Option<Box<dyn Layers + 'a>>,
    /// Why it is not unpacked, though unpacking is on.
    not_unpacked: Option<String>,
    /// What would open it, if it is private and nothing did.
    fix: Option<String>,
}

impl<'a> Attempt<'a> {
    pub fn new(task: &'a Task<'a>) -> Self {
        let (kind, started) = (task.rank.borrow().kind, Instant::now());
        Self {
            task,
            kind,
            started,
            size: 0,
            manifest: None,
            reservation: None,
            loan: None,
            layers: None,
            not_unpacked: None,
            fix: None,
        }
    }

    pub fn kind(&self) -> PrefetchKind {
        self.kind
    }

    pub fn is_closed(&self) -> bool {
        self.fix.is_some()
    }

    /// Gives the permit up as soon as the download has ended.
    pub async fn run(&mut self, permit: Option<Permit<'_>>) -> Result<PrefetchOutcome, Failure> {
        let (download, yields) = (Download::start(), self.kind != PrefetchKind::Bound);
        let ended = CancellationToken::new();
        let hold_permit = async {
            tokio::select! {
                () = ended.cancelled() => {}
                () = download.until_stalled_for(YIELD_AFTER), if yields => {}
            }
            drop(permit);
            pending::<Infallible>().await
        };
        tokio::select! {
            outcome = self.prefetch(&download, &ended) => outcome,
            never = hold_permit => match never {},
        }
    }

    async fn prefetch(
        &mut self,
        download: &Download,
        ended: &CancellationToken,
    ) -> Result<PrefetchOutcome, Failure> {
        let (task, context) = (self.task, self.task.context);
        let found = access::find(task, self.kind).await.map_err(|Closed { failure, fix }| {
            self.fix = fix;
            failure
        });
        let Some((request, description)) = found? else { return Ok(PrefetchOutcome::Present) };
        self.manifest = Some(Digest::sha256(description.manifest.as_bytes()));
        let present = self.inspect(&description).await;
        self.size =
            description.layer_sizes.iter().skip(present).fold(0, |sum, size| size.saturating_add(sum));
        if let Some(previous) = &task.after {
            let _ = timeout(KEEP_ORDER_FOR, previous.cancelled()).await;
        }
        task.begun.cancel();
        let (disk, room) = (&context.disk, description.cache_room);
        let spares_the_cache = self.layers.as_ref().is_some_and(|it| it.spares_the_cache());
        let huge = huge_layers(&description, present).filter(|_| spares_the_cache).collect::<Vec<_>>();
        let cached = huge.iter().fold(self.size, |left, (_, size)| left.saturating_sub(*size));
        match self.kind {
            PrefetchKind::Guess if task.wanted.rollout.is_some() => {
                self.loan = Some(disk.lend_to_deployment(self.size, cached, room)?)
            }
            PrefetchKind::Guess => disk.spend_on_guess(self.size, cached, room)?,
            PrefetchKind::Bound => self.reservation = Some(disk.reserve(self.kind, cached, room).await?),
            PrefetchKind::Rollout => {
                let promoted = task.until_bound().then(|()| disk.reserve(PrefetchKind::Bound, cached, room));
                self.reservation = Some(tokio::select! {
                    reserved = disk.reserve(self.kind, cached, room) => reserved?,
                    reserved = promoted => reserved?,
                });
            }
        }

        // The download is not tied to the unpacking, which has to queue.
        let all = PrefetchLayersRequest {
            of: request.clone(),
            skip: present,
            except: self.layers.iter().flat_map(|it| it.stored()).cloned().collect(),
        };
        let mut layers = all.clone();
        layers.except.extend(huge.iter().map(|(digest, _)| digest.clone()));
        let downloading = async {
            let _ended = ended.clone().drop_guard();
            ended.run_until_cancelled(download_layers(task, download, layers)).await.unwrap_or(Ok(()))
        };
        let (downloaded, is_unpacked) = tokio::join!(downloading, async {
            let reader = if description.anonymous { LayerReader::Prefetch } else { LayerReader::Staging };
            let is_unpacked = self.unpack(reader(request.clone()), description.huge).await;
            if is_unpacked {
                ended.cancel();
            }
            is_unpacked
        });
        if is_unpacked {
            self.reservation = None;
            return Ok(if description.anonymous {
                PrefetchOutcome::Unpacked
            } else {
                PrefetchOutcome::Staged
            });
        }
        let downloaded = match downloaded {
            Ok(()) if !huge.is_empty() => download_layers(task, download, all).await,
            downloaded => downloaded,
        };
        downloaded
            .inspect_err(|_| (self.reservation, self.loan) = (None, None))
            .map(|()| PrefetchOutcome::Cached)
    }

    /// Decides whether to unpack, and returns how many of the lowest layers the pull will not ask for.
    async fn inspect(&mut self, description: &ImageDescription) -> usize {
        let context = self.task.context;
        let (Some(backend), Some(settings)) = (&context.runtime.backend, &context.settings.prefetch) else {
            return 0;
        };
        match backend.inspect(description.clone(), settings.min_free).await {
            Ok(layers) => self.layers.insert(layers).present(),
            Err(declined) => {
                self.not_unpacked = Some(declined.message);
                0
            }
        }
    }

    /// Returns whether every layer is now committed or staged.
    async fn unpack(&mut self, reader: LayerReader, huge: Option<u64>) -> bool {
        let (task, context) = (self.task, self.task.context);
        let Some(layers) = &mut self.layers else { return false };
        let source = FromProxy { proxy: context.proxy, reader, huge };
        let result: Result<(), Declined> = tokio::select! {
            biased;
            () = context.until(|plan| plan.disk_pressure) => {
                Err(DeclineReason::Disk.because("the node is under disk pressure"))
            }
            result = layers.unpack(task.rank.clone(), &source) => result,
        };
        let Err(declined) = result else { return true };
        layers.release().await;
        self.not_unpacked = Some(declined.message);
        false
    }

    /// Logs how [`Self::run`] has ended, if it has, and tells the proxy.
    pub async fn report(&self, ended: Option<Result<PrefetchOutcome, Failure>>) -> PrefetchOutcome {
        let (outcome, cause) = match ended {
            Some(Ok(outcome)) => (outcome, self.not_unpacked.clone()),
            Some(Err(failure)) => (outcome_of(failure.kind), Some(failure.message)),
            None => (PrefetchOutcome::Stopped, None),
        };
        let is_ready =
            matches!(outcome, PrefetchOutcome::Unpacked | PrefetchOutcome::Staged | PrefetchOutcome::Cached);
        let rollout = self.task.wanted.rollout.as_ref().filter(|_| self.kind != PrefetchKind::Bound);
        let record = PrefetchRecord {
            image: self.task.wanted.image.clone(),
            kind: self.kind,
            outcome,
            cause,
            fix: self.fix.clone(),
            pods: self.task.wanted.pods.clone(),
            rollout: rollout.map(|it| it.workload.to_string()),
            bytes: if is_ready { self.size } else { 0 },
            seconds: self.started.elapsed().as_millis() as f64 / 1000.0,
            unpacking: self.layers.as_ref().map(|it| it.work()).unwrap_or_default(),
            manifest: self.manifest.clone(),
        };
        log(&record);
        if let Err(error) = self.task.context.proxy.report_prefetched(&record).await {
            debug!(%error, "cannot report to the proxy");
        }
        outcome
    }

    /// Keeps the layers for as long as they are of use and the disk has room for them.
    pub async fn keep(&mut self) -> Infallible {
        if let Some(layers) = &mut self.layers {
            tokio::select! {
                () = layers.until_unneeded() => {}
                () = self.task.context.until(|plan| plan.disk_pressure) => {}
            }
            layers.release().await;
        }
        pending().await
    }

    pub async fn release(self) {
        if let Some(mut layers) = self.layers {
            layers.release().await;
        }
    }
}

async fn download_layers(
    task: &Task<'_>,
    download: &Download,
    request: PrefetchLayersRequest,
) -> Result<(), Failure> {
    let follow = |kind| {
        let mut request = request.clone();
        request.of.kind = kind;
        async move {
            download.follow(task.context.proxy.prefetch_layers(&request).await?, drop).await?;
            Ok(())
        }
    };
    // The second request joins the same downloads, and raises their priority.
    let promoted = task.until_bound().then(|()| follow(PrefetchKind::Bound));
    tokio::select! {
        result = follow(request.of.kind) => result,
        result = promoted, if request.of.kind != PrefetchKind::Bound => result,
    }
}

/// The digest and the size of each huge one among the layers above the lowest `present`.
fn huge_layers(image: &ImageDescription, present: usize) -> impl Iterator<Item = (Digest, u64)> {
    let manifest = Manifest::new(image.manifest.clone().into(), None, None).ok();
    let layers = manifest.into_iter().flat_map(|it| it.contents().layers.clone()).skip(present);
    layers
        .filter(|layer| image.huge.is_some_and(|huge| layer.size >= huge))
        .map(|layer| (layer.digest, layer.size))
}

struct FromProxy<'a> {
    proxy: &'a Client,
    reader: LayerReader,
    huge: Option<u64>,
}

impl FromProxy<'_> {
    fn request(&self, digest: &Digest, size: u64, blob: BlobPlace) -> LayerRequest {
        LayerRequest { reader: self.reader.clone(), digest: digest.clone(), size: Some(size), blob }
    }
}

impl LayerSource for FromProxy<'_> {
    fn huge(&self) -> Option<u64> {
        self.huge
    }

    fn is_for_pull(&self) -> bool {
        false
    }

    fn open<'a>(
        &'a self,
        digest: &'a Digest,
        size: u64,
        blob: BlobPlace,
    ) -> BoxFuture<'a, Result<LayerStream, Declined>> {
        async move {
            let opened = self.proxy.open_layer(&self.request(digest, size, blob)).await;
            opened.map_err(|error| DeclineReason::Download.because(error))
        }
        .boxed()
    }

    fn arrived<'a>(&'a self, digest: &'a Digest, size: u64, blob: BlobPlace) -> BoxFuture<'a, ()> {
        async move { drop(self.proxy.layer_file(&self.request(digest, size, blob)).await) }.boxed()
    }

    fn store_later(&self, digest: &Digest, size: u64) {
        store_later(self.proxy, self.request(digest, size, BlobPlace::Cache));
    }
}

fn outcome_of(failure: FailureKind) -> PrefetchOutcome {
    match failure {
        FailureKind::Denied | FailureKind::NeedsLogin => PrefetchOutcome::Denied,
        FailureKind::NotFound | FailureKind::NoPlatform => PrefetchOutcome::NotFound,
        FailureKind::NoRoom => PrefetchOutcome::NoRoom,
        FailureKind::Invalid | FailureKind::Unavailable => PrefetchOutcome::Failed,
    }
}

/// An image that only the pod's own secret opens is routine, and the kubelet reports a missing one.
fn log(
    PrefetchRecord { image, kind, outcome, cause, bytes, seconds, unpacking, rollout, .. }: &PrefetchRecord,
) {
    use PrefetchOutcome::*;
    let (kind, name, left) = (kind.as_str(), outcome.as_str(), "left an image to its pull");
    match outcome {
        Unpacked | Staged | Cached => {
            let (layers, files, stages) = (unpacking.layers, unpacking.files, unpacking.stages_text());
            info!(%image, kind, rollout, outcome = name, bytes, seconds, layers, files, stages, cause, "prefetched an image")
        }
        NoRoom | Failed => info!(%image, kind, outcome = name, cause, "{left}"),
        Present | Denied | NotFound | Stopped => debug!(%image, kind, outcome = name, cause, "{left}"),
    }
}
