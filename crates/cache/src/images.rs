//! The cache as an operator sees it: images rather than files. Nothing here asks a registry or counts as a use.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    io,
    sync::Arc,
    time::SystemTime,
};

use nearpull_oci::{Digest, ImageRef, Manifest, Name, Reference};
use nearpull_store::{BlobLink, Key, ManifestLink, Note, Said, StatementList, Store, Tagged, Topic};

use crate::access::{Removal, Statements};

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
    pub is_kept: bool,
    /// It is kept, and the registry has said that it no longer has it.
    pub is_deleted: bool,
}

pub struct Images {
    store: Arc<Store>,
    statements: Arc<Statements>,
}

impl Images {
    pub(crate) fn new(store: Arc<Store>, statements: Arc<Statements>) -> Self {
        Self { store, statements }
    }

    /// By name. An image is listed by digest only if no tag or index leads to it.
    pub async fn list(&self) -> io::Result<Vec<StoredImage>> {
        let mut tags = self.tags().await?;
        // The last one for a tag wins: the latest of the clients that take the most.
        tags.sort_by_key(|tagged| (tagged.accept, tagged.checked));
        let image = |name, reference| ImageRef { name, reference };
        let mut roots: BTreeMap<ImageRef, (Digest, Topic)> = BTreeMap::new();
        for Tagged { name, tag, accept, digest, .. } in tags {
            roots.insert(image(name, Reference::Tag(tag.clone())), (digest, Topic::Tag { tag, accept }));
        }

        let links = self.store.notes::<ManifestLink>().await?;
        let mut reached: HashSet<(Name, Digest)> =
            roots.iter().map(|(image, (digest, _))| (image.name.clone(), digest.clone())).collect();
        for link in &links {
            let manifest = self.store.peek_manifest(&Key::manifest(&link.name.registry, &link.digest)).await;
            let children = manifest.iter().flat_map(|manifest| &manifest.contents().manifests);
            reached.extend(children.map(|child| (link.name.clone(), child.digest.clone())));
        }
        let untagged =
            links.into_iter().filter(|link| !reached.contains(&(link.name.clone(), link.digest.clone())));
        for ManifestLink { name, digest, .. } in untagged {
            let topic = Topic::Manifest(digest.clone());
            roots.insert(image(name, Reference::Digest(digest.clone())), (digest, topic));
        }

        let mut images = Vec::new();
        for (image, (digest, topic)) in roots {
            images.extend(self.describe(image, digest, &topic).await);
        }
        Ok(images)
    }

    /// This node's own tags, and those that it has second-hand.
    async fn tags(&self) -> io::Result<Vec<Tagged>> {
        let mut tags = self.store.notes::<Tagged>().await?;
        for statement in self.store.notes::<StatementList>().await?.into_iter().flat_map(|it| it.statements) {
            if let (Topic::Tag { tag, accept }, Said::Means { digest, media_type, size }) =
                (statement.topic, statement.said)
            {
                let (name, checked) = (statement.name, Some(statement.at));
                tags.push(Tagged { name, tag, accept, digest, media_type, size, checked });
            }
        }
        Ok(tags)
    }

    async fn describe(&self, image: ImageRef, digest: Digest, topic: &Topic) -> Option<StoredImage> {
        let manifests = self.manifests_under(&image.name, &digest).await;
        let registry = image.name.registry.clone();
        let last_use = self.store.last_use(&Key::manifest(&registry, manifests.first()?.digest())).await;
        let is_kept = self.statements.is_kept(&image.name);
        let is_deleted = self.statements.is_deleted(&image.name, topic).await;
        let mut stored =
            StoredImage { image, digest, size: 0, last_use, is_complete: false, is_kept, is_deleted };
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

    /// Deletes an image's files, but not those that a pin or another kept image needs. For a tag, `also` are digests
    /// that it has meant elsewhere. A kept digest takes the tags that lead to it along.
    pub async fn remove(&self, image: &ImageRef, also: &[Digest]) -> io::Result<Removal> {
        let name = &image.name;
        let is_named = |it: &Tagged| match &image.reference {
            Reference::Tag(tag) => it.tag == *tag,
            Reference::Digest(digest) => it.digest == *digest && self.statements.is_kept(name),
        };
        let mut tags = self.tags().await?;
        tags.retain(|it| it.name == *name && is_named(it));
        let mut roots: BTreeSet<Digest> =
            tags.iter().map(|it| it.digest.clone()).chain(also.to_vec()).collect();
        if let Reference::Digest(digest) = &image.reference {
            roots.insert(digest.clone());
        }

        let (mut keys, mut topics) = (Vec::from_iter(tags.iter().map(Note::key)), Vec::new());
        for root in &roots {
            for manifest in self.manifests_under(name, root).await {
                keys.extend(files_of(name, &manifest).map(|(key, _)| key));
                topics.push(Topic::Manifest(manifest.digest().clone()));
            }
        }
        let copies = usize::from(!keys.is_empty());
        keys.extend(roots.iter().map(|root| ManifestLink::key_of(name, root)));
        topics.extend(roots.iter().cloned().map(Topic::Manifest));
        topics.extend(tags.into_iter().map(|Tagged { tag, accept, .. }| Topic::Tag { tag, accept }));

        let needed = self.needed_by_kept(image, &roots).await?;
        keys.retain(|key| !needed.contains(key));
        for topic in &topics {
            if !matches!(topic, Topic::Manifest(digest) if needed.contains(&ManifestLink::key_of(name, digest)))
            {
                self.statements.forget(name, topic).await;
            }
        }
        let freed = self.store.remove(keys).await?;
        Ok(Removal { copies, freed, digests: roots.into_iter().collect(), problems: Vec::new() })
    }

    /// Removes an image from the peers and the bucket.
    pub async fn remove_elsewhere(&self, image: &ImageRef, digests: Vec<Digest>) -> Removal {
        self.statements.remove_elsewhere(image, digests).await
    }

    /// The files of the kept images other than `image`, which means `roots`. They may be the last copies anywhere.
    async fn needed_by_kept(&self, image: &ImageRef, roots: &BTreeSet<Digest>) -> io::Result<HashSet<Key>> {
        let mut needed = HashSet::new();
        if !self.statements.keeps_any() {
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
