//! Bringing the bucket up to date with one image: its blobs, then its manifests, and last its tag.
//!
//! Every node that pulls an image runs this. Each uploads the blobs that it fetched for the cluster, and the last to
//! finish finds the image whole and confirms it.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, TryStreamExt, future::try_join_all, stream};
use nearpull_bucket::{Bucket, Content, Upload};
use nearpull_oci::{Descriptor, Digest, Manifest, Name};
use nearpull_store::{Blob, Key, Said, SeenBy, Statement, Store, Topic};
use nearpull_upstream::Error;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::{Queue, queue::Use};
use crate::{
    WarmError,
    access::{Access, Sending},
    download::Downloads,
    lookup::Blobs,
    query::{Caller, Origin, Query},
    sources::{Arrival, SharedBucket},
    warm::Warmer,
};

const BLOBS_AT_ONCE: usize = 4;
/// Indexes may list indexes. Real ones go two deep, and have a few dozen entries.
const MOST_MANIFESTS: usize = 256;
/// How long the bucket is not asked again about an image that it was found to have.
const SETTLED_FOR: Duration = Duration::from_secs(300);
/// The node that fetched a blob gets this long, and the time to send it at that rate, before others step in.
const HEAD_START: Duration = Duration::from_secs(30);
const SLOW_UPLOAD: u64 = 5 << 20;
const LOOK_AGAIN: Duration = Duration::from_millis(250);
const STRANGER: Caller = Caller::anonymous(Origin::Remote);

pub struct Parts {
    pub shared: Arc<SharedBucket>,
    pub store: Arc<Store>,
    pub access: Arc<Access>,
    pub downloads: Arc<Downloads>,
    pub blobs: Arc<Blobs>,
    pub warmer: Arc<Warmer>,
}

pub struct Uploader {
    parts: Parts,
    queue: Arc<Queue>,
    /// From 1 to 4, so that nodes do not all step in at once.
    patience: f64,
    stop: CancellationToken,
}

pub enum Progress {
    Done {
        is_new: bool,
    },
    /// It waits for other nodes or for a prune, until that time if there is one.
    Postponed(Option<Instant>),
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Bucket(#[from] nearpull_bucket::Error),
    #[error(transparent)]
    Fetch(#[from] WarmError),
    #[error("the registry has not shown its layer {0} to anonymous callers")]
    Private(Digest),
}

impl Failure {
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Fetch(WarmError::Upstream(error)) if error.is_outage() || matches!(error, Error::Busy))
    }
}

/// A manifest that has been pulled, and this node's word that the repository has it.
struct Pulled {
    manifest: Arc<Manifest>,
    confirmation: Statement,
}

impl Pulled {
    /// Itself and its blobs, with their sizes.
    fn contents(&self) -> Vec<(Content, u64)> {
        let registry = &self.confirmation.name.registry;
        let blobs = self.manifest.contents().blobs();
        let blobs = blobs.map(|blob| (Content::Blob(registry.clone(), blob.digest.clone()), blob.size));
        blobs.chain([(self.content(), 0)]).collect()
    }

    fn content(&self) -> Content {
        Content::Manifest(self.confirmation.name.registry.clone(), self.manifest.digest().clone())
    }
}

impl Uploader {
    pub fn new(parts: Parts, queue: Arc<Queue>) -> Self {
        let patience = 1.0 + (RandomState::new().hash_one(0) % 3000) as f64 / 1000.0;
        Self { parts, queue, patience, stop: CancellationToken::new() }
    }

    pub fn bucket(&self) -> &Arc<Bucket> {
        &self.parts.shared.bucket
    }

    pub fn is_downloading(&self, name: &Name) -> bool {
        self.parts.downloads.status().iter().any(|download| download.name == *name)
    }

    pub fn stop(&self) {
        self.stop.cancel();
    }

    pub async fn upload(&self, name: &Name, used: &mut Use) -> Result<Progress, Failure> {
        let Parts { shared, access, .. } = &self.parts;
        if self.stop.is_cancelled() || shared.excludes(access, &used.caller, name).await {
            return Ok(Progress::Done { is_new: false });
        }
        let pulled = self.pulled(name, &used.digest).await;
        let is_lacking = pulled.iter().any(|it| self.is_lacking(it));
        let is_settled =
            |(at, count): (Instant, usize)| count == pulled.len() && used.used < at + SETTLED_FOR;
        if !is_lacking && used.settled.is_some_and(is_settled) {
            return Ok(Progress::Done { is_new: false });
        } else if let Some(until) = self.left_to_peers(&pulled) {
            return Ok(Progress::Postponed(Some(until)));
        }
        let result = match is_lacking || !self.renewals(name, used, &pulled).await?.is_empty() {
            true => self.write_under_notice(name, used, &pulled).await,
            false => Ok(Progress::Done { is_new: false }),
        };
        match &result {
            Ok(Progress::Postponed(_)) | Err(Failure::Bucket(_)) => {}
            Err(failure) if failure.may_pass() => {}
            _ => {
                used.settled = Some((Instant::now(), pulled.len()));
                let lacking = pulled.iter().flat_map(Pulled::contents).map(|(content, _)| content);
                lacking
                    .filter(|content| shared.arrivals.get(content) == Some(Arrival::Missing))
                    .for_each(|content| shared.arrivals.note(&content, Arrival::Uploaded));
            }
        }
        result
    }

    async fn write_under_notice(
        &self,
        name: &Name,
        used: &Use,
        pulled: &[Pulled],
    ) -> Result<Progress, Failure> {
        let manifests: Vec<_> = pulled.iter().map(|it| it.manifest.clone()).collect();
        let upload = self.bucket().begin_upload(name, (&used.topic, &used.digest), &manifests).await?;
        let write = timeout(Upload::LONGEST, self.write(&upload, name, used, pulled));
        let result = self.stop.run_until_cancelled(write).await.and_then(Result::ok);
        upload.end().await;
        result.unwrap_or(Ok(Progress::Postponed(None))).inspect(|_| self.bucket().note_upload(None))
    }

    async fn write(
        &self,
        upload: &Upload<'_>,
        name: &Name,
        used: &Use,
        pulled: &[Pulled],
    ) -> Result<Progress, Failure> {
        let (began, renewals) = (Instant::now(), self.renewals(name, used, pulled).await?);
        let mut is_new = false;
        for it in pulled {
            let topic = &it.confirmation.topic;
            if !self.is_lacking(it) && !renewals.iter().any(|renewal| renewal.topic == *topic) {
                continue;
            }
            let mut blobs: Vec<&Descriptor> = it.manifest.contents().blobs().collect();
            blobs.sort_by_key(|blob| &blob.digest);
            blobs.dedup_by_key(|blob| &blob.digest);
            let blobs = blobs.into_iter().map(|blob| {
                let query = Query::blob(&used.caller, name, &blob.digest);
                self.write_blob(upload, query, blob, it.confirmation.to).boxed()
            });
            let written = stream::iter(Vec::from_iter(blobs)).buffer_unordered(BLOBS_AT_ONCE);
            if written.try_collect::<Vec<bool>>().await?.contains(&false) {
                return Ok(Progress::Postponed(None));
            }
            let is_image = it.manifest.contents().manifests.is_empty();
            is_new |= is_image && self.bucket().confirmation(name, topic).await?.is_none();
            upload.put_manifest(name, &it.manifest).await?;
            self.parts.shared.arrivals.note(&it.content(), Arrival::Uploaded);
        }
        // The blobs may have taken long, and another node may have moved the tag meanwhile.
        let renewals = self.renewals(name, used, pulled).await?;
        if !upload.confirm(&renewals).await? {
            return Ok(Progress::Postponed(None));
        } else if is_new {
            let seconds = began.elapsed().as_millis() as f64 / 1000.0;
            info!(image = %name, digest = %used.digest, seconds, "put an image in the bucket");
        }
        Ok(Progress::Done { is_new })
    }

    /// Returns whether the bucket now has the blob, for callers like those who were shown its manifest.
    async fn write_blob(
        &self,
        upload: &Upload<'_>,
        query: Query,
        blob: &Descriptor,
        to: SeenBy,
    ) -> Result<bool, Failure> {
        let (name, content, arrivals) = (&query.name, query.content(), &self.parts.shared.arrivals);
        let topic = Topic::Blob(blob.digest.clone());
        let (size, link) =
            tokio::try_join!(upload.size_of(&content), self.bucket().confirmation(name, &topic))?;
        let size = size.filter(|_| arrivals.get(&content) != Some(Arrival::Damaged));
        if size != Some(blob.size) || link.is_none_or(|link| link.to < to) {
            self.parts.warmer.store_blob(&query, blob).await?;
            if self.left_to_peer(&content, blob.size).is_some() {
                return Ok(false);
            }
            let file = self.hashed_blob(&query).await?;
            self.own(name, &topic).await.ok_or_else(|| Failure::Private(blob.digest.clone()))?;
            if size != Some(file.size()) {
                upload.put_blob(&content, &file).await?;
                arrivals.note(&content, Arrival::Uploaded);
            }
        }
        if let Some(own) = self.own(name, &topic).await
            && let Some(link) = self.bucket().renewal(name, &topic, Some(&own)).await?
        {
            upload.link(&link).await?;
        }
        Ok(true)
    }

    /// A file that has rotted on this disk must not spread, so this waits until the process has hashed it.
    async fn hashed_blob(&self, query: &Query) -> Result<Arc<Blob>, WarmError> {
        let Parts { blobs, store, .. } = &self.parts;
        loop {
            let budget = blobs.budget(query);
            // If it has gone, the next try fetches it again.
            let blob = budget
                .within(&query.name.registry, blobs.stored(query, &budget))
                .await?
                .ok_or(Error::Busy)?;
            if store.has_hashed(&query.key(), &blob) {
                return Ok(blob);
            }
            sleep(LOOK_AGAIN).await;
        }
    }

    /// The confirmations that the bucket needs, in the order in which they must be written.
    async fn renewals(&self, name: &Name, used: &Use, pulled: &[Pulled]) -> Result<Vec<Statement>, Failure> {
        let root = Topic::Manifest(used.digest.clone());
        // Until a tag's new image is whole, the tag goes on meaning the old one.
        if pulled.is_empty() && self.bucket().confirmation(name, &root).await?.is_none() {
            return Ok(Vec::new());
        }
        let mut topics = vec![Topic::Repository];
        topics
            .extend(pulled.iter().map(|it| it.confirmation.topic.clone()).chain([root, used.topic.clone()]));
        topics.dedup();
        let renewals = topics.into_iter().map(|topic| async move {
            let has_moved =
                |own: &Statement| matches!(&own.said, Said::Means { digest, .. } if *digest != used.digest);
            let own = self.own(name, &topic).await.filter(|own| !has_moved(own));
            self.bucket().renewal(name, &topic, own.as_ref()).await
        });
        Ok(try_join_all(Vec::from_iter(renewals)).await?.into_iter().flatten().collect())
    }

    /// This node's confirmation of `topic`, unless the bucket may not have it.
    async fn own(&self, name: &Name, topic: &Topic) -> Option<Statement> {
        let Parts { access, blobs, .. } = &self.parts;
        let confirmation = async |with_private| {
            let statements = access.statements().to_pass_on(name, topic, with_private).await;
            statements.into_iter().find(|it| it.topic == *topic && it.is_confirmation())
        };
        let own = confirmation(true).await?;
        if own.to == SeenBy::Anyone || self.bucket().takes_private() {
            return Some(own);
        }
        // With `challenge_first`, a public image has only been seen with a credential so far.
        let query = match topic {
            Topic::Manifest(digest) => Query::manifest(&STRANGER, name, digest),
            Topic::Blob(digest) => Query::blob(&STRANGER, name, digest),
            Topic::Repository | Topic::Tag { .. } => return None,
        };
        if access.was_public(name).await {
            let budget = blobs.budget(&query);
            let _ = access
                .check(&query, Sending { attempt: budget.first_attempt(), deadline: budget.deadline() })
                .await;
        }
        confirmation(false).await
    }

    /// The manifests under `root` that lead to a pulled image, each after those that it names. So `root` is the last.
    async fn pulled(&self, name: &Name, root: &Digest) -> Vec<Pulled> {
        let (mut stored, mut digests) = (Vec::new(), vec![root.clone()]);
        for next in 0..MOST_MANIFESTS {
            let Some(digest) = digests.get(next).cloned() else { break };
            if let Some(manifest) =
                self.parts.store.peek_manifest(&Key::manifest(&name.registry, &digest)).await
                && let Some(confirmation) = self.own(name, &Topic::Manifest(digest)).await
            {
                let room = MOST_MANIFESTS - digests.len();
                digests.extend(manifest.contents().manifests.iter().take(room).map(|it| it.digest.clone()));
                stored.push(Pulled { manifest, confirmation });
            }
        }
        let mut pulled: Vec<Pulled> = Vec::new();
        for it in stored.into_iter().rev() {
            let has = |digest: &Digest| pulled.iter().any(|other| other.manifest.digest() == digest);
            let is_pulled = match &it.manifest.contents().manifests[..] {
                _ if has(it.manifest.digest()) => false,
                [] => self.is_pulled(name, &it.manifest).await,
                children => children.iter().any(|child| has(&child.digest)),
            };
            pulled.extend(is_pulled.then_some(it));
        }
        pulled
    }

    /// A runtime asks for the config, and only for the layers that it lacks. A tool that inspects an image reads the
    /// config too, and must not cause the download of all its layers.
    async fn is_pulled(&self, name: &Name, manifest: &Manifest) -> bool {
        let (contents, request_for) =
            (manifest.contents(), |blob: &Descriptor| self.queue.request_for(name, &blob.digest));
        if contents.config.as_ref().and_then(request_for) == Some(true)
            || contents.layers.last().and_then(request_for).is_some()
        {
            return true;
        }
        for key in Vec::from_iter(contents.blobs().map(|blob| Key::blob(&name.registry, &blob.digest))) {
            if !self.parts.store.has_blob(&key).await {
                return false;
            }
        }
        true
    }

    fn is_lacking(&self, pulled: &Pulled) -> bool {
        pulled.contents().iter().any(|(content, _)| self.parts.shared.arrivals.is_lacking(content))
    }

    /// Until when the upload of `content` is another node's job, if it still is.
    fn left_to_peer(&self, content: &Content, size: u64) -> Option<Instant> {
        let Arrival::FromPeer(came) = self.parts.shared.arrivals.get(content)? else { return None };
        let time = Upload::LONGEST.min(HEAD_START + Duration::from_secs(size / SLOW_UPLOAD));
        Some(came + time.mul_f64(self.patience))
            .filter(|until| *until > Instant::now() && !self.queue.is_closed())
    }

    /// The same for a whole image. Most nodes of a large cluster have fetched none of it, and so ask the bucket nothing.
    fn left_to_peers(&self, pulled: &[Pulled]) -> Option<Instant> {
        let contents: Vec<_> = pulled.iter().flat_map(Pulled::contents).collect();
        let is_own =
            |content| !matches!(self.parts.shared.arrivals.get(content), None | Some(Arrival::FromPeer(_)));
        let has_own = contents.iter().any(|(content, _)| is_own(content));
        contents
            .iter()
            .filter(|_| !has_own)
            .filter_map(|(content, size)| self.left_to_peer(content, *size))
            .max()
    }
}
