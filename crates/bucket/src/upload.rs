//! Writing one image, under a notice that keeps a prune away from it.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future::join_all, stream};
use nearpull_oci::{Digest, Manifest, Name};
use nearpull_policy::{Record, RecordKey};
use nearpull_store::Blob;
use object_store::{MultipartId, path::Path};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::SemaphorePermit, time::sleep};
use tracing::debug;

use crate::{
    Bucket, Content, Error, Problem,
    bucket::{PARTS_AT_ONCE, unique_id, with_timeout},
    layout::{Key, PRUNES},
};

/// Uploads take an older notice for that of a prune that has died.
pub const PRUNE_NOTICE_LASTS: Duration = Duration::from_secs(600);

const PART: u64 = 8 << 20;
/// S3's limit. Only a blob over 78 GiB needs larger parts to stay within it.
const MOST_PARTS: u64 = 10_000;
/// The pauses between the tries at one part, so that a brief failure does not lose all the others.
const PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(3)];
/// A prune takes an older notice for that of a node that has died.
pub const NOTICE_LASTS: Duration = Upload::LONGEST.saturating_mul(4);

/// What an upload relies on, whether it writes it or finds it there.
#[derive(Debug, Serialize, Deserialize)]
pub struct Notice {
    pub name: Name,
    #[serde(rename = "topic")]
    pub record_key: RecordKey,
    pub manifests: Vec<Digest>,
    pub blobs: Vec<Digest>,
}

/// It must be given [`Self::end`], however it went.
pub struct Upload<'a> {
    bucket: &'a Bucket,
    notice: Key,
    meets_prune: bool,
    /// Parts that are never completed are billed, and no listing shows them.
    unfinished: Mutex<Vec<(Path, MultipartId)>>,
}

impl Bucket {
    /// Begins to confirm that `record_key` means `root`, and to upload `manifests` for it. Only what is seen to exist
    /// from now on is sure to stay.
    pub async fn begin_upload(
        &self,
        name: &Name,
        (record_key, root): (&RecordKey, &Digest),
        manifests: &[Arc<Manifest>],
    ) -> Result<Upload<'_>, Error> {
        let blobs = manifests.iter().flat_map(|manifest| manifest.contents().blobs());
        let notice = Notice {
            name: name.clone(),
            record_key: record_key.clone(),
            manifests: manifests.iter().map(|manifest| manifest.digest()).chain([root]).cloned().collect(),
            blobs: blobs.map(|blob| blob.digest.clone()).collect(),
        };
        let json = serde_json::to_vec(&notice).map_err(|error| Error::new(Problem::Local, error))?;
        let key = Key::Upload(unique_id());
        self.put(&key, json.into(), "application/json").await?;
        // If there is no telling, nothing may be confirmed.
        let meets_prune = self.is_being_pruned(&key).await;
        let upload = Upload {
            bucket: self,
            notice: key,
            meets_prune: !matches!(meets_prune, Ok(false)),
            unfinished: Mutex::default(),
        };
        if let Err(error) = meets_prune {
            upload.end().await;
            return Err(error);
        }
        Ok(upload)
    }

    /// Whether it takes writes. This leaves nothing behind.
    pub async fn check_writing(&self) -> Result<(), Error> {
        let key = Key::Upload(unique_id());
        self.put(&key, Bytes::from_static(b"{}"), "application/json").await?;
        self.delete(&[key]).await
    }

    /// Both times are the store's, so this node's clock does not matter.
    async fn is_being_pruned(&self, own: &Key) -> Result<bool, Error> {
        let Some(latest) = self.list(PRUNES).await?.into_iter().map(|it| it.modified).max() else {
            return Ok(false);
        };
        let now = self.head(own).await?.map(|own| SystemTime::from(own.last_modified));
        Ok(now.is_none_or(|now| latest + PRUNE_NOTICE_LASTS > now))
    }
}

impl Upload<'_> {
    /// The longest that one may be kept open.
    pub const LONGEST: Duration = Duration::from_secs(6 * 3600);

    pub async fn size_of(&self, content: &Content) -> Result<Option<u64>, Error> {
        Ok(self.bucket.head(&Key::Content(content.clone())).await?.map(|object| object.size))
    }

    pub async fn put_manifest(&self, name: &Name, manifest: &Manifest) -> Result<(), Error> {
        let key = Key::Content(Content::Manifest(name.registry.clone(), manifest.digest().clone()));
        self.bucket.put(&key, manifest.bytes().clone(), manifest.media_type()).await?;
        self.bucket.note_uploaded(manifest.bytes().len());
        Ok(())
    }

    /// The object appears whole or not at all.
    pub async fn put_blob(&self, content: &Content, blob: &Arc<Blob>) -> Result<(), Error> {
        let (key, size) = (Key::Content(content.clone()), blob.size());
        if size <= PART {
            let (bytes, _buffer) = self.read(blob, 0..size).await?;
            self.bucket.put(&key, bytes, "application/octet-stream").await?;
            self.bucket.note_uploaded(size as usize);
            return Ok(());
        }
        let (client, path) = (self.bucket.client().await?, &self.bucket.path(&key)?);
        let id = &with_timeout(client.create_multipart(path)).await?;
        self.unfinished.lock().push((path.clone(), id.clone()));
        let length = PART.max(size.div_ceil(MOST_PARTS));
        let send = |index: u64| async move {
            let (bytes, _buffer) = self.read(blob, index * length..size.min((index + 1) * length)).await?;
            let mut pauses = PAUSES.into_iter();
            loop {
                match with_timeout(client.put_part(path, id, index as usize, bytes.clone().into())).await {
                    Ok(part) => {
                        break Ok::<_, Error>(part).inspect(|_| self.bucket.note_uploaded(bytes.len()));
                    }
                    Err(error) => sleep(pauses.next().ok_or(error)?).await,
                }
            }
        };
        let parts =
            stream::iter(0..size.div_ceil(length)).map(send).buffered(PARTS_AT_ONCE).try_collect().await?;
        with_timeout(client.complete_multipart(path, id, parts)).await?;
        self.unfinished.lock().retain(|(other, other_id)| (other, other_id) != (path, id));
        Ok(())
    }

    /// Records that the repository has a blob, which by itself offers no image.
    pub async fn link(&self, record: &Record) -> Result<(), Error> {
        self.bucket.put_record(record).await
    }

    /// Offers the image to readers, by writing `records` in order. Returns `false`, and writes nothing, if a prune
    /// that may not have seen this upload's notice could be deleting what the image needs.
    pub async fn confirm(&self, records: &[Record]) -> Result<bool, Error> {
        for record in records.iter().filter(|_| !self.meets_prune) {
            self.bucket.put_record(record).await?;
        }
        Ok(!self.meets_prune)
    }

    /// Discards the parts of unfinished blobs, and takes the notice down.
    pub async fn end(self) {
        let Ok(client) = self.bucket.client().await else { return };
        let unfinished = self.unfinished.into_inner();
        let aborts =
            join_all(unfinished.iter().map(|(path, id)| with_timeout(client.abort_multipart(path, id))));
        let (aborted, removed) = tokio::join!(aborts, self.bucket.delete(std::slice::from_ref(&self.notice)));
        for error in aborted.into_iter().chain([removed]).filter_map(Result::err) {
            debug!(%error, "cannot tidy up after an upload");
        }
    }

    async fn read(&self, blob: &Arc<Blob>, span: Range<u64>) -> Result<(Bytes, SemaphorePermit<'_>), Error> {
        let buffer =
            self.bucket.buffers.acquire().await.map_err(|error| Error::new(Problem::Local, error))?;
        let unreadable =
            |error| Error::new(Problem::Local, format_args!("cannot read a stored blob: {error}"));
        Ok((blob.read(span).await.map_err(unreadable)?, buffer))
    }
}
