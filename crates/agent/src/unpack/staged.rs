//! The layers that were extracted ahead, and wait for a pull that the registry allows.
//!
//! A runtime gives a committed layer to any image that names it. So those of private images are not committed. They lie in
//! the site of their prefetch, which can be nobody's parent, and only this process knows what they are. A pull
//! finds them by its own registry, repository and manifest, and must be allowed each layer's blob before it takes one.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use nearpull_layer::Extracted;
use nearpull_oci::{Digest, Name};
use tokio::sync::Mutex;

use super::offers::Offered;

#[derive(Default)]
pub struct StagedImages(parking_lot::Mutex<HashMap<(Name, Digest), Weak<StagedImage>>>);

/// One slot for each layer. A prefetch locks a slot while it extracts, so a pull waits only for what is under way.
pub struct StagedImage(pub Vec<Mutex<Slot>>);

#[derive(Default)]
pub enum Slot {
    #[default]
    Empty,
    Ready(Box<StagedLayer>),
    /// A pull has taken the layer, or extracts it itself.
    Taken,
}

pub struct StagedLayer {
    pub extracted: Extracted,
    /// The key of the site that it lies in.
    pub site: String,
    /// It was made from its blob on this node, and not from a peer's archive.
    pub is_from_blob: bool,
    pub offered: Option<Offered>,
}

impl StagedImages {
    /// The layers last for as long as a prefetch or a pull of the image has this.
    pub fn of(&self, name: &Name, manifest: &str, layers: usize) -> Arc<StagedImage> {
        let (mut all, key) = (self.0.lock(), (name.clone(), Digest::sha256(manifest.as_bytes())));
        all.retain(|_, image| image.strong_count() > 0);
        let new = || Arc::new(StagedImage((0..layers).map(|_| Mutex::default()).collect()));
        let image = all.get(&key).and_then(Weak::upgrade).unwrap_or_else(new);
        all.insert(key, Arc::downgrade(&image));
        image
    }
}

impl StagedImage {
    /// One into which nothing can be staged.
    pub fn taken(layers: usize) -> Self {
        Self((0..layers).map(|_| Mutex::new(Slot::Taken)).collect())
    }

    /// Whether a prefetch has the layer or is at work on it. If not, none will begin.
    pub fn is_begun(&self, index: usize) -> bool {
        let Ok(mut slot) = self.0[index].try_lock() else { return true };
        let is_ready = matches!(*slot, Slot::Ready(_));
        if !is_ready {
            *slot = Slot::Taken;
        }
        is_ready
    }

    pub async fn take(&self, index: usize) -> Option<StagedLayer> {
        match std::mem::replace(&mut *self.0[index].lock().await, Slot::Taken) {
            Slot::Ready(layer) => Some(*layer),
            Slot::Empty | Slot::Taken => None,
        }
    }
}
