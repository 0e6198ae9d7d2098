//! What all of CRI-O's images share.

use super::{daemon::Daemon, site::Sites, store::Store};
use crate::{
    settings::UnpackSettings,
    unpack::{Shared, Unsupported},
};

pub struct Crio {
    pub(super) shared: Shared,
    pub(super) sites: Sites,
    runtime: nearpull_node::Settings,
}

impl Crio {
    pub fn new(settings: UnpackSettings, runtime: nearpull_node::Settings) -> Self {
        Self { shared: Shared::new(settings), sites: Sites::default(), runtime }
    }

    /// A restart can change its settings, so they are read anew for each image.
    pub(super) async fn connect(&self) -> Result<(Daemon, Store), Unsupported> {
        let daemon = Daemon::ask(&self.shared.settings.socket).await?;
        let store = Store::open(&self.runtime.host_root, &daemon.storage_root).await?;
        Ok((daemon, store))
    }

    /// containers/storage syncs its records, and no layer's files.
    pub(super) fn syncs(&self) -> bool {
        self.shared.settings.sync.unwrap_or(false)
    }
}
