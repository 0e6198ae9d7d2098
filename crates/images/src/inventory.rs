//! The cache as an operator sees it: images rather than files. Nothing here asks a registry or counts as a use.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    io,
    sync::Arc,
    time::SystemTime,
};

use futures_util::future::BoxFuture;
use nearpull_cache::{Cache, Records, Removal};
use nearpull_oci::{Digest, ImageRef, Manifest, Name, Platform, Reference};
use nearpull_policy::RecordKey;
use nearpull_store::{Key, KnownName, Store};

/// Indexes may list indexes. Real ones go two deep, and have a few dozen entries.
const MANIFESTS_OF_ONE_IMAGE: usize = 1024;

#[derive(Debug, Clone)]
pub struct StoredImage {
    pub image: ImageRef,
    pub digest: Digest,
    /// What is stored of it. A layer that several images share counts for each.
    pub size: u64,
    pub last_use: Option<SystemTime>,
    /// For at least one platform, all that a runtime may ask for is stored.
    pub is_complete: bool,
    pub is_kept: bool,
    /// It is kept, and the registry has said that it no longer has it.
    pub is_deleted: bool,
}

pub struct Inventory<'a> {
    store: &'a Store,
    records: &'a Records,
}

impl<'a> Inventory<'a> {
    pub(crate) fn new(cache: &'a Cache) -> Self {
        Self { store: cache.store(), records: cache.records() }
    }

    /// By name. An image is listed by digest only if no tag or index leads to it.
    pub fn list(&self) -> BoxFuture<'_, io::Result<Vec<StoredImage>>> {
        Box::pin(async move {
            let mut known = self.store.known_names().await?;
            // The last one for a tag wins: the latest of the clients that take the most.
            known.sort_by_key(|it| {
                (if let RecordKey::Tag { accept, .. } = it.key { accept } else { 0 }, it.confirmed)
            });
            let mut roots: BTreeMap<ImageRef, (Digest, RecordKey)> = BTreeMap::new();
            for KnownName { name, key, digest, .. } in known {
                let Some(digest) = digest else { continue };
                let reference = match &key {
                    RecordKey::Tag { tag, .. } => Reference::Tag(tag.clone()),
                    _ => Reference::Digest(digest.clone()),
                };
                roots.insert(ImageRef { name, reference }, (digest, key));
            }

            let mut reached: HashSet<(Name, Digest)> = HashSet::new();
            for (ImageRef { name, .. }, (digest, key)) in &roots {
                let manifest = self.store.peek_manifest(&Key::manifest(&name.registry, digest)).await;
                let children =
                    manifest.iter().flat_map(|it| &it.contents().manifests).map(|child| &child.digest);
                reached.extend(
                    children.chain(key.is_tag().then_some(digest)).map(|it| (name.clone(), it.clone())),
                );
            }
            let mut images = Vec::new();
            for (image, (digest, key)) in roots {
                if key.is_tag() || !reached.contains(&(image.name.clone(), digest.clone())) {
                    images.extend(self.describe(image, digest, &key).await);
                }
            }
            Ok(images)
        })
    }

    async fn describe(&self, image: ImageRef, digest: Digest, key: &RecordKey) -> Option<StoredImage> {
        let manifests = self.manifests_under(&image.name, &digest).await;
        let registry = image.name.registry.clone();
        let last_use = self.store.last_use(&Key::manifest(&registry, manifests.first()?.digest())).await;
        let is_kept = self.records.keeps_image(&image.name, &digest).await;
        let is_deleted = is_kept && self.records.is_deleted(&image.name, key).await;
        let mut stored =
            StoredImage { image, digest, size: 0, last_use, is_complete: false, is_kept, is_deleted };
        let (mut counted, mut complete) = (HashSet::new(), HashSet::new());
        // Each comes after the manifests that it names.
        for manifest in manifests.iter().rev() {
            let entries = &manifest.contents().manifests;
            let has_all = |platform: Platform| {
                let selected = platform.select(entries);
                !selected.is_empty() && selected.iter().all(|entry| complete.contains(&entry.digest))
            };
            let mut is_complete = entries.is_empty()
                || entries
                    .iter()
                    .map(|entry| entry.platform.clone().unwrap_or_else(Platform::host))
                    .any(has_all);
            for blob in manifest.contents().blobs() {
                let last_use = self.store.last_use(&Key::blob(&registry, &blob.digest)).await;
                if last_use.is_some() && counted.insert(&blob.digest) {
                    stored.size = stored.size.saturating_add(blob.size);
                }
                is_complete &= last_use.is_some();
            }
            complete.extend(is_complete.then(|| manifest.digest()));
        }
        stored.is_complete = complete.contains(&stored.digest);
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

    /// Deletes an image's files, but not those that a pin or another kept image needs. For a tag, `also` are digests
    /// that it has resolved to elsewhere. A kept digest takes the tags that lead to it along.
    pub fn remove<'b>(
        &'b self,
        image: &'b ImageRef,
        also: &'b [Digest],
    ) -> BoxFuture<'b, io::Result<Removal>> {
        Box::pin(async move {
            let name = &image.name;
            let is_named = |it: &KnownName| match (&it.key, &image.reference) {
                (RecordKey::Tag { tag, .. }, Reference::Tag(named)) => tag == named && it.digest.is_some(),
                (RecordKey::Tag { .. }, Reference::Digest(named)) => {
                    it.digest.as_ref() == Some(named) && self.records.is_kept(name)
                }
                _ => false,
            };
            let mut tags = self.store.known_names().await?;
            tags.retain(|it| it.name == *name && is_named(it));
            let mut roots: BTreeSet<Digest> =
                tags.iter().filter_map(|it| it.digest.clone()).chain(also.to_vec()).collect();
            if let Reference::Digest(digest) = &image.reference {
                roots.insert(digest.clone());
            }

            let (mut files, mut keys) =
                (Vec::from_iter(tags.iter().map(|it| Key::confirmation(name, &it.key))), Vec::new());
            for root in &roots {
                for manifest in self.manifests_under(name, root).await {
                    files.extend(files_of(name, &manifest).map(|(key, _)| key));
                    keys.push(RecordKey::Manifest(manifest.digest().clone()));
                }
            }
            let copies = usize::from(!files.is_empty());
            files
                .extend(roots.iter().map(|root| Key::confirmation(name, &RecordKey::Manifest(root.clone()))));
            keys.extend(roots.iter().cloned().map(RecordKey::Manifest));
            keys.extend(tags.into_iter().map(|it| it.key));

            let needed = self.needed_by_kept(image, &roots).await?;
            files.retain(|key| !needed.contains(key));
            for key in &keys {
                if !needed.contains(&Key::confirmation(name, key)) {
                    self.records.forget(name, key).await;
                }
            }
            let freed = self.store.remove(files).await?;
            Ok(Removal { copies, freed, digests: roots.into_iter().collect(), problems: Vec::new() })
        })
    }

    /// The files of the kept images other than `image`, which means `roots`. They may be the last copies anywhere.
    async fn needed_by_kept(&self, image: &ImageRef, roots: &BTreeSet<Digest>) -> io::Result<HashSet<Key>> {
        let mut needed = HashSet::new();
        if !self.records.keeps_any() {
            return Ok(needed);
        }
        let is_by_digest = matches!(image.reference, Reference::Digest(_));
        let is_root = |name: &Name, digest: &Digest| *name == image.name && roots.contains(digest);
        for other in self.list().await?.into_iter().filter(|it| it.is_kept && it.image != *image) {
            let name = &other.image.name;
            let is_other_tag = !is_by_digest && matches!(other.image.reference, Reference::Tag(_));
            if is_root(name, &other.digest) && !is_other_tag {
                continue;
            }
            for manifest in self.manifests_under(name, &other.digest).await {
                if !(is_by_digest && is_root(name, manifest.digest())) {
                    needed.extend(files_of(name, &manifest).map(|(key, _)| key));
                }
            }
        }
        Ok(needed)
    }
}

/// All that serving one manifest and its blobs under `name` takes, with sizes. A record counts as one block.
pub fn files_of<'a>(name: &'a Name, manifest: &'a Manifest) -> impl Iterator<Item = (Key, u64)> + 'a {
    let length = manifest.media_type().len() + 1 + manifest.bytes().len();
    let own = [
        (Key::manifest(&name.registry, manifest.digest()), length as u64),
        (Key::confirmation(name, &RecordKey::Manifest(manifest.digest().clone())), 0),
    ];
    let blobs = manifest.contents().blobs();
    own.into_iter().chain(blobs.flat_map(|blob| {
        [
            (Key::blob(&name.registry, &blob.digest), blob.size),
            (Key::confirmation(name, &RecordKey::Blob(blob.digest.clone())), 0),
        ]
    }))
}
