//! The huge layers that this node can send to peers although it has no blob of them.
//!
//! A layer is offered under a name that stands for its blob's digest and its diffID together, from the moment that it
//! begins to arrive. Its archive ends only once both have been verified. Its recipe lies beside its files in the runtime's
//! store, so the runtime removes the two together.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use nearpull_admin::{ArchiveRequest, Client, LayerOffer};
use nearpull_layer::{Extractor, Finished, Reason, Rebuildable};
use nearpull_oci::Digest;
use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

const RECIPE: &str = "nearpull.recipe";
const DESCRIPTION: &str = "nearpull.json";
/// Each takes a process of about 4 MiB.
const MOST_UPLOADS: usize = 16;
const REPEAT_EVERY: Duration = Duration::from_secs(10);

type Table = watch::Sender<BTreeMap<Digest, Offer>>;

pub struct Offers {
    table: Arc<Table>,
    uploads: Semaphore,
    have_been_read: OnceLock<()>,
}

#[derive(Clone)]
struct Offer {
    description: LayerOffer,
    layer: Rebuildable,
    /// The runtime's directory for the layer, once it is there.
    home: Option<PathBuf>,
    withdrawn: CancellationToken,
}

/// A layer that is not in the runtime's store yet. Dropping this withdraws it, and ends its uploads.
pub struct Offered {
    table: Arc<Table>,
    offer: Offer,
}

impl Default for Offers {
    fn default() -> Self {
        Self { table: Arc::default(), uploads: Semaphore::new(MOST_UPLOADS), have_been_read: OnceLock::new() }
    }
}

impl Offers {
    pub fn begin(&self, description: LayerOffer, layer: Rebuildable) -> Offered {
        Offered {
            table: self.table.clone(),
            offer: Offer { description, layer, home: None, withdrawn: CancellationToken::new() },
        }
    }

    /// Forgets the layers that the runtime has removed. The first call finds those of earlier agents in `layers`, each
    /// of whose directories has its files under `root`.
    pub async fn refresh(&self, layers: PathBuf, root: &'static str) {
        let (table, is_first) = (self.table.clone(), self.have_been_read.set(()).is_ok());
        let refresh = move || {
            let homes = is_first.then(|| fs::read_dir(layers)).into_iter().flatten().flatten().flatten();
            let found = Vec::from_iter(homes.filter_map(|home| read(home.path(), root).ok()));
            table.send_modify(|all| {
                all.extend(found.into_iter().map(|offer| (offer.description.name.clone(), offer)));
                all.retain(|_, offer| !offer.layer.is_gone() && !offer.withdrawn.is_cancelled());
            });
        };
        let _ = tokio::task::spawn_blocking(refresh).await;
    }

    /// Keeps the proxy told.
    pub async fn publish(&self, proxy: &Client) -> Infallible {
        let mut table = self.table.subscribe();
        loop {
            let offers =
                Vec::from_iter(table.borrow_and_update().values().map(|offer| offer.description.clone()));
            let _ = proxy.offer_layers(&offers).await;
            let _ = timeout(REPEAT_EVERY, table.changed()).await;
        }
    }

    /// A request that gets no archive gets one that is cut short, so that the peer goes on to its next source at once.
    pub async fn upload(&self, extractor: &Extractor, proxy: &Client, request: ArchiveRequest) {
        let offer = self.table.borrow().get(&request.name).cloned();
        let (Ok(out), Some(offer), Ok(_permit)) =
            (proxy.open_archive(&request).await, offer, self.uploads.try_acquire())
        else {
            return;
        };
        let rebuild = extractor.rebuild(&offer.layer, request.offset, offer.home.is_none(), out);
        match (offer.withdrawn.run_until_cancelled(rebuild).await, &offer.home) {
            (Some(Err(cause)), Some(home)) if cause.reason == Reason::Corrupt => {
                warn!(layer = %home.display(), %cause, "no longer offering a layer to peers");
                withdraw(&self.table, &offer);
                let _ = tokio::fs::remove_file(home.join(DESCRIPTION)).await;
            }
            (Some(Err(cause)), _) => debug!(%cause, "an upload to a peer has ended early"),
            _ => {}
        }
    }
}

impl Offered {
    /// Makes it known, with about how many times its blob's size its archive is.
    pub fn announce(&mut self, expansion: f64) {
        self.offer.description.expansion = expansion;
        let name = self.offer.description.name.clone();
        self.table.send_modify(|all| drop(all.insert(name, self.offer.clone())));
    }

    /// Puts what a later agent needs into the runtime's directory for the layer. Blocks.
    pub fn settle_in(mut self, home: &Path, layer: &Finished) {
        let write = || {
            fs::rename(layer.recipe(), home.join(RECIPE))?;
            fs::write(home.join(DESCRIPTION), serde_json::to_vec(&self.offer.description)?)
        };
        if write().is_ok() {
            self.offer.home = Some(home.into());
            self.announce(self.offer.description.expansion);
        }
    }
}

impl Drop for Offered {
    fn drop(&mut self) {
        if self.offer.home.is_none() {
            withdraw(&self.table, &self.offer);
        }
    }
}

fn withdraw(table: &Table, offer: &Offer) {
    offer.withdrawn.cancel();
    table.send_modify(|all| all.retain(|_, offer| !offer.withdrawn.is_cancelled()));
}

fn read(home: PathBuf, root: &str) -> io::Result<Offer> {
    let description = serde_json::from_slice(&fs::read(home.join(DESCRIPTION))?)?;
    let layer = Rebuildable::open(&home.join(root), &home.join(RECIPE))?;
    Ok(Offer { description, layer, home: Some(home), withdrawn: CancellationToken::new() })
}
