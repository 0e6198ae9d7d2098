//! The proxy's side of one held pull: keeping it held, reading its layers as its client, and releasing it.

use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_admin::{
    BlobPlace, Client, DeclineReason, Declined, FIRST_RENEWAL, FailureKind, HeldPull, LayerReader,
    LayerRequest, LayerStream, UnpackRecord, time_to_move,
};
use nearpull_oci::Digest;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::{image::Image, stats::Stats};
use crate::runtime::{LayerSource, store_later};

const CONFIRMATION_DEADLINE: Duration = FIRST_RENEWAL.saturating_sub(Duration::from_secs(1));
const RENEW_EVERY: Duration = Duration::from_secs(1);

pub fn longest_hold(image: &Image) -> Duration {
    Duration::from_secs(2 * 3600) + time_to_move(image.size_above(0))
}

pub struct Held<'a> {
    pub proxy: &'a Client,
    pub pull: HeldPull,
    /// Cancelled when the agent stops, or has lost the proxy that holds this pull.
    pub session: CancellationToken,
    pub stats: Stats,
    started: Instant,
}

impl<'a> Held<'a> {
    pub fn new(proxy: &'a Client, pull: HeldPull, session: CancellationToken) -> Self {
        Self { proxy, pull, session, stats: Stats::default(), started: Instant::now() }
    }

    /// Any process on the node can make a request on loopback. Releases the pull unless `check` finds it to be the runtime's.
    pub async fn confirm<T>(&self, check: impl Future<Output = Result<T, Declined>>) -> Option<T> {
        let late = |_| Err(DeclineReason::Runtime.because("the runtime did not confirm the pull in time"));
        match timeout(CONFIRMATION_DEADLINE, check).await.unwrap_or_else(late) {
            Ok(confirmed) => Some(confirmed),
            Err(declined) => self.release(Some(declined)).await.and(None),
        }
    }

    /// Holds the pull for as long as `work` takes, and releases it. Returns why it was declined if it was.
    pub async fn hold_for(
        &self,
        image: &Image,
        stays_open: bool,
        work: impl Future<Output = Result<(), Declined>>,
    ) -> Option<DeclineReason> {
        let renew = async {
            loop {
                if let Err(error) = self.proxy.renew_hold(&self.pull.id, stays_open).await {
                    return self.of_proxy(error, DeclineReason::Agent);
                }
                sleep(RENEW_EVERY).await;
            }
        };
        let declined = tokio::select! {
            biased;
            () = self.session.cancelled() => Some(DeclineReason::Agent.because("the agent or the proxy stopped")),
            declined = renew => Some(declined),
            () = sleep(longest_hold(image)) => Some(DeclineReason::Download.because("the image took too long to arrive")),
            result = work => result.err(),
        };
        self.release(declined).await
    }

    fn request(&self, digest: &Digest, size: u64, blob: BlobPlace) -> LayerRequest {
        LayerRequest {
            reader: LayerReader::Hold(self.pull.id.clone()),
            digest: digest.clone(),
            size: Some(size),
            blob,
        }
    }

    fn of_proxy(&self, error: nearpull_admin::Error, otherwise: DeclineReason) -> Declined {
        match &error {
            nearpull_admin::Error::Failed(failure) if failure.kind == FailureKind::NotFound => {
                DeclineReason::Cancelled.because(error)
            }
            nearpull_admin::Error::Failed(failure) if failure.kind != FailureKind::Invalid => {
                otherwise.because(error)
            }
            // The proxy that holds the pull is out of reach. Hanging up on it is the one way left to release the pull.
            _ => {
                self.session.cancel();
                DeclineReason::Agent.because(error)
            }
        }
    }

    /// Lets the pull go on, and returns why it was declined if it was.
    async fn release(&self, mut declined: Option<Declined>) -> Option<DeclineReason> {
        // When the session ends, the proxy releases and records its pulls by itself.
        if !self.session.is_cancelled()
            && let Err(error) = self.proxy.release_hold(&self.pull.id).await
        {
            declined.get_or_insert(self.of_proxy(error, DeclineReason::Agent));
        }
        let record = UnpackRecord {
            image: self.pull.name.clone(),
            manifest: self.pull.manifest_digest.clone(),
            seconds: self.started.elapsed().as_millis() as f64 / 1000.0,
            work: self.stats.work(),
            declined,
        };
        if !self.session.is_cancelled()
            && let Err(error) = self.proxy.report_unpacked(&record).await
        {
            debug!(%error, "cannot report to the proxy");
        }
        log(&record);
        record.declined.map(|declined| declined.reason)
    }
}

fn log(UnpackRecord { image, manifest, seconds, work, declined }: &UnpackRecord) {
    let (layers, reused_layers, stages) = (work.layers, work.reused_layers, work.stages_text());
    let Some(Declined { reason, message }) = declined else {
        if layers == 0 {
            return info!(%image, %manifest, reused_layers, seconds, "the runtime has every layer of an image already");
        }
        let (files, bytes) = (work.files, work.bytes);
        return info!(%image, %manifest, layers, reused_layers, files, bytes, seconds, stages, "unpacked an image");
    };
    let (cause, text) = (message, "left the unpacking to the runtime");
    match reason {
        DeclineReason::OtherClient => debug!(%image, %manifest, reason = reason.as_str(), cause, "{text}"),
        _ => warn!(%image, %manifest, layers, seconds, reason = reason.as_str(), cause, "{text}"),
    }
}

impl LayerSource for Held<'_> {
    fn huge(&self) -> Option<u64> {
        self.pull.huge
    }

    fn is_for_pull(&self) -> bool {
        true
    }

    fn open<'a>(
        &'a self,
        digest: &'a Digest,
        size: u64,
        blob: BlobPlace,
    ) -> BoxFuture<'a, Result<LayerStream, Declined>> {
        async move {
            let opened = self.proxy.open_layer(&self.request(digest, size, blob)).await;
            opened.map_err(|error| self.of_proxy(error, DeclineReason::Download))
        }
        .boxed()
    }

    fn arrived<'a>(&'a self, digest: &'a Digest, size: u64, blob: BlobPlace) -> BoxFuture<'a, ()> {
        async move { drop(self.proxy.layer_file(&self.request(digest, size, blob)).await) }.boxed()
    }

    fn store_later(&self, digest: &Digest, size: u64) {
        let reader = LayerReader::Image(self.pull.name.clone());
        store_later(self.proxy, LayerRequest { reader, ..self.request(digest, size, BlobPlace::Cache) });
    }

    fn may_read<'a>(&'a self, digest: &'a Digest, size: u64) -> BoxFuture<'a, bool> {
        async move { self.proxy.check_layer_access(&self.request(digest, size, BlobPlace::Cache)).await.is_ok() }.boxed()
    }
}
