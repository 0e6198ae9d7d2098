//! What follows an answer about a manifest, off the pull's path: completing a kept image, reporting one that its
//! registry has deleted, and checking a stale answer once the registry is back.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use nearpull_cache::{Cache, Caller, ManifestAnswer, Origin, Outcome};
use nearpull_oci::{Accept, Digest, ImageRef, Name, Platform, Reference};
use nearpull_policy::RecordKey;
use nearpull_upstream::ExpiringMap;
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, sleep},
};
use tracing::{debug, warn};

use crate::fetch::{EVERY_IMAGE, Fetch, FetchError, OPERATOR, Progress, blobs_of};

const MOST_TASKS: usize = 256;
const REMEMBERED: usize = 4096;
const COMPLETIONS_AT_ONCE: usize = 2;
/// The runtime has asked for the layers that it needs by then.
const BEFORE_COMPLETING: Duration = Duration::from_secs(2);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);
const MOST_REPORTED: usize = 256;
const COMPLETION_PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(5))
    .with_max_delay(Duration::from_secs(600))
    .with_max_times(12);
const CHECK_PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(1))
    .with_max_delay(Duration::from_secs(30))
    .without_max_times()
    .with_total_delay(Some(DAY));

#[derive(Clone, PartialEq, Eq, Hash)]
enum Task {
    Complete(Name, Digest),
    Check(Name, RecordKey),
    /// The warning that an image is deleted.
    Warn(ImageRef),
    /// The same for a manifest that belongs to an image which has been reported.
    WarnOfPart(Name, Digest),
}

pub struct Retention {
    parts: Arc<Parts>,
    tasks: Mutex<JoinSet<()>>,
    /// The kept images that were served after their deletion, and when last. The latest is last.
    deleted: Mutex<Vec<(ImageRef, Instant)>>,
}

struct Parts {
    cache: Arc<Cache>,
    /// What is under way or was done lately.
    done: ExpiringMap<Task, ()>,
    completions: Semaphore,
}

impl Retention {
    pub(crate) fn new(cache: Arc<Cache>) -> Self {
        let (done, completions) = (ExpiringMap::new(REMEMBERED), Semaphore::new(COMPLETIONS_AT_ONCE));
        let parts = Arc::new(Parts { cache, done, completions });
        Self { parts, tasks: Mutex::default(), deleted: Mutex::default() }
    }

    /// How many kept images were served within a day although their registry no longer has them.
    pub fn deleted(&self) -> usize {
        self.deleted.lock().iter().filter(|(_, at)| at.elapsed() < DAY).count()
    }

    /// The image has been removed from this node.
    pub fn forget(&self, image: &ImageRef) {
        self.deleted.lock().retain(|(known, _)| known != image);
        self.parts.done.retain(|task| !matches!(task, Task::Complete(name, _) if *name == image.name));
    }

    pub(crate) async fn note_answer(
        &self,
        caller: &Caller,
        (name, reference, accept): (&Name, &Reference, &Accept),
        answer: &ManifestAnswer,
    ) {
        let (records, key) = (self.parts.cache.records(), RecordKey::of(reference, accept));
        if answer.outcome != Outcome::Stale && !records.is_kept(name) {
            return;
        }
        let image = ImageRef { name: name.clone(), reference: reference.clone() };
        if answer.outcome != Outcome::Stale {
            self.deleted.lock().retain(|(known, _)| *known != image);
        } else if records.is_deleted(name, &key).await {
            self.report(&image, answer);
        } else {
            let check = self.parts.clone().check(caller.clone(), image, accept.clone(), key.clone());
            self.spawn(Task::Check(name.clone(), key), DAY, check);
        }
        let needs_completing = match caller.origin {
            // A runtime that has the image asks for no more than a HEAD. From anyone else that is no pull.
            Origin::Node => true,
            // It has been warmed.
            Origin::Operator => false,
            _ => answer.manifest.is_some(),
        };
        if records.is_kept(name) && needs_completing {
            let complete = self.parts.clone().complete(caller.clone(), name.clone(), answer.digest.clone());
            self.spawn(Task::Complete(name.clone(), answer.digest.clone()), HOUR, complete);
        }
    }

    fn spawn(&self, task: Task, at_most_every: Duration, work: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        if tasks.len() < MOST_TASKS && !self.parts.done.contains(&task) {
            self.parts.done.insert(task, (), at_most_every);
            tasks.spawn(work);
        }
    }

    fn report(&self, image: &ImageRef, answer: &ManifestAnswer) {
        let (done, name) = (&self.parts.done, &image.name);
        let part = |digest: &Digest| Task::WarnOfPart(name.clone(), digest.clone());
        let children = answer.manifest.iter().flat_map(|manifest| &manifest.contents().manifests);
        children.take(MOST_REPORTED).for_each(|child| done.insert(part(&child.digest), (), HOUR));
        match &image.reference {
            Reference::Tag(_) => done.insert(part(&answer.digest), (), HOUR),
            Reference::Digest(digest) if done.contains(&part(digest)) => return,
            Reference::Digest(_) => {}
        }
        if !done.contains(&Task::Warn(image.clone())) {
            done.insert(Task::Warn(image.clone()), (), HOUR);
            warn!(%image, digest = %answer.digest, "the registry no longer has this image; serving the kept copy");
        }
        let mut deleted = self.deleted.lock();
        deleted.retain(|(known, _)| known != image);
        deleted.push((image.clone(), Instant::now()));
        if deleted.len() > MOST_REPORTED {
            deleted.remove(0);
        }
    }
}

impl Parts {
    async fn complete(self: Arc<Self>, caller: Caller, name: Name, digest: Digest) {
        sleep(BEFORE_COMPLETING).await;
        let (reference, mut pauses) = (Reference::Digest(digest.clone()), COMPLETION_PAUSES.build());
        let error = loop {
            let permit = self.completions.acquire().await;
            let Err(error) = self.store_image(&caller, &name, &reference).await else { return };
            drop(permit);

            match pauses.next().filter(|_| error.may_pass()) {
                Some(pause) => sleep(pause).await,
                None => break error,
            }
        };
        let image = ImageRef { name: name.clone(), reference };
        match error {
            // The manifest that the client goes on to ask for is completed by itself.
            FetchError::NoPlatform { .. } => debug!(%image, %error, "not completing a kept image"),
            _ => {
                warn!(%image, %error, "cannot complete a kept image; its next pull tries again");
                self.done.remove(&Task::Complete(name, digest));
            }
        }
    }

    /// Stores all of an image that `caller` has pulled, for this node's platform.
    async fn store_image(
        &self,
        caller: &Caller,
        name: &Name,
        reference: &Reference,
    ) -> Result<(), FetchError> {
        // What is public is fetched with no credential, so that the records say that it is.
        let caller = if self.cache.records().was_public(name).await { &OPERATOR } else { caller };
        let fetch = Fetch { cache: &self.cache, caller, name };
        let (_, manifests) = fetch.manifests(reference, &Platform::host(), EVERY_IMAGE).await?;
        fetch.store_blobs(blobs_of(&manifests), &Progress::default()).await
    }

    /// Asks the registry until it answers, which replaces the records that were served stale.
    async fn check(self: Arc<Self>, caller: Caller, image: ImageRef, accept: Accept, key: RecordKey) {
        for pause in CHECK_PAUSES.build() {
            sleep(pause).await;
            let checked =
                self.cache.check_reference(&caller, &image.name, &image.reference, accept.clone()).await;
            if !checked.is_err_and(|error| error.is_outage()) {
                break;
            }
        }
        self.done.remove(&Task::Check(image.name, key));
    }
}
