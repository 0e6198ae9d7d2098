//! Storing and pinning an image for the operator, with the node's credentials.

use nearpull_cache::{Cache, ManifestAnswer};
use nearpull_oci::{Accept, ImageRef, Name, Platform};
use nearpull_policy::RecordKey;
use nearpull_store::{Key, Pin};

use crate::{
    fetch::{EVERY_IMAGE, Fetch, FetchError, OPERATOR, Progress, blobs_of},
    inventory::files_of,
};

pub struct Warmed {
    /// What the image's name has resolved to.
    pub root: ManifestAnswer,
    pub size: u64,
    pub is_public: bool,
}

pub async fn warm(
    cache: &Cache,
    image: &ImageRef,
    name: &Name,
    platform: Platform,
    owner: Option<&str>,
    progress: &Progress,
) -> Result<Warmed, FetchError> {
    let fetch = Fetch { cache, caller: &OPERATOR, name };
    let (root, manifests) = fetch.manifests(&image.reference, &platform, EVERY_IMAGE).await?;
    let mut files: Vec<(Key, u64)> = manifests.iter().flat_map(|manifest| files_of(name, manifest)).collect();
    let tag = Some(RecordKey::of(&image.reference, &Accept::anything())).filter(RecordKey::is_tag);
    files
        .extend([RecordKey::Repository].into_iter().chain(tag).map(|key| (Key::confirmation(name, &key), 0)));
    let (image, digest) = (image.clone(), root.digest.clone());
    let pin = Pin { image, platform, owner: owner.unwrap_or_default().into(), digest, files };
    cache.store().check_pin(pin.clone()).await?;

    // The second time is for what other pulls have evicted meanwhile.
    for _ in 0..2 {
        fetch.store_blobs(blobs_of(&manifests), progress).await?;
    }
    if owner.is_some() {
        cache.store().pin(pin).await?;
    }
    Ok(Warmed { is_public: cache.is_public(name, &root.digest).await, root, size: progress.read().1 })
}
