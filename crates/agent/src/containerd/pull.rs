//! One pull that the proxy holds: confirm it with containerd, unpack its image, release it, and clean up.

use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_admin::{
    Client, DeclineReason, Declined, FIRST_RENEWAL, FailureKind, HeldPull, LayerReader, LayerRequest,
    LayerStream, UnpackRecord,
};
use nearpull_oci::Digest;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::{
    blobs::{Handover, Supply, is_kept},
    client::{self, Containerd},
    image::Image,
    lease::{self, Lease, TAKEOVER_GRACE},
    stats::Stats,
    unpacker::{Purpose, Unpacker},
};
use crate::runtime::LayerSource;

const CONFIRMATION_DEADLINE: Duration = FIRST_RENEWAL.saturating_sub(Duration::from_secs(1));
const RENEW_EVERY: Duration = Duration::from_secs(1);
/// The lease must outlast the unpacking.
const LONGEST_HOLD: Duration = lease::LIFETIME.saturating_sub(Duration::from_secs(60 * 60));
/// How long a lease waits for containerd to take the snapshots over.
const TAKEOVER: Duration = Duration::from_secs(30);
const LOOK_EVERY: Duration = Duration::from_millis(250);

pub struct Pull<'a> {
    pub unpacker: &'a Unpacker,
    pub proxy: &'a Client,
    pub held: HeldPull,
    /// Cancelled when the agent stops, or has lost the proxy that holds this pull.
    pub session: CancellationToken,
}

impl Pull<'_> {
    pub async fn run(self) {
        let (start, stats) = (Instant::now(), Stats::default());
        let late = |_| Err(DeclineReason::Runtime.because("containerd did not confirm the pull in time"));
        let (containerd, image) =
            match timeout(CONFIRMATION_DEADLINE, self.confirm()).await.unwrap_or_else(late) {
                Ok(confirmed) => confirmed,
                Err(declined) => {
                    self.release(start, &stats, Some(declined)).await;
                    return;
                }
            };
        let _under_way = self.unpacker.pulls.try_lock(&self.held.manifest_digest);
        let lease = self.unpacker.leases.reserve(&containerd);
        let declined = tokio::select! {
            biased;
            () = self.session.cancelled() => Some(DeclineReason::Agent.because("the agent or the proxy stopped")),
            declined = self.keep_holding(&containerd, &image) => Some(declined),
            result = self.unpack(&containerd, &lease, &image, &stats) => result.err(),
        };
        let reason = self.release(start, &stats, declined).await;
        self.clean_up(&containerd, &image, lease, reason).await;
        if reason.is_none() {
            self.session.run_until_cancelled(self.give_blobs(&containerd, &image, &stats)).await;
        }
        self.unpacker.pull_ended.notify_one();
    }

    async fn unpack(
        &self,
        containerd: &Containerd,
        lease: &Lease,
        image: &Image,
        stats: &Stats,
    ) -> Result<(), Declined> {
        let has_other_snapshotter = self.unpacker.setup(containerd).await?.has_other_snapshotter;
        if has_other_snapshotter && self.held.is_at_manifest {
            return Err(DeclineReason::Image
                .because("its config is embedded, and another snapshotter may need its blobs at once"));
        }
        let staged = self.unpacker.staged.of(&self.held.name, &self.held.manifest, image.layers.len());
        let unpacked =
            self.unpacker.unpack(containerd, lease, image, Purpose::Pull(&staged), self, stats).await;
        // The pod's container may be on that snapshotter, and is created as soon as the pull ends.
        if has_other_snapshotter {
            self.give_blobs(containerd, image, stats).await;
        }
        unpacked
    }

    /// What this cannot give, the next round of completion tries again and reports.
    async fn give_blobs(&self, containerd: &Containerd, image: &Image, stats: &Stats) {
        if let Ok(setup) = self.unpacker.setup(containerd).await {
            let handover = Handover {
                unpacker: self.unpacker,
                containerd,
                setup: &setup,
                supply: Supply::Proxy(self.proxy),
                name: &self.held.name,
            };
            let _ = handover.complete(&self.held.manifest_digest, image, stats, &[]).await;
        }
    }

    fn request(&self, digest: &Digest, size: u64) -> LayerRequest {
        LayerRequest {
            reader: LayerReader::Hold(self.held.id.clone()),
            digest: digest.clone(),
            size: Some(size),
        }
    }

    /// containerd's name for its download of the object that is held.
    fn held_download(&self, image: &Image) -> String {
        if self.held.is_at_manifest {
            format!("manifest-{}", self.held.manifest_digest)
        } else {
            format!("config-{}", image.config)
        }
    }

    /// Any process on the node can make a request on loopback. This one is the kubelet's pull only if containerd
    /// has stored its manifest and is downloading its config, or is downloading a manifest that embeds that.
    async fn confirm(&self) -> Result<(Containerd, Image), Declined> {
        let containerd = self.unpacker.connect().await?;
        let other_client =
            || DeclineReason::OtherClient.because("containerd is not pulling it for Kubernetes");
        if !self.held.is_at_manifest {
            containerd.content_labels(&self.held.manifest_digest).await?.ok_or_else(other_client)?;
        }
        let image = Image::parse(&self.held.manifest, &self.held.config)?;
        if !containerd.is_downloading(&self.held_download(&image)).await? {
            return Err(other_client());
        }
        Ok((containerd, image))
    }

    /// Renews the hold for as long as containerd waits on it, and then says why it has ended.
    async fn keep_holding(&self, containerd: &Containerd, image: &Image) -> Declined {
        let renew = async {
            loop {
                if let Err(error) = self.proxy.renew_hold(&self.held.id).await {
                    return self.of_proxy(error, DeclineReason::Agent);
                }
                sleep(RENEW_EVERY).await;
            }
        };
        // The proxy is slow to notice a pull that ends between two of its responses.
        let watch_containerd = async {
            loop {
                sleep(RENEW_EVERY).await;
                match containerd.download_age(&self.held_download(image)).await {
                    Ok(Some(_)) => {}
                    Ok(None) => return DeclineReason::Cancelled.because("the pull is no longer waiting"),
                    Err(error) => return error.into(),
                }
            }
        };
        tokio::select! {
            declined = renew => declined,
            declined = watch_containerd => declined,
            () = sleep(LONGEST_HOLD) => DeclineReason::Download.because("the image took too long to arrive"),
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
    async fn release(
        &self,
        start: Instant,
        stats: &Stats,
        mut declined: Option<Declined>,
    ) -> Option<DeclineReason> {
        // When the session ends, the proxy releases and records its pulls by itself.
        if !self.session.is_cancelled()
            && let Err(error) = self.proxy.release_hold(&self.held.id).await
        {
            declined.get_or_insert(self.of_proxy(error, DeclineReason::Agent));
        }
        let record = UnpackRecord {
            image: self.held.name.clone(),
            manifest: self.held.manifest_digest.clone(),
            seconds: start.elapsed().as_millis() as f64 / 1000.0,
            work: stats.work(),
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

    /// Deletes the lease once containerd no longer needs it, and with it whatever was staged and not committed.
    async fn clean_up(
        &self,
        containerd: &Containerd,
        image: &Image,
        lease: Lease,
        reason: Option<DeclineReason>,
    ) {
        let taken_over = async {
            let released = Instant::now();
            while let Ok(false) = has_taken_over(containerd, image, released).await {
                sleep(LOOK_EVERY).await;
            }
        };
        // The layers of a pull that was given up must not stay within reach of other images.
        let time_limit = if reason == Some(DeclineReason::Cancelled) { TAKEOVER_GRACE } else { TAKEOVER };
        let stopping = async {
            self.session.cancelled().await;
            sleep(TAKEOVER_GRACE).await;
        };
        tokio::select! {
            _ = timeout(time_limit, taken_over) => {}
            () = stopping => {}
        }
        lease.delete().await;
    }
}

/// containerd keeps the snapshots itself once the config refers to them, or once it has begun on a layer above them.
async fn has_taken_over(
    containerd: &Containerd,
    image: &Image,
    released: Instant,
) -> Result<bool, client::Error> {
    if containerd.refers_to_snapshots(&image.config).await? {
        return Ok(true);
    }
    // A listed download may be left over from an earlier pull, so it counts only after the grace.
    let layers = image.layers.iter().map(|layer| &layer.digest);
    Ok(released.elapsed() >= TAKEOVER_GRACE && containerd.lists_download_of(layers).await?)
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

impl LayerSource for Pull<'_> {
    fn open<'a>(&'a self, digest: &'a Digest, size: u64) -> BoxFuture<'a, Result<LayerStream, Declined>> {
        async move {
            self.proxy
                .open_layer(&self.request(digest, size))
                .await
                .map_err(|error| self.of_proxy(error, DeclineReason::Download))
        }
        .boxed()
    }

    fn arrived<'a>(&'a self, digest: &'a Digest, size: u64) -> BoxFuture<'a, ()> {
        async move { drop(self.proxy.layer_file(&self.request(digest, size)).await) }.boxed()
    }

    fn may_read<'a>(&'a self, digest: &'a Digest, size: u64) -> BoxFuture<'a, bool> {
        async move { self.proxy.check_layer_access(&self.request(digest, size)).await.is_ok() }.boxed()
    }

    fn wants_blob<'a>(&'a self, digest: &'a Digest) -> BoxFuture<'a, bool> {
        async move {
            let Ok(containerd) = self.unpacker.connect().await else { return false };
            // A pull that is held at its manifest has yet to show that.
            containerd
                .content_labels(&self.held.manifest_digest)
                .await
                .is_ok_and(|labels| labels.is_none_or(|it| is_kept(&it, digest)))
        }
        .boxed()
    }
}
