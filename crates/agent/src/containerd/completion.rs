//! The loop that finds the images in containerd that lack blobs, whatever left them so: a kill, a pull that was given
//! up halfway, an earlier version, or damage to a shared file.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use nearpull_admin::{Client, Declined, IncompleteImage};
use nearpull_oci::{Digest, ImageRef, Manifest, Name, Platform};
use tokio::time::{Instant, timeout};
use tracing::{debug, warn};

use super::{
    blobs::{Handover, Supply},
    client::Containerd,
    setup::Setup,
    unpacker::Unpacker,
};
use crate::unpack::{Image, Stats};

const PERIOD: Duration = Duration::from_secs(10);
/// An image that cannot be completed is tried again after a pause, which doubles up to the second of these.
const PAUSES: (Duration, Duration) = (PERIOD, Duration::from_secs(3600));
const MANIFESTS_OF_ONE_IMAGE: usize = 64;

enum Standing {
    Whole,
    Incomplete { image: IncompleteImage, pause: Duration, due: Instant },
}

pub struct Completion<'a> {
    unpacker: &'a Unpacker,
    supply: Supply<'a>,
    /// Of the images that containerd has now.
    known: HashMap<(Name, Digest), Standing>,
}

pub async fn run(unpacker: &Unpacker, proxy: &Client) -> Infallible {
    let (mut completion, mut mended) = (Completion::new(unpacker, Supply::Proxy(proxy)), Vec::new());
    loop {
        if let Ok(damaged) = proxy.damaged().await {
            let suspect = Vec::from_iter(damaged.iter().filter(|it| !mended.contains(*it)).cloned());
            match completion.round(&suspect).await {
                Ok(incomplete) => {
                    if incomplete.is_empty() {
                        mended = damaged;
                    }
                    let _ = proxy.report_incomplete(&incomplete).await;
                }
                Err(error) => debug!(%error, "cannot look for incomplete images"),
            }
        }
        let _ = timeout(PERIOD, unpacker.pull_ended.notified()).await;
    }
}

impl<'a> Completion<'a> {
    pub fn new(unpacker: &'a Unpacker, supply: Supply<'a>) -> Self {
        Self { unpacker, supply, known: HashMap::new() }
    }

    /// Returns the images that are still incomplete.
    pub async fn round(&mut self, suspect: &[Digest]) -> Result<Vec<IncompleteImage>, Declined> {
        let containerd = self.unpacker.connect().await?;
        let mut images = containerd.images().await?;
        // CRI also lists each image under its ID, and by its digest, which says less than its tag.
        images.retain(|(name, _)| !name.starts_with("sha256:"));
        images.sort_by_key(|(name, _)| name.contains('@'));
        let (mut now, mut setup) = (HashMap::new(), None);
        for (spelling, root) in images {
            let Some(key) = spelling
                .parse::<ImageRef>()
                .ok()
                .map(|it| (it.name, root))
                .filter(|key| !now.contains_key(key))
            else {
                continue;
            };
            let pause = match self.known.remove(&key) {
                Some(Standing::Incomplete { pause, due, .. }) if due <= Instant::now() => {
                    PAUSES.1.min(pause * 2)
                }
                Some(Standing::Whole) if !suspect.is_empty() => PAUSES.0,
                Some(standing) => {
                    now.insert(key, standing);
                    continue;
                }
                None => PAUSES.0,
            };
            let setup = match &setup {
                Some(setup) => setup,
                None => setup.insert(self.unpacker.any_setup(&containerd).await?),
            };
            let standing = match self.complete(&containerd, setup, &key, suspect).await {
                Ok(()) => Standing::Whole,
                Err(cause) => {
                    warn!(image = spelling, %cause, "an image lacks a layer's blob");
                    Standing::Incomplete {
                        image: IncompleteImage { image: spelling, cause: cause.message },
                        pause,
                        due: Instant::now() + pause,
                    }
                }
            };
            now.insert(key, standing);
        }
        self.known = now;
        let incomplete = |standing: &Standing| {
            if let Standing::Incomplete { image, .. } = standing { Some(image.clone()) } else { None }
        };
        Ok(self.known.values().filter_map(incomplete).collect())
    }

    async fn complete(
        &self,
        containerd: &Containerd,
        setup: &Setup,
        (name, root): &(Name, Digest),
        suspect: &[Digest],
    ) -> Result<(), Declined> {
        let handover = Handover { unpacker: self.unpacker, containerd, setup, supply: self.supply, name };
        let mut pending = vec![root.clone()];
        for _ in 0..MANIFESTS_OF_ONE_IMAGE {
            let Some(digest) = pending.pop() else { break };
            let bytes = containerd.read(&digest).await?;
            let Some(manifest) =
                bytes.and_then(|bytes| Manifest::new(bytes.into(), None, Some(&digest)).ok())
            else {
                continue;
            };
            pending.extend(
                Platform::host()
                    .select(&manifest.contents().manifests)
                    .into_iter()
                    .map(|it| it.digest.clone()),
            );

            // Its pull may be about to give containerd blobs that only it has.
            drop(self.unpacker.pulls.lock(&digest).await);
            // A lazy snapshotter's images lack their blobs on purpose.
            if let Some(config) = &manifest.contents().config
                && containerd.refers_to_snapshots(&config.digest).await?
                && let Some(config) = containerd.read(&config.digest).await?
                && let Ok(image) = Image::parse(
                    &String::from_utf8_lossy(manifest.bytes()),
                    &String::from_utf8_lossy(&config),
                )
            {
                handover.complete(&digest, &image, &Stats::default(), suspect).await?;
            }
        }
        Ok(())
    }
}
