//! The cache as an operator sees it: images rather than files. Nothing here asks a registry or counts as a use.

use std::{
    collections::{BTreeMap, HashSet},
    io,
    sync::Arc,
    time::SystemTime,
};

use nearpull_oci::{Digest, ImageRef, Manifest, Name, Reference};
use nearpull_store::{BlobLink, Key, ManifestLink, Note, Store, Tagged};

/// Indexes may list indexes. Real ones go two deep, and have a few dozen entries.
const MANIFESTS_OF_ONE_IMAGE: usize = 1024;

#[derive(Debug, Clone)]
pub struct StoredImage {
    pub image: ImageRef,
    pub digest: Digest,
    /// What is stored of it. A layer that several images share counts for each.
    pub size: u64,
    pub last_use: Option<SystemTime>,
    /// For at least one platform, every layer is stored.
    pub is_complete: bool,
}

pub struct Images {
    store: Arc<Store>,
}

impl Images {
    pub(crate) fn new(store: Arc<Store>) -> Self {
        Self { store }
    }

    /// By name. An image is listed by digest only if no tag or index leads to it.
    pub async fn list(&self) -> io::Result<Vec<StoredImage>> {
        let mut tags = self.store.notes::<Tagged>().await?;
        // The last one for a tag wins: that of the clients that take the most.
        tags.sort_by_key(|tagged| tagged.accept);
        let image = |name, reference| ImageRef { name, reference };
        let mut roots: BTreeMap<ImageRef, Digest> = tags
            .into_iter()
            .map(|tagged| (image(tagged.name, Reference::Tag(tagged.tag)), tagged.digest))
            .collect();

        let links = self.store.notes::<ManifestLink>().await?;
        let mut reached: HashSet<(Name, Digest)> =
            roots.iter().map(|(image, digest)| (image.name.clone(), digest.clone())).collect();
        for link in &links {
            let manifest = self.store.peek_manifest(&Key::manifest(&link.name.registry, &link.digest)).await;
            let children = manifest.iter().flat_map(|manifest| &manifest.contents().manifests);
            reached.extend(children.map(|child| (link.name.clone(), child.digest.clone())));
        }
        let untagged =
            links.into_iter().filter(|link| !reached.contains(&(link.name.clone(), link.digest.clone())));
        roots.extend(
            untagged.map(|link| (image(link.name, Reference::Digest(link.digest.clone())), link.digest)),
        );

        let mut images = Vec::new();
        for (image, digest) in roots {
            images.extend(self.describe(image, digest).await);
        }
        Ok(images)
    }

    async fn describe(&self, image: ImageRef, digest: Digest) -> Option<StoredImage> {
        let manifests = self.manifests_under(&image.name, &digest).await;
        let registry = image.name.registry.clone();
        let last_use = self.store.last_use(&Key::manifest(&registry, manifests.first()?.digest())).await;
        let mut stored = StoredImage { image, digest, size: 0, last_use, is_complete: false };
        let mut counted = HashSet::new();
        for manifest in &manifests {
            let mut is_complete = manifest.contents().manifests.is_empty();
            for blob in manifest.contents().blobs() {
                let last_use = self.store.last_use(&Key::blob(&registry, &blob.digest)).await;
                if last_use.is_some() && counted.insert(&blob.digest) {
                    stored.size = stored.size.saturating_add(blob.size);
                }
                is_complete &= last_use.is_some();
            }
            stored.is_complete |= is_complete;
        }
        Some(stored)
    }

    /// The stored manifests that `root` leads to, itself first.
    async fn manifests_under(&self, name: &Name, root: &Digest) -> Vec<Arc<Manifest>> {
        let (mut found, mut queue) = (Vec::<Arc<Manifest>>::new(), vec![root.clone()]);
        for next in 0..MANIFESTS_OF_ONE_IMAGE {
            let Some(digest) = queue.get(next) else { break };
            if let Some(manifest) = self.store.peek_manifest(&Key::manifest(&name.registry, digest)).await {
                let room = MANIFESTS_OF_ONE_IMAGE - queue.len();
                queue.extend(
                    manifest.contents().manifests.iter().take(room).map(|child| child.digest.clone()),
                );
                found.push(manifest);
            }
        }
        found
    }

    /// Deletes an image's files, but not those that a pin holds. Returns the room freed, if the name was known.
    pub async fn remove(&self, image: &ImageRef) -> io::Result<Option<u64>> {
        let name = &image.name;
        let (mut keys, roots): (Vec<Key>, Vec<Digest>) = match &image.reference {
            Reference::Digest(digest) => (Vec::new(), vec![digest.clone()]),
            Reference::Tag(tag) => {
                let tags = self.store.notes::<Tagged>().await?.into_iter();
                tags.filter(|it| it.name == *name && it.tag == *tag)
                    .map(|tagged| (tagged.key(), tagged.digest))
                    .unzip()
            }
        };
        for root in &roots {
            for manifest in self.manifests_under(name, root).await {
                keys.extend(files_of(name, &manifest).map(|(key, _)| key));
            }
        }
        if keys.is_empty() { Ok(None) } else { self.store.remove(keys).await.map(Some) }
    }
}

/// All that serving one manifest and its blobs under `name` takes, with sizes. A note counts as one block.
pub fn files_of<'a>(name: &'a Name, manifest: &'a Manifest) -> impl Iterator<Item = (Key, u64)> + 'a {
    let length = manifest.media_type().len() + 1 + manifest.bytes().len();
    let own = [
        (Key::manifest(&name.registry, manifest.digest()), length as u64),
        (ManifestLink::key_of(name, manifest.digest()), 0),
    ];
    let blobs = manifest.contents().blobs();
    own.into_iter().chain(blobs.flat_map(|blob| {
        [(Key::blob(&name.registry, &blob.digest), blob.size), (BlobLink::key_of(name, &blob.digest), 0)]
    }))
}
