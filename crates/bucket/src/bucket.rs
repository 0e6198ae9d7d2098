//! The requests to a bucket, each with a deadline, and how the latest ones went.

use std::{
    env,
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use nearpull_oci::ByteRange;
use object_store::{Attribute, Attributes, GetOptions, GetRange, ObjectMeta, ObjectStoreExt, path::Path};
use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, Semaphore},
    time::{Instant, timeout},
};
use tracing::{info, warn};

use crate::{
    BucketUrl, Content, Error, Problem, Settings,
    connect::{Client, connect},
    layout::{Key, PRUNES, VERSION},
};

/// The parts in memory, for all uploads together.
pub const PARTS_AT_ONCE: usize = 2;

/// The deadline of a request that no pull waits for.
const TIMEOUT: Duration = Duration::from_secs(120);
/// No store holds an object this large, and some answer a range beyond it with the whole object.
const BEYOND_ANY_OBJECT: u64 = 1 << 50;

pub struct Bucket {
    settings: Settings,
    /// Made at the first request: reading the system's roots takes longer than all of starting up.
    client: OnceCell<Arc<dyn Client>>,
    health: Mutex<Health>,
    pub(crate) buffers: Semaphore,
}

#[derive(Debug, Clone, Default)]
pub struct Health {
    /// Why the latest read failed, if it did.
    pub reading: Option<Error>,
    /// Why the latest upload failed, if it did.
    pub writing: Option<Error>,
    /// When a read last failed.
    pub failed_at: Option<Instant>,
    pub failed_reads: u64,
    pub failed_uploads: u64,
    pub damaged: u64,
    pub uploaded_bytes: u64,
}

/// An object that the bucket has begun to send.
pub struct Reading {
    pub span: Range<u64>,
    pub size: u64,
    pub media_type: Option<String>,
    /// Its pieces are never empty, and each comes within the timeout.
    pub body: BoxStream<'static, Result<Bytes, Error>>,
}

/// An object in a listing.
#[derive(Debug, Clone)]
pub(crate) struct Listed {
    pub key: Key,
    pub size: u64,
    /// By the store's clock.
    pub modified: SystemTime,
}

/// The deadline of one request that no pull waits for.
pub(crate) async fn with_timeout<T>(
    request: impl Future<Output = object_store::Result<T>>,
) -> Result<T, Error> {
    Ok(timeout(TIMEOUT, request).await.map_err(|_| Error::slow(TIMEOUT))??)
}

fn if_present<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    result.map(Some).or_else(|error| if error.is_absence() { Ok(None) } else { Err(error) })
}

/// A name that no other node picks.
pub(crate) fn unique_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

impl Bucket {
    /// Touches neither the disk nor the network.
    pub fn new(settings: Settings) -> Arc<Self> {
        let buffers = Semaphore::new(PARTS_AT_ONCE);
        Arc::new(Self { settings, client: OnceCell::new(), health: Mutex::default(), buffers })
    }

    pub fn url(&self) -> &BucketUrl {
        &self.settings.url
    }

    pub fn takes_private(&self) -> bool {
        self.settings.private
    }

    pub fn health(&self) -> Health {
        self.health.lock().clone()
    }

    /// Whether a pull could read from it now. It lists, since without that right S3 refuses to say what it lacks.
    pub async fn check(self: &Arc<Self>) -> Result<(), Error> {
        let bucket = self.clone();
        self.in_time(async move { bucket.list(PRUNES).await }).await.map(drop)
    }

    /// `None` if the bucket lacks the object, or that range of it.
    pub async fn open(
        self: &Arc<Self>,
        content: &Content,
        range: Option<ByteRange>,
    ) -> Result<Option<Reading>, Error> {
        let range = match range {
            Some(ByteRange::From(BEYOND_ANY_OBJECT..) | ByteRange::Closed { first: BEYOND_ANY_OBJECT.., .. })
            // Azure takes no suffix.
            | Some(ByteRange::Suffix(_)) => return Ok(None),
            Some(ByteRange::From(first) | ByteRange::Closed { first, last: BEYOND_ANY_OBJECT.. }) => {
                Some(GetRange::Offset(first))
            }
            Some(ByteRange::Closed { first, last }) => Some(GetRange::Bounded(first..last + 1)),
            None => None,
        };
        let (bucket, path) = (self.clone(), self.path(&Key::Content(content.clone()))?);
        let get = async move {
            let options = GetOptions::new().with_range(range);
            if_present(with_timeout(bucket.client().await?.get_opts(&path, options)).await)
        };
        let Some(answer) = self.in_time(get).await? else { return Ok(None) };
        let media_type = answer.attributes.get(&Attribute::ContentType).map(|it| it.to_string());
        let (span, size) = (answer.range.clone(), answer.meta.size);
        let pieces = answer.into_stream().try_filter(|piece| std::future::ready(!piece.is_empty())).boxed();
        let body = stream::try_unfold((self.clone(), pieces), |(bucket, mut pieces)| async move {
            let limit = bucket.settings.timeout;
            let piece = timeout(limit, pieces.try_next()).await.map_err(|_| Error::slow(limit));
            let piece =
                piece.and_then(|piece| Ok(piece?)).inspect_err(|error| bucket.note_read(Some(error)))?;
            Ok(piece.map(|piece| (piece, (bucket, pieces))))
        });
        Ok(Some(Reading { span, size, media_type, body: body.boxed() }))
    }

    /// What it sent of `content` was not that.
    pub fn note_damage(&self, content: &Content) {
        let key = Key::Content(content.clone());
        self.health.lock().damaged += 1;
        self.note_read(Some(&Error::new(Problem::Damaged, format_args!("{key} is damaged"))));
    }

    /// An attempt to upload has ended.
    pub fn note_upload(&self, error: Option<&Error>) {
        let mut health = self.health.lock();
        health.failed_uploads += u64::from(error.is_some());
        if let (Some(error), None) = (error, &health.writing) {
            warn!(bucket = %self.url(), %error, "cannot upload to the bucket");
        }
        health.writing = error.cloned();
    }

    pub(crate) fn note_uploaded(&self, bytes: usize) {
        self.health.lock().uploaded_bytes += bytes as u64;
    }

    fn note_read(&self, error: Option<&Error>) {
        let mut health = self.health.lock();
        match (error, &health.reading) {
            (Some(error), None) => warn!(bucket = %self.url(), %error, "cannot read from the bucket"),
            (None, Some(_)) => info!(bucket = %self.url(), "the bucket answers again"),
            _ => {}
        }
        if error.is_some() {
            (health.failed_at, health.failed_reads) = (Some(Instant::now()), health.failed_reads + 1);
        }
        health.reading = error.cloned();
    }

    /// Waits for `read` as long as a pull may. The read itself goes on, since what is slow may be the making of a
    /// token, which would otherwise be begun and dropped for ever.
    pub(crate) async fn in_time<T: Send + 'static>(
        &self,
        read: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let result = match timeout(self.settings.timeout, tokio::spawn(read)).await {
            Ok(ended) => {
                ended.unwrap_or_else(|_| Err(Error::new(Problem::Failing, "a request was abandoned")))
            }
            Err(_) => Err(Error::slow(self.settings.timeout)),
        };
        self.note_read(result.as_ref().err());
        result
    }

    pub(crate) async fn client(&self) -> Result<&Arc<dyn Client>, Error> {
        let make = || async {
            let settings = self.settings.clone();
            let made = tokio::task::spawn_blocking(move || {
                let text = |text: std::ffi::OsString| text.into_string().ok();
                let variables = env::vars_os().filter_map(|(name, value)| text(name).zip(text(value)));
                connect(&settings, &variables.collect::<Vec<_>>())
            });
            let made = timeout(TIMEOUT, made).await.map_err(|_| Error::slow(TIMEOUT))?;
            made.map_err(|error| Error::new(Problem::Misconfigured, error))?
        };
        self.client.get_or_try_init(make).await
    }

    pub(crate) fn path(&self, key: &impl std::fmt::Display) -> Result<Path, Error> {
        Ok(Path::parse(format!("{}{key}", self.url().prefix)).map_err(object_store::Error::from)?)
    }

    pub(crate) async fn head(&self, key: &Key) -> Result<Option<ObjectMeta>, Error> {
        if_present(with_timeout(self.client().await?.head(&self.path(key)?)).await)
    }

    /// A whole object and when it was written. One that is larger than `limit` is given as empty.
    pub(crate) async fn get(&self, key: &Key, limit: usize) -> Result<Option<(Bytes, SystemTime)>, Error> {
        let (client, path) = (self.client().await?, self.path(key)?);
        let get = async {
            let answer = client.get(&path).await?;
            let modified = answer.meta.last_modified.into();
            let bytes = if answer.meta.size > limit as u64 { Bytes::new() } else { answer.bytes().await? };
            Ok((bytes, modified))
        };
        if_present(with_timeout(get).await)
    }

    pub(crate) async fn put(&self, key: &Key, bytes: Bytes, media_type: &str) -> Result<(), Error> {
        let attributes = Attributes::from_iter([(Attribute::ContentType, media_type.to_owned())]);
        let (client, path) = (self.client().await?, self.path(key)?);
        with_timeout(client.put_opts(&path, bytes.into(), attributes.into())).await.map(drop)
    }

    /// nearpull's objects in one directory of the layout, or with `""` in all.
    pub(crate) async fn list(&self, directory: &str) -> Result<Vec<Listed>, Error> {
        let path = self.path(&format!("{VERSION}/{directory}"))?;
        let (mut objects, mut listed) = (self.client().await?.list(Some(&path)), Vec::new());
        while let Some(object) = with_timeout(objects.try_next()).await? {
            let key = object.location.as_ref().strip_prefix(&self.url().prefix).and_then(Key::parse);
            listed.extend(key.map(|key| Listed {
                key,
                size: object.size,
                modified: object.last_modified.into(),
            }));
        }
        Ok(listed)
    }

    pub(crate) async fn delete(&self, keys: &[Key]) -> Result<(), Error> {
        let paths = keys.iter().map(|key| self.path(key)).collect::<Result<Vec<_>, _>>()?;
        let mut results = self.client().await?.delete_stream(stream::iter(paths).map(Ok).boxed());
        let delete = async {
            while let Some(result) = results.next().await {
                match result {
                    Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        };
        with_timeout(delete).await
    }
}
