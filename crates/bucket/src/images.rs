//! Which images a bucket holds whole.

use std::collections::BTreeSet;

use futures_util::{StreamExt, TryStreamExt, future::BoxFuture, future::try_join_all, stream};
use nearpull_oci::{Digest, ImageRef, Name, Reference};
use nearpull_policy::{RecordKey, Status};

use crate::{
    Bucket, Error,
    layout::{Key, image_directories},
};

const READS_AT_ONCE: usize = 32;

impl Bucket {
    /// Every tag and every manifest of one repository, or of all, with its digest.
    pub fn images<'a>(
        &'a self,
        name: Option<&'a Name>,
    ) -> BoxFuture<'a, Result<BTreeSet<(ImageRef, Digest)>, Error>> {
        Box::pin(async move {
            let listings =
                try_join_all(image_directories(name).iter().map(|directory| self.list(directory))).await?;
            let keys = Vec::from_iter(listings.into_iter().flatten().map(|object| object.key));
            let images = stream::iter(keys).map(|key| self.image_at(key)).buffer_unordered(READS_AT_ONCE);
            Ok(images.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
        })
    }

    async fn image_at(&self, key: Key) -> Result<Option<(ImageRef, Digest)>, Error> {
        let Key::Confirmed(name, record_key) = key.clone() else { return Ok(None) };
        let (reference, digest) = match record_key {
            RecordKey::Manifest(digest) => (Reference::Digest(digest.clone()), digest),
            RecordKey::Tag { tag, .. } => match self.record(&key).await?.map(|stored| stored.record.status) {
                Some(Status::ResolvesTo { digest, .. }) => (Reference::Tag(tag), digest),
                _ => return Ok(None),
            },
            RecordKey::Repository | RecordKey::Blob(_) => return Ok(None),
        };
        Ok(Some((ImageRef { name, reference }, digest)))
    }
}
