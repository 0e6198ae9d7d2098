//! What all images share.

use std::{path::Path, time::Duration};

use nearpull_admin::{DeclineReason, Declined};
use tokio::{sync::watch, time::timeout};

use super::{
    chain_locks::ChainLocks,
    offers::Offers,
    staged::StagedImages,
    unsupported::{Unsupported, unsupported},
};
use crate::{layer_queue::LayerQueue, settings::UnpackSettings};

/// How long an image waits for the self-test of an agent that has just started.
const SELF_TEST_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Shared {
    pub settings: UnpackSettings,
    pub extractor: nearpull_layer::Settings,
    pub queue: LayerQueue,
    pub chains: ChainLocks,
    pub staged: StagedImages,
    pub offers: Offers,
    /// Whether this node can unpack, once that has been tested.
    pub is_ready: watch::Sender<Option<bool>>,
}

impl Shared {
    pub fn new(settings: UnpackSettings) -> Self {
        let defaults = nearpull_layer::Settings::default();
        let threads = settings.threads.unwrap_or(defaults.threads);
        // The running program, even if an upgrade has replaced its file.
        let extractor = nearpull_layer::Settings { program: "/proc/self/exe".into(), threads, ..defaults };
        let (chains, staged, offers, is_ready) = Default::default();
        Self {
            settings,
            queue: LayerQueue::new(extractor.clone()),
            extractor,
            chains,
            staged,
            offers,
            is_ready,
        }
    }

    /// Extracts a built-in layer, which shows that the agent has the privileges and the mounts that it needs.
    pub async fn self_test(
        &self,
        staging: impl Future<Output = Result<impl AsRef<Path>, Declined>>,
    ) -> Result<(), Unsupported> {
        let failed = |cause: &dyn std::fmt::Display| {
            let fix =
                "give the agent the runtime's directory and the capabilities that docs/requirements.md lists";
            unsupported(format_args!("a trial layer could not be unpacked: {cause}"), fix)
        };
        let staging = staging.await.map_err(|cause| failed(&cause))?;
        self.queue.extractor().check(staging.as_ref()).await.map_err(|cause| failed(&cause))
    }

    pub async fn require_ready(&self) -> Result<(), Declined> {
        let mut readiness = self.is_ready.subscribe();
        match timeout(SELF_TEST_TIMEOUT, readiness.wait_for(Option::is_some)).await {
            Ok(Ok(ready)) if *ready == Some(true) => Ok(()),
            _ => Err(DeclineReason::Runtime.because("this node cannot unpack at present")),
        }
    }
}
