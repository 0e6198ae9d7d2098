//! Bringing the bucket up to date with one image: its blobs, then its manifests, and last its tag.
//!
//! Every node that pulls an image runs this. Each uploads the blobs that it fetched for the cluster, and the last to
//! finish finds the image whole and confirms it.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, TryStreamExt, future::try_join_all, stream};
use nearpull_bucket::{Bucket, Content, Upload};
use nearpull_cache::{Cache, Caller, Error, Origin, Query, SharedBucket, UploadState};
use nearpull_oci::{Descriptor, Digest, Manifest, Name, Reference};
use nearpull_policy::{Record, RecordKey, Status, Visibility};
use nearpull_store::Key;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::queue::{Queue, Use};
use crate::fetch::{self, EVERY_IMAGE, Fetch, FetchError};

const BLOBS_AT_ONCE: usize = 4;
/// Indexes may list indexes. Real ones go two deep, and have a few dozen entries.
const MOST_MANIFESTS: usize = 256;
/// How long the bucket is not asked again about an image that it was found to have.
const SETTLED_FOR: Duration = Duration::from_secs(300);
/// The node that fetched a blob gets this long, and the time to send it at that rate, before others step in.
const HEAD_START: Duration = Duration::from_secs(30);
const SLOW_UPLOAD: u64 = 5 << 20;
/// A node that had the blob already has had some time, and gets this fraction of that.
const HEAD_START_IF_STORED: f64 = 0.05;
const STRANGER: Caller = Caller::anonymous(Origin::Remote);

pub struct Uploader {
    cache: Arc<Cache>,
    shared: Arc<SharedBucket>,
    queue: Arc<Queue>,
    /// From 1 to 4, so that nodes do not all step in at once.
    jitter: f64,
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
    Fetch(#[from] FetchError),
    #[error("the registry has not shown its layer {0} to anonymous callers")]
    Private(Digest),
}

impl Failure {
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Fetch(error) if error.may_pass())
    }
}

/// A manifest that has been pulled, and this node's record that the repository has it.
struct Pulled {
    manifest: Arc<Manifest>,
    confirmation: Record,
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
    pub fn new(cache: Arc<Cache>, shared: Arc<SharedBucket>, queue: Arc<Queue>) -> Self {
        let jitter = 1.0 + 3.0 * fastrand::f64();
        Self { cache, shared, queue, jitter, stop: CancellationToken::new() }
    }

    pub fn takes(&self, caller: &Caller, was_public: bool) -> bool {
        !self.shared.excludes(caller, was_public)
    }

    pub fn bucket(&self) -> &Arc<Bucket> {
        &self.shared.bucket
    }

    pub fn stop(&self) {
        self.stop.cancel();
    }

    pub async fn upload(&self, name: &Name, used: &mut Use) -> Result<Progress, Failure> {
        let (shared, was_public) = (&self.shared, self.cache.records().was_public(name).await);
        if self.stop.is_cancelled() || shared.excludes(&used.caller, was_public) {
            return Ok(Progress::Done { is_new: false });
        }
        let mut pulled = self.pulled(name, &used.digest).await;
        if self.add_siblings(name, used, &pulled).await? {
            pulled = self.pulled(name, &used.digest).await;
        }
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
                    .filter(|content| shared.upload_states.get(content) == Some(UploadState::Missing))
                    .for_each(|content| shared.upload_states.note(&content, UploadState::Uploaded));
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
        let upload = self.bucket().begin_upload(name, (&used.key, &used.digest), &manifests).await?;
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
            let key = &it.confirmation.key;
            if !self.is_lacking(it) && !renewals.iter().any(|renewal| renewal.key == *key) {
                continue;
            }
            let mut blobs: Vec<&Descriptor> = it.manifest.contents().blobs().collect();
            blobs.sort_by_key(|blob| &blob.digest);
            blobs.dedup_by_key(|blob| &blob.digest);
            let blobs = blobs.into_iter().map(|blob| {
                let query = Query::blob(&used.caller, name, &blob.digest);
                self.write_blob(upload, query, blob, it.confirmation.visibility).boxed()
            });
            let written = stream::iter(Vec::from_iter(blobs)).buffer_unordered(BLOBS_AT_ONCE);
            if written.try_collect::<Vec<bool>>().await?.contains(&false) {
                return Ok(Progress::Postponed(None));
            }
            let is_image = it.manifest.contents().manifests.is_empty();
            is_new |= is_image && self.bucket().confirmation(name, key).await?.is_none();
            upload.put_manifest(name, &it.manifest).await?;
            self.shared.upload_states.note(&it.content(), UploadState::Uploaded);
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
        to: Visibility,
    ) -> Result<bool, Failure> {
        let (name, content, upload_states) = (&query.name, query.content(), &self.shared.upload_states);
        let key = RecordKey::Blob(blob.digest.clone());
        let (size, link) =
            tokio::try_join!(upload.size_of(&content), self.bucket().confirmation(name, &key))?;
        let size = size.filter(|_| upload_states.get(&content) != Some(UploadState::Damaged));
        if size != Some(blob.size) || link.is_none_or(|link| link.visibility < to) {
            Fetch { cache: &self.cache, caller: &query.caller, name }
                .store_blob(blob, nearpull_store::Room::Cache, &fetch::Progress::default())
                .await?;
            if size != Some(blob.size) && self.left_to_peer(&content, blob.size).is_some() {
                return Ok(false);
            }
            // If it has gone, or turns out to be damaged, the next try fetches it again.
            let file = self.cache.stored_blob(&query).await.and_then(|file| file.ok_or(Error::Busy));
            let file = file.map_err(FetchError::from)?;
            self.own(name, &key).await.ok_or_else(|| Failure::Private(blob.digest.clone()))?;
            if size != Some(file.size()) {
                upload.put_blob(&content, &file).await?;
                upload_states.note(&content, UploadState::Uploaded);
            }
        }
        if let Some(own) = self.own(name, &key).await
            && let Some(link) = self.bucket().renewal(name, &key, Some(&own)).await?
        {
            upload.link(&link).await?;
        }
        Ok(true)
    }

    /// The confirmations that the bucket needs, in the order in which they must be written.
    async fn renewals(&self, name: &Name, used: &Use, pulled: &[Pulled]) -> Result<Vec<Record>, Failure> {
        let root = RecordKey::Manifest(used.digest.clone());
        // Until a tag's new image is whole, the tag goes on resolving to the old one.
        if pulled.is_empty() && self.bucket().confirmation(name, &root).await?.is_none() {
            return Ok(Vec::new());
        }
        let mut keys = vec![RecordKey::Repository];
        keys.extend(pulled.iter().map(|it| it.confirmation.key.clone()).chain([root, used.key.clone()]));
        keys.dedup();
        let renewals = keys.into_iter().map(|key| async move {
            let has_moved =
                |own: &Record| matches!(&own.status, Status::ResolvesTo { digest, .. } if *digest != used.digest);
            let own = self.own(name, &key).await.filter(|own| !has_moved(own));
            self.bucket().renewal(name, &key, own.as_ref()).await
        });
        Ok(try_join_all(Vec::from_iter(renewals)).await?.into_iter().flatten().collect())
    }

    /// This node's confirmation of `key`, unless the bucket may not have it.
    async fn own(&self, name: &Name, key: &RecordKey) -> Option<Record> {
        let records = self.cache.records();
        let confirmation = async |with_private| {
            let held = records.to_relay(name, key, with_private).await;
            held.into_iter().find(|it| it.key == *key && it.is_confirmation())
        };
        let own = confirmation(true).await?;
        if own.visibility == Visibility::Anyone || self.bucket().takes_private() {
            return Some(own);
        }
        // With `challenge_first`, a public image has only been seen with a credential so far.
        let query = match key {
            RecordKey::Manifest(digest) => Query::manifest(&STRANGER, name, digest),
            RecordKey::Blob(digest) => Query::blob(&STRANGER, name, digest),
            RecordKey::Repository | RecordKey::Tag { .. } => return None,
        };
        if records.was_public(name).await {
            let _ = self.cache.check(&query).await;
        }
        confirmation(false).await
    }

    /// Another runtime may also ask for the other entries that an index has for a pulled platform. Returns whether any
    /// have been added to those that count as pulled.
    async fn add_siblings(&self, name: &Name, used: &Use, pulled: &[Pulled]) -> Result<bool, FetchError> {
        let is_pulled = |entry: &&Descriptor| pulled.iter().any(|it| *it.manifest.digest() == entry.digest);
        let mut siblings = Vec::new();
        for entries in pulled.iter().map(|it| &it.manifest.contents().manifests) {
            for platform in entries.iter().filter(is_pulled).filter_map(|entry| entry.platform.as_ref()) {
                siblings.extend(
                    platform
                        .select(entries)
                        .into_iter()
                        .filter(|it| !is_pulled(it))
                        .map(|it| (Reference::Digest(it.digest.clone()), platform)),
                );
            }
        }
        siblings.truncate(EVERY_IMAGE);
        for (reference, platform) in &siblings {
            let fetch = Fetch { cache: &self.cache, caller: &used.caller, name };
            for manifest in fetch.manifests(reference, platform, EVERY_IMAGE).await?.1 {
                manifest
                    .contents()
                    .config
                    .iter()
                    .for_each(|config| self.queue.note_blob(name, &config.digest, true));
            }
        }
        Ok(!siblings.is_empty())
    }

    /// The manifests under `root` that lead to a pulled image, each after those that it names. So `root` is the last.
    async fn pulled(&self, name: &Name, root: &Digest) -> Vec<Pulled> {
        let (mut stored, mut digests) = (Vec::new(), vec![root.clone()]);
        for next in 0..MOST_MANIFESTS {
            let Some(digest) = digests.get(next).cloned() else { break };
            if let Some(manifest) =
                self.cache.store().peek_manifest(&Key::manifest(&name.registry, &digest)).await
                && let Some(confirmation) = self.own(name, &RecordKey::Manifest(digest)).await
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
            if !self.cache.store().has_blob(&key).await {
                return false;
            }
        }
        true
    }

    fn is_lacking(&self, pulled: &Pulled) -> bool {
        pulled.contents().iter().any(|(content, _)| self.shared.upload_states.is_lacking(content))
    }

    /// Until when the upload of `content` is another node's job, if it still is.
    fn left_to_peer(&self, content: &Content, size: u64) -> Option<Instant> {
        let UploadState::FromPeer { came, was_relayed } = self.shared.upload_states.get(content)? else {
            return None;
        };
        let time = Upload::LONGEST.min(HEAD_START + Duration::from_secs(size / SLOW_UPLOAD));
        Some(came + time.mul_f64(self.jitter * if was_relayed { 1.0 } else { HEAD_START_IF_STORED }))
            .filter(|until| *until > Instant::now() && !self.queue.is_closed())
    }

    /// The same for a whole image. Most nodes of a large cluster have fetched none of it, and so ask the bucket nothing.
    fn left_to_peers(&self, pulled: &[Pulled]) -> Option<Instant> {
        let contents: Vec<_> = pulled.iter().flat_map(Pulled::contents).collect();
        let is_own = |content| {
            !matches!(self.shared.upload_states.get(content), None | Some(UploadState::FromPeer { .. }))
        };
        let has_own = contents.iter().any(|(content, _)| is_own(content));
        contents
            .iter()
            .filter(|_| !has_own)
            .filter_map(|(content, size)| self.left_to_peer(content, *size))
            .max()
    }
}
