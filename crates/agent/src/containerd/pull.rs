//! One pull that the proxy holds: confirm it with containerd, unpack its image, release it, and clean up.

use std::time::Duration;

use nearpull_admin::{DeclineReason, Declined, HeldPull};
use tokio::time::{Instant, sleep, timeout};

use super::{
    blobs::{Handover, Supply, is_kept},
    client::{self, Containerd},
    direct,
    lease::Lease,
    target::Chain,
    unpacker::Unpacker,
};
use crate::unpack::{Blobs, Held, Image, Purpose, Unpacking, longest_hold, watch::TAKEOVER_GRACE};

/// The lease outlasts the longest hold by this much.
const LEASE_MARGIN: Duration = Duration::from_secs(3600);
/// How long a lease waits for containerd to take the snapshots over.
const TAKEOVER: Duration = Duration::from_secs(30);
const LOOK_EVERY: Duration = Duration::from_millis(250);
const WATCH_EVERY: Duration = Duration::from_secs(1);

pub struct Pull<'a> {
    pub unpacker: &'a Unpacker,
    pub held: Held<'a>,
}

impl Pull<'_> {
    pub async fn run(self) {
        self.unpacker.held.insert(self.held.pull.manifest_digest.clone(), (), direct::LONGEST_PULL);
        let Some((containerd, image)) = self.held.confirm(self.confirm()).await else { return };
        let _under_way = self.unpacker.pulls.try_lock(&self.held.pull.manifest_digest);
        let lease = self.unpacker.leases.reserve_for(&containerd, longest_hold(&image) + LEASE_MARGIN);
        let work = async {
            tokio::select! {
                declined = self.until_given_up(&containerd, &image) => Err(declined),
                result = self.unpack(&containerd, &lease, &image) => result,
            }
        };
        let reason = self.held.hold_for(&image, false, work).await;
        self.clean_up(&containerd, &image, lease, reason).await;
        if reason.is_none() {
            self.held.session.run_until_cancelled(self.give_blobs(&containerd, &image)).await;
        }
        self.unpacker.pull_ended.notify_one();
    }

    async fn unpack(&self, containerd: &Containerd, lease: &Lease, image: &Image) -> Result<(), Declined> {
        let (Held { pull, stats, .. }, shared) = (&self.held, &self.unpacker.shared);
        let staged = shared.staged.of(&pull.name, &pull.manifest, image.layers.len());
        let unpacking = Unpacking::begin(shared, image, Purpose::Pull(&staged), &self.held, stats);
        let mut setup = self.unpacker.setup(containerd).await?;
        if setup.has_other_snapshotter && pull.is_at_manifest {
            return Err(DeclineReason::Image
                .because("its config is embedded, and another snapshotter may need its blobs at once"));
        }
        // The manifest's labels show it also where containerd's configuration is out of reach.
        let labels = containerd.content_labels(&pull.manifest_digest).await?;
        if labels.is_some_and(|labels| !image.layers.iter().any(|layer| is_kept(&labels, &layer.digest))) {
            setup.blobs = Blobs::Discards;
        }
        let unpacked = Chain { containerd, setup: &setup, lease, image }.unpack(unpacking, stats).await;
        // The pod's container may be on that snapshotter, and is created as soon as the pull ends.
        if setup.has_other_snapshotter {
            self.give_blobs(containerd, image).await;
        }
        unpacked
    }

    /// What this cannot give, the next round of completion tries again and reports.
    async fn give_blobs(&self, containerd: &Containerd, image: &Image) {
        let Held { proxy, pull, stats, .. } = &self.held;
        if let Ok(setup) = self.unpacker.setup(containerd).await {
            let handover = Handover {
                unpacker: self.unpacker,
                containerd,
                setup: &setup,
                supply: Supply::Proxy(proxy),
                name: &pull.name,
            };
            let _ = handover.complete(&pull.manifest_digest, image, stats, &[]).await;
        }
    }

    /// It is the kubelet's pull only if containerd has stored its manifest and is downloading its config, or is downloading
    /// a manifest that embeds that.
    async fn confirm(&self) -> Result<(Containerd, Image), Declined> {
        let (containerd, pull) = (self.unpacker.connect().await?, &self.held.pull);
        let other_client =
            || DeclineReason::OtherClient.because("containerd is not pulling it for Kubernetes");
        if !pull.is_at_manifest {
            containerd.content_labels(&pull.manifest_digest).await?.ok_or_else(other_client)?;
        }
        let image = Image::parse(&pull.manifest, &pull.config)?;
        if !containerd.is_downloading(&held_download(pull, &image)).await? {
            return Err(other_client());
        }
        Ok((containerd, image))
    }

    /// The proxy is slow to notice a pull that ends between two of its responses.
    async fn until_given_up(&self, containerd: &Containerd, image: &Image) -> Declined {
        loop {
            sleep(WATCH_EVERY).await;
            match containerd.download_age(&held_download(&self.held.pull, image)).await {
                Ok(Some(_)) => {}
                Ok(None) => return DeclineReason::Cancelled.because("the pull is no longer waiting"),
                Err(error) => return error.into(),
            }
        }
    }

    /// Deletes the lease once containerd no longer needs it, and with it whatever was staged and not committed.
    /// containerd 1.6 does not lease the snapshots that it finds, and fails if one goes while it looks for the next.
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
            self.held.session.cancelled().await;
            sleep(TAKEOVER_GRACE).await;
        };
        tokio::select! {
            _ = timeout(time_limit, taken_over) => {}
            () = stopping => {}
        }
        lease.delete().await;
    }
}

/// containerd's name for its download of the object that is held.
fn held_download(pull: &HeldPull, image: &Image) -> String {
    if pull.is_at_manifest {
        format!("manifest-{}", pull.manifest_digest)
    } else {
        format!("config-{}", image.config)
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
