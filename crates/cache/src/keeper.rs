//! What follows an answer about a manifest, off the pull's path: completing a kept image, reporting one that its
//! registry has deleted, and checking a stale answer once the registry is back.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use nearpull_oci::{Accept, Digest, ImageRef, Name, Reference};
use nearpull_store::Topic;
use nearpull_upstream::{Error, ExpiringMap};
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, sleep},
};
use tracing::{debug, warn};

use crate::{
    ManifestAnswer, Outcome, WarmError,
    access::Access,
    lookup::Manifests,
    query::{Caller, Origin},
    warm::Warmer,
};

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
enum Chore {
    Complete(Name, Digest),
    Check(Name, Topic),
    /// The warning that an image is deleted.
    Warn(ImageRef),
    /// The same for a manifest that belongs to an image which has been reported.
    WarnOfPart(Name, Digest),
}

pub struct Keeper {
    parts: Arc<Parts>,
    tasks: Mutex<JoinSet<()>>,
    /// The kept images that were served after their deletion, and when last. The latest is last.
    deleted: Mutex<Vec<(ImageRef, Instant)>>,
}

struct Parts {
    access: Arc<Access>,
    manifests: Arc<Manifests>,
    warmer: Arc<Warmer>,
    /// What is under way or was done lately.
    done: ExpiringMap<Chore, ()>,
    completions: Semaphore,
}

impl Keeper {
    pub(crate) fn new(access: Arc<Access>, manifests: Arc<Manifests>, warmer: Arc<Warmer>) -> Self {
        let (done, completions) = (ExpiringMap::new(REMEMBERED), Semaphore::new(COMPLETIONS_AT_ONCE));
        let parts = Arc::new(Parts { access, manifests, warmer, done, completions });
        Self { parts, tasks: Mutex::default(), deleted: Mutex::default() }
    }

    /// How many kept images were served within a day although their registry no longer has them.
    pub fn deleted(&self) -> usize {
        self.deleted.lock().iter().filter(|(_, at)| at.elapsed() < DAY).count()
    }

    /// The image has been removed from this node.
    pub fn forget(&self, image: &ImageRef) {
        self.deleted.lock().retain(|(known, _)| known != image);
        self.parts.done.retain(|chore| !matches!(chore, Chore::Complete(name, _) if *name == image.name));
    }

    pub(crate) async fn note_answer(
        &self,
        caller: &Caller,
        (name, reference, accept): (&Name, &Reference, &Accept),
        answer: &ManifestAnswer,
    ) {
        let statements = self.parts.access.statements();
        if !statements.matter_for(name) {
            return;
        }
        let image = ImageRef { name: name.clone(), reference: reference.clone() };
        let topic = match reference {
            Reference::Tag(tag) => Topic::Tag { tag: tag.clone(), accept: accept.class() },
            Reference::Digest(digest) => Topic::Manifest(digest.clone()),
        };
        if answer.outcome != Outcome::Stale {
            self.deleted.lock().retain(|(known, _)| *known != image);
        } else if statements.is_deleted(name, &topic).await {
            self.report(&image, answer);
        } else if statements.has_stand_ins() {
            let check = self.parts.clone().check(caller.clone(), image, accept.clone(), topic.clone());
            self.spawn(Chore::Check(name.clone(), topic), DAY, check);
        }
        let needs_completing = match caller.origin {
            // A runtime that has the image asks for no more than a HEAD. From anyone else that is no pull.
            Origin::Node => true,
            // It has been warmed.
            Origin::Operator => false,
            _ => answer.manifest.is_some(),
        };
        if statements.is_kept(name) && needs_completing {
            let complete = self.parts.clone().complete(caller.clone(), name.clone(), answer.digest.clone());
            self.spawn(Chore::Complete(name.clone(), answer.digest.clone()), HOUR, complete);
        }
    }

    fn spawn(&self, chore: Chore, at_most_every: Duration, work: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        if tasks.len() < MOST_TASKS && !self.parts.done.contains(&chore) {
            self.parts.done.insert(chore, (), at_most_every);
            tasks.spawn(work);
        }
    }

    fn report(&self, image: &ImageRef, answer: &ManifestAnswer) {
        let (done, name) = (&self.parts.done, &image.name);
        let part = |digest: &Digest| Chore::WarnOfPart(name.clone(), digest.clone());
        let children = answer.manifest.iter().flat_map(|manifest| &manifest.contents().manifests);
        children.take(MOST_REPORTED).for_each(|child| done.insert(part(&child.digest), (), HOUR));
        match &image.reference {
            Reference::Tag(_) => done.insert(part(&answer.digest), (), HOUR),
            Reference::Digest(digest) if done.contains(&part(digest)) => return,
            Reference::Digest(_) => {}
        }
        if !done.contains(&Chore::Warn(image.clone())) {
            done.insert(Chore::Warn(image.clone()), (), HOUR);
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
            let turn = self.completions.acquire().await;
            let Err(error) = self.warmer.complete(&caller, &name, &reference).await else { return };
            drop(turn);
            let may_pass =
                matches!(&error, WarmError::Upstream(it) if it.is_outage() || matches!(it, Error::Busy));
            match pauses.next().filter(|_| may_pass) {
                Some(pause) => sleep(pause).await,
                None => break error,
            }
        };
        let image = ImageRef { name: name.clone(), reference };
        match error {
            // The manifest that the client goes on to ask for is completed by itself.
            WarmError::NoPlatform { .. } => debug!(%image, %error, "not completing a kept image"),
            _ => {
                warn!(%image, %error, "cannot complete a kept image; its next pull tries again");
                self.done.remove(&Chore::Complete(name, digest));
            }
        }
    }

    /// Asks the registry until it answers, which puts its own word in the place of second-hand word.
    async fn check(self: Arc<Self>, caller: Caller, image: ImageRef, accept: Accept, topic: Topic) {
        for pause in CHECK_PAUSES.build() {
            sleep(pause).await;
            let checked = self.manifests.check(&caller, &image.name, &image.reference, accept.clone()).await;
            if !checked.is_err_and(|error| error.is_outage()) {
                break;
            }
        }
        self.done.remove(&Chore::Check(image.name, topic));
    }
}
