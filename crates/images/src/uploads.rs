//! Putting the images that this node pulls into the bucket. A pull only leaves an entry in the queue.

mod bucket_records;
mod image;
mod queue;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

pub use bucket_records::BucketRecords;
use futures_util::future::BoxFuture;
use image::{Failure, Progress, Uploader};
use nearpull_bucket::Bucket;
use nearpull_cache::{Cache, Caller, SharedBucket};
use nearpull_oci::{Accept, Digest, Name, Reference};
use nearpull_policy::RecordKey;
pub use queue::Queue;
use queue::{Job, Next};
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{debug, warn};

/// An upload lets its pull's downloads end first, for so long at most.
const LONGEST_PULL: Duration = Duration::from_secs(120);
/// How long an abandoned upload may take to discard its parts.
const TIDYING: Duration = Duration::from_millis(2500);

pub struct BucketUploads {
    cache: Arc<Cache>,
    queue: Arc<Queue>,
    uploader: Uploader,
    images: AtomicU64,
    skipped: AtomicU64,
}

pub struct UploadStats {
    /// Repositories with an upload waiting or under way.
    pub waiting: u64,
    /// Images that this node has put there.
    pub images: u64,
    /// Images that it could not make whole, or had no room to queue.
    pub skipped: u64,
}

impl BucketUploads {
    pub(crate) fn new(cache: Arc<Cache>, shared: Arc<SharedBucket>, queue: Arc<Queue>) -> Arc<Self> {
        let uploader = Uploader::new(cache.clone(), shared, queue.clone());
        Arc::new(Self { cache, queue, uploader, images: 0.into(), skipped: 0.into() })
    }

    pub fn bucket(&self) -> &Arc<Bucket> {
        self.uploader.bucket()
    }

    pub(crate) fn takes(&self, caller: &Caller, was_public: bool) -> bool {
        self.uploader.takes(caller, was_public)
    }

    pub fn stats(&self) -> UploadStats {
        UploadStats {
            waiting: self.queue.waiting() as u64,
            images: self.images.load(Relaxed),
            skipped: self.skipped.load(Relaxed),
        }
    }

    /// `caller` has been told that `reference` is the manifest `digest`.
    pub(crate) fn note_manifest(
        &self,
        caller: &Caller,
        name: &Name,
        (reference, accept): (&Reference, &Accept),
        digest: &Digest,
    ) {
        if !self.queue.note_use(caller, name, RecordKey::of(reference, accept), digest) {
            self.skipped.fetch_add(1, Relaxed);
        }
    }

    /// `caller` is being sent a whole blob.
    pub(crate) fn note_blob(&self, caller: &Caller, name: &Name, digest: &Digest) {
        self.queue.note_blob(name, digest, caller.has_fallback);
    }

    /// Works off the queue, for as long as the process serves.
    pub fn run(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            // This also makes the client and its token before a pull has to wait for them.
            let check = async {
                let bucket = self.bucket();
                let (_, writing) = tokio::join!(bucket.check(), bucket.check_writing());
                bucket.note_upload(writing.err().as_ref());
            };
            let work = async {
                loop {
                    let (uploads, job) = (self.clone(), self.queue.next().await);
                    tokio::spawn(async move { uploads.work_on(job).await });
                }
            };
            tokio::join!(check, work);
        })
    }

    /// Gives each waiting upload one more try, until `deadline`.
    pub async fn finish(&self, deadline: Instant) {
        self.queue.close();
        if timeout_at(deadline, self.queue.emptied()).await.is_err() {
            warn!(
                repositories = self.queue.waiting(),
                "the grace period is over; abandoning uploads to the bucket"
            );
        }
    }

    /// Stops the uploads that are still under way, and leaves no part of them in the bucket.
    pub async fn abandon(&self) {
        self.uploader.stop();
        let _ = timeout(TIDYING, self.queue.emptied()).await;
    }

    async fn work_on(&self, mut job: Job) {
        tokio::select! {
         _ = timeout(LONGEST_PULL, self.cache.idle(&job.name)) => {}
         () = self.queue.closed() => {}
        }
        let (name, mut next) = (job.name.clone(), Next::Never);
        for used in &mut job.uses {
            let own = match self.uploader.upload(&name, used).await {
                Ok(Progress::Done { is_new }) => {
                    self.images.fetch_add(is_new.into(), Relaxed);
                    Next::Never
                }
                Ok(Progress::Postponed(until)) => until.map_or(Next::AfterPause, Next::At),
                Err(Failure::Bucket(error)) => {
                    self.bucket().note_upload(Some(&error));
                    // The others would fail alike.
                    next = Next::AfterPause;
                    break;
                }
                Err(failure) if failure.may_pass() => {
                    debug!(image = %name, digest = %used.digest, %failure, "postponing an upload");
                    Next::AfterPause
                }
                Err(failure) => {
                    warn!(image = %name, digest = %used.digest, %failure, "cannot put an image in the bucket");
                    self.skipped.fetch_add(1, Relaxed);
                    Next::Never
                }
            };
            next = next.min(own);
        }
        job.next = next;
    }
}
