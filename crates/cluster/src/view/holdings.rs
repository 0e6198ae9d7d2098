//! Who holds which image, folded from the lists of the nodes and of the bucket.

use std::collections::{BTreeMap, HashSet};

use nearpull_admin::{CachedImage, ImageFilter, inspect::BucketListing};
use nearpull_oci::{Digest, ImageRef, Reference};

use super::{ClusterBucket, ClusterImages, HeldImage};

#[derive(Default)]
pub struct Holdings {
    pub report: ClusterImages,
    images: BTreeMap<(ImageRef, Digest), HeldImage<usize>>,
}

impl Holdings {
    pub fn add_node(&mut self, name: &str, cached: Vec<CachedImage>) {
        let node = self.report.answered.len();
        self.report.answered.push(name.into());
        for CachedImage { image, digest, size, last_use, complete, deleted_upstream, .. } in cached {
            let held = self.entry(image, digest);
            (held.size, held.last_use) = (held.size.max(size), held.last_use.max(last_use));
            held.deleted_upstream |= deleted_upstream;
            if complete { &mut held.nodes } else { &mut held.partly }.push(node);
        }
    }

    /// Call this after the last node.
    pub fn add_bucket(&mut self, listing: BucketListing, filter: Option<&ImageFilter>) {
        let BucketListing { url, images, problem } = listing;
        let (tags, manifests): (Vec<_>, Vec<_>) =
            images.into_iter().partition(|(image, _)| matches!(image.reference, Reference::Tag(_)));
        for (image, digest) in tags {
            if filter.is_none_or(|filter| filter.finds(&image, &digest)) {
                self.entry(image, digest);
            }
        }
        // Most manifests are parts of tagged images, so one gets a row only if it was asked for and has none.
        let is_asked_for = |image: &ImageRef| {
            filter.is_some_and(|it| it.name == image.name && it.reference.as_ref() == Some(&image.reference))
        };
        if let Some((image, digest)) =
            manifests.iter().find(|(image, _)| self.images.is_empty() && is_asked_for(image))
        {
            self.entry(image.clone(), digest.clone());
        }
        let whole: HashSet<_> = manifests.iter().map(|(image, digest)| (&image.name, digest)).collect();
        for held in self.images.values_mut().filter(|_| problem.is_none()) {
            held.in_bucket = Some(whole.contains(&(&held.image.name, &held.digest)));
        }
        self.report.bucket = Some(ClusterBucket { url, problem });
    }

    pub fn finish(self) -> ClusterImages {
        ClusterImages { images: self.images.into_values().collect(), ..self.report }
    }

    fn entry(&mut self, image: ImageRef, digest: Digest) -> &mut HeldImage<usize> {
        self.images.entry((image, digest)).or_insert_with_key(|(image, digest)| HeldImage {
            image: image.clone(),
            digest: digest.clone(),
            size: 0,
            last_use: None,
            nodes: Vec::new(),
            partly: Vec::new(),
            in_bucket: None,
            deleted_upstream: false,
        })
    }
}
