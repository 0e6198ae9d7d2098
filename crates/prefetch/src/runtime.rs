//! What the runtime has, from the best witness that the agent has access to.

use nearpull_cluster::agent::Plan;
use nearpull_node::cri;
use nearpull_oci::{ImageRef, Reference};
use nearpull_unpack::Unpacker;
use tokio::sync::watch;

pub struct Runtime<'a> {
    pub cri: Option<cri::Runtime>,
    pub unpacker: Option<&'a Unpacker>,
    pub plan: watch::Receiver<Plan>,
}

impl Runtime<'_> {
    pub async fn has(&self, image: &ImageRef) -> bool {
        // containerd stores the manifest as its pull begins, so this also finds a pull that has gone to the registry.
        if let (Some(unpacker), Reference::Digest(digest)) = (self.unpacker, &image.reference) {
            return unpacker.has_manifest(digest).await;
        }
        if let Some(cri) = &self.cri
            && let Ok(found) = cri.image_digests(image).await
        {
            return found.is_some();
        }
        self.plan.borrow().in_runtime.contains(image)
    }
}
