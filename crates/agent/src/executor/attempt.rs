//! One try at one image: see whether it is needed, download it, unpack it, and keep it for its pull.

use std::{convert::Infallible, future::pending, os::fd::OwnedFd, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_admin::{
    Client, DeclineReason, Declined, Failure, FailureKind, ImageDescription, LayerReader, PrefetchKind,
    PrefetchLayersRequest, PrefetchOutcome, PrefetchRecord, PrefetchRequest,
};
use nearpull_oci::{Digest, ImageRef, Reference};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info};

use super::{
    context::Task,
    disk_budget::Reservation,
    download::{Download, YIELD_AFTER},
    permits::Permit,
};
use crate::runtime::{LayerSource, Layers};

/// Of equally urgent downloads the proxy serves the first. So an image lets the one before it begin, but not for long.
const KEEP_ORDER_FOR: Duration = Duration::from_millis(250);

pub struct Attempt<'a> {
    task: &'a Task<'a>,
    kind: PrefetchKind,
    started: Instant,
    /// The compressed size of the layers that the runtime lacked.
    size: u64,
    reservation: Option<Reservation<'a>>,
    layers: Option<Box<dyn Layers + 'a>>,
    /// Why it is not unpacked, though unpacking is on.
    not_unpacked: Option<String>,
}

impl<'a> Attempt<'a> {
    pub fn new(task: &'a Task<'a>) -> Self {
        let (kind, started) = (task.rank.borrow().kind, Instant::now());
        Self { task, kind, started, size: 0, reservation: None, layers: None, not_unpacked: None }
    }

    pub fn kind(&self) -> PrefetchKind {
        self.kind
    }

    /// Gives the permit up as soon as the download has ended.
    pub async fn run(&mut self, permit: Option<Permit<'_>>) -> Result<PrefetchOutcome, Failure> {
        let (download, is_guess) = (Download::start(), self.kind == PrefetchKind::Guess);
        let ended = CancellationToken::new();
        let hold_permit = async {
            tokio::select! {
                () = ended.cancelled() => {}
                () = download.until_stalled_for(YIELD_AFTER), if is_guess => {}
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
        let Some(request) = self.find_missing().await? else { return Ok(PrefetchOutcome::Present) };
        let description = context.proxy.prefetch_describe(&request).await?;
        let present = self.inspect(&description).await;
        self.size =
            description.layer_sizes.iter().skip(present).fold(0, |sum, size| size.saturating_add(sum));
        if let Some(previous) = &task.after {
            let _ = timeout(KEEP_ORDER_FOR, previous.cancelled()).await;
        }
        task.begun.cancel();
        match self.kind {
            PrefetchKind::Guess => context.disk.spend_on_guess(self.size, description.cache_room)?,
            PrefetchKind::Bound => {
                self.reservation = Some(context.disk.reserve(self.size, description.cache_room).await?);
            }
        }

        // The download is not tied to the unpacking, which has to queue.
        let layers = PrefetchLayersRequest { of: request.clone(), skip: present };
        let downloading = async {
            let _ended = ended.clone().drop_guard();
            ended.run_until_cancelled(download_layers(task, download, layers)).await.unwrap_or(Ok(()))
        };
        let (downloaded, is_unpacked) = tokio::join!(downloading, async {
            let is_unpacked = self.unpack(&request).await;
            if is_unpacked {
                ended.cancel();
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
        let (wanted, context) = (&self.task.wanted, self.task.context);
        let mut request = PrefetchRequest { image: wanted.image.clone(), kind: self.kind };
        if let Reference::Tag(_) = request.image.reference {
            if !wanted.pulls_always && context.runtime_has(&request.image).await {
                return Ok(None);
            }
            let reference = Reference::Digest(context.proxy.prefetch_resolve(&request).await?);
            request.image = ImageRef { reference, ..request.image };
        }
        Ok((!context.runtime_has(&request.image).await).then_some(request))
    }

    /// Decides whether to unpack, and returns how many of the lowest layers the pull will not ask for.
    async fn inspect(&mut self, description: &ImageDescription) -> usize {
        let context = self.task.context;
        let (Some(backend), Some(settings)) = (&context.runtime.backend, &context.settings.prefetch) else {
            return 0;
        };
        match backend.inspect(description.clone(), settings.min_free).await {
            Ok(layers) if description.anonymous => self.layers.insert(layers).present(),
            Ok(layers) => {
                self.not_unpacked = Some("it is private, and share_private does not cover it".into());
                layers.present()
            }
            Err(declined) => {
                self.not_unpacked = Some(declined.message);
                0
            }
        }
    }

    /// Returns whether the runtime now has every layer.
    async fn unpack(&mut self, request: &PrefetchRequest) -> bool {
        let (task, context) = (self.task, self.task.context);
        let Some(layers) = &mut self.layers else { return false };
        let source = FromProxy(context.proxy, request);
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
        let is_ready = matches!(outcome, PrefetchOutcome::Unpacked | PrefetchOutcome::Cached);
        let record = PrefetchRecord {
            image: self.task.wanted.image.clone(),
            kind: self.kind,
            outcome,
            cause,
            bytes: if is_ready { self.size } else { 0 },
            seconds: self.started.elapsed().as_millis() as f64 / 1000.0,
            unpacking: self.layers.as_ref().map(|it| it.work()).unwrap_or_default(),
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
        result = promoted, if request.of.kind == PrefetchKind::Guess => result,
    }
}

struct FromProxy<'a>(&'a Client, &'a PrefetchRequest);

impl LayerSource for FromProxy<'_> {
    fn open<'a>(&'a self, digest: &'a Digest) -> BoxFuture<'a, Result<OwnedFd, Declined>> {
        let stream = self.0.open_layer(LayerReader::Prefetch(self.1.clone()), digest);
        stream.map(|opened| opened.map_err(|error| DeclineReason::Download.because(error))).boxed()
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
