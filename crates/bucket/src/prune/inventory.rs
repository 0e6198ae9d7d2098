//! What a bucket holds, and which objects each image needs.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::SystemTime,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use nearpull_oci::{Digest, ImageRef, MAX_MANIFEST_SIZE, Manifest, Name, Reference, Registry};
use nearpull_policy::{RecordKey, Status};

use crate::{
    Bucket, Content, Error,
    bucket::Listed,
    layout::{Key, UPLOADS},
    upload::{NOTICE_LASTS, Notice},
};

const READS_AT_ONCE: usize = 32;

pub struct Inventory {
    objects: Vec<Listed>,
    keys: HashSet<Key>,
    uploads: Vec<Notice>,
    /// What each tag means. A damaged one is left out.
    tags: HashMap<Key, Digest>,
    /// Those read so far. `None` if it is missing or damaged.
    manifests: HashMap<(Registry, Digest), Option<Parts>>,
}

/// What a manifest names.
struct Parts {
    manifests: Vec<Digest>,
    blobs: Vec<Digest>,
}

/// A confirmed tag or manifest, from which a pull can start.
pub struct Root<'a> {
    pub object: &'a Listed,
    pub name: &'a Name,
    pub record_key: &'a RecordKey,
    pub digest: &'a Digest,
}

/// The objects that some images need.
#[derive(Default)]
pub struct Reach(HashSet<Key>);

impl Reach {
    /// A denial goes with its confirmation.
    pub fn has(&self, key: &Key) -> bool {
        match key {
            Key::Denied(name, record_key) => {
                self.0.contains(&Key::Confirmed(name.clone(), record_key.clone()))
            }
            Key::Verifiers(name) => self.0.contains(&Key::Confirmed(name.clone(), RecordKey::Repository)),
            key => self.0.contains(key),
        }
    }

    fn add_blob(&mut self, name: &Name, digest: &Digest) {
        self.0.insert(Key::Content(Content::Blob(name.registry.clone(), digest.clone())));
        self.0.insert(Key::Confirmed(name.clone(), RecordKey::Blob(digest.clone())));
    }

    /// Returns whether it is new.
    fn add_manifest(&mut self, name: &Name, digest: &Digest) -> bool {
        self.0.insert(Key::Content(Content::Manifest(name.registry.clone(), digest.clone())));
        self.0.insert(Key::Confirmed(name.clone(), RecordKey::Repository));
        self.0.insert(Key::Confirmed(name.clone(), RecordKey::Manifest(digest.clone())))
    }
}

async fn read_each<K, T, F>(keys: Vec<K>, read: impl Fn(K) -> F) -> Result<Vec<T>, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    stream::iter(keys).map(read).buffer_unordered(READS_AT_ONCE).try_collect().await
}

impl Inventory {
    /// Any failure to read is an error, so that nothing is deleted for want of knowing who needs it.
    pub async fn take(bucket: &Bucket, now: SystemTime) -> Result<Self, Error> {
        let notices = bucket.list(UPLOADS).await?.into_iter().filter(|it| it.modified + NOTICE_LASTS >= now);
        let uploads = read_each(notices.map(|it| it.key).collect(), |key| async move {
            let notice = bucket.get(&key, MAX_MANIFEST_SIZE).await?;
            Ok(notice.and_then(|(bytes, _)| serde_json::from_slice::<Notice>(&bytes).ok()))
        });
        let uploads = uploads.await?.into_iter().flatten().collect();

        let objects = bucket.list("").await?;
        let keys: HashSet<Key> = objects.iter().map(|object| object.key.clone()).collect();
        let tags = keys
            .iter()
            .filter(|key| matches!(key, Key::Confirmed(_, RecordKey::Tag { .. })))
            .cloned()
            .collect();
        let tags = read_each(tags, |key: Key| async move {
            Ok(match bucket.record(&key).await?.map(|stored| stored.record.status) {
                Some(Status::ResolvesTo { digest, .. }) => Some((key, digest)),
                _ => None,
            })
        });
        let tags = tags.await?.into_iter().flatten().collect();
        Ok(Self { objects, keys, uploads, tags, manifests: HashMap::new() })
    }

    pub fn objects(&self) -> &[Listed] {
        &self.objects
    }

    /// What the `chosen` images need, and what the uploads in progress do.
    pub async fn reach(
        &mut self,
        bucket: &Bucket,
        chosen: impl Fn(&Root<'_>) -> bool,
    ) -> Result<Reach, Error> {
        // Deleting a tag that an upload is about to move would lose its new meaning.
        let is_uploading = |root: &Root<'_>| {
            self.uploads.iter().any(|it| (&it.name, &it.record_key) == (root.name, root.record_key))
        };
        let (mut reach, mut next) = self.start_at(|root| chosen(root) || is_uploading(root));
        for Notice { name, manifests, blobs, .. } in &self.uploads {
            blobs.iter().for_each(|digest| reach.add_blob(name, digest));
            next.extend(manifests.iter().map(|digest| (name.clone(), digest.clone())));
        }
        let unreadable = self.follow(bucket, &mut reach, next).await?;
        // There is no telling which of its repository's blobs a damaged manifest names, and the next pull mends it.
        for object in &self.objects {
            if let Key::Confirmed(name, RecordKey::Blob(digest)) = &object.key
                && unreadable.contains(name)
            {
                reach.add_blob(name, digest);
            }
        }
        Ok(reach)
    }

    /// What the `chosen` images are known to be made of.
    pub async fn reach_alone(
        &mut self,
        bucket: &Bucket,
        chosen: impl Fn(&Root<'_>) -> bool,
    ) -> Result<Reach, Error> {
        let (mut reach, next) = self.start_at(chosen);
        self.follow(bucket, &mut reach, next).await?;
        Ok(reach)
    }

    /// The images among `objects`, as an operator would name them, each with its last use.
    pub async fn images_among(
        &mut self,
        bucket: &Bucket,
        objects: &[Listed],
    ) -> Result<BTreeMap<ImageRef, SystemTime>, Error> {
        let roots = objects.iter().filter_map(|object| self.root(object));
        let digests: Vec<_> = roots.map(|root| (root.name.clone(), root.digest.clone())).collect();
        self.read_manifests(bucket, &digests).await?;

        let roots: Vec<Root<'_>> = objects.iter().filter_map(|object| self.root(object)).collect();
        let mut named: HashSet<(&Name, &Digest)> = HashSet::new();
        for root in &roots {
            let children = self.parts(root.name, root.digest).into_iter().flat_map(|parts| &parts.manifests);
            let tagged = matches!(root.record_key, RecordKey::Tag { .. }).then_some(root.digest);
            named.extend(children.chain(tagged).map(|digest| (root.name, digest)));
        }
        let mut images = BTreeMap::new();
        for root in &roots {
            let reference = match root.record_key {
                RecordKey::Tag { tag, .. } => Reference::Tag(tag.clone()),
                _ if named.contains(&(root.name, root.digest)) => continue,
                _ => Reference::Digest(root.digest.clone()),
            };
            let used =
                images.entry(ImageRef { name: root.name.clone(), reference }).or_insert(root.object.modified);
            *used = root.object.modified.max(*used);
        }
        Ok(images)
    }

    /// Objects go in this order, so that an interrupted prune leaves no image on offer that it has broken.
    pub fn step(&self, key: &Key) -> u8 {
        match key {
            Key::Confirmed(_, RecordKey::Tag { .. }) => 0,
            Key::Confirmed(name, RecordKey::Manifest(digest)) => {
                if self.parts(name, digest).is_some_and(|parts| !parts.manifests.is_empty()) { 1 } else { 2 }
            }
            Key::Confirmed(..) => 3,
            _ => 4,
        }
    }

    fn root<'a>(&'a self, object: &'a Listed) -> Option<Root<'a>> {
        let Key::Confirmed(name, record_key) = &object.key else { return None };
        let digest =
            if let RecordKey::Manifest(digest) = record_key { digest } else { self.tags.get(&object.key)? };
        Some(Root { object, name, record_key, digest })
    }

    fn parts(&self, name: &Name, digest: &Digest) -> Option<&Parts> {
        self.manifests.get(&(name.registry.clone(), digest.clone()))?.as_ref()
    }

    /// The chosen tags, and the manifests to go on from.
    fn start_at(&self, chosen: impl Fn(&Root<'_>) -> bool) -> (Reach, Vec<(Name, Digest)>) {
        let (mut reach, mut next) = (Reach::default(), Vec::new());
        for root in self.objects.iter().filter_map(|object| self.root(object)).filter(chosen) {
            if matches!(root.record_key, RecordKey::Tag { .. }) {
                reach.0.insert(root.object.key.clone());
            }
            next.push((root.name.clone(), root.digest.clone()));
        }
        (reach, next)
    }

    /// Adds all that `next` leads to. Returns the repositories in which a confirmed manifest cannot be read.
    async fn follow(
        &mut self,
        bucket: &Bucket,
        reach: &mut Reach,
        mut next: Vec<(Name, Digest)>,
    ) -> Result<HashSet<Name>, Error> {
        let mut unreadable = HashSet::new();
        while !next.is_empty() {
            next.retain(|(name, digest)| reach.add_manifest(name, digest));
            self.read_manifests(bucket, &next).await?;
            for (name, digest) in std::mem::take(&mut next) {
                if let Some(parts) = self.parts(&name, &digest) {
                    parts.blobs.iter().for_each(|blob| reach.add_blob(&name, blob));
                    next.extend(parts.manifests.iter().map(|child| (name.clone(), child.clone())));
                } else if self.keys.contains(&Key::Confirmed(name.clone(), RecordKey::Manifest(digest))) {
                    unreadable.insert(name);
                }
            }
        }
        Ok(unreadable)
    }

    async fn read_manifests(&mut self, bucket: &Bucket, wanted: &[(Name, Digest)]) -> Result<(), Error> {
        let key = |(registry, digest): &(Registry, Digest)| {
            Key::Content(Content::Manifest(registry.clone(), digest.clone()))
        };
        let wanted: HashSet<_> =
            wanted.iter().map(|(name, digest)| (name.registry.clone(), digest.clone())).collect();
        let unread =
            wanted.into_iter().filter(|it| self.keys.contains(&key(it)) && !self.manifests.contains_key(it));
        let unread: Vec<_> = unread.map(|it| (key(&it), it)).collect();
        let read = read_each(unread, |(key, id): (Key, (Registry, Digest))| async move {
            let bytes = bucket.get(&key, MAX_MANIFEST_SIZE).await?;
            let manifest = bytes.and_then(|(bytes, _)| Manifest::new(bytes, None, Some(&id.1)).ok());
            let parts = manifest.as_ref().map(Manifest::contents).map(|contents| Parts {
                manifests: contents.manifests.iter().map(|it| it.digest.clone()).collect(),
                blobs: contents.blobs().map(|it| it.digest.clone()).collect(),
            });
            Ok((id, parts))
        });
        self.manifests.extend(read.await?);
        Ok(())
    }
}
