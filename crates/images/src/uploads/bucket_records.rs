//! The bucket as a source of records.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_cache::{RecordSource, Removal, SharedBucket};
use nearpull_oci::{Digest, ImageRef, Name};
use nearpull_policy::{Record, RecordKey, Verifiers};
use tracing::warn;

use super::queue::Queue;

/// Shorter than the kubelet's first back-off, so that its next try asks again.
const BACKOFF: Duration = Duration::from_secs(5);
const DENIALS_AT_ONCE: usize = 64;

#[derive(Clone)]
pub struct BucketRecords {
    pub shared: Arc<SharedBucket>,
    pub queue: Arc<Queue>,
}

impl RecordSource for BucketRecords {
    fn resolves_tags(&self) -> bool {
        true
    }

    fn records<'a>(&'a self, name: &'a Name, key: &'a RecordKey) -> BoxFuture<'a, Vec<Record>> {
        async move {
            match self.shared.is_slow_within(BACKOFF) {
                true => Vec::new(),
                false => self.shared.bucket.records(name, key).await.unwrap_or_default(),
            }
        }
        .boxed()
    }

    fn shares_private(&self) -> bool {
        self.shared.bucket.takes_private()
    }

    fn verifiers<'a>(&'a self, name: &'a Name, _: &'a RecordKey) -> BoxFuture<'a, Vec<Verifiers>> {
        async move {
            match self.shared.is_slow_within(BACKOFF) {
                true => Vec::new(),
                false => Vec::from_iter(self.shared.bucket.verifiers(name).await),
            }
        }
        .boxed()
    }

    fn add_verifiers<'a>(&'a self, name: &'a Name, own: &'a Verifiers) -> BoxFuture<'a, ()> {
        async move {
            if let Err(error) = self.shared.bucket.add_verifiers(name, own).await {
                self.shared.bucket.note_upload(Some(&error));
            }
        }
        .boxed()
    }

    fn note_denial(&self, denial: &Record) {
        let Some(write) = self.queue.begin_write(DENIALS_AT_ONCE) else { return };
        let (bucket, queue, denial) = (self.shared.bucket.clone(), self.queue.clone(), denial.clone());
        tokio::spawn(async move {
            match bucket.deny(&denial).await {
                Ok(true) => queue.unsettle(&denial.name),
                Ok(false) => {}
                Err(error) => bucket.note_upload(Some(&error)),
            }
            drop(write);
        });
    }

    fn remove<'a>(&'a self, image: &'a ImageRef, digests: &'a [Digest]) -> BoxFuture<'a, Removal> {
        let (bucket, own, digests) = (self.shared.bucket.clone(), image.clone(), digests.to_vec());
        // If it were dropped halfway, its notice would hold up every node's uploads until it expired.
        let removal = tokio::spawn(async move { bucket.remove(&own, &digests).await });
        async move {
            let result = removal.await.map_err(|error| error.to_string());
            self.queue.unsettle(&image.name);
            let (pruned, problem) = match result.and_then(|it| it.map_err(|error| error.to_string())) {
                Ok(pruned) if pruned.is_spared => {
                    (pruned, Some("it stays, since an index names it or a node is uploading it".into()))
                }
                Ok(pruned) => (pruned, None),
                Err(error) => {
                    warn!(%image, %error, "cannot remove an image from the bucket");
                    (Default::default(), Some(error))
                }
            };
            Removal {
                copies: usize::from(pruned.objects > 0),
                freed: pruned.bytes,
                digests: Vec::new(),
                problems: Vec::from_iter(problem.map(|it| format!("{}: {it}", self.shared.bucket.url()))),
            }
        }
        .boxed()
    }
}
