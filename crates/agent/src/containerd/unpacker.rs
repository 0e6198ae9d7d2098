//! What all of containerd's images share.

use std::path::PathBuf;

use nearpull_layer::Extractor;
use nearpull_oci::Digest;
use nearpull_upstream::ExpiringMap;
use tokio::sync::Notify;

use super::{client::Containerd, lease::Leases, setup::Setup};
use crate::{
    settings::UnpackSettings,
    unpack::{ChainLocks, Shared, Unsupported},
};

const HELD_REMEMBERED: usize = 256;

pub struct Unpacker {
    pub(crate) shared: Shared,
    runtime: nearpull_node::Settings,
    pub(crate) cache_dir: PathBuf,
    /// For blobs that are being handed over, and for the manifests of held pulls.
    pub(crate) blobs: ChainLocks,
    pub(crate) pulls: ChainLocks,
    /// The manifests of pulls that the proxy has held, and that were thus not direct.
    pub(crate) held: ExpiringMap<Digest, ()>,
    /// Checks the diffIDs of those blobs, one at a time, and so is never in a pull's way.
    pub(crate) checker: Extractor,
    pub(crate) pull_ended: Notify,
    pub(crate) leases: Leases,
}

impl Unpacker {
    pub fn new(settings: UnpackSettings, runtime: nearpull_node::Settings, cache_dir: PathBuf) -> Self {
        let (shared, (blobs, pulls, pull_ended, leases)) = (Shared::new(settings), Default::default());
        let checker = Extractor::new(nearpull_layer::Settings { threads: 1, ..shared.extractor.clone() });
        Self {
            shared,
            runtime,
            cache_dir,
            blobs,
            pulls,
            held: ExpiringMap::new(HELD_REMEMBERED),
            checker,
            pull_ended,
            leases,
        }
    }

    pub(crate) async fn connect(&self) -> Result<Containerd, Unsupported> {
        Ok(Containerd::connect(&self.shared.settings.socket).await?)
    }

    pub(crate) async fn setup(&self, containerd: &Containerd) -> Result<Setup, Unsupported> {
        let setup = self.any_setup(containerd).await?;
        setup.ruled_out.clone().map_or(Ok(setup), Err)
    }

    /// Also one that rules unpacking out.
    pub(crate) async fn any_setup(&self, containerd: &Containerd) -> Result<Setup, Unsupported> {
        Setup::read(containerd, &self.shared.settings, &self.runtime, &self.cache_dir).await
    }
}
